"""The Docker engine, seen through its own API and not through Berth."""

from __future__ import annotations

import functools
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import docker

from .cleanup import uninterrupted
from .sampling import MIB, in_parallel, wait_until


@functools.cache
def client() -> Any:
    return docker.from_env(max_pool_size=32, timeout=300)


def has_gvisor() -> bool:
    return "runsc" in client().info()["Runtimes"]


def has_bridge() -> bool:
    return any(network.name == "bridge" for network in client().networks.list())


def root_folder() -> Path:
    return Path(client().info()["DockerRootDir"])


def pool_folder(instance: str) -> Path:
    """Where a service keeps its sandboxes' disks."""
    return root_folder() / "berth" / instance


def containers(label: str) -> list[str]:
    return [each["Id"] for each in client().api.containers(all=True, filters={"label": label})]


def pid(container: str) -> int:
    return int(client().api.inspect_container(container)["State"]["Pid"])


def _stats(container: str) -> Any:
    return client().api.stats(container, stream=False, one_shot=True)


def memory_mib(container: str) -> float:
    """The cgroup's usage less its inactive page cache, as `docker stats` counts."""
    memory = _stats(container)["memory_stats"]
    inactive = memory["stats"].get("total_inactive_file", memory["stats"].get("inactive_file", 0))
    return float(memory["usage"] - inactive) / MIB


def cpu_seconds(container: str) -> float:
    return float(_stats(container)["cpu_stats"]["cpu_usage"]["total_usage"]) / 1e9


def remove_tags(prefix: str) -> None:
    for image in client().images.list():
        for tag in image.tags:
            if tag.startswith(prefix):
                client().images.remove(tag)


def remove_labelled(label: str) -> None:
    """Removes containers and volumes until none is left."""
    api = client().api

    def remove(method: Any, names: list[str], **options: bool) -> None:
        def one(name: str) -> None:
            with suppress(docker.errors.APIError):  # It is going already, or the next sweep takes it.
                method(name, force=True, **options)

        in_parallel(one, names, 8)

    def found_nothing() -> bool:
        remove(api.remove_container, found := containers(label), v=True)
        volumes = [each["Name"] for each in api.volumes(filters={"label": label})["Volumes"] or ()]
        remove(api.remove_volume, volumes)
        return not found and not volumes

    with uninterrupted():
        found_nothing()
        # The engine finishes making a container even if whoever asked for it has gone.
        time.sleep(0.5)
        wait_until(found_nothing, f"the removal of all that has the label {label}", every=0.5)

"""Reads what a task asks of its sandbox."""

from __future__ import annotations

import os
import re
import shlex

from inspect_ai.util import ComposeConfig, ComposeService, is_dockerfile, parse_compose_yaml
from pydantic import BaseModel

_USED_KEYS = {"image", "environment", "working_dir", "user", "network_mode", "command", "mem_limit", "cpus"}
# These only keep a container alive or tidy, which Berth does by itself.
_NEEDLESS_KEYS = {"init", "stop_grace_period", "tty", "stdin_open", "restart", "pull_policy", "x_default"}
_IDLE_COMMANDS: tuple[list[str], ...] = ([], ["tail", "-f", "/dev/null"], ["sleep", "infinity"])


class BerthConfig(BaseModel, frozen=True, extra="forbid"):
    """The sandbox of each sample. What is not set is the template's."""

    image: str = ""
    template: str = ""
    """The default is the first template that allows `image`, or "default" if there is no image."""
    env: tuple[tuple[str, str], ...] = ()
    working_dir: str = ""
    user: str = ""
    network: bool = True
    """With False it reaches no host, whatever its template allows."""
    memory_bytes: int = 0
    cpus: float = 0


def read(config: BaseModel | str | None) -> BerthConfig:
    if config is None or isinstance(config, BerthConfig):
        return config or BerthConfig()
    if is_dockerfile(config):
        raise ValueError(f"Berth does not build {config}; build the image, and name it in a compose.yaml")
    compose = parse_compose_yaml(config) if isinstance(config, str) else config
    if not isinstance(compose, ComposeConfig):
        raise TypeError("the sandbox's config must be a compose file, a ComposeConfig or a BerthConfig")
    if len(compose.services) != 1:
        raise ValueError(
            "Berth's sandboxes cannot reach each other, so the compose file must have one service"
        )
    return _of_service(*compose.services.values())


def _of_service(service: ComposeService) -> BerthConfig:
    if not service.image:
        raise ValueError("Berth does not build images; build it, and give the service an `image`")
    others = {
        key for key in service.model_fields_set - _USED_KEYS - _NEEDLESS_KEYS if not key.startswith("x-")
    }
    command = shlex.split(service.command) if isinstance(service.command, str) else service.command or []
    if command not in _IDLE_COMMANDS:
        others.add("command")
    if service.network_mode not in (None, "none", "bridge"):
        others.add("network_mode")
    if others:
        raise ValueError(
            f"Berth cannot apply the service's {sorted(others)}; remove them, and give a template of Berth's "
            "the start command, mounts or rights that the task needs"
        )
    return BerthConfig(
        image=service.image,
        template=service.extensions.get("x-berth-template", ""),
        env=_variables(service.environment or {}),
        working_dir=service.working_dir or "",
        user=service.user or "",
        network=service.network_mode != "none",
        memory_bytes=_bytes(service.mem_limit or "0"),
        cpus=service.cpus or 0,
    )


def _variables(given: list[str] | dict[str, str | None]) -> tuple[tuple[str, str], ...]:
    if isinstance(given, list):
        parts = (entry.partition("=") for entry in given)
        given = {name: value if equals else None for name, equals, value in parts}
    # As in Compose, a name alone passes on the caller's variable.
    values = {name: os.environ.get(name) if value is None else value for name, value in given.items()}
    return tuple((name, value) for name, value in values.items() if value is not None)


def _bytes(size: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmg]?)i?b?", size.lower())
    if not found:
        raise ValueError(f"{size!r} is not a size; write `mem_limit` as in 512m or 2g")
    return int(float(found[1]) * 1024 ** ["", "k", "m", "g"].index(found[2]))

"""The sandbox image with SWE-ReX's server added. Wheels are fetched here, so no container needs a network."""

from __future__ import annotations

import sys
import uuid
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import docker

from .. import engine
from ..cleanup import scratch
from ..commands import on_host
from ..options import IMAGE
from ..report import progress

REX_IMAGE = "berth-bench-swe-rex"
_MADE_FROM = "berth-bench.made-from"

_LAUNCHER = """\
#!/usr/bin/env python3
import sys

sys.path.insert(0, "/opt/swe-rex")
from swerex.server import main

main()
"""


def ensure_rex_image(folder: Path) -> None:
    images, package = engine.client().images, f"swe-rex=={version('swe-rex')}"
    made_from, outdated = f"{images.get(IMAGE).id},{package}", None
    with suppress(docker.errors.ImageNotFound):
        outdated = images.get(REX_IMAGE)
        if outdated.labels.get(_MADE_FROM) == made_from:
            return
    progress(f"making the image {REX_IMAGE}")
    label = f"berth-bench.builder={uuid.uuid4().hex}"
    try:
        with scratch(folder) as stage:
            builder = _install(package, stage, label)
        on_host(["docker", "commit", "--change", f'LABEL {_MADE_FROM}="{made_from}"', builder, REX_IMAGE])
    finally:
        engine.remove_labelled(label)
    if outdated:
        outdated.remove()


def _install(package: str, stage: Path, label: str) -> str:
    """Returns a stopped container that has it."""
    container = ["--pull", "never", "--network", "none", "--label", label, IMAGE]
    ask = "import sys; print('%d.%d' % sys.version_info[:2])"
    python = on_host(["docker", "run", *container, "python3", "-c", ask]).decode().strip()
    wheels = ["--only-binary", ":all:", "--no-compile", "--python-version", python]
    on_host([sys.executable, "-m", "pip", "install", *wheels, "--target", stage / "swe-rex", package])
    (launcher := stage / "swerex-remote").write_text(_LAUNCHER)
    launcher.chmod(0o755)

    # Bytecode is compiled now, or every sandbox would pay for that as it starts.
    script = "python3 -m compileall -q /opt/swe-rex && swerex-remote --version"
    builder = on_host(["docker", "create", *container, "sh", "-c", script]).decode().strip()
    on_host(["docker", "cp", stage / "swe-rex", f"{builder}:/opt/"])
    on_host(["docker", "cp", launcher, f"{builder}:/usr/local/bin/"])
    on_host(["docker", "start", "--attach", builder])
    return builder

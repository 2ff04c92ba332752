"""Starts the service on this machine with the `berth` binary that the platform wheel carries."""

from __future__ import annotations

import csv
import json
import os
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from .errors import UnavailableError

_DEFAULT_IMAGES = ("berth-sandbox", "berth-sandbox:latest")
_MESSAGE_PREFIX = "berth: "
# Without these variables `berth` uses the local service's own token, so a wrong token of the caller's is
# reported by the caller's first call and not as a failure to start.
_CALLER_VARIABLES = ("BERTH_TOKEN", "BERTH_TOKEN_FILE", "BERTH_TENANT")


def bundled_binary() -> Path | None:
    """Returns the `berth` that was installed with this package, or None for the pure wheel.

    The installer's record of files is used and PATH is not, since the environment need not be activated.
    """
    site_packages = Path(__file__).parent.parent
    for distribution in metadata.distributions(name="berth-sandbox", path=[str(site_packages)]):
        record = distribution.read_text("RECORD") or ""
        for row in csv.reader(record.splitlines()):
            if not row or Path(row[0]).name != "berth":
                continue
            # `pip install --target` moves the scripts to a folder `bin` and does not correct the record.
            for binary in (site_packages / "bin/berth", site_packages / row[0]):
                if binary.is_file():
                    return binary.resolve()
    return None


def ensure_service(binary: Path, tls_variables: dict[str, str]) -> None:
    """Starts the local service unless it runs already, and builds the default image if it is missing."""
    env = {name: value for name, value in os.environ.items() if name not in _CALLER_VARIABLES}
    env.update(tls_variables)
    # Any client command starts the service. This one also says whether each template's image is there.
    templates = json.loads(_run(binary, ["templates", "--json"], env))
    if not any(_lacks_default_image(template) for template in templates):
        return
    _say("the default image is missing, so it is being built; this takes a few minutes, once")
    try:
        _run(binary, ["image", "build", "--if-missing"], env)
    except UnavailableError:
        # The cause is on stderr already, and templates with other images still work.
        _say(f"the default image was not built; to try again, run `{binary} image build`")


def _lacks_default_image(template: dict[str, str | None]) -> bool:
    # The service names this remedy only for a missing image, and not when Docker is out of reach.
    is_missing = "berth image build" in (template["problem"] or "")
    return is_missing and template["name"] == "default" and template["image"] in _DEFAULT_IMAGES


def _run(binary: Path, arguments: list[str], env: dict[str, str]) -> str:
    """Runs `berth` to its end and returns its stdout.

    Its stderr is copied to `sys.stderr` line by line, so that progress also shows in a notebook.
    """
    messages = []
    # Stdout goes to a file because a second pipe could fill up while stderr is being read.
    with tempfile.TemporaryFile() as stdout:
        try:
            process = subprocess.Popen(
                [binary, *arguments],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
            )
        except OSError as cause:
            remedy = "install berth-sandbox again, or set BERTH_URL"
            raise _failure(f"cannot run {binary}: {cause}; {remedy}") from None
        with process:
            assert process.stderr is not None
            try:
                for line in process.stderr:
                    messages.append(line)
                    print(line, end="", file=sys.stderr, flush=True)
            except BaseException:
                # On this signal an image build removes its unfinished layers before it exits.
                process.terminate()
                process.wait()
                raise
        if process.returncode != 0:
            last_message = "".join(messages).rpartition(_MESSAGE_PREFIX)[2].strip()
            raise _failure(last_message or f"{binary} ended with status {process.returncode}")
        stdout.seek(0)
        return stdout.read().decode()


def _failure(message: str) -> UnavailableError:
    error = UnavailableError(message)
    # No call of the caller's has been sent yet.
    error.may_have_run = False
    return error


def _say(message: str) -> None:
    print(f"{_MESSAGE_PREFIX}{message}", file=sys.stderr, flush=True)

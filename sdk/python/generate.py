"""Writes the message classes from the .proto files: python sdk/python/generate.py [FOLDER]."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PROTO = HERE.parents[1] / "proto"
# The check would tie users to the newest protobuf, though the code uses nothing new.
VERSION_CHECK = (
    r"(?ms)^_runtime_version\.Validate.*?^\)\n|^from google.protobuf import runtime_version[^\n]*\n"
)


def generate(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(PROTO / "berth/v1", f"{scratch}/berth/v1")
        shutil.copy(HERE / "status.proto", f"{scratch}/berth/v1")
        sources = sorted(f"berth/v1/{source.name}" for source in Path(scratch, "berth/v1").iterdir())
        protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--python_out=.", "--pyi_out=."]
        subprocess.run([*protoc, *sources], cwd=scratch, check=True)
        (folder / "__init__.py").write_text('"""Written by generate.py."""\n')
        for made in Path(scratch, "berth/v1").glob("*.py*"):
            text = re.sub(VERSION_CHECK, "", made.read_text())
            text = text.replace("from berth.v1 import", "from berth_sandbox._proto import")
            (folder / made.name).write_text(text.replace(f"'berth.v1.{made.stem}'", "__name__"))
    (folder / "effects.py").write_text(effects())


def effects() -> str:
    """The reasons after which a call may have run, as errors.proto marks them."""
    marked = re.findall(r"It may have run\.\n\s*REASON_(\w+)", (PROTO / "berth/v1/errors.proto").read_text())
    # The client calls a reason that it does not know "unknown".
    reasons = sorted(name.lower().replace("unspecified", "unknown") for name in marked)
    return f'"""Written by generate.py, from errors.proto."""\n\nMAY_HAVE_RUN = frozenset({reasons})\n'


if __name__ == "__main__":
    generate(Path(sys.argv[1]) if sys.argv[1:] else HERE / "src/berth_sandbox/_proto")

"""Makes the platform wheel: a copy of the pure wheel that also installs the `berth` binary.

Usage: platform_wheel.py PURE_WHEEL BINARY
The new wheel is written beside the pure one, and its path is printed. `readelf` must be installed.
"""

import base64
import hashlib
import os
import re
import stat
import subprocess
import sys
import zipfile
from pathlib import Path

PURE_TAG = "py3-none-any"
ARCHITECTURES = {"Advanced Micro Devices X86-64": "x86_64", "AArch64": "aarch64"}
# A manylinux tag promises that the binary needs no libraries beyond those that every distribution has.
SYSTEM_LIBRARY = re.compile(r"(libc|libm|libdl|librt|libutil|libpthread|libgcc_s|ld-linux[\w-]*)\.so\.\d+")
# This is the oldest glibc that Rust supports, and the oldest for which pip accepts both architectures.
OLDEST_GLIBC = (2, 17)
# Packed relocations need this glibc, but the binary asks for them by a name that has no number.
PACKED_RELOCATIONS_GLIBC = (2, 36)


def describe_elf(binary: Path) -> str:
    """Returns what `readelf` says of the binary's processor, libraries and symbol versions."""
    command = ["readelf", "--file-header", "--dynamic", "--version-info", "--wide", str(binary)]
    env = {**os.environ, "LC_ALL": "C"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"error: {binary} is not a Linux program: {done.stderr.strip()}")
    return done.stdout


def platform_tag(description: str) -> str:
    """Returns the manylinux tag of the oldest system on which the described binary runs."""
    machine = re.findall(r"Machine:\s+(.+)", description)[0]
    if machine not in ARCHITECTURES:
        sys.exit(f"error: no wheel tag is known for {machine}; add it to ARCHITECTURES in {__file__}")

    for library in re.findall(r"Shared library: \[(.+)\]", description):
        if not SYSTEM_LIBRARY.fullmatch(library):
            sys.exit(f"error: the binary needs {library}, which a user may not have; link it statically")

    versions = [OLDEST_GLIBC]
    for major, minor in re.findall(r"Name: GLIBC_(\d+)\.(\d+)", description):
        versions.append((int(major), int(minor)))
    if "Name: GLIBC_ABI_DT_RELR" in description:
        versions.append(PACKED_RELOCATIONS_GLIBC)
    major, minor = max(versions)
    return f"manylinux_{major}_{minor}_{ARCHITECTURES[machine]}"


def record_line(path: str, content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return f"{path},sha256={digest},{len(content)}\n"


def add_file(wheel: zipfile.ZipFile, path: str, content: bytes, mode: int = 0o644) -> None:
    # The entry keeps the default date, so that the same inputs give the same wheel.
    entry = zipfile.ZipInfo(path)
    entry.external_attr = (stat.S_IFREG | mode) << 16
    wheel.writestr(entry, content, zipfile.ZIP_DEFLATED)


def make_wheel(pure_wheel: Path, binary: Path) -> Path:
    release = pure_wheel.name.removesuffix(f"-{PURE_TAG}.whl")
    if release == pure_wheel.name:
        sys.exit(f"error: {pure_wheel} is not a pure wheel; pass the one whose name ends in {PURE_TAG}.whl")
    tag = f"py3-none-{platform_tag(describe_elf(binary))}"

    # An installer puts the files of this folder on the environment's bin path.
    script_path = f"{release}.data/scripts/berth"
    files = {script_path: binary.read_bytes()}
    with zipfile.ZipFile(pure_wheel) as pure:
        for path in pure.namelist():
            files[path] = pure.read(path)

    metadata_path = f"{release}.dist-info/WHEEL"
    metadata = files[metadata_path].decode()
    metadata = metadata.replace(f"Tag: {PURE_TAG}", f"Tag: {tag}")
    metadata = metadata.replace("Root-Is-Purelib: true", "Root-Is-Purelib: false")
    files[metadata_path] = metadata.encode()

    # The record has the hash of every other file, and lists itself without one.
    record_path = f"{release}.dist-info/RECORD"
    del files[record_path]
    record = "".join(record_line(path, content) for path, content in files.items())
    files[record_path] = f"{record}{record_path},,\n".encode()

    platform_wheel = pure_wheel.with_name(f"{release}-{tag}.whl")
    with zipfile.ZipFile(platform_wheel, "w") as wheel:
        for path, content in files.items():
            add_file(wheel, path, content, 0o755 if path == script_path else 0o644)
    return platform_wheel


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    print(make_wheel(Path(sys.argv[1]), Path(sys.argv[2])))

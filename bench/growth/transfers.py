"""Files that go in and out."""

from __future__ import annotations

import os
import sys
import zlib
from collections.abc import Callable
from pathlib import Path

from ..commands import Command, in_sandbox
from ..options import Options
from ..report import Report, at_most
from ..sampling import MIB, Samples, sample
from .bed import Bed, compare, new_bed

# Checks use CRC-32, since a cryptographic hash of gigabytes would take longer than what it checks.
_CRC_IN_SANDBOX = """
import zlib
crc = 0
with open("blob", "rb") as file:
    while block := file.read(1 << 20):
        crc = zlib.crc32(block, crc)
print(crc)
"""
_FROM_PYTHON = """
import sys, pathlib, berth_sandbox
key, method, path = sys.argv[1:]
getattr(berth_sandbox.Client().get(key), method)("blob", pathlib.Path(path))
"""


def _crc_of(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(MIB):
            crc = zlib.crc32(block, crc)
    return crc


class _Blob:
    """A file of this machine in which no two MiB are alike, and the checks of its copies."""

    def __init__(self, bed: Bed, mib: int) -> None:
        self._bed, self.source, self.copy = bed, bed.service.folder / "blob", bed.service.folder / "copy"
        block = os.urandom(MIB - 8)
        with self.source.open("wb") as file:
            file.writelines(number.to_bytes(8, "big") + block for number in range(mib))
            # Or the kernel would be writing it during the measurement.
            os.fsync(file.fileno())
        self._crc = _crc_of(self.source)

    def round_trips(self, up: Command, down: Command, count: int) -> dict[str, Samples]:
        """Each copy is checked and then removed, so that a transfer which did nothing shows."""
        times: dict[str, Samples] = {"Upload": [], "Download": []}
        for _ in range(count):
            times["Upload"] += self._once(up, self._crc_in_sandbox)
            times["Download"] += self._once(down, lambda: _crc_of(self.copy))
            in_sandbox(self._bed.sandbox, "rm blob")
            self.copy.unlink()
        return times

    def with_the_command(self, count: int) -> dict[str, Samples]:
        berth, remote = self._bed.berth, f"{self._bed.sandbox.key}:blob"
        return self.round_trips(
            berth("cp", str(self.source), remote), berth("cp", remote, str(self.copy)), count
        )

    def with_python(self) -> dict[str, Samples]:
        def call(method: str, path: Path) -> Command:
            program = [sys.executable, "-c", _FROM_PYTHON, self._bed.sandbox.key, method, str(path)]
            return self._bed.client("Python client", program)

        return self.round_trips(call("upload", self.source), call("download_to", self.copy), 1)

    def _once(self, command: Command, crc: Callable[[], int]) -> Samples:
        return sample(lambda _: self._bed.run(command), lambda *_: crc() == self._crc, 0, least=1, warm_up=0)

    def _crc_in_sandbox(self) -> int:
        return int(in_sandbox(self._bed.sandbox, ["python3", "-c", _CRC_IN_SANDBOX]))


def transfer(options: Options, report: Report) -> None:
    compare(options, report, lambda bed, mib: _Blob(bed, mib).with_the_command(3), options.size(64, 2), "MiB")


def huge(options: Options, report: Report) -> None:
    mib = options.size(2048, 16)
    with new_bed(options) as bed:
        blob = _Blob(bed, mib)
        for client, times in {
            "`berth cp`": blob.with_the_command(1),
            "Python client": blob.with_python(),
        }.items():
            for job, (ms,) in times.items():
                report.figure(f"{job} {mib:,} MiB, {client}", mib / ms * 1000, "MiB/s")
        for process, peak in bed.peaks_mib().items():
            report.figure(f"{mib:,} MiB in and out: peak memory, {process}", peak, "MiB", at_most(100))

"""A new service and sandbox for each job and size, so that a peak of memory is that job's own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median

from berth_sandbox import Sandbox

from .. import engine, procfs
from ..commands import Command, PeakMeter, on_host
from ..options import Options
from ..report import Report, at_most
from ..sampling import Samples
from ..service import Service, container_of, serve

FACTOR = 10
# What "flat" allows: buffers that a small job does not fill.
_FLAT_MIB = at_most(8)


class Bed:
    def __init__(self, service: Service, sandbox: Sandbox) -> None:
        self.service, self.sandbox = service, sandbox
        self.guest_pid = engine.pid(container_of(sandbox))
        self._clients: dict[str, PeakMeter] = {}
        # The peak of its start would hide a smaller one.
        procfs.reset_peak(service.pid)

    def client(self, name: str, command: Command) -> Command:
        """The command, with its memory counted among the peaks under `name`."""
        if name not in self._clients:
            self._clients[name] = PeakMeter(self.service.folder / f"peaks-{len(self._clients)}")
        return self._clients[name].around(command)

    def berth(self, *arguments: str) -> Command:
        return self.client(f"`berth {arguments[0]}`", [self.service.binary, *arguments])

    def run(self, command: Command) -> bytes:
        return on_host(command, self.service.env)

    def peaks_mib(self) -> dict[str, float]:
        servers = {"service": procfs.peak_mib(self.service.pid), "guest": procfs.peak_mib(self.guest_pid)}
        return servers | {name: meter.mib() for name, meter in self._clients.items()}


@contextmanager
def new_bed(options: Options) -> Iterator[Bed]:
    with serve(options, cpus=2) as (service, client):
        yield Bed(service, client.sandbox("growth"))


Work = Callable[[Bed, int], dict[str, Samples]]
"""Does some jobs at one size, and returns their times by name."""


def compare(
    options: Options, report: Report, work: Work, usual: int, unit: str, *, streams: bool = True
) -> None:
    """Reports `work` at ten times the usual size."""

    def measure(size: int) -> tuple[dict[str, Samples], dict[str, float]]:
        with new_bed(options) as bed:
            return work(bed, size), bed.peaks_mib()

    (small, before), (large, after) = measure(usual), measure(FACTOR * usual)
    sizes = f"{usual:,} → {FACTOR * usual:,} {unit}"
    for job in small:
        report.ratio(f"{job}, {sizes}: time", median(large[job]), median(small[job]), "ms", at_most(FACTOR))
    for process in before:
        title = f"{' and '.join(small).capitalize()}, {sizes}: rise in peak memory, {process}"
        report.rise(title, before[process], after[process], "MiB", _FLAT_MIB if streams else None)

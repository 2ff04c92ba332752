"""Fills one service step by step, and measures it when it is small and when it is full."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Sequence
from statistics import median

from berth_sandbox import Client, Sandbox

from .. import procfs
from ..commands import in_sandbox, latency, on_host
from ..options import Options
from ..report import Report, amount, at_most, progress
from ..sampling import check, in_parallel, sample
from ..service import Service, await_pool, serve
from . import burst, keys, neighbours

_WIDTH = 2 * burst.STARTS_AT_ONCE
# Two passes of the reconciler.
_IDLE_SECONDS = 60


def run(options: Options, report: Report) -> None:
    few, live, known, warm = options.size((50, 500, 5000, 4), (3, 12, 16, 1))
    in_burst = options.size(10 * burst.STARTS_AT_ONCE, 6)
    live_keys = [f"live-{number:05}" for number in range(live)]
    stopped_keys = [f"stopped-{number:05}" for number in range(known - live)]
    seconds = 2 * options.seconds

    with serve(options, warm=warm) as (service, client):
        progress(f"adding {len(stopped_keys):,} stopped keys")
        if options.real_keys:
            keys.make_for_real(service, client, stopped_keys)
            origin = "were really made and stopped"
        else:
            keys.write_as_rows(service, client, stopped_keys)
            origin = (
                "are copies of one real row in the database, with no container or volume (see `--real-keys`)"
            )
        report.note(f"{live:,} sandboxes run. The {len(stopped_keys):,} stopped ones {origin}.")

        await_pool(client)
        empty_mib = procfs.resident_mib(service.pid)
        fleet = _start(client, live_keys[:few])
        small = _latencies(fleet, seconds)
        progress(f"a burst of {in_burst} keys")
        fleet += burst.measure(service, client, live_keys[few : few + in_burst], report)
        fleet += _start(client, live_keys[len(fleet) :])

        _idle(service, live, empty_mib, options.size(_IDLE_SECONDS, 1), report)
        for how, large in _latencies(fleet, seconds).items():
            report.ratio(f"`true` in {how}, at {live} against {few}", large, small[how], "ms", at_most(1.5))
        _listing(service, client, live_keys, stopped_keys, report)
        neighbours.measure(service, fleet[-1], fleet[:few], seconds, report)
        _restart(service, fleet, report)
        progress("removing the sandboxes")


def _start(client: Client, names: Sequence[str]) -> list[Sandbox]:
    progress(f"starting {len(names)} sandboxes")
    fleet = in_parallel(client.sandbox, names, _WIDTH)
    await_pool(client)
    return fleet


def _latencies(fleet: Sequence[Sandbox], seconds: float) -> dict[str, float]:
    # Untimed, since a sandbox's first command also loads bash.
    in_parallel(lambda sandbox: in_sandbox(sandbox, "true"), fleet, _WIDTH)
    return {
        "one sandbox": median(latency(fleet[:1], seconds)),
        "each sandbox in turn": median(latency(fleet, seconds)),
    }


def _idle(service: Service, live: int, empty_mib: float, seconds: float, report: Report) -> None:
    progress(f"idling for {seconds} s")
    # Lets the audit log's last batch through.
    time.sleep(1)
    began, before = time.monotonic(), procfs.cpu_seconds(service.pid)
    time.sleep(seconds)
    used, passed = procfs.cpu_seconds(service.pid) - before, time.monotonic() - began
    full_mib = procfs.resident_mib(service.pid)
    basis = f"{amount(empty_mib, 'MiB')} → {amount(full_mib, 'MiB')}"
    report.figure(
        "The service's memory for each live sandbox", (full_mib - empty_mib) / live, "MiB", at_most(1), basis
    )
    basis = f"{amount(used, 's')} in {amount(passed, 's')}"
    report.figure("The service's share of a core, all idle", 100 * used / passed, "%", at_most(2), basis)


def _listing(service: Service, client: Client, live: list[str], stopped: list[str], report: Report) -> None:
    wanted = [(key, "running") for key in live] + [(key, "stopped") for key in stopped]

    def from_python() -> list[tuple[str, str]]:
        return [(each.key, each.state) for each in client.sandboxes()]

    def from_the_command() -> list[tuple[str, str]]:
        listed = json.loads(on_host([service.binary, "ls", "--json"], service.env))
        return [(each["key"], each["state"]) for each in listed]

    def time_of(listing: Callable[[], list[tuple[str, str]]]) -> float:
        return median(sample(lambda _: listing(), lambda _, listed: listed == wanted, 0))

    report.figure(f"Listing {len(wanted):,} keys, `berth ls`", time_of(from_the_command), "ms", at_most(1000))
    report.figure(f"Listing {len(wanted):,} keys, Python", time_of(from_python), "ms", at_most(1000))


def _restart(service: Service, fleet: Sequence[Sandbox], report: Report) -> None:
    progress("restarting the service")
    # /tmp does not outlive a container, so the mark shows that this is the same one.
    in_parallel(lambda sandbox: sandbox.write("/tmp/mark", sandbox.key), fleet, _WIDTH)

    def answer(sandbox: Sandbox) -> None:
        check(in_sandbox(sandbox, ["cat", "/tmp/mark"]) == sandbox.key, f"{sandbox.key} has another's mark")

    began = time.monotonic()
    service.stop()
    stopped = time.monotonic() - began
    service.start()
    answer(fleet[-1])
    first = time.monotonic() - began
    in_parallel(answer, fleet, _WIDTH)
    basis = f"{amount(stopped, 's')} of it to stop"
    report.figure("Restart, from SIGTERM to a command's result", first, "s", at_most(5), basis)
    # Clients wait out 30 seconds by default.
    report.figure("Restart, to a result from every live sandbox", time.monotonic() - began, "s", at_most(30))

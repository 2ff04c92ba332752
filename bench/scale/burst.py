"""More new keys at once than the pool holds, with another tenant's behind them."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

from berth_sandbox import Client, Sandbox

from ..commands import in_sandbox
from ..report import Report, amount, at_most
from ..sampling import in_parallel
from ..service import Service, await_pool

# As in the service. Starts that run side by side may end in any order.
STARTS_AT_ONCE = min(max(2 * len(os.sched_getaffinity(0)), 4), 16)
# Far enough apart that the order of arrival is known.
_SPACING = 0.01


@dataclass(frozen=True)
class _Served:
    sandbox: Sandbox
    asked: float
    granted: float


def measure(service: Service, client: Client, keys: Sequence[str], report: Report) -> list[Sandbox]:
    """Returns the sandboxes of `keys`."""
    # With no retries, a refusal is an error rather than a longer wait.
    with (
        Client(service.url, service.token, retry_for=0) as crowd,
        Client(service.url, client.create_token(tenant="other")[1], retry_for=0) as other,
    ):
        await_pool(crowd)
        await_pool(other)
        began = time.monotonic() + 0.1

        def arrive(number: int) -> _Served:
            time.sleep(max(began + number * _SPACING - time.monotonic(), 0))
            asked = time.monotonic()
            sandbox = crowd.sandbox(keys[number]) if number < len(keys) else other.sandbox("latecomer")
            served = _Served(sandbox, asked, time.monotonic())
            in_sandbox(sandbox, "true")
            return served

        *burst, latecomer = in_parallel(arrive, range(len(keys) + 1), len(keys) + 1)
        latecomer.sandbox.destroy()

    overtaken = max(sum(b.asked > a.asked and b.granted < a.granted for b in burst) for a in burst)
    whole, waited = max(each.granted for each in burst) - began, latecomer.granted - latecomer.asked
    title = f"Burst of {len(keys)} new keys"
    report.figure(f"{title}: time until all are served", whole, "s")
    report.figure(
        f"{title}: most later arrivals served before one", overtaken, "", at_most(2 * STARTS_AT_ONCE)
    )
    basis = f"{amount(waited, 's')} / {amount(whole, 's')}"
    report.figure(
        f"{title}: share of it that another tenant waits", 100 * waited / whole, "%", at_most(33), basis
    )
    return [client.get(key) for key in keys]

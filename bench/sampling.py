"""Timing a call, and checking what it returned."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

MIB = 1 << 20
Samples = list[float]


class WrongResult(Exception):
    pass


def check(is_right: object, detail: object) -> None:
    if not is_right:
        raise WrongResult(f"{detail!s:.1000}")


def sample(
    step: Callable[[int], T],
    is_right: Callable[[int, T], object],
    seconds: float,
    *,
    least: int = 3,
    most: float = math.inf,
    warm_up: int = 1,
) -> Samples:
    """The milliseconds of `step(0)`, `step(1)` and so on. Checks and the first `warm_up` steps are not timed."""
    samples: Samples = []
    deadline = time.perf_counter() + seconds
    while (count := len(samples) - warm_up) < least or (count < most and time.perf_counter() < deadline):
        number, began = len(samples), time.perf_counter()
        result = step(number)
        samples.append((time.perf_counter() - began) * 1000)
        check(is_right(number, result), result)
    return samples[warm_up:]


def p99(samples: Samples) -> float:
    return sorted(samples)[math.ceil(0.99 * len(samples)) - 1]


def in_parallel(work: Callable[[T], R], items: Iterable[T], width: int) -> list[R]:
    threads = ThreadPoolExecutor(width)
    try:
        return list(threads.map(work, items))
    finally:
        # Work in flight is waited for, or it could make something after the clean-up.
        threads.shutdown(cancel_futures=True)


def wait_until(is_done: Callable[[], object], what: str, seconds: float = 180, every: float = 0.1) -> None:
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(every)

"""Runs the coroutines of the asyncio classes, on the transport that never suspends them."""

from __future__ import annotations

import functools
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any, Concatenate, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def finish(work: Awaitable[T]) -> T:
    """Runs a coroutine that never suspends, and returns its result."""
    # An event loop in this thread must not adopt the generators, and later close them.
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, None)
    try:
        next(work.__await__())
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    finally:
        sys.set_asyncgen_hooks(*hooks)
    raise AssertionError("a blocking call was suspended")


def blocking(method: Callable[Concatenate[Any, P], Awaitable[T]]) -> Callable[Concatenate[Any, P], T]:
    """Wraps a coroutine method of `self._inner` as a synchronous method of `self`."""

    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(method(self._inner, *args, **kwargs))

    functools.update_wrapper(call, method)
    return call


def iterating(
    method: Callable[Concatenate[Any, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[Any, P], Generator[T, None, None]]:
    """Works like `blocking`, for a method that yields."""

    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        items = method(self._inner, *args, **kwargs)

        async def step() -> T:
            return await anext(items)

        try:
            while True:
                yield finish(step())
        except StopAsyncIteration:
            return
        finally:
            finish(items.aclose())

    functools.update_wrapper(call, method)
    return call

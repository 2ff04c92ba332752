"""Calls, their errors, and the rule for repeating one."""

from __future__ import annotations

import random
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

import grpc

from . import errors
from ._proto import errors_pb2, status_pb2
from ._settings import Settings
from ._transport import Asyncio, Blocking, Transport
from ._wire import enum_names

_REASONS = enum_names(errors_pb2.Reason.DESCRIPTOR)
# A status with one of these codes and no reason was made by the transport, or by a proxy on the way.
_TRANSPORT_CODES = {
    grpc.StatusCode[name] for name in ("UNAVAILABLE", "UNKNOWN", "CANCELLED", "INTERNAL", "DEADLINE_EXCEEDED")
}
# An attempt that stayed connected for this long, as on a quiet command, ended the outage before it.
_SAME_OUTAGE = 10.0


class Connection:
    """A connection to the service. It has a sibling on the other transport, for code that needs both."""

    def __init__(self, settings: Settings, sibling: Connection | None = None) -> None:
        self.settings = settings
        self.transport: Transport = Blocking(settings) if sibling else Asyncio(settings)
        self.sibling: Connection = sibling or Connection(settings, self)
        self._answered = False

    def both(self) -> tuple[Connection, Connection]:
        """Returns the blocking connection and then the asyncio one."""
        return (self, self.sibling) if isinstance(self.transport, Blocking) else (self.sibling, self)

    @property
    def answered(self) -> bool:
        """Whether the service has ever answered. If not, a failure is more likely a wrong address."""
        return self._answered or self.sibling._answered

    async def once(self, name: str, request: Any, timeout: float | None = None) -> Any:
        try:
            reply = await self.transport.call(name, request, timeout)
        except grpc.RpcError as failure:
            raise self.error(failure) from None
        self._answered = True
        return reply

    async def call(self, name: str, request: Any) -> Any:
        """Sends a request that is safe to repeat, and retries it after transient failures."""
        outage = None
        while True:
            try:
                return await self.once(name, request)
            except errors.BerthError as error:
                outage = outage or Outage(self)
                await outage.wait_or_raise(error)

    async def at_most_once(self, name: str, request: Any) -> Any:
        """Sends a request that is not safe to repeat. It retries only after a refusal, which did nothing."""
        outage = Outage(self)
        while True:
            try:
                return await self.once(name, request)
            except errors.BerthError as error:
                if error.may_have_run:
                    raise
                await outage.wait_or_raise(error)

    async def replies(self, name: str, request: Callable[[], Any]) -> AsyncGenerator[Any, None]:
        """Streams replies. If the connection drops, `request` is called again to ask for the rest."""
        outage = None
        while True:
            try:
                async with aclosing(self.transport.replies(name, request())) as replies:
                    async for reply in replies:
                        self._answered = True
                        outage = None
                        yield reply
                return
            except grpc.RpcError as failure:
                error = self.error(failure)
            outage = outage or Outage(self)
            await outage.wait_or_raise(error)

    async def pages(self, name: str, request: Any, items: str) -> AsyncGenerator[Any, None]:
        request.page_size = 1000
        while True:
            page = await self.call(name, request)
            for item in getattr(page, items):
                yield item
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def error(self, failure: Any) -> errors.BerthError:
        code = failure.code()
        message = failure.details() or ""
        url = self.settings.url
        trailers = dict(tuple(failure.trailing_metadata() or ()))
        status = status_pb2.Status.FromString(trailers.get("grpc-status-details-bin", b""))
        details = {detail.type_url.rpartition("/")[2]: detail.value for detail in status.details}
        if (detail := details.get("berth.v1.ErrorDetail")) is not None:
            self._answered = True
            cause = errors_pb2.ErrorDetail.FromString(detail)
            if cause.destroyed:
                return errors.SandboxDestroyedError(message)
            reason = _REASONS.get(cause.reason) or "unknown"
            hint = details.get("google.rpc.RetryInfo")
            wait = None
            if hint is not None:
                wait = status_pb2.RetryInfo.FromString(hint).retry_delay.ToNanoseconds() / 1e9
            return errors._BY_REASON.get(reason, errors.BerthError)(message, reason, wait)
        if code in _TRANSPORT_CODES:
            remedy = "check that `berth serve` runs there, and the client's TLS settings"
            return errors.UnavailableError(f"the connection to {url} failed ({message}); {remedy}")
        if code is grpc.StatusCode.OUT_OF_RANGE:
            return errors.InvalidRequestError(f"{message}; send less in one call, or upload it", "too_large")
        if code is grpc.StatusCode.UNIMPLEMENTED:
            return errors.ServiceError(
                f"{url} does not offer this call; check the address, or upgrade the service", "unsupported"
            )
        return errors.BerthError(f"{url} answered {code.name}: {message}")


class Outage:
    """Decides whether one call is tried again, and how long to wait first."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._began = self._last_attempt = time.monotonic()
        self._pause = 0.01
        self._may_have_run = False

    def note(self, error: errors.BerthError) -> None:
        """Marks `error` if any attempt so far may have run, which a later refusal does not undo."""
        self._may_have_run = self._may_have_run or error.may_have_run
        error.may_have_run = self._may_have_run

    async def wait_or_raise(self, error: errors.BerthError) -> None:
        self.note(error)
        connection = self._connection
        now = time.monotonic()
        if now - self._last_attempt > _SAME_OUTAGE:
            self._began = now
            self._pause = 0.01
        hint = error.retry_after or 0
        is_transient = error.reason in ("unavailable", "rate_limited") and connection.answered
        if not is_transient or now + hint - self._began >= connection.settings.retry_for:
            raise error
        await connection.transport.sleep(hint + self._pause * random.uniform(1, 2))
        self._pause = min(self._pause * 2, 0.3)
        self._last_attempt = time.monotonic()

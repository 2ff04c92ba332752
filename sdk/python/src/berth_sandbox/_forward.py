"""Forwards TCP from a local port to one in a sandbox. It uses threads, for both kinds of client."""

from __future__ import annotations

import selectors
import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

import grpc

from ._connection import Connection
from ._proto.network_pb2 import ForwardRequest
from ._proto.sandboxes_pb2 import SandboxRef
from ._transport import Blocking
from .errors import BerthError, InvalidRequestError

if TYPE_CHECKING:
    from typing_extensions import Self

_PIECE_BYTES = 64 << 10


class PortForward:
    """A listening port. Closing it, or leaving its `with` block, cuts its connections."""

    def __init__(
        self, connection: Connection, sandbox: SandboxRef, port: int, local: tuple[str, int]
    ) -> None:
        if not 0 < port < 1 << 16:
            raise InvalidRequestError(f"there is no port {port}; give one from 1 to 65535")
        self._connection = connection
        self._first = ForwardRequest(sandbox=sandbox, port=port)
        listener = socket.create_server(local, family=socket.AF_INET6 if ":" in local[0] else socket.AF_INET)
        self.address: tuple[str, int] = listener.getsockname()[:2]
        """The host and port to connect to."""
        self.error: BerthError | None = None
        """The error of the last connection that failed. That connection's client saw only a reset."""
        self._open: dict[socket.socket, Any] = {}
        self._lock = threading.Lock()
        self._stop, stopped = socket.socketpair()
        self._accepting = threading.Thread(target=self._accept, args=(listener, stopped), daemon=True)
        self._accepting.start()

    def _accept(self, listener: socket.socket, stopped: socket.socket) -> None:
        listener.setblocking(False)
        with listener, stopped, selectors.DefaultSelector() as selector:
            selector.register(listener, selectors.EVENT_READ)
            selector.register(stopped, selectors.EVENT_READ)
            while all(ready.fileobj is listener for ready, _ in selector.select()):
                with suppress(OSError):
                    self._begin(listener.accept()[0])

    def _begin(self, client: socket.socket) -> None:
        client.setblocking(True)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            with self._lock:
                call = cast(Blocking, self._connection.transport).open("Forward", self._requests(client))
                self._open[client] = call
        except BerthError as error:
            self.error = error
            return _reset(client)
        threading.Thread(target=self._copy_replies, args=(call, client), daemon=True).start()

    def _requests(self, client: socket.socket) -> Iterator[ForwardRequest]:
        yield self._first
        try:
            while data := client.recv(_PIECE_BYTES):
                yield ForwardRequest(data=data)
        except OSError:
            # The call is cancelled, since ending it normally would make a partial upload look complete.
            with self._lock:
                if call := self._open.get(client):
                    call.cancel()

    def _copy_replies(self, call: Any, client: socket.socket) -> None:
        is_whole = False
        try:
            for reply in call:
                if reply.data:
                    client.sendall(reply.data)
                if reply.end:
                    client.shutdown(socket.SHUT_WR)
            is_whole = True
        except grpc.RpcError as failure:
            if not call.cancelled():
                self.error = self._connection.error(failure)
        except OSError:
            call.cancel()
        with self._lock:
            del self._open[client]
        if is_whole:
            client.close()
        else:
            _reset(client)

    def close(self) -> None:
        """Stops listening, and cuts the open connections."""
        self._stop.close()
        self._accepting.join()
        with self._lock:
            for call in self._open.values():
                call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _reset(client: socket.socket) -> None:
    """Resets the connection, so that a download that was cut short does not look complete."""
    with client, suppress(OSError):
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        # This wakes the thread that is reading from the socket.
        client.shutdown(socket.SHUT_RD)

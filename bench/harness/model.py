"""A scripted Chat Completions server that notes when each request arrives and each reply leaves.

A harness is charged only the time from a reply to the next request. Replies are encoded beforehand,
and requests are parsed afterwards.
"""

from __future__ import annotations

import json
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from . import script

MODEL = "scripted"


@dataclass(frozen=True)
class Exchange:
    """Times are those of `time.monotonic`, which every process shares."""

    asked: float
    answered: float


class ScriptedModel(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, steps: int, *, streams: bool) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        messages = [*map(_call, enumerate(script.calls(steps))), {"content": script.ANSWER}]
        self.replies = iter([_encode(message, streams) for message in messages])
        self.exchanges: list[Exchange] = []
        self.last_body = b""
        self.url = f"http://127.0.0.1:{self.server_address[1]}/v1"

    def last_request(self) -> Any:
        return json.loads(self.last_body)


@contextmanager
def scripted_model(steps: int, *, streams: bool) -> Iterator[ScriptedModel]:
    with ScriptedModel(steps, streams=streams) as model:
        threading.Thread(target=model.serve_forever, args=[0.1], daemon=True).start()
        try:
            yield model
        finally:
            model.shutdown()


class _Connection(socketserver.StreamRequestHandler):
    server: ScriptedModel
    connection: socket.socket
    disable_nagle_algorithm = True
    rbufsize = 1 << 16

    def handle(self) -> None:
        model = self.server
        while length := self._content_length():
            body = self.rfile.read(length)
            asked = time.monotonic()
            model.last_body, reply = body, next(model.replies, _OUT_OF_SCRIPT)
            model.exchanges.append(Exchange(asked, time.monotonic()))
            self.connection.sendall(reply)

    def _content_length(self) -> int:
        """Reads a request's head. It is 0 once the client has gone."""
        length = 0
        while line := self.rfile.readline().strip().lower():
            if line.startswith(b"content-length:"):
                length = int(line.partition(b":")[2])
        return length


_OUT_OF_SCRIPT = b"HTTP/1.1 400 Bad Request\r\ncontent-length: 0\r\n\r\n"


def _call(numbered: tuple[int, tuple[str, dict[str, str]]]) -> dict[str, Any]:
    number, (name, arguments) = numbered
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"tool_calls": [{"index": 0, "id": f"call_{number:06}", "type": "function", "function": function}]}


def _encode(message: dict[str, Any], streams: bool) -> bytes:
    choice = {
        "index": 0,
        "delta" if streams else "message": {"role": "assistant", **message},
        "finish_reason": "tool_calls" if "tool_calls" in message else "stop",
    }
    usage = {"prompt_tokens": 10, "completion_tokens": 1, "total_tokens": 11}
    body, kind = json.dumps({"model": MODEL, "choices": [choice], "usage": usage}), "application/json"
    if streams:
        body, kind = f"data: {body}\n\ndata: [DONE]\n\n", "text/event-stream"
    return f"HTTP/1.1 200 OK\r\ncontent-type: {kind}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()

"""A stand-in for an embedding server, so that the time of a real model is not measured."""

from __future__ import annotations

import json
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# This is as many as all-MiniLM-L6-v2 has.
DIMENSIONS = 384


def _vector(text: str) -> list[int]:
    """The same text always gets the same vector, so a note is the best match for its own text."""
    return [byte - 128 for byte in random.Random(text).randbytes(DIMENSIONS)]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        texts = json.loads(self.rfile.read(int(self.headers["content-length"])))["input"]
        data = [{"index": index, "embedding": _vector(text)} for index, text in enumerate(texts)]
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"data": data}).encode())

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def embedder() -> Iterator[str]:
    """Gives its base URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()

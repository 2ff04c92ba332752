import asyncio
import random
import socket
import threading
import urllib.request
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from berth_sandbox import AsyncClient, errors
from conftest import until

ECHO = """
import socketserver, shutil
class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        while data := self.request.recv(65536):
            self.request.sendall(data)
        self.request.sendall(b"bye")
server = socketserver.ThreadingTCPServer(("127.0.0.1", 7000), Echo)
print("ready", flush=True)
server.serve_forever()
"""


def serve(sandbox, *arguments):
    with closing(sandbox.start(["python", "-u", *arguments], mode="detached").output()) as output:
        next(output)


def test_allowed_hosts_and_secrets(client):
    assert next(t for t in client.templates() if t.name == "networked").allow == ["*.berth.test"]
    with client.throwaway(template="networked", allow=["a.berth.test"]) as sandbox:
        assert sandbox.info().allow == ["a.berth.test"]
        result = sandbox.run("curl -s http://b.berth.test/")
        assert "may reach only a.berth.test" in result.text
        assert [notice.kind for notice in result.end.notices] == ["blocked"]
        assert (sandbox.set_allow([]).allow, sandbox.set_allow(None).allow) == ([], None)
        with pytest.raises(errors.InvalidRequestError, match=r"other\.test"):
            sandbox.set_allow(["other.test"])
        with pytest.raises(TypeError, match="list"):
            sandbox.set_allow("a.berth.test")

        secret = client.set_secret(
            "API_KEY", "sk-damson", host="a.berth.test", header="X-Key", key=sandbox.key
        )
        assert (client.secrets(), secret.header) == ([secret], "x-key")
        assert sandbox.run("printf %s $API_KEY").text == secret.placeholder
        with pytest.raises(errors.InvalidRequestError, match="empty"):
            client.delete_secret("API_KEY", key="")
        assert [client.delete_secret("API_KEY", key=sandbox.key) for _ in range(2)] == [True, False]


def test_a_forwarded_port_carries_both_ways_and_half_closes(sandbox):
    data = random.Random(6).randbytes(8 << 20)
    with sandbox.forward(7000) as forward:
        with pytest.raises(ConnectionResetError), socket.create_connection(forward.address) as early:
            early.recv(1)
        assert isinstance(forward.error, errors.PortClosedError)
        serve(sandbox, "-c", ECHO)
        with socket.create_connection(forward.address) as peer, peer.makefile("rb") as replies:
            sender = threading.Thread(target=lambda: (peer.sendall(data), peer.shutdown(socket.SHUT_WR)))
            sender.start()
            assert replies.read() == data + b"bye"
            sender.join()
        left = socket.create_connection(forward.address)
        left.sendall(b"x")
        assert left.recv(1) == b"x"
    with left, pytest.raises(ConnectionResetError):
        left.recv(1)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(forward.address)


def test_a_preview_and_the_asyncio_client(service, sandbox):
    sandbox.write("index.html", "hello")
    serve(sandbox, "-m", "http.server", "8000")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def fetch(port, **headers):
        with opener.open(urllib.request.Request(f"http://127.0.0.1:{port}/", headers=headers)) as reply:
            return reply.read()

    async def main():
        async with AsyncClient(service.url, service.token) as client:
            twin = await client.get(sandbox.key)
            with await twin.forward(8000) as forward:
                assert await asyncio.to_thread(fetch, forward.address[1]) == b"hello"
            return await twin.preview(8000, 600)

    preview = asyncio.run(main())
    url = urlsplit(preview.url)
    assert fetch(url.port, Host=url.netloc) == b"hello"
    assert sandbox.revoke_previews(preview.id) == 1
    with pytest.raises(urllib.error.HTTPError, match="404"):
        fetch(url.port, Host=url.netloc)


def test_a_terminal(sandbox):
    assert sandbox.run("stty size; test -t 2", terminal=(10, 20)).stdout == b"10 20\r\n"
    with sandbox.start("touch up; read word; stty size; echo got $word", terminal=(10, 20)) as process:
        until(lambda: sandbox.glob("up").entries)
        process.resize(30, 40)
        process.send_keys("plum\r")
        assert b"".join(piece.data for piece in process.output()) == b"plum\r\n30 40\r\ngot plum\r\n"

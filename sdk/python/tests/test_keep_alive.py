"""A request that is refused before its body has arrived leaves its connection fit for the next one."""

import socket
from http.client import HTTPResponse
from urllib.parse import urlsplit

from conftest import listening


def assert_refused_twice_on_one_connection(url, path):
    address, body = urlsplit(url), b" " * (8 << 20)
    head = f"POST {path} HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection((address.hostname, address.port), timeout=60) as connection:
        for _ in range(2):
            connection.sendall(head.encode())
            with HTTPResponse(connection) as reply:
                reply.begin()
                reply.read()
            assert (reply.status, reply.will_close) == (401, False)
            connection.sendall(body)


def test_the_sandbox_service(service):
    assert_refused_twice_on_one_connection(service.url, "/sandboxes")


def test_the_agent_service(serve_agents):
    url = serve_agents(lambda request: "Unused.", "serve = { sandbox = false }")
    assert_refused_twice_on_one_connection(url, "/threads")


def test_the_console(service, tmp_path):
    with listening(service, tmp_path, ["console"], {}) as url:
        assert_refused_twice_on_one_connection(url, "/markdown")

import asyncio
import inspect
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from berth_sandbox import Client
from chat_rules import rules_broken_by

ROOT = Path(__file__).resolve().parents[3]
BERTH = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"), "debug/berth")
MCP_SERVER = str(Path(__file__).with_name("mcp_server.py"))
CONFIG = """
[templates.default]
[templates.busybox]
image = "berth-test-busybox"
disk = "64MiB"
[templates.task]
images = ["berth-test-*", "berth-sandbox"]
sudo = true
[templates.networked]
allow = ["*.berth.test"]
"""


def until(probe):
    deadline = time.monotonic() + 120
    while not (found := probe()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return found


def docker(*args):
    return subprocess.run(["docker", *args], capture_output=True, text=True, check=True).stdout.split()


def remove_instance(instance):
    """Removes all that a service which has ended had on the engine and its host."""
    label = f"label=berth.instance={instance}"
    if containers := docker("ps", "-aq", "--filter", label):
        docker("rm", "--force", "--volumes", *containers)
    if volumes := docker("volume", "ls", "-q", "--filter", label):
        docker("volume", "rm", *volumes)
    if tags := docker("images", "--format={{.Repository}}:{{.Tag}}", f"berth-kept:{instance}-*"):
        docker("rmi", *tags)
    shutil.rmtree(Path(*docker("info", "--format={{.DockerRootDir}}"), "berth", instance), ignore_errors=True)


class Service:
    """A `berth serve` of the tests' own."""

    def __init__(self, folder, config=CONFIG):
        instance = f"test-{uuid.uuid4().hex}"
        self.folder, self.label, self.url = folder, f"label=berth.instance={instance}", "http://127.0.0.1:0"
        (folder / "berth.toml").write_text(f'instance = "{instance}"\n{config}')
        assert BERTH.exists(), "These tests need the built binary, Docker and the images; run scripts/test"
        self.launch()

    def launch(self):
        url, log = self.folder / "data/url", self.folder / "log"
        url.unlink(missing_ok=True)
        command = [
            BERTH,
            "serve",
            "--config=berth.toml",
            "--data-dir=data",
            f"--listen={self.url.partition('://')[2]}",
        ]
        with log.open("a") as sink:
            self.process = subprocess.Popen(command, cwd=self.folder, stderr=sink)
        until(lambda: url.exists() or self.process.poll() is not None)
        assert url.exists(), log.read_text()
        self.url, self.token = url.read_text(), (self.folder / "data/token").read_text().strip()
        self.env = {**os.environ, "BERTH_URL": self.url, "BERTH_TOKEN": self.token}

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.kill()
        self.launch()

    def close(self):
        self.process.terminate()
        self.process.wait()
        remove_instance(self.label.rpartition("=")[2])


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    service = Service(tmp_path_factory.mktemp("service"))
    yield service
    service.close()


@pytest.fixture(scope="session")
def client(request):
    """Under `scripts/cluster run`, that of the deployed service."""
    if cluster := os.environ.get("BERTH_TEST_CLUSTER"):
        url, token = "http://10.96.0.20:7420", Path(cluster, "identity/token").read_text().strip()
    else:
        service = request.getfixturevalue("service")
        url, token = service.url, service.token
    with Client(url, token) as client:
        yield client


@pytest.fixture
def sandbox(client):
    with client.throwaway() as sandbox:
        yield sandbox


@pytest.fixture
def model_server():
    """Starts a model, and gives its URL.

    Its `script` maps a request to a text, a (tool, arguments), a list of those calls, or a generator of pieces of text.
    """
    servers, broken_rules = [], []

    def make(script):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["content-length"])))
                broken_rules.extend(rules_broken_by(request))
                reply = script(request)
                if inspect.isgenerator(reply):
                    return self.stream(reply)
                message = {"role": "assistant", "content": reply}
                if not isinstance(reply, str):
                    calls = [
                        {"name": name, "arguments": json.dumps(arguments)}
                        for name, arguments in (reply if isinstance(reply, list) else [reply])
                    ]
                    calls = [{"id": uuid.uuid4().hex, "type": "function", "function": call} for call in calls]
                    message |= {"content": "", "tool_calls": calls}
                body = json.dumps(
                    {
                        "id": uuid.uuid4().hex,
                        "model": "scripted",
                        "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
                        "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
                    }
                )
                self.send_response(200)
                self.send_header("content-type", "application/json")
                self.end_headers()
                self.wfile.write(body.encode())

            def stream(self, pieces):
                def send(delta, finish_reason=None):
                    chunk = {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}
                    self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

                self.send_response(200)
                self.send_header("content-type", "text/event-stream")
                self.end_headers()
                with suppress(ConnectionError):
                    for piece in pieces:
                        send({"content": piece})
                    send({}, "stop")
                    self.wfile.write(b"data: [DONE]\n\n")

            def log_message(self, *_):
                pass

        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever).start()
        return f"http://127.0.0.1:{server.server_port}/v1"

    yield make
    for server in servers:
        server.shutdown()
        server.server_close()
    assert not broken_rules, "a real server would have refused a request"


def sleepers(sandbox):
    return len(sandbox.run("pgrep -x sleep").stdout.split())


def lose_storage(service, sandbox):
    """Stops the sandbox, and removes its container, volumes and disk behind the service's back."""
    sandbox.stop()
    unit = sandbox.info().unit
    assert unit, "an empty name would match every sandbox on the engine"
    name = f"name=berth-{unit}"
    if containers := docker("ps", "-aq", "--filter", name):
        docker("rm", "--force", "--volumes", *containers)
    docker("volume", "rm", *docker("volume", "ls", "-q", "--filter", name))
    # The pool of disks is mounted at no path, and the service holds it open.
    for disk in Path(f"/proc/{service.process.pid}/fd").glob(f"*/units/{unit}.ext4"):
        disk.unlink(missing_ok=True)


@contextmanager
def listening(service, folder, args, env, port=0):
    """Runs `berth ARGS` on a free port, with `folder` as its home, and gives its URL. It is killed at the end."""
    env = {**service.env, "HOME": str(folder), "XDG_DATA_HOME": str(folder), **env}
    command = [BERTH, *args, f"--listen=127.0.0.1:{port}"]
    with subprocess.Popen(command, cwd=folder, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            # A warning can name another server.
            lines = (line for line in process.stderr if "WARN" not in line)
            yield next(found[0] for line in lines if (found := re.search(r"https?://\S+", line)))
        finally:
            process.kill()


def scripted(scripts):
    """Makes a model's script from its replies to each prompt. A reply can be a function of the last tool result."""

    def prompt_of(message):
        text = message["content"] if isinstance(message["content"], str) else json.dumps(message["content"])
        return message["role"] == "user" and next((prompt for prompt in scripts if prompt in text), None)

    def script(request):
        messages = request["messages"]
        start = max(at for at, message in enumerate(messages) if prompt_of(message))
        done = sum(message["role"] == "assistant" for message in messages[start:])
        reply = scripts[prompt_of(messages[start])][done]
        return reply(messages[-1]["content"]) if callable(reply) else reply

    return script


@pytest.fixture
def serve_agents(service, model_server, tmp_path):
    """Starts an agent service with a scripted model, and gives its URL. Without `config`, agent.toml must exist."""
    with ExitStack() as stack:

        def serve(script, config=None, *args, **variables):
            if config is not None:
                (tmp_path / "agent.toml").write_text(config)
            # MCP servers are started as `python3`, which must be the tests' own.
            path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
            env = {"OPENAI_BASE_URL": model_server(script), "PATH": path, **variables}
            command = ["agent", "serve", "--config=agent.toml", "--model=openai-chat:scripted", *args]
            return stack.enter_context(listening(service, tmp_path, command, env))

        yield serve


@pytest.fixture
def tenant(client):
    """A tenant of the test's own. `token()` makes its application's token, and `token(USER)` a user's."""
    name = f"acme-{uuid.uuid4().hex[:8]}"
    yield SimpleNamespace(name=name, token=lambda key=None: client.create_token(tenant=name, key=key)[1])
    client.delete_tenant(name, force=True)


@contextmanager
def postgres_with_pgvector(folder):
    """Runs conda-forge's Postgres, which has pgvector, and gives its URL."""
    port = free_port()
    with subprocess.Popen([ROOT / "scripts/pgvector", folder / "postgres", str(port)]) as server:
        try:
            is_ready = [BERTH.parents[1] / "tools/pgvector/bin/pg_isready", "-qh127.0.0.1", f"-p{port}"]
            until(lambda: subprocess.run(is_ready, check=False).returncode == 0)
            yield f"postgres://berth@127.0.0.1:{port}/postgres"
        finally:
            server.send_signal(signal.SIGQUIT)


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path_factory):
    """The flags that put an agent service on each kind of database."""
    if request.param == "sqlite":
        yield []
    else:
        with postgres_with_pgvector(tmp_path_factory.mktemp("database")) as url:
            yield [f"--database={url}"]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def http_mcp_server(port=None, **variables):
    """Runs mcp_server.py on a free port, and gives its URL."""
    port = port or free_port()
    with subprocess.Popen(
        [sys.executable, MCP_SERVER, str(port)], env={"PATH": os.environ["PATH"], **variables}
    ) as server:
        try:
            until(lambda: is_listening(port))
            yield f"http://127.0.0.1:{port}/mcp"
        finally:
            server.kill()


@pytest.fixture(scope="module")
def e2b_variables(service):
    """Points E2B's SDKs at the tests' service, with what `berth e2b env` prints."""
    printed = subprocess.run(
        [BERTH, "e2b", "env"], env=service.env, capture_output=True, text=True, check=True
    )
    variables = dict(shlex.split(line)[1].split("=", 1) for line in printed.stdout.splitlines())
    # With any of these missing, the SDKs would call E2B's hosted service.
    assert service.url.startswith("http://127.0.0.1:")
    assert variables["E2B_API_URL"] == variables["E2B_SANDBOX_URL"] == service.url
    assert variables["E2B_DOMAIN"] == f"localhost:{service.url.rpartition(':')[2]}"
    with pytest.MonkeyPatch.context() as patch:
        for name in [
            name for name in os.environ if name.startswith("E2B_") or name.lower().endswith("_proxy")
        ]:
            patch.delenv(name)
        for name, value in variables.items():
            patch.setenv(name, value)
        yield variables


@pytest.fixture(scope="module")
def berth_variables(service):
    """Points code that makes its own client at the tests' service."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BERTH_URL", service.url)
        patch.setenv("BERTH_TOKEN", service.token)
        yield


async def done(result):
    """Lets one test drive both a synchronous class and its asyncio twin."""
    return await result if inspect.isawaitable(result) else result


async def eventually(probe):
    deadline = time.monotonic() + 120
    while not await done(probe()):
        assert time.monotonic() < deadline, "gave up waiting"
        await asyncio.sleep(0.02)

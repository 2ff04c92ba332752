"""The agent service's sessions with a stateful server made with the official MCP SDK. The model is scripted."""

import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from berth_sandbox import AgentClient
from conftest import MCP_SERVER, http_mcp_server, listening, until

NEW_SESSION = "new session"


def script(request):
    """The prompt is a call, and the answer is its result."""
    last = request["messages"][-1]
    return last["content"] if last["role"] == "tool" else tuple(json.loads(last["content"]))


class Shop:
    """An agent service with that server."""

    def __init__(self, url, token, folder):
        self.url, self.folder = url, folder
        self.agents = AgentClient(url, token)
        self.threads = {}

    def start(self, user, tool, **arguments):
        if user not in self.threads:
            self.threads[user] = self.agents.create_thread(user).id
        self.agents.start(self.threads[user], json.dumps([tool, arguments]))

    def answer(self, user):
        thread = self.agents.wait(self.threads[user])
        assert thread.status == "finished", thread.error
        return thread.answer

    def add(self, user, item):
        self.start(user, "add_to_cart", item=item)
        return self.answer(user)

    def hold(self, user):
        """Begins a call that lasts until `release`."""
        self.start(user, "queue", ticket=str(self.folder / user))
        until((self.folder / user).exists)

    def release(self, user):
        (self.folder / user).unlink()
        return self.answer(user)


@pytest.fixture
def open_shop(service, model_server, tmp_path):
    with ExitStack() as running:

        def open_shop(transport, settings=""):
            if transport == "http":
                address = f'url = "{running.enter_context(http_mcp_server())}"'
            else:
                # The server is the child of a launcher, as it is under `npx`.
                address = f'command = "sh"\nargs = ["-c", "{sys.executable} {MCP_SERVER} stdio; true"]'
            config = f'model = "openai-chat:m"\nserve.sandbox = false\n[mcp.shop]\n{address}\n{settings}'
            (tmp_path / "agent.toml").write_text(config)
            env = {"OPENAI_BASE_URL": model_server(script)}
            serve = ["agent", "serve", f"--config={tmp_path}/agent.toml"]
            shop = Shop(
                running.enter_context(listening(service, tmp_path, serve, env)), service.token, tmp_path
            )
            running.enter_context(shop.agents)
            return shop

        yield open_shop


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_each_user_has_a_session_of_their_own(open_shop, service, client, transport):
    shop = open_shop(transport)
    assert [shop.add("ada", "plum"), shop.add("bob", "fig")] == ["plum", "fig"]
    del shop.threads["ada"]
    assert shop.add("ada", "pear") == "plum pear"

    other = Shop(shop.url, client.create_token(tenant="other")[1], shop.folder)
    with other.agents:
        assert other.add("ada", "quince") == "quince"
    client.delete_tenant("other")


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_users_share_a_session_if_the_config_says_so(open_shop, transport):
    shop = open_shop(transport, "shared = true")
    assert [shop.add("ada", "plum"), shop.add("bob", "fig")] == ["plum", "plum fig"]


@pytest.mark.parametrize("setting", ["max_sessions", "max_sessions_per_tenant"])
def test_at_the_limit_an_idle_session_ends_and_a_busy_one_never_does(open_shop, setting):
    shop = open_shop("http", f"{setting} = 2")
    for user in ("ada", "bob"):
        shop.add(user, "plum")
        shop.hold(user)
    assert f"`{setting}`" in shop.add("cyd", "fig")
    shop.release("bob")
    assert shop.add("cyd", "fig") == "fig"
    shop.release("ada")
    assert shop.add("ada", "pear") == "plum pear"
    again = shop.add("bob", "pear")
    assert NEW_SESSION in again and "plum" not in again


def test_an_idle_process_ends_and_the_next_call_starts_another(open_shop):
    shop = open_shop("stdio", 'idle_timeout = "500ms"')
    shop.hold("bob")
    shop.start("ada", "queue", ticket=os.devnull)
    pid = int(shop.answer("ada"))
    until(lambda: has_ended(pid))
    assert int(shop.release("bob")) != pid
    assert NEW_SESSION in shop.add("ada", "plum")


def test_an_erased_users_process_ends(open_shop, client):
    shop = open_shop("stdio")
    shop.add("bob", "fig")
    shop.start("erased", "queue", ticket=os.devnull)
    pid = int(shop.answer("erased"))
    client.erase_user("erased")
    del shop.threads["erased"]
    assert [shop.add("erased", "pear"), shop.add("bob", "pear")] == ["pear", "fig pear"]
    assert has_ended(pid)

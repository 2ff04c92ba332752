"""What a product needs of the agent service: callers' identities, reviews, attachments, memory and budgets."""

import base64
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import httpx
import pytest
from berth_sandbox import AgentClient, Budget, Client, errors
from conftest import BERTH, MCP_SERVER, ROOT, http_mcp_server, until

NO_SANDBOX = "[serve]\nsandbox = false\n"
CALLER = (
    f'[mcp.shop]\ncommand = "{sys.executable}"\nargs = ["{MCP_SERVER}", "stdio"]\nenv.WITH_CALLER = "1"\n'
)
PNG = (ROOT / "cli/src/agent/orange.png").read_bytes()


def obey(request):
    """A prompt is a JSON list of calls, which are made together. The answer is the last result."""
    last = request["messages"][-1]
    if last["role"] == "tool":
        return last["content"]
    text = last["content"] if isinstance(last["content"], str) else last["content"][0]["text"]
    return json.JSONDecoder().raw_decode(text)[0] if text.startswith("[[") else "Done."


def turn(agents, id, *calls, **options):
    agents.start(id, json.dumps(calls), **options)
    return agents.wait(id)


def test_a_tool_gets_the_caller_and_a_context_that_no_user_can_forge(serve_agents, tenant):
    name = "Zoë 100%"
    with http_mcp_server(WITH_CALLER="1") as mcp:
        url = serve_agents(obey, f'[mcp.shop]\nurl = "{mcp}"\nidentity_headers = true\n{NO_SANDBOX}')
        app, user = AgentClient(url, tenant.token()), AgentClient(url, tenant.token(name))
        id = app.create_thread(name, external_id="chat-1", context={"plan": "é"}).id

        def seen(agents, id, **options):
            return json.loads(turn(agents, id, ("caller", {}), **options).answer)

        first = seen(user, "chat-1", context={"plan": "gold"})
        meta, headers = first["meta"], first["headers"]
        wanted = {"tenant": tenant.name, "user": name, "thread": "chat-1"}
        assert {key: meta[f"berth/{key}"] for key in wanted} == wanted
        assert {key: unquote(headers[f"berth-{key}"]) for key in wanted} == wanted
        assert meta["berth/context"] == json.loads(headers["berth-context"]) == {"plan": "é"}
        assert meta["berth/user-context"] == {"plan": "gold"} and "berth/files" not in meta

        meta = seen(app, id, context={"plan": "team"})["meta"]
        assert (meta["berth/context"], meta["berth/user-context"]) == ({"plan": "team"}, {})
        assert seen(user, user.branch(id).id)["meta"]["berth/context"] == {"plan": "team"}
        assert seen(user, user.create_thread().id, context={"plan": "gold"})["meta"]["berth/context"] == {}
        for forge in (user.create_thread, lambda **fields: user.update_thread(id, **fields)):
            with pytest.raises(errors.ForbiddenError, match="context"):
                forge(context={"plan": "gold"})
        with pytest.raises(errors.InvalidRequestError, match="4 KiB"):
            app.start(id, "Hello", context={"text": "x" * 5000})


def test_a_tool_can_fetch_its_users_files_only_while_its_call_is_open(service, serve_agents, tenant):
    url = serve_agents(obey, f"{CALLER}files = true\n")
    token = tenant.token()
    app = AgentClient(url, token)
    Client(service.url, token).sandbox("bob").write("secret", "bob's")
    id = app.create_thread("ada").id
    seen = json.loads(
        turn(app, id, ("caller", {"fetch": "attachments/a b.txt"}), attachments={"a b.txt": b"plum"}).answer
    )
    assert seen["fetched"] == [200, "plum"]
    assert json.loads(turn(app, id, ("caller", {"fetch": "secret"})).answer)["fetched"][0] == 404
    files = seen["meta"]["berth/files"]
    for right in (files["token"], files["token"].split(".")[0] + ".x", token, "x"):
        headers = {"authorization": f"Bearer {right}"}
        assert (
            httpx.get(files["url"], params={"path": "attachments/a b.txt"}, headers=headers).status_code
            == 401
        )


def test_an_anonymous_server_learns_nothing_of_the_caller(serve_agents, tenant):
    app = AgentClient(serve_agents(obey, f"{CALLER}anonymous = true\n{NO_SANDBOX}"), tenant.token())
    id = app.create_thread("ada", context={"plan": "gold"}).id
    meta = json.loads(turn(app, id, ("caller", {})).answer)["meta"]
    assert [name for name in meta if name.startswith("berth/")] == ["berth/call"]


def test_the_reviewer_and_the_tool_get_a_file_only_as_it_was_when_the_call_began_to_wait(
    service, serve_agents, tenant
):
    url = serve_agents(obey, f'interrupt_on.caller.decided_by = "reviewers"\n{CALLER}files = true\n')
    app, user = AgentClient(url, tenant.token()), AgentClient(url, tenant.token("ada"))
    sandbox = Client(service.url, tenant.token()).sandbox("ada")
    id = user.create_thread().id

    def ask(path):
        return turn(user, id, ("caller", {"fetch": path})).approvals[0]

    def fetched_after(approval):
        app.resume(id, {approval.id: "approve"})
        answer = app.wait(id).answer
        return json.loads(answer[answer.index('{"meta"') :])["fetched"]

    sandbox.write("report", "good")
    approval = ask("report")
    assert app.file(id, "/workspace/report") == b"good"
    sandbox.write("report", "bad")
    status, text = fetched_after(approval)
    assert status == 409 and "has changed since" in text

    approval = ask("report")
    sandbox.write("report", "good")
    with pytest.raises(errors.BerthError, match="has changed since"):
        app.file(id, "./report")
    assert user.file(id, "report") == b"good"
    sandbox.write("report", "bad")
    assert fetched_after(approval) == [200, "bad"]

    approval = ask("late")
    sandbox.write("late", "unseen")
    assert "no part of this call's review" in fetched_after(approval)[1]

    first = ask("report")
    app.resume(id, {first.id: ("edit", {"fetch": "late"})})
    [second] = app.wait(id).approvals
    assert second.id != first.id and fetched_after(second) == [200, "unseen"]


def test_a_review_cannot_be_got_round_and_is_audited(service, serve_agents, tenant, database, tmp_path):
    (tmp_path / "back.toml").write_text("serve.sandbox = false")
    config = f"""interrupt_on = {{ caller.decided_by = "reviewers", ls = true }}\n{CALLER}{NO_SANDBOX}
        agents.back = "back.toml"\nuser_agents = ["default"]"""
    url = serve_agents(obey, config, *database)
    token = tenant.token()
    app, user = AgentClient(url, token), AgentClient(url, tenant.token("ada"))
    assert (user.agents(), app.agents()) == (["default"], ["back", "default"])
    with pytest.raises(errors.ForbiddenError, match="choose from: default"):
        user.create_thread(agent="back")
    assert turn(user, app.create_thread("ada", agent="back").id).answer == "Done."

    id = user.create_thread().id
    reviewed, own = turn(user, id, ("caller", {}), ("ls", {"path": "/"})).approvals
    assert (reviewed.needs_reviewer, own.needs_reviewer) == (True, False)
    for decision in ("approve", ("edit", {}), ("respond", "Published."), "reject"):
        with pytest.raises(errors.ForbiddenError, match="only a reviewer"):
            user.resume(id, {own.id: "approve", reviewed.id: decision})
    with pytest.raises(errors.ForbiddenError):
        user.resume(id, {own.id: "approve"}, reviewer="grace")
    app.resume(id, {reviewed.id: "approve"}, reviewer="grace")
    app.wait(id)
    # A copy of the thread must not get to use the one approval again.
    for each in (user.branch(id).id, id):
        user.resume(each, {user.thread(each).approvals[0].id: ("reject", "No.")})
        assert user.wait(each).status == "finished"

    user.delete_thread(id)
    records = [(each.tool, each.outcome, each.decided_by, each.person) for each in app.audit(thread=id)]
    assert records == [
        ("caller", "ok", "", ""),
        ("ls", "reject", "user", "ada"),
        ("caller", "approve", "reviewer", "grace"),
    ]
    assert [each.action for each in app.audit("ada")].count("call") == 1
    with pytest.raises(errors.ForbiddenError):
        user.audit()
    Client(service.url, token).erase_user("ada")
    assert app.audit() == [] and [row.user for row in app.spending()] == [""]


@pytest.mark.parametrize("config", ["", NO_SANDBOX])
def test_attachments_are_saved_and_images_are_shown(service, serve_agents, tenant, config, tmp_path):
    requests = []
    url = serve_agents(lambda request: requests.append(request) or obey(request), config)
    token = tenant.token("ada")
    user = AgentClient(url, token)
    id = user.create_thread().id
    large = bytes(range(256)) * (80 << 10)
    user.start(id, "", attachments={"C:\\me\\chart.png": PNG, "../../a.csv": b"1", "large.bin": large})
    assert (user.wait(id).error, user.thread(id).title) == ("", "chart.png")
    assert base64.b64encode(PNG).decode() in json.dumps(requests[0])
    (tmp_path / "a.csv").write_text("2")
    read = json.dumps([["read_file", {"file_path": "attachments/a-2.csv"}]])
    env = {**service.env, "BERTH_AGENT_URL": url, "BERTH_TOKEN": token}
    command = [BERTH, "thread", "run", "--thread", id, "--attach", tmp_path / "a.csv", read]
    assert subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout.endswith(
        "\n2\n"
    )
    assert user.file(id, "attachments/a.csv") == b"1"
    assert user.run(id, user.thread(id).run_id) == user.runs(id)[0]
    assert len({message["id"] for message in user.messages(id) if message["created_at"]}) == 6
    assert [run.status for run in user.runs(id) if run.created_at <= run.started_at < run.ended_at] == [
        "finished"
    ] * 2
    for attachments, cause in [({"..": b""}, "name"), ({"a": large, "b": large[: 13 << 20]}, "32 MiB")]:
        with pytest.raises(errors.InvalidRequestError, match=cause):
            user.start(id, "Read.", attachments=attachments)


def test_threads_that_attach_one_name_at_once_each_get_their_own_file(serve_agents, tenant):
    agents = AgentClient(serve_agents(obey, ""), tenant.token("ada"))
    ids = [agents.create_thread().id for _ in range(6)]
    for id in ids:
        agents.start(id, "Hello", attachments={"a.txt": id.encode()})
    assert {agents.wait(id).status for id in ids} == {"finished"}
    names = ["a.txt", *(f"a-{number}.txt" for number in range(2, 7))]
    assert {agents.file(ids[0], f"attachments/{name}").decode() for name in names} == set(ids)


def test_the_command_line_attaches_a_file_for_an_agent_that_has_no_files(model_server, service, tmp_path):
    (tmp_path / "agent.toml").write_text('model = "openai-chat:scripted"\nplain = true')
    (tmp_path / "note.txt").write_bytes("café au lait".encode("utf-16"))
    env = {**service.env, "OPENAI_BASE_URL": model_server(lambda request: str(request["messages"][-1]))}
    command = [BERTH, "agent", "run", "-c", "agent.toml", "--data-dir=data", "--attach=note.txt", "Read."]
    assert (
        "café au lait"
        in subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=True).stdout
    )


@pytest.fixture
def embedder():
    """An embedding server whose vectors count the words in `words`. It refuses long texts, and can be down."""
    state = SimpleNamespace(words=["plum", "fig"], is_down=False)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            texts = json.loads(self.rfile.read(int(self.headers["content-length"])))["input"]
            vectors = [[0.1, *(text.count(word) for word in state.words)] for text in texts]
            self.send_response(503 if state.is_down else 400 if max(map(len, texts)) > 300 else 200)
            self.end_headers()
            data = [{"index": index, "embedding": vector} for index, vector in enumerate(vectors)]
            self.wfile.write(json.dumps({"data": data[::-1]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        state.config = (
            f'[embeddings]\nmodel = "openai:words"\nbase_url = "http://127.0.0.1:{server.server_port}"\n'
        )
        yield state
        server.shutdown()


def test_the_index_follows_the_memory(serve_agents, tenant, database, embedder):
    config = f"""routes."/memories/" = "store"
        permissions = [{{ operations = ["read"], paths = ["/memories/private/**"], mode = "deny" }}]
        {embedder.config}{NO_SANDBOX}"""
    url = serve_agents(obey, config, *database)
    app = AgentClient(url, tenant.token())
    id = app.create_thread("ada").id

    def found(query, user="ada"):
        return [
            (match.path, match.line) for match in app.search_memory(user, query).matches if match.score > 0.9
        ]

    long = "Nothing here. " * 100 + "\n\n" + "A fig. " * 70
    app.write_memory(
        "ada", {"/memories/a": "A plum.", "/memories/b/c": long.encode("utf-16"), "/memories/d": PNG}
    )
    app.write_memory("adam", {"/memories/his": "plum"})
    app.write_memory("eve", {"/memories/a.pdf": "%PDF-1.3\nplum"})
    assert (found("plum", "eve"), app.search_memory("eve", "plum").unsearched_files) == ([], 1)
    assert (found("plum"), found("fig")) == ([("/memories/a", 1)], [("/memories/b/c", 3)])
    assert app.search_memory("ada", "plum").unsearched_files == 1

    embedder.is_down = True
    turn(app, id, ("edit_file", {"file_path": "/memories/a", "old_string": "plum", "new_string": "fig"}))
    app.write_memory("ada", {"/memories/private/e": "A plum or a pear."})
    assert "grep still works" in turn(app, id, ("search_memory", {"query": "fig"})).answer
    embedder.is_down = False
    app.delete_memory("ada", "/memories/b")
    assert (found("plum"), found("fig")) == ([("/memories/private/e", 1)], [("/memories/a", 1)])
    answer = turn(app, id, ("search_memory", {"query": "plum", "limit": 1})).answer
    assert "A fig." in answer and "private" not in answer

    embedder.words = ["pear", "quince", "fig"]
    assert found("pear") == [("/memories/private/e", 1)]
    assert [file.path for file in app.list_memory("ada")] == [
        "/memories/a",
        "/memories/d",
        "/memories/private/e",
    ]
    assert app.read_memory("ada", "/memories/a") == b"A fig."
    with pytest.raises(errors.ForbiddenError):
        AgentClient(url, tenant.token("ada")).read_memory("ada", "/memories/private/e")
    with pytest.raises(errors.BerthError, match="start it with /memories/"):
        app.write_memory("ada", {"/memories/../x": ""})
    app.delete_memory("ada", "/")
    assert (app.list_memory("ada"), found("fig"), len(app.list_memory("adam"))) == ([], [], 1)


def test_a_budget_stops_a_run_which_goes_on_once_it_is_raised(service, serve_agents, tenant, database):
    config = f"""{NO_SANDBOX}budget_per_user = {{ tokens = 2, period = "total" }}
        prices."openai-chat:scripted" = {{ input = 250_000, output = 1_000_000 }}"""
    url = serve_agents(obey, config, *database)
    token, name = tenant.token(), 'a"\\da'
    app, user = AgentClient(url, token), AgentClient(url, tenant.token(name))
    id = user.create_thread().id
    stopped = turn(user, id, ("write_file", {"file_path": "/a", "content": ""}))
    assert stopped.status == "failed" and "the user has spent the budget of 2 tokens" in stopped.error
    assert turn(app, app.create_thread("bob").id).status == "finished"
    for agents, whose in [(user, name), (app, "")]:
        with pytest.raises(errors.ForbiddenError):
            agents.set_budget(whose, Budget())
    app.set_budget(name, Budget(cost=100))
    user.resume(id)
    assert user.wait(id).status == "finished"

    rows = [(row.user, row.calls, row.usage.output_tokens, row.cost) for row in app.spending()]
    assert rows == [("", 3, 3, 3.75), (name, 2, 2, 2.5), ("bob", 1, 1, 1.25)]
    assert ([row.user for row in user.spending()], user.budget().budget_cost_used) == ([name], 2.5)
    labels = f'tenant="{tenant.name}",model="openai-chat:scripted"'
    metrics = httpx.Client(base_url=url, headers={"authorization": f"Bearer {token}"})
    assert f"berth_agent_cost_total{{{labels}}} 3.75\n" in metrics.get("/metrics").text
    assert f'input_tokens_total{{{labels},user="a\\"\\\\da"}} 2\n' in metrics.get("/metrics?by=user").text

    AgentClient(url, service.token, tenant=tenant.name).set_budget("", Budget(cost=3.75, period="total"))
    assert "the tenant has spent the budget of 3.75" in turn(user, id).error


def test_a_call_that_is_cancelled_before_its_first_token_is_charged_for_its_input(serve_agents, tenant):
    asked, ended = threading.Event(), threading.Event()

    def silent(_):
        asked.set()
        ended.wait()
        return "Too late."

    app = AgentClient(serve_agents(silent, NO_SANDBOX), tenant.token())
    id = app.create_thread("ada").id
    app.start(id, "word" * 5000)
    asked.wait()
    app.cancel(id)
    ended.set()
    [row] = until(lambda: app.spending("ada"))
    assert row.usage.input_tokens >= 5000 and row.usage.output_tokens == 0


def test_a_reply_that_is_cancelled_is_charged_and_a_cost_needs_a_price(serve_agents, tenant):
    ended = threading.Event()

    def pieces(_):
        yield "word" * 50
        ended.wait()

    app = AgentClient(serve_agents(pieces, NO_SANDBOX), tenant.token())
    id = app.create_thread("ada").id
    app.start(id, "Write.")
    next(event for event in app.events(id) if event.type == "text_delta")
    app.cancel(id)
    ended.set()
    [row] = until(lambda: app.spending("ada"))
    assert (row.usage.output_tokens, row.unpriced_calls) == (50, 1)
    app.set_budget("ada", Budget(cost=5))
    assert "has no price" in turn(app, id).error


def test_the_command_line_shows_and_sets_a_budget(service, serve_agents, tenant):
    url, token = serve_agents(obey, f"{NO_SANDBOX}budget_per_tenant.tokens = 2"), tenant.token()
    app = AgentClient(url, token)
    assert turn(app, app.create_thread("ada").id).answer == "Done."
    assert "the tenant has spent" in turn(app, app.create_thread("bob").id).error

    def budget(*flags):
        env = {**service.env, "BERTH_AGENT_URL": url, "BERTH_TOKEN": token}
        return json.loads(subprocess.check_output([BERTH, "thread", "budget", "--json", *flags], env=env))

    assert budget() == {"period": "month", "tokens": 2, "tokens_used": 2, "cost": None, "cost_used": 0}
    assert (budget("--user=ada"), budget("--user=ada", "--cost=5")["cost"]) == (None, 5)

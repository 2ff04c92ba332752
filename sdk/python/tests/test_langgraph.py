"""The agent service through the real LangGraph SDK and the real Deep Agents. The models are scripted."""

import base64
import json
import re
import ssl
import subprocess
import threading
import uuid
from contextlib import ExitStack

import httpx
import pytest
from berth_sandbox import AgentClient, Client
from conftest import BERTH, ROOT, free_port, listening, scripted, until
from deepagents import create_deep_agent
from langchain_core.messages import convert_to_messages
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph_sdk import errors, get_client, get_sync_client

CONFIG = """
interrupt_on = { delete = true }
serve = { sandbox = false, cors_origins = ["https://chat.example.com/"] }
"""
MODES = ["values", "messages-tuple", "updates"]


def say(text, **fields):
    return {"messages": [{"type": "human", "content": text, **fields}]}


def texts(values):
    return [message["content"] for message in values["messages"]]


@pytest.fixture
def gate():
    """The model's reply to "Wait." is held until this is set."""
    gate = threading.Event()
    yield gate
    gate.set()


@pytest.fixture
def script(gate):
    def held(_):
        yield "Nearly "
        gate.wait()
        yield "there."

    replies = iter(range(1, 100))
    return scripted(
        {
            "Count.": [lambda _: str(next(replies))],
            "Wait.": [held],
            "Tidy.": [
                ("write_file", {"file_path": "/a", "content": "plum"}),
                ("delete", {"file_path": "/a"}),
                held,
            ],
            "Delegate.": [
                ("task", {"subagent_type": "general-purpose", "description": "Count."}),
                "Delegated.",
            ],
            "Fail.": [""] * 3,
        }
    )


@pytest.fixture
def url(serve_agents, script, gate):
    yield serve_agents(script, CONFIG)
    gate.set()


@pytest.fixture
def sdk(url, tenant):
    return get_sync_client(url=url, api_key=tenant.token("ada"))


async def test_a_stream_is_rejoined_after_a_kill_and_an_interrupt_is_resumed(
    service, tenant, model_server, script, gate, tmp_path
):
    (tmp_path / "agent.toml").write_text(CONFIG)
    command = ["agent", "serve", "--config=agent.toml", "--model=openai-chat:scripted"]
    env, port = {"OPENAI_BASE_URL": model_server(script)}, free_port()
    with ExitStack() as running:
        url = running.enter_context(listening(service, tmp_path, command, env, port))
        sdk = get_client(url=url, api_key=tenant.token("ada"))
        id = (await sdk.threads.create())["thread_id"]
        parts = [
            part
            async for part in sdk.runs.stream(id, "default", input=say("Tidy.", id="mine"), stream_mode=MODES)
        ]
        assert parts[0].event == "metadata"
        values = [part.data for part in parts if part.event == "values"]
        assert [len(each["messages"]) for each in values] == [1, 2, 3, 4, 4]
        assert (values[0]["messages"][0]["id"], values[-1]["files"]) == ("mine", {"/a": "plum"})
        updated = [node for part in parts if part.event == "updates" for node in part.data]
        assert updated == ["model", "tools", "model", "__interrupt__"]
        [interrupt] = values[-1]["__interrupt__"]
        assert interrupt["value"]["action_requests"][0]["args"] == {"file_path": "/a"}
        state = await sdk.threads.get_state(id)
        assert state["interrupts"] == state["tasks"][0]["interrupts"] == [interrupt]
        assert (await sdk.threads.get(id))["status"] == "interrupted"
        assert (await sdk.runs.get(id, parts[0].data["run_id"]))["status"] == "success"

        # The SDK rejoins by itself, with the id of its last event.
        command_to_resume = {"resume": {"decisions": [{"type": "approve"}]}}
        chunks, ids = {}, []
        async for part in sdk.runs.stream(id, "default", command=command_to_resume, stream_mode=MODES):
            ids.append(part.id)
            if part.event == "values":
                last = part.data
            if part.event == "messages" and (chunk := part.data[0])["type"] == "AIMessageChunk":
                chunks[chunk["id"]] = chunks.get(chunk["id"], "") + chunk["content"]
                if not gate.is_set():
                    running.close()
                    gate.set()
                    running.enter_context(listening(service, tmp_path, command, env, port))
        answer = last["messages"][-1]
        assert (
            list(chunks.values()) == ["Nearly ", "Nearly there."]
            and chunks[answer["id"]] == answer["content"]
        )
        assert len(set(ids)) == len(ids) and "files" not in last
        assert [message.type for message in convert_to_messages(last["messages"])] == [
            "human",
            *["ai", "tool"] * 2,
            "ai",
        ]

        run, _ = await sdk.runs.list(id)
        again = [part.id async for part in sdk.runs.join_stream(id, run["run_id"], last_event_id=ids[1])]
        assert again == ids[2:]
        assert await sdk.runs.join(id, run["run_id"]) == last


def test_threads_keep_their_ids_and_are_found_by_metadata(sdk):
    [assistant] = sdk.assistants.search(graph_id="default", metadata={"created_by": "system"})
    assert sdk.assistants.get(str(uuid.UUID(assistant["assistant_id"]))) == assistant
    chosen = str(uuid.uuid4())
    assert sdk.threads.create(thread_id=chosen, metadata={"topic": "a"})["thread_id"] == chosen
    assert sdk.threads.create(thread_id=chosen, if_exists="do_nothing")["metadata"] == {"topic": "a"}
    with pytest.raises(errors.ConflictError):
        sdk.threads.create(thread_id=chosen)
    sdk.runs.wait("later", assistant["assistant_id"], input=say("Count."), if_not_exists="create")
    sdk.threads.update(chosen, metadata={"pinned": True})

    def found(**search):
        return [thread["thread_id"] for thread in sdk.threads.search(**search)]

    assert found() == found(sort_by="updated_at", sort_order="asc") == ["later", chosen]
    assert found(metadata={"topic": "a", "pinned": True}) == found(offset=1) == [chosen]
    assert (
        found(metadata={"graph_id": "default"})
        == found(metadata={"assistant_id": assistant["assistant_id"]})
        == ["later"]
    )
    assert found(status="busy") == []
    sdk.threads.delete(chosen)
    assert found() == ["later"]


def test_each_strategy_for_a_busy_thread(sdk, gate):
    def busy_thread():
        id = sdk.threads.create()["thread_id"]
        parts = sdk.runs.stream(
            id, "default", input=say("Wait."), stream_mode="messages-tuple", on_disconnect="continue"
        )
        run_id = next(parts).data["run_id"]
        next(parts)
        parts.close()
        return id, run_id

    for strategy, kept in [("interrupt", ["Wait.", "Count.", "1"]), ("rollback", ["Count.", "2"])]:
        id, first = busy_thread()
        with pytest.raises(errors.ConflictError):
            sdk.runs.create(id, "default", input=say("Count."), multitask_strategy="reject")
        assert texts(sdk.runs.wait(id, "default", input=say("Count."), multitask_strategy=strategy)) == kept
        assert sdk.runs.get(id, first)["status"] == "interrupted"

    id = sdk.threads.create()["thread_id"]
    parts = sdk.runs.stream(id, "default", input=say("Wait."), on_disconnect="cancel")
    run_id = next(parts).data["run_id"]
    parts.close()
    until(lambda: sdk.runs.get(id, run_id)["status"] == "interrupted")

    id, _ = busy_thread()
    dropped, kept = (sdk.runs.create(id, "default", input=say("Count."))["run_id"] for _ in range(2))
    sdk.runs.cancel(id, dropped, wait=True)
    assert [run["status"] for run in sdk.runs.list(id)] == ["pending", "interrupted", "running"]
    gate.set()
    assert texts(sdk.runs.join(id, kept)) == ["Wait.", "Nearly there.", "Count.", "3"]


def test_a_rollback_and_a_dismissal_with_a_prompt_in_the_queue(sdk):
    def with_queue(prompt):
        id = sdk.threads.create()["thread_id"]
        first = sdk.runs.create(id, "default", input=say("Wait."))["run_id"]
        until(lambda: sdk.threads.get(id)["values"].get("messages"))
        return id, first, prompt and sdk.runs.create(id, "default", input=say(prompt))["run_id"]

    id, first, _ = with_queue(None)
    sdk.runs.cancel(id, first, wait=True, action="rollback")
    assert texts(sdk.threads.get_state(id)["values"]) == []

    id, _, queued = with_queue("Count. Queued.")
    assert texts(sdk.runs.wait(id, "default", input=say("Count."), multitask_strategy="rollback")) == [
        "Count.",
        "1",
    ]
    assert sdk.runs.get(id, queued)["status"] == "interrupted"

    id, first, _ = with_queue("Count.")
    with pytest.raises(httpx.HTTPStatusError, match="its prompt stays"):
        sdk.runs.cancel(id, first, wait=True, action="rollback")

    id, first, _ = with_queue("Tidy.")
    queued = sdk.runs.create(id, "default", input=say("Count. Queued."))["run_id"]
    sdk.runs.cancel(id, first, wait=True)
    until(lambda: sdk.threads.get(id)["status"] == "interrupted")
    sdk.runs.wait(id, "default", command={"goto": "__end__"})
    assert texts(sdk.runs.join(id, queued))[-2] == "Count. Queued."


def test_each_kind_of_decision_over_http(sdk, gate):
    gate.set()
    for decision, result in [
        ({"type": "reject", "message": "Keep it."}, "not run. Keep it."),
        ({"type": "respond", "message": "Gone."}, "Gone."),
        (
            {"type": "edit", "edited_action": {"name": "delete", "args": {"file_path": "/b"}}},
            "edited this call",
        ),
    ]:
        id = sdk.threads.create()["thread_id"]
        sdk.runs.wait(id, "default", input=say("Tidy."))
        values = sdk.runs.wait(id, "default", command={"resume": {"decisions": [decision]}})
        assert result in texts(values)[-2] and "/a" in values["files"]
    assert (
        "empty reply"
        in sdk.runs.wait(id, "default", input=say("Fail."), raise_error=False)["__error__"]["message"]
    )


def test_an_edit_that_the_limit_on_runs_refuses_changes_nothing(serve_agents, script, gate, tenant):
    url = serve_agents(script, "serve = { sandbox = false, runs_per_user = 1 }")
    sdk = get_sync_client(url=url, api_key=tenant.token("ada"))
    id = sdk.threads.create()["thread_id"]
    before = sdk.runs.wait(id, "default", input=say("Count."))
    sdk.runs.create(sdk.threads.create()["thread_id"], "default", input=say("Wait."))
    newest, *older = sdk.threads.get_history(id)
    assert sdk.threads.get_history(id, before=newest["checkpoint"]) == older
    with pytest.raises(httpx.HTTPStatusError, match="runs already"):
        sdk.runs.create(id, "default", input=say("Count. Edited."), checkpoint=older[-1]["checkpoint"])
    assert sdk.threads.get(id)["values"] == before
    gate.set()


def test_a_chat_ui_edits_regenerates_attaches_and_dismisses(sdk, gate):
    id = sdk.threads.create()["thread_id"]

    def run(input, steps_back=0, **options):
        history = sdk.threads.get_history(id)
        ids = [state["checkpoint"]["checkpoint_id"] for state in history]
        assert ids == sorted(set(ids), reverse=True)
        assert [state["parent_checkpoint"] for state in history[:-1]] == [
            state["checkpoint"] for state in history[1:]
        ]
        return sdk.runs.wait(
            id, "default", input=input, checkpoint=history[steps_back]["checkpoint"], **options
        )

    run(say("Count."))
    assert texts(run(say("Count. More."))) == ["Count.", "1", "Count. More.", "2"]
    assert texts(run(None, steps_back=1)) == ["Count.", "1", "Count. More.", "3"]
    assert texts(run(say("Count. Edited."), steps_back=2)) == ["Count.", "1", "Count. Edited.", "4"]

    file = {
        "type": "file",
        "mimeType": "text/csv",
        "data": base64.b64encode(b"a,b").decode(),
        "metadata": {"filename": "t.csv"},
    }
    assert run(say([{"type": "text", "text": "Tidy."}, file]))["files"]["/attachments/t.csv"] == "a,b"
    assert "__interrupt__" not in run(None, command={"goto": "__end__", "update": None})
    assert sdk.threads.get(id)["status"] == "idle" and "/a" in sdk.threads.get_state(id)["values"]["files"]

    parts = sdk.runs.stream(id, "default", input=say("Delegate."), stream_mode=MODES, stream_subgraphs=True)
    inner = {part.event.partition("|")[0]: part.data for part in parts if "|tools:" in part.event}
    assert (texts(inner["values"]), inner["messages"][0]["id"]) == (
        ["5"],
        inner["values"]["messages"][0]["id"],
    )
    *_, failure = sdk.runs.stream(id, "default", input=say("Fail."))
    assert failure.event == "error" and "empty reply" in failure.data["message"]
    assert "empty reply" in sdk.runs.list(id, status="error")[0]["error"]


def test_threads_for_which_the_application_names_no_user_share_nothing(service, serve_agents, tenant):
    steps = [("execute", {"command": "echo x >> log; wc -l < log"}), lambda output: output]
    url, token = serve_agents(scripted({"Log.": steps}), ""), tenant.token()
    sdk = get_sync_client(url=url, api_key=token)
    ids = [
        sdk.threads.create(metadata=metadata)["thread_id"]
        for metadata in [None, None, *[{"user_id": "ada"}] * 2]
    ]
    assert [texts(sdk.runs.wait(id, "default", input=say("Log.")))[-1][0] for id in ids] == list("1112")
    for id in ids:
        sdk.threads.delete(id)
    assert [sandbox.key for sandbox in Client(service.url, token).sandboxes()] == ["ada"]


@pytest.mark.parametrize("config", ["", "serve.sandbox = false"])
def test_the_sandbox_of_an_unnamed_user_lasts_as_long_as_the_threads_that_use_it(
    service, serve_agents, tenant, tmp_path, config
):
    (tmp_path / "worker.toml").write_text("")
    start = ("start_async_task", {"subagent_type": "worker", "description": "Work."})
    scripts = {"Begin.": [start, "Begun.", "Noted."], "Work.": [("execute", {"command": "true"}), "Done."]}
    config += '\nserve.agents.worker = "worker.toml"'
    config += '\nasync_subagents = [{ name = "worker", description = "Works.", wake_parent = false }]'
    url, token = serve_agents(scripted(scripts), config), tenant.token()
    sdk, berth, sandboxes = (
        get_sync_client(url=url, api_key=token),
        AgentClient(url, token),
        Client(service.url, token),
    )
    parent = sdk.threads.create()["thread_id"]
    sdk.runs.wait(parent, "default", input=say("Begin."))
    [task] = [thread.id for thread in berth.threads() if thread.id != parent]
    assert berth.wait(task).answer == "Done."
    berth.delete_thread(task)
    assert len(list(sandboxes.sandboxes())) == bool(berth.thread(parent).sandbox_key)
    berth.delete_thread(parent)
    assert list(sandboxes.sandboxes()) == []


def test_a_user_cannot_pass_a_thread_off_as_anothers(url, tenant):
    app, eve = (get_sync_client(url=url, api_key=tenant.token(key)) for key in (None, "eve"))
    bob = {"user_id": "bob"}
    eve.threads.create(thread_id="order-42", metadata={"user_id": "eve"})
    for forge in (
        lambda: eve.threads.create(metadata=bob),
        lambda: eve.threads.update("order-42", metadata=bob),
    ):
        with pytest.raises(errors.PermissionDeniedError, match="user_id"):
            forge()
    for metadata in (bob, None):
        with pytest.raises(errors.ConflictError, match="another user's"):
            app.threads.create(thread_id="order-42", metadata=metadata, if_exists="do_nothing")
        with pytest.raises(errors.ConflictError, match="another user's"):
            app.runs.create(
                "order-42", "default", input=say("Count."), metadata=metadata, if_not_exists="create"
            )
    assert eve.runs.list("order-42") == []
    for _ in range(2):
        app.runs.wait("order-43", "default", input=say("Count."), metadata=bob, if_not_exists="create")


def test_a_review_applies_only_to_the_call_that_was_seen(service, serve_agents, tenant):
    scripts = {name: [("delete", {"file_path": name}), "Gone."] for name in ("/one", "/two", "/three")}
    url = serve_agents(
        scripted(scripts), 'interrupt_on.delete.decided_by = "reviewers"\nserve.sandbox = false'
    )
    token = tenant.token()
    app, user = get_sync_client(url=url, api_key=token), get_sync_client(url=url, api_key=tenant.token("ada"))
    id = user.threads.create()["thread_id"]

    def ask(prompt):
        user.runs.wait(id, "default", input=say(prompt))
        return app.threads.get_state(id)["interrupts"][0]["id"]

    seen, waiting, yes = ask("/one"), ask("/two"), {"decisions": [{"type": "approve"}]}
    for answer, cause in [(yes, "which interrupt"), ({seen: yes}, "waits now")]:
        with pytest.raises(httpx.HTTPStatusError, match=cause):
            app.runs.wait(id, "default", command={"resume": answer})
    app.runs.wait(id, "default", command={"resume": {waiting: yes}}, metadata={"reviewer": "rita"})

    def review(*flags):
        env = {**service.env, "BERTH_AGENT_URL": url, "BERTH_TOKEN": token}
        command = [BERTH, "thread", "resume", id, "--approve", "--reviewer=sam", *flags]
        return subprocess.run(command, env=env, capture_output=True, text=True, check=False)

    waiting = ask("/three")
    for flags in ([], [f"--approval={seen}"]):
        assert re.search(f"/three.* add --approval {waiting}", review(*flags).stderr)
    assert review(f"--approval={waiting}").stdout == "Gone.\n"
    records = [(json.loads(each.arguments), each.person) for each in AgentClient(url, token).audit()]
    assert records == [({"file_path": "/three"}, "sam"), ({"file_path": "/two"}, "rita")]


def test_a_run_is_joined_in_its_own_modes_and_its_files_can_be_fetched(sdk, url, tenant):
    id = sdk.threads.create()["thread_id"]
    file = {"type": "file", "filename": "a b.html", "base64": base64.b64encode(b"\xff<script>").decode()}
    run = sdk.runs.create(
        id, "default", input=say(["Count.", file]), stream_mode="messages-tuple", metadata={"a": 1}
    )
    assert {part.event for part in sdk.runs.join_stream(id, run["run_id"])} == {"metadata", "messages"}
    assert run["metadata"] == {"a": 1}
    for path, status in [("missing", 404), ("/attachments/a b.html", 200)]:
        reply = httpx.get(
            f"{url}/threads/{id}/file", params={"path": path}, headers={"x-api-key": tenant.token("ada")}
        )
        assert reply.status_code == status
    assert (reply.content, reply.headers["content-type"]) == (b"\xff<script>", "application/octet-stream")
    for unsupported in ({"webhook": "/hook"}, {"after_seconds": 5}, {"interrupt_before": ["tools"]}):
        with pytest.raises(errors.UnprocessableEntityError, match="Berth"):
            sdk.runs.create(id, "default", input=say("Count."), **unsupported)


def test_a_regeneration_keeps_attachments_and_a_refused_one_changes_nothing(sdk):
    id = sdk.threads.create()["thread_id"]
    file = {"type": "file", "filename": "a.txt", "mime_type": "text/plain", "base64": "cGx1bQ=="}
    first = sdk.runs.wait(id, "default", input=say(["Count.", file]))
    [prompted] = [state for state in sdk.threads.get_history(id) if len(state["values"]["messages"]) == 1]
    with pytest.raises(httpx.HTTPStatusError, match="4 KiB"):
        sdk.runs.wait(id, "default", checkpoint=prompted["checkpoint"], context={"a": "a" * 5000})
    with pytest.raises(httpx.HTTPStatusError, match="JSON values"):
        sdk.runs.wait(id, "default", input={"messages": ["a"] * 300_000})
    assert sdk.threads.get(id)["values"] == first
    again = sdk.runs.wait(id, "default", checkpoint=prompted["checkpoint"])
    assert (texts(again)[1], again["files"]) == ("2", {"/attachments/a.txt": "plum"})
    assert sdk.runs.join(id, sdk.runs.list(id)[-1]["run_id"]) == first


@pytest.mark.parametrize("mode", [{}, {"mode": "fork"}])
def test_deep_agents_uses_a_berth_agent_as_an_async_subagent(url, tenant, model_server, mode):
    token = tenant.token("ada")
    start = ("start_async_task", {"subagent_type": "counter", "description": "Count."})
    scripts = {"Begin.": [start, lambda started: started]}
    model = ChatOpenAI(model="scripted", api_key="none", base_url=model_server(scripted(scripts)))
    subagent = {"name": "counter", "description": "Counts.", "graph_id": "default", "url": url, **mode}
    agent = create_deep_agent(
        model=model,
        subagents=[{**subagent, "headers": {"Authorization": f"Bearer {token}"}}],
        checkpointer=InMemorySaver(),
    )
    config = {"configurable": {"thread_id": "parent"}}
    started = agent.invoke(say("Begin."), config)["messages"][-1].content
    berth = AgentClient(url, token)
    [task] = berth.threads()
    assert task.id in started and berth.wait(task.id).answer == "1"
    assert ("Begin." in str(berth.messages(task.id))) == bool(mode)

    scripts["Check."] = [("check_async_task", {"task_id": task.id}), lambda checked: checked]
    scripts["Update."] = [("update_async_task", {"task_id": task.id, "message": "Wait."}), "Updated."]
    scripts["Cancel."] = [("cancel_async_task", {"task_id": task.id}), "Cancelled."]
    checked = json.loads(agent.invoke(say("Check."), config)["messages"][-1].content)
    assert (checked["status"], checked["result"]) == ("success", "1")
    agent.invoke(say("Update."), config)
    assert berth.thread(task.id).status == "running"
    agent.invoke(say("Cancel."), config)
    assert berth.thread(task.id).status == "cancelled"


def routes():
    """Every method and path of the router's source, so that a new route cannot go untested."""
    source = (ROOT / "agent-core/src/service/http/mod.rs").read_text()
    found = [
        (method.upper(), path)
        for path, handlers in re.findall(r'\.route\(\s*"(.*?)",(.*?)(?=\n        \.)', source, re.DOTALL)
        for method in re.findall(r"\b(get|post|put|patch|delete)\(", handlers)
    ]
    assert len({path for _, path in found}) == source.count(".route(")
    return found


def test_no_route_serves_a_stranger_or_takes_bad_json(url, sdk, tenant, client):
    thread = sdk.threads.create(thread_id="victims")["thread_id"]
    run = sdk.runs.create(thread, "default", input=say("Count. canary"))["run_id"]
    before = sdk.runs.join(thread, run)
    own, neighbour, foreigner = tenant.token("ada"), tenant.token("bob"), client.create_token()[1]
    http = httpx.Client(base_url=url)
    body = {"assistant_id": "default", "input": say("Count."), "metadata": {}}
    for method, pattern in routes():
        path = pattern.format(thread=thread, run=run, assistant="default")
        for token in (None, "wrong", neighbour, foreigner):
            reply = http.request(method, path, json=body, headers={"x-api-key": token} if token else {})
            if token in (None, "wrong") or path == "/tool-files":
                wanted = 401
            else:
                wanted = (
                    404 if "{thread}" in pattern else 403 if (path, token) == ("/metrics", neighbour) else 200
                )
            assert (reply.status_code, "canary" in reply.text, tenant.name in reply.text) == (
                wanted,
                False,
                False,
            ), path
            assert wanted == 200 or reply.json()["detail"]
        if method in ("POST", "PATCH") and not path.endswith("/cancel"):
            for bad in (
                b"{",
                b"[]",
                b"\xff",
                b'{"metadata": 1, "limit": "x"}',
                b"{} x",
                b'{"metadata":{"a":' + b"[" * 9999,
            ):
                reply = http.request(method, path, content=bad, headers={"x-api-key": own})
                assert (reply.status_code, "JSON" in reply.json()["detail"]) == (422, True), (path, bad)
    taken = http.post(
        "/threads", json={"thread_id": thread, "if_exists": "do_nothing"}, headers={"x-api-key": neighbour}
    )
    assert taken.status_code == 409 and sdk.threads.get(thread)["values"] == before
    for input in (
        {"messages": [{"content": "x"}]},
        {"messages": []},
        "text",
        say(""),
        say([{"type": "image"}]),
    ):
        reply = http.post(
            f"/threads/{thread}/runs", json={**body, "input": input}, headers={"x-api-key": own}
        )
        assert reply.status_code == 422, input
    assert http.post("/threads", content=b" " * (49 << 20), headers={"x-api-key": own}).status_code == 413


def test_only_listed_origins_may_call_from_a_browser(url):
    for origin, is_allowed in [
        ("https://chat.example.com", True),
        ("https://chat.example.com.evil.test", False),
    ]:
        asking = {
            "origin": origin,
            "access-control-request-method": "POST",
            "access-control-request-headers": "x-api-key",
        }
        preflight = httpx.options(f"{url}/threads", headers=asking).headers
        refusal = httpx.get(f"{url}/info", headers={"origin": origin}).headers
        allowed = [headers.get("access-control-allow-origin") for headers in (preflight, refusal)]
        assert allowed == [origin if is_allowed else None] * 2
    assert "content-location" in refusal["access-control-expose-headers"]


def test_both_doors_work_over_tls(service, model_server, script, tmp_path):
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem -subj /CN=t"
    extensions = [
        "-addext",
        "subjectAltName=IP:127.0.0.1,DNS:localhost",
        "-addext",
        "basicConstraints=CA:FALSE",
    ]
    subprocess.run([*make.split(), *extensions], cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "agent.toml").write_text('serve.tls = { cert = "cert.pem", key = "key.pem" }')
    command = ["agent", "serve", "--config=agent.toml", "--model=openai-chat:scripted"]
    with listening(service, tmp_path, command, {"OPENAI_BASE_URL": model_server(script)}) as url:
        trusting = ssl.create_default_context(cafile=tmp_path / "cert.pem")
        assert (
            httpx.get(f"{url}/info", headers={"x-api-key": service.token}, verify=trusting).status_code == 200
        )
        assert AgentClient(url, service.token, ca_file=tmp_path / "cert.pem").agents() == ["default"]

"""The real `create_deep_agent`, with a scripted model behind a local HTTP server."""

import asyncio
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from berth_sandbox import errors
from berth_sandbox._blocking import finish
from berth_sandbox.deepagents import BerthSandbox, MissingUserError, PerUserSandbox
from deepagents import create_deep_agent
from langchain_core.runnables import RunnableLambda
from langchain_openai import ChatOpenAI


@pytest.fixture
def scripted(model_server):
    def make(script, **options):
        return ChatOpenAI(
            model="scripted", base_url=model_server(script), api_key="none", max_retries=0, **options
        )

    return make


def invoke(agent, way, prompt, **configurable):
    arguments = {"messages": [{"role": "user", "content": prompt}]}, {"configurable": configurable}
    return agent.invoke(*arguments) if way == "sync" else asyncio.run(agent.ainvoke(*arguments))


@pytest.mark.parametrize("way", ["sync", "async"])
def test_a_whole_run(sandbox, scripted, way):
    sandbox.write("skills/plot/SKILL.md", "---\nname: plot\ndescription: Draws plum charts\n---\nUse bars.\n")
    sandbox.write("AGENTS.md", "The user likes quince.")
    requests, seen = [], {}

    def steps():
        yield (
            "write_file",
            {"file_path": "/workspace/big.py", "content": "for n in range(500_000): print(f'{n:09}')"},
        )
        seen["big"] = yield "execute", {"command": "python big.py"}
        path = re.search(r"/large_tool_results/\w+", seen["big"])[0]
        seen["page"] = yield "read_file", {"file_path": path, "offset": 250_000, "limit": 2}
        seen["skill"] = yield "read_file", {"file_path": "/workspace/skills/plot/SKILL.md"}
        while "summary" not in seen:
            yield "execute", {"command": "seq 3000"}
        yield "done"

    plan = steps()

    def script(request):
        if "tools" not in request:
            seen["summary"] = True
            return "A summary about damsons."
        requests.append(request)
        return plan.send(json.dumps(request["messages"][-1]["content"]) if requests[1:] else None)

    model = scripted(script, profile={"max_input_tokens": 30_000})
    agent = create_deep_agent(
        model=model,
        backend=BerthSandbox(sandbox),
        skills=["/workspace/skills/"],
        memory=["/workspace/AGENTS.md"],
    )
    assert invoke(agent, way, "Count to half a million.")["messages"][-1].content == "done"

    assert {"execute", "delete"} <= {tool["function"]["name"] for tool in requests[0]["tools"]}
    system = json.dumps(requests[0]["messages"][0])
    assert (
        "Draws plum charts" in system and "The user likes quince." in system and "Use bars." in seen["skill"]
    )
    assert len(seen["big"]) < 5000 and "000499999" in seen["big"] and "000250001" in seen["page"]
    assert 5_000_000 in [entry.size_bytes for entry in sandbox.ls("/large_tool_results").entries]
    assert "damsons" in json.dumps(requests[-1]["messages"])
    assert sandbox.grep("Count to half a million.", "/conversation_history").matches


def test_a_relative_path_names_the_file_that_a_command_finds(sandbox, scripted):
    calls = [
        ("write_file", {"file_path": "sum.py", "content": "from lib.terms import *; print(a - b)"}),
        ("write_file", {"file_path": "lib2/terms.py", "content": "a, b = 40, 2"}),
        ("edit_file", {"file_path": "sum.py", "old_string": "a - b", "new_string": "a + b"}),
        ("execute", {"command": "mv lib2 lib && python sum.py"}),
        ("read_file", {"file_path": "lib/terms.py"}),
    ]

    def script(request):
        results = [message["content"] for message in request["messages"] if message["role"] == "tool"]
        return calls[len(results)] if len(results) < len(calls) else json.dumps(results)

    agent = create_deep_agent(model=scripted(script), backend=BerthSandbox(sandbox))
    results = json.loads(invoke(agent, "sync", "Add.")["messages"][-1].content)
    assert results[3].startswith("42\n") and "a, b = 40, 2" in results[4], results


@pytest.mark.parametrize("way", ["sync", "async"])
def test_two_users_of_one_agent_see_only_their_own_files(client, scripted, way):
    users, together = [f"{name}-{way}" for name in ("ada", "bob")], threading.Barrier(2, timeout=120)

    def script(request):
        user, results = (
            request["messages"][1]["content"],
            [m["content"] for m in request["messages"] if m["role"] == "tool"],
        )
        if user in users:
            together.wait()
        calls = [
            ("write_file", {"file_path": f"/workspace/{user}", "content": f"secret of {user}"}),
            ("execute", {"command": "cat *"}),
            ("glob", {"pattern": "*"}),
            ("grep", {"pattern": "secret"}),
        ]
        return calls[len(results)] if len(results) < len(calls) else json.dumps(results[1:])

    agent = create_deep_agent(model=scripted(script), backend=PerUserSandbox(client, labels={"test": way}))

    async def both():
        runs = (agent.ainvoke({"messages": [user]}, {"configurable": {"user_id": user}}) for user in users)
        return await asyncio.gather(*runs)

    with ThreadPoolExecutor() as threads:
        states = (
            asyncio.run(both())
            if way == "async"
            else [*threads.map(lambda user: invoke(agent, way, user, user_id=user), users)]
        )
    for state, own, other in zip(states, users, reversed(users), strict=True):
        assert [(own in result, other in result) for result in json.loads(state["messages"][-1].content)] == [
            (True, False)
        ] * 3

    for nobody in [{}, {"user_id": None}, {"user_id": " "}]:
        with pytest.raises(MissingUserError, match="user_id"):
            invoke(agent, way, "nobody", **nobody)
    assert [info.key for info in client.sandboxes({"test": way})] == users


def test_work_is_repeated_for_a_key_with_no_sandbox_but_not_after_one_was_destroyed(client):
    # The message quotes the key, so its words cannot tell the two apart.
    key, attempts = "has been destroyed", []
    backend = PerUserSandbox(client, template="busybox")

    async def work(sandbox):
        attempts.append(sandbox)
        await sandbox.write("f", "begun")
        exactly = client.get(key)
        exactly.destroy()
        exactly.read("f")

    with pytest.raises(errors.SandboxDestroyedError) as caught:
        RunnableLambda(lambda _: finish(backend._inner.in_sandbox(work))).invoke(
            None, {"configurable": {"user_id": key}}
        )
    assert (len(attempts), caught.value.reason) == (2, "sandbox_not_found")
    with pytest.raises(errors.SandboxNotFoundError) as caught:
        client.get(key)
    assert type(caught.value) is errors.SandboxNotFoundError

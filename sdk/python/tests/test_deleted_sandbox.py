"""What an agent with `PerUserSandbox` is told when its user's sandbox is deleted. The model is scripted."""

import asyncio
import uuid

import pytest
from berth_sandbox.deepagents import PerUserSandbox, _conversation
from deepagents import create_deep_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.memory import InMemoryStore

WRITE = ("write_file", {"file_path": "/workspace/notes", "content": "quince"})
READ = ("execute", {"command": "cat notes"})
TOUCH = ("execute", {"command": "touch touched"})
LIST = ("execute", {"command": "echo files: $(ls)"})

both_ways = pytest.mark.parametrize("way", ["sync", "async"])


class ScriptedModel(BaseChatModel):
    """Replies with each list of tool calls in `replies`, and then ends its turn."""

    replies: list = []  # noqa: RUF012 (Pydantic copies it.)

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        calls = self.replies.pop(0) if self.replies else []
        tool_calls = [{"id": uuid.uuid4().hex, "name": name, "args": args} for name, args in calls]
        message = AIMessage("" if calls else "done", tool_calls=tool_calls)
        return ChatResult(generations=[ChatGeneration(message=message)])


class Chat:
    """An agent and one user of it."""

    def __init__(self, client, user, way, **options):
        self.user = user
        self.way = way
        self.model = ScriptedModel()
        backend = PerUserSandbox(client)
        # Memory and skills are loaded through the backend, and their results never reach the model.
        self.agent = create_deep_agent(
            model=self.model,
            backend=backend,
            memory=["/workspace/AGENTS.md"],
            skills=["/workspace/skills/"],
            **options,
        )

    def turn(self, *replies, history=(), **configurable):
        """Runs one turn, and returns the results of its tool calls."""
        self.model.replies = list(replies)
        state = {"messages": [*history, {"role": "user", "content": "go"}]}
        config = {"configurable": {"user_id": self.user, **configurable}}
        if self.way == "sync":
            state = self.agent.invoke(state, config)
        else:
            state = asyncio.run(self.agent.ainvoke(state, config))
        self.messages = state["messages"]
        results = [message.text for message in self.messages if message.type == "tool"]
        return results[-sum(map(len, replies)) :]


@pytest.fixture
def user(client):
    key = f"user-{uuid.uuid4().hex}"
    yield key
    if key in [info.key for info in client.sandboxes()]:
        client.get(key).destroy()


@both_ways
def test_each_thread_that_used_the_sandbox_is_told_once(client, user, way, caplog):
    chat = Chat(client, user, way, checkpointer=InMemorySaver())
    chat.turn([WRITE], thread_id="first")
    assert "quince" in chat.turn([READ], thread_id="second")[0]
    deleted = client.get(user)
    deleted.destroy()

    read, touched, listed = chat.turn([READ, TOUCH], [LIST], thread_id="first")
    assert "sandbox_deleted" in read
    assert "sandbox_deleted" in touched
    assert "may have run" not in touched
    assert listed.startswith("files:\n")
    assert deleted.id in caplog.text

    # By now the key has a sandbox again, but not the one that this thread knows.
    refused, written = chat.turn([WRITE], [WRITE], thread_id="second")
    assert "sandbox_deleted" in refused
    assert "sandbox_deleted" not in written
    assert "quince" in chat.turn([READ], thread_id="first")[0]


@both_ways
def test_a_new_conversation_after_a_destroy_just_works(client, user, way):
    chat = Chat(client, user, way)
    for old, new in [({"thread_id": "old"}, {"thread_id": "new"}), ({}, {})]:
        chat.turn([WRITE], **old)
        client.get(user).destroy()
        assert chat.turn([LIST], **new)[0].startswith("files:\n")


@both_ways
def test_a_conversation_with_no_thread_is_told(client, user, way):
    chat = Chat(client, user, way)
    chat.turn([WRITE])
    client.get(user).destroy()
    refused, listed = chat.turn([READ], [LIST], history=chat.messages)
    assert "sandbox_deleted" in refused
    assert listed.startswith("files:\n")


@both_ways
def test_a_store_carries_the_record_to_another_process(client, user, way):
    persistence = {"checkpointer": InMemorySaver(), "store": InMemoryStore()}
    Chat(client, user, way, **persistence).turn([WRITE], thread_id="thread")
    client.get(user).destroy()
    _conversation._records.clear()

    refused, listed = Chat(client, user, way, **persistence).turn([READ], [LIST], thread_id="thread")
    assert "sandbox_deleted" in refused
    assert listed.startswith("files:\n")
    assert user not in str(persistence["store"].search(("berth_sandbox",)))


def test_a_stop_is_not_a_loss(client, user):
    chat = Chat(client, user, "sync")
    chat.turn([WRITE], thread_id="thread")
    client.get(user).stop()
    assert "quince" in chat.turn([READ], thread_id="thread")[0]

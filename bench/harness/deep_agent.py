"""The Deep Agents program that is measured. It imports only what its mode needs, since its start is timed.

`served MODEL [KEY]` asks the server at OPENAI_BASE_URL, in KEY's sandbox if there is one, and prints the answer.
`built-in STEPS` has the script inside it, and prints when its model was called.
"""

from __future__ import annotations

import json
import sys
import time
from typing import Any

from deepagents import create_deep_agent
from langgraph.checkpoint.memory import InMemorySaver

from . import script


def converse(model: Any, backend: Any = None) -> list[Any]:
    agent: Any = create_deep_agent(model=model, backend=backend, checkpointer=InMemorySaver())
    state = agent.invoke({"messages": [script.PROMPT]}, {"configurable": {"thread_id": "bench"}})
    return list(state["messages"])


def served(name: str, key: str = "") -> None:
    from langchain_openai import ChatOpenAI

    backend = None
    if key:
        from berth_sandbox import Client
        from berth_sandbox.deepagents import BerthSandbox

        backend = BerthSandbox(Client().sandbox(key))
    print(converse(ChatOpenAI(model=name, use_responses_api=False), backend)[-1].text)


def built_in(steps: int) -> None:
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult

    turns = [
        AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": f"call_{number:06}"}])
        for number, (name, arguments) in enumerate(script.calls(steps))
    ]
    replies = [
        ChatResult(generations=[ChatGeneration(message=turn)]) for turn in [*turns, AIMessage(script.ANSWER)]
    ]
    times: list[float] = []

    class Scripted(BaseChatModel):
        @property
        def _llm_type(self) -> str:
            return "scripted"

        def bind_tools(self, *_: Any, **__: Any) -> Any:
            return self

        def _generate(self, *_: Any, **__: Any) -> ChatResult:
            times.append(time.monotonic())
            return replies[len(times) - 1]

    messages = converse(Scripted())
    results = [message.text for message in messages if message.type == "tool"]
    print(json.dumps({"times": times, "results": results, "answer": messages[-1].text}))


if __name__ == "__main__":
    if sys.argv[1] == "served":
        served(*sys.argv[2:])
    else:
        built_in(int(sys.argv[2]))

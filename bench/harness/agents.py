"""Takes an agent, as a new process, through the script, and checks what it did."""

from __future__ import annotations

import json
import os
import sys
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from ..commands import Command, Env, on_host
from ..sampling import check
from . import script
from .model import MODEL, Exchange, scripted_model

_DEEP_AGENT = [sys.executable, "-m", f"{__package__}.deep_agent"]


@dataclass(frozen=True)
class Conversation:
    began: float
    exchanges: list[Exchange]
    last_request: Any = None

    def start_ms(self) -> float:
        return (self.exchanges[0].asked - self.began) * 1000

    def step_ms(self) -> float:
        """The mean over the `ls` steps, so that occasional costs count too."""
        gaps = [after.asked - before.answered for before, after in pairwise(self.exchanges[1:])]
        return sum(gaps) / len(gaps) * 1000


@dataclass(frozen=True)
class Agent:
    command: Command
    streams: bool = True
    """Whether it asks for its replies as a stream."""

    def converse(self, steps: int, env: Env = os.environ) -> Conversation:
        with scripted_model(steps, streams=self.streams) as model:
            env = {**env, "OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": "unused"}
            began = time.monotonic()
            answer = on_host(self.command, env).decode().strip()
        check(answer == script.ANSWER, answer)
        request = model.last_request()
        results = [str(message["content"]) for message in request["messages"] if message["role"] == "tool"]
        check(script.are_right(results, steps), results)
        return Conversation(began, model.exchanges, request)


def berth(binary: Path, data: Path, *flags: str) -> Agent:
    model = f"openai-chat:{MODEL}"
    return Agent([binary, "agent", "run", "--model", model, "--data-dir", data, *flags, script.PROMPT])


def berth_in_memory(example: Path) -> Agent:
    return Agent([example, f"openai-chat:{MODEL}", script.PROMPT])


def deep_agent(sandbox_key: str = "") -> Agent:
    return Agent([*_DEEP_AGENT, "served", MODEL, sandbox_key], streams=False)


def converse_without_http(steps: int) -> Conversation:
    """Deep Agents with the model inside it, which spares it the provider's client."""
    began = time.monotonic()
    said = json.loads(on_host([*_DEEP_AGENT, "built-in", str(steps)]))
    check(said["answer"] == script.ANSWER and script.are_right(said["results"], steps), said)
    return Conversation(began, [Exchange(at, at) for at in said["times"]])

"""The start, the cost of a step, and the size of the tools' text."""

from __future__ import annotations

import json
from collections.abc import Callable
from statistics import median
from typing import Any

from ..cleanup import scratch
from ..options import Options
from ..report import Report, at_least, at_most
from ..sampling import check
from ..service import serve
from . import agents
from .agents import Conversation


def run(options: Options, report: Report) -> None:
    with report.attempt("start and steps"):
        _times(options, report)
    with report.attempt("tool text"):
        _tool_text(options, report)


def _times(options: Options, report: Report) -> None:
    steps, rounds = options.size((50, 3), (5, 1))
    example = options.binary.parent / "examples/in_memory"
    with scratch(options.folder) as data:
        contestants: dict[str, Callable[[int], Conversation]] = {
            "durable": agents.berth(options.binary, data).converse,
            "served": agents.deep_agent().converse,
            "bare": agents.converse_without_http,
        }
        if example.exists():
            contestants["in memory"] = agents.berth_in_memory(example).converse
        else:
            report.note(f"In-memory checkpoints were not measured: {example} has not been built.")
        # Untimed: it fills the page cache, and makes Berth's database.
        for name in contestants.keys() - {"bare"}:
            contestants[name](0)
        # They take turns, so that a busy spell on the machine falls on all.
        taken = [{name: converse(steps) for name, converse in contestants.items()} for _ in range(rounds)]
    start = {name: median(turn[name].start_ms() for turn in taken) for name in contestants}
    step = {name: median(turn[name].step_ms() for turn in taken) for name in contestants}

    def compare(title: str, times: dict[str, float], ours: str, target: float | None = None) -> None:
        wanted = at_least(target) if target else None
        report.ratio(f"{title}: times as fast as deepagents", times["served"], times[ours], "ms", wanted)
        report.ratio("The same, if deepagents is spared HTTP", times["bare"], times[ours], "ms")

    compare("Start to first model request", start, "durable", 30)
    if "in memory" in step:
        compare("A step, in-memory checkpoints", step, "in memory", 20)
    compare("A step, Berth's checkpoints synced to disk", step, "durable")
    report.note(
        f"Rounds: {rounds}, each of {steps} steps. Deep Agents always keeps its checkpoints in memory."
    )


def _tool_text(options: Options, report: Report) -> None:
    with serve(options) as (service, _):
        berth = agents.berth(options.binary, service.folder / "agent", "--sandbox", "tools")
        ours, theirs = (
            each.converse(0, service.env).last_request for each in (berth, agents.deep_agent("tools"))
        )
    for title, count, target in [
        ("Built-in tool text, with `execute`", _tool_characters, at_most(6000)),
        ("Built-in system prompt", _prompt_characters, None),
    ]:
        report.figure(title, count(ours), "characters", target, f"deepagents: {count(theirs):,}")


def _tool_characters(request: Any) -> int:
    """Each description, and each schema as compact JSON."""
    tools = [tool["function"] for tool in request["tools"]]
    check("execute" in (names := [tool["name"] for tool in tools]), f"`execute` is not among {names}")
    schemas = (json.dumps(tool["parameters"], separators=(",", ":"), ensure_ascii=False) for tool in tools)
    return sum(map(len, schemas)) + sum(len(tool["description"]) for tool in tools)


def _prompt_characters(request: Any) -> int:
    contents = [each["content"] for each in request["messages"] if each["role"] in ("system", "developer")]
    return sum(
        len(each) if isinstance(each, str) else sum(len(part["text"]) for part in each) for each in contents
    )

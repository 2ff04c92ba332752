"""Runs the chosen parts. Tables go to stdout, and progress to stderr."""

from __future__ import annotations

import importlib
import os
import sys
import time

from . import cleanup, machine
from .options import Options, parse
from .report import Report, progress

# The caller's settings must not send a benchmark's calls or traces to any other server.
FOREIGN = ("BERTH_", "OTEL_", "OPENAI_", "LANGSMITH_", "LANGCHAIN_", "TRACEPARENT")


def isolate() -> None:
    for name in [name for name in os.environ if name.startswith(FOREIGN)]:
        del os.environ[name]
    for name in ("no_proxy", "NO_PROXY"):
        os.environ[name] = ",".join(filter(None, [os.environ.get(name), "127.0.0.1", "localhost"]))


def run_part(part: str, options: Options) -> bool:
    """Prints whatever was measured, even after a failure."""
    report, began = Report(), time.monotonic()
    try:
        with report.attempt(part):
            # Imported late, since the peers' libraries take seconds to load.
            importlib.import_module(f".{part}.run", __package__).run(options, report)
    finally:
        print(f"\n## {part.capitalize()}\n\n{report.render()}", flush=True)
        progress(f"{part} took {time.monotonic() - began:.0f} s")
    return not report.failures


def main() -> int:
    options = parse()
    isolate()
    cleanup.handle_signals()
    try:
        print(machine.describe(options), flush=True)
        passed = [run_part(part, options) for part in options.parts]
    except KeyboardInterrupt:
        return 130
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())

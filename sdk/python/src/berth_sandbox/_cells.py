"""The options and the results of the interpreter's cells."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, TypedDict

from ._proto import processes_pb2 as pb
from ._proto.sandboxes_pb2 import SandboxRef
from ._wire import Seconds, check_options, convert, duration, new_id
from .types import CellError, CellResult

_PLAIN_FORMATS = ("text", "html", "markdown", "svg", "latex", "javascript", "png", "jpeg", "pdf")
_JSON_FORMATS = ("json", "data", "extra")


class CellOptions(TypedDict, total=False):
    """The keyword arguments of `run_code` and `start_code`."""

    context: str
    """The name of the set of variables that it has. A new name makes a new context."""
    id: str | None
    """Runs at most once under this id; a second use attaches to the first run."""
    env: Mapping[str, str] | None
    """Variables that last for this cell."""
    timeout: Seconds | None
    """Interrupts it after this long, and keeps the variables."""
    max_output_bytes: int
    """The room for what it prints: 1 MiB by default, and at most 8 MiB."""


def cell_fields(sandbox: SandboxRef, code: str, options: CellOptions) -> dict[str, Any]:
    check_options(options, CellOptions)
    cell = pb.Cell(code=code, context=options.get("context"))
    return {
        "sandbox": sandbox,
        "process_id": options.get("id") or new_id(),
        "command": pb.Command(cell=cell, env=options.get("env"), timeout=duration(options.get("timeout"))),
        "max_output_bytes": options.get("max_output_bytes"),
    }


def shown(output: pb.CellOutput) -> CellResult | CellError:
    if output.HasField("error"):
        return convert(CellError, output.error)
    result = output.result
    formats: dict[str, Any] = {name: getattr(result, name) or None for name in _PLAIN_FORMATS}
    formats |= {name: _parsed(getattr(result, name)) for name in _JSON_FORMATS}
    return CellResult(is_main=result.is_main, **formats)


def _parsed(text: str) -> Any:
    # The sandbox's code can put any text here.
    try:
        return json.loads(text) if text else None
    except (ValueError, RecursionError):
        return None

"""The Python client of Berth's sandbox service.

    sandbox = Client().sandbox("ada@example.com")
    print(sandbox.run("python -c 'print(6 * 7)'").text)

Calls that meet a passing fault are repeated under their first id, so nothing runs twice, and streams
resume from the byte where they were cut. Results are in `types`, and exceptions in `errors`.
"""

from . import errors, types
from ._agents import AgentClient, AsyncAgentClient, Decision
from ._cells import CellOptions
from ._client import AsyncClient, ClientOptions, SandboxOptions
from ._forward import PortForward
from ._process import AsyncProcess, CommandOptions
from ._sandbox import AsyncSandbox
from ._sync import Client, Process, Sandbox, Watch
from ._watch import AsyncWatch
from .errors import BerthError
from .types import Budget, Capture, Limits, Quota

__all__ = [
    "AgentClient",
    "AsyncAgentClient",
    "AsyncClient",
    "AsyncProcess",
    "AsyncSandbox",
    "AsyncWatch",
    "BerthError",
    "Budget",
    "Capture",
    "CellOptions",
    "Client",
    "ClientOptions",
    "CommandOptions",
    "Decision",
    "Limits",
    "PortForward",
    "Process",
    "Quota",
    "Sandbox",
    "SandboxOptions",
    "Watch",
    "errors",
    "types",
]

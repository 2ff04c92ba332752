"""What calls return. The `.proto` files say more about the fields of the same names.

States, causes and kinds are lower-case strings, and later releases add more.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Literal

__all__ = [
    "Approval",
    "AuditRecord",
    "Capture",
    "Captured",
    "Cell",
    "CellError",
    "CellResult",
    "Changes",
    "Context",
    "End",
    "Entry",
    "Erasure",
    "FileChange",
    "FoundFiles",
    "FoundLines",
    "Identity",
    "Limits",
    "Listing",
    "Match",
    "Notice",
    "Output",
    "Page",
    "Preview",
    "ProcessInfo",
    "Quota",
    "Recovered",
    "Recovery",
    "RestorePoint",
    "RunResult",
    "SandboxEvent",
    "SandboxInfo",
    "SandboxUsage",
    "Secret",
    "Snapshot",
    "Template",
    "Tenant",
    "TenantUsage",
    "Thread",
    "ThreadEvent",
    "Token",
    "TokenUsage",
    "Totals",
]


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What one sandbox may use. In a request, 0 keeps the template's."""

    memory_bytes: int = 0
    cpus: float = 0
    pids: int = 0
    disk_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class SandboxInfo:
    """The description of a sandbox. When `starts` rises, every earlier process is gone."""

    key: str
    id: str
    tenant: str
    state: str
    template: str
    image: str
    """The name of the image that it stays on. It is empty if it follows its template's image."""
    workdir: str
    labels: dict[str, str]
    limits: Limits
    disk_limit: str
    isolation: str | None
    """What it last ran in: "container", "gvisor" or "vm". None if that is not known."""
    created_at: datetime | None
    expires_at: datetime | None
    starts: int
    stopped_at: datetime | None
    stop_cause: str | None
    stop_detail: str
    unit: str
    allow: list[str] | None
    """The hosts that it has been narrowed to. None means all that its template allows."""
    storage_lost: bool
    """Its files are gone or damaged, so it must be restored or reset before it can run."""
    shares_blocks: bool
    """Its snapshots share blocks with its disk, and so are quick at any size."""


@dataclass(frozen=True, kw_only=True)
class Template:
    name: str
    image: str
    images: list[str]
    limits: Limits
    disk_limit: str
    process_limit: str
    isolation: str | None
    pauses: bool
    root: bool
    sudo: bool
    mounts: list[str]
    warm: int
    warm_ready: int
    problem: str
    allow: list[str]


@dataclass(frozen=True, kw_only=True)
class Secret:
    """Sandboxes have `placeholder` in the variable `name`. An empty `key` means all of the tenant's."""

    name: str
    key: str
    host: str
    header: str
    placeholder: str
    updated_at: datetime | None
    problem: str


@dataclass(frozen=True, kw_only=True)
class Preview:
    """A preview URL. `url` is a credential, and the service does not show it again."""

    id: str
    url: str
    expires_at: datetime


@dataclass(frozen=True, kw_only=True)
class Capture:
    """Sends output that is longer than `threshold_bytes` to a file too, up to `max_bytes` if that is not 0."""

    path: str
    threshold_bytes: int = 0
    max_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class Captured:
    path: str
    size_bytes: int


@dataclass(frozen=True, kw_only=True)
class Notice:
    """A limit that was met, a blocked connection, or a stop that ended background processes."""

    kind: str | None
    message: str


@dataclass(frozen=True, kw_only=True)
class End:
    """How a command ended: "exited", "signalled", "timed_out", "cancelled", "out_of_memory" or "lost"."""

    kind: str
    exit_code: int | None
    signal: int | None
    ended_at: datetime | None
    notices: list[Notice]
    captured: Captured | None


@dataclass(frozen=True, kw_only=True)
class ProcessInfo:
    id: str
    summary: str
    pid: int
    """Its pid in the sandbox, or for a cell the interpreter's. It is 0 if that is not known."""
    started_at: datetime | None
    output_bytes: int
    end: End | None


@dataclass(frozen=True, kw_only=True)
class Output:
    """A piece of output, which may end inside a character. A gap stands for `size` bytes that were not kept."""

    stream: Literal["stdout", "stderr", "gap"]
    data: bytes
    offset: int
    size: int


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """A finished command, with the head and tail of its output."""

    id: str
    end: End
    output: list[Output]

    @property
    def exit_code(self) -> int | None:
        """The exit code, or None unless the command exited by itself."""
        return self.end.exit_code

    @property
    def stdout(self) -> bytes:
        return b"".join(piece.data for piece in self.output if piece.stream == "stdout")

    @property
    def stderr(self) -> bytes:
        return b"".join(piece.data for piece in self.output if piece.stream == "stderr")

    @property
    def truncated(self) -> bool:
        return any(piece.stream == "gap" for piece in self.output)

    @property
    def text(self) -> str:
        """Both streams in order of arrival, with a mark where output was not kept."""
        return _as_text(self.output)


def _as_text(output: Iterable[Output]) -> str:
    gap = b"\n[... %d bytes left out ...]\n"
    pieces = (gap % piece.size if piece.stream == "gap" else piece.data for piece in output)
    return b"".join(pieces).decode(errors="replace")


@dataclass(frozen=True, kw_only=True)
class CellResult:
    """One value that a cell has shown, in each format that it has. HTML and SVG are as untrusted as the code."""

    is_main: bool
    """Whether it is the value of the cell's last expression."""
    text: str | None
    html: str | None
    markdown: str | None
    svg: str | None
    latex: str | None
    javascript: str | None
    png: bytes | None
    jpeg: bytes | None
    pdf: bytes | None
    json: Any
    """A dict or a list, where the value is one that JSON can hold."""
    data: dict[str, list[Any]] | None
    """The columns of a pandas DataFrame."""
    extra: dict[str, Any] | None
    """Any other formats, by media type."""


@dataclass(frozen=True, kw_only=True)
class CellError:
    """An exception that a cell raised, or what else ended it. `name` is that of the exception's class."""

    name: str
    value: str
    traceback: str


@dataclass(frozen=True, kw_only=True)
class Cell:
    """A finished cell. One that raised an exception or timed out has an `error`."""

    id: str
    end: End
    output: list[Output]
    results: list[CellResult]
    """What it displayed, and the value of its last expression."""
    error: CellError | None

    @property
    def text(self) -> str | None:
        """The value of its last expression, as `repr` gives it."""
        return next((result.text for result in self.results if result.is_main), None)

    @property
    def stdout(self) -> str:
        return _as_text(piece for piece in self.output if piece.stream != "stderr")

    @property
    def stderr(self) -> str:
        return _as_text(piece for piece in self.output if piece.stream == "stderr")


@dataclass(frozen=True, kw_only=True)
class Context:
    """A set of variables in the interpreter. Its Python process is `running` from its first cell on."""

    name: str
    working_dir: str
    user: str
    running: bool


@dataclass(frozen=True, kw_only=True)
class FileChange:
    """A change below a watched directory: "created", "written", "removed", "renamed" or "attributes"."""

    path: str
    kind: str


@dataclass(frozen=True, kw_only=True)
class Changes:
    changes: list[FileChange]
    missed: bool
    """Whether some changes before these were not kept, because too many came at once."""


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One entry of a directory. `kind` is "file", "directory", "symlink" or "other"."""

    path: str
    kind: str
    size_bytes: int
    mode: int
    modified_at: datetime | None
    owner: str = ""
    """Its owner's name, or the uid if that has none. A search leaves this and the fields below empty."""
    group: str = ""
    link_target: str = ""
    """For a link, the path that it holds."""
    is_ignored: bool = False
    """Whether `glob` found it among the files that its project ignores, such as those in `.venv`."""


@dataclass(frozen=True, kw_only=True)
class Listing:
    entries: list[Entry]
    truncated: bool


@dataclass(frozen=True, kw_only=True)
class Page:
    """Lines of a text file, joined by LF with no final one. Lines count from 1."""

    text: str
    start_line: int
    end_line: int
    total_lines: int | None
    next_offset: int | None
    truncated: bool
    guessed_encoding: str = ""
    """The encoding in which the file was read, if that was a guess."""


@dataclass(frozen=True, kw_only=True)
class FoundFiles:
    """The result of a glob. `truncation` is "limit", "time" or "unreadable" if some may be missing."""

    entries: list[Entry]
    truncation: str | None


@dataclass(frozen=True, kw_only=True)
class Match:
    path: str
    line: int
    text: str
    is_ignored: bool = False
    guessed_encoding: str = ""


@dataclass(frozen=True, kw_only=True)
class FoundLines:
    matches: list[Match]
    truncation: str | None
    binary_files: list[str]
    """The first ten of the project's own files that were skipped because they are not text."""
    further_binary_files: int


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    id: str
    key: str
    name: str
    image: str
    size_bytes: int
    sha256: str
    """For a large snapshot that shares blocks, this is empty until `Client.snapshot` has been called."""
    stored_bytes: int
    created_at: datetime | None


@dataclass(frozen=True, kw_only=True)
class Token:
    """A token, without its secret. `role` is "admin", "tenant" or "key"."""

    id: str
    tenant: str
    role: str
    key: str
    template: str
    name: str
    created_at: datetime | None
    created_by: str
    expires_at: datetime | None
    revoked: bool


@dataclass(frozen=True, kw_only=True)
class Quota:
    """What a tenant may use. None is no limit. In a change, None leaves the field as it is."""

    sandboxes: int | None = None
    memory_bytes: int | None = None
    cpus: float | None = None
    commands: int | None = None
    snapshot_bytes: int | None = None
    requests_per_second: float | None = None


@dataclass(frozen=True, kw_only=True)
class Identity:
    """`tenant_id` and `tenant_name` are those of the tenant that the client acts in."""

    token: Token
    tenant_id: str
    tenant_name: str
    last_erasure: int


@dataclass(frozen=True, kw_only=True)
class Erasure:
    """The record that a user was erased or, if `user_digest` is empty, a whole tenant."""

    sequence: int
    tenant_id: str
    user_digest: str

    def covers(self, key: str) -> bool:
        """Whether it erased this user of its tenant. The record holds a hash, and not the user's key."""
        return self.user_digest in ("", hashlib.sha256(f"{self.tenant_id}\0{key}".encode()).hexdigest())


@dataclass(frozen=True, kw_only=True)
class Tenant:
    """A tenant that is removed and made again gets a new `id`."""

    id: str
    name: str
    quota: Quota
    created_at: datetime | None


@dataclass(frozen=True, kw_only=True)
class Recovered:
    unit: str
    snapshot_id: str
    tenant: str
    key: str
    recovered_key: str
    problem: str


@dataclass(frozen=True, kw_only=True)
class Recovery:
    found: list[Recovered]
    other_instances: list[str]


@dataclass(frozen=True, kw_only=True)
class AuditRecord:
    """Something that a caller did or tried. `outcome` is empty while the action runs."""

    at: datetime
    tenant: str
    token_id: str
    peer: str
    action: str
    key: str
    id: str
    detail: str
    outcome: str
    ended_at: datetime | None


@dataclass(frozen=True, kw_only=True)
class SandboxEvent:
    at: datetime
    tenant: str
    key: str
    sandbox_id: str
    state: str
    cause: str


@dataclass(frozen=True, kw_only=True)
class Totals:
    running_time: timedelta
    cpu_time: timedelta
    commands: int


@dataclass(frozen=True, kw_only=True)
class SandboxUsage:
    sandbox: SandboxInfo
    memory_bytes: int
    pids: int
    disk_bytes: int
    commands: int
    totals: Totals


@dataclass(frozen=True, kw_only=True)
class TenantUsage:
    tenant: Tenant
    sandboxes: int
    memory_bytes: int
    cpus: float
    commands: int
    snapshot_bytes: int
    disk_bytes: int
    totals: Totals


@dataclass(frozen=True, kw_only=True)
class Approval:
    """A tool call that waits for a decision. `arguments` is a JSON object.

    With `needs_reviewer`, a user's own token cannot decide it.
    """

    id: str
    tool: str
    arguments: str
    description: str
    allowed: list[str]
    subagents: list[str]
    needs_reviewer: bool


@dataclass(frozen=True, kw_only=True)
class TokenUsage:
    input_tokens: int
    cache_read_tokens: int
    output_tokens: int


@dataclass(frozen=True, kw_only=True)
class RestorePoint:
    """A thread as it was just before `prompt` or, if that is empty, before a rewind."""

    number: int
    prompt: str
    messages: int
    has_files: bool
    at: datetime


@dataclass(frozen=True, kw_only=True)
class Thread:
    """`status` is "idle", "running", "waiting", "finished", "cancelled", "failed" or "timed_out"."""

    id: str
    user: str
    agent: str
    title: str
    status: str
    answer: str
    error: str
    approvals: list[Approval]
    usage: TokenUsage
    sandbox_key: str
    parent_id: str
    messages: int
    run_offset: int
    points: list[RestorePoint]
    created_at: datetime
    updated_at: datetime
    external_id: str
    metadata: dict[str, Any]
    run_id: str


@dataclass(frozen=True, kw_only=True)
class AgentRun:
    """The agent's work on one prompt or one resume. `status` is as for a thread, and "idle" while it is queued."""

    id: str
    status: str
    error: str
    metadata: dict[str, Any]
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None


@dataclass(frozen=True, kw_only=True)
class MemoryFile:
    path: str
    size_bytes: int
    modified_at: datetime


@dataclass(frozen=True, kw_only=True)
class MemoryMatch:
    """The passage of one file that is closest to a query. `score` is their cosine similarity."""

    path: str
    line: int
    text: str
    score: float


@dataclass(frozen=True, kw_only=True)
class MemoryMatches:
    """`unsearched_files` counts those that are binary, over 1 MiB or not indexed yet."""

    matches: list[MemoryMatch]
    unsearched_files: int


@dataclass(frozen=True, kw_only=True)
class AgentAuditRecord:
    """A "decision" on a call, or a "call" of a business tool. The two have the same `call_id`."""

    at: datetime
    action: str
    user: str
    thread_id: str
    call_id: str
    tool: str
    arguments: str
    outcome: str
    decided_by: str
    token_id: str
    person: str
    message: str


@dataclass(frozen=True, kw_only=True)
class Spending:
    """What was spent on one model. An empty `user` stands for the whole tenant."""

    user: str
    model: str
    calls: int
    usage: TokenUsage
    cost: float
    unpriced_calls: int


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The most that may be spent in each "day" or "month" of UTC, or in "total". None means no limit."""

    tokens: int | None = None
    cost: float | None = None
    period: str = "month"


@dataclass(frozen=True, kw_only=True)
class BudgetStatus:
    """A budget, if there is one, and what counts against it in its current period."""

    budget: Budget | None
    budget_tokens_used: int
    budget_cost_used: float


@dataclass(frozen=True, kw_only=True)
class ThreadEvent:
    offset: int
    type: str
    data: Any

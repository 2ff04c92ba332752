import datetime

from berth_sandbox._proto import sandboxes_pb2 as _sandboxes_pb2
from google.protobuf import duration_pb2 as _duration_pb2
from google.protobuf import timestamp_pb2 as _timestamp_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class OutputMode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OUTPUT_MODE_UNSPECIFIED: _ClassVar[OutputMode]
    OUTPUT_MODE_BUFFERED: _ClassVar[OutputMode]
    OUTPUT_MODE_STREAMED: _ClassVar[OutputMode]
    OUTPUT_MODE_DETACHED: _ClassVar[OutputMode]

class EndKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    END_KIND_UNSPECIFIED: _ClassVar[EndKind]
    END_KIND_EXITED: _ClassVar[EndKind]
    END_KIND_SIGNALLED: _ClassVar[EndKind]
    END_KIND_TIMED_OUT: _ClassVar[EndKind]
    END_KIND_CANCELLED: _ClassVar[EndKind]
    END_KIND_OUT_OF_MEMORY: _ClassVar[EndKind]
    END_KIND_LOST: _ClassVar[EndKind]

class NoticeKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    NOTICE_KIND_UNSPECIFIED: _ClassVar[NoticeKind]
    NOTICE_KIND_MEMORY_LIMIT: _ClassVar[NoticeKind]
    NOTICE_KIND_PROCESS_LIMIT: _ClassVar[NoticeKind]
    NOTICE_KIND_DISK_LIMIT: _ClassVar[NoticeKind]
    NOTICE_KIND_CAPTURE_FAILED: _ClassVar[NoticeKind]
    NOTICE_KIND_BACKGROUND_ENDED: _ClassVar[NoticeKind]
    NOTICE_KIND_BLOCKED: _ClassVar[NoticeKind]
    NOTICE_KIND_START_FAILED: _ClassVar[NoticeKind]
    NOTICE_KIND_UNSAVED_CHANGES: _ClassVar[NoticeKind]
    NOTICE_KIND_VARIABLES_LOST: _ClassVar[NoticeKind]
    NOTICE_KIND_RESULTS_DROPPED: _ClassVar[NoticeKind]
OUTPUT_MODE_UNSPECIFIED: OutputMode
OUTPUT_MODE_BUFFERED: OutputMode
OUTPUT_MODE_STREAMED: OutputMode
OUTPUT_MODE_DETACHED: OutputMode
END_KIND_UNSPECIFIED: EndKind
END_KIND_EXITED: EndKind
END_KIND_SIGNALLED: EndKind
END_KIND_TIMED_OUT: EndKind
END_KIND_CANCELLED: EndKind
END_KIND_OUT_OF_MEMORY: EndKind
END_KIND_LOST: EndKind
NOTICE_KIND_UNSPECIFIED: NoticeKind
NOTICE_KIND_MEMORY_LIMIT: NoticeKind
NOTICE_KIND_PROCESS_LIMIT: NoticeKind
NOTICE_KIND_DISK_LIMIT: NoticeKind
NOTICE_KIND_CAPTURE_FAILED: NoticeKind
NOTICE_KIND_BACKGROUND_ENDED: NoticeKind
NOTICE_KIND_BLOCKED: NoticeKind
NOTICE_KIND_START_FAILED: NoticeKind
NOTICE_KIND_UNSAVED_CHANGES: NoticeKind
NOTICE_KIND_VARIABLES_LOST: NoticeKind
NOTICE_KIND_RESULTS_DROPPED: NoticeKind

class Command(_message.Message):
    __slots__ = ("script", "argv", "cell", "working_dir", "env", "timeout", "merge_stderr", "terminal", "user", "no_own_group")
    class EnvEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    SCRIPT_FIELD_NUMBER: _ClassVar[int]
    ARGV_FIELD_NUMBER: _ClassVar[int]
    CELL_FIELD_NUMBER: _ClassVar[int]
    WORKING_DIR_FIELD_NUMBER: _ClassVar[int]
    ENV_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    MERGE_STDERR_FIELD_NUMBER: _ClassVar[int]
    TERMINAL_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    NO_OWN_GROUP_FIELD_NUMBER: _ClassVar[int]
    script: str
    argv: Argv
    cell: Cell
    working_dir: str
    env: _containers.ScalarMap[str, str]
    timeout: _duration_pb2.Duration
    merge_stderr: bool
    terminal: TerminalSize
    user: str
    no_own_group: bool
    def __init__(self, script: _Optional[str] = ..., argv: _Optional[_Union[Argv, _Mapping]] = ..., cell: _Optional[_Union[Cell, _Mapping]] = ..., working_dir: _Optional[str] = ..., env: _Optional[_Mapping[str, str]] = ..., timeout: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., merge_stderr: _Optional[bool] = ..., terminal: _Optional[_Union[TerminalSize, _Mapping]] = ..., user: _Optional[str] = ..., no_own_group: _Optional[bool] = ...) -> None: ...

class Cell(_message.Message):
    __slots__ = ("code", "context")
    CODE_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    code: str
    context: str
    def __init__(self, code: _Optional[str] = ..., context: _Optional[str] = ...) -> None: ...

class CellOutput(_message.Message):
    __slots__ = ("offset", "result", "error")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    offset: int
    result: CellResult
    error: CellError
    def __init__(self, offset: _Optional[int] = ..., result: _Optional[_Union[CellResult, _Mapping]] = ..., error: _Optional[_Union[CellError, _Mapping]] = ...) -> None: ...

class CellResult(_message.Message):
    __slots__ = ("is_main", "text", "html", "markdown", "svg", "latex", "javascript", "json", "png", "jpeg", "pdf", "data", "extra")
    IS_MAIN_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    HTML_FIELD_NUMBER: _ClassVar[int]
    MARKDOWN_FIELD_NUMBER: _ClassVar[int]
    SVG_FIELD_NUMBER: _ClassVar[int]
    LATEX_FIELD_NUMBER: _ClassVar[int]
    JAVASCRIPT_FIELD_NUMBER: _ClassVar[int]
    JSON_FIELD_NUMBER: _ClassVar[int]
    PNG_FIELD_NUMBER: _ClassVar[int]
    JPEG_FIELD_NUMBER: _ClassVar[int]
    PDF_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    EXTRA_FIELD_NUMBER: _ClassVar[int]
    is_main: bool
    text: str
    html: str
    markdown: str
    svg: str
    latex: str
    javascript: str
    json: str
    png: bytes
    jpeg: bytes
    pdf: bytes
    data: str
    extra: str
    def __init__(self, is_main: _Optional[bool] = ..., text: _Optional[str] = ..., html: _Optional[str] = ..., markdown: _Optional[str] = ..., svg: _Optional[str] = ..., latex: _Optional[str] = ..., javascript: _Optional[str] = ..., json: _Optional[str] = ..., png: _Optional[bytes] = ..., jpeg: _Optional[bytes] = ..., pdf: _Optional[bytes] = ..., data: _Optional[str] = ..., extra: _Optional[str] = ...) -> None: ...

class CellError(_message.Message):
    __slots__ = ("name", "value", "traceback")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    TRACEBACK_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: str
    traceback: str
    def __init__(self, name: _Optional[str] = ..., value: _Optional[str] = ..., traceback: _Optional[str] = ...) -> None: ...

class Context(_message.Message):
    __slots__ = ("name", "working_dir", "user", "running")
    NAME_FIELD_NUMBER: _ClassVar[int]
    WORKING_DIR_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    name: str
    working_dir: str
    user: str
    running: bool
    def __init__(self, name: _Optional[str] = ..., working_dir: _Optional[str] = ..., user: _Optional[str] = ..., running: _Optional[bool] = ...) -> None: ...

class TerminalSize(_message.Message):
    __slots__ = ("rows", "columns")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    rows: int
    columns: int
    def __init__(self, rows: _Optional[int] = ..., columns: _Optional[int] = ...) -> None: ...

class Argv(_message.Message):
    __slots__ = ("args",)
    ARGS_FIELD_NUMBER: _ClassVar[int]
    args: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, args: _Optional[_Iterable[str]] = ...) -> None: ...

class Capture(_message.Message):
    __slots__ = ("path", "threshold_bytes", "max_bytes")
    PATH_FIELD_NUMBER: _ClassVar[int]
    THRESHOLD_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_BYTES_FIELD_NUMBER: _ClassVar[int]
    path: str
    threshold_bytes: int
    max_bytes: int
    def __init__(self, path: _Optional[str] = ..., threshold_bytes: _Optional[int] = ..., max_bytes: _Optional[int] = ...) -> None: ...

class Captured(_message.Message):
    __slots__ = ("path", "size_bytes")
    PATH_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    path: str
    size_bytes: int
    def __init__(self, path: _Optional[str] = ..., size_bytes: _Optional[int] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("offset", "stdout", "stderr", "gap")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    STDOUT_FIELD_NUMBER: _ClassVar[int]
    STDERR_FIELD_NUMBER: _ClassVar[int]
    GAP_FIELD_NUMBER: _ClassVar[int]
    offset: int
    stdout: bytes
    stderr: bytes
    gap: int
    def __init__(self, offset: _Optional[int] = ..., stdout: _Optional[bytes] = ..., stderr: _Optional[bytes] = ..., gap: _Optional[int] = ...) -> None: ...

class Process(_message.Message):
    __slots__ = ("id", "summary", "started_at", "output_mode", "max_output_bytes", "output_bytes", "end", "pid", "note", "execution_count")
    ID_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    STARTED_AT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_MODE_FIELD_NUMBER: _ClassVar[int]
    MAX_OUTPUT_BYTES_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_BYTES_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_COUNT_FIELD_NUMBER: _ClassVar[int]
    id: str
    summary: str
    started_at: _timestamp_pb2.Timestamp
    output_mode: OutputMode
    max_output_bytes: int
    output_bytes: int
    end: End
    pid: int
    note: str
    execution_count: int
    def __init__(self, id: _Optional[str] = ..., summary: _Optional[str] = ..., started_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., output_mode: _Optional[_Union[OutputMode, str]] = ..., max_output_bytes: _Optional[int] = ..., output_bytes: _Optional[int] = ..., end: _Optional[_Union[End, _Mapping]] = ..., pid: _Optional[int] = ..., note: _Optional[str] = ..., execution_count: _Optional[int] = ...) -> None: ...

class End(_message.Message):
    __slots__ = ("kind", "exit_code", "signal", "ended_at", "notices", "captured")
    KIND_FIELD_NUMBER: _ClassVar[int]
    EXIT_CODE_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_FIELD_NUMBER: _ClassVar[int]
    ENDED_AT_FIELD_NUMBER: _ClassVar[int]
    NOTICES_FIELD_NUMBER: _ClassVar[int]
    CAPTURED_FIELD_NUMBER: _ClassVar[int]
    kind: EndKind
    exit_code: int
    signal: int
    ended_at: _timestamp_pb2.Timestamp
    notices: _containers.RepeatedCompositeFieldContainer[Notice]
    captured: Captured
    def __init__(self, kind: _Optional[_Union[EndKind, str]] = ..., exit_code: _Optional[int] = ..., signal: _Optional[int] = ..., ended_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., notices: _Optional[_Iterable[_Union[Notice, _Mapping]]] = ..., captured: _Optional[_Union[Captured, _Mapping]] = ...) -> None: ...

class Notice(_message.Message):
    __slots__ = ("kind", "message")
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    kind: NoticeKind
    message: str
    def __init__(self, kind: _Optional[_Union[NoticeKind, str]] = ..., message: _Optional[str] = ...) -> None: ...

class RunRequest(_message.Message):
    __slots__ = ("sandbox", "process_id", "command", "stdin", "max_output_bytes", "capture")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    PROCESS_ID_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    STDIN_FIELD_NUMBER: _ClassVar[int]
    MAX_OUTPUT_BYTES_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    process_id: str
    command: Command
    stdin: bytes
    max_output_bytes: int
    capture: Capture
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., process_id: _Optional[str] = ..., command: _Optional[_Union[Command, _Mapping]] = ..., stdin: _Optional[bytes] = ..., max_output_bytes: _Optional[int] = ..., capture: _Optional[_Union[Capture, _Mapping]] = ...) -> None: ...

class RunResponse(_message.Message):
    __slots__ = ("process", "output", "repeated", "cell_output")
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    REPEATED_FIELD_NUMBER: _ClassVar[int]
    CELL_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    process: Process
    output: _containers.RepeatedCompositeFieldContainer[Output]
    repeated: bool
    cell_output: _containers.RepeatedCompositeFieldContainer[CellOutput]
    def __init__(self, process: _Optional[_Union[Process, _Mapping]] = ..., output: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., repeated: _Optional[bool] = ..., cell_output: _Optional[_Iterable[_Union[CellOutput, _Mapping]]] = ...) -> None: ...

class StartRequest(_message.Message):
    __slots__ = ("sandbox", "process_id", "command", "open_stdin", "max_output_bytes", "capture", "output_mode", "note")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    PROCESS_ID_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    OPEN_STDIN_FIELD_NUMBER: _ClassVar[int]
    MAX_OUTPUT_BYTES_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_MODE_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    process_id: str
    command: Command
    open_stdin: bool
    max_output_bytes: int
    capture: Capture
    output_mode: OutputMode
    note: str
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., process_id: _Optional[str] = ..., command: _Optional[_Union[Command, _Mapping]] = ..., open_stdin: _Optional[bool] = ..., max_output_bytes: _Optional[int] = ..., capture: _Optional[_Union[Capture, _Mapping]] = ..., output_mode: _Optional[_Union[OutputMode, str]] = ..., note: _Optional[str] = ...) -> None: ...

class StartResponse(_message.Message):
    __slots__ = ("process", "repeated")
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    REPEATED_FIELD_NUMBER: _ClassVar[int]
    process: Process
    repeated: bool
    def __init__(self, process: _Optional[_Union[Process, _Mapping]] = ..., repeated: _Optional[bool] = ...) -> None: ...

class AttachRequest(_message.Message):
    __slots__ = ("sandbox", "process_id", "offset", "cell_outputs_received", "only_reader")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    PROCESS_ID_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    CELL_OUTPUTS_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    ONLY_READER_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    process_id: str
    offset: int
    cell_outputs_received: int
    only_reader: bool
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., process_id: _Optional[str] = ..., offset: _Optional[int] = ..., cell_outputs_received: _Optional[int] = ..., only_reader: _Optional[bool] = ...) -> None: ...

class AttachResponse(_message.Message):
    __slots__ = ("output", "process", "cell_output")
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    CELL_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    output: _containers.RepeatedCompositeFieldContainer[Output]
    process: Process
    cell_output: _containers.RepeatedCompositeFieldContainer[CellOutput]
    def __init__(self, output: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., process: _Optional[_Union[Process, _Mapping]] = ..., cell_output: _Optional[_Iterable[_Union[CellOutput, _Mapping]]] = ...) -> None: ...

class AcknowledgeRequest(_message.Message):
    __slots__ = ("sandbox", "process_id", "offset")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    PROCESS_ID_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    process_id: str
    offset: int
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., process_id: _Optional[str] = ..., offset: _Optional[int] = ...) -> None: ...

class AcknowledgeResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WriteStdinRequest(_message.Message):
    __slots__ = ("sandbox", "process_id", "offset", "data", "close", "append")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    PROCESS_ID_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    CLOSE_FIELD_NUMBER: _ClassVar[int]
    APPEND_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    process_id: str
    offset: int
    data: bytes
    close: bool
    append: bool
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., process_id: _Optional[str] = ..., offset: _Optional[int] = ..., data: _Optional[bytes] = ..., close: _Optional[bool] = ..., append: _Optional[bool] = ...) -> None: ...

class WriteStdinResponse(_message.Message):
    __slots__ = ("next_offset",)
    NEXT_OFFSET_FIELD_NUMBER: _ClassVar[int]
    next_offset: int
    def __init__(self, next_offset: _Optional[int] = ...) -> None: ...

class SignalRequest(_message.Message):
    __slots__ = ("sandbox", "process_id", "signal")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    PROCESS_ID_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    process_id: str
    signal: int
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., process_id: _Optional[str] = ..., signal: _Optional[int] = ...) -> None: ...

class SignalResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ResizeRequest(_message.Message):
    __slots__ = ("sandbox", "process_id", "size")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    PROCESS_ID_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    process_id: str
    size: TerminalSize
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., process_id: _Optional[str] = ..., size: _Optional[_Union[TerminalSize, _Mapping]] = ...) -> None: ...

class ResizeResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CancelRequest(_message.Message):
    __slots__ = ("sandbox", "process_id", "forestall")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    PROCESS_ID_FIELD_NUMBER: _ClassVar[int]
    FORESTALL_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    process_id: str
    forestall: bool
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., process_id: _Optional[str] = ..., forestall: _Optional[bool] = ...) -> None: ...

class CancelResponse(_message.Message):
    __slots__ = ("process",)
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    process: Process
    def __init__(self, process: _Optional[_Union[Process, _Mapping]] = ...) -> None: ...

class ListProcessesRequest(_message.Message):
    __slots__ = ("sandbox",)
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ...) -> None: ...

class ListProcessesResponse(_message.Message):
    __slots__ = ("processes",)
    PROCESSES_FIELD_NUMBER: _ClassVar[int]
    processes: _containers.RepeatedCompositeFieldContainer[Process]
    def __init__(self, processes: _Optional[_Iterable[_Union[Process, _Mapping]]] = ...) -> None: ...

class CreateContextRequest(_message.Message):
    __slots__ = ("sandbox", "context")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    context: Context
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., context: _Optional[_Union[Context, _Mapping]] = ...) -> None: ...

class CreateContextResponse(_message.Message):
    __slots__ = ("context",)
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    context: Context
    def __init__(self, context: _Optional[_Union[Context, _Mapping]] = ...) -> None: ...

class ListContextsRequest(_message.Message):
    __slots__ = ("sandbox",)
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ...) -> None: ...

class ListContextsResponse(_message.Message):
    __slots__ = ("contexts",)
    CONTEXTS_FIELD_NUMBER: _ClassVar[int]
    contexts: _containers.RepeatedCompositeFieldContainer[Context]
    def __init__(self, contexts: _Optional[_Iterable[_Union[Context, _Mapping]]] = ...) -> None: ...

class RestartContextRequest(_message.Message):
    __slots__ = ("sandbox", "name")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    name: str
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., name: _Optional[str] = ...) -> None: ...

class RestartContextResponse(_message.Message):
    __slots__ = ("existed",)
    EXISTED_FIELD_NUMBER: _ClassVar[int]
    existed: bool
    def __init__(self, existed: _Optional[bool] = ...) -> None: ...

class DeleteContextRequest(_message.Message):
    __slots__ = ("sandbox", "name")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    name: str
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., name: _Optional[str] = ...) -> None: ...

class DeleteContextResponse(_message.Message):
    __slots__ = ("existed",)
    EXISTED_FIELD_NUMBER: _ClassVar[int]
    existed: bool
    def __init__(self, existed: _Optional[bool] = ...) -> None: ...

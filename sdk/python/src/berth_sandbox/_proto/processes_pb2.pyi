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

class Command(_message.Message):
    __slots__ = ("script", "argv", "working_dir", "env", "timeout", "merge_stderr", "terminal", "user")
    class EnvEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    SCRIPT_FIELD_NUMBER: _ClassVar[int]
    ARGV_FIELD_NUMBER: _ClassVar[int]
    WORKING_DIR_FIELD_NUMBER: _ClassVar[int]
    ENV_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    MERGE_STDERR_FIELD_NUMBER: _ClassVar[int]
    TERMINAL_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    script: str
    argv: Argv
    working_dir: str
    env: _containers.ScalarMap[str, str]
    timeout: _duration_pb2.Duration
    merge_stderr: bool
    terminal: TerminalSize
    user: str
    def __init__(self, script: _Optional[str] = ..., argv: _Optional[_Union[Argv, _Mapping]] = ..., working_dir: _Optional[str] = ..., env: _Optional[_Mapping[str, str]] = ..., timeout: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., merge_stderr: _Optional[bool] = ..., terminal: _Optional[_Union[TerminalSize, _Mapping]] = ..., user: _Optional[str] = ...) -> None: ...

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
    __slots__ = ("id", "summary", "started_at", "output_mode", "max_output_bytes", "output_bytes", "end")
    ID_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    STARTED_AT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_MODE_FIELD_NUMBER: _ClassVar[int]
    MAX_OUTPUT_BYTES_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_BYTES_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    id: str
    summary: str
    started_at: _timestamp_pb2.Timestamp
    output_mode: OutputMode
    max_output_bytes: int
    output_bytes: int
    end: End
    def __init__(self, id: _Optional[str] = ..., summary: _Optional[str] = ..., started_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., output_mode: _Optional[_Union[OutputMode, str]] = ..., max_output_bytes: _Optional[int] = ..., output_bytes: _Optional[int] = ..., end: _Optional[_Union[End, _Mapping]] = ...) -> None: ...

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
    __slots__ = ("process", "output", "repeated")
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    REPEATED_FIELD_NUMBER: _ClassVar[int]
    process: Process
    output: _containers.RepeatedCompositeFieldContainer[Output]
    repeated: bool
    def __init__(self, process: _Optional[_Union[Process, _Mapping]] = ..., output: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., repeated: _Optional[bool] = ...) -> None: ...

class StartRequest(_message.Message):
    __slots__ = ("sandbox", "process_id", "command", "open_stdin", "max_output_bytes", "capture", "output_mode")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    PROCESS_ID_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    OPEN_STDIN_FIELD_NUMBER: _ClassVar[int]
    MAX_OUTPUT_BYTES_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_MODE_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    process_id: str
    command: Command
    open_stdin: bool
    max_output_bytes: int
    capture: Capture
    output_mode: OutputMode
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., process_id: _Optional[str] = ..., command: _Optional[_Union[Command, _Mapping]] = ..., open_stdin: _Optional[bool] = ..., max_output_bytes: _Optional[int] = ..., capture: _Optional[_Union[Capture, _Mapping]] = ..., output_mode: _Optional[_Union[OutputMode, str]] = ...) -> None: ...

class StartResponse(_message.Message):
    __slots__ = ("process", "repeated")
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    REPEATED_FIELD_NUMBER: _ClassVar[int]
    process: Process
    repeated: bool
    def __init__(self, process: _Optional[_Union[Process, _Mapping]] = ..., repeated: _Optional[bool] = ...) -> None: ...

class AttachRequest(_message.Message):
    __slots__ = ("sandbox", "process_id", "offset")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    PROCESS_ID_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    process_id: str
    offset: int
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., process_id: _Optional[str] = ..., offset: _Optional[int] = ...) -> None: ...

class AttachResponse(_message.Message):
    __slots__ = ("output", "process")
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    output: _containers.RepeatedCompositeFieldContainer[Output]
    process: Process
    def __init__(self, output: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., process: _Optional[_Union[Process, _Mapping]] = ...) -> None: ...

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

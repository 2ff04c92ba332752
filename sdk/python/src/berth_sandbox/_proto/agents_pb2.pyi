import datetime

from google.protobuf import timestamp_pb2 as _timestamp_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ThreadStatus(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    THREAD_STATUS_UNSPECIFIED: _ClassVar[ThreadStatus]
    THREAD_STATUS_IDLE: _ClassVar[ThreadStatus]
    THREAD_STATUS_RUNNING: _ClassVar[ThreadStatus]
    THREAD_STATUS_WAITING: _ClassVar[ThreadStatus]
    THREAD_STATUS_FINISHED: _ClassVar[ThreadStatus]
    THREAD_STATUS_CANCELLED: _ClassVar[ThreadStatus]
    THREAD_STATUS_FAILED: _ClassVar[ThreadStatus]
    THREAD_STATUS_TIMED_OUT: _ClassVar[ThreadStatus]

class WhenBusy(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    WHEN_BUSY_UNSPECIFIED: _ClassVar[WhenBusy]
    WHEN_BUSY_INTERRUPT: _ClassVar[WhenBusy]
    WHEN_BUSY_ENQUEUE: _ClassVar[WhenBusy]
THREAD_STATUS_UNSPECIFIED: ThreadStatus
THREAD_STATUS_IDLE: ThreadStatus
THREAD_STATUS_RUNNING: ThreadStatus
THREAD_STATUS_WAITING: ThreadStatus
THREAD_STATUS_FINISHED: ThreadStatus
THREAD_STATUS_CANCELLED: ThreadStatus
THREAD_STATUS_FAILED: ThreadStatus
THREAD_STATUS_TIMED_OUT: ThreadStatus
WHEN_BUSY_UNSPECIFIED: WhenBusy
WHEN_BUSY_INTERRUPT: WhenBusy
WHEN_BUSY_ENQUEUE: WhenBusy

class Thread(_message.Message):
    __slots__ = ("id", "user", "agent", "title", "status", "answer", "error", "approvals", "usage", "sandbox_key", "parent_id", "messages", "run_offset", "points", "created_at", "updated_at")
    ID_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    TITLE_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    APPROVALS_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    SANDBOX_KEY_FIELD_NUMBER: _ClassVar[int]
    PARENT_ID_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    RUN_OFFSET_FIELD_NUMBER: _ClassVar[int]
    POINTS_FIELD_NUMBER: _ClassVar[int]
    CREATED_AT_FIELD_NUMBER: _ClassVar[int]
    UPDATED_AT_FIELD_NUMBER: _ClassVar[int]
    id: str
    user: str
    agent: str
    title: str
    status: ThreadStatus
    answer: str
    error: str
    approvals: _containers.RepeatedCompositeFieldContainer[Approval]
    usage: TokenUsage
    sandbox_key: str
    parent_id: str
    messages: int
    run_offset: int
    points: _containers.RepeatedCompositeFieldContainer[RestorePoint]
    created_at: _timestamp_pb2.Timestamp
    updated_at: _timestamp_pb2.Timestamp
    def __init__(self, id: _Optional[str] = ..., user: _Optional[str] = ..., agent: _Optional[str] = ..., title: _Optional[str] = ..., status: _Optional[_Union[ThreadStatus, str]] = ..., answer: _Optional[str] = ..., error: _Optional[str] = ..., approvals: _Optional[_Iterable[_Union[Approval, _Mapping]]] = ..., usage: _Optional[_Union[TokenUsage, _Mapping]] = ..., sandbox_key: _Optional[str] = ..., parent_id: _Optional[str] = ..., messages: _Optional[int] = ..., run_offset: _Optional[int] = ..., points: _Optional[_Iterable[_Union[RestorePoint, _Mapping]]] = ..., created_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., updated_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class Approval(_message.Message):
    __slots__ = ("id", "tool", "arguments", "description", "allowed", "subagents")
    ID_FIELD_NUMBER: _ClassVar[int]
    TOOL_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_FIELD_NUMBER: _ClassVar[int]
    SUBAGENTS_FIELD_NUMBER: _ClassVar[int]
    id: str
    tool: str
    arguments: str
    description: str
    allowed: _containers.RepeatedScalarFieldContainer[str]
    subagents: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, id: _Optional[str] = ..., tool: _Optional[str] = ..., arguments: _Optional[str] = ..., description: _Optional[str] = ..., allowed: _Optional[_Iterable[str]] = ..., subagents: _Optional[_Iterable[str]] = ...) -> None: ...

class Decision(_message.Message):
    __slots__ = ("approval_id", "approve", "edit", "reject", "respond")
    APPROVAL_ID_FIELD_NUMBER: _ClassVar[int]
    APPROVE_FIELD_NUMBER: _ClassVar[int]
    EDIT_FIELD_NUMBER: _ClassVar[int]
    REJECT_FIELD_NUMBER: _ClassVar[int]
    RESPOND_FIELD_NUMBER: _ClassVar[int]
    approval_id: str
    approve: bool
    edit: str
    reject: str
    respond: str
    def __init__(self, approval_id: _Optional[str] = ..., approve: _Optional[bool] = ..., edit: _Optional[str] = ..., reject: _Optional[str] = ..., respond: _Optional[str] = ...) -> None: ...

class TokenUsage(_message.Message):
    __slots__ = ("input_tokens", "cache_read_tokens", "output_tokens")
    INPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHE_READ_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    input_tokens: int
    cache_read_tokens: int
    output_tokens: int
    def __init__(self, input_tokens: _Optional[int] = ..., cache_read_tokens: _Optional[int] = ..., output_tokens: _Optional[int] = ...) -> None: ...

class RestorePoint(_message.Message):
    __slots__ = ("number", "prompt", "messages", "has_files", "at")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    HAS_FILES_FIELD_NUMBER: _ClassVar[int]
    AT_FIELD_NUMBER: _ClassVar[int]
    number: int
    prompt: str
    messages: int
    has_files: bool
    at: _timestamp_pb2.Timestamp
    def __init__(self, number: _Optional[int] = ..., prompt: _Optional[str] = ..., messages: _Optional[int] = ..., has_files: _Optional[bool] = ..., at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class CreateThreadRequest(_message.Message):
    __slots__ = ("user", "agent", "request_id", "history")
    USER_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    user: str
    agent: str
    request_id: str
    history: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, user: _Optional[str] = ..., agent: _Optional[str] = ..., request_id: _Optional[str] = ..., history: _Optional[_Iterable[str]] = ...) -> None: ...

class CreateThreadResponse(_message.Message):
    __slots__ = ("thread",)
    THREAD_FIELD_NUMBER: _ClassVar[int]
    thread: Thread
    def __init__(self, thread: _Optional[_Union[Thread, _Mapping]] = ...) -> None: ...

class GetThreadRequest(_message.Message):
    __slots__ = ("thread_id", "first_message")
    THREAD_ID_FIELD_NUMBER: _ClassVar[int]
    FIRST_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    thread_id: str
    first_message: int
    def __init__(self, thread_id: _Optional[str] = ..., first_message: _Optional[int] = ...) -> None: ...

class GetThreadResponse(_message.Message):
    __slots__ = ("thread", "messages", "todos")
    THREAD_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    TODOS_FIELD_NUMBER: _ClassVar[int]
    thread: Thread
    messages: _containers.RepeatedScalarFieldContainer[str]
    todos: str
    def __init__(self, thread: _Optional[_Union[Thread, _Mapping]] = ..., messages: _Optional[_Iterable[str]] = ..., todos: _Optional[str] = ...) -> None: ...

class ListThreadsRequest(_message.Message):
    __slots__ = ("page_size", "page_token", "user", "status")
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    page_size: int
    page_token: str
    user: str
    status: ThreadStatus
    def __init__(self, page_size: _Optional[int] = ..., page_token: _Optional[str] = ..., user: _Optional[str] = ..., status: _Optional[_Union[ThreadStatus, str]] = ...) -> None: ...

class ListThreadsResponse(_message.Message):
    __slots__ = ("threads", "next_page_token")
    THREADS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    threads: _containers.RepeatedCompositeFieldContainer[Thread]
    next_page_token: str
    def __init__(self, threads: _Optional[_Iterable[_Union[Thread, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class DeleteThreadRequest(_message.Message):
    __slots__ = ("thread_id",)
    THREAD_ID_FIELD_NUMBER: _ClassVar[int]
    thread_id: str
    def __init__(self, thread_id: _Optional[str] = ...) -> None: ...

class DeleteThreadResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StartRunRequest(_message.Message):
    __slots__ = ("thread_id", "prompt", "request_id", "when_busy")
    THREAD_ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    WHEN_BUSY_FIELD_NUMBER: _ClassVar[int]
    thread_id: str
    prompt: str
    request_id: str
    when_busy: WhenBusy
    def __init__(self, thread_id: _Optional[str] = ..., prompt: _Optional[str] = ..., request_id: _Optional[str] = ..., when_busy: _Optional[_Union[WhenBusy, str]] = ...) -> None: ...

class StartRunResponse(_message.Message):
    __slots__ = ("thread",)
    THREAD_FIELD_NUMBER: _ClassVar[int]
    thread: Thread
    def __init__(self, thread: _Optional[_Union[Thread, _Mapping]] = ...) -> None: ...

class ResumeRunRequest(_message.Message):
    __slots__ = ("thread_id", "decisions", "request_id")
    THREAD_ID_FIELD_NUMBER: _ClassVar[int]
    DECISIONS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    thread_id: str
    decisions: _containers.RepeatedCompositeFieldContainer[Decision]
    request_id: str
    def __init__(self, thread_id: _Optional[str] = ..., decisions: _Optional[_Iterable[_Union[Decision, _Mapping]]] = ..., request_id: _Optional[str] = ...) -> None: ...

class ResumeRunResponse(_message.Message):
    __slots__ = ("thread",)
    THREAD_FIELD_NUMBER: _ClassVar[int]
    thread: Thread
    def __init__(self, thread: _Optional[_Union[Thread, _Mapping]] = ...) -> None: ...

class CancelRunRequest(_message.Message):
    __slots__ = ("thread_id",)
    THREAD_ID_FIELD_NUMBER: _ClassVar[int]
    thread_id: str
    def __init__(self, thread_id: _Optional[str] = ...) -> None: ...

class CancelRunResponse(_message.Message):
    __slots__ = ("thread",)
    THREAD_FIELD_NUMBER: _ClassVar[int]
    thread: Thread
    def __init__(self, thread: _Optional[_Union[Thread, _Mapping]] = ...) -> None: ...

class WatchThreadRequest(_message.Message):
    __slots__ = ("thread_id", "offset", "until_idle")
    THREAD_ID_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    UNTIL_IDLE_FIELD_NUMBER: _ClassVar[int]
    thread_id: str
    offset: int
    until_idle: bool
    def __init__(self, thread_id: _Optional[str] = ..., offset: _Optional[int] = ..., until_idle: _Optional[bool] = ...) -> None: ...

class WatchThreadResponse(_message.Message):
    __slots__ = ("offset", "type", "data")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    offset: int
    type: str
    data: str
    def __init__(self, offset: _Optional[int] = ..., type: _Optional[str] = ..., data: _Optional[str] = ...) -> None: ...

class GetThreadFileRequest(_message.Message):
    __slots__ = ("thread_id", "path")
    THREAD_ID_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    thread_id: str
    path: str
    def __init__(self, thread_id: _Optional[str] = ..., path: _Optional[str] = ...) -> None: ...

class GetThreadFileResponse(_message.Message):
    __slots__ = ("content",)
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    content: bytes
    def __init__(self, content: _Optional[bytes] = ...) -> None: ...

class RewindThreadRequest(_message.Message):
    __slots__ = ("thread_id", "point", "keep_files", "request_id")
    THREAD_ID_FIELD_NUMBER: _ClassVar[int]
    POINT_FIELD_NUMBER: _ClassVar[int]
    KEEP_FILES_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    thread_id: str
    point: int
    keep_files: bool
    request_id: str
    def __init__(self, thread_id: _Optional[str] = ..., point: _Optional[int] = ..., keep_files: _Optional[bool] = ..., request_id: _Optional[str] = ...) -> None: ...

class RewindThreadResponse(_message.Message):
    __slots__ = ("thread",)
    THREAD_FIELD_NUMBER: _ClassVar[int]
    thread: Thread
    def __init__(self, thread: _Optional[_Union[Thread, _Mapping]] = ...) -> None: ...

class BranchThreadRequest(_message.Message):
    __slots__ = ("thread_id", "point", "keep_files", "request_id")
    THREAD_ID_FIELD_NUMBER: _ClassVar[int]
    POINT_FIELD_NUMBER: _ClassVar[int]
    KEEP_FILES_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    thread_id: str
    point: int
    keep_files: bool
    request_id: str
    def __init__(self, thread_id: _Optional[str] = ..., point: _Optional[int] = ..., keep_files: _Optional[bool] = ..., request_id: _Optional[str] = ...) -> None: ...

class BranchThreadResponse(_message.Message):
    __slots__ = ("thread",)
    THREAD_FIELD_NUMBER: _ClassVar[int]
    thread: Thread
    def __init__(self, thread: _Optional[_Union[Thread, _Mapping]] = ...) -> None: ...

class ExportThreadsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ExportThreadsResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

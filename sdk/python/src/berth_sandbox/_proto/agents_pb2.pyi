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
    __slots__ = ("id", "user", "agent", "title", "status", "answer", "error", "approvals", "usage", "sandbox_key", "parent_id", "messages", "run_offset", "points", "created_at", "updated_at", "external_id", "metadata", "run_id")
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
    EXTERNAL_ID_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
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
    external_id: str
    metadata: str
    run_id: str
    def __init__(self, id: _Optional[str] = ..., user: _Optional[str] = ..., agent: _Optional[str] = ..., title: _Optional[str] = ..., status: _Optional[_Union[ThreadStatus, str]] = ..., answer: _Optional[str] = ..., error: _Optional[str] = ..., approvals: _Optional[_Iterable[_Union[Approval, _Mapping]]] = ..., usage: _Optional[_Union[TokenUsage, _Mapping]] = ..., sandbox_key: _Optional[str] = ..., parent_id: _Optional[str] = ..., messages: _Optional[int] = ..., run_offset: _Optional[int] = ..., points: _Optional[_Iterable[_Union[RestorePoint, _Mapping]]] = ..., created_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., updated_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., external_id: _Optional[str] = ..., metadata: _Optional[str] = ..., run_id: _Optional[str] = ...) -> None: ...

class AgentRun(_message.Message):
    __slots__ = ("id", "thread_id", "status", "error", "metadata", "when_busy", "messages", "created_at", "started_at", "ended_at")
    ID_FIELD_NUMBER: _ClassVar[int]
    THREAD_ID_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    WHEN_BUSY_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    CREATED_AT_FIELD_NUMBER: _ClassVar[int]
    STARTED_AT_FIELD_NUMBER: _ClassVar[int]
    ENDED_AT_FIELD_NUMBER: _ClassVar[int]
    id: str
    thread_id: str
    status: ThreadStatus
    error: str
    metadata: str
    when_busy: WhenBusy
    messages: int
    created_at: _timestamp_pb2.Timestamp
    started_at: _timestamp_pb2.Timestamp
    ended_at: _timestamp_pb2.Timestamp
    def __init__(self, id: _Optional[str] = ..., thread_id: _Optional[str] = ..., status: _Optional[_Union[ThreadStatus, str]] = ..., error: _Optional[str] = ..., metadata: _Optional[str] = ..., when_busy: _Optional[_Union[WhenBusy, str]] = ..., messages: _Optional[int] = ..., created_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., started_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., ended_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class Approval(_message.Message):
    __slots__ = ("id", "tool", "arguments", "description", "allowed", "subagents", "needs_reviewer")
    ID_FIELD_NUMBER: _ClassVar[int]
    TOOL_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_FIELD_NUMBER: _ClassVar[int]
    SUBAGENTS_FIELD_NUMBER: _ClassVar[int]
    NEEDS_REVIEWER_FIELD_NUMBER: _ClassVar[int]
    id: str
    tool: str
    arguments: str
    description: str
    allowed: _containers.RepeatedScalarFieldContainer[str]
    subagents: _containers.RepeatedScalarFieldContainer[str]
    needs_reviewer: bool
    def __init__(self, id: _Optional[str] = ..., tool: _Optional[str] = ..., arguments: _Optional[str] = ..., description: _Optional[str] = ..., allowed: _Optional[_Iterable[str]] = ..., subagents: _Optional[_Iterable[str]] = ..., needs_reviewer: _Optional[bool] = ...) -> None: ...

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
    __slots__ = ("number", "prompt", "messages", "has_files", "at", "run_id", "message_id")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    HAS_FILES_FIELD_NUMBER: _ClassVar[int]
    AT_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_ID_FIELD_NUMBER: _ClassVar[int]
    number: int
    prompt: str
    messages: int
    has_files: bool
    at: _timestamp_pb2.Timestamp
    run_id: str
    message_id: str
    def __init__(self, number: _Optional[int] = ..., prompt: _Optional[str] = ..., messages: _Optional[int] = ..., has_files: _Optional[bool] = ..., at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., run_id: _Optional[str] = ..., message_id: _Optional[str] = ...) -> None: ...

class CreateThreadRequest(_message.Message):
    __slots__ = ("user", "agent", "request_id", "history", "external_id", "metadata", "context", "agent_from_first_run", "own_user")
    USER_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    EXTERNAL_ID_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    AGENT_FROM_FIRST_RUN_FIELD_NUMBER: _ClassVar[int]
    OWN_USER_FIELD_NUMBER: _ClassVar[int]
    user: str
    agent: str
    request_id: str
    history: _containers.RepeatedScalarFieldContainer[str]
    external_id: str
    metadata: str
    context: str
    agent_from_first_run: bool
    own_user: bool
    def __init__(self, user: _Optional[str] = ..., agent: _Optional[str] = ..., request_id: _Optional[str] = ..., history: _Optional[_Iterable[str]] = ..., external_id: _Optional[str] = ..., metadata: _Optional[str] = ..., context: _Optional[str] = ..., agent_from_first_run: _Optional[bool] = ..., own_user: _Optional[bool] = ...) -> None: ...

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
    __slots__ = ("thread", "messages", "todos", "summarized_messages", "summary")
    THREAD_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    TODOS_FIELD_NUMBER: _ClassVar[int]
    SUMMARIZED_MESSAGES_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    thread: Thread
    messages: _containers.RepeatedScalarFieldContainer[str]
    todos: str
    summarized_messages: int
    summary: str
    def __init__(self, thread: _Optional[_Union[Thread, _Mapping]] = ..., messages: _Optional[_Iterable[str]] = ..., todos: _Optional[str] = ..., summarized_messages: _Optional[int] = ..., summary: _Optional[str] = ...) -> None: ...

class ListThreadsRequest(_message.Message):
    __slots__ = ("page_size", "page_token", "user", "status", "agent", "metadata")
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    page_size: int
    page_token: str
    user: str
    status: ThreadStatus
    agent: str
    metadata: str
    def __init__(self, page_size: _Optional[int] = ..., page_token: _Optional[str] = ..., user: _Optional[str] = ..., status: _Optional[_Union[ThreadStatus, str]] = ..., agent: _Optional[str] = ..., metadata: _Optional[str] = ...) -> None: ...

class ListThreadsResponse(_message.Message):
    __slots__ = ("threads", "next_page_token")
    THREADS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    threads: _containers.RepeatedCompositeFieldContainer[Thread]
    next_page_token: str
    def __init__(self, threads: _Optional[_Iterable[_Union[Thread, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class UpdateThreadRequest(_message.Message):
    __slots__ = ("thread_id", "metadata", "context")
    THREAD_ID_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    thread_id: str
    metadata: str
    context: str
    def __init__(self, thread_id: _Optional[str] = ..., metadata: _Optional[str] = ..., context: _Optional[str] = ...) -> None: ...

class UpdateThreadResponse(_message.Message):
    __slots__ = ("thread",)
    THREAD_FIELD_NUMBER: _ClassVar[int]
    thread: Thread
    def __init__(self, thread: _Optional[_Union[Thread, _Mapping]] = ...) -> None: ...

class DeleteThreadRequest(_message.Message):
    __slots__ = ("thread_id",)
    THREAD_ID_FIELD_NUMBER: _ClassVar[int]
    thread_id: str
    def __init__(self, thread_id: _Optional[str] = ...) -> None: ...

class DeleteThreadResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StartRunRequest(_message.Message):
    __slots__ = ("thread_id", "prompt", "request_id", "when_busy", "attachments", "context", "metadata", "message_id", "messages", "agent")
    THREAD_ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    WHEN_BUSY_FIELD_NUMBER: _ClassVar[int]
    ATTACHMENTS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_ID_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    thread_id: str
    prompt: str
    request_id: str
    when_busy: WhenBusy
    attachments: _containers.RepeatedCompositeFieldContainer[Attachment]
    context: str
    metadata: str
    message_id: str
    messages: _containers.RepeatedScalarFieldContainer[str]
    agent: str
    def __init__(self, thread_id: _Optional[str] = ..., prompt: _Optional[str] = ..., request_id: _Optional[str] = ..., when_busy: _Optional[_Union[WhenBusy, str]] = ..., attachments: _Optional[_Iterable[_Union[Attachment, _Mapping]]] = ..., context: _Optional[str] = ..., metadata: _Optional[str] = ..., message_id: _Optional[str] = ..., messages: _Optional[_Iterable[str]] = ..., agent: _Optional[str] = ...) -> None: ...

class Attachment(_message.Message):
    __slots__ = ("name", "content")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    name: str
    content: bytes
    def __init__(self, name: _Optional[str] = ..., content: _Optional[bytes] = ...) -> None: ...

class StartRunResponse(_message.Message):
    __slots__ = ("thread", "run")
    THREAD_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    thread: Thread
    run: AgentRun
    def __init__(self, thread: _Optional[_Union[Thread, _Mapping]] = ..., run: _Optional[_Union[AgentRun, _Mapping]] = ...) -> None: ...

class ResumeRunRequest(_message.Message):
    __slots__ = ("thread_id", "decisions", "request_id", "reviewer", "context", "metadata")
    THREAD_ID_FIELD_NUMBER: _ClassVar[int]
    DECISIONS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    REVIEWER_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    thread_id: str
    decisions: _containers.RepeatedCompositeFieldContainer[Decision]
    request_id: str
    reviewer: str
    context: str
    metadata: str
    def __init__(self, thread_id: _Optional[str] = ..., decisions: _Optional[_Iterable[_Union[Decision, _Mapping]]] = ..., request_id: _Optional[str] = ..., reviewer: _Optional[str] = ..., context: _Optional[str] = ..., metadata: _Optional[str] = ...) -> None: ...

class ResumeRunResponse(_message.Message):
    __slots__ = ("thread", "run")
    THREAD_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    thread: Thread
    run: AgentRun
    def __init__(self, thread: _Optional[_Union[Thread, _Mapping]] = ..., run: _Optional[_Union[AgentRun, _Mapping]] = ...) -> None: ...

class CancelRunRequest(_message.Message):
    __slots__ = ("thread_id", "run_id")
    THREAD_ID_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    thread_id: str
    run_id: str
    def __init__(self, thread_id: _Optional[str] = ..., run_id: _Optional[str] = ...) -> None: ...

class CancelRunResponse(_message.Message):
    __slots__ = ("thread",)
    THREAD_FIELD_NUMBER: _ClassVar[int]
    thread: Thread
    def __init__(self, thread: _Optional[_Union[Thread, _Mapping]] = ...) -> None: ...

class GetRunRequest(_message.Message):
    __slots__ = ("thread_id", "run_id")
    THREAD_ID_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    thread_id: str
    run_id: str
    def __init__(self, thread_id: _Optional[str] = ..., run_id: _Optional[str] = ...) -> None: ...

class GetRunResponse(_message.Message):
    __slots__ = ("run",)
    RUN_FIELD_NUMBER: _ClassVar[int]
    run: AgentRun
    def __init__(self, run: _Optional[_Union[AgentRun, _Mapping]] = ...) -> None: ...

class ListRunsRequest(_message.Message):
    __slots__ = ("thread_id", "page_size", "page_token")
    THREAD_ID_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    thread_id: str
    page_size: int
    page_token: str
    def __init__(self, thread_id: _Optional[str] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListRunsResponse(_message.Message):
    __slots__ = ("runs", "next_page_token")
    RUNS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    runs: _containers.RepeatedCompositeFieldContainer[AgentRun]
    next_page_token: str
    def __init__(self, runs: _Optional[_Iterable[_Union[AgentRun, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class WatchThreadRequest(_message.Message):
    __slots__ = ("thread_id", "offset", "until_idle", "run_id")
    THREAD_ID_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    UNTIL_IDLE_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    thread_id: str
    offset: int
    until_idle: bool
    run_id: str
    def __init__(self, thread_id: _Optional[str] = ..., offset: _Optional[int] = ..., until_idle: _Optional[bool] = ..., run_id: _Optional[str] = ...) -> None: ...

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

class ListAgentsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListAgentsResponse(_message.Message):
    __slots__ = ("agents",)
    AGENTS_FIELD_NUMBER: _ClassVar[int]
    agents: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, agents: _Optional[_Iterable[str]] = ...) -> None: ...

class ListMemoryRequest(_message.Message):
    __slots__ = ("user", "page_size", "page_token")
    USER_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    user: str
    page_size: int
    page_token: str
    def __init__(self, user: _Optional[str] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class MemoryFile(_message.Message):
    __slots__ = ("path", "size_bytes", "modified_at")
    PATH_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MODIFIED_AT_FIELD_NUMBER: _ClassVar[int]
    path: str
    size_bytes: int
    modified_at: _timestamp_pb2.Timestamp
    def __init__(self, path: _Optional[str] = ..., size_bytes: _Optional[int] = ..., modified_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class ListMemoryResponse(_message.Message):
    __slots__ = ("files", "next_page_token")
    FILES_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    files: _containers.RepeatedCompositeFieldContainer[MemoryFile]
    next_page_token: str
    def __init__(self, files: _Optional[_Iterable[_Union[MemoryFile, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class ReadMemoryRequest(_message.Message):
    __slots__ = ("user", "path")
    USER_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    user: str
    path: str
    def __init__(self, user: _Optional[str] = ..., path: _Optional[str] = ...) -> None: ...

class ReadMemoryResponse(_message.Message):
    __slots__ = ("content",)
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    content: bytes
    def __init__(self, content: _Optional[bytes] = ...) -> None: ...

class WriteMemoryRequest(_message.Message):
    __slots__ = ("user", "files")
    class FilesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    USER_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    user: str
    files: _containers.ScalarMap[str, bytes]
    def __init__(self, user: _Optional[str] = ..., files: _Optional[_Mapping[str, bytes]] = ...) -> None: ...

class WriteMemoryResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DeleteMemoryRequest(_message.Message):
    __slots__ = ("user", "path")
    USER_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    user: str
    path: str
    def __init__(self, user: _Optional[str] = ..., path: _Optional[str] = ...) -> None: ...

class DeleteMemoryResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SearchMemoryRequest(_message.Message):
    __slots__ = ("user", "query", "limit")
    USER_FIELD_NUMBER: _ClassVar[int]
    QUERY_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    user: str
    query: str
    limit: int
    def __init__(self, user: _Optional[str] = ..., query: _Optional[str] = ..., limit: _Optional[int] = ...) -> None: ...

class MemoryMatch(_message.Message):
    __slots__ = ("path", "line", "text", "score")
    PATH_FIELD_NUMBER: _ClassVar[int]
    LINE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    path: str
    line: int
    text: str
    score: float
    def __init__(self, path: _Optional[str] = ..., line: _Optional[int] = ..., text: _Optional[str] = ..., score: _Optional[float] = ...) -> None: ...

class SearchMemoryResponse(_message.Message):
    __slots__ = ("matches", "unsearched_files")
    MATCHES_FIELD_NUMBER: _ClassVar[int]
    UNSEARCHED_FILES_FIELD_NUMBER: _ClassVar[int]
    matches: _containers.RepeatedCompositeFieldContainer[MemoryMatch]
    unsearched_files: int
    def __init__(self, matches: _Optional[_Iterable[_Union[MemoryMatch, _Mapping]]] = ..., unsearched_files: _Optional[int] = ...) -> None: ...

class ListAgentAuditRequest(_message.Message):
    __slots__ = ("page_size", "page_token", "user", "thread_id")
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    THREAD_ID_FIELD_NUMBER: _ClassVar[int]
    page_size: int
    page_token: str
    user: str
    thread_id: str
    def __init__(self, page_size: _Optional[int] = ..., page_token: _Optional[str] = ..., user: _Optional[str] = ..., thread_id: _Optional[str] = ...) -> None: ...

class AgentAuditRecord(_message.Message):
    __slots__ = ("at", "action", "user", "thread_id", "call_id", "tool", "arguments", "outcome", "decided_by", "token_id", "person", "message")
    AT_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    THREAD_ID_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    TOOL_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    DECIDED_BY_FIELD_NUMBER: _ClassVar[int]
    TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    PERSON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    at: _timestamp_pb2.Timestamp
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
    def __init__(self, at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., action: _Optional[str] = ..., user: _Optional[str] = ..., thread_id: _Optional[str] = ..., call_id: _Optional[str] = ..., tool: _Optional[str] = ..., arguments: _Optional[str] = ..., outcome: _Optional[str] = ..., decided_by: _Optional[str] = ..., token_id: _Optional[str] = ..., person: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class ListAgentAuditResponse(_message.Message):
    __slots__ = ("records", "next_page_token")
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    records: _containers.RepeatedCompositeFieldContainer[AgentAuditRecord]
    next_page_token: str
    def __init__(self, records: _Optional[_Iterable[_Union[AgentAuditRecord, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class GetSpendingRequest(_message.Message):
    __slots__ = ("user", "since", "until", "page_size", "page_token")
    USER_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    user: str
    since: _timestamp_pb2.Timestamp
    until: _timestamp_pb2.Timestamp
    page_size: int
    page_token: str
    def __init__(self, user: _Optional[str] = ..., since: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., until: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class Spending(_message.Message):
    __slots__ = ("user", "model", "calls", "usage", "cost", "unpriced_calls")
    USER_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    UNPRICED_CALLS_FIELD_NUMBER: _ClassVar[int]
    user: str
    model: str
    calls: int
    usage: TokenUsage
    cost: float
    unpriced_calls: int
    def __init__(self, user: _Optional[str] = ..., model: _Optional[str] = ..., calls: _Optional[int] = ..., usage: _Optional[_Union[TokenUsage, _Mapping]] = ..., cost: _Optional[float] = ..., unpriced_calls: _Optional[int] = ...) -> None: ...

class Budget(_message.Message):
    __slots__ = ("tokens", "cost", "period")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    PERIOD_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    cost: float
    period: str
    def __init__(self, tokens: _Optional[int] = ..., cost: _Optional[float] = ..., period: _Optional[str] = ...) -> None: ...

class GetSpendingResponse(_message.Message):
    __slots__ = ("rows", "next_page_token", "budget", "budget_tokens_used", "budget_cost_used")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    BUDGET_TOKENS_USED_FIELD_NUMBER: _ClassVar[int]
    BUDGET_COST_USED_FIELD_NUMBER: _ClassVar[int]
    rows: _containers.RepeatedCompositeFieldContainer[Spending]
    next_page_token: str
    budget: Budget
    budget_tokens_used: int
    budget_cost_used: float
    def __init__(self, rows: _Optional[_Iterable[_Union[Spending, _Mapping]]] = ..., next_page_token: _Optional[str] = ..., budget: _Optional[_Union[Budget, _Mapping]] = ..., budget_tokens_used: _Optional[int] = ..., budget_cost_used: _Optional[float] = ...) -> None: ...

class SetBudgetRequest(_message.Message):
    __slots__ = ("user", "budget")
    USER_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    user: str
    budget: Budget
    def __init__(self, user: _Optional[str] = ..., budget: _Optional[_Union[Budget, _Mapping]] = ...) -> None: ...

class SetBudgetResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ExportThreadsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ExportThreadsResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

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

class EntryKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ENTRY_KIND_UNSPECIFIED: _ClassVar[EntryKind]
    ENTRY_KIND_FILE: _ClassVar[EntryKind]
    ENTRY_KIND_DIRECTORY: _ClassVar[EntryKind]
    ENTRY_KIND_SYMLINK: _ClassVar[EntryKind]
    ENTRY_KIND_OTHER: _ClassVar[EntryKind]

class Truncation(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TRUNCATION_UNSPECIFIED: _ClassVar[Truncation]
    TRUNCATION_LIMIT: _ClassVar[Truncation]
    TRUNCATION_TIME: _ClassVar[Truncation]
    TRUNCATION_UNREADABLE: _ClassVar[Truncation]

class ChangeKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CHANGE_KIND_UNSPECIFIED: _ClassVar[ChangeKind]
    CHANGE_KIND_CREATED: _ClassVar[ChangeKind]
    CHANGE_KIND_WRITTEN: _ClassVar[ChangeKind]
    CHANGE_KIND_REMOVED: _ClassVar[ChangeKind]
    CHANGE_KIND_RENAMED: _ClassVar[ChangeKind]
    CHANGE_KIND_ATTRIBUTES: _ClassVar[ChangeKind]
ENTRY_KIND_UNSPECIFIED: EntryKind
ENTRY_KIND_FILE: EntryKind
ENTRY_KIND_DIRECTORY: EntryKind
ENTRY_KIND_SYMLINK: EntryKind
ENTRY_KIND_OTHER: EntryKind
TRUNCATION_UNSPECIFIED: Truncation
TRUNCATION_LIMIT: Truncation
TRUNCATION_TIME: Truncation
TRUNCATION_UNREADABLE: Truncation
CHANGE_KIND_UNSPECIFIED: ChangeKind
CHANGE_KIND_CREATED: ChangeKind
CHANGE_KIND_WRITTEN: ChangeKind
CHANGE_KIND_REMOVED: ChangeKind
CHANGE_KIND_RENAMED: ChangeKind
CHANGE_KIND_ATTRIBUTES: ChangeKind

class Entry(_message.Message):
    __slots__ = ("path", "kind", "size_bytes", "mode", "modified_at", "owner", "group", "link_target", "real_path", "target_kind", "is_ignored")
    PATH_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    MODIFIED_AT_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    LINK_TARGET_FIELD_NUMBER: _ClassVar[int]
    REAL_PATH_FIELD_NUMBER: _ClassVar[int]
    TARGET_KIND_FIELD_NUMBER: _ClassVar[int]
    IS_IGNORED_FIELD_NUMBER: _ClassVar[int]
    path: str
    kind: EntryKind
    size_bytes: int
    mode: int
    modified_at: _timestamp_pb2.Timestamp
    owner: str
    group: str
    link_target: str
    real_path: str
    target_kind: EntryKind
    is_ignored: bool
    def __init__(self, path: _Optional[str] = ..., kind: _Optional[_Union[EntryKind, str]] = ..., size_bytes: _Optional[int] = ..., mode: _Optional[int] = ..., modified_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., owner: _Optional[str] = ..., group: _Optional[str] = ..., link_target: _Optional[str] = ..., real_path: _Optional[str] = ..., target_kind: _Optional[_Union[EntryKind, str]] = ..., is_ignored: _Optional[bool] = ...) -> None: ...

class StatRequest(_message.Message):
    __slots__ = ("sandbox", "path", "user", "no_follow")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    NO_FOLLOW_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    path: str
    user: str
    no_follow: bool
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., path: _Optional[str] = ..., user: _Optional[str] = ..., no_follow: _Optional[bool] = ...) -> None: ...

class StatResponse(_message.Message):
    __slots__ = ("entry",)
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    entry: Entry
    def __init__(self, entry: _Optional[_Union[Entry, _Mapping]] = ...) -> None: ...

class LsRequest(_message.Message):
    __slots__ = ("sandbox", "path", "user")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    path: str
    user: str
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., path: _Optional[str] = ..., user: _Optional[str] = ...) -> None: ...

class LsResponse(_message.Message):
    __slots__ = ("entries", "truncated")
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[Entry]
    truncated: bool
    def __init__(self, entries: _Optional[_Iterable[_Union[Entry, _Mapping]]] = ..., truncated: _Optional[bool] = ...) -> None: ...

class ReadRequest(_message.Message):
    __slots__ = ("sandbox", "path", "offset", "limit", "user")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    path: str
    offset: int
    limit: int
    user: str
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., path: _Optional[str] = ..., offset: _Optional[int] = ..., limit: _Optional[int] = ..., user: _Optional[str] = ...) -> None: ...

class ReadResponse(_message.Message):
    __slots__ = ("page", "binary")
    PAGE_FIELD_NUMBER: _ClassVar[int]
    BINARY_FIELD_NUMBER: _ClassVar[int]
    page: Page
    binary: bytes
    def __init__(self, page: _Optional[_Union[Page, _Mapping]] = ..., binary: _Optional[bytes] = ...) -> None: ...

class Page(_message.Message):
    __slots__ = ("text", "start_line", "end_line", "total_lines", "next_offset", "truncated", "guessed_encoding")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    START_LINE_FIELD_NUMBER: _ClassVar[int]
    END_LINE_FIELD_NUMBER: _ClassVar[int]
    TOTAL_LINES_FIELD_NUMBER: _ClassVar[int]
    NEXT_OFFSET_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_FIELD_NUMBER: _ClassVar[int]
    GUESSED_ENCODING_FIELD_NUMBER: _ClassVar[int]
    text: str
    start_line: int
    end_line: int
    total_lines: int
    next_offset: int
    truncated: bool
    guessed_encoding: str
    def __init__(self, text: _Optional[str] = ..., start_line: _Optional[int] = ..., end_line: _Optional[int] = ..., total_lines: _Optional[int] = ..., next_offset: _Optional[int] = ..., truncated: _Optional[bool] = ..., guessed_encoding: _Optional[str] = ...) -> None: ...

class WriteRequest(_message.Message):
    __slots__ = ("sandbox", "path", "content", "request_id", "user")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    path: str
    content: bytes
    request_id: str
    user: str
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., path: _Optional[str] = ..., content: _Optional[bytes] = ..., request_id: _Optional[str] = ..., user: _Optional[str] = ...) -> None: ...

class WriteResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class EditRequest(_message.Message):
    __slots__ = ("sandbox", "path", "old_text", "new_text", "replace_all", "request_id", "user")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    OLD_TEXT_FIELD_NUMBER: _ClassVar[int]
    NEW_TEXT_FIELD_NUMBER: _ClassVar[int]
    REPLACE_ALL_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    path: str
    old_text: str
    new_text: str
    replace_all: bool
    request_id: str
    user: str
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., path: _Optional[str] = ..., old_text: _Optional[str] = ..., new_text: _Optional[str] = ..., replace_all: _Optional[bool] = ..., request_id: _Optional[str] = ..., user: _Optional[str] = ...) -> None: ...

class EditResponse(_message.Message):
    __slots__ = ("occurrences",)
    OCCURRENCES_FIELD_NUMBER: _ClassVar[int]
    occurrences: int
    def __init__(self, occurrences: _Optional[int] = ...) -> None: ...

class DeleteRequest(_message.Message):
    __slots__ = ("sandbox", "path", "request_id", "user")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    path: str
    request_id: str
    user: str
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., path: _Optional[str] = ..., request_id: _Optional[str] = ..., user: _Optional[str] = ...) -> None: ...

class DeleteResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class MakeDirectoryRequest(_message.Message):
    __slots__ = ("sandbox", "path", "user", "request_id")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    path: str
    user: str
    request_id: str
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., path: _Optional[str] = ..., user: _Optional[str] = ..., request_id: _Optional[str] = ...) -> None: ...

class MakeDirectoryResponse(_message.Message):
    __slots__ = ("created",)
    CREATED_FIELD_NUMBER: _ClassVar[int]
    created: bool
    def __init__(self, created: _Optional[bool] = ...) -> None: ...

class MoveRequest(_message.Message):
    __slots__ = ("sandbox", "source", "destination", "user", "request_id")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    DESTINATION_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    source: str
    destination: str
    user: str
    request_id: str
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., source: _Optional[str] = ..., destination: _Optional[str] = ..., user: _Optional[str] = ..., request_id: _Optional[str] = ...) -> None: ...

class MoveResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StartWatchRequest(_message.Message):
    __slots__ = ("sandbox", "path", "user", "recursive", "watch_id")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    RECURSIVE_FIELD_NUMBER: _ClassVar[int]
    WATCH_ID_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    path: str
    user: str
    recursive: bool
    watch_id: str
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., path: _Optional[str] = ..., user: _Optional[str] = ..., recursive: _Optional[bool] = ..., watch_id: _Optional[str] = ...) -> None: ...

class StartWatchResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReadWatchRequest(_message.Message):
    __slots__ = ("sandbox", "watch_id", "after", "wait")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    WATCH_ID_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    watch_id: str
    after: int
    wait: _duration_pb2.Duration
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., watch_id: _Optional[str] = ..., after: _Optional[int] = ..., wait: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class ReadWatchResponse(_message.Message):
    __slots__ = ("changes", "position", "missed")
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    MISSED_FIELD_NUMBER: _ClassVar[int]
    changes: _containers.RepeatedCompositeFieldContainer[FileChange]
    position: int
    missed: bool
    def __init__(self, changes: _Optional[_Iterable[_Union[FileChange, _Mapping]]] = ..., position: _Optional[int] = ..., missed: _Optional[bool] = ...) -> None: ...

class FileChange(_message.Message):
    __slots__ = ("path", "kind")
    PATH_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    path: str
    kind: ChangeKind
    def __init__(self, path: _Optional[str] = ..., kind: _Optional[_Union[ChangeKind, str]] = ...) -> None: ...

class StopWatchRequest(_message.Message):
    __slots__ = ("sandbox", "watch_id")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    WATCH_ID_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    watch_id: str
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., watch_id: _Optional[str] = ...) -> None: ...

class StopWatchResponse(_message.Message):
    __slots__ = ("existed",)
    EXISTED_FIELD_NUMBER: _ClassVar[int]
    existed: bool
    def __init__(self, existed: _Optional[bool] = ...) -> None: ...

class GlobRequest(_message.Message):
    __slots__ = ("sandbox", "pattern", "path", "user")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    PATTERN_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    pattern: str
    path: str
    user: str
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., pattern: _Optional[str] = ..., path: _Optional[str] = ..., user: _Optional[str] = ...) -> None: ...

class GlobResponse(_message.Message):
    __slots__ = ("entries", "truncation")
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    TRUNCATION_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[Entry]
    truncation: Truncation
    def __init__(self, entries: _Optional[_Iterable[_Union[Entry, _Mapping]]] = ..., truncation: _Optional[_Union[Truncation, str]] = ...) -> None: ...

class GrepRequest(_message.Message):
    __slots__ = ("sandbox", "pattern", "path", "glob", "max_count", "user", "one_per_file")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    PATTERN_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    GLOB_FIELD_NUMBER: _ClassVar[int]
    MAX_COUNT_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    ONE_PER_FILE_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    pattern: str
    path: str
    glob: str
    max_count: int
    user: str
    one_per_file: bool
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., pattern: _Optional[str] = ..., path: _Optional[str] = ..., glob: _Optional[str] = ..., max_count: _Optional[int] = ..., user: _Optional[str] = ..., one_per_file: _Optional[bool] = ...) -> None: ...

class Match(_message.Message):
    __slots__ = ("path", "line", "text", "further_lines", "is_ignored", "guessed_encoding")
    PATH_FIELD_NUMBER: _ClassVar[int]
    LINE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    FURTHER_LINES_FIELD_NUMBER: _ClassVar[int]
    IS_IGNORED_FIELD_NUMBER: _ClassVar[int]
    GUESSED_ENCODING_FIELD_NUMBER: _ClassVar[int]
    path: str
    line: int
    text: str
    further_lines: int
    is_ignored: bool
    guessed_encoding: str
    def __init__(self, path: _Optional[str] = ..., line: _Optional[int] = ..., text: _Optional[str] = ..., further_lines: _Optional[int] = ..., is_ignored: _Optional[bool] = ..., guessed_encoding: _Optional[str] = ...) -> None: ...

class GrepResponse(_message.Message):
    __slots__ = ("matches", "truncation", "binary_files", "further_binary_files")
    MATCHES_FIELD_NUMBER: _ClassVar[int]
    TRUNCATION_FIELD_NUMBER: _ClassVar[int]
    BINARY_FILES_FIELD_NUMBER: _ClassVar[int]
    FURTHER_BINARY_FILES_FIELD_NUMBER: _ClassVar[int]
    matches: _containers.RepeatedCompositeFieldContainer[Match]
    truncation: Truncation
    binary_files: _containers.RepeatedScalarFieldContainer[str]
    further_binary_files: int
    def __init__(self, matches: _Optional[_Iterable[_Union[Match, _Mapping]]] = ..., truncation: _Optional[_Union[Truncation, str]] = ..., binary_files: _Optional[_Iterable[str]] = ..., further_binary_files: _Optional[int] = ...) -> None: ...

class UploadRequest(_message.Message):
    __slots__ = ("header", "data", "commit")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    header: UploadHeader
    data: bytes
    commit: Commit
    def __init__(self, header: _Optional[_Union[UploadHeader, _Mapping]] = ..., data: _Optional[bytes] = ..., commit: _Optional[_Union[Commit, _Mapping]] = ...) -> None: ...

class UploadHeader(_message.Message):
    __slots__ = ("sandbox", "path", "mode", "user")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    path: str
    mode: int
    user: str
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., path: _Optional[str] = ..., mode: _Optional[int] = ..., user: _Optional[str] = ...) -> None: ...

class Commit(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class UploadResponse(_message.Message):
    __slots__ = ("size_bytes",)
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    size_bytes: int
    def __init__(self, size_bytes: _Optional[int] = ...) -> None: ...

class DownloadRequest(_message.Message):
    __slots__ = ("sandbox", "path", "offset", "version", "user")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    path: str
    offset: int
    version: str
    user: str
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., path: _Optional[str] = ..., offset: _Optional[int] = ..., version: _Optional[str] = ..., user: _Optional[str] = ...) -> None: ...

class DownloadResponse(_message.Message):
    __slots__ = ("header", "data")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    header: DownloadHeader
    data: bytes
    def __init__(self, header: _Optional[_Union[DownloadHeader, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class DownloadHeader(_message.Message):
    __slots__ = ("entry", "version")
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    entry: Entry
    version: str
    def __init__(self, entry: _Optional[_Union[Entry, _Mapping]] = ..., version: _Optional[str] = ...) -> None: ...

class UploadTreeRequest(_message.Message):
    __slots__ = ("header", "data")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    header: UploadTreeHeader
    data: bytes
    def __init__(self, header: _Optional[_Union[UploadTreeHeader, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class UploadTreeHeader(_message.Message):
    __slots__ = ("sandbox", "path", "user")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    path: str
    user: str
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., path: _Optional[str] = ..., user: _Optional[str] = ...) -> None: ...

class UploadTreeResponse(_message.Message):
    __slots__ = ("entries", "size_bytes")
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    entries: int
    size_bytes: int
    def __init__(self, entries: _Optional[int] = ..., size_bytes: _Optional[int] = ...) -> None: ...

class DownloadTreeRequest(_message.Message):
    __slots__ = ("sandbox", "path", "user")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    sandbox: _sandboxes_pb2.SandboxRef
    path: str
    user: str
    def __init__(self, sandbox: _Optional[_Union[_sandboxes_pb2.SandboxRef, _Mapping]] = ..., path: _Optional[str] = ..., user: _Optional[str] = ...) -> None: ...

class DownloadTreeResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

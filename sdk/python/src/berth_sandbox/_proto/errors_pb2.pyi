from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Reason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REASON_UNSPECIFIED: _ClassVar[Reason]
    REASON_INTERNAL: _ClassVar[Reason]
    REASON_UNAVAILABLE: _ClassVar[Reason]
    REASON_UNAUTHENTICATED: _ClassVar[Reason]
    REASON_INVALID_ARGUMENT: _ClassVar[Reason]
    REASON_TOO_LARGE: _ClassVar[Reason]
    REASON_ID_REUSED: _ClassVar[Reason]
    REASON_OUTCOME_UNKNOWN: _ClassVar[Reason]
    REASON_UNSUPPORTED: _ClassVar[Reason]
    REASON_FORBIDDEN: _ClassVar[Reason]
    REASON_RATE_LIMITED: _ClassVar[Reason]
    REASON_QUOTA_EXCEEDED: _ClassVar[Reason]
    REASON_HOST_FULL: _ClassVar[Reason]
    REASON_TENANT_NOT_FOUND: _ClassVar[Reason]
    REASON_TENANT_NOT_EMPTY: _ClassVar[Reason]
    REASON_TOKEN_NOT_FOUND: _ClassVar[Reason]
    REASON_INVALID_KEY: _ClassVar[Reason]
    REASON_SANDBOX_NOT_FOUND: _ClassVar[Reason]
    REASON_TEMPLATE_NOT_FOUND: _ClassVar[Reason]
    REASON_TEMPLATE_MISMATCH: _ClassVar[Reason]
    REASON_IMAGE_NOT_FOUND: _ClassVar[Reason]
    REASON_RUNTIME_UNAVAILABLE: _ClassVar[Reason]
    REASON_SANDBOX_FAILED: _ClassVar[Reason]
    REASON_SANDBOX_STOPPED: _ClassVar[Reason]
    REASON_SANDBOX_BUSY: _ClassVar[Reason]
    REASON_SANDBOX_EXISTS: _ClassVar[Reason]
    REASON_SNAPSHOT_NOT_FOUND: _ClassVar[Reason]
    REASON_SNAPSHOT_DAMAGED: _ClassVar[Reason]
    REASON_PROCESS_NOT_FOUND: _ClassVar[Reason]
    REASON_PROGRAM_NOT_FOUND: _ClassVar[Reason]
    REASON_PROGRAM_NOT_EXECUTABLE: _ClassVar[Reason]
    REASON_STDIN_CLOSED: _ClassVar[Reason]
    REASON_PROCESS_ENDED: _ClassVar[Reason]
    REASON_PORT_CLOSED: _ClassVar[Reason]
    REASON_FILE_NOT_FOUND: _ClassVar[Reason]
    REASON_NOT_A_DIRECTORY: _ClassVar[Reason]
    REASON_IS_A_DIRECTORY: _ClassVar[Reason]
    REASON_NOT_A_FILE: _ClassVar[Reason]
    REASON_FILE_PERMISSION_DENIED: _ClassVar[Reason]
    REASON_DISK_FULL: _ClassVar[Reason]
    REASON_INVALID_PATH: _ClassVar[Reason]
    REASON_INVALID_PATTERN: _ClassVar[Reason]
    REASON_NOT_TEXT: _ClassVar[Reason]
    REASON_OFFSET_PAST_END: _ClassVar[Reason]
    REASON_NO_MATCH: _ClassVar[Reason]
    REASON_MANY_MATCHES: _ClassVar[Reason]
    REASON_INVALID_ARCHIVE: _ClassVar[Reason]
    REASON_FILE_CHANGED: _ClassVar[Reason]
    REASON_FILE_IO: _ClassVar[Reason]
    REASON_THREAD_NOT_FOUND: _ClassVar[Reason]
    REASON_THREAD_BUSY: _ClassVar[Reason]
REASON_UNSPECIFIED: Reason
REASON_INTERNAL: Reason
REASON_UNAVAILABLE: Reason
REASON_UNAUTHENTICATED: Reason
REASON_INVALID_ARGUMENT: Reason
REASON_TOO_LARGE: Reason
REASON_ID_REUSED: Reason
REASON_OUTCOME_UNKNOWN: Reason
REASON_UNSUPPORTED: Reason
REASON_FORBIDDEN: Reason
REASON_RATE_LIMITED: Reason
REASON_QUOTA_EXCEEDED: Reason
REASON_HOST_FULL: Reason
REASON_TENANT_NOT_FOUND: Reason
REASON_TENANT_NOT_EMPTY: Reason
REASON_TOKEN_NOT_FOUND: Reason
REASON_INVALID_KEY: Reason
REASON_SANDBOX_NOT_FOUND: Reason
REASON_TEMPLATE_NOT_FOUND: Reason
REASON_TEMPLATE_MISMATCH: Reason
REASON_IMAGE_NOT_FOUND: Reason
REASON_RUNTIME_UNAVAILABLE: Reason
REASON_SANDBOX_FAILED: Reason
REASON_SANDBOX_STOPPED: Reason
REASON_SANDBOX_BUSY: Reason
REASON_SANDBOX_EXISTS: Reason
REASON_SNAPSHOT_NOT_FOUND: Reason
REASON_SNAPSHOT_DAMAGED: Reason
REASON_PROCESS_NOT_FOUND: Reason
REASON_PROGRAM_NOT_FOUND: Reason
REASON_PROGRAM_NOT_EXECUTABLE: Reason
REASON_STDIN_CLOSED: Reason
REASON_PROCESS_ENDED: Reason
REASON_PORT_CLOSED: Reason
REASON_FILE_NOT_FOUND: Reason
REASON_NOT_A_DIRECTORY: Reason
REASON_IS_A_DIRECTORY: Reason
REASON_NOT_A_FILE: Reason
REASON_FILE_PERMISSION_DENIED: Reason
REASON_DISK_FULL: Reason
REASON_INVALID_PATH: Reason
REASON_INVALID_PATTERN: Reason
REASON_NOT_TEXT: Reason
REASON_OFFSET_PAST_END: Reason
REASON_NO_MATCH: Reason
REASON_MANY_MATCHES: Reason
REASON_INVALID_ARCHIVE: Reason
REASON_FILE_CHANGED: Reason
REASON_FILE_IO: Reason
REASON_THREAD_NOT_FOUND: Reason
REASON_THREAD_BUSY: Reason

class ErrorDetail(_message.Message):
    __slots__ = ("reason",)
    REASON_FIELD_NUMBER: _ClassVar[int]
    reason: Reason
    def __init__(self, reason: _Optional[_Union[Reason, str]] = ...) -> None: ...

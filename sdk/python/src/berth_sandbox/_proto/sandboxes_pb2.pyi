import datetime

from google.protobuf import duration_pb2 as _duration_pb2
from google.protobuf import timestamp_pb2 as _timestamp_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Isolation(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ISOLATION_UNSPECIFIED: _ClassVar[Isolation]
    ISOLATION_CONTAINER: _ClassVar[Isolation]
    ISOLATION_GVISOR: _ClassVar[Isolation]
    ISOLATION_VM: _ClassVar[Isolation]

class DiskLimit(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DISK_LIMIT_UNSPECIFIED: _ClassVar[DiskLimit]
    DISK_LIMIT_HARD: _ClassVar[DiskLimit]
    DISK_LIMIT_WATCHED: _ClassVar[DiskLimit]

class Cause(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CAUSE_UNSPECIFIED: _ClassVar[Cause]
    CAUSE_REQUESTED: _ClassVar[Cause]
    CAUSE_IDLE: _ClassVar[Cause]
    CAUSE_EVICTED: _ClassVar[Cause]
    CAUSE_EXPIRED: _ClassVar[Cause]
    CAUSE_ABANDONED: _ClassVar[Cause]
    CAUSE_DIED: _ClassVar[Cause]
    CAUSE_FAILED: _ClassVar[Cause]
    CAUSE_RESTORED: _ClassVar[Cause]
    CAUSE_RECOVERED: _ClassVar[Cause]
    CAUSE_STORAGE_LOST: _ClassVar[Cause]
    CAUSE_RESET: _ClassVar[Cause]
    CAUSE_TEMPLATE_CHANGED: _ClassVar[Cause]

class SandboxState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SANDBOX_STATE_UNSPECIFIED: _ClassVar[SandboxState]
    SANDBOX_STATE_CREATING: _ClassVar[SandboxState]
    SANDBOX_STATE_RUNNING: _ClassVar[SandboxState]
    SANDBOX_STATE_STOPPING: _ClassVar[SandboxState]
    SANDBOX_STATE_STOPPED: _ClassVar[SandboxState]
    SANDBOX_STATE_STARTING: _ClassVar[SandboxState]
    SANDBOX_STATE_DESTROYING: _ClassVar[SandboxState]
    SANDBOX_STATE_PAUSED: _ClassVar[SandboxState]
    SANDBOX_STATE_RESTORING: _ClassVar[SandboxState]
    SANDBOX_STATE_DESTROYED: _ClassVar[SandboxState]

class ProcessLimit(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PROCESS_LIMIT_UNSPECIFIED: _ClassVar[ProcessLimit]
    PROCESS_LIMIT_OWN: _ClassVar[ProcessLimit]
    PROCESS_LIMIT_NODE: _ClassVar[ProcessLimit]
ISOLATION_UNSPECIFIED: Isolation
ISOLATION_CONTAINER: Isolation
ISOLATION_GVISOR: Isolation
ISOLATION_VM: Isolation
DISK_LIMIT_UNSPECIFIED: DiskLimit
DISK_LIMIT_HARD: DiskLimit
DISK_LIMIT_WATCHED: DiskLimit
CAUSE_UNSPECIFIED: Cause
CAUSE_REQUESTED: Cause
CAUSE_IDLE: Cause
CAUSE_EVICTED: Cause
CAUSE_EXPIRED: Cause
CAUSE_ABANDONED: Cause
CAUSE_DIED: Cause
CAUSE_FAILED: Cause
CAUSE_RESTORED: Cause
CAUSE_RECOVERED: Cause
CAUSE_STORAGE_LOST: Cause
CAUSE_RESET: Cause
CAUSE_TEMPLATE_CHANGED: Cause
SANDBOX_STATE_UNSPECIFIED: SandboxState
SANDBOX_STATE_CREATING: SandboxState
SANDBOX_STATE_RUNNING: SandboxState
SANDBOX_STATE_STOPPING: SandboxState
SANDBOX_STATE_STOPPED: SandboxState
SANDBOX_STATE_STARTING: SandboxState
SANDBOX_STATE_DESTROYING: SandboxState
SANDBOX_STATE_PAUSED: SandboxState
SANDBOX_STATE_RESTORING: SandboxState
SANDBOX_STATE_DESTROYED: SandboxState
PROCESS_LIMIT_UNSPECIFIED: ProcessLimit
PROCESS_LIMIT_OWN: ProcessLimit
PROCESS_LIMIT_NODE: ProcessLimit

class SandboxRef(_message.Message):
    __slots__ = ("key", "id")
    KEY_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    key: str
    id: str
    def __init__(self, key: _Optional[str] = ..., id: _Optional[str] = ...) -> None: ...

class Sandbox(_message.Message):
    __slots__ = ("key", "id", "state", "template", "created_at", "tenant", "labels", "limits", "disk_limit", "expires_at", "starts", "stopped_at", "stop_cause", "unit", "allow", "stop_detail", "storage_lost", "isolation", "image", "workdir", "shares_blocks", "paused_on_request", "awake_until")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    KEY_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    CREATED_AT_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    DISK_LIMIT_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_AT_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    STOPPED_AT_FIELD_NUMBER: _ClassVar[int]
    STOP_CAUSE_FIELD_NUMBER: _ClassVar[int]
    UNIT_FIELD_NUMBER: _ClassVar[int]
    ALLOW_FIELD_NUMBER: _ClassVar[int]
    STOP_DETAIL_FIELD_NUMBER: _ClassVar[int]
    STORAGE_LOST_FIELD_NUMBER: _ClassVar[int]
    ISOLATION_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    WORKDIR_FIELD_NUMBER: _ClassVar[int]
    SHARES_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    PAUSED_ON_REQUEST_FIELD_NUMBER: _ClassVar[int]
    AWAKE_UNTIL_FIELD_NUMBER: _ClassVar[int]
    key: str
    id: str
    state: SandboxState
    template: str
    created_at: _timestamp_pb2.Timestamp
    tenant: str
    labels: _containers.ScalarMap[str, str]
    limits: Limits
    disk_limit: DiskLimit
    expires_at: _timestamp_pb2.Timestamp
    starts: int
    stopped_at: _timestamp_pb2.Timestamp
    stop_cause: Cause
    unit: str
    allow: AllowList
    stop_detail: str
    storage_lost: bool
    isolation: Isolation
    image: str
    workdir: str
    shares_blocks: bool
    paused_on_request: bool
    awake_until: _timestamp_pb2.Timestamp
    def __init__(self, key: _Optional[str] = ..., id: _Optional[str] = ..., state: _Optional[_Union[SandboxState, str]] = ..., template: _Optional[str] = ..., created_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., tenant: _Optional[str] = ..., labels: _Optional[_Mapping[str, str]] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., disk_limit: _Optional[_Union[DiskLimit, str]] = ..., expires_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., starts: _Optional[int] = ..., stopped_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., stop_cause: _Optional[_Union[Cause, str]] = ..., unit: _Optional[str] = ..., allow: _Optional[_Union[AllowList, _Mapping]] = ..., stop_detail: _Optional[str] = ..., storage_lost: _Optional[bool] = ..., isolation: _Optional[_Union[Isolation, str]] = ..., image: _Optional[str] = ..., workdir: _Optional[str] = ..., shares_blocks: _Optional[bool] = ..., paused_on_request: _Optional[bool] = ..., awake_until: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class AllowList(_message.Message):
    __slots__ = ("hosts",)
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    hosts: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, hosts: _Optional[_Iterable[str]] = ...) -> None: ...

class Template(_message.Message):
    __slots__ = ("name", "image", "limits", "problem", "disk_limit", "warm", "warm_ready", "root", "allow", "pauses", "process_limit", "isolation", "images", "sudo", "mounts")
    NAME_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    DISK_LIMIT_FIELD_NUMBER: _ClassVar[int]
    WARM_FIELD_NUMBER: _ClassVar[int]
    WARM_READY_FIELD_NUMBER: _ClassVar[int]
    ROOT_FIELD_NUMBER: _ClassVar[int]
    ALLOW_FIELD_NUMBER: _ClassVar[int]
    PAUSES_FIELD_NUMBER: _ClassVar[int]
    PROCESS_LIMIT_FIELD_NUMBER: _ClassVar[int]
    ISOLATION_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    SUDO_FIELD_NUMBER: _ClassVar[int]
    MOUNTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    image: str
    limits: Limits
    problem: str
    disk_limit: DiskLimit
    warm: int
    warm_ready: int
    root: bool
    allow: _containers.RepeatedScalarFieldContainer[str]
    pauses: bool
    process_limit: ProcessLimit
    isolation: Isolation
    images: _containers.RepeatedScalarFieldContainer[str]
    sudo: bool
    mounts: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., image: _Optional[str] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., problem: _Optional[str] = ..., disk_limit: _Optional[_Union[DiskLimit, str]] = ..., warm: _Optional[int] = ..., warm_ready: _Optional[int] = ..., root: _Optional[bool] = ..., allow: _Optional[_Iterable[str]] = ..., pauses: _Optional[bool] = ..., process_limit: _Optional[_Union[ProcessLimit, str]] = ..., isolation: _Optional[_Union[Isolation, str]] = ..., images: _Optional[_Iterable[str]] = ..., sudo: _Optional[bool] = ..., mounts: _Optional[_Iterable[str]] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("memory_bytes", "cpus", "pids", "disk_bytes")
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    CPUS_FIELD_NUMBER: _ClassVar[int]
    PIDS_FIELD_NUMBER: _ClassVar[int]
    DISK_BYTES_FIELD_NUMBER: _ClassVar[int]
    memory_bytes: int
    cpus: float
    pids: int
    disk_bytes: int
    def __init__(self, memory_bytes: _Optional[int] = ..., cpus: _Optional[float] = ..., pids: _Optional[int] = ..., disk_bytes: _Optional[int] = ...) -> None: ...

class AcquireRequest(_message.Message):
    __slots__ = ("key", "template", "env", "abandon_after", "labels", "limits", "lifetime", "snapshot_id", "allow", "image", "e2b_user")
    class EnvEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    KEY_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    ENV_FIELD_NUMBER: _ClassVar[int]
    ABANDON_AFTER_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    LIFETIME_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_ID_FIELD_NUMBER: _ClassVar[int]
    ALLOW_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    E2B_USER_FIELD_NUMBER: _ClassVar[int]
    key: str
    template: str
    env: _containers.ScalarMap[str, str]
    abandon_after: _duration_pb2.Duration
    labels: _containers.ScalarMap[str, str]
    limits: Limits
    lifetime: _duration_pb2.Duration
    snapshot_id: str
    allow: AllowList
    image: str
    e2b_user: bool
    def __init__(self, key: _Optional[str] = ..., template: _Optional[str] = ..., env: _Optional[_Mapping[str, str]] = ..., abandon_after: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., labels: _Optional[_Mapping[str, str]] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., lifetime: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., snapshot_id: _Optional[str] = ..., allow: _Optional[_Union[AllowList, _Mapping]] = ..., image: _Optional[str] = ..., e2b_user: _Optional[bool] = ...) -> None: ...

class AcquireResponse(_message.Message):
    __slots__ = ("sandbox", "created")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    sandbox: Sandbox
    created: bool
    def __init__(self, sandbox: _Optional[_Union[Sandbox, _Mapping]] = ..., created: _Optional[bool] = ...) -> None: ...

class GetRequest(_message.Message):
    __slots__ = ("sandbox",)
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    sandbox: SandboxRef
    def __init__(self, sandbox: _Optional[_Union[SandboxRef, _Mapping]] = ...) -> None: ...

class GetResponse(_message.Message):
    __slots__ = ("sandbox",)
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    sandbox: Sandbox
    def __init__(self, sandbox: _Optional[_Union[Sandbox, _Mapping]] = ...) -> None: ...

class ListRequest(_message.Message):
    __slots__ = ("page_size", "page_token", "labels")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    page_size: int
    page_token: str
    labels: _containers.ScalarMap[str, str]
    def __init__(self, page_size: _Optional[int] = ..., page_token: _Optional[str] = ..., labels: _Optional[_Mapping[str, str]] = ...) -> None: ...

class ListResponse(_message.Message):
    __slots__ = ("sandboxes", "next_page_token")
    SANDBOXES_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    sandboxes: _containers.RepeatedCompositeFieldContainer[Sandbox]
    next_page_token: str
    def __init__(self, sandboxes: _Optional[_Iterable[_Union[Sandbox, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class StopRequest(_message.Message):
    __slots__ = ("sandbox",)
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    sandbox: SandboxRef
    def __init__(self, sandbox: _Optional[_Union[SandboxRef, _Mapping]] = ...) -> None: ...

class StopResponse(_message.Message):
    __slots__ = ("sandbox",)
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    sandbox: Sandbox
    def __init__(self, sandbox: _Optional[_Union[Sandbox, _Mapping]] = ...) -> None: ...

class PauseRequest(_message.Message):
    __slots__ = ("sandbox", "end_processes")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    END_PROCESSES_FIELD_NUMBER: _ClassVar[int]
    sandbox: SandboxRef
    end_processes: bool
    def __init__(self, sandbox: _Optional[_Union[SandboxRef, _Mapping]] = ..., end_processes: _Optional[bool] = ...) -> None: ...

class PauseResponse(_message.Message):
    __slots__ = ("sandbox",)
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    sandbox: Sandbox
    def __init__(self, sandbox: _Optional[_Union[Sandbox, _Mapping]] = ...) -> None: ...

class DestroyRequest(_message.Message):
    __slots__ = ("sandbox",)
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    sandbox: SandboxRef
    def __init__(self, sandbox: _Optional[_Union[SandboxRef, _Mapping]] = ...) -> None: ...

class DestroyResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ResetRequest(_message.Message):
    __slots__ = ("sandbox",)
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    sandbox: SandboxRef
    def __init__(self, sandbox: _Optional[_Union[SandboxRef, _Mapping]] = ...) -> None: ...

class ResetResponse(_message.Message):
    __slots__ = ("sandbox", "was_lost")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    WAS_LOST_FIELD_NUMBER: _ClassVar[int]
    sandbox: Sandbox
    was_lost: bool
    def __init__(self, sandbox: _Optional[_Union[Sandbox, _Mapping]] = ..., was_lost: _Optional[bool] = ...) -> None: ...

class RenewRequest(_message.Message):
    __slots__ = ("sandbox", "lifetime")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    LIFETIME_FIELD_NUMBER: _ClassVar[int]
    sandbox: SandboxRef
    lifetime: _duration_pb2.Duration
    def __init__(self, sandbox: _Optional[_Union[SandboxRef, _Mapping]] = ..., lifetime: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class RenewResponse(_message.Message):
    __slots__ = ("sandbox",)
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    sandbox: Sandbox
    def __init__(self, sandbox: _Optional[_Union[Sandbox, _Mapping]] = ...) -> None: ...

class KeepAwakeRequest(_message.Message):
    __slots__ = ("sandbox", "duration", "then_pause")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    DURATION_FIELD_NUMBER: _ClassVar[int]
    THEN_PAUSE_FIELD_NUMBER: _ClassVar[int]
    sandbox: SandboxRef
    duration: _duration_pb2.Duration
    then_pause: bool
    def __init__(self, sandbox: _Optional[_Union[SandboxRef, _Mapping]] = ..., duration: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., then_pause: _Optional[bool] = ...) -> None: ...

class KeepAwakeResponse(_message.Message):
    __slots__ = ("sandbox",)
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    sandbox: Sandbox
    def __init__(self, sandbox: _Optional[_Union[Sandbox, _Mapping]] = ...) -> None: ...

class SetLabelsRequest(_message.Message):
    __slots__ = ("sandbox", "labels", "remove")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    REMOVE_FIELD_NUMBER: _ClassVar[int]
    sandbox: SandboxRef
    labels: _containers.ScalarMap[str, str]
    remove: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, sandbox: _Optional[_Union[SandboxRef, _Mapping]] = ..., labels: _Optional[_Mapping[str, str]] = ..., remove: _Optional[_Iterable[str]] = ...) -> None: ...

class SetLabelsResponse(_message.Message):
    __slots__ = ("sandbox",)
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    sandbox: Sandbox
    def __init__(self, sandbox: _Optional[_Union[Sandbox, _Mapping]] = ...) -> None: ...

class ListTemplatesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListTemplatesResponse(_message.Message):
    __slots__ = ("templates",)
    TEMPLATES_FIELD_NUMBER: _ClassVar[int]
    templates: _containers.RepeatedCompositeFieldContainer[Template]
    def __init__(self, templates: _Optional[_Iterable[_Union[Template, _Mapping]]] = ...) -> None: ...

class PullImageRequest(_message.Message):
    __slots__ = ("template", "image")
    TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    template: str
    image: str
    def __init__(self, template: _Optional[str] = ..., image: _Optional[str] = ...) -> None: ...

class PullImageResponse(_message.Message):
    __slots__ = ("done_bytes", "total_bytes")
    DONE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    done_bytes: int
    total_bytes: int
    def __init__(self, done_bytes: _Optional[int] = ..., total_bytes: _Optional[int] = ...) -> None: ...

"""What can go wrong, by cause. Each message names the remedy."""

from __future__ import annotations

from typing import ClassVar

from ._proto.effects import MAY_HAVE_RUN

__all__ = [
    "BerthError",
    "ConfigError",
    "ConflictError",
    "DataFolderFullError",
    "DiskFullError",
    "EditError",
    "FileError",
    "FileMissingError",
    "FilePermissionError",
    "ForbiddenError",
    "InvalidRequestError",
    "NotFoundError",
    "PortClosedError",
    "ProcessError",
    "QuotaError",
    "SandboxDestroyedError",
    "SandboxError",
    "SandboxNotFoundError",
    "ServiceError",
    "StorageLostError",
    "UnauthenticatedError",
    "UnavailableError",
]


class BerthError(Exception):
    """A failed call.

    `reason` is the exact cause, as `errors.proto` names it but in lower case, such as "disk_full".
    `retry_after` is how many seconds to wait, if the service thinks that waiting may help.
    `may_have_run` says whether the call may have run, in any of its attempts. If so, repeat a command only
    under the same id, and look at a file before changing it again.
    """

    _reasons: ClassVar[tuple[str, ...]] = ()

    def __init__(self, message: str, reason: str = "", retry_after: float | None = None) -> None:
        super().__init__(message)
        self.reason = reason or next(iter(self._reasons), "unknown")
        self.retry_after = retry_after
        self.may_have_run = self.reason in MAY_HAVE_RUN


class ConfigError(BerthError):
    """The client's own settings are wrong."""

    _reasons = ("config",)


class UnavailableError(BerthError):
    """The service or its container engine stayed out of reach. The call may or may not have been done."""

    _reasons = ("unavailable", "runtime_unavailable")


class UnauthenticatedError(BerthError):
    """The token is missing, wrong, expired or revoked."""

    _reasons = ("unauthenticated",)


class ForbiddenError(BerthError):
    """The token's role, or the sandbox's template, does not allow this."""

    _reasons = ("forbidden", "image_not_allowed", "user_not_allowed")


class InvalidRequestError(BerthError):
    """Part of the request is wrong, or over a limit."""

    _reasons = (
        "invalid_argument",
        "too_large",
        "id_reused",
        "invalid_key",
        "invalid_archive",
        "invalid_pattern",
        "offset_past_end",
    )


class QuotaError(BerthError):
    """The tenant, the host or the sandbox has no room for this now."""

    _reasons: ClassVar[tuple[str, ...]] = ("quota_exceeded", "rate_limited", "host_full", "sandbox_busy")


class DataFolderFullError(QuotaError):
    """The disk that holds the service's own data is full, or nearly so. Calls that free room still work."""

    _reasons = ("data_folder_full",)


class NotFoundError(BerthError):
    """There is no such template, process, snapshot, tenant, token or thread."""

    _reasons: ClassVar[tuple[str, ...]] = (
        "template_not_found",
        "process_not_found",
        "snapshot_not_found",
        "tenant_not_found",
        "token_not_found",
        "watch_not_found",
        "thread_not_found",
    )


class SandboxNotFoundError(NotFoundError):
    """There is no such sandbox, or it has been destroyed."""

    _reasons = ("sandbox_not_found",)


class SandboxDestroyedError(SandboxNotFoundError):
    """The sandbox was there and is gone, perhaps with part of the call's work done."""

    def __init__(self, message: str, reason: str = "", retry_after: float | None = None) -> None:
        super().__init__(message, reason, retry_after)
        self.may_have_run = True


class StorageLostError(BerthError):
    """The sandbox's files are gone or damaged. It runs nothing until its `restore` or `reset` is called."""

    _reasons = ("storage_lost",)


class ConflictError(BerthError):
    """What exists already is in the way."""

    _reasons = ("sandbox_exists", "template_mismatch", "tenant_not_empty", "thread_busy")


class SandboxError(BerthError):
    """The sandbox could not be started, misbehaved, or was stopped during the call."""

    _reasons = ("sandbox_failed", "sandbox_stopped", "image_not_found", "outcome_unknown")


class ProcessError(BerthError):
    """The program cannot be run, or the process is past taking this."""

    _reasons = ("program_not_found", "program_not_executable", "stdin_closed", "process_ended")


class PortClosedError(BerthError):
    """Nothing in the sandbox listens on the port, or it reset the connection."""

    _reasons = ("port_closed",)


class ServiceError(BerthError):
    """A fault in Berth or its stored data, or a feature that the service is too old for."""

    _reasons = ("internal", "unsupported", "snapshot_damaged")


class FileError(BerthError):
    """A file operation failed."""

    _reasons: ClassVar[tuple[str, ...]] = (
        "file_io",
        "invalid_path",
        "not_a_directory",
        "is_a_directory",
        "not_a_file",
        "not_text",
        "file_changed",
    )


class FileMissingError(FileError, FileNotFoundError):
    """Nothing is at the path."""

    _reasons = ("file_not_found",)


class FilePermissionError(FileError, PermissionError):
    """The sandbox user lacks the right, or the folder is read-only."""

    _reasons = ("file_permission_denied",)


class DiskFullError(FileError):
    """The sandbox is at its disk limit."""

    _reasons = ("disk_full",)


class EditError(FileError):
    """The text to replace is not in the file, or is there more than once."""

    _reasons = ("no_match", "many_matches")


_BY_REASON = {
    reason: kind
    for kind in list(globals().values())
    if isinstance(kind, type) and issubclass(kind, BerthError)
    for reason in vars(kind).get("_reasons", ())
}

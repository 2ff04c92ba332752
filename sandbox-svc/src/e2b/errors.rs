//! Turns the service's errors into the form that each of E2B's APIs has for them.

use berth_proto::v1::Reason;
use http::{HeaderValue, StatusCode, header::RETRY_AFTER};
use serde_json::{Value, json};

use super::{
    connect,
    exchange::{Reply, json_reply},
};
use crate::domain::{CallError, Detail};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Surface {
    Control,
    /// The plain HTTP routes of envd and the interpreter.
    Envd,
    /// A Connect call with one request and one reply.
    Rpc,
    /// A Connect call with a stream in either direction.
    Stream,
    /// A port of the sandbox, which anyone who has its host name may be reaching.
    Port,
}

impl Surface {
    pub(super) fn reply(self, error: &CallError) -> Reply {
        let (status, _) = codes_of(error.reason());
        let plain = |status: StatusCode, message: &str| {
            json_reply(status, &json!({"code": status.as_u16(), "message": message}))
        };
        let mut reply = match (self, error.reason()) {
            (Self::Control, _) => plain(status, error.message()),
            // The SDKs look for these words.
            (_, Reason::SandboxNotFound) => plain(
                StatusCode::BAD_GATEWAY,
                "The sandbox was not found: it was killed, its timeout has passed, or it is paused and needs a connect",
            ),
            (Self::Port, Reason::PortClosed) => {
                plain(StatusCode::BAD_GATEWAY, "The sandbox is running but the port is not open")
            }
            // A visitor must learn nothing of keys, quotas or the runtime.
            (Self::Port, Reason::Unauthenticated) | (Self::Envd, _) => plain(status, &message_of(error)),
            (Self::Port, _) => {
                plain(StatusCode::SERVICE_UNAVAILABLE, "The sandbox cannot be reached now; try again")
            }
            (Self::Rpc, _) | (Self::Stream, Reason::Unauthenticated) => {
                json_reply(status, &connect_error(error))
            }
            (Self::Stream, _) => connect::ended(Some(connect_error(error))),
        };
        if let Detail::RetryAfter(wait) = error.detail() {
            reply.headers_mut().insert(RETRY_AFTER, wait.as_secs().max(1).into());
        } else if error.reason() == Reason::QuotaExceeded {
            reply.headers_mut().insert("should-retry", HeaderValue::from_static("false"));
        }
        reply
    }
}

pub(super) fn connect_error(error: &CallError) -> Value {
    let code =
        if error.reason() == Reason::SandboxNotFound { "unavailable" } else { codes_of(error.reason()).1 };
    json!({"code": code, "message": message_of(error)})
}

/// Programs tell these causes apart by the words that envd has for them.
fn message_of(error: &CallError) -> String {
    match error.reason() {
        Reason::IsADirectory => format!("path is a directory: {}", error.message()),
        Reason::FilePermissionDenied => format!("permission denied: {}", error.message()),
        _ => error.message().into(),
    }
}

/// Returns the HTTP status for a reason, and the name of its Connect code.
fn codes_of(reason: Reason) -> (StatusCode, &'static str) {
    use Reason::*;
    match reason {
        Unauthenticated | UserNotAllowed | TenantNotFound => (StatusCode::UNAUTHORIZED, "unauthenticated"),
        Forbidden | FilePermissionDenied => (StatusCode::FORBIDDEN, "permission_denied"),
        SandboxNotFound | TemplateNotFound | SnapshotNotFound | ProcessNotFound | ProcessEnded
        | FileNotFound | WatchNotFound | TokenNotFound | ThreadNotFound => {
            (StatusCode::NOT_FOUND, "not_found")
        }
        InvalidArgument | TooLarge | InvalidKey | InvalidPath | InvalidPattern | InvalidArchive
        | NotADirectory | IsADirectory | NotAFile | NotText | OffsetPastEnd | NoMatch | ManyMatches
        | ProgramNotFound | ProgramNotExecutable | TemplateMismatch | ImageNotAllowed => {
            (StatusCode::BAD_REQUEST, "invalid_argument")
        }
        SandboxExists | IdReused => (StatusCode::CONFLICT, "already_exists"),
        StdinClosed | PortClosed | TenantNotEmpty | ThreadBusy => {
            (StatusCode::BAD_REQUEST, "failed_precondition")
        }
        RateLimited | QuotaExceeded | SandboxBusy => (StatusCode::TOO_MANY_REQUESTS, "resource_exhausted"),
        DiskFull => (StatusCode::INSUFFICIENT_STORAGE, "failed_precondition"),
        Unavailable | RuntimeUnavailable | SandboxStopped | HostFull | DataFolderFull => {
            (StatusCode::SERVICE_UNAVAILABLE, "unavailable")
        }
        Unsupported => (StatusCode::NOT_IMPLEMENTED, "unimplemented"),
        Unspecified | Internal | OutcomeUnknown | ImageNotFound | SandboxFailed | SnapshotDamaged
        | StorageLost | FileChanged | FileIo => (StatusCode::INTERNAL_SERVER_ERROR, "internal"),
    }
}

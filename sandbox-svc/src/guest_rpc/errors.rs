//! Turns what a guest or its connection reports into an error that is safe to pass on to a client.

use berth_proto::{reason_of, v1::Reason};
use tonic::{Code, Status};

use crate::domain::CallError;

/// Turns a status from the link into the service's own error. `is_retired` says that the service is
/// stopping the sandbox, which explains a cut connection.
pub(super) fn translate(status: &Status, is_retired: bool) -> CallError {
    match (reason_of(status), status.code()) {
        (Some(reason), _) if is_reserved(reason) => misbehaved("an answer that is not allowed"),
        (None, Code::OutOfRange) => misbehaved("an answer that is not allowed"),
        (None, Code::Unimplemented) => outdated(),
        (None | Some(Reason::Unavailable), _) if is_retired => CallError::new(
            Reason::SandboxStopped,
            "the sandbox was paused, stopped or destroyed during the call",
        ),
        (None, _) => {
            CallError::new(Reason::Unavailable, "the link to the sandbox was cut; repeat the request")
        }
        (Some(reason), _) => CallError::new(reason, status.message()),
    }
}

/// Only the service may give these reasons. From a guest, they could mislead a client into giving up
/// its token or its sandbox.
fn is_reserved(reason: Reason) -> bool {
    use Reason::*;
    matches!(
        reason,
        Unauthenticated
            | InvalidKey
            | SandboxNotFound
            | TemplateNotFound
            | TemplateMismatch
            | ImageNotFound
            | ImageNotAllowed
            | RuntimeUnavailable
            | Forbidden
            | RateLimited
            | QuotaExceeded
            | HostFull
            | TenantNotFound
            | TenantNotEmpty
            | TokenNotFound
            | SandboxExists
            | SnapshotNotFound
            | SnapshotDamaged
            | StorageLost
            | DataFolderFull
    )
}

pub(crate) fn misbehaved(what: &str) -> CallError {
    let message = format!("the sandbox's guest sent {what}; stop the sandbox to restart it");
    CallError::new(Reason::SandboxFailed, message)
}

pub(crate) fn outdated() -> CallError {
    let message = "this sandbox's guest is older than that feature; stop the sandbox to renew it";
    CallError::new(Reason::Unsupported, message)
}

/// Lets an error of the service's own pass through tonic, and come out of [`translate`] again.
pub(super) fn to_status(error: CallError) -> Status {
    berth_proto::error(error.reason(), error.message())
}

#[cfg(test)]
mod tests {
    use berth_proto::error;

    use super::*;

    #[test]
    fn a_guest_cannot_speak_for_the_service() {
        let vetted = |status: Status, retired| translate(&status, retired).reason();
        assert_eq!(vetted(error(Reason::Unauthenticated, "log in at ..."), false), Reason::SandboxFailed);
        assert_eq!(vetted(error(Reason::SandboxNotFound, ""), false), Reason::SandboxFailed);
        assert_eq!(vetted(error(Reason::StorageLost, ""), false), Reason::SandboxFailed);
        assert_eq!(vetted(Status::unauthenticated(""), false), Reason::Unavailable);
        assert_eq!(vetted(Status::unknown("broken pipe"), true), Reason::SandboxStopped);
        assert_eq!(vetted(error(Reason::NoMatch, ""), true), Reason::NoMatch);
    }
}

//! Decides whether a call that failed may have run. The service, both clients and the agent all follow it.
//!
//! `errors.proto` states the same for other languages, and the Python client's table is generated from there.

use tonic::Status;

use crate::{reason_of, says_destroyed, v1::Reason};

/// Returns whether the one attempt that failed with `status` may have run. It says nothing of earlier
/// attempts.
pub fn may_have_run(status: &Status) -> bool {
    // A status with no reason was made by the transport, which cannot know what arrived.
    says_destroyed(status) || reason_of(status).is_none_or(Reason::may_have_run)
}

impl Reason {
    /// Whether an attempt that failed for this reason may have run.
    pub fn may_have_run(self) -> bool {
        use Reason::*;
        // There is no wildcard, so that each new reason must be classified.
        match self {
            // The answer was lost.
            Unspecified | Internal | Unavailable | RuntimeUnavailable | OutcomeUnknown => true,
            // The sandbox or the token can end while a call is at work.
            SandboxFailed | SandboxStopped | Unauthenticated => true,

            // The call was refused before it began.
            Forbidden | Unsupported | RateLimited | QuotaExceeded | HostFull | DataFolderFull
            | SandboxBusy | DiskFull | StorageLost | ThreadBusy | ImageNotAllowed | UserNotAllowed => false,
            // The request is wrong.
            InvalidArgument | TooLarge | IdReused | InvalidKey | InvalidPath | InvalidPattern
            | InvalidArchive | OffsetPastEnd => false,
            // Something that the request names is missing.
            TenantNotFound | TokenNotFound | SandboxNotFound | TemplateNotFound | ImageNotFound
            | SnapshotNotFound | ProcessNotFound | ProgramNotFound | FileNotFound | ThreadNotFound => false,
            // Something that the request names is not in the state that the call needs.
            TenantNotEmpty | TemplateMismatch | SandboxExists | SnapshotDamaged | ProgramNotExecutable
            | StdinClosed | ProcessEnded | PortClosed | NotADirectory | IsADirectory | NotAFile
            | FilePermissionDenied | NotText | NoMatch | ManyMatches | FileChanged | FileIo
            | WatchNotFound => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_reason_may_have_run_exactly_if_its_comment_says_so() {
        let proto = include_str!("../berth/v1/errors.proto");
        let lines: Vec<&str> = proto.lines().map(str::trim).collect();
        let mut checked = 0;
        for pair in lines.windows(2) {
            let name = pair[1].split(' ').next().unwrap();
            if let Some(reason) = Reason::from_str_name(name) {
                assert_eq!(reason.may_have_run(), pair[0].ends_with("It may have run."), "{name}");
                checked += 1;
            }
        }
        assert_eq!(checked, proto.matches("  REASON_").count());
    }

    #[test]
    fn a_cut_and_a_destroyed_sandbox_leave_doubt() {
        assert!(may_have_run(&Status::unavailable("cut")));
        assert!(may_have_run(&crate::destroyed("gone")));
        assert!(!may_have_run(&crate::error(Reason::SandboxNotFound, "never made")));
    }
}

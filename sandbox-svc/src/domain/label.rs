//! The words for enum values in audit records, metric labels and logs.
//!
//! They come from the names in the `.proto` files, which the public API fixes. So renaming a Rust
//! type can never change what an operator's queries and alerts look for.

use berth_proto::v1::{Cause, DiskLimit, EndKind, Reason, Role};

pub(crate) trait Label {
    /// Returns the value's name in plain words. For example, `END_KIND_TIMED_OUT` gives "timed out".
    fn label(self) -> String;
}

fn words(proto_name: &str, prefix: &str) -> String {
    proto_name.trim_start_matches(prefix).replace('_', " ").to_ascii_lowercase()
}

impl Label for Cause {
    fn label(self) -> String {
        words(self.as_str_name(), "CAUSE_")
    }
}

impl Label for DiskLimit {
    fn label(self) -> String {
        words(self.as_str_name(), "DISK_LIMIT_")
    }
}

impl Label for EndKind {
    fn label(self) -> String {
        words(self.as_str_name(), "END_KIND_")
    }
}

impl Label for Reason {
    fn label(self) -> String {
        words(self.as_str_name(), "REASON_")
    }
}

impl Label for Role {
    fn label(self) -> String {
        words(self.as_str_name(), "ROLE_")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::State;

    /// Every value of the enum, in the order of its numbers.
    fn labels<T: TryFrom<i32> + Label>() -> String {
        let values = (1..1000).filter_map(|number| T::try_from(number).ok());
        values.map(Label::label).collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn stored_and_exported_names_never_change() {
        let states = State::ALL.map(State::name).join(", ");
        assert_eq!(states, "creating, running, paused, stopping, stopped, starting, restoring, destroying");
        assert_eq!(
            labels::<Cause>(),
            "requested, idle, evicted, expired, abandoned, died, failed, restored, recovered, storage \
             lost, reset, template changed"
        );
        assert_eq!(labels::<DiskLimit>(), "hard, watched");
        assert_eq!(labels::<EndKind>(), "exited, signalled, timed out, cancelled, out of memory, lost");
        assert_eq!(labels::<Role>(), "admin, tenant, key");
        assert_eq!(
            labels::<Reason>(),
            "internal, unavailable, unauthenticated, invalid argument, too large, id reused, outcome \
             unknown, unsupported, forbidden, rate limited, quota exceeded, host full, tenant not found, \
             tenant not empty, token not found, data folder full, invalid key, sandbox not found, \
             template not found, template mismatch, image not found, runtime unavailable, sandbox failed, \
             sandbox stopped, sandbox busy, sandbox exists, snapshot not found, snapshot damaged, storage \
             lost, image not allowed, user not allowed, \
             process not found, program not found, program not executable, stdin closed, process \
             ended, port closed, file not found, not a directory, is a directory, not a file, file \
             permission denied, disk full, invalid path, invalid pattern, not text, offset past end, no \
             match, many matches, invalid archive, file changed, file io, watch not found, thread not found, \
             thread busy"
        );
    }
}

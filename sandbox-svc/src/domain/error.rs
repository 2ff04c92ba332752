//! Why a call failed, in terms that no transport owns. Each front door turns this into its own form.

use std::{fmt::Display, time::Duration};

use berth_proto::{shorten_message, v1::Reason};

/// The error of a call. The reason is for programs. The message is for people, and names the cause and the
/// remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct CallError {
    reason: Reason,
    message: String,
    detail: Detail,
}

/// What a client may need to know besides the reason.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Detail {
    None,
    /// The same call may succeed after this long.
    RetryAfter(Duration),
    /// The sandbox existed when the call began, and has been destroyed since.
    Destroyed,
    /// The token ended because the tenant with this id was removed.
    TenantRemoved(String),
}

impl CallError {
    /// Makes an error. A message can quote a guest or a caller, so a long one is shortened.
    pub(crate) fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: shorten_message(message.into()), detail: Detail::None }
    }

    pub(crate) fn with_retry(reason: Reason, message: impl Into<String>, wait: Option<Duration>) -> Self {
        Self { detail: wait.map_or(Detail::None, Detail::RetryAfter), ..Self::new(reason, message) }
    }

    pub(crate) fn destroyed(message: impl Into<String>) -> Self {
        Self { detail: Detail::Destroyed, ..Self::new(Reason::SandboxNotFound, message) }
    }

    pub(crate) fn tenant_removed(tenant_id: &str, message: impl Into<String>) -> Self {
        let detail = Detail::TenantRemoved(tenant_id.into());
        Self { detail, ..Self::new(Reason::Unauthenticated, message) }
    }

    pub(crate) fn data_folder_full(cause: impl Display) -> Self {
        let remedy = "delete snapshots or sandboxes, or ask the operator for more room";
        Self::new(Reason::DataFolderFull, format!("{cause}; {remedy}"))
    }

    pub(crate) fn shutting_down() -> Self {
        Self::new(Reason::Unavailable, "the service is shutting down; try again when it is back")
    }

    pub(crate) fn reason(&self) -> Reason {
        self.reason
    }

    pub(crate) fn message(&self) -> &str {
        &self.message
    }

    pub(crate) fn detail(&self) -> &Detail {
        &self.detail
    }

    /// Whether the attempt that failed may have run all the same.
    pub(crate) fn may_have_run(&self) -> bool {
        self.detail == Detail::Destroyed || self.reason.may_have_run()
    }
}

impl From<CallError> for crate::Error {
    fn from(error: CallError) -> Self {
        Self(error.message)
    }
}

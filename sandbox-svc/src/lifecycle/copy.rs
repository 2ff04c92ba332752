//! A snapshot or a fork is not use. It wakes a sandbox without starting its idle clock again, and
//! afterwards the sandbox goes back to the state that it was in.

use std::sync::Arc;

use berth_proto::v1::Cause;

use super::{Sandboxes, Target, Use, driver::{Driver, Request}};
use crate::domain::{CallError, Details, State};

impl Sandboxes {
    /// For a caller whose copy has ended. A timer does the same a moment later, if this fails.
    pub(crate) async fn rest_again(self: &Arc<Self>, target: &Target) {
        let _ = self.ask(&target.owner, Request::Rest).await;
    }
}

/// Changes the details of a sandbox that is being woken for this purpose.
pub(super) fn note_wake(details: &mut Details, from: State, purpose: Use) {
    if purpose == Use::Copy {
        details.stop_after_copy |= from == State::Stopped;
    } else {
        (details.idle_since, details.stop_after_copy) = (None, false);
    }
}

impl Driver {
    pub(super) async fn rest_again(&mut self) -> Result<(), CallError> {
        let Some(record) = self.settled().await?.filter(|record| record.is_awake_only_for_copy()) else {
            return Ok(());
        };
        let state = if record.details.stop_after_copy { State::Stopping } else { State::Paused };
        self.go_idle(state, Cause::Idle, self.idle_since(&record)).await
    }
}

//! A snapshot or a fork does not count as use of a sandbox. It wakes the sandbox without restarting its
//! idle clock, and afterwards the sandbox goes back to the state that it was in.

use std::sync::Arc;

use berth_proto::v1::Cause;

use super::{
    Sandboxes, Target,
    driver::{Driver, Request},
};
use crate::domain::{CallError, Transition};

impl Sandboxes {
    /// Pauses or stops the sandbox again after a copy has ended. If this fails, a timer does the same a
    /// moment later.
    pub(crate) async fn undo_wake_for_copy(self: &Arc<Self>, target: &Target) {
        let _ = self.ask(&target.owner, Request::UndoWakeForCopy).await;
    }
}

impl Driver {
    pub(super) async fn undo_wake_for_copy(&mut self) -> Result<(), CallError> {
        let Some(record) = self.settled().await?.filter(|record| record.is_awake_only_for_copy()) else {
            return Ok(());
        };
        let step =
            if record.details.stop_after_copy { Transition::Stop(Cause::Idle) } else { Transition::Pause };
        self.go_idle(step, self.idle_since(&record)).await
    }
}

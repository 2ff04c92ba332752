//! A pause that a caller asks for. Unlike the pause of an idle sandbox, it also freezes running commands.

use std::{sync::Arc, time::SystemTime};

use berth_proto::v1::Cause;

use super::{
    Sandboxes, Target,
    driver::{Driver, Request},
};
use crate::{
    clock,
    domain::{CallError, Record, State, Transition},
};

impl Sandboxes {
    pub(crate) async fn pause(
        self: &Arc<Self>,
        target: Target,
        ends_processes: bool,
    ) -> Result<Record, CallError> {
        self.ask(&target.owner.clone(), |reply| Request::Pause(target, ends_processes, reply)).await
    }
}

/// Returns when a keep-awake request is to end in a pause, if it is.
pub(super) fn pause_due_at(record: &Record) -> Option<SystemTime> {
    record.details.awake_until.filter(|_| record.details.pauses_after_awake)
}

impl Driver {
    pub(super) async fn pause(&mut self, target: &Target, ends_processes: bool) -> Result<Record, CallError> {
        let record = target.pick(self.settled().await?)?;
        self.store_final_usage().await;
        let stops = ends_processes || !self.sandboxes.runtime.can_pause();
        let mut next = match record.state {
            State::Running | State::Paused if stops => self.next(Transition::Stop(Cause::Requested))?,
            State::Running => Record { cause: Cause::Requested, ..self.next(Transition::Pause)? },
            _ => record.clone(),
        };
        let (details, now) = (&mut next.details, clock::now());
        (details.paused_on_request, details.pauses_after_awake) = (true, false);
        details.awake_until = details.awake_until.map(|until| until.min(now));
        details.idle_since.get_or_insert(now);
        let saved = self.save(next).await?;
        if (record.state, saved.state) == (State::Running, State::Paused) {
            // The open calls must fail for good, since repeating one would wake the sandbox at once.
            self.retire_link().inspect(|link| link.close());
            self.sandboxes.runtime.set_paused(&record.unit, true).await?;
        }
        target.pick(self.settle().await?)
    }
}

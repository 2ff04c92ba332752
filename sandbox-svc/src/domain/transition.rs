//! Every change of a sandbox's state, as a pure function that refuses the illegal ones.
//!
//! ```text
//! Creating ──▶ Running ◀──▶ Paused
//!     │         ▲ ▲ │         │
//!     │         │ │ ├─────────┴──▶ Stopping ──▶ Stopped ──▶ Starting ─┐
//!     │         │ │ ▼                 ▲                        │      │
//!     │         │ Restoring ──────────┴──────── failed ────────┘      │
//!     │ failed  └─────────────────────────────────────────────────────┘
//!     ▼
//! Destroying (also from any other state) ──▶ no row
//! ```
//!
//! A restore can also begin from `Paused` or `Stopped`.

use std::time::SystemTime;

use berth_proto::v1::{Cause, Reason};

use super::{CallError, Details, Limits, Record, State};

/// Why a sandbox is woken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wake {
    /// A caller wants to use it, so its idle clock starts again.
    ForUse,
    /// A snapshot or a fork reads its files. It goes back to its old state afterwards.
    ForCopy,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Transition {
    /// A stopped sandbox begins to start, with these limits.
    Start { limits: Limits, wake: Wake },
    /// The guest of a new or starting sandbox answers.
    Started,
    /// An idle sandbox is frozen.
    Pause,
    /// A paused sandbox is thawed.
    Resume(Wake),
    /// A caller uses a sandbox that was awake only for a copy.
    Use,
    /// The sandbox begins to stop, or gives up a start or a restore.
    Stop(Cause),
    /// The guest has ended by itself, for the reason that the runtime gives.
    Die { detail: String },
    /// The runtime has ended the guest.
    Stopped,
    /// The sandbox begins to get new storage, with these limits.
    Restore { cause: Cause, limits: Limits },
    /// The new storage, which is in this unit, takes the place of the old.
    Restored { unit: String, request_id: String },
    /// The storage of a stopped sandbox turns out to be gone or damaged.
    LoseStorage { detail: String },
    /// The sandbox begins to be removed. Nothing leads back from there.
    Destroy(Cause),
}

impl Record {
    /// The record after `transition`. An error here is a fault in the service, never in a request.
    pub(crate) fn after(&self, transition: Transition, now: SystemTime) -> Result<Self, CallError> {
        use State::*;
        let mut next = self.clone();
        match (self.state, transition) {
            (Stopped, Transition::Start { limits, wake }) => {
                next.enter(Starting, Cause::Requested);
                next.awake = true;
                next.details.limits = limits;
                match wake {
                    Wake::ForUse => next.details.end_idleness(),
                    Wake::ForCopy => next.details.stop_after_copy = true,
                }
            }
            (Creating | Starting, Transition::Started) => next.run_new_guest(),
            (Running, Transition::Pause) => next.enter(Paused, Cause::Idle),
            (Paused, Transition::Resume(wake)) => {
                next.enter(Running, Cause::Requested);
                if wake == Wake::ForUse {
                    next.details.end_idleness();
                }
            }
            (Running, Transition::Use) => next.details.end_idleness(),
            (Running | Paused | Starting | Restoring, Transition::Stop(cause)) => next.enter(Stopping, cause),
            (Running | Paused, Transition::Die { detail }) => {
                next.enter(Stopping, Cause::Died);
                next.details.stop_detail = detail;
            }
            (Stopping, Transition::Stopped) => next.finish_stopping(now),
            (Running | Paused | Stopped, Transition::Restore { cause, limits }) => {
                next.enter(Restoring, cause);
                next.awake = true;
                next.details.limits = limits;
            }
            (Restoring, Transition::Restored { unit, request_id }) => {
                next.replace_unit(unit, request_id, now)
            }
            (Stopped, Transition::LoseStorage { detail }) => {
                next.cause = Cause::StorageLost;
                next.details.stop_cause = Cause::StorageLost.into();
                next.details.storage_lost = true;
                next.details.stop_detail = detail;
            }
            (_, Transition::Destroy(cause)) => next.enter(Destroying, cause),
            (state, transition) => return Err(illegal(state, &transition)),
        }
        Ok(next)
    }

    fn enter(&mut self, state: State, cause: Cause) {
        self.state = state;
        self.cause = cause;
    }

    fn run_new_guest(&mut self) {
        self.state = State::Running;
        self.details.starts += 1;
        if self.details.storage_lost {
            self.details.storage_lost = false;
            self.details.stop_detail.clear();
        }
    }

    fn finish_stopping(&mut self, now: SystemTime) {
        self.state = State::Stopped;
        self.awake = false;
        let details = &mut self.details;
        // A start for a copy, or one that found the storage still lost, ended none of the user's
        // processes. The user is then still told of the stop before it.
        if !details.stop_after_copy && !details.storage_lost {
            details.stopped_at = Some(now);
            details.stop_cause = self.cause.into();
            if self.cause != Cause::Died {
                details.stop_detail.clear();
            }
        }
        details.stop_after_copy = false;
        details.idle_since.get_or_insert(now);
    }

    fn replace_unit(&mut self, unit: String, request_id: String, now: SystemTime) {
        self.unit = unit;
        let details = &mut self.details;
        details.request_id = request_id;
        details.files_from_backup = None;
        // The new storage is labelled with the sandbox's present owner.
        details.claimed_key = None;
        details.claimed_tenant = None;
        // The old guest's processes have ended, which counts as a stop.
        details.stopped_at = Some(now);
        details.stop_cause = self.cause.into();
        details.stop_detail.clear();
        details.end_idleness();
        self.run_new_guest();
    }
}

impl Details {
    fn end_idleness(&mut self) {
        self.idle_since = None;
        self.paused_on_request = false;
        self.stop_after_copy = false;
    }
}

fn illegal(state: State, transition: &Transition) -> CallError {
    let message = format!(
        "a sandbox that is {} cannot take the step {transition:?}; try again, and report this as a fault in Berth",
        state.name()
    );
    CallError::new(Reason::Internal, message)
}

#[cfg(test)]
mod tests;

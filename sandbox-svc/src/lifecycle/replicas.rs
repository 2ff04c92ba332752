//! How several replicas share one sandbox.
//!
//! Any replica may link to a running sandbox, and any may change its state while it holds the sandbox's
//! lock. The replica that last changed the state is the sandbox's *keeper*: it runs the timers and takes
//! the sandbox's outward connections. The others are *visitors*, which drop their link a while after their
//! last call.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use berth_proto::v1::Cause;

use super::{
    Sandboxes,
    driver::{Driver, Request},
    slot::{Activity, Slot},
};
use crate::clock;
use crate::{
    domain::{CallError, Owner, Record, State},
    lock,
    replicas::Message,
};

/// How long a visitor keeps its link after its last call.
const VISIT: Duration = Duration::from_mins(1);

impl Sandboxes {
    /// Whether this replica is the sandbox's keeper.
    pub(super) fn keeps(&self, record: &Record) -> bool {
        !self.replicas.is_shared() || record.details.keeper == self.replicas.id
    }

    pub(super) fn has_keeper(&self, record: &Record) -> bool {
        self.keeps(record) || self.replicas.live().contains(&record.details.keeper)
    }

    /// Whether the sandbox is not stopped, or has a timer that some replica must run.
    pub(super) fn needs_keeper(&self, record: &Record) -> bool {
        let details = &record.details;
        let deletes = self.template(&details.template).is_ok_and(|template| template.delete_after.is_some());
        record.state != State::Stopped
            || deletes
            || details.expires_at.is_some()
            || details.abandon_after.is_some()
    }

    fn slot(&self, owner: &Owner) -> Option<Arc<Slot>> {
        lock(&self.slots).get(owner).cloned()
    }

    /// Lists the owners that `wanted` accepts and whose sandboxes have a driver on this replica.
    pub(crate) fn owners_with_driver(&self, wanted: impl Fn(&Owner) -> bool) -> Vec<Owner> {
        lock(&self.slots).keys().filter(|owner| wanted(owner)).cloned().collect()
    }

    /// Takes note that another replica has changed the record. The driver may be waiting for that replica
    /// to release the sandbox's lock, so the slot is updated here and not by the driver.
    pub(crate) async fn note_change(&self, owner: &Owner) -> Result<(), CallError> {
        self.store.wake_watchers();
        if let Some(slot) = self.slot(owner) {
            let stored = self.store.find(owner).await?;
            self.sync_slot(&slot, stored.as_ref());
            let _ = slot.requests.send((Request::Reload, tracing::Span::none()));
        }
        Ok(())
    }

    /// Brings the slot up to date with the stored record, or withdraws its link if the record has outdated
    /// that.
    pub(super) fn sync_slot(&self, slot: &Slot, stored: Option<&Record>) {
        let Some(linked) = slot.record() else { return };
        match stored.filter(|stored| stored.id == linked.id) {
            Some(stored) if stored.version <= linked.version => {}
            Some(stored)
                if stored.state == State::Running && stored.details.starts == linked.details.starts =>
            {
                slot.update(stored.clone(), self.policy(stored));
            }
            // After a pause or a death, the calls that are cut are to be repeated, so the link is closed
            // and not retired.
            Some(stored)
                if (stored.state == State::Paused && !stored.details.paused_on_request)
                    || stored.cause == Cause::Died =>
            {
                if let Some(link) = slot.withdraw() {
                    link.close();
                }
            }
            _ => {
                if let Some(link) = slot.withdraw() {
                    link.retire();
                }
            }
        }
    }

    /// Reports this replica's use of a sandbox to its keeper, which is about to act on the sandbox's
    /// idleness.
    pub(crate) fn report_use(&self, owner: &Owner, idle_since: Option<SystemTime>) -> Option<Activity> {
        let slot = self.slot(owner)?;
        if let Some(since) = idle_since {
            slot.withdraw_if_idle(since);
        }
        Some(slot.activity())
    }

    /// Counts every sandbox as called just now, since a replica that has gone may have been in a call to
    /// any of them.
    pub(crate) fn reset_abandonment_clocks(&self) {
        let activity =
            Activity { last_call: clock::now(), last_work: SystemTime::UNIX_EPOCH, copying: false };
        for slot in lock(&self.slots).values() {
            slot.merge_activity(activity);
        }
    }

    pub(crate) fn note_use(&self, owner: &Owner, activity: Activity) {
        if let Some(slot) = self.slot(owner) {
            slot.merge_activity(activity);
        }
    }
}

impl Driver {
    pub(super) fn is_keeper(&self) -> bool {
        self.record.as_ref().is_some_and(|record| self.sandboxes.keeps(record))
    }

    /// Fills in what the driver adds to every record that it saves. This replica becomes the keeper, unless
    /// the state is unchanged and a live keeper is at work. A unit that has had a link is known to be
    /// claimed.
    pub(super) fn prepare_to_save(&self, mut record: Record) -> Record {
        let is_kept = |old: &Record| self.sandboxes.needs_keeper(old) && self.sandboxes.has_keeper(old);
        let keeps_keeper = self.record.as_ref().is_some_and(|old| old.state == record.state && is_kept(old));
        if self.sandboxes.replicas.is_shared() && !keeps_keeper {
            record.details.keeper = self.sandboxes.replicas.id;
        }
        record.details.maybe_unclaimed &= record.unit != self.linked_unit;
        record
    }

    /// Tells the other replicas that the record has changed. That fails only if this replica or another is
    /// about to lose its database session. The change is stored either way, so a failure is only logged.
    pub(super) async fn announce(&self) {
        let message = Message::Sandbox { owner: self.owner.clone() };
        if let Err(error) = self.sandboxes.replicas.tell(message).await {
            tracing::warn!("{}", error.message());
        }
    }

    /// Adds the other replicas' calls to the slot's activity, and returns whether any of them is copying
    /// the sandbox's files. With `idle_since`, a replica that has had no work since then withdraws its
    /// link, so its next call must take the sandbox's lock.
    pub(super) async fn gather_use(&self, idle_since: Option<SystemTime>) -> Result<bool, CallError> {
        let question = Message::Use { owner: self.owner.clone(), idle_since };
        let answers: Vec<Activity> = self.sandboxes.replicas.ask(question).await?;
        for &activity in &answers {
            self.slot.merge_activity(activity);
        }
        Ok(answers.iter().any(|activity| activity.copying))
    }

    pub(super) fn visit_ends(&self) -> Option<SystemTime> {
        let Activity { last_call, last_work, .. } = self.slot.activity();
        self.slot.link().map(|_| last_call.max(last_work) + VISIT)
    }

    pub(super) fn leave_if_done(&self) {
        if self.visit_ends().is_some_and(|end| end <= clock::now()) {
            self.slot.withdraw_if_idle(clock::now() - VISIT);
        }
    }

    /// Tells the keeper of the calls that only this replica knows of.
    pub(super) async fn end_visit(&self) {
        let Activity { last_call, last_work, .. } = self.slot.activity();
        let message = Message::Left { owner: self.owner.clone(), last_call, last_work };
        let _ = self.sandboxes.replicas.tell(message).await;
    }
}

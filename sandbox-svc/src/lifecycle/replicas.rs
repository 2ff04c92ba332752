//! One sandbox among several replicas.
//!
//! Any replica may link to a running sandbox, and any may change its state while it has the
//! sandbox's turn. The one that last did is its keeper: it runs the timers and takes the sandbox's
//! outward connections. The others are visitors, which let go a while after their last call.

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
    link::Link,
    lock,
    replicas::Message,
};

const VISIT: Duration = Duration::from_mins(1);

impl Sandboxes {
    pub(super) fn keeps(&self, record: &Record) -> bool {
        !self.replicas.is_shared() || record.details.keeper == self.replicas.id
    }

    pub(super) fn has_keeper(&self, record: &Record) -> bool {
        self.keeps(record) || self.replicas.live().contains(&record.details.keeper)
    }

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

    /// Those of the wanted sandboxes that have a driver here.
    pub(crate) fn driven(&self, wanted: impl Fn(&Owner) -> bool) -> Vec<Owner> {
        lock(&self.slots).keys().filter(|owner| wanted(owner)).cloned().collect()
    }

    /// Another replica has changed the record. The driver may be waiting for that replica's turn to
    /// end, so what calls see is put right from here.
    pub(crate) async fn note_change(&self, owner: &Owner) -> Result<(), CallError> {
        self.store.wake_watchers();
        if let Some(slot) = self.slot(owner) {
            self.follow_record(&slot, self.store.find(owner).await?.as_ref());
            let _ = slot.requests.send((Request::Reload, tracing::Span::none()));
        }
        Ok(())
    }

    /// Puts the record in force on the slot's link, or lets go of a link that it has outdated.
    pub(super) fn follow_record(&self, slot: &Slot, stored: Option<&Record>) {
        let Some(linked) = slot.record() else { return };
        match stored.filter(|stored| stored.id == linked.id) {
            Some(stored) if stored.version <= linked.version => {}
            Some(stored)
                if (stored.state, stored.details.starts) == (State::Running, linked.details.starts) =>
            {
                slot.update(stored.clone(), self.policy(stored));
            }
            // Calls that were cut are to be repeated.
            Some(stored) if stored.state == State::Paused || stored.cause == Cause::Died => {
                slot.withdraw().inspect(Link::close);
            }
            _ => _ = slot.withdraw().inspect(Link::retire),
        }
    }

    /// For a keeper that is about to act on the sandbox's idleness.
    pub(crate) fn report_use(&self, owner: &Owner, idle_since: Option<SystemTime>) -> Option<Activity> {
        let slot = self.slot(owner)?;
        idle_since.map(|since| slot.withdraw_if_idle(since));
        Some(slot.used())
    }

    /// A replica that has gone may have been in a call to any of them until just now.
    pub(crate) fn reset_abandonment_clocks(&self) {
        let used = Activity { last_call: clock::now(), last_work: SystemTime::UNIX_EPOCH, copying: false };
        lock(&self.slots).values().for_each(|slot| slot.note(used));
    }

    pub(crate) fn note_use(&self, owner: &Owner, used: Activity) {
        self.slot(owner).inspect(|slot| slot.note(used));
    }
}

impl Driver {
    pub(super) fn is_keeper(&self) -> bool {
        self.record.as_ref().is_some_and(|record| self.shared.keeps(record))
    }

    /// The record as it is to be saved.
    pub(super) fn signed(&self, mut record: Record) -> Record {
        let is_kept = |old: &Record| self.shared.needs_keeper(old) && self.shared.has_keeper(old);
        let keeps_keeper = self.record.as_ref().is_some_and(|old| old.state == record.state && is_kept(old));
        if self.shared.replicas.is_shared() && !keeps_keeper {
            record.details.keeper = self.shared.replicas.id;
        }
        record.details.maybe_unclaimed &= record.unit != self.linked_unit;
        record
    }

    /// The change is stored either way. This fails only if one of the two is about to lose its session.
    pub(super) async fn announce(&self) {
        if let Err(error) = self.shared.replicas.tell(Message::Sandbox { owner: self.owner.clone() }).await {
            tracing::warn!("{}", error.message());
        }
    }

    /// Counts the other replicas' calls as its own. With `idle_since`, those that have had no work
    /// since then pass no more calls on without a turn. Returns whether any is copying its files.
    pub(super) async fn gather_use(&self, idle_since: Option<SystemTime>) -> Result<bool, CallError> {
        let question = Message::Use { owner: self.owner.clone(), idle_since };
        let answers: Vec<Activity> = self.shared.replicas.ask(question).await?;
        answers.iter().for_each(|&used| self.slot.note(used));
        Ok(answers.iter().any(|used| used.copying))
    }

    pub(super) fn visit_ends(&self) -> Option<SystemTime> {
        let Activity { last_call, last_work, .. } = self.slot.used();
        self.slot.link().map(|_| last_call.max(last_work) + VISIT)
    }

    pub(super) fn leave_if_done(&self) {
        if self.visit_ends().is_some_and(|end| end <= clock::now()) {
            self.slot.withdraw_if_idle(clock::now() - VISIT);
        }
    }

    /// Tells the keeper of the calls that only this replica knows of.
    pub(super) async fn end_visit(&self) {
        let Activity { last_call, last_work, .. } = self.slot.used();
        let _ = self
            .shared
            .replicas
            .tell(Message::Left { owner: self.owner.clone(), last_call, last_work })
            .await;
    }
}

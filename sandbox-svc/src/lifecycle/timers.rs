//! What time does to a sandbox: idle ones pause, stop and go, and so do abandoned and expired ones.

use std::{
    sync::LazyLock,
    time::{Duration, SystemTime},
};

use berth_proto::{
    guest::LookResponse,
    v1::{Cause, Reason},
};

use super::{Sandboxes, driver::Driver};
use crate::clock;
use crate::{
    config::Template,
    domain::{CallError, Record, State, Transition},
};

/// How often the usage of a running sandbox is read.
const LOOK_EVERY: Duration = Duration::from_mins(1);
const LOOK_TIMEOUT: Duration = Duration::from_secs(5);
/// A stop does not wait longer than this for figures.
const LAST_LOOK_TIMEOUT: Duration = Duration::from_secs(1);
/// A watcher leaves the idle clock running, and must still get its answer before the next pause.
const WAKE_GRACE: Duration = Duration::from_secs(5);
/// How soon the end of a copy is noticed, where it holds up a step.
const COPY_WAIT: Duration = Duration::from_secs(1);
const SHORTEST_WAIT: Duration = Duration::from_millis(100);

/// For a sandbox whose template has left the config.
static FALLBACK: LazyLock<Template> = LazyLock::new(Template::default);

pub(super) struct Clocks {
    /// By the guest's clock, when it was last read.
    guest_idle_since: SystemTime,
    linked_at: SystemTime,
    looked_at: SystemTime,
    attended_at: SystemTime,
    /// When a step was last put off for a copy.
    copying_at: SystemTime,
    stored_look: LookResponse,
}

impl Clocks {
    pub(super) fn new() -> Self {
        let (now, never) = (clock::now(), SystemTime::UNIX_EPOCH);
        Self {
            guest_idle_since: now,
            linked_at: never,
            looked_at: now,
            attended_at: never,
            copying_at: never,
            stored_look: Default::default(),
        }
    }

    pub(super) fn linked(&mut self) {
        self.linked_at = clock::now();
    }
}

impl Sandboxes {
    pub(super) fn timers(&self, record: &Record) -> &Template {
        self.template(&record.details.template).unwrap_or(&FALLBACK)
    }
}

impl Driver {
    /// Never earlier than the truth, as far as the service's own calls go.
    pub(super) fn idle_since(&self, record: &Record) -> SystemTime {
        let known = record.details.idle_since.unwrap_or(self.clocks.guest_idle_since);
        known.max(record.details.awake_until.unwrap_or(known)).max(self.slot.used().last_work)
    }

    /// Each state that idleness leads to from here, the furthest first, with its time.
    fn idle_steps(&self, record: &Record) -> impl Iterator<Item = (State, SystemTime)> + use<> {
        let (template, hold_until) = (self.shared.timers(record), self.shared.hold_until);
        let (since, linked_at) = (self.idle_since(record), self.clocks.linked_at);
        let can_pause = record.state == State::Running && self.shared.runtime.can_pause();
        let stop_after =
            if record.details.stop_after_copy { Some(Duration::ZERO) } else { template.stop_after };
        let steps = [
            (State::Destroying, template.delete_after),
            (State::Stopping, stop_after.filter(|_| record.awake)),
            (State::Paused, template.pause_after.filter(|_| can_pause)),
        ];
        let after_copy = self.clocks.copying_at + COPY_WAIT;
        let due =
            move |after: Duration| (since + after).max(linked_at + after.min(WAKE_GRACE)).max(after_copy);
        let held = move |state, time: SystemTime| {
            if state == State::Destroying { time.max(hold_until) } else { time }
        };
        steps.into_iter().filter_map(move |(state, after)| Some((state, held(state, due(after?)))))
    }

    fn abandoned_at(&self, record: &Record) -> Option<SystemTime> {
        Some(self.slot.used().last_call + record.details.abandon_after?)
    }

    pub(super) fn next_due(&self) -> Option<SystemTime> {
        let record = self.record.as_ref()?;
        if !self.is_keeper() {
            return self.visit_ends().map(|end| end.max(self.clocks.attended_at + SHORTEST_WAIT));
        }
        let running = record.state == State::Running;
        let unfinished = !record.state.is_settled() || (running && !self.slot.has_egress());
        let times = [
            unfinished.then(clock::now),
            running.then(|| self.clocks.looked_at + LOOK_EVERY),
            record.details.expires_at.map(|end| end.max(self.shared.hold_until)),
            self.abandoned_at(record),
        ];
        let earliest =
            times.into_iter().flatten().chain(self.idle_steps(record).map(|(_, time)| time)).min()?;
        Some(earliest.max(self.clocks.attended_at + SHORTEST_WAIT))
    }

    /// Since when it has been idle, if it holds room.
    pub(super) fn evictable(&self) -> Option<SystemTime> {
        let record = self.record.as_ref().filter(|record| record.awake && record.state.is_settled())?;
        Some(self.idle_since(record))
    }

    /// Does whatever is due to a settled sandbox.
    pub(super) async fn keep_time(&mut self) -> Result<(), CallError> {
        self.clocks.attended_at = clock::now();
        if !self.is_keeper() {
            self.leave_if_done();
            return Ok(());
        }
        let record = self.current()?;
        let is_abandoned = || self.abandoned_at(&record).is_some_and(|time| time <= clock::now());
        if is_abandoned() && self.gather_use(None).await.map(|_| is_abandoned())? {
            return self.end(Transition::Destroy(Cause::Abandoned)).await.map(drop);
        }
        let looked = self.read_idle_clock().await;
        // A guest that cannot be asked may be running a command, so it is not paused. If it is the
        // guest that is at fault, and not the engine, it is still stopped in the end.
        let allowed = |state| match &looked {
            Ok(()) => true,
            Err(error) => state == State::Stopping && error.reason() == Reason::SandboxFailed,
        };
        let record = self.current()?;
        match self.idle_steps(&record).find(|&(state, time)| time <= clock::now() && allowed(state)) {
            Some((state, _)) => {
                let step = match state {
                    State::Destroying => Transition::Destroy(Cause::Idle),
                    State::Stopping => Transition::Stop(Cause::Idle),
                    _ => Transition::Pause,
                };
                self.go_idle(step, self.idle_since(&record)).await
            }
            None => looked,
        }
    }

    pub(super) async fn evict(&mut self, idle: Duration) -> Result<(), CallError> {
        if self.settled().await?.is_some() {
            self.read_idle_clock().await?;
            if let Some(since) = self.evictable().filter(|&since| since + idle <= clock::now()) {
                self.go_idle(Transition::Stop(Cause::Evicted), since).await?;
            }
        }
        Ok(())
    }

    /// Does nothing if work has come after `since`, or while its files are being copied.
    pub(super) async fn go_idle(&mut self, step: Transition, since: SystemTime) -> Result<(), CallError> {
        let is_copying = self.slot.used().copying || {
            self.last_look().await;
            self.gather_use(Some(since)).await?
        };
        if is_copying {
            self.clocks.copying_at = clock::now();
            return Ok(());
        }
        let link = self.slot.link();
        if !self.slot.withdraw_if_idle(since) {
            return Ok(());
        }
        let mut record = self.next(step)?;
        record.details.idle_since = Some(since);
        let record = self.save(record).await?;
        if record.state != State::Paused {
            return self.settle().await.map(drop);
        }
        self.parked = link;
        Ok(self.shared.runtime.set_paused(&record.unit, true).await?)
    }

    async fn read_idle_clock(&mut self) -> Result<(), CallError> {
        if self.current()?.state != State::Running {
            return Ok(());
        }
        let looked = async {
            if self.relink().await? {
                self.look(false, LOOK_TIMEOUT).await?;
            }
            Ok(())
        };
        looked.await.inspect_err(|error: &CallError| {
            // Time in which the engine was away must not count against a command that ran through it.
            if error.reason() != Reason::SandboxFailed {
                self.clocks.guest_idle_since = clock::now();
            }
        })
    }

    /// Stores the usage of a guest that is about to be frozen or ended, if it can be had.
    pub(super) async fn last_look(&mut self) {
        let _ = self.look(true, LAST_LOOK_TIMEOUT).await;
    }

    async fn look(&mut self, is_last: bool, time_limit: Duration) -> Result<(), CallError> {
        let Some(link) = self.slot.link() else { return Ok(()) };
        let look = link.look(is_last, time_limit).await?;
        let idle_for = look.idle_for.and_then(|idle| idle.try_into().ok()).unwrap_or_default();
        let now = clock::now();
        (self.clocks.looked_at, self.clocks.guest_idle_since) =
            (now, now.checked_sub(idle_for).unwrap_or(now));
        // An idle sandbox costs no write.
        let stored = &self.clocks.stored_look;
        if is_last
            || look.disk_bytes != stored.disk_bytes
            || look.cpu_millis.abs_diff(stored.cpu_millis) > 100
        {
            self.shared.store.note_usage(&self.current()?, &look).await?;
            self.clocks.stored_look = look;
        }
        Ok(())
    }
}

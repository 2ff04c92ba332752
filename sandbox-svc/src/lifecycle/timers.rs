//! A sandbox's timers. An idle sandbox is paused, then stopped and then destroyed, and an abandoned or
//! expired one is destroyed. Only the sandbox's keeper runs these timers.

use std::time::{Duration, SystemTime};

use berth_proto::{
    guest::LookResponse,
    v1::{Cause, Reason},
};

use super::{Target, driver::Driver, pause::pause_due_at};
use crate::clock;
use crate::domain::{CallError, Record, State, Transition};

/// How often the usage of a running sandbox is read.
const READ_USAGE_EVERY: Duration = Duration::from_mins(1);
const USAGE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a pause or a stop waits for the guest's final usage figures.
const FINAL_USAGE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a sandbox stays awake after it is woken. A watcher does not restart the idle clock, and must
/// still get its answer before the next pause.
const WAKE_GRACE: Duration = Duration::from_secs(5);
/// How long a pause, a stop or a destroy is put off when a copy is under way.
const COPY_WAIT: Duration = Duration::from_secs(1);
const SHORTEST_WAIT: Duration = Duration::from_millis(100);

/// The times from which a driver works out what is due.
pub(super) struct Clocks {
    /// Since when the guest has been idle, according to its latest report.
    guest_idle_since: SystemTime,
    linked_at: SystemTime,
    usage_read_at: SystemTime,
    timers_ran_at: SystemTime,
    /// When a pause, a stop or a destroy was last put off for a copy.
    copying_at: SystemTime,
    /// The guest's last report that was written to the store.
    stored_usage: LookResponse,
}

impl Clocks {
    pub(super) fn new() -> Self {
        let now = clock::now();
        let never = SystemTime::UNIX_EPOCH;
        Self {
            guest_idle_since: now,
            linked_at: never,
            usage_read_at: now,
            timers_ran_at: never,
            copying_at: never,
            stored_usage: Default::default(),
        }
    }

    pub(super) fn linked(&mut self) {
        self.linked_at = clock::now();
    }
}

impl Driver {
    /// Returns since when the sandbox has been idle. It is never before the end of the last work that went
    /// through the service.
    pub(super) fn idle_since(&self, record: &Record) -> SystemTime {
        let known = record.details.idle_since.unwrap_or(self.clocks.guest_idle_since);
        known.max(record.details.awake_until.unwrap_or(known)).max(self.slot.activity().last_work)
    }

    /// Lists each state that idleness leads to from here, with the time at which it is due. The most
    /// drastic comes first.
    fn idle_steps(&self, record: &Record) -> impl Iterator<Item = (State, SystemTime)> + use<> {
        let template = self.sandboxes.template_or_default(record);
        let hold_until = self.sandboxes.hold_until;
        let since = self.idle_since(record);
        let linked_at = self.clocks.linked_at;
        let can_pause = record.state == State::Running && self.sandboxes.runtime.can_pause();
        let stop_after =
            if record.details.stop_after_copy { Some(Duration::ZERO) } else { template.stop_after };
        let steps = [
            (State::Destroying, template.delete_after),
            (State::Stopping, stop_after.filter(|_| record.awake)),
            (State::Paused, template.pause_after.filter(|_| can_pause)),
        ];
        let after_copy = self.clocks.copying_at + COPY_WAIT;
        steps.into_iter().filter_map(move |(state, after)| {
            let after = after?;
            let after_grace = linked_at + after.min(WAKE_GRACE);
            let due = (since + after).max(after_grace).max(after_copy);
            let due = if state == State::Destroying { due.max(hold_until) } else { due };
            Some((state, due))
        })
    }

    fn abandoned_at(&self, record: &Record) -> Option<SystemTime> {
        Some(self.slot.activity().last_call + record.details.abandon_after?)
    }

    /// Returns when the driver must next act without a request, if ever.
    pub(super) fn next_due(&self) -> Option<SystemTime> {
        let record = self.record.as_ref()?;
        if !self.is_keeper() {
            return self.visit_ends().map(|end| end.max(self.clocks.timers_ran_at + SHORTEST_WAIT));
        }
        let running = record.state == State::Running;
        let unfinished = !record.state.is_settled() || (running && !self.slot.has_egress());
        let times = [
            unfinished.then(clock::now),
            running.then(|| self.clocks.usage_read_at + READ_USAGE_EVERY),
            record.details.expires_at.map(|end| end.max(self.sandboxes.hold_until)),
            self.abandoned_at(record),
            pause_due_at(record),
        ];
        let idle_times = self.idle_steps(record).map(|(_, time)| time);
        let earliest = times.into_iter().flatten().chain(idle_times).min()?;
        Some(earliest.max(self.clocks.timers_ran_at + SHORTEST_WAIT))
    }

    /// Returns since when the sandbox has been idle, if it is settled and holds room.
    pub(super) fn evictable(&self) -> Option<SystemTime> {
        let record = self.record.as_ref().filter(|record| record.awake && record.state.is_settled())?;
        Some(self.idle_since(record))
    }

    /// Does whatever is due to a settled sandbox.
    pub(super) async fn run_timers(&mut self) -> Result<(), CallError> {
        self.clocks.timers_ran_at = clock::now();
        if !self.is_keeper() {
            self.leave_if_done();
            return Ok(());
        }
        let record = self.current()?;
        if pause_due_at(&record).is_some_and(|time| time <= clock::now()) {
            return self.pause(&Target::exactly(&record), false).await.map(drop);
        }
        let is_abandoned = || self.abandoned_at(&record).is_some_and(|time| time <= clock::now());
        if is_abandoned() {
            // Another replica may have had a more recent call.
            self.gather_use(None).await?;
            if is_abandoned() {
                return self.end(Transition::Destroy(Cause::Abandoned)).await.map(drop);
            }
        }
        let reading = self.read_idle_clock().await;
        // A guest that cannot be asked may be running a command, so it is not paused. If the guest is at
        // fault, and not the runtime, the sandbox is still stopped when that is due.
        let allowed = |state| match &reading {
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
            None => reading,
        }
    }

    /// Destroys a stopped sandbox whose `delete_after` has passed. Requests go before timers, so copies that
    /// follow each other closely would otherwise put that off for ever.
    pub(super) async fn delete_if_due(&mut self, record: &Record) -> Result<(), CallError> {
        let since = self.idle_since(record);
        let delete_after = self.sandboxes.template_or_default(record).delete_after;
        let is_due =
            delete_after.is_some_and(|after| (since + after).max(self.sandboxes.hold_until) <= clock::now());
        if is_due && record.state == State::Stopped {
            self.go_idle(Transition::Destroy(Cause::Idle), since).await?;
        }
        Ok(())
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

    /// Pauses, stops or destroys a sandbox that has been idle since `since`. It does nothing if work has
    /// come after that time, or while the sandbox's files are being copied.
    pub(super) async fn go_idle(&mut self, step: Transition, since: SystemTime) -> Result<(), CallError> {
        let mut is_copying = self.slot.activity().copying;
        if !is_copying {
            self.store_final_usage().await;
            is_copying = self.gather_use(Some(since)).await?;
        }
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
        self.paused_link = link;
        Ok(self.sandboxes.runtime.set_paused(&record.unit, true).await?)
    }

    async fn read_idle_clock(&mut self) -> Result<(), CallError> {
        if self.current()?.state != State::Running {
            return Ok(());
        }
        let reading = async {
            if self.relink().await? {
                self.read_usage(false, USAGE_TIMEOUT).await?;
            }
            Ok(())
        };
        let result: Result<(), CallError> = reading.await;
        // Time in which the runtime was unreachable must not count as idle, since a command may have run
        // through it.
        if result.as_ref().is_err_and(|error| error.reason() != Reason::SandboxFailed) {
            self.clocks.guest_idle_since = clock::now();
        }
        result
    }

    /// Stores the usage of a guest that is about to be paused or ended, if the guest answers in time.
    pub(super) async fn store_final_usage(&mut self) {
        let _ = self.read_usage(true, FINAL_USAGE_TIMEOUT).await;
    }

    /// Reads the guest's idle clock and usage, and stores the usage.
    async fn read_usage(&mut self, is_last: bool, time_limit: Duration) -> Result<(), CallError> {
        let Some(link) = self.slot.link() else { return Ok(()) };
        let usage = link.read_usage(is_last, time_limit).await?;
        let idle_for = usage.idle_for.and_then(|idle| idle.try_into().ok()).unwrap_or_default();
        let now = clock::now();
        self.clocks.usage_read_at = now;
        self.clocks.guest_idle_since = now.checked_sub(idle_for).unwrap_or(now);
        // Figures that have hardly changed are not stored, so that an idle sandbox costs no write.
        let stored = &self.clocks.stored_usage;
        if is_last
            || usage.disk_bytes != stored.disk_bytes
            || usage.cpu_millis.abs_diff(stored.cpu_millis) > 100
        {
            self.sandboxes.store.note_usage(&self.current()?, &usage).await?;
            self.clocks.stored_usage = usage;
        }
        Ok(())
    }
}

//! The driver is the one task that changes a sandbox's state. [`Transition`] lists the changes.
//!
//! It handles one request or timer at a time, and holds the sandbox's lock meanwhile, so that no other
//! replica changes the sandbox. Each step is stored before the runtime is called, and every runtime call is
//! safe to repeat. So after a crash or a failure, `settle` finishes or undoes whatever the stored state
//! says was begun.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use berth_proto::{
    guest::HelloRequest,
    v1::{Cause, Reason},
};
use futures_util::future::OptionFuture;
use tokio::sync::{mpsc, oneshot};
use tracing::{Instrument, Span, info, info_span, warn};

use super::{
    Change, FileSource, Lease, Purpose, SandboxSpec, Sandboxes, Target, copy::Original, loss::is_loss,
    slot::Slot, timers::Clocks,
};
use crate::clock;
use crate::{
    clock::sleep_until,
    domain::{CallError, Label, Owner, Record, State, Transition},
    link::Link,
    lock,
    replicas::{Message, NamedLock},
    runtime::GuestState,
    store::Saved,
};

const FIRST_RETRY: Duration = Duration::from_millis(250);
const SLOWEST_RETRY: Duration = Duration::from_secs(5);
/// How long an eviction waits for the victim's lock. It is long enough for another replica to finish
/// pausing the sandbox.
const EVICT_LOCK_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) type Responder<T> = oneshot::Sender<Result<T, CallError>>;

pub(super) enum Request {
    Acquire(Box<SandboxSpec>, Responder<(Record, bool)>),
    Connect(Target, Purpose, Responder<Lease>),
    Follow(Target, Responder<Option<Lease>>),
    Stop(Target, Responder<Record>),
    /// The flag says that its processes are to end.
    Pause(Target, bool, Responder<Record>),
    Destroy(Target, Responder<()>),
    Change(Target, Change, Responder<Record>),
    Restore(Target, FileSource, String, Responder<Record>),
    Reset(Target, Responder<(Record, bool)>),
    Copy(Target, Responder<Original>),
    Backup(Target, Responder<Original>),
    /// Returns a sandbox that was woken for a copy to the state that it was in before.
    UndoWakeForCopy(Responder<()>),
    /// Stops the sandbox if it has been idle for this long.
    Evict(Duration, Responder<()>),
    /// Compares the record with the runtime, and does whatever is due.
    Check(Responder<()>),
    /// Another replica has changed the record.
    Reload,
    /// The timers are to be worked out again.
    TemplatesChanged,
    /// Returns a link to the sandbox if it is running. This does not count as use.
    Link(Responder<Option<Link>>),
}

impl Request {
    /// Whether a client is waiting for the answer, as opposed to the service itself or a backup.
    pub(super) fn has_caller(&self) -> bool {
        !matches!(
            self,
            Self::Backup(..) | Self::Check(_) | Self::Reload | Self::TemplatesChanged | Self::Link(_)
        )
    }

    fn refuse(self, error: CallError) {
        match self {
            Self::Acquire(_, reply) | Self::Reset(_, reply) => answer(reply, Err(error)),
            Self::Connect(.., reply) => answer(reply, Err(error)),
            Self::Copy(_, reply) | Self::Backup(_, reply) => answer(reply, Err(error)),
            Self::Follow(_, reply) => answer(reply, Err(error)),
            Self::Link(reply) => answer(reply, Err(error)),
            Self::Stop(_, reply)
            | Self::Pause(.., reply)
            | Self::Change(.., reply)
            | Self::Restore(.., reply) => answer(reply, Err(error)),
            Self::Destroy(_, reply)
            | Self::Evict(_, reply)
            | Self::Check(reply)
            | Self::UndoWakeForCopy(reply) => answer(reply, Err(error)),
            Self::Reload | Self::TemplatesChanged => {}
        }
    }
}

pub(super) struct Driver {
    pub(super) sandboxes: Arc<Sandboxes>,
    pub(super) owner: Owner,
    pub(super) slot: Arc<Slot>,
    /// The sandbox's record, as last read from or written to the store.
    pub(super) record: Option<Record>,
    /// The link of a paused sandbox, kept so that waking needs no new one.
    pub(super) paused_link: Option<Link>,
    /// The unit that this driver last had a link to. That unit's storage is therefore known to name its
    /// owner.
    pub(super) linked_unit: String,
    pub(super) clocks: Clocks,
    /// Whether this replica has passed on calls that the sandbox's keeper does not know of.
    pub(super) is_visiting: bool,
    /// Whether the last attempt to start the sandbox failed. Such an attempt can take minutes.
    is_failing: bool,
    /// When to try a failed step again, and how long that wait is.
    retry: Option<(SystemTime, Duration)>,
}

/// Runs a sandbox's driver until it has no request, no timer and no awake sandbox to keep.
pub(super) async fn drive(
    sandboxes: Arc<Sandboxes>,
    owner: Owner,
    slot: Arc<Slot>,
    mut requests: mpsc::UnboundedReceiver<(Request, Span)>,
) {
    let mut driver = Driver {
        sandboxes: sandboxes.clone(),
        owner,
        slot,
        record: None,
        paused_link: None,
        linked_unit: String::new(),
        clocks: Clocks::new(),
        is_visiting: false,
        is_failing: false,
        retry: None,
    };
    loop {
        let link = driver.slot.link().or_else(|| driver.paused_link.clone());
        let due = driver.retry.map(|(at, _)| at).or_else(|| driver.next_due());
        driver.slot.set_evictable(driver.evictable().filter(|_| driver.is_keeper()));
        let is_awake = driver.record.as_ref().is_some_and(|record| record.awake);
        let keeps_awake_sandbox = is_awake && driver.is_keeper();
        if due.is_none() && !keeps_awake_sandbox {
            if std::mem::take(&mut driver.is_visiting) && !driver.is_keeper() {
                Box::pin(driver.end_visit()).await;
            }
            let mut slots = lock(&sandboxes.slots);
            if requests.is_empty() {
                slots.remove(&driver.owner);
                return;
            }
        }
        let (request, parent) = tokio::select! {
            biased;
            () = sandboxes.tasks.closing().cancelled() => return drop(driver.slot.withdraw()),
            Some((request, span)) = requests.recv() => (Some(request), span),
            Some(()) = OptionFuture::from(link.as_ref().map(Link::closed)) => (None, Span::none()),
            () = sleep_until(due) => (None, Span::none()),
        };
        drop(link);
        request.iter().for_each(|request| driver.slot.note_taken(request));
        let tenant = sandboxes.access.name_of(&driver.owner.tenant);
        let span = info_span!(parent: &parent, "sandbox", tenant, key = ?driver.owner.key);
        // The future is boxed so that a driver which only waits takes little memory.
        Box::pin(driver.handle(request).instrument(span)).await;
    }
}

impl Driver {
    /// Handles a request, or with `None` a timer or a closed link.
    async fn handle(&mut self, request: Option<Request>) {
        if let Some(Request::TemplatesChanged) = request {
            // The driver may have published a link meanwhile, with the old hosts.
            if let Some(record) = self.slot.record() {
                self.slot.update(record.clone(), self.sandboxes.policy(&record));
            }
            return;
        }
        if let Some(Request::Reload) = request {
            // A reload takes no lock. Its failure can wait until the next step, which reads the record
            // anyway.
            let _ = self.load().await;
            return;
        }
        let is_eviction = matches!(request, Some(Request::Evict(..)));
        let _sandbox_lock = match self.lock_sandbox(is_eviction).await {
            Ok(sandbox_lock) => sandbox_lock,
            Err(error) => {
                self.drop_cut_link();
                self.retry = Some((clock::now() + FIRST_RETRY, FIRST_RETRY));
                if let Some(request) = request {
                    request.refuse(error);
                }
                return;
            }
        };
        let was_cut = self.drop_cut_link();
        match request {
            // While starts fail, requests whose callers have hung up are skipped. Otherwise, on a full
            // cluster, they would queue for hours.
            Some(Request::Acquire(_, reply)) if self.is_failing && reply.is_closed() => {}
            Some(Request::Connect(.., reply)) if self.is_failing && reply.is_closed() => {}
            Some(Request::Acquire(spec, reply)) => {
                let acquired = self.acquire(*spec).await;
                self.is_failing = acquired.is_err();
                answer(reply, acquired);
            }
            Some(Request::Connect(target, purpose, reply)) => {
                let connected = self.connect(&target, purpose).await;
                self.is_failing = connected.is_err();
                answer(reply, connected);
            }
            Some(Request::Follow(target, reply)) => answer(reply, self.follow(&target).await),
            Some(Request::Stop(target, reply)) => answer(reply, self.stop(&target).await),
            Some(Request::Pause(target, ends_processes, reply)) => {
                answer(reply, self.pause(&target, ends_processes).await)
            }
            Some(Request::Destroy(target, reply)) => answer(reply, self.destroy(&target).await),
            Some(Request::Change(target, change, reply)) => answer(reply, self.change(&target, change).await),
            Some(Request::Restore(target, files, id, reply)) => {
                answer(reply, self.restore(&target, files, id).await)
            }
            Some(Request::Reset(target, reply)) => answer(reply, self.reset(&target).await),
            Some(Request::Copy(target, reply)) => answer(reply, self.copy(&target).await),
            Some(Request::Backup(target, reply)) => self.copy_for_backup(&target, reply).await,
            Some(Request::UndoWakeForCopy(reply)) => answer(reply, self.undo_wake_for_copy().await),
            Some(Request::Evict(idle, reply)) => answer(reply, self.evict(idle).await),
            Some(Request::Check(reply)) => {
                self.maintain(true).await;
                answer(reply, Ok(()));
            }
            Some(Request::Link(reply)) => answer(reply, self.running_link().await),
            Some(Request::Reload | Request::TemplatesChanged) | None => self.maintain(was_cut).await,
        }
    }

    /// Takes the sandbox's lock, which all replicas share. Whatever its holder finds half done was left by
    /// a replica that failed or has gone.
    ///
    /// An eviction waits only for a limited time. The driver that asks for it holds its own sandbox's lock,
    /// so two that evicted each other's sandboxes would otherwise wait for ever.
    async fn lock_sandbox(&self, to_evict: bool) -> Result<NamedLock, CallError> {
        match self.sandboxes.confirm_instance().await {
            Err(error) if error.reason() == Reason::Unavailable => return Err(error),
            // Other errors mean that the runtime is unreachable. Nothing in it can be changed then, and a
            // renewal must still work.
            _ => {}
        }
        let replicas = &self.sandboxes.replicas;
        let name = format!("sandbox {} {}", self.owner.tenant, self.owner.key);
        if to_evict {
            replicas.lock_within(&name, EVICT_LOCK_TIMEOUT).await?.ok_or_else(raced)
        } else {
            replicas.lock(&name).await
        }
    }

    /// Lets go of the link if it has closed, and says whether it had.
    fn drop_cut_link(&mut self) -> bool {
        let cut = self.slot.link().or_else(|| self.paused_link.clone()).is_some_and(|link| !link.is_open());
        if cut {
            info!("the link was cut");
            self.take_link();
        }
        cut
    }

    fn take_link(&mut self) -> Option<Link> {
        self.slot.withdraw().or(self.paused_link.take())
    }

    /// Closes the link, if there is one. The clients of the calls that this cuts repeat them.
    fn close_link(&mut self) {
        if let Some(link) = self.take_link() {
            link.close();
        }
    }

    /// Takes the link, and marks it so that the calls which a stop cuts are not repeated.
    pub(super) fn retire_link(&mut self) -> Option<Link> {
        let link = self.take_link()?;
        link.retire();
        Some(link)
    }

    /// Does the work that is due, and schedules a retry with backoff if that fails.
    async fn maintain(&mut self, check_runtime: bool) {
        let Err(error) = self.try_maintain(check_runtime).await else {
            self.retry = None;
            return;
        };
        let wait = match self.retry {
            Some((_, last_wait)) => (last_wait * 2).min(SLOWEST_RETRY),
            None => {
                warn!("{}", error.message());
                FIRST_RETRY
            }
        };
        self.retry = Some((clock::now() + wait, wait));
    }

    async fn try_maintain(&mut self, check_runtime: bool) -> Result<(), CallError> {
        if self.settled().await?.is_none() {
            return Ok(());
        }
        if check_runtime {
            self.reconcile_with_runtime().await?;
        }
        self.run_timers().await
    }

    /// Repairs a difference between the record and the runtime. One arises when someone else changes the
    /// container, or when a runtime call outlives the service that made it.
    async fn reconcile_with_runtime(&mut self) -> Result<(), CallError> {
        let Record { unit, state, awake, .. } = self.current()?;
        let runtime = &self.sandboxes.runtime;
        match (state, runtime.guest_state(&unit).await?) {
            (_, GuestState::Stopped) if awake => self.died().await?,
            (State::Running, GuestState::Paused) => runtime.set_paused(&unit, false).await?,
            (State::Paused, GuestState::Running) => runtime.set_paused(&unit, true).await?,
            (State::Stopped, GuestState::Running | GuestState::Paused) => runtime.stop(&unit).await?,
            _ => {}
        }
        if self.record.as_ref().is_none_or(|record| record.state != State::Stopped) {
            return Ok(());
        }
        self.check_storage().await.or_else(|error| if is_loss(&error) { Ok(()) } else { Err(error) })
    }

    pub(super) async fn died(&mut self) -> Result<(), CallError> {
        let detail = self.sandboxes.runtime.exit_cause(&self.current()?.unit).await;
        warn!(cause = detail, "the guest has died; the next call restarts it");
        // The calls that the guest's death has cut are to be repeated, so the link is closed and not
        // retired.
        self.close_link();
        self.apply(Transition::Die { detail }).await?;
        self.settle().await.map(drop)
    }

    async fn acquire(&mut self, mut spec: SandboxSpec) -> Result<(Record, bool), CallError> {
        let found = self.settled().await?;
        match &found {
            Some(record) => {
                spec.accepts(record, &self.sandboxes.template_or_default(record).image)?;
                if spec.narrows(record) {
                    let change = Change::Allow { rules: spec.allow, may_widen: true };
                    self.change(&Target::exactly(record), change).await?;
                }
            }
            None => match spec.audit.take() {
                Some((audit, entry)) => audit.begin(entry)?.end_with(self.create(spec).await)?,
                None => self.create(spec).await?,
            },
        }
        match self.wake(Purpose::Work).await {
            Ok(lease) => Ok((lease.record().clone(), found.is_none())),
            // The caller needs the sandbox in order to restore or reset it.
            Err(error) if is_loss(&error) => Ok((self.current()?, false)),
            Err(error) => Err(error),
        }
    }

    async fn connect(&mut self, target: &Target, purpose: Purpose) -> Result<Lease, CallError> {
        target.pick(self.settled().await?)?;
        self.wake(purpose).await
    }

    async fn follow(&mut self, target: &Target) -> Result<Option<Lease>, CallError> {
        let Record { state, details, .. } = target.pick(self.settled().await?)?;
        if state == State::Paused && details.paused_on_request {
            return Err(CallError::new(
                Reason::Unavailable,
                "the command is frozen, and goes on when its sandbox does",
            ));
        }
        if state != State::Running || !self.relink().await? {
            return Ok(None);
        }
        self.slot.lease(Purpose::Follow, |_| true).map(Some).ok_or_else(raced)
    }

    async fn running_link(&mut self) -> Result<Option<Link>, CallError> {
        let runs = self.settled().await?.is_some_and(|record| record.state == State::Running)
            && self.relink().await?;
        Ok(self.slot.link().filter(|_| runs))
    }

    async fn stop(&mut self, target: &Target) -> Result<Record, CallError> {
        match target.pick(self.settled().await?)? {
            record if record.state == State::Stopped => Ok(record),
            _ => target.pick(self.end(Transition::Stop(Cause::Requested)).await?),
        }
    }

    async fn destroy(&mut self, target: &Target) -> Result<(), CallError> {
        self.load().await?;
        target.pick(self.record.clone())?;
        self.end(Transition::Destroy(Cause::Requested)).await.map(drop)
    }

    async fn change(&mut self, target: &Target, change: Change) -> Result<Record, CallError> {
        let mut record = target.pick(self.settled().await?)?;
        let sets_labels = matches!(change, Change::Labels { .. });
        let sets_hosts = matches!(change, Change::Allow { .. });
        change.apply(&mut record, &self.sandboxes.template_or_default(&self.current()?))?;
        let sandboxes = self.sandboxes.clone();
        let record = if sets_hosts {
            // The keeper enforces the list of hosts, so the change is published in a way that it cannot
            // miss.
            let message = Message::Sandbox { owner: self.owner.clone() };
            sandboxes.replicas.publish(message, self.save(record)).await?
        } else {
            self.save(record).await?
        };
        self.slot.update(record.clone(), sandboxes.policy(&record));
        if sets_hosts {
            self.write_recovery_metadata().await.map_err(|cause| {
                let message = format!(
                    "the new list holds, but `berth recover` would not know of it, so set it again: {}",
                    cause.message()
                );
                CallError::new(cause.reason(), message)
            })?;
        } else if let Some(link) = self.slot.link().filter(|_| sets_labels) {
            // The guest needs the labels only for recovery, and every new link sends them again, so a
            // failure is ignored.
            let _ = link.hello(sandboxes.hello(&record)).await;
        }
        Ok(record)
    }

    /// Records a stop or a destroy, and carries it out.
    pub(super) async fn end(&mut self, transition: Transition) -> Result<Option<Record>, CallError> {
        self.apply(transition).await?;
        self.settle().await
    }

    async fn load(&mut self) -> Result<(), CallError> {
        self.record = self.sandboxes.store.find(&self.owner).await?;
        self.sandboxes.sync_slot(&self.slot, self.record.as_ref());
        if !self.is_keeper() {
            self.paused_link = None;
        }
        Ok(())
    }

    /// Reads the record from the store, and finishes any change that is half done. An expired sandbox is
    /// destroyed here, so no request ever sees one.
    pub(super) async fn settled(&mut self) -> Result<Option<Record>, CallError> {
        self.load().await?;
        if let Some(record) = &self.record
            && self.sandboxes.has_expired(record)
            && record.state != State::Destroying
        {
            self.apply(Transition::Destroy(Cause::Expired)).await?;
        }
        match self.settle().await? {
            Some(record) if !self.sandboxes.has_keeper(&record) && self.sandboxes.needs_keeper(&record) => {
                self.save(record).await.map(Some)
            }
            settled => Ok(settled),
        }
    }

    /// Finishes or undoes a half-done change, until the sandbox is running, paused, stopped or gone.
    pub(super) async fn settle(&mut self) -> Result<Option<Record>, CallError> {
        while let Some(record) = self.record.clone() {
            match record.state {
                State::Running | State::Paused | State::Stopped => break,
                // No caller was ever told of this sandbox, so it holds nobody's files.
                State::Creating => {
                    self.apply(Transition::Destroy(Cause::Failed)).await?;
                }
                State::Starting | State::Restoring => {
                    self.apply(Transition::Stop(Cause::Failed)).await?;
                }
                State::Stopping => {
                    self.store_final_usage().await;
                    let _open_for_last_replies = self.retire_link();
                    self.save_root(&record).await;
                    self.sandboxes.runtime.stop(&record.unit).await?;
                    self.apply(Transition::Stopped).await?;
                }
                State::Destroying => {
                    self.store_final_usage().await;
                    self.retire_link();
                    self.sandboxes.runtime.destroy(&record.unit).await?;
                    self.sandboxes.store.remove(&record).await?;
                    self.sandboxes.remove_files_from_backup(&record).await;
                    self.record = None;
                    self.announce().await;
                    info!(id = record.id, cause = record.cause.label(), "destroyed");
                }
            }
        }
        Ok(self.record.clone())
    }

    /// Has a guest that is about to stop save its changes to the image, unless they are on its own disk. If that
    /// fails, the guest tells its next command of whatever was lost.
    pub(super) async fn save_root(&self, record: &Record) {
        if record.details.image.is_none() || record.details.hard_disk {
            return;
        }
        let saved = async {
            match self.sandboxes.runtime.guest_state(&record.unit).await? {
                GuestState::Stopped => return Ok(()),
                GuestState::Paused => self.sandboxes.runtime.set_paused(&record.unit, false).await?,
                GuestState::Running => {}
            }
            self.sandboxes.open_link(&record.unit, HelloRequest::default()).await?.finish().await.map(drop)
        };
        if let Err(error) = saved.await {
            warn!("the latest changes to the image may not be saved: {}", error.message());
        }
    }

    pub(super) fn current(&self) -> Result<Record, CallError> {
        self.record.clone().ok_or_else(raced)
    }

    /// The record as it would be after `transition`. Nothing is stored yet.
    pub(super) fn next(&self, transition: Transition) -> Result<Record, CallError> {
        self.current()?.after(transition, clock::now())
    }

    /// Checks a transition and stores its result.
    pub(super) async fn apply(&mut self, transition: Transition) -> Result<Record, CallError> {
        self.save(self.next(transition)?).await
    }

    /// Stores a record. If its state differs from the stored one, it must come from a [`Transition`].
    pub(super) async fn save(&mut self, record: Record) -> Result<Record, CallError> {
        let record = self.prepare_to_save(record);
        match self.sandboxes.store.save(self.record.as_ref(), &record, None).await? {
            Saved::Done(saved) => Ok(self.note_saved(*saved).await),
            _ => Err(raced()),
        }
    }

    /// Takes a record that has just been stored as the current one, and tells the other replicas of it.
    pub(super) async fn note_saved(&mut self, record: Record) -> Record {
        if self.record.as_ref().is_none_or(|old| old.state != record.state) {
            // A sandbox that is being paused stays evictable, since it can be stopped as soon as the pause
            // is done.
            if record.state != State::Paused {
                self.slot.set_evictable(None);
            }
            self.sandboxes.metrics.transition(record.state.name(), record.cause.label());
            if record.state.is_settled() {
                info!(id = record.id, cause = record.cause.label(), "{}", record.state.name());
            }
        }
        self.announce().await;
        self.record.insert(record).clone()
    }
}

/// A caller who has hung up needs no answer, and the work is done either way.
fn answer<T>(reply: Responder<T>, result: Result<T, CallError>) {
    let _ = reply.send(result);
}

/// The error for a request that lost a race with another change to the same sandbox.
pub(super) fn raced() -> CallError {
    CallError::new(Reason::Unavailable, "the sandbox changed meanwhile; try again")
}

//! The one task that changes a sandbox's state. [`Transition`] lists the changes.
//!
//! Each step is stored before the runtime is called, and every runtime call is safe to repeat. So
//! after a crash or a failure, `settle` finishes or undoes whatever the stored state says was begun.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use berth_proto::v1::{Cause, Reason};
use futures_util::future::OptionFuture;
use tokio::sync::{mpsc, oneshot};
use tracing::{Instrument, Span, info, info_span, warn};

use super::{
    Change, FileSource, Lease, Purpose, SandboxSpec, Sandboxes, Target, loss::is_loss, slot::Slot,
    timers::Clocks,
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
/// Long enough for another replica to finish pausing the sandbox.
const EVICT_LOCK_TIMEOUT: Duration = Duration::from_secs(5);

type Reply<T> = oneshot::Sender<Result<T, CallError>>;

pub(super) enum Request {
    Acquire(Box<SandboxSpec>, Reply<(Record, bool)>),
    Connect(Target, Purpose, Reply<Lease>),
    Follow(Target, Reply<Option<Lease>>),
    Stop(Target, Reply<Record>),
    Destroy(Target, Reply<()>),
    Change(Target, Change, Reply<Record>),
    Restore(Target, FileSource, String, Reply<Record>),
    Reset(Target, Reply<(Record, bool)>),
    /// Go back to the state that it was woken from for a copy.
    Rest(Reply<()>),
    /// Stop if idle for this long.
    Evict(Duration, Reply<()>),
    /// Compare the record with the runtime, and do whatever is due.
    Check(Reply<()>),
    /// Another replica has changed the record.
    Reload,
    /// A link to it if it runs, which counts as no use.
    Link(Reply<Option<Link>>),
}

impl Request {
    fn refuse(self, error: CallError) {
        match self {
            Self::Acquire(_, reply) | Self::Reset(_, reply) => answer(reply, Err(error)),
            Self::Connect(.., reply) => answer(reply, Err(error)),
            Self::Follow(_, reply) => answer(reply, Err(error)),
            Self::Link(reply) => answer(reply, Err(error)),
            Self::Stop(_, reply) | Self::Change(.., reply) | Self::Restore(.., reply) => {
                answer(reply, Err(error))
            }
            Self::Destroy(_, reply) | Self::Evict(_, reply) | Self::Check(reply) | Self::Rest(reply) => {
                answer(reply, Err(error))
            }
            Self::Reload => {}
        }
    }
}

pub(super) struct Driver {
    pub(super) shared: Arc<Sandboxes>,
    pub(super) owner: Owner,
    pub(super) slot: Arc<Slot>,
    /// As last read from or written to the store.
    pub(super) record: Option<Record>,
    /// The link of a paused sandbox, kept so that waking needs no new one.
    pub(super) parked: Option<Link>,
    /// The unit that it last had a link to, whose storage therefore names its owner.
    pub(super) linked_unit: String,
    pub(super) clocks: Clocks,
    /// It has passed on calls that the keeper does not know of.
    pub(super) is_visiting: bool,
    /// The last attempt to start it failed, perhaps after minutes.
    is_failing: bool,
    /// After a failure: when to try again, and how long that wait is.
    retry: Option<(SystemTime, Duration)>,
}

pub(super) async fn drive(
    shared: Arc<Sandboxes>,
    owner: Owner,
    slot: Arc<Slot>,
    mut requests: mpsc::UnboundedReceiver<(Request, Span)>,
) {
    let mut driver = Driver {
        shared: shared.clone(),
        owner,
        slot,
        record: None,
        parked: None,
        linked_unit: String::new(),
        clocks: Clocks::new(),
        is_visiting: false,
        is_failing: false,
        retry: None,
    };
    loop {
        let link = driver.slot.link().or_else(|| driver.parked.clone());
        let due = driver.retry.map(|(at, _)| at).or_else(|| driver.next_due());
        driver.slot.set_evictable(driver.evictable().filter(|_| driver.is_keeper()));
        if due.is_none() && !(driver.is_keeper() && driver.record.as_ref().is_some_and(|record| record.awake))
        {
            if std::mem::take(&mut driver.is_visiting) && !driver.is_keeper() {
                Box::pin(driver.end_visit()).await;
            }
            let mut slots = lock(&shared.slots);
            if requests.is_empty() {
                slots.remove(&driver.owner);
                return;
            }
        }
        let (request, parent) = tokio::select! {
            biased;
            () = shared.tasks.closing().cancelled() => return drop(driver.slot.withdraw()),
            Some((request, span)) = requests.recv() => (Some(request), span),
            Some(()) = OptionFuture::from(link.as_ref().map(Link::closed)) => (None, Span::none()),
            () = sleep_until(due) => (None, Span::none()),
        };
        drop(link);
        let tenant = shared.access.name_of(&driver.owner.tenant);
        let span = info_span!(parent: &parent, "sandbox", tenant, key = ?driver.owner.key);
        // Boxed, so that a driver which only waits is small.
        Box::pin(driver.handle(request).instrument(span)).await;
    }
}

impl Driver {
    async fn handle(&mut self, request: Option<Request>) {
        if let Some(Request::Reload) = request {
            // With no turn, so a failure can wait until the next step, which reads the record anyway.
            return drop(self.load().await);
        }
        let _turn = match self.lock_sandbox(matches!(request, Some(Request::Evict(..)))).await {
            Ok(turn) => turn,
            Err(error) => {
                self.drop_cut_link();
                self.retry = Some((clock::now() + FIRST_RETRY, FIRST_RETRY));
                return request.into_iter().for_each(|request| request.refuse(error.clone()));
            }
        };
        let was_cut = self.drop_cut_link();
        match request {
            // Or the callers who gave up on a full cluster would queue for hours.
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
            Some(Request::Destroy(target, reply)) => answer(reply, self.destroy(&target).await),
            Some(Request::Change(target, change, reply)) => answer(reply, self.change(&target, change).await),
            Some(Request::Restore(target, seed, id, reply)) => {
                answer(reply, self.restore(&target, seed, id).await)
            }
            Some(Request::Reset(target, reply)) => answer(reply, self.reset(&target).await),
            Some(Request::Rest(reply)) => answer(reply, self.undo_wake_for_copy().await),
            Some(Request::Evict(idle, reply)) => answer(reply, self.evict(idle).await),
            Some(Request::Check(reply)) => {
                self.attend(true).await;
                answer(reply, Ok(()));
            }
            Some(Request::Link(reply)) => answer(reply, self.running_link().await),
            Some(Request::Reload) | None => self.attend(was_cut).await,
        }
    }

    /// Whatever is half done while this is held was left by a replica that failed or has gone.
    /// Whoever evicts holds a turn already, so two that waited for each other would wait for ever.
    async fn lock_sandbox(&self, to_evict: bool) -> Result<NamedLock, CallError> {
        match self.shared.confirm_instance().await {
            Err(error) if error.reason() == Reason::Unavailable => return Err(error),
            // While the runtime is away nothing in it can be changed, and a renewal must still work.
            _ => {}
        }
        let (replicas, name) =
            (&self.shared.replicas, format!("sandbox {} {}", self.owner.tenant, self.owner.key));
        if to_evict {
            replicas.lock_within(&name, EVICT_LOCK_TIMEOUT).await?.ok_or_else(raced)
        } else {
            replicas.lock(&name).await
        }
    }

    fn drop_cut_link(&mut self) -> bool {
        let cut = self.slot.link().or_else(|| self.parked.clone()).is_some_and(|link| !link.is_open());
        if cut {
            info!("the link was cut");
            self.take_link();
        }
        cut
    }

    pub(super) fn take_link(&mut self) -> Option<Link> {
        self.slot.withdraw().or(self.parked.take())
    }

    async fn attend(&mut self, compare: bool) {
        let attended = async {
            if self.settled().await?.is_some() {
                if compare {
                    self.compare().await?;
                }
                self.keep_time().await?;
            }
            Ok::<_, CallError>(())
        };
        self.retry = attended.await.err().map(|error| {
            let wait = self.retry.map(|(_, wait)| (wait * 2).min(SLOWEST_RETRY));
            if wait.is_none() {
                warn!("{}", error.message());
            }
            let wait = wait.unwrap_or(FIRST_RETRY);
            (clock::now() + wait, wait)
        });
    }

    /// Mends what was changed behind the service's back, or by a call that outlived an earlier service.
    async fn compare(&mut self) -> Result<(), CallError> {
        let Record { unit, state, awake, .. } = self.current()?;
        let runtime = &self.shared.runtime;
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
        let detail = self.shared.runtime.exit_cause(&self.current()?.unit).await;
        warn!(cause = detail, "the guest has died; the next call restarts it");
        // The calls that its death cut are to be repeated, so the link is closed and not retired.
        self.take_link().inspect(Link::close);
        self.apply(Transition::Die { detail }).await?;
        self.settle().await.map(drop)
    }

    async fn acquire(&mut self, mut spec: SandboxSpec) -> Result<(Record, bool), CallError> {
        let found = self.settled().await?;
        match &found {
            Some(record) => {
                spec.accepts(record)?;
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
        if target.pick(self.settled().await?)?.state != State::Running || !self.relink().await? {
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
        let (sets_labels, sets_hosts) =
            (matches!(change, Change::Labels { .. }), matches!(change, Change::Allow { .. }));
        change.apply(&mut record, self.shared.timers(&self.current()?))?;
        let shared = self.shared.clone();
        let record = if sets_hosts {
            // The replica that takes its connections must not miss this.
            shared.replicas.publish(Message::Sandbox { owner: self.owner.clone() }, self.save(record)).await?
        } else {
            self.save(record).await?
        };
        self.slot.update(record.clone(), shared.policy(&record));
        if sets_hosts {
            self.write_recovery_metadata().await.map_err(|cause| {
                let message = format!(
                    "the new list holds, but `berth recover` would not know of it, so set it again: {}",
                    cause.message()
                );
                CallError::new(cause.reason(), message)
            })?;
        } else if let Some(link) = self.slot.link().filter(|_| sets_labels) {
            // Only for recovery, and every new link says it again.
            let _ = link.hello(shared.hello(&record)).await;
        }
        Ok(record)
    }

    /// Records a stop or a destroy, and carries it out.
    pub(super) async fn end(&mut self, transition: Transition) -> Result<Option<Record>, CallError> {
        self.apply(transition).await?;
        self.settle().await
    }

    async fn load(&mut self) -> Result<(), CallError> {
        self.record = self.shared.store.find(&self.owner).await?;
        self.shared.follow_record(&self.slot, self.record.as_ref());
        self.parked.take_if(|_| self.record.as_ref().is_none_or(|record| !self.shared.keeps(record)));
        Ok(())
    }

    /// Reads the record afresh, and settles it. No request ever sees one that has expired.
    pub(super) async fn settled(&mut self) -> Result<Option<Record>, CallError> {
        self.load().await?;
        if self
            .record
            .as_ref()
            .is_some_and(|record| self.shared.has_expired(record) && record.state != State::Destroying)
        {
            self.apply(Transition::Destroy(Cause::Expired)).await?;
        }
        match self.settle().await? {
            Some(record) if !self.shared.has_keeper(&record) && self.shared.needs_keeper(&record) => {
                self.save(record).await.map(Some)
            }
            settled => Ok(settled),
        }
    }

    /// Goes on until the sandbox is running, paused, stopped or gone.
    pub(super) async fn settle(&mut self) -> Result<Option<Record>, CallError> {
        while let Some(record) = self.record.clone() {
            match record.state {
                State::Running | State::Paused | State::Stopped => break,
                // No caller was ever told of it, so it holds nothing.
                State::Creating => drop(self.apply(Transition::Destroy(Cause::Failed)).await?),
                State::Starting | State::Restoring => {
                    drop(self.apply(Transition::Stop(Cause::Failed)).await?)
                }
                State::Stopping => {
                    self.last_look().await;
                    let _open_for_last_replies = self.take_link().inspect(Link::retire);
                    self.shared.runtime.stop(&record.unit).await?;
                    self.apply(Transition::Stopped).await?;
                }
                State::Destroying => {
                    self.last_look().await;
                    self.take_link().inspect(Link::retire);
                    self.shared.runtime.destroy(&record.unit).await?;
                    self.shared.store.remove(&record).await?;
                    self.record = None;
                    self.announce().await;
                    info!(id = record.id, cause = record.cause.label(), "destroyed");
                }
            }
        }
        Ok(self.record.clone())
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
        match self.shared.store.save(self.record.as_ref(), &self.signed(record), None).await? {
            Saved::Done(saved) => Ok(self.note_saved(*saved).await),
            _ => Err(raced()),
        }
    }

    pub(super) async fn note_saved(&mut self, record: Record) -> Record {
        if self.record.as_ref().is_none_or(|old| old.state != record.state) {
            // One that is being paused can make way as soon as that is done.
            if record.state != State::Paused {
                self.slot.set_evictable(None);
            }
            self.shared.metrics.transition(record.state.name(), record.cause.label());
            if record.state.is_settled() {
                info!(id = record.id, cause = record.cause.label(), "{}", record.state.name());
            }
        }
        self.announce().await;
        self.record.insert(record).clone()
    }
}

/// A caller who has hung up needs no answer, and the work is done either way.
fn answer<T>(reply: Reply<T>, result: Result<T, CallError>) {
    let _ = reply.send(result);
}

pub(super) fn raced() -> CallError {
    CallError::new(Reason::Unavailable, "the sandbox changed meanwhile; try again")
}

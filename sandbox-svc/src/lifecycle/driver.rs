//! The one task that changes a sandbox's state.
//!
//! ```text
//! Creating ──▶ Running ──▶ Stopping ──▶ Stopped ──▶ Starting ──▶ Running
//!     │                        ▲                        │
//!     │ failed                 └────────────────────────┘ failed
//!     ▼
//! Destroying (also from any other state) ──▶ no row
//! ```
//!
//! Each step is stored before the runtime is called, and every runtime call is safe to repeat. So
//! after a crash or a failure, `settle` finishes or undoes whatever the stored state says was begun.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use berth_proto::{
    error,
    guest::{self, HelloRequest},
    v1::Reason,
};
use futures_util::future::OptionFuture;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep_until},
};
use tonic::Status;
use tracing::{Instrument, info, info_span, warn};

use super::{Lease, Sandboxes, Target, Wish, check_template, slot::Slot};
use crate::{
    config::DEFAULT_TEMPLATE,
    link::Link,
    lock, new_id,
    store::{Owner, Record, State},
};

const RETRY_UNFINISHED: Duration = Duration::from_secs(2);

type Reply<T> = oneshot::Sender<Result<T, Status>>;

pub(super) enum Request {
    Acquire(Wish, Reply<(Lease, bool)>),
    Connect(Target, Reply<Lease>),
    Stop(Target, Reply<Record>),
    Destroy(Target, Reply<()>),
    /// Do whatever is due.
    Attend,
}

struct Driver {
    shared: Arc<Sandboxes>,
    owner: Owner,
    slot: Arc<Slot>,
    /// As last read from or written to the store.
    record: Option<Record>,
}

pub(super) async fn drive(
    shared: Arc<Sandboxes>,
    owner: Owner,
    slot: Arc<Slot>,
    mut requests: mpsc::UnboundedReceiver<Request>,
) {
    let span = info_span!("sandbox", tenant = owner.tenant, key = ?owner.key);
    let mut driver = Driver { shared: shared.clone(), owner, slot, record: None };
    loop {
        let (link, due) = (driver.slot.link(), driver.next_due());
        if link.is_none() && due.is_none() {
            let mut slots = lock(&shared.slots);
            if requests.is_empty() {
                slots.remove(&driver.owner);
                return;
            }
        }
        let request = tokio::select! {
            biased;
            () = shared.closing.cancelled() => return drop(driver.slot.withdraw()),
            Some(request) = requests.recv() => request,
            Some(()) = OptionFuture::from(link.as_ref().map(Link::closed)) => Request::Attend,
            Some(()) = OptionFuture::from(due.map(sleep_until)) => Request::Attend,
        };
        drop(link);
        driver.handle(request).instrument(span.clone()).await;
    }
}

impl Driver {
    async fn handle(&mut self, request: Request) {
        match request {
            Request::Acquire(wish, reply) => answer(reply, self.acquire(wish).await),
            Request::Connect(target, reply) => answer(reply, self.connect(&target).await),
            Request::Stop(target, reply) => answer(reply, self.stop(&target).await),
            Request::Destroy(target, reply) => answer(reply, self.destroy(&target).await),
            Request::Attend => {
                if let Err(status) = self.attend().await {
                    warn!("{}", status.message());
                }
            }
        }
    }

    fn next_due(&self) -> Option<Instant> {
        let record = self.record.as_ref()?;
        let retry = Instant::now() + RETRY_UNFINISHED;
        if !matches!(record.state, State::Running | State::Stopped) {
            return Some(retry);
        }
        let abandoned = self.slot.last_used().checked_add(record.abandon_after?)?;
        Some(if abandoned > Instant::now() { abandoned } else { retry })
    }

    async fn attend(&mut self) -> Result<(), Status> {
        let cut = self.slot.link().is_some_and(|link| !link.is_open());
        if cut {
            info!("the link was cut");
            self.slot.withdraw();
        }
        let Some(record) = self.settled().await? else { return Ok(()) };
        if record.abandon_after.is_some_and(|after| self.slot.last_used().elapsed() >= after) {
            info!("abandoned");
            return self.end(State::Destroying).await.map(drop);
        }
        if cut && record.state == State::Running && !self.shared.runtime.is_running(&record.id).await? {
            warn!("the guest has died; the next call restarts it");
            self.end(State::Stopping).await?;
        }
        Ok(())
    }

    async fn acquire(&mut self, wish: Wish) -> Result<(Lease, bool), Status> {
        match self.settled().await? {
            Some(record) => {
                check_template(&record, &wish)?;
                Ok((self.wake(record).await?, false))
            }
            None => Ok((self.create(wish).await?, true)),
        }
    }

    async fn connect(&mut self, target: &Target) -> Result<Lease, Status> {
        let record = target.pick(self.settled().await?)?;
        self.wake(record).await
    }

    async fn stop(&mut self, target: &Target) -> Result<Record, Status> {
        match target.pick(self.settled().await?)? {
            record if record.state == State::Stopped => Ok(record),
            _ => target.pick(self.end(State::Stopping).await?),
        }
    }

    async fn destroy(&mut self, target: &Target) -> Result<(), Status> {
        self.record = self.shared.store.find(&self.owner).await?;
        target.pick(self.record.clone())?;
        self.end(State::Destroying).await.map(drop)
    }

    async fn create(&mut self, wish: Wish) -> Result<Lease, Status> {
        let template = wish.template.unwrap_or_else(|| DEFAULT_TEMPLATE.into());
        self.shared.runtime.check(self.shared.template(&template)?).await?;
        let record = Record {
            id: new_id(),
            owner: self.owner.clone(),
            template,
            state: State::Creating,
            env: wish.env,
            abandon_after: wish.abandon_after,
            created_at: SystemTime::now(),
        };
        if !self.shared.store.insert(&record).await? {
            return Err(raced());
        }
        self.record = Some(record.clone());
        self.bring_up(record).await
    }

    async fn wake(&mut self, mut record: Record) -> Result<Lease, Status> {
        if let Some(lease) = self.slot.lease() {
            return Ok(lease);
        }
        if record.state == State::Running && self.shared.runtime.is_running(&record.id).await? {
            match self.open_link(&record).await {
                Ok(link) => return Ok(self.slot.publish(record, link)),
                // A guest that runs is never restarted for a failed link: that would kill its commands.
                Err(status) if self.shared.runtime.is_running(&record.id).await? => return Err(status),
                Err(_) => {}
            }
        }
        self.shared.template(&record.template)?;
        record = self.enter(State::Starting).await?;
        self.bring_up(record).await
    }

    /// From `Creating` or `Starting` to `Running`, or back to where it came from.
    async fn bring_up(&mut self, record: Record) -> Result<Lease, Status> {
        let began = Instant::now();
        let started = async {
            self.shared.runtime.start(&record.id, self.shared.template(&record.template)?).await?;
            let link = self.open_link(&record).await?;
            Ok::<_, Status>((self.enter(State::Running).await?, link))
        };
        match started.await {
            Ok((record, link)) => {
                info!(id = record.id, template = record.template, took = ?began.elapsed(), "running");
                Ok(self.slot.publish(record, link))
            }
            Err(status) => {
                warn!("did not start: {}", status.message());
                // If undoing fails too, the state stays unfinished and is retried on a timer.
                let _ = self.settle().await;
                Err(status)
            }
        }
    }

    async fn open_link(&self, record: &Record) -> Result<Link, Status> {
        let Owner { tenant, key } = record.owner.clone();
        let mut env =
            self.shared.template(&record.template).map(|template| template.env.clone()).unwrap_or_default();
        env.extend(record.env.clone());
        let hello = HelloRequest {
            owner: Some(guest::Owner { tenant, key, template: record.template.clone() }),
            env,
        };
        let opened = async { Link::open(self.shared.runtime.connect(&record.id).await?, hello).await };
        let status = match opened.await {
            Ok(link) => return Ok(link),
            Err(status) => status,
        };
        match self.shared.runtime.last_words(&record.id).await {
            words if words.is_empty() => Err(status),
            words => Err(error(Reason::SandboxFailed, format!("the sandbox did not start: {words}"))),
        }
    }

    /// Records a stop or a destroy, and carries it out.
    async fn end(&mut self, state: State) -> Result<Option<Record>, Status> {
        self.enter(state).await?;
        self.settle().await
    }

    /// Reads the record afresh, and settles it.
    async fn settled(&mut self) -> Result<Option<Record>, Status> {
        self.record = self.shared.store.find(&self.owner).await?;
        self.settle().await
    }

    /// Goes on until the sandbox is running, stopped or gone.
    async fn settle(&mut self) -> Result<Option<Record>, Status> {
        while let Some(Record { id, state, .. }) = self.record.clone() {
            match state {
                State::Running | State::Stopped => break,
                // No caller was ever told of it, so it holds nothing.
                State::Creating => drop(self.enter(State::Destroying).await?),
                State::Starting => drop(self.enter(State::Stopping).await?),
                State::Stopping => {
                    let _open_for_last_replies = self.slot.withdraw().inspect(Link::retire);
                    self.shared.runtime.stop(&id).await?;
                    self.enter(State::Stopped).await?;
                    info!(id, "stopped");
                }
                State::Destroying => {
                    self.slot.withdraw().inspect(Link::retire);
                    self.shared.runtime.destroy(&id).await?;
                    self.shared.store.remove(&id).await?;
                    self.record = None;
                    info!(id, "destroyed");
                }
            }
        }
        Ok(self.record.clone())
    }

    async fn enter(&mut self, state: State) -> Result<Record, Status> {
        let record = self.record.as_mut().ok_or_else(raced)?;
        if !self.shared.store.transition(&record.id, record.state, state).await? {
            return Err(raced());
        }
        record.state = state;
        Ok(record.clone())
    }
}

/// A caller who has hung up needs no answer, and the work is done either way.
fn answer<T>(reply: Reply<T>, result: Result<T, Status>) {
    let _ = reply.send(result);
}

fn raced() -> Status {
    error(Reason::Unavailable, "the sandbox was changed by someone else meanwhile; try again")
}

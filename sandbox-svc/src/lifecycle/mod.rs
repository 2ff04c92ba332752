//! The life of sandboxes. One driver task changes each one's state; handlers only send it requests,
//! so a caller who hangs up leaves nothing half made. A call to a running sandbox takes its link
//! from the slot, and touches neither the driver, the store nor the engine.

mod admission;
mod copy;
mod driver;
mod hosts;
mod loss;
mod metadata;
mod pool;
mod reconcile;
mod recover;
mod replicas;
mod restore;
mod slot;
mod spec;
#[cfg(test)]
mod tests;
mod timers;
mod wake;

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use berth_proto::v1::Reason;
use tokio::sync::{mpsc, oneshot};
use tracing::{Span, warn};

use self::{admission::Queue, driver::Request, pool::Pool, slot::Slot};
pub(crate) use self::{
    slot::{Activity, Lease, Purpose},
    spec::{Change, FileSource, SandboxSpec, Target},
};
use crate::clock;
use crate::{
    Error,
    access::Access,
    audit::Audit,
    config::{Config, Template},
    domain::{CallError, Owner, Record},
    egress::Egress,
    instance_lock::InstanceLock,
    lock,
    metrics::Metrics,
    replicas::Replicas,
    runtime::Runtime,
    store::Store,
    tasks::Tasks,
};

const USUAL_DOWNTIME: Duration = Duration::from_mins(10);

/// The parts of the service that the lifecycle works with.
pub(crate) struct Dependencies {
    pub(crate) config: Arc<Config>,
    pub(crate) store: Store,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) access: Arc<Access>,
    pub(crate) egress: Arc<Egress>,
    pub(crate) audit: Arc<Audit>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) tasks: Tasks,
    pub(crate) instance_lock: Option<InstanceLock>,
}

/// All the sandboxes of the service: their drivers, the warm pool and the queue for starts.
pub(crate) struct Sandboxes {
    config: Arc<Config>,
    store: Store,
    replicas: Arc<Replicas>,
    runtime: Arc<dyn Runtime>,
    access: Arc<Access>,
    egress: Arc<Egress>,
    audit: Arc<Audit>,
    metrics: Arc<Metrics>,
    tasks: Tasks,
    /// A throwaway service has no such lock, since it touches only what it has made itself.
    instance_lock: Option<InstanceLock>,
    /// Only the sandboxes that have a driver are here: those that are awake, or have work to do.
    slots: Mutex<HashMap<Owner, Arc<Slot>>>,
    pool: Pool,
    queue: Queue,
    /// No timer destroys a sandbox before this time.
    hold_until: SystemTime,
    /// The units that the store does not know. The mutex is held while any of them is examined.
    unknown: tokio::sync::Mutex<BTreeSet<String>>,
}

impl Sandboxes {
    pub(crate) async fn new(dependencies: Dependencies) -> Result<Arc<Self>, CallError> {
        let Dependencies {
            config,
            store,
            replicas,
            runtime,
            access,
            egress,
            audit,
            metrics,
            tasks,
            instance_lock,
        } = dependencies;
        let hold_until =
            store.postpone_deletion_after_downtime(config.reconcile_every + USUAL_DOWNTIME).await?;
        if hold_until > clock::now() {
            let until = humantime::format_rfc3339_seconds(hold_until);
            warn!(
                "the database is a copy or was out of use for long, so it may be out of date; no lifetime or idle time destroys a sandbox before {until}"
            );
        }
        Ok(Arc::new(Self {
            queue: Queue::new(runtime.starts_at_once()),
            slots: Mutex::default(),
            pool: Pool::default(),
            unknown: Default::default(),
            hold_until,
            config,
            store,
            replicas,
            runtime,
            access,
            egress,
            audit,
            metrics,
            tasks,
            instance_lock,
        }))
    }

    /// How many warm sandboxes of the template wait for an owner.
    pub(crate) fn warm_count(&self, template: &str) -> usize {
        self.pool.ready(template)
    }

    /// The owner's sandbox, and whether this call made it. It is running, unless its storage is lost.
    pub(crate) async fn acquire(
        self: &Arc<Self>,
        owner: Owner,
        spec: SandboxSpec,
    ) -> Result<(Record, bool), CallError> {
        let target = Target { owner, id: None };
        match self.linked(&target, Purpose::Work) {
            Some(lease) if !spec.narrows(lease.record()) => {
                spec.accepts(lease.record()).map(|()| (lease.record().clone(), false))
            }
            _ => self.ask(&target.owner, |reply| Request::Acquire(Box::new(spec), reply)).await,
        }
    }

    /// A link to the sandbox, which is woken if need be.
    pub(crate) async fn lease(
        self: &Arc<Self>,
        target: &Target,
        purpose: Purpose,
    ) -> Result<Lease, CallError> {
        match self.linked(target, purpose) {
            Some(lease) => Ok(lease),
            None => self.ask(&target.owner, |reply| Request::Connect(target.clone(), purpose, reply)).await,
        }
    }

    /// A link to the sandbox if it is running.
    pub(crate) async fn follow(self: &Arc<Self>, target: &Target) -> Result<Option<Lease>, CallError> {
        match self.linked(target, Purpose::Follow) {
            Some(lease) => Ok(Some(lease)),
            None => self.ask(&target.owner, |reply| Request::Follow(target.clone(), reply)).await,
        }
    }

    pub(crate) async fn stop(self: &Arc<Self>, target: Target) -> Result<Record, CallError> {
        self.ask(&target.owner.clone(), |reply| Request::Stop(target, reply)).await
    }

    pub(crate) async fn destroy(self: &Arc<Self>, target: Target) -> Result<(), CallError> {
        self.ask(&target.owner.clone(), |reply| Request::Destroy(target, reply)).await
    }

    pub(crate) async fn change(
        self: &Arc<Self>,
        target: Target,
        change: Change,
    ) -> Result<Record, CallError> {
        self.ask(&target.owner.clone(), |reply| Request::Change(target, change, reply)).await
    }

    pub(crate) async fn restore(
        self: &Arc<Self>,
        target: Target,
        seed: FileSource,
        request_id: String,
    ) -> Result<Record, CallError> {
        self.ask(&target.owner.clone(), |reply| Request::Restore(target, seed, request_id, reply)).await
    }

    /// Gives a sandbox that has lost its storage new storage. Also says whether it had lost any.
    pub(crate) async fn reset(self: &Arc<Self>, target: Target) -> Result<(Record, bool), CallError> {
        self.ask(&target.owner.clone(), |reply| Request::Reset(target, reply)).await
    }

    pub(crate) async fn get(&self, target: &Target) -> Result<Record, CallError> {
        target.pick(self.store.find(&target.owner).await?)
    }

    /// The link that the sandbox has now, if it has one. Using it keeps nothing awake.
    pub(crate) fn peek(&self, target: &Target) -> Option<crate::link::Link> {
        lock(&self.slots).get(&target.owner)?.link()
    }

    /// Where another replica keeps the sandbox, this one may have to link to it first.
    pub(crate) async fn link_to_running(self: &Arc<Self>, target: &Target) -> Option<crate::link::Link> {
        match self.peek(target) {
            None if self.replicas.has_others() => self.ask(&target.owner, Request::Link).await.ok()?,
            link => link,
        }
    }

    /// Removes the pool and releases the instance, once the drivers have ended. Sandboxes stay as they are.
    pub(crate) async fn shut_down(&self) {
        if self.confirm_instance().await.is_err() {
            return;
        }
        self.empty_pool().await;
        self.runtime.tidy(!self.replicas.is_shared()).await;
        if let Some(instance_lock) = self.instance_lock.as_ref().filter(|_| !self.replicas.has_others()) {
            instance_lock.release(&*self.runtime).await;
        }
    }

    /// Resolves if a service with another database has taken this one's containers.
    pub(crate) async fn displaced(&self) -> Error {
        match &self.instance_lock {
            Some(instance_lock) => instance_lock.lost().await,
            None => std::future::pending().await,
        }
    }

    /// Fails unless the containers are still this service's to change.
    async fn confirm_instance(&self) -> Result<(), CallError> {
        let Some(instance_lock) = &self.instance_lock else { return Ok(()) };
        instance_lock.confirm(&*self.runtime).await
    }

    pub(crate) fn template(&self, name: &str) -> Result<&Template, CallError> {
        self.config.templates.get(name).ok_or_else(|| {
            let offered: Vec<&str> = self.config.templates.keys().map(String::as_str).collect();
            let message = format!(
                "the service's config has no template {name:?}; add it, or choose from: {}",
                offered.join(", ")
            );
            CallError::new(Reason::TemplateNotFound, message)
        })
    }

    fn has_expired(&self, record: &Record) -> bool {
        record.details.expires_at.is_some_and(|end| end.max(self.hold_until) <= clock::now())
    }

    fn linked(&self, target: &Target, purpose: Purpose) -> Option<Lease> {
        let slot = lock(&self.slots).get(&target.owner)?.clone();
        // Work must pass through the driver, which starts the idle clock again.
        let is_ready = |record: &Record| purpose != Purpose::Work || !record.is_awake_only_for_copy();
        slot.lease(purpose, |record| target.accepts(record) && !self.has_expired(record) && is_ready(record))
    }

    async fn ask<T>(
        self: &Arc<Self>,
        owner: &Owner,
        request: impl FnOnce(oneshot::Sender<Result<T, CallError>>) -> Request,
    ) -> Result<T, CallError> {
        let (reply, replied) = oneshot::channel();
        self.send(owner, request(reply));
        replied.await.unwrap_or_else(|_| {
            Err(CallError::new(Reason::Unavailable, "the service is shutting down; try again"))
        })
    }

    /// Sends under the map's lock, under which a driver also leaves, so no request is stranded.
    fn send(self: &Arc<Self>, owner: &Owner, request: Request) {
        let mut slots = lock(&self.slots);
        if slots.get(owner).is_none_or(|slot| slot.requests.is_closed()) {
            let (requests, received) = mpsc::unbounded_channel();
            let slot = Arc::new(Slot::new(requests));
            self.tasks.spawn_uncancelled(driver::drive(self.clone(), owner.clone(), slot.clone(), received));
            slots.insert(owner.clone(), slot);
        }
        let _ = slots[owner].requests.send((request, Span::current()));
    }
}

//! The life of sandboxes, from creation to removal. These terms are used throughout the module:
//!
//! - A *unit* is the runtime's name for one container and its storage. A sandbox has one at a time.
//! - The *guest* is Berth's program inside the container, and a *link* is a connection to it.
//! - A *driver* is the one task that changes a sandbox's state. It ends when it has nothing left to do.
//! - A *slot* is the state that a driver shares with the calls: its request queue and the current link.
//! - A *lease* is one call's use of a running sandbox. The open leases show whether the sandbox is idle.
//! - The *keeper* is the replica that runs a sandbox's timers and takes its outward connections.
//! - *Room* is the share of the tenant's quota and of the host's capacity that a sandbox holds.
//!
//! Calls only send requests to the driver, so a caller who hangs up leaves nothing half made. A call to a
//! running sandbox takes its lease from the slot, and touches neither the driver, the store nor the
//! runtime.

mod admission;
mod copy;
mod driver;
mod filling;
mod host_disk;
mod hosts;
mod images;
mod isolation;
mod loss;
mod metadata;
mod overwrites;
mod pause;
mod pool;
mod reconcile;
mod recover;
mod replicas;
mod restore;
mod slot;
mod spec;
mod templates;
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
use tracing::warn;

use self::{
    admission::StartQueue, driver::Request, host_disk::DiskGauge, pool::Pool, slot::Slot,
    templates::Templates,
};
pub(crate) use self::{
    images::choose as choose_image,
    slot::{Activity, Lease, Purpose},
    spec::{Change, FileSource, SandboxSpec, Target},
};
use crate::clock;
use crate::{
    Error,
    access::Access,
    audit::Audit,
    config::Config,
    domain::{CallError, Owner, Record},
    egress::Egress,
    instance_lock::InstanceLock,
    lock,
    metrics::Metrics,
    replicas::Replicas,
    runtime::Runtime,
    snapshots::Snapshots,
    store::Store,
    tasks::Tasks,
};

/// After a longer downtime than this, the database may be out of date, so timers postpone deletion.
const USUAL_DOWNTIME: Duration = Duration::from_mins(10);

/// The parts of the service that the lifecycle works with.
pub(crate) struct Dependencies {
    pub(crate) config: Arc<Config>,
    pub(crate) store: Store,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) snapshots: Arc<Snapshots>,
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
    /// These begin as the config's, which are not to be used once the service runs.
    templates: Mutex<Arc<Templates>>,
    store: Store,
    replicas: Arc<Replicas>,
    runtime: Arc<dyn Runtime>,
    snapshots: Arc<Snapshots>,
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
    start_queue: StartQueue,
    disk_gauge: DiskGauge,
    /// No timer destroys a sandbox before this time.
    hold_until: SystemTime,
    /// The units that the runtime has and the store does not know. The mutex is held while any of them is
    /// examined.
    unknown_units: tokio::sync::Mutex<BTreeSet<String>>,
}

impl Sandboxes {
    pub(crate) async fn new(dependencies: Dependencies) -> Result<Arc<Self>, CallError> {
        let Dependencies {
            config,
            store,
            replicas,
            runtime,
            snapshots,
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
            start_queue: StartQueue::new(runtime.starts_at_once()),
            templates: Mutex::new(templates::shared(config.templates.clone())),
            slots: Mutex::default(),
            pool: Pool::default(),
            disk_gauge: DiskGauge::default(),
            unknown_units: Default::default(),
            hold_until,
            config,
            store,
            replicas,
            runtime,
            snapshots,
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

    /// Returns the owner's sandbox, and whether this call made it. The sandbox is running, unless its
    /// storage is lost.
    pub(crate) async fn acquire(
        self: &Arc<Self>,
        owner: Owner,
        spec: SandboxSpec,
    ) -> Result<(Record, bool), CallError> {
        let target = Target { owner, id: None };
        match self.lease_from_slot(&target, Purpose::Work) {
            Some(lease) if !spec.narrows(lease.record()) => {
                spec.accepts(lease.record(), &self.template_or_default(lease.record()).image)?;
                Ok((lease.record().clone(), false))
            }
            _ => self.ask(&target.owner, |reply| Request::Acquire(Box::new(spec), reply)).await,
        }
    }

    /// Leases the sandbox, and wakes it first if it is paused or stopped.
    pub(crate) async fn lease(
        self: &Arc<Self>,
        target: &Target,
        purpose: Purpose,
    ) -> Result<Lease, CallError> {
        match self.lease_from_slot(target, purpose) {
            Some(lease) => Ok(lease),
            None => self.ask(&target.owner, |reply| Request::Connect(target.clone(), purpose, reply)).await,
        }
    }

    /// Leases the sandbox in order to wait for a command's end. Returns `None` if it is not running.
    pub(crate) async fn follow(self: &Arc<Self>, target: &Target) -> Result<Option<Lease>, CallError> {
        match self.lease_from_slot(target, Purpose::Follow) {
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
        files: FileSource,
        request_id: String,
    ) -> Result<Record, CallError> {
        self.ask(&target.owner.clone(), |reply| Request::Restore(target, files, request_id, reply)).await
    }

    /// Gives new, empty storage to a sandbox that has lost its own. The flag says whether it had lost it.
    pub(crate) async fn reset(self: &Arc<Self>, target: Target) -> Result<(Record, bool), CallError> {
        self.ask(&target.owner.clone(), |reply| Request::Reset(target, reply)).await
    }

    pub(crate) async fn get(&self, target: &Target) -> Result<Record, CallError> {
        target.pick(self.store.find(&target.owner).await?)
    }

    /// Returns the link that this replica has to the sandbox, if any. Using it does not keep the sandbox
    /// awake.
    pub(crate) fn current_link(&self, target: &Target) -> Option<crate::link::Link> {
        lock(&self.slots).get(&target.owner)?.link()
    }

    /// Returns a link to the sandbox if it is running. If another replica is its keeper, this one may have
    /// to open a link first.
    pub(crate) async fn link_to_running(self: &Arc<Self>, target: &Target) -> Option<crate::link::Link> {
        match self.current_link(target) {
            None if self.replicas.has_others() => self.ask(&target.owner, Request::Link).await.ok()?,
            link => link,
        }
    }

    /// Removes the warm pool and releases the instance lock. Call it after the drivers have ended.
    /// Sandboxes stay as they are.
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

    fn has_expired(&self, record: &Record) -> bool {
        record.details.expires_at.is_some_and(|end| end.max(self.hold_until) <= clock::now())
    }

    /// Leases a running sandbox straight from its slot. Returns `None` if the call must go to the driver.
    fn lease_from_slot(&self, target: &Target, purpose: Purpose) -> Option<Lease> {
        let slot = lock(&self.slots).get(&target.owner)?.clone();
        // If the sandbox is awake only for a copy, work must go to the driver, which restarts the idle
        // clock.
        let is_ready = |record: &Record| purpose != Purpose::Work || !record.is_awake_only_for_copy();
        slot.lease(purpose, |record| target.accepts(record) && !self.has_expired(record) && is_ready(record))
    }

    /// Sends a request to the owner's driver, and waits for the answer.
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

    /// Sends a request to the owner's driver, and starts a driver if there is none. The lock on `slots` is
    /// held meanwhile. A driver takes the same lock to exit, so it cannot exit with a request unread.
    fn send(self: &Arc<Self>, owner: &Owner, request: Request) {
        let mut slots = lock(&self.slots);
        if slots.get(owner).is_none_or(|slot| slot.requests.is_closed()) {
            let (requests, received) = mpsc::unbounded_channel();
            let slot = Arc::new(Slot::new(requests));
            self.tasks.spawn_uncancelled(driver::drive(self.clone(), owner.clone(), slot.clone(), received));
            slots.insert(owner.clone(), slot);
        }
        slots[owner].send(request);
    }
}

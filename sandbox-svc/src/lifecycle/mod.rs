//! The life of sandboxes. One driver task changes each one's state; handlers only send it requests,
//! so a caller who hangs up leaves nothing half made. A call to a running sandbox takes its link
//! from the slot, and touches neither the driver, the store nor the engine.

mod driver;
mod slot;

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
    time::Duration,
};

use berth_proto::{error, v1::Reason};
use tokio::sync::{mpsc, oneshot};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::Status;

pub(crate) use slot::Lease;

use self::{driver::Request, slot::Slot};
use crate::{
    config::{Config, Template},
    lock,
    runtime::Runtime,
    store::{Owner, Record, Store, StoreError},
};

/// The sandbox that a call is for.
#[derive(Clone, Debug)]
pub(crate) struct Target {
    pub(crate) owner: Owner,
    /// If set, no other sandbox of the owner will do.
    pub(crate) id: Option<String>,
}

impl Target {
    fn accepts(&self, record: &Record) -> bool {
        self.id.as_ref().is_none_or(|id| *id == record.id)
    }

    fn pick(&self, found: Option<Record>) -> Result<Record, Status> {
        found.filter(|record| self.accepts(record)).ok_or_else(|| {
            let key = &self.owner.key;
            let message = match self.id {
                Some(_) => {
                    format!("the sandbox of key {key:?} has been destroyed; acquire the key for a new one")
                }
                None => format!(
                    "no sandbox has the key {key:?}; `berth ls` lists them, and `berth exec` makes one"
                ),
            };
            error(Reason::SandboxNotFound, message)
        })
    }
}

/// How to make a sandbox if there is none.
pub(crate) struct Wish {
    pub(crate) template: Option<String>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) abandon_after: Option<Duration>,
}

pub(crate) struct Sandboxes {
    config: Config,
    store: Store,
    runtime: Box<dyn Runtime>,
    /// Only the sandboxes that have a driver: those linked, or with work to do.
    slots: Mutex<HashMap<Owner, Arc<Slot>>>,
    drivers: TaskTracker,
    closing: CancellationToken,
}

impl Sandboxes {
    /// Also resumes, in the background, whatever the last service left half done.
    pub(crate) async fn start(
        config: Config,
        store: Store,
        runtime: Box<dyn Runtime>,
    ) -> Result<Arc<Self>, StoreError> {
        let unfinished = store.needing_attention().await?;
        let (slots, drivers, closing) = Default::default();
        let sandboxes = Arc::new(Self { config, store, runtime, slots, drivers, closing });
        for record in unfinished {
            sandboxes.send(&record.owner, Request::Attend);
        }
        Ok(sandboxes)
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    /// The owner's sandbox, running, and whether this call made it.
    pub(crate) async fn acquire(self: &Arc<Self>, owner: Owner, wish: Wish) -> Result<(Lease, bool), Status> {
        let target = Target { owner, id: None };
        match self.linked(&target) {
            Some(lease) => check_template(lease.record(), &wish).map(|()| (lease, false)),
            None => self.ask(&target.owner, |reply| Request::Acquire(wish, reply)).await,
        }
    }

    /// A link to the sandbox, which is woken if need be.
    pub(crate) async fn lease(self: &Arc<Self>, target: &Target) -> Result<Lease, Status> {
        match self.linked(target) {
            Some(lease) => Ok(lease),
            None => self.ask(&target.owner, |reply| Request::Connect(target.clone(), reply)).await,
        }
    }

    pub(crate) async fn stop(self: &Arc<Self>, target: Target) -> Result<Record, Status> {
        self.ask(&target.owner.clone(), |reply| Request::Stop(target, reply)).await
    }

    pub(crate) async fn destroy(self: &Arc<Self>, target: Target) -> Result<(), Status> {
        self.ask(&target.owner.clone(), |reply| Request::Destroy(target, reply)).await
    }

    pub(crate) async fn get(&self, target: &Target) -> Result<Record, Status> {
        target.pick(self.store.find(&target.owner).await?)
    }

    pub(crate) async fn list(&self, tenant: &str, after: &str, count: u32) -> Result<Vec<Record>, Status> {
        Ok(self.store.list(tenant, after, count).await?)
    }

    /// Why no sandbox can be made from the template now.
    pub(crate) async fn problem_with(&self, template: &Template) -> Option<String> {
        self.runtime.check(template).await.err().map(|problem| problem.to_string())
    }

    /// Lets each driver finish the step that it is in. Sandboxes stay as they are.
    pub(crate) async fn shut_down(&self) {
        self.closing.cancel();
        self.drivers.close();
        self.drivers.wait().await;
        self.runtime.tidy().await;
    }

    fn template(&self, name: &str) -> Result<&Template, Status> {
        self.config.templates.get(name).ok_or_else(|| {
            let offered: Vec<&str> = self.config.templates.keys().map(String::as_str).collect();
            error(
                Reason::TemplateNotFound,
                format!(
                    "the service's config has no template {name:?}; add it, or choose from: {}",
                    offered.join(", ")
                ),
            )
        })
    }

    fn linked(&self, target: &Target) -> Option<Lease> {
        let slot = lock(&self.slots).get(&target.owner)?.clone();
        slot.lease().filter(|lease| target.accepts(lease.record()))
    }

    async fn ask<T>(
        self: &Arc<Self>,
        owner: &Owner,
        request: impl FnOnce(oneshot::Sender<Result<T, Status>>) -> Request,
    ) -> Result<T, Status> {
        let (reply, replied) = oneshot::channel();
        self.send(owner, request(reply));
        replied
            .await
            .unwrap_or_else(|_| Err(error(Reason::Unavailable, "the service is shutting down; try again")))
    }

    /// Sends under the map's lock, under which a driver also leaves, so no request is stranded.
    fn send(self: &Arc<Self>, owner: &Owner, request: Request) {
        let mut slots = lock(&self.slots);
        if slots.get(owner).is_none_or(|slot| slot.requests.is_closed()) {
            let (requests, received) = mpsc::unbounded_channel();
            let slot = Arc::new(Slot::new(requests));
            self.drivers.spawn(driver::drive(self.clone(), owner.clone(), slot.clone(), received));
            slots.insert(owner.clone(), slot);
        }
        let _ = slots[owner].requests.send(request);
    }
}

fn check_template(record: &Record, wish: &Wish) -> Result<(), Status> {
    match &wish.template {
        Some(wanted) if *wanted != record.template => Err(error(
            Reason::TemplateMismatch,
            format!(
                "the sandbox of key {:?} has template {:?}, not {wanted:?}; use another key, or remove it first",
                record.owner.key, record.template
            ),
        )),
        _ => Ok(()),
    }
}

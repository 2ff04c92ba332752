//! The core of the service, which every front door shares. A front door is a protocol that clients speak,
//! such as gRPC. Tokens, quotas, the audit log and each rule about a request are applied here, in one
//! place.
//!
//! A front door calls [`Service::authenticate`], then [`Service::accept`], and then one method of the
//! [`Call`] that it gets. Requests and replies are the plain structs that the `.proto` files describe.

mod admin;
mod backup;
mod call;
mod contexts;
mod erase;
mod files;
mod fork;
mod gauges;
mod lookups;
mod monitor;
mod network;
mod page;
mod processes;
mod replication;
mod sandboxes;
mod slices;
mod snapshots;
mod start;

use std::{net::SocketAddr, sync::Arc};

use berth_proto::v1::Reason;
use tokio_util::task::TaskTracker;

pub(crate) use self::{
    call::{Call, Caller},
    start::{Persistent, Startup},
};
use crate::{
    Config, Error,
    access::{Access, Tenant},
    audit::Audit,
    budget::Budget,
    commands::Commands,
    domain::CallError,
    egress::Egress,
    lifecycle::Sandboxes,
    metrics::Metrics,
    previews::Previews,
    replicas::Replicas,
    reserve::{Disks, Reserve},
    runtime::Runtime,
    snapshots::Snapshots,
    store::Store,
    tasks::Tasks,
};

type CallResult<T> = Result<T, CallError>;

/// The parts of a running service. Each part holds only the others that it needs.
pub(crate) struct Service {
    config: Arc<Config>,
    /// The instance's name and the digest of its keys, which a backup notes.
    identity: (String, String),
    store: Store,
    replicas: Arc<Replicas>,
    runtime: Arc<dyn Runtime>,
    access: Arc<Access>,
    egress: Arc<Egress>,
    audit: Arc<Audit>,
    sandboxes: Arc<Sandboxes>,
    snapshots: Arc<Snapshots>,
    commands: Arc<Commands>,
    previews: Arc<Previews>,
    budget: Arc<Budget>,
    metrics: Arc<Metrics>,
    disks: Disks,
    /// The disk space that is held in reserve. A throwaway service has none, since it stores nothing.
    reserve: Option<Arc<Reserve>>,
    tasks: Tasks,
    /// The open calls. The tracker is closed while the service drains.
    calls: TaskTracker,
}

impl Service {
    /// Finds the caller who has this secret. An admin may name a tenant to act in, by name or by id.
    pub(crate) fn authenticate(
        &self,
        secret: &str,
        tenant_name: Option<&str>,
        tenant_id: Option<&str>,
    ) -> Result<Caller, CallError> {
        let grant = self
            .access
            .grant(secret)
            .ok_or_else(|| unauthenticated("the service does not accept this token"))?;
        self.access.check(&grant)?;
        let tenant = self.access.acting_tenant(&grant, tenant_name, tenant_id)?;
        Ok(Caller { grant, tenant })
    }

    /// Counts one call toward the tenant's request rate.
    pub(crate) async fn admit_call(&self, tenant: &Tenant) -> Result<(), CallError> {
        self.access.admit_call(tenant).await
    }

    pub(crate) fn accept(self: &Arc<Self>, caller: Caller, peer: Option<SocketAddr>) -> Call {
        let Caller { grant, tenant } = caller;
        Call { service: self.clone(), grant, tenant, peer, _open: self.calls.token() }
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    pub(crate) fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    pub(crate) fn metrics(&self) -> &Metrics {
        &self.metrics
    }

    pub(crate) fn replicas(&self) -> &Replicas {
        &self.replicas
    }

    pub(crate) fn tasks(&self) -> &Tasks {
        &self.tasks
    }

    /// Puts the templates and the volumes of `config` in force.
    pub(crate) async fn replace_templates(&self, config: Config) -> Result<(), CallError> {
        self.sandboxes.replace_templates(config.templates).await
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.calls.is_closed()
    }

    /// Refuses new work from now on, and waits for the open calls.
    pub(crate) async fn drain(&self) {
        self.calls.close();
        self.calls.wait().await;
    }

    /// Lets each sandbox's driver finish the step that it is in, and removes the warm pool.
    pub(crate) async fn shut_down(&self) {
        self.tasks.shut_down().await;
        self.sandboxes.shut_down().await;
    }

    /// Moves the latest audit records to the database. What fails here is still in the journal.
    pub(crate) async fn flush_audit(&self) {
        let _ = self.audit.flush().await;
    }

    /// Resolves if other services have taken over this one's work. This service must then do nothing more,
    /// not even clean up.
    pub(crate) async fn displaced(&self) -> Error {
        tokio::select! {
            conflict = self.sandboxes.displaced() => conflict,
            () = self.replicas.lost() => {
                Error("this replica has lost its session with the database; start it again".into())
            }
        }
    }
}

pub(crate) fn unauthenticated(cause: &str) -> CallError {
    let remedy = "set BERTH_TOKEN to one from `berth token create`, or to the content of the `token` file in the service's data folder";
    CallError::new(Reason::Unauthenticated, format!("{cause}; {remedy}"))
}

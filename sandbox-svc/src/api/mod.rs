//! The public gRPC services.

mod admin;
mod call;
pub(crate) mod check;
mod files;
mod gate;
mod metered;
mod metrics;
mod monitor;
mod network;
mod page;
mod processes;
mod sandboxes;
mod slices;
mod snapshots;

use std::sync::Arc;

use berth_proto::{error, v1::Reason};
use tokio_util::task::TaskTracker;
use tonic::{Request, Response, Status};

pub(crate) use gate::Gate;
pub(crate) use metered::Metered;
pub(crate) use metrics::serve_metrics;

use self::{call::Call, gate::Caller};
use crate::{
    audit::Audit,
    commands::Commands,
    lifecycle::Sandboxes,
    network::Previews,
    reserve::{Disks, Reserve},
    snapshots::Snapshots,
};

type Reply<T> = Result<Response<T>, Status>;

#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) snapshots: Arc<Snapshots>,
    pub(crate) commands: Arc<Commands>,
    pub(crate) audit: Arc<Audit>,
    pub(crate) previews: Arc<Previews>,
    pub(crate) disks: Arc<Disks>,
    /// A throwaway service has none.
    pub(crate) reserve: Option<Arc<Reserve>>,
    /// Closed while draining.
    pub(crate) calls: TaskTracker,
}

impl Api {
    /// Refuses new work, and waits for the open calls.
    pub(crate) async fn drain(&self) {
        self.calls.close();
        self.calls.wait().await;
    }

    /// Accepts a call that begins new work.
    fn begin<T>(&self, request: Request<T>) -> Result<(Call, T), Status> {
        if self.calls.is_closed() {
            return Err(shutting_down());
        }
        self.resume(request)
    }

    /// Accepts a call that work under way may need in order to finish, even while draining.
    fn resume<T>(&self, request: Request<T>) -> Result<(Call, T), Status> {
        let peer = request.remote_addr();
        let (_, mut extensions, message) = request.into_parts();
        let caller = extensions.remove::<Caller>();
        let Caller { grant, tenant } =
            caller.ok_or_else(|| gate::refusal("the call was not authenticated"))?;
        let (sandboxes, audit) = (self.sandboxes.clone(), self.audit.clone());
        Ok((Call { sandboxes, audit, grant, tenant, peer, _open: self.calls.token() }, message))
    }
}

fn shutting_down() -> Status {
    error(Reason::Unavailable, "the service is shutting down; try again when it is back")
}

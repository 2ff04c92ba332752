//! The public gRPC services.

pub(crate) mod auth;
mod call;
pub(crate) mod check;
mod files;
mod processes;
mod sandboxes;

use std::sync::Arc;

use berth_proto::{error, v1::Reason};
use futures_util::stream::BoxStream;
use tokio_util::task::TaskTracker;
use tonic::{Request, Response, Status};

use self::{auth::Caller, call::Call};
use crate::lifecycle::Sandboxes;

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

#[derive(Clone)]
pub(crate) struct Api {
    sandboxes: Arc<Sandboxes>,
    /// Closed while draining.
    calls: TaskTracker,
}

impl Api {
    pub(crate) fn new(sandboxes: Arc<Sandboxes>) -> Self {
        Self { sandboxes, calls: TaskTracker::new() }
    }

    /// Refuses new work, and waits for the open calls.
    pub(crate) async fn drain(&self) {
        self.calls.close();
        self.calls.wait().await;
    }

    /// Accepts a call that begins new work.
    fn begin<T>(&self, request: Request<T>) -> Result<(Call, T), Status> {
        if self.calls.is_closed() {
            return Err(error(
                Reason::Unavailable,
                "the service is shutting down; try again when it is back",
            ));
        }
        self.resume(request)
    }

    /// Accepts a call that work under way may need in order to finish, even while draining.
    fn resume<T>(&self, request: Request<T>) -> Result<(Call, T), Status> {
        let (_, mut extensions, message) = request.into_parts();
        let caller =
            extensions.remove::<Caller>().ok_or_else(|| auth::refusal("the call was not authenticated"))?;
        Ok((Call::new(self.sandboxes.clone(), caller, self.calls.token()), message))
    }
}

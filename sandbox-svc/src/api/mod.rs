//! The gRPC front door. It authenticates and meters each call, and passes it to the [`Service`].

mod gate;
mod metered;
mod metrics;
mod routes;
mod services;
mod status;

use std::sync::Arc;

use tonic::{Request, Status};

pub(crate) use self::{metrics::serve_metrics, routes::routes};
use crate::{
    domain::CallError,
    service::{Call, Caller, Service, unauthenticated},
};

struct Api {
    service: Arc<Service>,
}

impl Api {
    /// Accepts a call that begins new work, unless the service is draining.
    fn begin<T>(&self, request: Request<T>) -> Result<(Call, T), Status> {
        if self.service.is_draining() {
            return Err(CallError::shutting_down().into());
        }
        self.continue_work(request)
    }

    /// Accepts a call that work under way may need in order to finish, even while the service drains.
    fn continue_work<T>(&self, request: Request<T>) -> Result<(Call, T), Status> {
        let peer = request.remote_addr();
        let (_, mut extensions, message) = request.into_parts();
        let caller =
            extensions.remove::<Caller>().ok_or_else(|| unauthenticated("the call was not authenticated"))?;
        Ok((self.service.accept(caller, peer), message))
    }
}

//! The gRPC services that the guest offers on a link. The service has already checked each request.

mod entries;
mod files;
mod guest;
mod once;
mod owner;
pub(crate) mod paths;
mod processes;
mod pump;
mod readiness;
mod snapshot;
mod transfer;
mod tunnel;

use std::{convert::Infallible, sync::Arc};

use berth_proto::{
    guest::guest_service_server::GuestServiceServer,
    limits::MESSAGE_BYTES,
    sandbox::GuestSettings,
    v1::{
        file_service_server::{self, FileServiceServer},
        process_service_server::{self, ProcessServiceServer},
    },
};
use futures_util::stream::BoxStream;
use hyper::body::Incoming;
use tokio::sync::{Notify, OnceCell};
use tonic::{Response, Status, body::Body, codegen::Service};

pub(crate) use self::tunnel::Tunnels;
use crate::{
    budget::Budget,
    disk::DiskWatch,
    ledger::Ledger,
    process::Processes,
    root::{ImageChanges, Saver},
    user::UserThreads,
    watch::Watches,
};

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

/// The parts of the guest that its calls work with.
pub(crate) struct Parts {
    pub(crate) settings: GuestSettings,
    pub(crate) processes: Arc<Processes>,
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) threads: UserThreads,
    pub(crate) disk: DiskWatch,
    pub(crate) tunnels: Tunnels,
    pub(crate) budget: Budget,
    pub(crate) changes: Option<Arc<ImageChanges>>,
    pub(crate) saver: Option<Arc<Saver>>,
}

#[derive(Clone)]
pub(crate) struct Api {
    parts: Arc<Parts>,
    once: Arc<once::Once>,
    watches: Arc<Watches>,
    /// This is set once the guest has got ready for commands.
    begun: Arc<OnceCell<()>>,
    /// This tells the guest to start afresh.
    pub(crate) restart: Arc<Notify>,
}

impl std::ops::Deref for Api {
    type Target = Parts;

    fn deref(&self) -> &Parts {
        &self.parts
    }
}

impl Api {
    pub(crate) fn new(parts: Parts) -> Self {
        Self {
            once: Arc::new(once::Once::new(parts.ledger.clone())),
            parts: Arc::new(parts),
            watches: Arc::default(),
            begun: Arc::default(),
            restart: Arc::default(),
        }
    }

    pub(crate) async fn route(
        self,
        request: http::Request<Incoming>,
    ) -> Result<http::Response<Body>, Infallible> {
        let parts = self.parts.clone();
        Ok(parts.budget.serve(request, |request| self.dispatch(request)).await)
    }

    async fn dispatch(self, request: http::Request<Body>) -> http::Response<Body> {
        let call = match request.uri().path().split('/').nth(1) {
            Some(process_service_server::SERVICE_NAME) => {
                ProcessServiceServer::new(self).max_decoding_message_size(MESSAGE_BYTES).call(request)
            }
            Some(file_service_server::SERVICE_NAME) => {
                self.processes.clock.touch();
                FileServiceServer::new(self).max_decoding_message_size(MESSAGE_BYTES).call(request)
            }
            _ => GuestServiceServer::new(self).max_decoding_message_size(MESSAGE_BYTES).call(request),
        };
        let Ok(response) = call.await;
        response
    }
}

//! The gRPC services that the guest offers on a link. The service has already checked each request.

mod files;
mod guest;
mod once;
mod owner;
pub(crate) mod paths;
mod processes;
mod pump;
mod snapshot;
mod transfer;
mod tunnel;

use std::{convert::Infallible, sync::Arc};

use berth_proto::{
    guest::guest_service_server::GuestServiceServer,
    limits::MESSAGE_BYTES,
    v1::{
        file_service_server::{self, FileServiceServer},
        process_service_server::{self, ProcessServiceServer},
    },
};
use futures_util::stream::BoxStream;
use hyper::body::Incoming;
use tonic::{Response, Status, body::Body, codegen::Service};

pub(crate) use self::tunnel::Tunnels;
use crate::{budget::Budget, disk::DiskWatch, ledger::Ledger, process::Processes, user::UserThreads};

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) processes: Arc<Processes>,
    ledger: Arc<Ledger>,
    once: Arc<once::Once>,
    threads: UserThreads,
    disk: DiskWatch,
    tunnels: Arc<Tunnels>,
    budget: Arc<Budget>,
}

impl Api {
    pub(crate) fn new(
        processes: Arc<Processes>,
        ledger: Arc<Ledger>,
        threads: UserThreads,
        disk: DiskWatch,
        tunnels: Tunnels,
        budget: Budget,
    ) -> Self {
        Self {
            processes,
            ledger: ledger.clone(),
            once: Arc::new(once::Once::new(ledger)),
            threads,
            disk,
            tunnels: Arc::new(tunnels),
            budget: Arc::new(budget),
        }
    }

    pub(crate) async fn route(
        self,
        request: http::Request<Incoming>,
    ) -> Result<http::Response<Body>, Infallible> {
        let budget = self.budget.clone();
        Ok(budget.serve(request, |request| self.dispatch(request)).await)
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

//! The front door for E2B's SDKs, at the same address as the gRPC API. It only translates: each request becomes
//! calls to the [`Service`], with the caller's own token.
//!
//! E2B has three HTTP APIs. Its *control plane* makes and ends sandboxes. *envd* runs commands and works on files,
//! mostly through Connect RPC. Its *interpreter* runs cells. Any other port of a sandbox is reached by host name.

mod access;
mod connect;
mod errors;
mod exchange;
mod files;
mod filesystem;
mod interpreter;
mod listing;
mod network;
mod ports;
mod processes;
mod routes;
mod sandboxes;
mod settings;
mod snapshots;

use std::{sync::Arc, time::Instant};

use berth_proto::v1::Reason;
use futures_util::{StreamExt, stream};
use http::Request;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use tokio::sync::Semaphore;

use self::{
    access::Address,
    errors::Surface,
    exchange::{Exchange, Reply},
    routes::Route,
};
pub use self::{access::e2b_variables, routes::e2b_routes};
use crate::{
    RequestBody,
    budget::{Account, LimitReached, Meter},
    domain::{CallError, Label},
    service::Service,
    transport::{self, Connection},
};

type Result<T, E = CallError> = std::result::Result<T, E>;

pub(crate) struct Door {
    service: Arc<Service>,
    /// Whether the service itself speaks TLS.
    is_secure: bool,
    /// Only one signed URL at a time is compared with every sandbox, since anyone can ask for that.
    signature_search: Semaphore,
}

impl Door {
    pub(crate) fn new(service: Arc<Service>, is_secure: bool) -> Arc<Self> {
        Arc::new(Self { service, is_secure, signature_search: Semaphore::new(1) })
    }

    pub(crate) async fn answer(self: Arc<Self>, request: Request<RequestBody>) -> Reply {
        let address = Address::of(&request);
        if let Some(port) = address.other_port() {
            return self
                .forward(request, &address, port)
                .await
                .unwrap_or_else(|error| Surface::Port.reply(&error));
        }
        let Some((route, parameter)) = routes::find(request.method(), request.uri().path()) else {
            let message = format!(
                "there is no {} {:.200} here; this address serves Berth's gRPC API, and E2B's SDKs",
                request.method(),
                request.uri().path()
            );
            return Surface::Control.reply(&CallError::new(Reason::FileNotFound, message));
        };
        let began = Instant::now();
        let served = self.serve(route, parameter, address, request).await;
        let result = served.as_ref().map_or_else(|error| error.reason().label(), |_| "ok".into());
        self.service.metrics().call(route.name, result, began.elapsed());
        served.unwrap_or_else(|error| route.surface.reply(&error))
    }

    async fn serve(
        &self,
        route: &Route,
        parameter: String,
        address: Address,
        request: Request<RequestBody>,
    ) -> Result<Reply> {
        let (head, body) = request.into_parts();
        let (caller, sandbox_id) = self.identify(route.credential, &head, &address).await?;
        let connection = head.extensions.get::<Arc<Connection>>().cloned();
        connection.iter().for_each(|connection| connection.note_authenticated());
        if self.service.is_draining() {
            return Err(CallError::shutting_down());
        }
        self.service.admit_call(&caller.tenant).await?;
        let peer = connection.map(|connection| connection.peer);
        let sandbox = match &sandbox_id {
            Some(id) => Some(settings::find(self.service.accept(caller.clone(), peer), id).await?),
            None => None,
        };
        let key = sandbox.as_ref().map(|found| found.sandbox.key.clone()).unwrap_or_default();
        let account = Arc::new(Account { tenant: caller.tenant.id.clone(), key });
        let call = self.service.budget().open_call(&account).map_err(LimitReached::into_rate_limited)?;
        let meter = Meter::new(call, account, transport::call_canceller());
        let grant = caller.grant.clone();
        let exchange = Exchange {
            service: self.service.clone(),
            caller,
            peer,
            meter: meter.clone(),
            head,
            parameter,
            sandbox,
        };
        let handling = async {
            if let Some(found) = &exchange.sandbox {
                sandboxes::resume_for_traffic(&|| exchange.call(), found).await?;
            }
            (route.handler)(exchange, body).await
        };
        let reply = tokio::select! {
            biased;
            refusal = grant.ended() => return Err(refusal),
            reply = meter.scope(handling) => reply?,
        };
        Ok(reply.map(|body| {
            if http_body::Body::size_hint(&body).exact().is_some() {
                return body;
            }
            // A stream lasts no longer than its token. The error keeps a cut one from looking whole.
            let ended = grant.clone();
            let frames = BodyStream::new(body).take_until(async move { ended.ended().await });
            let refusal = stream::once(async move { grant.check().err() });
            let refusal = refusal.filter_map(async |refusal| refusal.map(|refusal| Err(refusal.into())));
            StreamBody::new(frames.chain(refusal)).boxed_unsync()
        }))
    }
}

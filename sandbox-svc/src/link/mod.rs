//! The service's end of a link: one HTTP/2 connection to a guest, which is not trusted.

mod bounded;
mod guest;
mod metered;
mod streams;
mod tunnel;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    task::{Context, Poll},
    time::Duration,
};

use berth_proto::{
    error,
    guest::{HelloRequest, HelloResponse},
    limits, reason_of,
    v1::Reason,
};
use futures_util::Stream;
use http::uri::PathAndQuery;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use prost::Message;
use tokio::{sync::Semaphore, time::timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::{
    Code, Request, Status, Streaming,
    body::Body,
    client::Grpc,
    codegen::{BoxFuture, Service},
};

pub(crate) use self::{
    bounded::{Bounds, count_fields},
    streams::{Chunks, GUEST_PATIENCE, Replies, UNLIMITED, at_most, within},
    tunnel::Tunnel,
};

use self::bounded::BoundedCodec;
use crate::{budget::Meter, runtime};

const HELLO_TIMEOUT: Duration = Duration::from_secs(20);
/// A guest that is silent for this long is pinged. These pings are most of what an idle sandbox costs.
const PING_AFTER: Duration = Duration::from_secs(15);
const PING_PATIENCE: Duration = Duration::from_secs(10);
/// Requests this large go one at a time, as the guest holds each in the sandbox's own memory.
const LARGE_REQUEST_BYTES: usize = 1 << 20;

/// A method of the guest.
#[derive(Clone, Copy)]
pub(crate) struct Method {
    pub(crate) path: &'static str,
    /// What the guest must have listed in its hello.
    pub(crate) capability: &'static str,
    pub(crate) bounds: Bounds,
}

/// Closed when the last clone is dropped.
#[derive(Clone)]
pub(crate) struct Link(Arc<Shared>);

struct Shared {
    transport: Transport,
    greeting: HelloResponse,
    closed: CancellationToken,
    retired: AtomicBool,
    large_requests: Semaphore,
    /// The generation of the secrets whose variables the guest is known to have.
    secrets_told: AtomicU64,
    _close_on_drop: DropGuard,
}

impl Link {
    pub(crate) async fn open(stream: Box<dyn runtime::Stream>, hello: HelloRequest) -> Result<Self, Status> {
        let closed = CancellationToken::new();
        let guard = closed.clone().drop_guard();
        let greeted = async {
            let transport = Transport::start(stream, closed.clone()).await?;
            let (path, codec) =
                (PathAndQuery::from_static(guest::HELLO.path), BoundedCodec::new(guest::HELLO.bounds));
            let reply =
                transport.grpc(guest::HELLO.bounds, None).unary(Request::new(hello), path, codec).await?;
            Ok::<_, Status>((transport, reply.into_inner()))
        };
        let greeted =
            timeout(HELLO_TIMEOUT, greeted).await.unwrap_or_else(|_| Err(Status::unknown("it timed out")));
        let (transport, greeting) = greeted.map_err(|status| {
            error(
                Reason::SandboxFailed,
                format!("the sandbox's guest did not become ready ({}); try again", status.message()),
            )
        })?;
        let (retired, large_requests) = (AtomicBool::new(false), Semaphore::new(1));
        Ok(Self(Arc::new(Shared {
            transport,
            greeting,
            closed,
            retired,
            large_requests,
            secrets_told: AtomicU64::new(0),
            _close_on_drop: guard,
        })))
    }

    pub(crate) fn greeting(&self) -> &HelloResponse {
        &self.0.greeting
    }

    pub(crate) fn secrets_told(&self) -> &AtomicU64 {
        &self.0.secrets_told
    }

    /// Cuts its calls, which their clients then repeat on a new link.
    pub(crate) fn close(&self) {
        self.0.closed.cancel();
    }

    pub(crate) fn is_open(&self) -> bool {
        !self.0.closed.is_cancelled()
    }

    pub(crate) async fn closed(&self) {
        self.0.closed.cancelled().await;
    }

    /// Says that the sandbox is being stopped, so that calls which the stop cuts are not retried.
    pub(crate) fn retire(&self) {
        self.0.retired.store(true, Ordering::Relaxed);
    }

    pub(crate) async fn unary<Q, R>(&self, method: Method, request: Q) -> Result<R, Status>
    where
        Q: Message + 'static,
        R: Message + Default + 'static,
    {
        let _turn = if request.encoded_len() > LARGE_REQUEST_BYTES {
            self.0.large_requests.acquire().await.ok()
        } else {
            None
        };
        self.upload(method, tokio_stream::once(request)).await
    }

    async fn upload<Q, R>(
        &self,
        method: Method,
        requests: impl Stream<Item = Q> + Send + 'static,
    ) -> Result<R, Status>
    where
        Q: Message + 'static,
        R: Message + Default + 'static,
    {
        let (mut grpc, path) = self.prepare(method, Meter::current())?;
        let reply =
            grpc.client_streaming(Request::new(requests), path, BoundedCodec::new(method.bounds)).await;
        reply.map(tonic::Response::into_inner).map_err(|status| self.vet(&status))
    }

    /// Errors of the returned stream must go through [`Self::vet`].
    async fn download<Q, R>(&self, method: Method, request: Q) -> Result<Streaming<R>, Status>
    where
        Q: Message + 'static,
        R: Message + Default + 'static,
    {
        let (mut grpc, path) = self.prepare(method, None)?;
        let reply =
            grpc.server_streaming(Request::new(request), path, BoundedCodec::new(method.bounds)).await;
        reply.map(tonic::Response::into_inner).map_err(|status| self.vet(&status))
    }

    /// A single reply is charged to `meter`. Whoever reads a stream has a share for it already.
    fn prepare(
        &self,
        method: Method,
        meter: Option<Arc<Meter>>,
    ) -> Result<(Grpc<Transport>, PathAndQuery), Status> {
        if !self.0.greeting.capabilities.iter().any(|listed| listed == method.capability) {
            return Err(outdated());
        }
        Ok((self.0.transport.grpc(method.bounds, meter), PathAndQuery::from_static(method.path)))
    }

    /// Makes a guest's or the transport's status fit to pass on.
    fn vet(&self, status: &Status) -> Status {
        vet(status, self.0.retired.load(Ordering::Relaxed))
    }
}

fn vet(status: &Status, retired: bool) -> Status {
    use Reason::*;
    match (reason_of(status), status.code()) {
        // Only the service may say these. From a guest they could mislead a client into giving up its token or its sandbox.
        (
            Some(
                Unauthenticated | InvalidKey | SandboxNotFound | TemplateNotFound | TemplateMismatch
                | ImageNotFound | RuntimeUnavailable | Forbidden | RateLimited | QuotaExceeded | HostFull
                | TenantNotFound | TenantNotEmpty | TokenNotFound | SandboxExists | SnapshotNotFound
                | SnapshotDamaged,
            ),
            _,
        )
        | (None, Code::OutOfRange) => misbehaved("an answer that is not allowed"),
        (None, Code::Unimplemented) => outdated(),
        (None | Some(Unavailable), _) if retired => {
            error(SandboxStopped, "the sandbox was stopped or destroyed during the call")
        }
        (None, _) => error(Unavailable, "the link to the sandbox was cut; repeat the request"),
        (Some(reason), _) => error(reason, status.message()),
    }
}

pub(crate) fn misbehaved(what: &str) -> Status {
    error(Reason::SandboxFailed, format!("the sandbox's guest sent {what}; stop the sandbox to restart it"))
}

fn outdated() -> Status {
    error(
        Reason::Unsupported,
        "this sandbox's guest is older than that feature; stop the sandbox to renew it",
    )
}

/// The connection as a service, with no queue or task in between.
#[derive(Clone)]
struct Transport {
    sender: http2::SendRequest<Body>,
    /// Whom the reply is charged to, and how large it may be.
    charge: Option<(Arc<Meter>, usize)>,
}

impl Transport {
    async fn start(stream: Box<dyn runtime::Stream>, closed: CancellationToken) -> Result<Self, Status> {
        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_AFTER)
            .keep_alive_timeout(PING_PATIENCE)
            .initial_stream_window_size(limits::STREAM_WINDOW)
            .initial_connection_window_size(limits::CONNECTION_WINDOW)
            .max_frame_size(limits::FRAME_BYTES)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(|cause| Status::unknown(cause.to_string()))?;
        // Boxed, because the compiler cannot otherwise prove the task below to be `Send`.
        let connection: BoxFuture<(), hyper::Error> = Box::pin(connection);
        tokio::spawn(async move {
            closed.run_until_cancelled(connection).await;
            closed.cancel();
        });
        Ok(Self { sender, charge: None })
    }

    fn grpc(&self, bounds: Bounds, meter: Option<Arc<Meter>>) -> Grpc<Self> {
        let transport =
            Self { sender: self.sender.clone(), charge: meter.map(|meter| (meter, bounds.bytes)) };
        Grpc::with_origin(transport, http::Uri::from_static("http://guest"))
            .max_decoding_message_size(bounds.bytes)
    }
}

impl Service<http::Request<Body>> for Transport {
    type Response = http::Response<Body>;
    type Error = hyper::Error;
    type Future = BoxFuture<Self::Response, Self::Error>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.sender.poll_ready(context)
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let responding = self.sender.send_request(request);
        let charge = self.charge.take();
        Box::pin(async move {
            let response = responding.await?.map(Body::new);
            Ok(match charge {
                Some((meter, most)) => response.map(|body| metered::charged(body, meter, most)),
                None => response,
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_cannot_speak_for_the_service() {
        let vetted = |status: Status, retired| reason_of(&vet(&status, retired)).unwrap();
        assert_eq!(vetted(error(Reason::Unauthenticated, "log in at ..."), false), Reason::SandboxFailed);
        assert_eq!(vetted(error(Reason::SandboxNotFound, ""), false), Reason::SandboxFailed);
        assert_eq!(vetted(Status::unauthenticated(""), false), Reason::Unavailable);
        assert_eq!(vetted(Status::unknown("broken pipe"), true), Reason::SandboxStopped);
        assert_eq!(vetted(error(Reason::NoMatch, ""), true), Reason::NoMatch);
    }
}

//! The gRPC client for a guest, over one HTTP/2 connection.
//!
//! The guest is not trusted. Its replies are decoded within bounds, and its errors are checked and
//! turned into the service's own here, so that no other layer meets a gRPC status.

mod bounded;
mod errors;
mod metered;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll},
    time::Duration,
};

use berth_proto::limits;
use futures_util::{Stream, StreamExt, TryStreamExt, future::BoxFuture, stream::BoxStream};
use http::uri::PathAndQuery;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use prost::Message;
use tokio_util::sync::CancellationToken;
use tonic::{
    Request, Status,
    body::Body,
    client::Grpc,
    codegen::{Service, StdError},
};

use self::bounded::BoundedCodec;
pub(crate) use self::{
    bounded::{Bounds, count_fields},
    errors::{misbehaved, outdated},
};
use crate::{budget::Meter, domain::CallError, runtime};

/// A guest that is silent for this long is pinged. These pings are most of what an idle sandbox costs.
const PING_AFTER: Duration = Duration::from_secs(15);
const PING_TIMEOUT: Duration = Duration::from_secs(10);

/// A method of the guest.
#[derive(Clone, Copy)]
pub(crate) struct Method {
    pub(crate) path: &'static str,
    /// The capability that the guest must have listed in its hello for this method to be called.
    pub(crate) capability: &'static str,
    pub(crate) bounds: Bounds,
}

impl Method {
    /// Returns the method for a request that may have a field which came with cells. An older guest would ignore it.
    pub(crate) fn for_cells(self, has_field: bool) -> Self {
        if has_field { Self { capability: berth_proto::sandbox::capability::CELLS, ..self } } else { self }
    }

    /// Returns the method for a request that names `user`. An older guest would act as its own user instead.
    pub(crate) fn for_user(self, user: &str) -> Self {
        if user.is_empty() {
            self
        } else {
            Self { capability: berth_proto::sandbox::capability::USERS, ..self }
        }
    }
}

/// How the requests of a call travel.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sending {
    /// The one request also ends the stream, which saves a write here and a wake-up in the guest.
    Whole,
    Streamed,
}

#[derive(Clone)]
pub(crate) struct Channel {
    sender: http2::SendRequest<Body>,
    is_retired: Arc<AtomicBool>,
}

impl Channel {
    /// Cancelling `closed` ends the connection, and the end of the connection cancels `closed`.
    pub(crate) async fn open(
        stream: Box<dyn runtime::Stream>,
        closed: CancellationToken,
    ) -> hyper::Result<Self> {
        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_AFTER)
            .keep_alive_timeout(PING_TIMEOUT)
            .initial_stream_window_size(limits::STREAM_WINDOW)
            .initial_connection_window_size(limits::CONNECTION_WINDOW)
            .max_frame_size(limits::FRAME_BYTES)
            .handshake(TokioIo::new(stream))
            .await?;
        // The future is boxed because the compiler cannot otherwise prove the task below to be `Send`.
        let connection: BoxFuture<hyper::Result<()>> = Box::pin(connection);
        tokio::spawn(async move {
            closed.run_until_cancelled(connection).await;
            closed.cancel();
        });
        Ok(Self { sender, is_retired: Arc::default() })
    }

    /// Says that the sandbox is being stopped, so that calls which the stop cuts are not retried.
    pub(crate) fn retire(&self) {
        self.is_retired.store(true, Ordering::Relaxed);
    }

    /// Makes the first call of a connection. An error is the bare cause, for the caller to explain.
    pub(crate) async fn greet<Q, R>(&self, method: Method, request: Q) -> Result<R, String>
    where
        Q: Message + 'static,
        R: Message + Default + 'static,
    {
        let reply = self.try_call(method, tokio_stream::once(request), Sending::Whole, None).await;
        reply.map_err(|status| status.message().into())
    }

    /// Makes a call that has one reply, which is charged to `meter`.
    pub(crate) async fn call<Q, R>(
        &self,
        method: Method,
        requests: impl Stream<Item = Q> + Send + 'static,
        sending: Sending,
        meter: Option<Arc<Meter>>,
    ) -> Result<R, CallError>
    where
        Q: Message + 'static,
        R: Message + Default + 'static,
    {
        self.try_call(method, requests, sending, meter).await.map_err(|status| self.translate(&status))
    }

    /// Makes a call that has a stream of replies. Whoever reads those has a share of the budget already.
    pub(crate) async fn stream<Q, R>(
        &self,
        method: Method,
        requests: impl Stream<Item = Q> + Send + 'static,
    ) -> Result<BoxStream<'static, Result<R, CallError>>, CallError>
    where
        Q: Message + 'static,
        R: Message + Default + 'static,
    {
        let path = PathAndQuery::from_static(method.path);
        let mut client = self.client(method.bounds, Sending::Streamed, None);
        let response = client.streaming(Request::new(requests), path, BoundedCodec::new(method.bounds)).await;
        let replies = response.map_err(|status| self.translate(&status))?.into_inner();
        let channel = self.clone();
        Ok(replies.map_err(move |status| channel.translate(&status)).boxed())
    }

    async fn try_call<Q, R>(
        &self,
        method: Method,
        requests: impl Stream<Item = Q> + Send + 'static,
        sending: Sending,
        meter: Option<Arc<Meter>>,
    ) -> Result<R, Status>
    where
        Q: Message + 'static,
        R: Message + Default + 'static,
    {
        let path = PathAndQuery::from_static(method.path);
        let mut client = self.client(method.bounds, sending, meter);
        let response =
            client.client_streaming(Request::new(requests), path, BoundedCodec::new(method.bounds));
        Ok(response.await?.into_inner())
    }

    fn client(&self, bounds: Bounds, sending: Sending, meter: Option<Arc<Meter>>) -> Grpc<OneCall> {
        let call = OneCall { sender: self.sender.clone(), sending, meter, reply_limit: bounds.bytes };
        Grpc::with_origin(call, http::Uri::from_static("http://guest"))
            .max_decoding_message_size(bounds.bytes)
    }

    fn translate(&self, status: &Status) -> CallError {
        errors::translate(status, self.is_retired.load(Ordering::Relaxed))
    }
}

/// The connection as tonic's client needs it for one call, with no queue or task in between.
struct OneCall {
    sender: http2::SendRequest<Body>,
    sending: Sending,
    meter: Option<Arc<Meter>>,
    reply_limit: usize,
}

impl Service<http::Request<Body>> for OneCall {
    type Response = http::Response<Body>;
    type Error = StdError;
    type Future = BoxFuture<'static, Result<Self::Response, StdError>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.sender.poll_ready(context).map_err(Into::into)
    }

    fn call(&mut self, mut request: http::Request<Body>) -> Self::Future {
        let mut sender = self.sender.clone();
        let sending = self.sending;
        let meter = self.meter.take();
        let reply_limit = self.reply_limit;
        Box::pin(async move {
            if sending == Sending::Whole {
                let whole = request.body_mut().collect().await?.to_bytes();
                *request.body_mut() = Body::new(Full::new(whole));
            }
            let response = sender.send_request(request).await?.map(Body::new);
            Ok(match meter {
                Some(meter) => response.map(|body| metered::charged(body, meter, reply_limit)),
                None => response,
            })
        })
    }
}

//! The service's end of a link, which is the one connection to a sandbox's guest. The guest is Berth's
//! program inside the container. Commands, files and network traffic all travel over the link.

mod guest;
mod streams;
mod tunnel;

use std::{
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use berth_proto::{
    guest::{HelloRequest, HelloResponse},
    v1::Reason,
};
use futures_util::Stream;
use prost::Message;
use tokio::{sync::Semaphore, time::timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

pub(crate) use self::{
    streams::{Chunks, GUEST_TIMEOUT, Replies, UNLIMITED, at_most, holding, within},
    tunnel::Tunnel,
};
pub(crate) use crate::guest_rpc::{Bounds, Method, misbehaved};
use crate::{
    budget::Meter,
    domain::CallError,
    guest_rpc::{Channel, Sending, outdated},
    runtime,
};

pub(crate) const HELLO_TIMEOUT: Duration = Duration::from_secs(20);
/// Larger requests than this are sent one at a time, since the guest holds each in the sandbox's own
/// memory.
const LARGE_REQUEST_BYTES: usize = 1 << 20;

/// A connection to a guest that has answered a hello. It closes when the last clone is dropped.
#[derive(Clone)]
pub(crate) struct Link(Arc<Shared>);

struct Shared {
    channel: Channel,
    greeting: HelloResponse,
    closed: CancellationToken,
    large_requests: Semaphore,
    /// The generation of the secrets whose variables the guest is known to have.
    secrets_generation: AtomicU64,
    _close_on_drop: DropGuard,
}

impl Link {
    pub(crate) async fn open(
        stream: Box<dyn runtime::Stream>,
        hello: HelloRequest,
    ) -> Result<Self, CallError> {
        let closed = CancellationToken::new();
        let close_on_drop = closed.clone().drop_guard();
        let greeted = async {
            let channel = Channel::open(stream, closed.clone()).await.map_err(|cause| cause.to_string())?;
            let greeting = channel.greet(guest::HELLO, hello).await?;
            Ok::<_, String>((channel, greeting))
        };
        let greeted = timeout(HELLO_TIMEOUT, greeted).await.unwrap_or_else(|_| Err("it timed out".into()));
        let (channel, greeting) = greeted.map_err(|cause| {
            let message = format!("the sandbox's guest did not become ready ({cause}); try again");
            CallError::new(Reason::SandboxFailed, message)
        })?;
        Ok(Self(Arc::new(Shared {
            channel,
            greeting,
            closed,
            large_requests: Semaphore::new(1),
            secrets_generation: AtomicU64::new(0),
            _close_on_drop: close_on_drop,
        })))
    }

    /// The guest's answer to the hello with which the link was opened.
    pub(crate) fn greeting(&self) -> &HelloResponse {
        &self.0.greeting
    }

    pub(crate) fn secrets_generation(&self) -> &AtomicU64 {
        &self.0.secrets_generation
    }

    /// Closes the link. That cuts its open calls, which their clients then repeat on a new link.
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
        self.0.channel.retire();
    }

    pub(crate) async fn unary<Q, R>(&self, method: Method, request: Q) -> Result<R, CallError>
    where
        Q: Message + 'static,
        R: Message + Default + 'static,
    {
        let is_large = request.encoded_len() > LARGE_REQUEST_BYTES;
        let _permit = if is_large { self.0.large_requests.acquire().await.ok() } else { None };
        self.check_support(method)?;
        self.0.channel.call(method, tokio_stream::once(request), Sending::Whole, Meter::current()).await
    }

    async fn upload<Q, R>(
        &self,
        method: Method,
        requests: impl Stream<Item = Q> + Send + 'static,
    ) -> Result<R, CallError>
    where
        Q: Message + 'static,
        R: Message + Default + 'static,
    {
        self.check_support(method)?;
        self.0.channel.call(method, requests, Sending::Streamed, Meter::current()).await
    }

    /// Makes a call that has a stream of replies. The returned stream keeps the link open.
    async fn stream<Q, R>(
        &self,
        method: Method,
        requests: impl Stream<Item = Q> + Send + 'static,
    ) -> Result<Replies<R>, CallError>
    where
        Q: Message + 'static,
        R: Message + Default + 'static,
    {
        self.check_support(method)?;
        let replies = self.0.channel.stream(method, requests).await?;
        Ok(holding(self.clone(), replies))
    }

    /// Fails if the guest lacks the method. A guest keeps running across upgrades of the service, so it may
    /// be older than the method.
    fn check_support(&self, method: Method) -> Result<(), CallError> {
        let is_listed = self.0.greeting.capabilities.iter().any(|listed| listed == method.capability);
        if is_listed { Ok(()) } else { Err(outdated()) }
    }
}

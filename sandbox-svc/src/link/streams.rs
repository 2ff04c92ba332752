//! Streams to and from a guest, with a limit on every wait.

use std::time::Duration;

use berth_proto::v1::Reason;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream, stream::BoxStream};
use prost::Message;
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;

use super::{Link, Method};
use crate::domain::CallError;

/// How long a guest may take over anything but a command's own running time.
pub(crate) const GUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// The time limit for a wait whose length a command decides. The link's pings still detect a dead guest.
pub(crate) const UNLIMITED: Duration = Duration::MAX;

pub(crate) type Replies<T> = BoxStream<'static, Result<T, CallError>>;
pub(crate) type Chunks = Replies<Bytes>;

impl Link {
    /// Sends one request, and returns its stream of replies. `time_limit` applies to the wait for each
    /// reply.
    pub(crate) async fn replies<Q, R>(
        &self,
        method: Method,
        request: Q,
        time_limit: Duration,
    ) -> Result<Replies<R>, CallError>
    where
        Q: Message + 'static,
        R: Message + Default + 'static,
    {
        let replies = within(GUEST_TIMEOUT, self.stream(method, tokio_stream::once(request))).await?;
        let next = move |mut replies: Replies<R>| async move {
            let reply = within(time_limit, replies.try_next()).await?;
            Ok(reply.map(|reply| (reply, replies)))
        };
        Ok(stream::try_unfold(replies, next).boxed())
    }

    /// Sends a stream of requests, and returns the one reply. Any failure resets the guest's stream.
    /// `time_limit` applies to the wait for the reply, once everything has been sent.
    pub(crate) async fn feed<Q, R>(
        &self,
        method: Method,
        mut requests: impl Stream<Item = Result<Q, CallError>> + Unpin,
        time_limit: Duration,
    ) -> Result<R, CallError>
    where
        Q: Message + 'static,
        R: Message + Default + 'static,
    {
        let (sender, receiver) = mpsc::channel(1);
        let feed = async move {
            while let Some(request) = requests.try_next().await? {
                let sending = async { Ok(sender.send(request).await.is_ok()) };
                let was_sent = within(GUEST_TIMEOUT, sending).await?;
                if !was_sent {
                    break;
                }
            }
            drop(sender);
            within(time_limit, std::future::pending()).await
        };
        tokio::select! {
            biased;
            reply = self.upload(method, ReceiverStream::new(receiver)) => reply,
            failure = feed => failure,
        }
    }
}

/// Waits for `work`, and reports the sandbox as failed if that takes longer than `time_limit`.
pub(crate) async fn within<T>(
    time_limit: Duration,
    work: impl Future<Output = Result<T, CallError>>,
) -> Result<T, CallError> {
    timeout(time_limit, work).await.unwrap_or_else(|_| {
        let message = format!(
            "the sandbox did not answer within {} s; try again, or stop it to restart it",
            time_limit.as_secs()
        );
        Err(CallError::new(Reason::SandboxFailed, message))
    })
}

/// Passes chunks on, and fails with `too_large` once they add up to more than `left` bytes.
pub(crate) fn at_most(chunks: Chunks, mut left: u64, too_large: fn() -> CallError) -> Chunks {
    let count = move |data: Result<Bytes, CallError>| {
        let data = data?;
        // An empty chunk counts as one byte, so that a stream of them cannot go on for ever.
        left = left.checked_sub(data.len().max(1) as u64).ok_or_else(too_large)?;
        Ok(data)
    };
    chunks.map(count).boxed()
}

/// Keeps `held` for as long as the stream lives.
pub(crate) fn holding<T: 'static>(held: impl Send + 'static, replies: Replies<T>) -> Replies<T> {
    replies
        .inspect(move |_| {
            let _held = &held;
        })
        .boxed()
}

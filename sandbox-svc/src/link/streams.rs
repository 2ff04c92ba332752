//! Streams to and from a guest, with a limit on every wait.

use std::time::Duration;

use berth_proto::v1::Reason;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream, stream::BoxStream};
use prost::Message;
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use super::{Link, Method};
use crate::domain::CallError;

/// How long a guest may take over anything but a command's own running time.
pub(crate) const GUEST_PATIENCE: Duration = Duration::from_secs(60);
/// For waits that a command decides. A dead guest is still noticed, by the link's pings.
pub(crate) const UNLIMITED: Duration = Duration::MAX;

pub(crate) type Replies<T> = BoxStream<'static, Result<T, Status>>;
pub(crate) type Chunks = Replies<Bytes>;

impl Link {
    /// `patience` is for each reply.
    pub(crate) async fn replies<Q, R>(
        &self,
        method: Method,
        request: Q,
        patience: Duration,
    ) -> Result<Replies<R>, Status>
    where
        Q: Message + 'static,
        R: Message + Default + 'static,
    {
        let replies = within(GUEST_PATIENCE, self.download(method, request)).await?;
        let next = move |(link, mut replies): (Self, Streaming<R>)| async move {
            let reply =
                within(patience, async { replies.message().await.map_err(|status| link.vet(&status)) })
                    .await?;
            Ok(reply.map(|reply| (reply, (link, replies))))
        };
        Ok(stream::try_unfold((self.clone(), replies), next).boxed())
    }

    /// Any failure resets the guest's stream. `patience` is for its reply, once all is sent.
    pub(crate) async fn feed<Q, R>(
        &self,
        method: Method,
        mut requests: impl Stream<Item = Result<Q, Status>> + Unpin,
        patience: Duration,
    ) -> Result<R, Status>
    where
        Q: Message + 'static,
        R: Message + Default + 'static,
    {
        let (sender, receiver) = mpsc::channel(1);
        let feed = async move {
            while let Some(request) = requests.try_next().await? {
                if within(GUEST_PATIENCE, async { Ok(sender.send(request).await) }).await?.is_err() {
                    break;
                }
            }
            drop(sender);
            within(patience, std::future::pending()).await
        };
        tokio::select! {
            biased;
            reply = self.upload(method, ReceiverStream::new(receiver)) => reply,
            failure = feed => failure,
        }
    }
}

pub(crate) async fn within<T>(
    patience: Duration,
    work: impl Future<Output = Result<T, Status>>,
) -> Result<T, Status> {
    timeout(patience, work).await.unwrap_or_else(|_| {
        let message = format!(
            "the sandbox did not answer within {} s; try again, or stop it to restart it",
            patience.as_secs()
        );
        Err(CallError::new(Reason::SandboxFailed, message))
    })
}

pub(crate) fn at_most(chunks: Chunks, mut left: u64, too_large: fn() -> Status) -> Chunks {
    let count = move |data: Result<Bytes, Status>| {
        let data = data?;
        // An empty one counts too, so that those cannot go on for ever.
        left = left.checked_sub(data.len().max(1) as u64).ok_or_else(too_large)?;
        Ok(data)
    };
    chunks.map(count).boxed()
}

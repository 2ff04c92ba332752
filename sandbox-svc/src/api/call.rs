//! One accepted call, and passing it on to a guest.

use std::{sync::Arc, time::Duration};

use berth_proto::{
    error, reason_of,
    v1::{Reason, SandboxRef},
};
use futures_util::{StreamExt, stream};
use prost::Message;
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tonic::{Status, Streaming};

use super::{Replies, auth::Caller, check};
use crate::{
    lifecycle::{Lease, Sandboxes, Target},
    link::{Link, Method},
    store::Owner,
};

/// How long a guest may take over anything but a command's own running time.
pub(super) const GUEST_PATIENCE: Duration = Duration::from_secs(60);
/// For waits that a command decides. A dead guest is still noticed, by the link's pings.
pub(super) const UNLIMITED: Duration = Duration::MAX;

const ATTEMPTS: usize = 3;

pub(super) struct Call {
    pub(super) sandboxes: Arc<Sandboxes>,
    pub(super) caller: Caller,
    _open: TaskTrackerToken,
}

impl Call {
    pub(super) fn new(sandboxes: Arc<Sandboxes>, caller: Caller, open: TaskTrackerToken) -> Self {
        Self { sandboxes, caller, _open: open }
    }

    pub(super) fn owner(&self, key: String) -> Result<Owner, Status> {
        check::key(&key)?;
        Ok(Owner { tenant: self.caller.tenant.clone(), key })
    }

    pub(super) fn target(&self, reference: Option<SandboxRef>) -> Result<Target, Status> {
        let SandboxRef { key, id } = reference.unwrap_or_default();
        Ok(Target { owner: self.owner(key)?, id: Some(id).filter(|id| !id.is_empty()) })
    }

    pub(super) async fn lease(&self, reference: Option<SandboxRef>) -> Result<Lease, Status> {
        self.sandboxes.lease(&self.target(reference)?).await
    }

    /// Passes on a request that is safe to repeat, and repeats it if the link is cut.
    pub(super) async fn forward<Q, R>(
        &self,
        reference: Option<SandboxRef>,
        method: Method,
        patience: Duration,
        request: Q,
    ) -> Result<R, Status>
    where
        Q: Message + Clone + 'static,
        R: Message + Default + 'static,
    {
        let attempt = |link: Link| {
            let request = request.clone();
            async move { within(patience, link.unary(method, request)).await }
        };
        Ok(self.repeat(reference, attempt).await?.1)
    }

    /// Passes on a request for a stream. After a cut the client resumes it, since only it knows what arrived.
    pub(super) async fn forward_stream<Q, R>(
        self,
        reference: Option<SandboxRef>,
        method: Method,
        patience: Duration,
        request: Q,
    ) -> Result<Replies<R>, Status>
    where
        Q: Message + Clone + 'static,
        R: Message + Default + 'static,
    {
        let attempt = |link: Link| {
            let request = request.clone();
            async move { within(GUEST_PATIENCE, link.download::<Q, R>(method, request)).await }
        };
        let (lease, replies) = self.repeat(reference, attempt).await?;
        let next = move |(call, lease, mut replies): (Self, Lease, Streaming<R>)| async move {
            let reply = within(patience, async {
                replies.message().await.map_err(|status| lease.link().vet(&status))
            })
            .await?;
            Ok(reply.map(|reply| (reply, (call, lease, replies))))
        };
        Ok(stream::try_unfold((self, lease, replies), next).boxed())
    }

    /// Passes on a client's stream, whose `first` message has been read. Any failure resets the
    /// guest's stream, which then changes nothing.
    pub(super) async fn forward_upload<Q, R>(
        &self,
        reference: Option<SandboxRef>,
        method: Method,
        first: Q,
        mut rest: Streaming<Q>,
    ) -> Result<R, Status>
    where
        Q: Message + 'static,
        R: Message + Default + 'static,
    {
        let lease = self.lease(reference).await?;
        let (sender, receiver) = mpsc::channel(2);
        let feed = async move {
            let mut next = Some(first);
            while let Some(message) = next {
                check::size(
                    "one message of the upload",
                    message.encoded_len(),
                    berth_proto::limits::DATA_BYTES + 16,
                    "send smaller pieces",
                )?;
                if within(GUEST_PATIENCE, async { Ok(sender.send(message).await) }).await?.is_err() {
                    break;
                }
                next = rest.message().await?;
            }
            drop(sender);
            within(GUEST_PATIENCE, std::future::pending()).await
        };
        tokio::select! {
            biased;
            reply = lease.link().upload(method, ReceiverStream::new(receiver)) => reply,
            failure = feed => failure,
        }
    }

    async fn repeat<T, F>(
        &self,
        reference: Option<SandboxRef>,
        attempt: impl Fn(Link) -> F,
    ) -> Result<(Lease, T), Status>
    where
        F: Future<Output = Result<T, Status>>,
    {
        let mut target = self.target(reference)?;
        let mut attempts = 1;
        loop {
            let lease = self.sandboxes.lease(&target).await?;
            match attempt(lease.link().clone()).await {
                Err(status) if attempts < ATTEMPTS && reason_of(&status) == Some(Reason::Unavailable) => {
                    // The call can fail a moment before the link knows that it is closed.
                    let _ = timeout(Duration::from_millis(100), lease.link().closed()).await;
                    target.id = Some(lease.record().id.clone());
                    attempts += 1;
                }
                result => return result.map(|reply| (lease, reply)),
            }
        }
    }
}

pub(super) async fn within<T>(
    patience: Duration,
    work: impl Future<Output = Result<T, Status>>,
) -> Result<T, Status> {
    timeout(patience, work).await.unwrap_or_else(|_| {
        Err(error(
            Reason::SandboxFailed,
            format!(
                "the sandbox did not answer within {} s; try again, or stop it to restart it",
                patience.as_secs()
            ),
        ))
    })
}

//! Tunnels, which carry a sandbox's TCP connections. Each is a call on the link with its own flow-control
//! window, so a tunnel that stalls holds up no other call.

use std::sync::Arc;

use berth_proto::{
    guest::{Destination, TellRequest, TellResponse},
    sandbox::capability,
    tunnel::{LINGER, PIECE_BYTES, carry},
    v1::{ForwardRequest, ForwardResponse},
};
use futures_util::{StreamExt, TryStreamExt};
use prost::Message;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::{io::InspectReader, sync::CancellationToken};

use super::{Bounds, GUEST_TIMEOUT, Link, Method, Replies, guest::method, misbehaved, within};
use crate::{budget::Meter, domain::CallError, runtime::Stream};

pub(crate) struct Tunnel {
    pub(crate) requests: mpsc::Sender<ForwardRequest>,
    pub(crate) replies: Replies<ForwardResponse>,
}

impl Link {
    /// Waits until a program in the sandbox makes a connection or a lookup. There is no destination if the
    /// program has connected to the proxy's port. Otherwise the guest waits for [`Tunnel::admit`].
    pub(crate) async fn accept(&self) -> Result<(Tunnel, Option<Destination>), CallError> {
        let (tunnel, first) = self.tunnel(method!("Accept", NETWORK, TUNNEL), None).await?;
        let destination = (!first.data.is_empty()).then(|| Destination::decode(first.data)).transpose();
        Ok((tunnel, destination.map_err(|_| misbehaved("a destination that cannot be read"))?))
    }

    /// Connects to a port inside the sandbox.
    pub(crate) async fn connect(&self, port: u16) -> Result<Tunnel, CallError> {
        let first = ForwardRequest { port: port.into(), ..Default::default() };
        within(GUEST_TIMEOUT, self.tunnel(method!("Connect", NETWORK, TUNNEL), Some(first)))
            .await
            .map(|(tunnel, _)| tunnel)
    }

    pub(crate) async fn tell_blocked(&self, blocked: String) -> Result<TellResponse, CallError> {
        within(GUEST_TIMEOUT, self.unary(method!("Tell", NETWORK, SMALL), TellRequest { blocked })).await
    }

    async fn tunnel(
        &self,
        method: Method,
        first: Option<ForwardRequest>,
    ) -> Result<(Tunnel, ForwardResponse), CallError> {
        let (requests, queued) = mpsc::channel(1);
        let messages = tokio_stream::iter(first).chain(ReceiverStream::new(queued));
        let mut replies = self.stream(method, messages).await?;
        let first = replies.try_next().await?.ok_or_else(|| misbehaved("a connection that never began"))?;
        Ok((Tunnel { requests, replies }, first))
    }
}

impl Tunnel {
    /// Tells the guest that the destination which it has named is allowed. Dropping the tunnel refuses it.
    pub(crate) async fn admit(&mut self) {
        let _ = self.requests.send(ForwardRequest::default()).await;
    }

    /// Answers a lookup, and waits until the guest has that answer. It would take a dropped tunnel for a failure.
    pub(crate) async fn answer_lookup(mut self, is_allowed: bool) {
        if is_allowed {
            self.admit().await;
        }
        drop(self.requests);
        let _ = tokio::time::timeout(LINGER, self.replies.next()).await;
    }

    /// Charges to `meter` what the sandbox has sent and the other side has not taken.
    pub(crate) fn metered(self, meter: &Arc<Meter>) -> Self {
        Self { replies: meter.read_ahead(self.replies, |reply| reply.data.len()), ..self }
    }

    /// Turns the tunnel into a byte stream. The tunnel lasts no longer than `scope`, and cancels `scope` if
    /// it breaks. `held` is dropped when the tunnel ends.
    pub(crate) fn into_stream<H: Send + 'static>(
        self,
        scope: CancellationToken,
        held: H,
    ) -> impl Stream + use<H> {
        let (near, far) = tokio::io::duplex(PIECE_BYTES);
        let dropped = CancellationToken::new();
        let delivered = CancellationToken::new();
        let guard = dropped.clone().drop_guard();
        tokio::spawn(async move {
            let replies = self.replies.inspect_ok(|reply| {
                if reply.data.is_empty() && !reply.end {
                    delivered.cancel();
                }
            });
            // Once the stream is dropped, the tunnel lingers only to deliver what was sent. A program in
            // the sandbox must not be able to hold it open by keeping its own side open.
            let abandoned = async {
                dropped.cancelled().await;
                tokio::time::timeout(LINGER, delivered.cancelled()).await
            };
            tokio::select! {
                carried = carry(far, self.requests, replies) => if carried.is_err() { scope.cancel() },
                _ = abandoned => {}
                () = scope.cancelled() => {}
            }
            drop(held);
        });
        InspectReader::new(near, move |_| {
            let _held = &guard;
        })
    }
}

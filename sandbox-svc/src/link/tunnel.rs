//! Tunnels, which carry a sandbox's TCP connections. Each is a call on the link with its own flow-control
//! window, so a tunnel that stalls holds up no other call.

use std::sync::Arc;

use berth_proto::{
    guest::{TellRequest, TellResponse},
    sandbox::capability,
    tunnel::{LINGER, PIECE_BYTES, carry},
    v1::{ForwardRequest, ForwardResponse},
};
use futures_util::{StreamExt, TryStreamExt};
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
    /// Waits until a program in the sandbox connects to its proxy port.
    pub(crate) async fn accept(&self) -> Result<Tunnel, CallError> {
        self.tunnel(method!("Accept", NETWORK, TUNNEL), None).await
    }

    /// Connects to a port inside the sandbox.
    pub(crate) async fn connect(&self, port: u16) -> Result<Tunnel, CallError> {
        let first = ForwardRequest { port: port.into(), ..Default::default() };
        within(GUEST_TIMEOUT, self.tunnel(method!("Connect", NETWORK, TUNNEL), Some(first))).await
    }

    pub(crate) async fn tell_blocked(&self, blocked: String) -> Result<TellResponse, CallError> {
        within(GUEST_TIMEOUT, self.unary(method!("Tell", NETWORK, SMALL), TellRequest { blocked })).await
    }

    async fn tunnel(&self, method: Method, first: Option<ForwardRequest>) -> Result<Tunnel, CallError> {
        let (requests, queued) = mpsc::channel(1);
        let messages = tokio_stream::iter(first).chain(ReceiverStream::new(queued));
        let mut replies = self.stream(method, messages).await?;
        replies.try_next().await?.ok_or_else(|| misbehaved("a connection that never began"))?;
        Ok(Tunnel { requests, replies })
    }
}

impl Tunnel {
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

//! The calls of `berth.guest.v1.GuestService`.

use std::time::Duration;

use berth_proto::{
    error,
    guest::*,
    sandbox::capability,
    v1::{Process, Reason},
};
use futures_util::{StreamExt, TryStreamExt, future::ready, stream};
use tonic::Status;

use super::{Bounds, Chunks, GUEST_PATIENCE, Link, Method, misbehaved, within};

macro_rules! method {
    ($name:literal, $capability:ident, $bounds:ident) => {
        Method {
            path: concat!("/berth.guest.v1.GuestService/", $name),
            capability: capability::$capability,
            bounds: Bounds::$bounds,
        }
    };
}

pub(super) const HELLO: Method = method!("Hello", PROCESSES, FILES);
const LEDGER_BYTES: u64 = 8 << 20;
/// Syncing gigabytes of restored files can take this long.
const SYNC_PATIENCE: Duration = Duration::from_mins(10);

impl Link {
    pub(crate) async fn hello(&self, request: HelloRequest) -> Result<HelloResponse, Status> {
        within(super::HELLO_TIMEOUT, self.unary(HELLO, request)).await
    }

    pub(crate) async fn look(&self, measure_disk: bool, patience: Duration) -> Result<LookResponse, Status> {
        within(patience, self.unary(method!("Look", WATCH, SMALL), LookRequest { measure_disk })).await
    }

    pub(crate) async fn await_end(&self, process_id: String) -> Result<Process, Status> {
        let reply: AwaitEndResponse =
            self.unary(method!("AwaitEnd", WATCH, PROCESSES), AwaitEndRequest { process_id }).await?;
        reply
            .process
            .filter(|process| process.end.is_some())
            .ok_or_else(|| misbehaved("a process with no end"))
    }

    /// The snapshot of a sandbox whose disk limit is `disk`.
    pub(crate) async fn pack(&self, disk: u64) -> Result<Chunks, Status> {
        // Headers and padding can double the size of small files.
        let most = 2 * disk + (64 << 20);
        let too_large = || {
            let message =
                "the snapshot would be over twice the sandbox's disk limit; delete its large sparse files";
            error(Reason::TooLarge, message)
        };
        self.chunks(method!("Pack", SNAPSHOTS, FILES), PackRequest {}, most, too_large).await
    }

    /// Ends the guest's commands for good, and returns its ledger.
    pub(crate) async fn seal(&self) -> Result<Vec<Chunk>, Status> {
        let too_large = || misbehaved("a ledger that is too large");
        let chunks =
            self.chunks(method!("Seal", SNAPSHOTS, FILES), SealRequest {}, LEDGER_BYTES, too_large).await?;
        within(GUEST_PATIENCE, chunks.map_ok(|data| Chunk { data }).try_collect()).await
    }

    pub(crate) async fn inherit(&self, ledger: Vec<Chunk>) -> Result<InheritResponse, Status> {
        self.feed(method!("Inherit", SNAPSHOTS, SMALL), stream::iter(ledger).map(Ok), GUEST_PATIENCE).await
    }

    pub(crate) async fn fill(&self, tar: Chunks, plain: bool) -> Result<FillResponse, Status> {
        self.feed(
            method!("Fill", SNAPSHOTS, SMALL),
            tar.map_ok(|data| FillRequest { data, plain }),
            SYNC_PATIENCE,
        )
        .await
    }

    async fn chunks(
        &self,
        method: Method,
        request: impl prost::Message + 'static,
        mut left: u64,
        too_large: fn() -> Status,
    ) -> Result<Chunks, Status> {
        let bounded = move |Chunk { data }| {
            // Each counts for a block at least, so that tiny ones cannot go on for ever.
            let rest = left.checked_sub(data.len().max(512) as u64);
            left = rest.unwrap_or(0);
            ready(rest.map(|_| data).ok_or_else(too_large))
        };
        Ok(self.replies(method, request, GUEST_PATIENCE).await?.and_then(bounded).boxed())
    }
}

//! The calls of `berth.guest.v1.GuestService`.

use std::time::Duration;

use berth_proto::{
    error,
    guest::*,
    sandbox::capability,
    v1::{Process, Reason},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use tonic::Status;

use super::{Bounds, Chunks, GUEST_PATIENCE, Link, Method, at_most, misbehaved, within};

macro_rules! method {
    ($name:literal, $capability:ident, $bounds:ident) => {
        Method {
            path: concat!("/berth.guest.v1.GuestService/", $name),
            capability: capability::$capability,
            bounds: Bounds::$bounds,
        }
    };
}

pub(super) use method;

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
        let too_large = || {
            let message =
                "the snapshot would be over twice the sandbox's disk limit; delete some of its files";
            error(Reason::TooLarge, message)
        };
        self.chunks(method!("Pack", SNAPSHOTS, FILES), PackRequest {}, snapshot_bytes(disk), too_large).await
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

    pub(crate) async fn recall(&self, ids: RecallRequest) -> Result<RecallResponse, Status> {
        within(GUEST_PATIENCE, self.unary(method!("Recall", SNAPSHOTS, SMALL), ids)).await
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
        most: u64,
        too_large: fn() -> Status,
    ) -> Result<Chunks, Status> {
        let chunks = self.replies(method, request, GUEST_PATIENCE).await?;
        Ok(at_most(chunks.map_ok(|Chunk { data }| data).boxed(), most, too_large))
    }
}

/// The largest snapshot of a disk of this size. Headers and padding can double the size of small files.
pub(crate) fn snapshot_bytes(disk: u64) -> u64 {
    2 * disk + (64 << 20)
}

//! The calls of `berth.guest.v1.GuestService`.

use std::time::Duration;

use berth_proto::{
    guest::*,
    sandbox::capability,
    v1::{Context, ListContextsRequest, ListContextsResponse, Process, Reason},
};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{Bounds, Chunks, GUEST_TIMEOUT, Link, Method, at_most, misbehaved, within};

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

use crate::domain::{CallError, KeptImage, snapshot_bytes};

pub(super) const HELLO: Method = method!("Hello", PROCESSES, FILES);
const LEDGER_BYTES: u64 = 8 << 20;
/// How long a guest may take to sync restored files, which can be gigabytes.
const SYNC_TIMEOUT: Duration = Duration::from_mins(10);
/// How long a stop waits for that, since root can make a guest take for ever.
const SAVE_TIMEOUT: Duration = Duration::from_mins(2);

impl Link {
    pub(crate) async fn hello(&self, request: HelloRequest) -> Result<HelloResponse, CallError> {
        within(super::HELLO_TIMEOUT, self.unary(HELLO, request)).await
    }

    /// Reads the guest's idle clock and its use of resources.
    pub(crate) async fn read_usage(
        &self,
        measure_disk: bool,
        time_limit: Duration,
    ) -> Result<LookResponse, CallError> {
        within(time_limit, self.unary(method!("Look", WATCH, SMALL), LookRequest { measure_disk })).await
    }

    pub(crate) async fn kill_writers(&self) -> Result<KillWritersResponse, CallError> {
        within(GUEST_TIMEOUT, self.unary(method!("KillWriters", WRITERS, SMALL), KillWritersRequest {})).await
    }

    pub(crate) async fn await_end(&self, process_id: String) -> Result<Process, CallError> {
        let reply: AwaitEndResponse =
            self.unary(method!("AwaitEnd", WATCH, PROCESSES), AwaitEndRequest { process_id }).await?;
        reply
            .process
            .filter(|process| process.end.is_some())
            .ok_or_else(|| misbehaved("a process with no end"))
    }

    /// Streams the sandbox's files as a tar. `disk` is its disk limit, which bounds the tar's size. With an
    /// `image`, the tar also has the changes to that.
    pub(crate) async fn pack(&self, disk: u64, image: Option<&KeptImage>) -> Result<Chunks, CallError> {
        let too_large = || {
            let message =
                "the snapshot would be over twice the sandbox's disk limit; delete some of its files";
            CallError::new(Reason::TooLarge, message)
        };
        // An older guest would leave the changes out, and not say so.
        let method =
            if image.is_some() { method!("Pack", USERS, FILES) } else { method!("Pack", SNAPSHOTS, FILES) };
        let image = image.map(|image| serde_json::json!(image).to_string()).unwrap_or_default();
        self.chunks(method, PackRequest { image }, snapshot_bytes(disk), too_large).await
    }

    /// Ends the guest's commands for good, and returns its ledger, which lists the ids that have been used.
    pub(crate) async fn seal(&self) -> Result<Vec<Chunk>, CallError> {
        let too_large = || misbehaved("a ledger that is too large");
        let chunks =
            self.chunks(method!("Seal", SNAPSHOTS, FILES), SealRequest {}, LEDGER_BYTES, too_large).await?;
        within(GUEST_TIMEOUT, chunks.map_ok(|data| Chunk { data }).try_collect()).await
    }

    /// Gives a new guest the ledger that [`Self::seal`] took from the old one.
    pub(crate) async fn inherit(&self, ledger: Vec<Chunk>) -> Result<InheritResponse, CallError> {
        self.feed(method!("Inherit", SNAPSHOTS, SMALL), stream::iter(ledger).map(Ok), GUEST_TIMEOUT).await
    }

    /// Returns the interpreter's contexts, or none if the guest cannot say.
    pub(crate) async fn contexts(&self) -> Vec<Context> {
        let method = Method {
            path: "/berth.v1.ProcessService/ListContexts",
            capability: capability::CELLS,
            bounds: Bounds::FILES,
        };
        let reply = within(GUEST_TIMEOUT, self.unary(method, ListContextsRequest::default())).await;
        reply.map(|ListContextsResponse { contexts }| contexts).unwrap_or_default()
    }

    /// Tells a new guest of the old one's contexts, and which ids have been used if the old ledger is lost.
    pub(crate) async fn recall(&self, ids: RecallRequest) -> Result<RecallResponse, CallError> {
        within(GUEST_TIMEOUT, self.unary(method!("Recall", SNAPSHOTS, SMALL), ids)).await
    }

    /// Unpacks a snapshot into a new guest's empty storage.
    pub(crate) async fn fill(
        &self,
        tar: Chunks,
        plain: bool,
        with_root: bool,
    ) -> Result<FillResponse, CallError> {
        let requests = tar.map_ok(|data| FillRequest { data, plain, with_root });
        self.feed(method!("Fill", SNAPSHOTS, SMALL), requests, SYNC_TIMEOUT).await
    }

    /// Has the guest get ready for commands. One that is older than this step has nothing to get ready.
    pub(crate) async fn begin(&self, start_command: String) -> Result<(), CallError> {
        let method = method!("Begin", USERS, SMALL);
        if self.check_support(method).is_ok() {
            let _: BeginResponse =
                within(SYNC_TIMEOUT, self.unary(method, BeginRequest { start_command })).await?;
        }
        Ok(())
    }

    /// Ends the guest's commands for good, and has it save its changes to the image.
    pub(crate) async fn finish(&self) -> Result<FinishResponse, CallError> {
        within(SAVE_TIMEOUT, self.unary(method!("Finish", USERS, SMALL), FinishRequest {})).await
    }

    /// Has the guest start afresh, and waits until that has closed this link.
    pub(crate) async fn restart(&self) -> Result<(), CallError> {
        let restart = async {
            let _ =
                self.unary::<_, RestartResponse>(method!("Restart", USERS, SMALL), RestartRequest {}).await;
            self.closed().await;
            Ok(())
        };
        within(super::HELLO_TIMEOUT, restart).await
    }

    async fn chunks(
        &self,
        method: Method,
        request: impl prost::Message + 'static,
        most: u64,
        too_large: fn() -> CallError,
    ) -> Result<Chunks, CallError> {
        let chunks = self.replies(method, request, GUEST_TIMEOUT).await?;
        Ok(at_most(chunks.map_ok(|Chunk { data }| data).boxed(), most, too_large))
    }
}

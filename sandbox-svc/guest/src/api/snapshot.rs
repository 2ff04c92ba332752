//! Moves a sandbox's files and its ledger out of one guest and into another.

use std::path::Path;

use berth_files::tree::{self, Part};
use berth_proto::{
    error,
    guest::{Chunk, FillRequest},
    limits::CHUNK_BYTES,
    sandbox::{DURABLE_FOLDERS, HOME, SNAPSHOT_FORMAT, SNAPSHOT_MARKER, WORKSPACE},
    v1::Reason,
};
use futures_util::{StreamExt, TryStreamExt, stream};
use tonic::{Status, Streaming};

use super::{Api, Replies, paths::failed, pump};
use crate::user::{act_as, gain_rights_to_restore};

fn parts() -> Vec<Part<'static>> {
    let name = |folder: &'static str| if folder == HOME { "home" } else { &folder[1..] };
    DURABLE_FOLDERS.iter().map(|(_, folder)| Part { name: name(folder), dir: Path::new(folder) }).collect()
}

impl Api {
    pub(super) async fn send_snapshot(&self) -> Result<Replies<Chunk>, Status> {
        let disk = self.disk.clone();
        let link_memory = self.budget.link_memory;
        let chunks = pump::produce(move |out| {
            // Root's rights save even a file that its owner may not read. The walk follows no symbolic link.
            act_as(0);
            let marker = (SNAPSHOT_MARKER, &*format!("{SNAPSHOT_FORMAT}\n"));
            let holes = if crate::gvisor::is_kernel() { tree::Holes::Scan } else { tree::Holes::Ask };
            let footprint = tree::pack_snapshot(marker, &parts(), link_memory, holes, out).map_err(failed)?;
            disk.check_restorable(footprint)
        });
        Ok(chunks.await?.map_ok(|data| Chunk { data }).boxed())
    }

    pub(super) async fn receive_snapshot(&self, mut messages: Streaming<FillRequest>) -> Result<(), Status> {
        let first = messages.message().await?.unwrap_or_default();
        let parts = if first.plain { vec![Part { name: "", dir: Path::new(WORKSPACE) }] } else { parts() };
        let chunks = stream::iter([Ok(first.data)]).chain(messages.map_ok(|message| message.data));
        let unpack = move |tar| {
            gain_rights_to_restore();
            tree::unpack_snapshot(tar, SNAPSHOT_MARKER, &parts).map_err(failed)?;
            // The new files must be on disk, since the storage that they replace is about to be deleted.
            let synced = std::fs::File::open(WORKSPACE).and_then(|folder| Ok(rustix::fs::syncfs(folder)?));
            synced.map_err(|cause| error(Reason::FileIo, format!("cannot sync the restored files: {cause}")))
        };
        // A watched sandbox can be saved while it is over its limit, and that snapshot must restore too.
        let limit = if first.plain { self.disk.limit() } else { self.disk.restore_limit() };
        self.consume(chunks, |bytes| self.disk.reserve_within(limit, bytes as u64), unpack).await
    }

    pub(super) fn send_ledger(&self) -> Replies<Chunk> {
        let chunks = stream::try_unfold((self.ledger.clone(), 0), async |(ledger, offset)| {
            let data = ledger.export(offset, CHUNK_BYTES)?;
            let next = offset + data.len() as u64;
            Ok((next > offset).then(|| (Chunk { data: data.into() }, (ledger, next))))
        });
        chunks.boxed()
    }

    pub(super) async fn receive_ledger(&self, mut chunks: Streaming<Chunk>) -> Result<(), Status> {
        let mut bytes = Vec::new();
        while let Some(chunk) = chunks.message().await? {
            bytes.extend_from_slice(&chunk.data);
        }
        self.ledger.import(&bytes)
    }
}

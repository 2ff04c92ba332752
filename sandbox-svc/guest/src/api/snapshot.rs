//! Moves a sandbox's files and its ledger out of one guest and into another.

use std::path::Path;

use berth_files::tree::{self, Contents, Part};
use berth_proto::{
    error,
    guest::{Chunk, FillRequest},
    limits::CHUNK_BYTES,
    sandbox::{
        DURABLE_FOLDERS, PLAIN_SNAPSHOT_FORMAT, SNAPSHOT_FORMAT, SNAPSHOT_IMAGE, SNAPSHOT_MARKER, WORKSPACE,
        name_in_snapshot,
    },
    v1::Reason,
};
use futures_util::{StreamExt, TryStreamExt, stream};
use tonic::{Status, Streaming};

use super::{Api, Replies, paths::failed, pump};
use crate::{system, user};

fn parts() -> Vec<Part<'static>> {
    DURABLE_FOLDERS
        .iter()
        .map(|(_, folder)| Part { name: name_in_snapshot(folder), dir: Path::new(folder) })
        .collect()
}

impl Api {
    pub(super) async fn send_snapshot(&self, image: String) -> Result<Replies<Chunk>, Status> {
        let api = self.clone();
        let hold = self.processes.hold().await?;
        // Root's rights save even a file that its owner may not read. The walk follows no symbolic link.
        let chunks = pump::produce(user::root(), move |out| {
            let _hold = hold;
            let format =
                format!("{}\n", if api.changes.is_some() { SNAPSHOT_FORMAT } else { PLAIN_SNAPSHOT_FORMAT });
            let notes = [(SNAPSHOT_MARKER, format.as_str()), (SNAPSHOT_IMAGE, image.as_str())];
            let holes = if crate::gvisor::is_kernel() { tree::Holes::Scan } else { tree::Holes::Ask };
            let link_memory = api.budget.link_memory;
            let plain = Contents { notes: &notes[..1], parts: &parts(), changes: None, link_memory, holes };
            let footprint = match &api.changes {
                Some(changes) => changes.with(|changes| {
                    tree::pack_snapshot(Contents { notes: &notes, changes: Some(changes), ..plain }, out)
                }),
                None => tree::pack_snapshot(plain, out),
            };
            api.disk.check_restorable(footprint.map_err(failed)?)
        });
        Ok(chunks.await?.map_ok(|data| Chunk { data }).boxed())
    }

    pub(super) async fn receive_snapshot(&self, mut messages: Streaming<FillRequest>) -> Result<(), Status> {
        let first = messages.message().await?.unwrap_or_default();
        let parts = if first.plain { vec![Part { name: "", dir: Path::new(WORKSPACE) }] } else { parts() };
        let chunks = stream::iter([Ok(first.data)]).chain(messages.map_ok(|message| message.data));
        let api = self.clone();
        let with_root = first.with_root;
        let account = if with_root { user::root() } else { user::own().clone() };
        // A snapshot has its own version of what the image put in these folders, and a plain tar adds to that.
        for folder in self.settings.seeded_folders().iter().filter(|_| !first.plain) {
            system::empty(folder);
        }
        let unpack = move |tar| {
            user::gain_rights_to_restore();
            let root = api.changes.as_ref().filter(|_| with_root).map(|changes| changes.root());
            tree::unpack_snapshot(tar, &[SNAPSHOT_MARKER, SNAPSHOT_IMAGE], &parts, root).map_err(failed)?;
            if let Some(saver) = api.saver.as_ref().filter(|_| with_root) {
                let unsaved =
                    |cause| error(Reason::FileIo, format!("cannot save the restored files: {cause}"));
                saver.save(true).map_err(unsaved)?;
            }
            // The new files must be on disk, since the storage that they replace is about to be deleted.
            let synced = std::fs::File::open(WORKSPACE).and_then(|folder| Ok(rustix::fs::syncfs(folder)?));
            synced.map_err(|cause| error(Reason::FileIo, format!("cannot sync the restored files: {cause}")))
        };
        // A watched sandbox can be saved while it is over its limit, and that snapshot must restore too.
        let limit = if first.plain { self.disk.limit() } else { self.disk.restore_limit() };
        self.consume(account, chunks, |bytes| self.disk.reserve_within(limit, bytes as u64), unpack).await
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

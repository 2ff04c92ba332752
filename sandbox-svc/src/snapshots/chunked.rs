//! Snapshots as chunks, which the snapshots of one tenant share.

use std::collections::HashMap;

use futures_util::{
    StreamExt, TryStreamExt,
    future::{OptionFuture, join_all},
    stream,
};

use super::{
    SnapshotGuard, Snapshots,
    archive::TarValidator,
    place::{content_file, unwritable},
};
use crate::{
    access::Tenant,
    domain::CallError,
    link::Chunks,
    storage::{
        BATCH_BYTES, Piece, Splitter,
        chunks::{self, Chunk},
    },
    store::{Form, Snapshot},
};

/// Writing a snapshot holds a batch, that batch compressed, and the one before it.
pub(crate) const BUFFER_BYTES: usize = 3 * BATCH_BYTES;
const DELETES_AT_ONCE: usize = 16;

impl Snapshots {
    pub(super) async fn write_chunks(
        &self,
        draft: &mut Snapshot,
        tenant: &Tenant,
        tar: Chunks,
        guard: &SnapshotGuard,
    ) -> Result<(), CallError> {
        let mut validator = TarValidator::default();
        let mut splitter = Splitter::new(tar);
        let mut known: HashMap<String, Chunk> = HashMap::new();
        let mut manifest = Vec::new();
        let mut uncounted = 0;
        let mut last_write = None;
        while let Some(pieces) = splitter.next_batch().await? {
            self.check_disk()?;
            pieces.iter().for_each(|piece| validator.feed(&piece.data));
            let hashes: Vec<String> = pieces.iter().map(|piece| piece.hash.clone()).collect();
            let pieces = chunks::unknown(pieces, &known);
            let shared = self.share_chunks(draft, &pieces).await?;
            known.extend(shared.into_iter().map(|chunk| (chunk.hash().into(), chunk)));

            let files = chunks::compress(chunks::unknown(pieces, &known)).await.map_err(unwritable)?;
            let new: Vec<Chunk> = files.iter().map(|(chunk, _)| chunk.clone()).collect();
            uncounted += new.iter().map(|chunk| chunk.stored_bytes).sum::<u64>();
            if uncounted >= self.count_interval(tenant) {
                self.count_bytes(draft, tenant, std::mem::take(&mut uncounted)).await?;
            }
            self.store.add_chunks(draft, &new).await?;
            known.extend(new.into_iter().map(|chunk| (chunk.hash().into(), chunk)));
            manifest.extend(hashes.iter().map(|hash| known[hash].clone()));

            OptionFuture::from(last_write.take()).await.transpose()?;
            let storage = self.storage()?.clone();
            last_write = Some(guard.write(async move { storage.put_chunks(files).await }));
        }
        OptionFuture::from(last_write).await.transpose()?;

        let claimed = validator.claimed_image();
        draft.plain = validator.finish()?;
        if draft.image.is_none() {
            draft.image = claimed?;
        }
        (draft.size, draft.sha256) = (splitter.size, splitter.sha256());
        let (storage, name) = (self.storage()?.clone(), content_file(&draft.id, Form::Chunks));
        uncounted += guard.write(async move { storage.put_json(&name, &manifest).await }).await?;
        self.count_bytes(draft, tenant, uncounted).await
    }

    /// Returns the chunks that the tenant has of these pieces, which from now on stay for `draft`.
    async fn share_chunks(&self, draft: &Snapshot, pieces: &[Piece]) -> Result<Vec<Chunk>, CallError> {
        let storage = self.storage()?;
        let hashes: Vec<&str> = pieces.iter().map(|piece| piece.hash.as_str()).collect();
        let mut found = Vec::new();
        for (piece, row) in pieces.iter().zip(self.store.share_chunks(draft, &hashes).await?) {
            let bytes = piece.data.len() as u64;
            found.extend(row.map(|(name, stored)| Chunk { name, bytes, stored_bytes: stored as u64 }));
        }
        // A database that was brought back from an earlier time lists chunks that have since been deleted.
        let paths: Vec<String> = found.iter().map(|chunk| chunks::path_of(&chunk.name)).collect();
        let sizes = join_all(paths.iter().map(|path| storage.size(path))).await;
        let mut whole = Vec::new();
        for (chunk, size) in found.into_iter().zip(sizes) {
            match size {
                Ok(size) if size == chunk.stored_bytes => whole.push(chunk),
                Err(cause) if cause.kind() != std::io::ErrorKind::NotFound => return Err(unwritable(cause)),
                _ => self.store.distrust_chunk(&chunk.name).await?,
            }
        }
        Ok(whole)
    }

    /// Deletes the chunks that no snapshot uses.
    pub(super) async fn collect_chunks(&self) -> Result<(), CallError> {
        loop {
            let unused = self.store.unused_chunks().await?;
            if unused.is_empty() {
                return Ok(());
            }
            let storage = self.storage()?;
            let delete = |name: String| async move { storage.remove(&chunks::path_of(&name)).await };
            let deletes =
                stream::iter(unused.clone()).map(Ok).try_for_each_concurrent(DELETES_AT_ONCE, delete);
            deletes.await.map_err(unwritable)?;
            self.store.forget_chunks(&unused).await?;
        }
    }
}

//! Deletes old backups, and then whatever none of the rest uses.

use std::{collections::HashSet, io, num::NonZeroUsize};

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{BACKUPS, BEGUN, ChunkSizes, INDEX, MANIFESTS, Repository, index::Index, lock::Lock};
use crate::{Error, storage::chunks};

const DELETES_AT_ONCE: usize = 16;

impl Repository {
    /// Keeps the newest `keep` finished backups, or with `None` all, and returns the ids of those that it deletes.
    /// The newest backup that lacks nothing is always kept. So is an unfinished or damaged one, until a later one
    /// has finished, but an unfinished one loses its data at once.
    pub async fn prune(&self, keep: Option<NonZeroUsize>) -> Result<Vec<String>, Error> {
        let lock = self.lock().await?;
        let pruned = self.prune_locked(keep.map_or(usize::MAX, NonZeroUsize::get), &lock).await;
        lock.release().await;
        pruned
    }

    pub(super) async fn prune_locked(&self, keep: usize, lock: &Lock) -> Result<Vec<String>, Error> {
        let (mut kept, mut deleted) = (Vec::<Index>::new(), Vec::new());
        let sizes = self.chunk_sizes().await.map_err(self.failed())?;
        let mut has_whole = false;
        let (mut keeps_unfinished, mut keeps_damaged) = (false, false);
        for id in self.ids().await?.into_iter().rev() {
            match self.index(&id).await? {
                Ok(index) => {
                    let is_first_whole =
                        !has_whole && self.is_whole(&index, &sizes).await.map_err(self.failed())?;
                    has_whole |= is_first_whole;
                    if kept.len() < keep || is_first_whole { kept.push(index) } else { deleted.push(id) }
                }
                Err(_) if kept.is_empty() => {
                    match self.storage.size(&format!("{BACKUPS}/{id}.{INDEX}")).await {
                        Err(cause) if cause.kind() == io::ErrorKind::NotFound => keeps_unfinished = true,
                        _ => keeps_damaged = true,
                    }
                }
                Err(_) => deleted.push(id),
            }
        }
        if !deleted.is_empty() || (keeps_unfinished && !keeps_damaged) {
            self.delete(&deleted, &kept, lock).await.map_err(self.failed())?;
        }
        Ok(deleted)
    }

    /// Whether a backup lacks nothing, as far as that shows without reading its chunks.
    async fn is_whole(&self, index: &Index, sizes: &ChunkSizes) -> io::Result<bool> {
        for part in index.parts() {
            let manifest = self.manifest_unless_damaged(part).await?;
            if !manifest.is_some_and(|chunks| chunks.iter().all(|chunk| sizes.has(chunk))) {
                return Ok(false);
            }
        }
        Ok(index.unsaved.is_empty())
    }

    async fn delete(&self, ids: &[String], kept: &[Index], lock: &Lock) -> io::Result<()> {
        let (mut manifests, mut used) = (HashSet::new(), HashSet::new());
        for part in kept.iter().flat_map(Index::parts) {
            if manifests.insert(part.manifest.clone()) {
                let manifest = self.manifest_unless_damaged(part).await?;
                used.extend(manifest.into_iter().flatten().map(|chunk| chunk.name));
            }
        }
        lock.confirm().await?;
        // Until the last step these count as unfinished, so a pruning that is cut short is finished by the next.
        for id in ids {
            self.storage.remove(&format!("{BACKUPS}/{id}.{INDEX}")).await?;
        }
        for (folder, used) in [(MANIFESTS, manifests), (chunks::FOLDER, used)] {
            let mut files = self.storage.list(folder).await?;
            files.retain(|(name, _)| !used.contains(name));
            lock.confirm().await?;
            let delete = |(name, _)| async move { self.storage.remove(&format!("{folder}/{name}")).await };
            stream::iter(files).map(Ok).try_for_each_concurrent(DELETES_AT_ONCE, delete).await?;
        }
        for id in ids {
            self.storage.remove(&format!("{BACKUPS}/{id}.{BEGUN}")).await?;
        }
        Ok(())
    }
}

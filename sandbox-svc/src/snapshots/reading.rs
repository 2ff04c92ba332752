//! Reads snapshots, and checks what it reads.

use std::{future::ready, io, sync::Arc};

use berth_proto::v1::Reason;
use futures_util::{StreamExt, TryStreamExt, stream};
use sha2::{Digest, Sha256};

use super::{Content, Files, Snapshots, place::content_file};
use crate::{
    domain::CallError,
    link::Chunks,
    storage::{chunks::Unreadable, is_damage},
    store::{Form, Snapshot},
};

impl Snapshots {
    /// Returns a snapshot's files. A stored tar is first read once, so that damage is found while nothing has
    /// changed.
    pub(crate) async fn files(self: &Arc<Self>, snapshot: Snapshot) -> Result<Files, CallError> {
        let (plain, image) = (snapshot.plain, snapshot.image.clone());
        if snapshot.form == Form::Disk {
            return Ok(Files { content: Content::Disk(self.open_disk(&snapshot)?), image });
        }
        self.read(&snapshot, 0).await?.try_for_each(|_| ready(Ok(()))).await?;
        // The snapshot is opened again only when it is first read. A slow start can put that off for longer
        // than a bucket keeps a download open.
        let snapshots = self.clone();
        let tar = stream::once(async move { snapshots.read(&snapshot, 0).await }).try_flatten().boxed();
        Ok(Files { content: Content::Tar { tar, plain }, image })
    }

    /// Returns the files as a tar, and says whether that is a plain one.
    pub(crate) async fn tar_of(&self, files: Files) -> Result<(Chunks, bool), CallError> {
        match files.content {
            Content::Tar { tar, plain } => Ok((tar, plain)),
            Content::Disk(copy) => Ok((self.pack_disk(&copy, files.image.as_ref()).await?, false)),
        }
    }

    /// Streams a snapshot's tar from `offset` on. If it is damaged, the stream fails before its last byte.
    pub(crate) async fn read(&self, snapshot: &Snapshot, offset: u64) -> Result<Chunks, CallError> {
        let is_measured = !snapshot.sha256.is_empty();
        if is_measured && offset > snapshot.size {
            let message = format!("offset {offset} is past the snapshot's {} bytes", snapshot.size);
            return Err(CallError::new(Reason::OffsetPastEnd, message));
        }
        let id = snapshot.id.clone();
        let tar = match snapshot.form {
            Form::Chunks => return self.read_chunks(snapshot, offset).await,
            Form::Disk => self.pack_disk(&self.open_disk(snapshot)?, snapshot.image.as_ref()).await?,
            Form::Tar => {
                let opened = self.storage()?.open(&content_file(&id, Form::Tar)).await;
                opened
                    .map_err(|cause| unreadable(&id, cause))?
                    .map_err(move |cause| unreadable(&id, cause))
                    .boxed()
            }
        };
        Ok(skip(if is_measured { checked(tar, snapshot) } else { tar }, offset))
    }

    async fn read_chunks(&self, snapshot: &Snapshot, offset: u64) -> Result<Chunks, CallError> {
        let (storage, id) = (self.storage()?, snapshot.id.clone());
        let manifest = storage.get_manifest(&content_file(&id, Form::Chunks)).await;
        let manifest = manifest.map_err(|cause| unreadable(&id, cause))?;
        if manifest.iter().map(|chunk| chunk.bytes).sum::<u64>() != snapshot.size {
            return Err(damaged(&id, "its size is wrong"));
        }
        let store = self.store.clone();
        let explain = move |Unreadable { name, cause }| {
            let (store, id) = (store.clone(), id.clone());
            async move {
                if is_damage(&cause) {
                    store.distrust_chunk(&name).await?;
                }
                Err(unreadable(&id, cause))
            }
        };
        Ok(storage.read_chunks(manifest, offset).or_else(explain).boxed())
    }
}

/// Compares a tar with its snapshot's size and hash, before it hands out the last bytes.
fn checked(tar: Chunks, snapshot: &Snapshot) -> Chunks {
    let state = (tar, snapshot.clone(), Sha256::new(), 0);
    let pieces = stream::try_unfold(state, |(mut tar, snapshot, mut hash, mut size)| async move {
        if size == snapshot.size {
            return Ok(None);
        }
        let data = tar.try_next().await?.ok_or_else(|| damaged(&snapshot.id, "it is cut short"))?;
        size += data.len() as u64;
        hash.update(&data);
        if size >= snapshot.size && hex::encode(hash.clone().finalize()) != snapshot.sha256 {
            return Err(damaged(&snapshot.id, "its checksum is wrong"));
        }
        Ok(Some((data, (tar, snapshot, hash, size))))
    });
    pieces.boxed()
}

fn skip(tar: Chunks, mut left: u64) -> Chunks {
    let rest = move |data: bytes::Bytes| {
        let skipped = left.min(data.len() as u64);
        left -= skipped;
        ready(Ok(Some(data.slice(skipped as usize..)).filter(|rest| !rest.is_empty())))
    };
    tar.try_filter_map(rest).boxed()
}

/// Describes a failure to read a snapshot. A bucket that does not answer is no sign that the snapshot is damaged.
pub(super) fn unreadable(id: &str, cause: io::Error) -> CallError {
    match cause.kind() {
        io::ErrorKind::Other => CallError::new(
            Reason::Unavailable,
            format!("cannot read snapshot {id} ({cause}); check its bucket, and try again"),
        ),
        _ => damaged(id, cause),
    }
}

fn damaged(id: &str, cause: impl std::fmt::Display) -> CallError {
    let message = format!("snapshot {id} is damaged ({cause}); restore it from a backup, or use another");
    CallError::new(Reason::SnapshotDamaged, message)
}

//! Snapshots: tar files, each beside a description from which its row can be rebuilt.

mod archive;
mod backend;
#[cfg(feature = "s3")]
mod bucket;
mod description;
mod folder;
mod quota;
mod storage;

use std::{io, sync::Arc, time::Duration};

use berth_proto::v1::Reason;
use futures_util::{StreamExt, TryStreamExt, stream};
use sha2::{Digest, Sha256};

use self::{archive::TarValidator, storage::unwritable};
pub(crate) use self::{quota::SnapshotLimits, storage::SnapshotStorage};
use crate::{
    access::Tenant,
    domain::{CallError, KeptImage},
    link::Chunks,
    replicas::{NamedLock, Replicas},
    store::{Snapshot, Store},
};

/// How long an erasure waits for a snapshot that is being written.
const WRITER_TIMEOUT: Duration = Duration::from_secs(10);
const TAR: &str = "tar";
/// The extension of a snapshot's description, which carries the format's version.
const DESCRIPTION: &str = "v1.json";

/// The files with which a new sandbox, or a restored one, begins.
pub(crate) struct Files {
    pub(crate) tar: Chunks,
    /// Whether the tar is a plain one and not an export. A plain tar holds the content of `/workspace`.
    pub(crate) plain: bool,
    /// The image whose changes the tar holds.
    pub(crate) image: Option<KeptImage>,
}

pub(crate) struct Snapshots {
    store: Store,
    replicas: Arc<Replicas>,
    /// Where the files are kept. A throwaway service has no such storage.
    storage: Option<SnapshotStorage>,
    limits: SnapshotLimits,
}

/// The right to change one snapshot. If the snapshot is not ready when this is dropped, it is removed.
struct SnapshotGuard {
    snapshots: Arc<Snapshots>,
    id: String,
    lock: Option<NamedLock>,
}

impl SnapshotGuard {
    /// Unlocks the snapshot without removing it, for work that has tidied up after itself.
    fn release(mut self) {
        self.lock = None;
    }
}

impl Drop for SnapshotGuard {
    fn drop(&mut self) {
        let Some(lock) = self.lock.take() else { return };
        let snapshots = self.snapshots.clone();
        let id = std::mem::take(&mut self.id);
        tokio::spawn(async move {
            // If this fails, the next start of the service removes the snapshot.
            let _ = snapshots.remove_if_unready(&id).await;
            drop(lock);
        });
    }
}

impl Snapshots {
    pub(crate) fn new(
        store: Store,
        replicas: Arc<Replicas>,
        storage: Option<SnapshotStorage>,
        limits: SnapshotLimits,
    ) -> Arc<Self> {
        Arc::new(Self { store, replicas, storage, limits })
    }

    /// How much writing one snapshot holds in memory.
    pub(crate) fn buffer_bytes(&self) -> usize {
        self.storage.as_ref().map_or(0, SnapshotStorage::buffer_bytes)
    }

    /// Removes the unfinished snapshots that nobody is writing or deleting any more.
    pub(crate) async fn remove_abandoned(self: &Arc<Self>) -> Result<(), CallError> {
        for id in self.store.snapshot_ids(false).await? {
            if let Ok(guard) = self.lock_snapshot(&id).await {
                self.remove_if_unready(&id).await?;
                guard.release();
            }
        }
        Ok(())
    }

    /// Removes the snapshots that an erasure covers. One that is still being written is removed by its
    /// writer.
    pub(crate) async fn remove_condemned(&self, ids: Vec<String>) -> Result<(), CallError> {
        for id in ids {
            if let Some(_lock) = self.replicas.lock_within(&lock_name(&id), WRITER_TIMEOUT).await? {
                self.remove_if_unready(&id).await?;
            }
        }
        Ok(())
    }

    pub(crate) async fn find(&self, id: &str) -> Result<Option<Snapshot>, CallError> {
        Ok(self.store.snapshot(id).await?.filter(|(_, ready)| *ready).map(|(snapshot, _)| snapshot))
    }

    /// Stores `tar` as a snapshot with the id, owner and name of `draft`. If its id is a finished
    /// snapshot's, that is returned and `tar` is not awaited. A tar that comes with no image of its sandbox's
    /// has only its own word for one.
    pub(crate) async fn save(
        self: &Arc<Self>,
        mut draft: Snapshot,
        tenant: &Tenant,
        tar: impl Future<Output = Result<(Chunks, Option<KeptImage>), CallError>>,
    ) -> Result<Snapshot, CallError> {
        if let Some(first) = self.find(&draft.id).await? {
            return Ok(first);
        }
        let guard = self.lock_snapshot(&draft.id).await?;
        if let Some(first) = self.find(&draft.id).await? {
            return Ok(first);
        }
        self.check_disk()?;
        self.store.save_snapshot(&draft, false).await?;
        let written = async {
            self.admit(&draft, tenant).await?;
            let (tar, image) = tar.await?;
            draft.image = image;
            self.write(&mut draft, tenant, tar).await?;
            self.describe(&draft, &tenant.name).await?;
            if self.store.save_snapshot(&draft, true).await? {
                return Ok(());
            }
            Err(CallError::destroyed(
                "the snapshot's owner was erased while it was written, so it is not kept",
            ))
        };
        if let Err(error) = written.await {
            // The snapshot is removed before the reply, so that the caller's next try has the quota back.
            self.remove_if_unready(&draft.id).await?;
            guard.release();
            return Err(error);
        }
        guard.release();
        Ok(draft)
    }

    async fn write(&self, draft: &mut Snapshot, tenant: &Tenant, mut tar: Chunks) -> Result<(), CallError> {
        let mut file = self.storage()?.create(&format!("{}.{TAR}", draft.id)).await.map_err(unwritable)?;
        let mut hash = Sha256::new();
        let mut validator = TarValidator::default();
        let mut counted = 0;
        while let Some(data) = tar.try_next().await? {
            draft.size += data.len() as u64;
            self.check_disk()?;
            if draft.size - counted >= self.count_interval(tenant) {
                counted = self.count_bytes(draft, tenant).await?;
            }
            hash.update(&data);
            validator.feed(&data);
            file.write(data).await.map_err(unwritable)?;
        }
        self.count_bytes(draft, tenant).await?;
        let claimed = validator.claimed_image();
        draft.plain = validator.finish()?;
        if draft.image.is_none() {
            draft.image = claimed?;
        }
        draft.sha256 = hex::encode(hash.finalize());
        file.finish().await.map_err(unwritable)
    }

    pub(crate) async fn delete(self: &Arc<Self>, snapshot: &Snapshot) -> Result<(), CallError> {
        let guard = self.lock_snapshot(&snapshot.id).await?;
        self.store.save_snapshot(snapshot, false).await?;
        self.remove_if_unready(&snapshot.id).await?;
        guard.release();
        Ok(())
    }

    /// Reads the whole file once before it hands out any, so that damage is found while nothing has changed.
    pub(crate) async fn files(self: &Arc<Self>, snapshot: Snapshot) -> Result<Files, CallError> {
        let mut tar = self.read(&snapshot, 0).await?;
        let mut hash = Sha256::new();
        while let Some(data) = tar.try_next().await? {
            hash.update(data);
        }
        if hex::encode(hash.finalize()) != snapshot.sha256 {
            return Err(damaged(&snapshot.id, "its checksum is wrong"));
        }
        // The file is opened again only when it is first read. A slow start can put that off for longer
        // than a bucket keeps a download open.
        let snapshots = self.clone();
        let (plain, image) = (snapshot.plain, snapshot.image.clone());
        Ok(Files {
            tar: stream::once(async move { snapshots.read(&snapshot, 0).await }).try_flatten().boxed(),
            plain,
            image,
        })
    }

    pub(crate) async fn read(&self, snapshot: &Snapshot, offset: u64) -> Result<Chunks, CallError> {
        if offset > snapshot.size {
            return Err(CallError::new(
                Reason::OffsetPastEnd,
                format!("offset {offset} is past the snapshot's {} bytes", snapshot.size),
            ));
        }
        let opened = self.storage()?.open(&format!("{}.{TAR}", snapshot.id), offset).await;
        match opened.map_err(unreadable(&snapshot.id))? {
            (size, tar) if size == snapshot.size => Ok(tar.map_err(unreadable(&snapshot.id)).boxed()),
            _ => Err(damaged(&snapshot.id, "its size is wrong")),
        }
    }

    async fn lock_snapshot(self: &Arc<Self>, id: &str) -> Result<SnapshotGuard, CallError> {
        match self.replicas.try_lock(&lock_name(id)).await? {
            None => Err(CallError::new(
                Reason::Unavailable,
                "another call is working on that snapshot; try again",
            )),
            lock => Ok(SnapshotGuard { snapshots: self.clone(), id: id.into(), lock }),
        }
    }

    /// Removes a snapshot's files and row unless it is ready. The id is safe in a path, since the service
    /// makes ids and no caller does.
    async fn remove_if_unready(&self, id: &str) -> Result<(), CallError> {
        if self.store.snapshot(id).await?.is_some_and(|(_, ready)| !ready) {
            for kind in [DESCRIPTION, TAR] {
                self.storage()?.remove(&format!("{id}.{kind}")).await.map_err(unwritable)?;
            }
            self.store.remove_snapshot(id).await?;
        }
        Ok(())
    }

    fn storage(&self) -> Result<&SnapshotStorage, CallError> {
        self.storage
            .as_ref()
            .ok_or_else(|| CallError::new(Reason::Unsupported, "a throwaway service keeps no snapshots"))
    }
}

fn lock_name(id: &str) -> String {
    format!("snapshot {id}")
}

/// Describes a failure to read a snapshot. A bucket that does not answer is no sign that the file is
/// damaged.
fn unreadable(id: &str) -> impl Fn(io::Error) -> CallError + use<> {
    let id = id.to_owned();
    move |cause| match cause.kind() {
        io::ErrorKind::Other => CallError::new(
            Reason::Unavailable,
            format!("cannot read snapshot {id} ({cause}); check its bucket, and try again"),
        ),
        _ => damaged(&id, cause),
    }
}

fn damaged(id: &str, cause: impl std::fmt::Display) -> CallError {
    let message =
        format!("the file of snapshot {id} is damaged ({cause}); restore it from a backup, or use another");
    CallError::new(Reason::SnapshotDamaged, message)
}

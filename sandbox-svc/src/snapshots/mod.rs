//! Snapshots. Each is a copy of a disk or a list of chunks, beside a description from which its row can be rebuilt.
//! Older ones are whole tars.

mod archive;
mod chunked;
mod description;
mod disks;
mod moving;
pub(crate) mod place;
mod quota;
mod reading;

use std::{sync::Arc, time::Duration};

use berth_proto::v1::Reason;
use tokio::sync::{OnceCell, Semaphore};
use tokio_util::task::TaskTracker;

use self::place::{content_file, description_file, unwritable};
pub(crate) use self::{chunked::BUFFER_BYTES, moving::register, quota::SnapshotLimits};
use crate::{
    access::Tenant,
    domain::{CallError, KeptImage},
    link::Chunks,
    replicas::{NamedLock, Replicas},
    runtime::{DiskCopy, Runtime},
    storage::Storage,
    store::{Form, Snapshot, Store},
};

/// How long an erasure waits for a snapshot that is being written.
const WRITER_TIMEOUT: Duration = Duration::from_secs(10);
const MEASURES_AT_ONCE: usize = 2;

/// The files of a sandbox, on their way into a snapshot or another sandbox.
pub(crate) struct Files {
    pub(crate) content: Content,
    /// The image whose changes they include.
    pub(crate) image: Option<KeptImage>,
}

pub(crate) enum Content {
    /// A `plain` tar is not an export, and holds the content of `/workspace`.
    Tar {
        tar: Chunks,
        plain: bool,
    },
    Disk(DiskCopy),
}

pub(crate) struct Dependencies {
    pub(crate) store: Store,
    pub(crate) replicas: Arc<Replicas>,
    /// Only a move to another host may lack this, and only if no snapshot is a disk.
    pub(crate) runtime: Option<Arc<dyn Runtime>>,
    /// A throwaway service has no storage.
    pub(crate) storage: Option<Storage>,
    /// Whether a snapshot may stay on this host's disk, which it may unless the config names a place.
    pub(crate) may_stay_on_host: bool,
    pub(crate) limits: SnapshotLimits,
}

pub(crate) struct Snapshots {
    store: Store,
    replicas: Arc<Replicas>,
    runtime: Option<Arc<dyn Runtime>>,
    storage: Option<Storage>,
    may_stay_on_host: bool,
    limits: SnapshotLimits,
    /// This is set once the chunks of the snapshots that the database does not know are safe from collection.
    unknown_are_safe: OnceCell<()>,
    measures: Semaphore,
}

/// The right to change one snapshot. If the snapshot is not ready when this is dropped, it is removed.
struct SnapshotGuard {
    snapshots: Arc<Snapshots>,
    id: String,
    lock: Option<NamedLock>,
    /// The writes of its files. A removal waits for them, or a file could appear after it.
    writes: TaskTracker,
}

impl SnapshotGuard {
    /// Unlocks the snapshot without removing it, for work that has tidied up after itself.
    fn release(mut self) {
        self.lock = None;
    }

    /// Removes the snapshot unless it is ready, and unlocks it.
    async fn tidy(self) -> Result<(), CallError> {
        self.writes.close();
        self.writes.wait().await;
        self.snapshots.remove_if_unready(&self.id).await?;
        self.release();
        Ok(())
    }

    /// Runs a write to its end, even if its caller hangs up.
    fn write<T: Send + 'static, F>(&self, write: F) -> impl Future<Output = Result<T, CallError>> + use<T, F>
    where
        F: Future<Output = std::io::Result<T>> + Send + 'static,
    {
        let task = self.writes.spawn(write);
        async { task.await.map_err(std::io::Error::other).flatten().map_err(unwritable) }
    }
}

impl Drop for SnapshotGuard {
    fn drop(&mut self) {
        let Some(lock) = self.lock.take() else { return };
        let (snapshots, writes) = (self.snapshots.clone(), self.writes.clone());
        let id = std::mem::take(&mut self.id);
        tokio::spawn(async move {
            writes.close();
            writes.wait().await;
            // If this fails, the next start of the service removes the snapshot.
            let _ = snapshots.remove_if_unready(&id).await;
            drop(lock);
        });
    }
}

impl Snapshots {
    pub(crate) fn new(dependencies: Dependencies) -> Arc<Self> {
        let Dependencies { store, replicas, runtime, storage, may_stay_on_host, limits } = dependencies;
        let (unknown_are_safe, measures) = (OnceCell::new(), Semaphore::new(MEASURES_AT_ONCE));
        Arc::new(Self {
            store,
            replicas,
            runtime,
            storage,
            may_stay_on_host,
            limits,
            unknown_are_safe,
            measures,
        })
    }

    /// Removes the unfinished snapshots that nobody is writing or deleting any more, and the chunks that are left.
    pub(crate) async fn remove_abandoned(self: &Arc<Self>) -> Result<(), CallError> {
        for id in self.store.snapshot_ids(false).await? {
            if let Ok(guard) = self.lock_snapshot(&id).await {
                match guard.tidy().await {
                    // A disk that is out of reach waits for a service that can reach it.
                    Err(error) if error.reason() == Reason::SnapshotDamaged => {}
                    tidied => tidied?,
                }
            }
        }
        self.collect_chunks().await
    }

    /// Removes snapshots that the store has marked for that. One that is still being written is removed by its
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

    /// Stores `files` as a snapshot with the id, owner and name of `draft`. If its id is a finished snapshot's, that
    /// is returned and `files` is not awaited. A tar that comes with no image has only its own word for one.
    pub(crate) async fn save(
        self: &Arc<Self>,
        mut draft: Snapshot,
        tenant: &Tenant,
        files: impl Future<Output = Result<Files, CallError>>,
    ) -> Result<Snapshot, CallError> {
        if let Some(first) = self.find(&draft.id).await? {
            return Ok(first);
        }
        let guard = self.lock_snapshot(&draft.id).await?;
        if let Some(first) = self.find(&draft.id).await? {
            return Ok(first);
        }
        self.check_disk()?;
        // An attempt that a crash cut short may have left files and a charge.
        self.remove_if_unready(&draft.id).await?;
        self.store.save_snapshot(&draft, false).await?;
        let written = async {
            self.admit(&draft, tenant).await?;
            let files = files.await?;
            draft.image.clone_from(&files.image);
            let _no_other_disk = match &files.content {
                Content::Disk(copy) if self.keeps_disks() => {
                    Some(self.write_disk(&mut draft, tenant, copy, &guard).await?)
                }
                _ => {
                    let (tar, _) = self.tar_of(files).await?;
                    self.write_chunks(&mut draft, tenant, tar, &guard).await.map(|()| None)?
                }
            };
            let (storage, snapshot, tenant_name) =
                (self.storage_of(draft.form)?, draft.clone(), tenant.name.clone());
            guard.write(async move { description::write(&storage, &snapshot, &tenant_name).await }).await?;
            if self.store.save_snapshot(&draft, true).await? {
                return Ok(());
            }
            Err(CallError::destroyed(
                "the snapshot's owner was erased while it was written, so it is not kept",
            ))
        };
        if let Err(error) = written.await {
            // The snapshot is removed before the reply, so that the caller's next try has the quota back.
            guard.tidy().await?;
            return Err(error);
        }
        guard.release();
        Ok(draft)
    }

    pub(crate) async fn delete(self: &Arc<Self>, snapshot: &Snapshot) -> Result<(), CallError> {
        self.storage_of(snapshot.form)?;
        let guard = self.lock_snapshot(&snapshot.id).await?;
        let no_other_disk = self.pass_on_disk_charge(snapshot).await?;
        self.store.save_snapshot(snapshot, false).await?;
        drop(no_other_disk);
        guard.tidy().await
    }

    async fn lock_snapshot(self: &Arc<Self>, id: &str) -> Result<SnapshotGuard, CallError> {
        match self.replicas.try_lock(&lock_name(id)).await? {
            None => Err(CallError::new(
                Reason::Unavailable,
                "another call is working on that snapshot; try again",
            )),
            lock => {
                Ok(SnapshotGuard { snapshots: self.clone(), id: id.into(), lock, writes: TaskTracker::new() })
            }
        }
    }

    /// Removes a snapshot's files and row unless it is ready. The id is safe in a path, since the service
    /// makes ids and no caller does.
    async fn remove_if_unready(&self, id: &str) -> Result<(), CallError> {
        let Some((snapshot, false)) = self.store.snapshot(id).await? else { return Ok(()) };
        // Without its row, nothing would ever remove the disk.
        self.storage_of(snapshot.form)?;
        // A row that was never ready does not say whether its snapshot became a disk.
        let on_host = self.host_storage().map(|storage| (storage, Form::Disk));
        let stored = (snapshot.form != Form::Disk).then_some((self.storage()?.clone(), snapshot.form));
        for (storage, form) in on_host.into_iter().chain(stored) {
            for name in [description_file(id, form), content_file(id, form)] {
                storage.remove(&name).await.map_err(unwritable)?;
            }
        }
        if snapshot.form != Form::Chunks {
            return Ok(self.store.remove_snapshot(id).await?);
        }
        self.unknown_are_safe.get_or_try_init(|| self.protect_unknown()).await?;
        self.store.remove_snapshot(id).await?;
        self.collect_chunks().await
    }

    fn storage(&self) -> Result<&Storage, CallError> {
        self.storage
            .as_ref()
            .ok_or_else(|| CallError::new(Reason::Unsupported, "a throwaway service keeps no snapshots"))
    }

    /// The place of the files of a snapshot in this form.
    fn storage_of(&self, form: Form) -> Result<Storage, CallError> {
        match form {
            Form::Disk => self.host_storage().ok_or_else(disks::out_of_reach),
            Form::Tar | Form::Chunks => self.storage().cloned(),
        }
    }
}

fn lock_name(id: &str) -> String {
    format!("snapshot {id}")
}

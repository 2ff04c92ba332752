//! Snapshots as copies of disks, which share blocks with their sandboxes and with each other.
//!
//! Each is charged for the blocks that it does not share with its key's previous one. So every block is counted at
//! least once.

use std::io;

use berth_proto::v1::Reason;
use futures_util::TryStreamExt;
use sha2::{Digest, Sha256};
use tokio::task::spawn_blocking;

use super::{
    SnapshotGuard, Snapshots,
    place::{content_file, unwritable},
    reading::unreadable,
};
use crate::{
    access::Tenant,
    domain::{CallError, KeptImage},
    link::Chunks,
    replicas::NamedLock,
    runtime::{DiskCopy, SharedDisks},
    storage::Storage,
    store::{Form, Snapshot},
};

/// Reading this much takes about as long as copying a disk, so such a snapshot's tar is measured at once.
const QUICK_TO_READ_BYTES: u64 = 8 << 20;

pub(super) fn out_of_reach() -> CallError {
    CallError::new(
        Reason::SnapshotDamaged,
        "the snapshot is kept with the sandboxes' disks, which this service cannot reach; run the service as root on \
         the host that made it, with the same `instance` and `disks`, or bring it here with `berth backup`",
    )
}

impl Snapshots {
    fn shared_disks(&self) -> Option<&dyn SharedDisks> {
        self.runtime.as_ref()?.shared_disks()
    }

    pub(super) fn host_storage(&self) -> Option<Storage> {
        Some(Storage::folder(self.shared_disks()?.snapshot_folder()?))
    }

    /// Whether a snapshot of a disk that shares blocks is a disk too.
    pub(crate) fn keeps_disks(&self) -> bool {
        self.may_stay_on_host && self.host_storage().is_some()
    }

    pub(super) fn open_disk(&self, snapshot: &Snapshot) -> Result<DiskCopy, CallError> {
        let folder = self.shared_disks().and_then(SharedDisks::snapshot_folder).ok_or_else(out_of_reach)?;
        let path = folder.join(content_file(&snapshot.id, Form::Disk));
        DiskCopy::open(&path, snapshot.size).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => out_of_reach(),
            _ => unreadable(&snapshot.id, cause),
        })
    }

    pub(super) async fn pack_disk(
        &self,
        copy: &DiskCopy,
        image: Option<&KeptImage>,
    ) -> Result<Chunks, CallError> {
        if let (Some(runtime), Some(image)) = (&self.runtime, image) {
            runtime.pull(image).await?.try_for_each(async |_| Ok(())).await?;
        }
        Ok(self.shared_disks().ok_or_else(out_of_reach)?.pack(copy, image).await?)
    }

    /// Keeps the copy as the snapshot's file. Hold the returned lock until the snapshot is ready.
    pub(super) async fn write_disk(
        &self,
        draft: &mut Snapshot,
        tenant: &Tenant,
        copy: &DiskCopy,
        guard: &SnapshotGuard,
    ) -> Result<NamedLock, CallError> {
        let folder = self.shared_disks().and_then(SharedDisks::snapshot_folder).ok_or_else(out_of_reach)?;
        (draft.form, draft.size) = (Form::Disk, copy.used_bytes);
        if copy.used_bytes <= QUICK_TO_READ_BYTES {
            (draft.size, draft.sha256) = self.measure_tar(copy, draft).await?;
        }
        let lock = self.lock_disks_of(draft).await?;
        let bytes = self.bytes_after(self.store.disk_before(draft).await?, copy.clone()).await?;
        self.count_bytes(draft, tenant, bytes).await?;
        let (copy, path) = (copy.clone(), folder.join(content_file(&draft.id, Form::Disk)));
        guard.write(async { spawn_blocking(move || copy.keep_as(&path)).await? }).await?;
        Ok(lock)
    }

    /// Charges the snapshot that follows this one as if this one were gone. Hold the returned lock until it is.
    pub(super) async fn pass_on_disk_charge(
        &self,
        snapshot: &Snapshot,
    ) -> Result<Option<NamedLock>, CallError> {
        if snapshot.form != Form::Disk {
            return Ok(None);
        }
        let lock = self.lock_disks_of(snapshot).await?;
        if let Some(next) = self.store.disk_after(snapshot).await?
            && let Ok(copy) = self.open_disk(&next)
        {
            let bytes = self.bytes_after(self.store.disk_before(snapshot).await?, copy).await?;
            self.store.set_snapshot_charge(&next.id, bytes).await?;
        }
        Ok(Some(lock))
    }

    /// Returns the snapshot with the size and the hash of its tar. For a large disk, the first call reads every file.
    pub(crate) async fn measured(&self, snapshot: Snapshot) -> Result<Snapshot, CallError> {
        if !snapshot.sha256.is_empty() {
            return Ok(snapshot);
        }
        let _one_at_a_time = self.replicas.lock(&format!("measuring for {}", snapshot.tenant)).await?;
        let mut snapshot = self.find(&snapshot.id).await?.unwrap_or(snapshot);
        if snapshot.sha256.is_empty() {
            let _turn = self.measures.acquire().await;
            (snapshot.size, snapshot.sha256) =
                self.measure_tar(&self.open_disk(&snapshot)?, &snapshot).await?;
            self.store.set_snapshot_tar(&snapshot.id, snapshot.size, &snapshot.sha256).await?;
        }
        Ok(snapshot)
    }

    async fn measure_tar(&self, copy: &DiskCopy, snapshot: &Snapshot) -> Result<(u64, String), CallError> {
        let mut tar = self.pack_disk(copy, snapshot.image.as_ref()).await?;
        let (mut size, mut hash) = (0, Sha256::new());
        while let Some(data) = tar.try_next().await? {
            size += data.len() as u64;
            hash.update(data);
        }
        Ok((size, hex::encode(hash.finalize())))
    }

    async fn bytes_after(&self, previous: Option<Snapshot>, copy: DiskCopy) -> Result<u64, CallError> {
        let previous = previous.and_then(|previous| self.open_disk(&previous).ok());
        let counted = spawn_blocking(move || copy.bytes_not_in(previous.as_ref())).await;
        counted.map_err(io::Error::other).flatten().map_err(unwritable)
    }

    async fn lock_disks_of(&self, snapshot: &Snapshot) -> Result<NamedLock, CallError> {
        self.replicas.lock(&format!("disks of {} {}", snapshot.tenant, snapshot.key)).await
    }
}

//! Snapshots: tar files in the data folder, each beside a description from which its row can be rebuilt.

mod archive;

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, SeekFrom},
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use berth_proto::{
    error,
    limits::CHUNK_BYTES,
    v1::{Reason, Recovered},
};
use bytesize::ByteSize;
use futures_util::{StreamExt, TryStreamExt};
use sha2::{Digest, Sha256};
use tokio::io::{AsyncSeekExt, AsyncWriteExt};
use tokio_util::io::ReaderStream;
use tonic::Status;

use crate::{
    access::{Access, QuotaChange, Tenant},
    lifecycle::Files,
    link::Chunks,
    lock,
    store::{Snapshot, Store},
};

/// How much is written between checks of the quota.
const QUOTA_STEP: u64 = 1 << 20;
const TAR: &str = "tar";
/// The name carries the format's version.
const DESCRIPTION: &str = "v1.json";

pub(crate) struct Snapshots {
    store: Store,
    /// A throwaway service has none.
    folder: Option<PathBuf>,
    /// The ids that are being written or deleted.
    busy: Mutex<HashSet<String>>,
}

/// The right to change one snapshot. Unless that ends up ready, it is removed when this is dropped.
struct Hold(Arc<Snapshots>, String);

impl Hold {
    /// For work that has tidied up after itself.
    fn release(mut self) {
        lock(&self.0.busy).remove(&std::mem::take(&mut self.1));
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let (snapshots, id) = (self.0.clone(), std::mem::take(&mut self.1));
        if id.is_empty() {
            return;
        }
        tokio::spawn(async move {
            // What fails here is done at the next start.
            let _ = snapshots.remove_if_unready(&id).await;
            lock(&snapshots.busy).remove(&id);
        });
    }
}

impl Snapshots {
    pub(crate) async fn open(store: Store, folder: Option<PathBuf>) -> Result<Arc<Self>, Status> {
        folder.as_ref().map(fs::create_dir_all).transpose().map_err(unwritable)?;
        let snapshots = Arc::new(Self { store, folder, busy: Mutex::default() });
        for id in snapshots.store.unready_snapshots().await? {
            snapshots.remove_if_unready(&id).await?;
        }
        Ok(snapshots)
    }

    pub(crate) async fn find(&self, id: &str) -> Result<Option<Snapshot>, Status> {
        Ok(self.store.snapshot(id).await?.filter(|(_, ready)| *ready).map(|(snapshot, _)| snapshot))
    }

    /// `draft` gives the names. If its id is a finished snapshot's, that is returned and `tar` is not awaited.
    pub(crate) async fn save(
        self: &Arc<Self>,
        mut draft: Snapshot,
        tenant: &Tenant,
        tar: impl Future<Output = Result<Chunks, Status>>,
    ) -> Result<Snapshot, Status> {
        if let Some(first) = self.find(&draft.id).await? {
            return Ok(first);
        }
        let hold = self.hold(&draft.id)?;
        if let Some(first) = self.find(&draft.id).await? {
            return Ok(first);
        }
        let path = self.path(&draft.id, TAR)?;
        self.store.save_snapshot(&draft, false).await?;
        let written = async {
            self.write(&mut draft, tenant, tar.await?).await?;
            draft.plain = blocking(move || archive::examine(&File::open(path).map_err(unwritable)?)).await?;
            self.describe(&draft).await
        };
        if let Err(status) = written.await {
            // Before the reply, so that the caller's next try has the quota back.
            self.remove_if_unready(&draft.id).await?;
            hold.release();
            return Err(status);
        }
        self.store.save_snapshot(&draft, true).await?;
        hold.release();
        Ok(draft)
    }

    async fn write(&self, draft: &mut Snapshot, tenant: &Tenant, mut tar: Chunks) -> Result<(), Status> {
        let created = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(self.path(&draft.id, TAR)?);
        let mut file = tokio::fs::File::from_std(created.map_err(unwritable)?);
        let (mut hash, mut counted) = (Sha256::new(), 0);
        while let Some(data) = tar.try_next().await? {
            draft.size += data.len() as u64;
            if draft.size - counted >= QUOTA_STEP && tenant.quota().snapshot_bytes.is_some() {
                counted = self.count(draft, tenant).await?;
            }
            hash.update(&data);
            file.write_all(&data).await.map_err(unwritable)?;
        }
        self.count(draft, tenant).await?;
        draft.sha256 = format!("{:x}", hash.finalize());
        file.flush().await.and(file.sync_all().await).map_err(unwritable)
    }

    async fn count(&self, draft: &Snapshot, tenant: &Tenant) -> Result<u64, Status> {
        let quota = tenant.quota().snapshot_bytes;
        if self.store.grow_snapshot(draft, quota).await? {
            return Ok(draft.size);
        }
        let quota = ByteSize(quota.unwrap_or_default());
        let message =
            format!("tenant {} would pass its quota of {quota} of snapshots; delete some", tenant.name);
        Err(error(Reason::QuotaExceeded, message))
    }

    async fn describe(&self, snapshot: &Snapshot) -> Result<(), Status> {
        let (path, text) = (self.path(&snapshot.id, DESCRIPTION)?, serde_json::json!(snapshot).to_string());
        blocking(move || crate::data_dir::replace(&path, &text, 0o600).map_err(unwritable)).await
    }

    pub(crate) async fn delete(self: &Arc<Self>, snapshot: &Snapshot) -> Result<(), Status> {
        let hold = self.hold(&snapshot.id)?;
        self.store.save_snapshot(snapshot, false).await?;
        self.remove_if_unready(&snapshot.id).await.map(|()| hold.release())
    }

    /// Reads the whole file once before it hands out any, so that damage is found while nothing has changed.
    pub(crate) async fn files(&self, snapshot: Snapshot) -> Result<Files, Status> {
        let (path, expected) = (self.path(&snapshot.id, TAR)?, snapshot.clone());
        let verify = move || {
            let mut hash = Sha256::new();
            let mut file =
                io::BufReader::with_capacity(CHUNK_BYTES, File::open(path).map_err(damaged(&expected.id))?);
            io::copy(&mut file, &mut hash).map_err(damaged(&expected.id))?;
            let is_intact = format!("{:x}", hash.finalize()) == expected.sha256;
            is_intact
                .then_some(())
                .ok_or_else(|| damaged(&expected.id)(io::Error::other("its checksum is wrong")))
        };
        blocking(verify).await?;
        Ok(Files { tar: self.read(&snapshot, 0).await?, plain: snapshot.plain })
    }

    pub(crate) async fn read(&self, snapshot: &Snapshot, offset: u64) -> Result<Chunks, Status> {
        if offset > snapshot.size {
            return Err(error(
                Reason::OffsetPastEnd,
                format!("offset {offset} is past the snapshot's {} bytes", snapshot.size),
            ));
        }
        let opened = async {
            let mut file = tokio::fs::File::open(self.path(&snapshot.id, TAR).unwrap_or_default()).await?;
            if file.metadata().await?.len() != snapshot.size {
                return Err(io::Error::other("its size is wrong"));
            }
            file.seek(SeekFrom::Start(offset)).await.map(|_| file)
        };
        let file = opened.await.map_err(damaged(&snapshot.id))?;
        Ok(ReaderStream::with_capacity(file, CHUNK_BYTES).map_err(damaged(&snapshot.id)).boxed())
    }

    /// Gives each described file that has no row its row again.
    pub(crate) async fn recover(
        self: &Arc<Self>,
        access: &Access,
        dry_run: bool,
    ) -> Result<Vec<Recovered>, Status> {
        let mut found = Vec::new();
        let Some(folder) = &self.folder else { return Ok(found) };
        for entry in
            fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>).map_err(unwritable)?
        {
            let name = entry.file_name().to_string_lossy().into_owned();
            let Some((id, DESCRIPTION)) = name.split_once('.') else { continue };
            let Ok(_hold) = self.hold(id) else { continue };
            if self.store.snapshot(id).await?.is_some() || !entry.path().exists() {
                continue;
            }
            let mut report = Recovered { snapshot_id: id.into(), ..Default::default() };
            match fs::read(entry.path()).and_then(|text| Ok(serde_json::from_slice::<Snapshot>(&text)?)) {
                Ok(snapshot) => {
                    if !dry_run {
                        access.change_quota(&snapshot.tenant, QuotaChange::default()).await?;
                        self.store
                            .save_snapshot(&Snapshot { id: id.into(), ..snapshot.clone() }, true)
                            .await?;
                    }
                    (report.tenant, report.key, report.recovered_key) =
                        (snapshot.tenant, snapshot.key.clone(), snapshot.key);
                }
                Err(cause) => {
                    report.problem =
                        format!("{name} cannot be read ({cause}); import the tar beside it by hand")
                }
            }
            found.push(report);
        }
        Ok(found)
    }

    fn hold(self: &Arc<Self>, id: &str) -> Result<Hold, Status> {
        if !lock(&self.busy).insert(id.into()) {
            return Err(error(Reason::Unavailable, "another call is working on that snapshot; try again"));
        }
        Ok(Hold(self.clone(), id.into()))
    }

    async fn remove_if_unready(&self, id: &str) -> Result<(), Status> {
        if self.store.snapshot(id).await?.is_some_and(|(_, ready)| !ready) {
            for kind in [DESCRIPTION, TAR] {
                match tokio::fs::remove_file(self.path(id, kind)?).await {
                    Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(unwritable(cause)),
                    _ => {}
                }
            }
            self.store.remove_snapshot(id).await?;
        }
        Ok(())
    }

    /// Ids are made by the service, never by a caller.
    fn path(&self, id: &str, kind: &str) -> Result<PathBuf, Status> {
        let folder = self
            .folder
            .as_ref()
            .ok_or_else(|| error(Reason::Unsupported, "a throwaway service keeps no snapshots"))?;
        Ok(folder.join(format!("{id}.{kind}")))
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Status> + Send + 'static,
) -> Result<T, Status> {
    tokio::task::spawn_blocking(work).await.map_err(|cause| unwritable(cause.into()))?
}

fn unwritable(cause: io::Error) -> Status {
    error(
        Reason::Internal,
        format!("cannot store snapshots ({cause}); check the disk that holds the service's data folder"),
    )
}

fn damaged(id: &str) -> impl Fn(io::Error) -> Status + use<> {
    let id = id.to_owned();
    move |cause| {
        error(
            Reason::SnapshotDamaged,
            format!(
                "the file of snapshot {id} is damaged ({cause}); restore it from a backup, or use another"
            ),
        )
    }
}

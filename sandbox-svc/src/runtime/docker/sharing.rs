//! Forks, snapshots and restores that share blocks, for units whose disks are in the pool.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering},
};

use async_trait::async_trait;
use berth_proto::{
    sandbox::PRIVATE_FOLDER,
    v1::{DiskLimit, Isolation, Reason},
};
use bytes::Bytes;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use rustix::mount::{UnmountFlags, mount_bind, unmount};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;

use super::{
    DockerRuntime,
    capture::capture,
    disk::{self, HardDisks, PLUGGED_IN, mount_disk},
    growth, loop_device,
    mounts::{ensure_folder, in_namespace},
    pack::pack,
    root::namespace_of,
};
use crate::{
    config::Template,
    domain::{CallError, KeptImage},
    host::{Disk, is_disk_full},
    runtime::{
        DiskCopy, Result, Runtime, RuntimeError, SharedDisks, WriteCounters, shared_disks::give_name,
        stored_folders,
    },
};

impl DockerRuntime {
    /// Runs blocking work on the disks. `step` completes "cannot".
    pub(super) async fn on_disks<T: Send + 'static>(
        &self,
        step: &str,
        work: impl FnOnce(&HardDisks) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let disks = self
            .hard_disks
            .clone()
            .map_err(|lack| RuntimeError::Refused(format!("cannot {step}; for that, {lack}")))?;
        let folder = disks.pool.path.display().to_string();
        let done = tokio::task::spawn_blocking(move || work(&disks)).await;
        done.map_err(io::Error::other).flatten().map_err(|cause| {
            if is_disk_full(&cause) {
                return RuntimeError::Full(format!("cannot {step}, since the disk of {folder} is full; free some room there"));
            }
            RuntimeError::Refused(format!(
                "cannot {step} ({cause}); check {folder}, and the free space and loop devices of Docker's host"
            ))
        })
    }
}

#[async_trait]
impl SharedDisks for DockerRuntime {
    async fn capture(&self, unit: &str, template: &Template) -> Result<Option<DiskCopy>> {
        let (unit, limit) = (unit.to_owned(), template.disk);
        self.on_disks("copy the sandbox's disk", move |disks| {
            let Some(pool) = disks.pool.existing()?.filter(|pool| pool.shares_blocks) else {
                return Ok(None);
            };
            let fits = pool.disk_of(&unit).metadata().is_ok_and(|image| disk::fits(&image, limit));
            fits.then(|| capture(&pool, &unit)).transpose()
        })
        .await
    }

    fn fits(&self, copy: &DiskCopy, template: &Template) -> bool {
        self.disk_limit(template) == DiskLimit::Hard
            && copy.image.metadata().is_ok_and(|image| disk::fits(&image, template.disk))
    }

    async fn install(&self, unit: &str, copy: &DiskCopy) -> Result<()> {
        let (unit, image) = (unit.to_owned(), copy.image.clone());
        self.on_disks("give the sandbox its disk", move |disks| {
            let pool = disks.pool.open()?;
            give_name(&pool.clone_of(&image)?, &pool.disk_of(&unit))
        })
        .await
    }

    fn can_plug_in(&self, template: &Template) -> bool {
        // The service can reach only the host kernel's mounts, and a root that is kept cannot be replaced.
        self.disk_limit(template) == DiskLimit::Hard
            && self.isolation(template) == Isolation::Container
            && template.kept.is_none()
            && !template.e2b_user
    }

    async fn plug_in(&self, unit: &str, template: &Template) -> Result<()> {
        let container = self.engine.unless_unresponsive(self.inspect(unit)).await?.unwrap_or_default();
        let folders: Vec<_> = stored_folders(template).collect();
        let (unit, limit) = (unit.to_owned(), template.disk);
        self.on_disks("mount the sandbox's disk", move |disks| {
            let is_nested = |target: &str| {
                folders.iter().any(|(_, folder)| target != *folder && Path::new(target).starts_with(folder))
            };
            if container
                .mounts
                .iter()
                .flatten()
                .filter_map(|mount| mount.destination.as_deref())
                .any(is_nested)
            {
                return Err(io::Error::other("a volume is mounted inside one of its folders"));
            }
            let attached = disks.attach(&unit, limit, false)?;
            let disk = mount_disk(&attached.device)?;
            disk.as_root(|| disk::parts().try_for_each(|part| ensure_folder(Path::new(part))))?;
            File::create(attached.volume.join(PLUGGED_IN))?;
            in_namespace(Some(&namespace_of(&container)?), || {
                for folder in folders.iter().rev().map(|(_, folder)| *folder).chain([PRIVATE_FOLDER]) {
                    unmount(folder, UnmountFlags::DETACH)?;
                }
                disk.mount_at(Path::new(PRIVATE_FOLDER))?;
                folders.iter().try_for_each(|(part, folder)| {
                    Ok(mount_bind(Path::new(PRIVATE_FOLDER).join(part), *folder)?)
                })
            })
        })
        .await
    }

    async fn stopped_disk(&self, unit: &str) -> Option<DiskCopy> {
        let unit = unit.to_owned();
        let locked = self.on_disks("open the sandbox's disk", move |disks| {
            let pool =
                disks.pool.existing()?.filter(|pool| pool.shares_blocks).ok_or(io::ErrorKind::NotFound)?;
            loop_device::lock_detached(&pool.disk_of(&unit))
        });
        Some(DiskCopy { image: Arc::new(locked.await.ok()?), used_bytes: 0 })
    }

    async fn pack(
        &self,
        copy: &DiskCopy,
        image: Option<&KeptImage>,
    ) -> Result<BoxStream<'static, Result<Bytes, CallError>>> {
        let mut layers = None;
        if let (Some(kept), Ok(disks)) = (image, &self.hard_disks) {
            let found = self.find_image(&Template::default().on_image(Some(kept.clone()))).await?;
            layers = Some(self.layers_of(&found, disks).await?);
        }
        let (original, image) = (copy.image.clone(), image.cloned());
        let (sender, pieces) = mpsc::channel(2);
        let (report, outcome) = oneshot::channel();
        self.on_disks("read the sandbox's disk", move |disks| {
            let clone = disks.pool.open()?.clone_of(&original)?;
            let stage = disks.pool.path.clone();
            std::thread::Builder::new().spawn(move || {
                let changed = image.as_ref().zip(layers.as_ref().map(|(layers, _in_use)| layers));
                let _ = report.send(pack(&clone, changed, &stage, sender));
            })
        })
        .await?;
        let failure = stream::once(outcome).filter_map(async |outcome| {
            let cause = outcome.map_err(io::Error::other).flatten().err()?;
            Some(Err(CallError::new(Reason::FileIo, format!("cannot pack the sandbox's files: {cause}"))))
        });
        Ok(ReceiverStream::new(pieces).map(Ok).chain(failure).boxed())
    }

    async fn keep_mounted(&self, unit: &str) -> Option<File> {
        let unit = unit.to_owned();
        let mount = move |disks: &HardDisks| {
            let device = disks.image_of(&unit)?.and_then(|image| loop_device::find(&image));
            device.map(|device| Ok(mount_disk(&device)?.root)).transpose()
        };
        self.on_disks("hold the sandbox's disk", mount).await.ok()?
    }

    async fn limit_growth(&self, reserve_bytes: Option<u64>) -> Result<()> {
        let may_have_gvisor = self.may_have_gvisor.load(Ordering::Relaxed);
        let limit = move |disks: &HardDisks| {
            let spare_bytes = || match (reserve_bytes, Disk::of(&disks.pool.path)) {
                (Some(reserve), Some(host)) => host.free.saturating_sub(reserve),
                _ => u64::MAX,
            };
            disks.pool.existing()?.map_or(Ok(()), |pool| growth::limit(&pool, may_have_gvisor, spare_bytes))
        };
        self.on_disks("limit the growth of the disks", limit).await
    }

    async fn write_counters(&self, unit: &str) -> Result<Option<WriteCounters>> {
        let container = self.engine.unless_unresponsive(self.inspect(unit)).await?.unwrap_or_default();
        let unit = unit.to_owned();
        self.on_disks("count the sandbox's writes", move |disks| {
            let Some(image) = disks.image_of(&unit)? else { return Ok(None) };
            let device = loop_device::find(&image).ok_or(io::ErrorKind::NotFound)?;
            let pid = container.state.and_then(|state| state.pid).unwrap_or_default();
            WriteCounters::find(&device, &fs::read_to_string(format!("/proc/{pid}/cgroup"))?).map(Some)
        })
        .await
    }

    fn snapshot_folder(&self) -> Option<PathBuf> {
        let pool = self.hard_disks.as_ref().ok()?.pool.existing().ok()??;
        pool.shares_blocks.then(|| pool.snapshots())
    }
}

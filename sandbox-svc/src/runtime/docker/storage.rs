//! A unit's volumes. A unit keeps the kind of storage that it was made with, whatever the config now
//! says.

use std::{collections::HashMap, fs, io, path::PathBuf, time::Duration};

use berth_proto::{
    sandbox::{DURABLE_FOLDERS, GuestSettings, PRIVATE_FOLDER},
    v1::DiskLimit,
};
use bollard::models::{ContainerCreateBody, Mount, VolumeCreateRequest};
use futures_util::future::try_join_all;
use tracing::warn;

use super::{
    DockerRuntime, Launch,
    capture::thaw_abandoned,
    container::{bind, mount},
    disk::{self, Attached, HardDisks},
    engine::Image,
};
use crate::{
    config::Template,
    runtime::{Result, Runtime, RuntimeError, UNIT_LABEL, stored_folders},
};

const DISK: &str = "disk";
const PRIVATE: &str = "private";
/// Marks an empty volume that the engine made in place of one that had gone.
const SUBSTITUTE_LABEL: &str = "berth.substitute";

pub(super) enum Storage {
    /// A volume for each folder.
    Volumes,
    /// One volume, which is a file system of its own, with the folders inside it.
    Disk(Attached),
}

impl Storage {
    /// A disk is never shrunk, so a limit that was lowered afterwards is watched.
    pub(super) fn limit(&self) -> DiskLimit {
        match self {
            Self::Disk(disk) if disk.fits_limit => DiskLimit::Hard,
            _ => DiskLimit::Watched,
        }
    }
}

fn volume(unit: &str, part: &str) -> String {
    format!("berth-{unit}-{part}")
}

pub(super) fn disk_volume(unit: &str) -> String {
    volume(unit, DISK)
}

/// Has the engine copy the image's files into the new volumes that are to begin with them.
pub(super) fn seed_from_image(container: &mut ContainerCreateBody, settings: &GuestSettings) {
    for mount in container.host_config.iter_mut().flat_map(|host| host.mounts.iter_mut().flatten()) {
        let is_seeded =
            mount.target.as_deref().is_some_and(|folder| settings.seeded_folders().contains(&folder));
        if let Some(options) = mount.volume_options.as_mut().filter(|_| is_seeded) {
            options.no_copy = None;
        }
    }
}

fn image_volume(unit: &str, index: usize) -> String {
    volume(unit, &format!("image-{index}"))
}

/// Marks the volumes that the engine would make in place of missing ones. It makes any missing volume
/// that a container names, and applies a mount's labels only to a volume that it makes.
pub(super) fn label_substitutes(container: &mut ContainerCreateBody) {
    let mounts = container.host_config.iter_mut().flat_map(|host| host.mounts.iter_mut().flatten());
    for labels in mounts.filter_map(|mount| mount.volume_options.as_mut()?.labels.as_mut()) {
        if labels.contains_key(UNIT_LABEL) {
            labels.insert(SUBSTITUTE_LABEL.into(), String::new());
        }
    }
}

impl DockerRuntime {
    /// Fails with [`RuntimeError::Lost`] unless every part of the unit's storage is there.
    pub(super) async fn find_storage(&self, unit: &str) -> Result<()> {
        let lost = |how: String| Err(RuntimeError::Lost(how));
        if self.throwaway {
            // A throwaway unit's volumes go when its container stops.
            let is_there = self.inspect(unit).await?.is_some();
            return if is_there { Ok(()) } else { lost("its container has ended".into()) };
        }
        if self.has_disk(unit).await? {
            return Ok(());
        }
        if self.engine.has_volume(&disk_volume(unit)).await? {
            return match &self.hard_disks {
                Ok(disks) => lost(format!("its disk is not in {}", disks.pool.path.display())),
                Err(_) => Ok(()),
            };
        }
        let parts: Vec<_> = DURABLE_FOLDERS.iter().map(|(part, _)| *part).chain([PRIVATE]).collect();
        let mut missing = Vec::new();
        for name in parts.iter().map(|part| volume(unit, part)) {
            let found = self.engine.volume(&name).await?;
            if found.is_none_or(|found| found.labels.contains_key(SUBSTITUTE_LABEL)) {
                missing.push(name);
            }
        }
        match missing.len() {
            0 => Ok(()),
            all if all == parts.len() => {
                lost(format!("Docker has none of its volumes, named {}", volume(unit, "*")))
            }
            _ => lost(format!("Docker no longer has the volumes {}", missing.join(", "))),
        }
    }

    /// Checks the disk of a unit that did not start. Fails with [`RuntimeError::Lost`] if its disk is
    /// past repair.
    pub(super) async fn check_disk(&self, unit: &str) -> Result<()> {
        let unit = unit.to_owned();
        if self.on_disks("check the disk", move |disks| Ok(disks.is_damaged(&unit))).await.unwrap_or(false) {
            return Err(RuntimeError::Lost("the file system on its disk is damaged".into()));
        }
        Ok(())
    }

    async fn has_disk(&self, unit: &str) -> Result<bool> {
        if self.hard_disks.is_err() {
            return Ok(false);
        }
        let unit = unit.to_owned();
        self.on_disks("look for the sandbox's disk", move |disks| Ok(disks.image_of(&unit)?.is_some())).await
    }

    pub(super) async fn units_in_pool(&self) -> Result<Vec<String>> {
        if self.hard_disks.is_err() {
            return Ok(Vec::new());
        }
        let list = |disks: &HardDisks| disks.pool.existing()?.map_or(Ok(Vec::new()), |pool| pool.units());
        self.on_disks("list the sandboxes' disks", list).await
    }

    /// A process that writes to a frozen disk cannot even be killed, so this comes before anything that waits for one.
    pub(super) async fn thaw_abandoned_disks(&self) {
        if self.shared_disks().is_some() {
            let thaw =
                |disks: &HardDisks| disks.pool.existing()?.map_or(Ok(()), |pool| thaw_abandoned(&pool));
            if let Err(cause) = self.on_disks("thaw a disk", thaw).await {
                warn!("{cause}");
            }
        }
    }

    async fn remove_disk(&self, unit: &str) -> Result<()> {
        let unit = unit.to_owned();
        let remove = move |disks: &HardDisks| {
            let Some(pool) = disks.pool.existing()? else { return Ok(None) };
            match fs::remove_file(pool.disk_of(&unit)) {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
                removed => removed.map(|()| Some(pool)),
            }
        };
        if let Some(pool) = self.on_disks("remove the sandbox's disk", remove).await? {
            tokio::spawn(async move {
                // The kernel frees the blocks in the background, once the loop device has gone.
                tokio::time::sleep(Duration::from_secs(1)).await;
                let _ = tokio::task::spawn_blocking(move || pool.return_room()).await;
            });
        }
        Ok(())
    }

    pub(super) async fn prepare_storage(
        &self,
        unit: &str,
        template: &Template,
        kind: Launch,
    ) -> Result<Storage> {
        let name = volume(unit, DISK);
        if kind == Launch::Resume {
            self.find_storage(unit).await?;
        }
        if self.throwaway {
            return Ok(Storage::Volumes);
        }
        let exists = self.engine.has_volume(&name).await?;
        if !exists
            && !self.has_disk(unit).await?
            && (kind != Launch::New
                || self.disk_limit(template) == DiskLimit::Watched
                || self.engine.has_volume(&volume(unit, DURABLE_FOLDERS[0].0)).await?)
        {
            return Ok(Storage::Volumes);
        }
        let disks = self.hard_disks.as_ref().map_err(|lack| {
            RuntimeError::Refused(format!(
                "this sandbox's files are on a disk of its own; to mount it, {lack}"
            ))
        })?;
        if !exists {
            let request = VolumeCreateRequest {
                name: Some(name.clone()),
                driver_opts: Some(disks.volume_options(&name)),
                labels: Some(self.unit_labels(unit)),
                ..Default::default()
            };
            self.engine.api.create_volume(request).await.map_err(self.engine.failed("create a volume"))?;
        }
        let _no_move = self.move_old_disk(unit).await?;
        let (unit, limit) = (unit.to_owned(), template.disk);
        let attach = move |disks: &HardDisks| disks.attach(&unit, limit, kind != Launch::Resume);
        self.on_disks("prepare the sandbox's disk", attach).await.map(Storage::Disk)
    }

    /// Where the unit's private storage may be on this host, if this service can reach the engine's volumes.
    pub(super) fn private_folders(&self, unit: &str) -> Vec<PathBuf> {
        self.hard_disks
            .iter()
            .flat_map(|disks| [DISK, PRIVATE].map(|part| disks.mount_point(&volume(unit, part))))
            .collect()
    }

    pub(super) fn storage_mounts(
        &self,
        unit: &str,
        template: &Template,
        storage: &Storage,
        labels: &HashMap<String, String>,
    ) -> Vec<Mount> {
        let named = |part, folder| mount((!self.throwaway).then(|| volume(unit, part)), folder, labels);
        let folders = stored_folders(template).map(|(part, folder)| match storage {
            Storage::Volumes => named(part, folder),
            // The engine mounts every volume on the host before it resolves any bind mount.
            Storage::Disk(disk) => bind(disk.mount_point.join(part), folder),
        });
        let private_part = if matches!(storage, Storage::Volumes) { PRIVATE } else { DISK };
        folders.chain([named(private_part, PRIVATE_FOLDER)]).collect()
    }

    /// An image's `VOLUME` would be writable and outside the disk limit, so it becomes a read-only copy.
    /// The engine allows that only for a named volume; the guest watches any other.
    pub(super) fn image_mounts(
        &self,
        unit: &str,
        image: &Image,
        mounted: &[&str],
        labels: &HashMap<String, String>,
    ) -> Vec<Mount> {
        let folders = image.volumes.iter().filter(|folder| !mounted.contains(&folder.trim_end_matches('/')));
        let mounts = folders.enumerate().map(|(index, folder)| {
            let mut copy = mount(Some(image_volume(unit, index)), folder, labels);
            copy.read_only = Some(true);
            copy.volume_options.get_or_insert_default().no_copy = None;
            copy
        });
        mounts.collect()
    }

    pub(super) async fn remove_image_volumes(&self, unit: &str) -> Result<()> {
        let mut count = 0;
        while self.engine.has_volume(&image_volume(unit, count)).await? {
            count += 1;
        }
        // The last is removed first, so that the count finds what a crash leaves.
        for index in (0..count).rev() {
            self.engine.remove_volume(&image_volume(unit, index)).await?;
        }
        Ok(())
    }

    pub(super) async fn remove_storage(&self, unit: &str) -> Result<()> {
        if !self.throwaway {
            self.remove_image_volumes(unit).await?;
            let parts = disk::parts().chain([PRIVATE, DISK]);
            try_join_all(parts.map(async |part| self.engine.remove_volume(&volume(unit, part)).await))
                .await?;
        }
        if self.shared_disks().is_some() {
            self.remove_disk(unit).await?;
        }
        Ok(())
    }
}

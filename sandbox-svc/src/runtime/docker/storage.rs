//! A unit's volumes. It keeps the kind of storage that it was made with, whatever the config now says.

use std::{collections::HashMap, path::PathBuf};

use berth_proto::{
    sandbox::{DURABLE_FOLDERS, PRIVATE_FOLDER},
    v1::DiskLimit,
};
use bollard::models::{Mount, MountType, VolumeCreateRequest};
use futures_util::future::try_join_all;

use super::{DockerRuntime, container::mount, disk::Attached, engine::Image};
use crate::{
    config::Template,
    runtime::{Result, Runtime, RuntimeError},
};

const DISK: &str = "disk";
const PRIVATE: &str = "private";

pub(super) enum Storage {
    /// A volume for each folder.
    Volumes,
    /// One volume, which is a file system of its own, with the folders inside it.
    Disk(Attached),
}

impl Storage {
    /// A disk is never shrunk, so a limit that was lowered afterwards is watched.
    pub(super) fn limit(&self, template: &Template) -> DiskLimit {
        match self {
            Self::Disk(disk) if disk.fits_limit && !template.root => DiskLimit::Hard,
            _ => DiskLimit::Watched,
        }
    }
}

fn volume(unit: &str, part: &str) -> String {
    format!("berth-{unit}-{part}")
}

fn image_volume(unit: &str, index: usize) -> String {
    volume(unit, &format!("image-{index}"))
}

impl DockerRuntime {
    pub(super) async fn prepare_storage(&self, unit: &str, template: &Template) -> Result<Storage> {
        let name = volume(unit, DISK);
        if self.throwaway {
            return Ok(Storage::Volumes);
        }
        let exists = self.engine.has_volume(&name).await?;
        if !exists
            && (self.disk_limit(template) == DiskLimit::Watched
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
        let attached = disks.attach(&name, template.disk).await;
        attached.map(Storage::Disk).map_err(|cause| {
            RuntimeError::Refused(format!("cannot prepare the sandbox's disk ({cause}); check the free space and loop devices of Docker's host"))
        })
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
        storage: &Storage,
        labels: &HashMap<String, String>,
    ) -> Vec<Mount> {
        let named = |part, folder| mount((!self.throwaway).then(|| volume(unit, part)), folder, labels);
        let folders = DURABLE_FOLDERS.into_iter().map(|(part, folder)| match storage {
            Storage::Volumes => named(part, folder),
            // The engine mounts every volume on the host before it resolves any bind mount.
            Storage::Disk(disk) => Mount {
                typ: Some(MountType::BIND),
                source: Some(disk.mount_point.join(part).display().to_string()),
                target: Some(folder.into()),
                ..Default::default()
            },
        });
        folders
            .chain([named(if matches!(storage, Storage::Volumes) { PRIVATE } else { DISK }, PRIVATE_FOLDER)])
            .collect()
    }

    /// An image's `VOLUME` would be writable and outside the disk limit, so it becomes a read-only copy.
    /// The engine allows that only for a named volume; the guest watches any other.
    pub(super) fn image_mounts(
        &self,
        unit: &str,
        image: &Image,
        taken: &[&str],
        labels: &HashMap<String, String>,
    ) -> Vec<Mount> {
        let folders = image.volumes.iter().filter(|folder| !taken.contains(&folder.trim_end_matches('/')));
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
        // From the last, so that the count finds what a crash leaves.
        for index in (0..count).rev() {
            self.engine.remove_volume(&image_volume(unit, index)).await?;
        }
        Ok(())
    }

    pub(super) async fn remove_storage(&self, unit: &str) -> Result<()> {
        if !self.throwaway {
            self.remove_image_volumes(unit).await?;
            let parts = DURABLE_FOLDERS.iter().map(|(part, _)| *part).chain([PRIVATE, DISK]);
            try_join_all(parts.map(async |part| self.engine.remove_volume(&volume(unit, part)).await))
                .await?;
        }
        Ok(())
    }
}

//! Shows a sandbox an empty folder on the host's disk that holds its own, so that its guest can tell the free
//! room there while the service is down.

use std::{io, os::unix::fs::MetadataExt, path::Path};

use berth_proto::sandbox::HOST_DISK_FOLDER;
use bollard::models::Mount;
use rustix::{
    fs::CWD,
    mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree},
};

use super::{
    DockerRuntime,
    container::bind,
    disk::{Attached, HardDisks},
    mounts::{HOST_DISK, STAGING, VolumeMounts, in_namespace},
    pool::make_folder,
};
use crate::runtime::Result;

pub(super) fn mount(disk: &Attached) -> Mount {
    Mount { read_only: Some(true), ..bind(disk.volume.join(HOST_DISK), HOST_DISK_FOLDER) }
}

impl DockerRuntime {
    /// Prepares the source of [`mount`]. If the disks are beside the engine's volumes, a plain folder does.
    /// Otherwise the result must be kept until the container has started.
    pub(super) async fn show_host_disk(&self, disk: &Attached) -> Result<Option<VolumeMounts>> {
        let step = "show the sandbox how full its host's disk is";
        let volume = disk.volume.clone();
        let find_source = move |disks: &HardDisks| {
            make_folder(&volume.join(HOST_DISK))?;
            let is_elsewhere = match disks.pool.path.metadata() {
                Ok(pool) => pool.dev() != volume.metadata()?.dev(),
                Err(_) => false,
            };
            Ok(is_elsewhere.then(|| disks.pool.path.join("empty")))
        };
        let Some(source) = self.on_disks(step, find_source).await? else { return Ok(None) };
        let mounts =
            VolumeMounts { volume: disk.volume.clone(), namespace: self.engine.mount_namespace().await };
        self.on_disks(step, move |_| mount_for_engine(&source, mounts)).await.map(Some)
    }
}

/// The engine may have a mount namespace of its own, in which `source` is not to be found.
fn mount_for_engine(source: &Path, mounts: VolumeMounts) -> io::Result<VolumeMounts> {
    make_folder(source)?;
    // This tells a later service that mounts may have been left here.
    make_folder(&mounts.volume.join(STAGING))?;
    let copy = open_tree(CWD, source, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
    let target = mounts.volume.join(HOST_DISK);
    in_namespace(mounts.namespace.as_ref(), || {
        Ok(move_mount(&copy, "", CWD, &target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
    })?;
    Ok(mounts)
}

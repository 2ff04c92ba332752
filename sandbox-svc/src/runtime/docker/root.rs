//! A root file system on the sandbox's own disk. It is an overlay of the image, so that every change is durable
//! at once and counts toward the hard limit.
//!
//! No engine takes a root from its client. So the container starts on its image, with the overlay mounted inside
//! it, and the two then change places. Under gVisor the guest does that, and otherwise the service does.

use std::{
    fs::{self, File},
    io,
    os::fd::AsRawFd,
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use berth_proto::{
    sandbox::{GuestSettings, NEW_ROOT, RootFiles},
    v1::Isolation,
};
use berth_system::{
    machine,
    switch_root::{Carry, WAITING, switch_root},
};
use bollard::models::{ContainerInspectResponse, Mount};
use tokio::task::spawn_blocking;

use super::{
    DockerRuntime,
    container::bind,
    disk::Attached,
    engine::Image,
    launch::Launch,
    mounts::{self, in_namespace},
    storage::disk_volume,
};
use crate::{
    config::Template,
    runtime::{Result, RuntimeError},
};

const GUEST_TIMEOUT: Duration = Duration::from_secs(20);

fn refused(step: &str) -> impl Fn(io::Error) -> RuntimeError {
    move |cause| {
        RuntimeError::Refused(format!(
            "cannot {step} ({cause}); the service needs to be root on Docker's host, with the right to mount \
             ext4 and overlay"
        ))
    }
}

impl DockerRuntime {
    /// Whether the template keeps its root in a virtual machine, whose mounts the service cannot reach.
    pub(super) fn keeps_root_in_vm(&self, template: &Template) -> bool {
        (template.kept.is_some() || template.can_be_root())
            && self.engine.host.isolation(template) == Isolation::Vm
    }

    /// Mounts what the container needs of its disk. That lasts until the result is dropped.
    pub(super) async fn mount_disk(
        &self,
        disk: &Attached,
        template: &Template,
        image: &Image,
        kind: Launch,
    ) -> Result<Option<impl Send + use<>>> {
        let (layers, in_use) = match (&template.kept, &self.hard_disks) {
            (Some(_), _) if self.keeps_root_in_vm(template) => {
                return Err(RuntimeError::Refused(
                    "this sandbox's root is on a disk of its own, which a virtual machine cannot start from; \
                     fork it under its old runtime, or go back to that"
                        .into(),
                ));
            }
            (Some(_), Ok(disks)) => Some(self.layers_of(image, disks).await?).unzip(),
            // A new disk is empty or a copy, whose folders were checked when it was made.
            _ if kind == Launch::New => return Ok(None),
            _ => (None, None),
        };
        let namespace = if layers.is_some() { self.engine.mount_namespace().await } else { None };
        let volume = disk.volume.clone();
        let mounted = spawn_blocking(move || mounts::mount_disk(volume, layers, namespace)).await;
        let mounted =
            mounted.map_err(io::Error::other).flatten().map_err(refused("mount the sandbox's disk"))?;
        Ok(Some((mounted, in_use)))
    }

    pub(super) fn root_mounts(&self, disk: &Attached, image: &Image) -> Vec<Mount> {
        let files =
            image.layers.is_none().then(|| Mount { read_only: Some(true), ..self.files_mount(image) });
        [bind(disk.volume.join(mounts::ROOT), NEW_ROOT)].into_iter().chain(files).collect()
    }

    /// Removes any mount that a killed service has left on the unit's disk.
    pub(super) async fn release_root(&self, unit: &str) {
        let Ok(disks) = &self.hard_disks else { return };
        let volume = disks.folder(&disk_volume(unit));
        if volume.join(mounts::STAGING).exists() {
            let namespace = self.engine.mount_namespace().await;
            let _ = spawn_blocking(move || mounts::release(&volume, namespace.as_ref())).await;
        }
    }

    /// Makes the mounts that a container has no right to make: the description of its machine, and the overlay
    /// as its root if it has one. The guest waits only for the overlay.
    pub(super) async fn finish_mounts(&self, unit: &str, settings: GuestSettings) -> Result<()> {
        let container = self.inspect(unit).await?.unwrap_or_default();
        let has_overlay = settings.root_files == RootFiles::OnDisk;
        let mount = move || {
            let namespace = namespace_of(&container)?;
            in_namespace(Some(&namespace), || {
                wait_for(&machine::replacement(machine::MEMINFO))?;
                machine::mount_replacements()?;
                if has_overlay {
                    wait_for(Path::new(WAITING))?;
                    switch_root(&settings, Carry::Move)?;
                }
                Ok(())
            })
        };
        match spawn_blocking(mount).await.map_err(io::Error::other).flatten() {
            Err(cause) if has_overlay => Err(refused("enter the sandbox's root")(cause)),
            // If the guest has ended, the link finds out why. Otherwise only its description is the host's.
            _ => Ok(()),
        }
    }
}

/// Waits until the guest has made `path`.
fn wait_for(path: &Path) -> io::Result<()> {
    let began = Instant::now();
    while !path.exists() {
        if began.elapsed() > GUEST_TIMEOUT {
            return Err(io::Error::other("its guest did not start"));
        }
        sleep(Duration::from_millis(1));
    }
    Ok(())
}

/// Opens the mount namespace of a container's first process. That process may have ended and its pid been used
/// again, so the process is first pinned and then checked.
pub(super) fn namespace_of(container: &ContainerInspectResponse) -> io::Result<File> {
    let pid = container.state.as_ref().and_then(|state| state.pid).unwrap_or_default();
    let container_id = container.id.as_ref().ok_or(io::ErrorKind::NotFound)?;
    let process = File::open(format!("/proc/{pid}"))?;
    let pinned = format!("/proc/self/fd/{}", process.as_raw_fd());
    if !fs::read_to_string(format!("{pinned}/cgroup"))?.contains(container_id) {
        return Err(io::Error::other("its container has ended"));
    }
    File::open(format!("{pinned}/ns/mnt"))
}

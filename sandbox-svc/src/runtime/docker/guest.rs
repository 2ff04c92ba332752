//! Gets the guest's executable onto the engine, through its API alone, so that a service in a
//! container or on another host needs no shared path.

use std::collections::HashMap;

use berth_proto::sandbox::{GUEST_FOLDER, GUEST_PROGRAM};
use bollard::{
    models::{ContainerCreateBody, HostConfig, Mount},
    query_parameters::{ListVolumesOptions, RemoveVolumeOptions, UploadToContainerOptions},
};

use super::{DockerRuntime, container::mount, engine::Image, survey::with_labels};
use crate::{
    config::Template,
    runtime::{GUEST, INSTANCE_LABEL, Result, RuntimeError},
};

const GUEST_HASH: &str = env!("BERTH_GUEST_HASH");
const LOCK: &str = "guest volumes";
pub(super) const GUEST_LABEL: &str = "berth.guest";

impl DockerRuntime {
    /// The volume is named by the guest's content, so an upgrade never changes the file under a running
    /// guest.
    fn guest_volume(&self) -> String {
        format!("berth-guest-{}-{GUEST_HASH}", self.instance)
    }

    pub(super) fn guest_mount(&self) -> Mount {
        mount(Some(self.guest_volume()), GUEST_FOLDER, &self.labels(GUEST_LABEL, GUEST_HASH))
    }

    /// Fills the shared volume through a container that is never started, and returns the mounts of the
    /// sandbox's system files. A container is there from before the volume exists until it is full, so a volume
    /// without one is known to be whole.
    pub(super) async fn deliver_guest(&self, image: &Image, template: &Template) -> Result<Vec<Mount>> {
        let _lock = self.lock(LOCK).await?;
        let name = self.guest_volume();
        // Docker makes a container and its volumes in one step. Podman needs a marker to cover the gap.
        let marker = self.engine.host.is_podman.then(|| marker_name(&name));
        let first = marker.as_ref().unwrap_or(&name);
        let was_cut_short = self.engine.container(first).await?.is_some();
        let whole = if was_cut_short { None } else { self.engine.volume(&name).await? };
        if let Some(mounts) = whole.as_ref().and_then(|volume| self.delivered_files(volume, image, template))
        {
            return Ok(mounts);
        }
        let labels = self.labels(GUEST_LABEL, GUEST_HASH);
        if let Some(marker) = &marker {
            self.ensure_unstarted(marker, &image.id, Vec::new(), labels.clone()).await?;
        }
        if was_cut_short {
            // The container that was left may be of another image.
            self.ensure_unstarted(&name, &image.id, vec![self.guest_mount()], labels.clone()).await?;
            self.copy_guest_into(&name, GUEST_FOLDER).await?;
            self.engine.remove_container(&name).await?;
        }
        self.ensure_unstarted(&name, &image.id, vec![self.guest_mount()], labels).await?;
        if whole.is_none() && !was_cut_short {
            self.copy_guest_into(&name, GUEST_FOLDER).await?;
        }
        let mounts = self.deliver_files(&name, image, template).await?;
        self.remove_fillers(&name).await?;
        Ok(mounts)
    }

    pub(super) async fn ensure_unstarted(
        &self,
        name: &str,
        image: &str,
        mounts: Vec<Mount>,
        labels: HashMap<String, String>,
    ) -> Result<()> {
        if self.engine.container(name).await?.is_some() {
            return Ok(());
        }
        let host_config =
            HostConfig { mounts: Some(mounts), network_mode: Some("none".into()), ..Default::default() };
        let body = ContainerCreateBody {
            image: Some(image.into()),
            entrypoint: Some(vec![GUEST_PROGRAM.into()]),
            labels: Some(labels),
            host_config: Some(host_config),
            ..Default::default()
        };
        self.engine.create_container(name, body).await
    }

    async fn remove_fillers(&self, volume: &str) -> Result<()> {
        self.engine.remove_container(volume).await?;
        if self.engine.host.is_podman {
            self.engine.remove_container(&marker_name(volume)).await?;
        }
        Ok(())
    }

    /// Copies the guest into the container's volume at `folder`.
    pub(super) async fn copy_guest_into(&self, container: &str, folder: &str) -> Result<()> {
        // Every user may run it, since it is `sudo` too.
        self.copy_into(container, folder, &[(&GUEST_PROGRAM[folder.len() + 1..], GUEST)], 0o555).await
    }

    /// Copies files, each given by its name and its content, into the container's volume at `folder`.
    pub(super) async fn copy_into(
        &self,
        container: &str,
        folder: &str,
        files: &[(&str, &[u8])],
        mode: u32,
    ) -> Result<()> {
        let archive = archive(files, mode)
            .map_err(|cause| RuntimeError::Refused(format!("cannot pack the guest: {cause}")))?;
        let options = UploadToContainerOptions { path: folder.into(), ..Default::default() };
        let upload =
            self.engine.api.upload_to_container(container, Some(options), bollard::body_full(archive.into()));
        upload.await.map_err(self.engine.failed("take the guest"))
    }

    /// The engine refuses to remove a volume that any container mounts, which is the test for "unused".
    pub(super) async fn remove_unused_guests(&self, all: bool) -> Result<()> {
        let _lock = self.lock(LOCK).await?;
        let filters = with_labels(vec![format!("{INSTANCE_LABEL}={}", self.instance), GUEST_LABEL.into()]);
        let listed = self.engine.api.list_volumes(Some(ListVolumesOptions { filters })).await;
        let volumes = listed.map_err(self.engine.failed("list volumes"))?.volumes.unwrap_or_default();
        for volume in volumes.iter().filter(|volume| all || volume.name != self.guest_volume()) {
            self.remove_fillers(&volume.name).await?;
            let _ = self.engine.api.remove_volume(&volume.name, None::<RemoveVolumeOptions>).await;
        }
        Ok(())
    }
}

fn marker_name(volume: &str) -> String {
    format!("{volume}-unfilled")
}

fn archive(files: &[(&str, &[u8])], mode: u32) -> std::io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        archive.append_data(&mut header, name, *content)?;
    }
    archive.into_inner()
}

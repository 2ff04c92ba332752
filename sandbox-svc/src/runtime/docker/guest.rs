//! Gets the guest's executable onto the engine, through its API alone, so that a service in a
//! container or on another host needs no shared path.

use berth_proto::sandbox::{GUEST_FOLDER, GUEST_PROGRAM};
use bollard::{
    models::{ContainerCreateBody, HostConfig, Mount},
    query_parameters::{ListVolumesOptions, RemoveVolumeOptions, UploadToContainerOptions},
};

use super::{DockerRuntime, container::mount, survey::with_labels};
use crate::{
    replicas::NamedLock,
    runtime::{GUEST, INSTANCE_LABEL, Result, RuntimeError},
};

const GUEST_HASH: &str = env!("BERTH_GUEST_HASH");
pub(super) const GUEST_LABEL: &str = "berth.guest";

impl DockerRuntime {
    /// The volume is named by the guest's content, so an upgrade never changes the file under a running
    /// guest.
    fn guest_volume(&self) -> String {
        format!("berth-guest-{}-{GUEST_HASH}", self.instance)
    }

    async fn lock_guest_volumes(&self) -> Result<Option<NamedLock>> {
        let Some(replicas) = &self.replicas else { return Ok(None) };
        replicas
            .lock("guest volumes")
            .await
            .map(Some)
            .map_err(|error| RuntimeError::Unavailable(error.message().into()))
    }

    pub(super) fn guest_mount(&self) -> Mount {
        mount(Some(self.guest_volume()), GUEST_FOLDER, &self.labels(GUEST_LABEL, GUEST_HASH))
    }

    /// Fills the shared volume through a container that is never started. A container is there from before
    /// the volume exists until it is full, so a volume without one is known to be whole.
    pub(super) async fn deliver_guest(&self, image: &str) -> Result<()> {
        let _lock = self.lock_guest_volumes().await?;
        let name = self.guest_volume();
        // Docker makes a container and its volumes in one step. Podman needs a marker to cover the gap.
        let marker = self.engine.host.is_podman.then(|| marker_name(&name));
        let first = marker.as_ref().unwrap_or(&name);
        let was_cut_short = self.engine.container(first).await?.is_some();
        if !was_cut_short && self.engine.has_volume(&name).await? {
            return Ok(());
        }
        if let Some(marker) = &marker {
            self.ensure_unstarted(marker, image, Vec::new()).await?;
        }
        self.ensure_unstarted(&name, image, vec![self.guest_mount()]).await?;
        self.copy_guest_into(&name, GUEST_FOLDER).await?;
        self.remove_fillers(&name).await
    }

    async fn ensure_unstarted(&self, name: &str, image: &str, mounts: Vec<Mount>) -> Result<()> {
        if self.engine.container(name).await?.is_some() {
            return Ok(());
        }
        let host_config =
            HostConfig { mounts: Some(mounts), network_mode: Some("none".into()), ..Default::default() };
        let body = ContainerCreateBody {
            image: Some(image.into()),
            entrypoint: Some(vec![GUEST_PROGRAM.into()]),
            labels: Some(self.labels(GUEST_LABEL, GUEST_HASH)),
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
        let archive = archive(&GUEST_PROGRAM[folder.len() + 1..])
            .map_err(|cause| RuntimeError::Refused(format!("cannot pack the guest: {cause}")))?;
        let options = UploadToContainerOptions { path: folder.into(), ..Default::default() };
        let upload =
            self.engine.api.upload_to_container(container, Some(options), bollard::body_full(archive.into()));
        upload.await.map_err(self.engine.failed("take the guest"))
    }

    /// The engine refuses to remove a volume that any container mounts, which is the test for "unused".
    pub(super) async fn remove_unused_guests(&self, all: bool) -> Result<()> {
        let _lock = self.lock_guest_volumes().await?;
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

fn archive(name: &str) -> std::io::Result<Vec<u8>> {
    let mut header = tar::Header::new_gnu();
    header.set_size(GUEST.len() as u64);
    header.set_mode(0o500);
    header.set_uid(0);
    header.set_gid(0);
    let mut archive = tar::Builder::new(Vec::new());
    archive.append_data(&mut header, name, GUEST)?;
    archive.into_inner()
}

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

    /// Fills the shared volume through a container that is never started. That container comes into
    /// being with the volume and is removed last, so a volume without one is known to be whole.
    pub(super) async fn deliver_guest(&self, image: &str) -> Result<()> {
        let _lock = self.lock_guest_volumes().await?;
        let name = self.guest_volume();
        if self.engine.container(&name).await?.is_none() {
            if self.engine.has_volume(&name).await? {
                return Ok(());
            }
            let filler = ContainerCreateBody {
                image: Some(image.into()),
                entrypoint: Some(vec![GUEST_PROGRAM.into()]),
                labels: Some(self.labels(GUEST_LABEL, GUEST_HASH)),
                host_config: Some(HostConfig {
                    mounts: Some(vec![self.guest_mount()]),
                    network_mode: Some("none".into()),
                    ..Default::default()
                }),
                ..Default::default()
            };
            self.engine.create_container(&name, filler).await?;
        }
        self.copy_guest_into(&name).await?;
        self.engine.remove_container(&name).await
    }

    pub(super) async fn copy_guest_into(&self, container: &str) -> Result<()> {
        let archive =
            archive().map_err(|cause| RuntimeError::Refused(format!("cannot pack the guest: {cause}")))?;
        let options = UploadToContainerOptions { path: GUEST_FOLDER.into(), ..Default::default() };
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
            self.engine.remove_container(&volume.name).await?;
            let _ = self.engine.api.remove_volume(&volume.name, None::<RemoveVolumeOptions>).await;
        }
        Ok(())
    }
}

fn archive() -> std::io::Result<Vec<u8>> {
    let mut header = tar::Header::new_gnu();
    header.set_size(GUEST.len() as u64);
    header.set_mode(0o500);
    header.set_uid(0);
    header.set_gid(0);
    let mut archive = tar::Builder::new(Vec::new());
    archive.append_data(&mut header, &GUEST_PROGRAM[GUEST_FOLDER.len() + 1..], GUEST)?;
    archive.into_inner()
}

//! An image's files as plain folders on the host, which become the lower layers of sandboxes' roots.
//!
//! The layers of the `overlay2` driver are used as they are. With any other driver, the image is unpacked once
//! into a volume, which all of its sandboxes share.

use std::{fs, io, path::PathBuf};

use bollard::{
    models::Mount,
    query_parameters::{ListVolumesOptions, RemoveVolumeOptions, UploadToContainerOptions},
};
use futures_util::TryStreamExt;
use tracing::info;

use super::{DockerRuntime, container::mount, disk::HardDisks, engine::Image, survey::with_labels};
use crate::runtime::{INSTANCE_LABEL, Result, RuntimeError};

/// Marks the volume of an unpacked image, and the containers that fill it.
pub(super) const IMAGE_LABEL: &str = "berth.image";
const FOLDER: &str = "/.berth/image";
/// This file appears beside the volume's data once that is whole and on disk.
const COMPLETE: &str = "complete";

/// Where a root's lower layers are.
pub(super) struct Layers {
    pub(super) base: PathBuf,
    /// The layers from the top down, relative to `base`. A mount's options have room for short names only.
    pub(super) names: Vec<String>,
}

fn unreadable(cause: io::Error) -> RuntimeError {
    RuntimeError::Refused(format!("cannot read the image's files ({cause}); check the disk of Docker's host"))
}

/// Docker keeps a short link to each layer in the folder `l`, and its name in the layer's file `link`.
fn short_links(folders: &[PathBuf]) -> io::Result<Layers> {
    let base = folders
        .first()
        .and_then(|folder| folder.parent()?.parent())
        .ok_or(io::ErrorKind::NotFound)?
        .join("l");
    let names = folders.iter().map(|folder| fs::read_to_string(folder.with_file_name("link")));
    Ok(Layers { base, names: names.collect::<io::Result<_>>()? })
}

impl DockerRuntime {
    fn files_volume(&self, image: &Image) -> String {
        format!("berth-image-{}-{}", self.instance, Image::short_id(&image.id))
    }

    /// Mounts the unpacked image. A sandbox has this mount only so that the engine counts the volume as in use.
    pub(super) fn files_mount(&self, image: &Image) -> Mount {
        mount(Some(self.files_volume(image)), FOLDER, &self.labels(IMAGE_LABEL, &Image::short_id(&image.id)))
    }

    /// Returns the image's layers, and a lock that keeps them until it is dropped.
    pub(super) async fn layers_of(
        &self,
        image: &Image,
        disks: &HardDisks,
    ) -> Result<(Layers, impl Send + use<>)> {
        if let Some(folders) = &image.layers {
            return Ok((short_links(folders).map_err(unreadable)?, None));
        }
        let in_use = self.image_files.clone().read_owned().await;
        let volume = self.files_volume(image);
        let data = disks.mount_point(&volume);
        let complete = data.with_file_name(COMPLETE);
        if !complete.exists() {
            let _lock = self.lock(&volume).await?;
            if !complete.exists() {
                info!(image = image.id, "unpacking an image for its first sandbox");
                let unpacked = self.unpack(image, &volume).await;
                self.remove_unpackers(&volume).await?;
                unpacked?;
                let sync = move || {
                    rustix::fs::syncfs(fs::File::open(data)?)
                        .map_err(io::Error::from)
                        .and_then(|()| fs::write(complete, ""))
                };
                tokio::task::spawn_blocking(sync)
                    .await
                    .map_err(io::Error::other)
                    .flatten()
                    .map_err(unreadable)?;
            }
        }
        Ok((Layers { base: disks.mount_point(&volume), names: vec![".".into()] }, Some(in_use)))
    }

    /// The engine does the unpacking, from one container that never starts into another. It confines what a
    /// hostile image could do.
    async fn unpack(&self, image: &Image, volume: &str) -> Result<()> {
        self.remove_unpackers(volume).await?;
        let source = source_name(volume);
        let labels = self.labels(IMAGE_LABEL, &Image::short_id(&image.id));
        self.ensure_unstarted(&source, &image.id, Vec::new(), labels.clone()).await?;
        self.ensure_unstarted(volume, &image.id, vec![self.files_mount(image)], labels).await?;
        let api = self.engine.patient();
        let tar = bollard::body_try_stream(api.export_container(&source).map_err(io::Error::other));
        let options = UploadToContainerOptions { path: FOLDER.into(), ..Default::default() };
        api.upload_to_container(volume, Some(options), tar)
            .await
            .map_err(self.engine.failed("unpack the image"))
    }

    async fn remove_unpackers(&self, volume: &str) -> Result<()> {
        self.engine.remove_container(&source_name(volume)).await?;
        self.engine.remove_container(volume).await
    }

    /// Removes the unpacked images that no container mounts, and whose short id `is_unwanted` accepts.
    pub(super) async fn remove_image_files(&self, is_unwanted: impl Fn(&str) -> bool) -> Result<()> {
        let filters = with_labels(vec![format!("{INSTANCE_LABEL}={}", self.instance), IMAGE_LABEL.into()]);
        let listed = self.engine.api.list_volumes(Some(ListVolumesOptions { filters })).await;
        for volume in listed.map_err(self.engine.failed("list volumes"))?.volumes.unwrap_or_default() {
            if volume.labels.get(IMAGE_LABEL).is_some_and(|id| is_unwanted(id))
                && let Ok(_no_launch) = self.image_files.try_write()
            {
                let _lock = self.lock(&volume.name).await?;
                self.remove_unpackers(&volume.name).await?;
                let _ = self.engine.api.remove_volume(&volume.name, None::<RemoveVolumeOptions>).await;
            }
        }
        Ok(())
    }
}

fn source_name(volume: &str) -> String {
    format!("{volume}-source")
}

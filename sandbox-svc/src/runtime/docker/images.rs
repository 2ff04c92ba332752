//! Finds a unit's image, keeps the images that sandboxes stay on, and removes those that nothing needs.
//!
//! Berth notes both with tags of its own, so that the engine holds the whole record:
//!
//! - `berth-kept:INSTANCE-ID` keeps an image when its name is moved to a newer one.
//! - `berth-pulled:INSTANCE-HASH` says that Berth pulled it, under the name which has that hash.

use std::{
    collections::{BTreeSet, HashMap},
    path::PathBuf,
    time::Instant,
};

use bollard::{
    models::{ContainerConfig, ContainerInspectResponse, ImageSummary},
    query_parameters::{
        CommitContainerOptions, ListContainersOptions, ListImagesOptions, RemoveImageOptions, TagImageOptions,
    },
};
use sha2::{Digest, Sha256};
use tracing::info;

use super::{DockerRuntime, container, engine::Image};
use crate::{
    config::Template,
    domain::{KEPT_REPOSITORY, KeptImage, PULLED_REPOSITORY, short_image_name},
    host::{Disk, Pressure},
    lock,
    runtime::{ImageNeeds, Result, RuntimeError},
};

/// What pulled images may take by default on an engine whose disk the service cannot see.
const UNSEEN_DISK_BYTES: u64 = 100 << 30;

/// Returns the tag that marks an image as pulled under `name`.
pub(super) fn pulled_tag(instance: &str, name: &str) -> String {
    format!("{instance}-{:.16}", hex::encode(Sha256::digest(name)))
}

fn not_found(template: &Template) -> RuntimeError {
    let kept = template.kept.as_ref();
    let name = kept.map_or(&template.image, |kept| &kept.name);
    RuntimeError::ImageNotFound(match (kept.and_then(KeptImage::trusted_id), short_image_name(name)) {
        (Some(id), _) => format!(
            "the sandbox stays on the image that {name:?} once named ({id:.19}), which is no longer on the Docker \
             engine; bring that image back with `docker load` or `docker pull`"
        ),
        (None, "berth-sandbox") => {
            format!("image {name:?} is not on the Docker engine; build it with `berth image build`")
        }
        (None, _) => format!(
            "image {name:?} is not on the Docker engine; fetch it with `docker pull {name}`, or build the default \
             image with `berth image build`"
        ),
    })
}

impl DockerRuntime {
    pub(super) async fn find_kept(&self, kept: &KeptImage) -> Result<Option<Image>> {
        let _no_removal = self.image_removal.read().await;
        let found = match (kept.trusted_id(), kept.trusted_digest()) {
            (None, _) => self.engine.image(&kept.reference()).await?,
            (Some(id), digest) => match (self.engine.image(id).await?, digest) {
                // Another kind of runtime has another id for the same image.
                (None, Some(digest)) => self.engine.image(digest).await?,
                (found, _) => found,
            },
        };
        lock(&self.image_uses).extend(found.iter().map(|image| (image.id.clone(), Instant::now())));
        Ok(found)
    }

    pub(super) async fn find_image(&self, template: &Template) -> Result<Image> {
        let found = match &template.kept {
            Some(kept) => self.find_kept(kept).await?,
            None => self.engine.image(&template.image).await?,
        };
        found.ok_or_else(|| not_found(template))
    }

    /// Chooses the image for a unit's next container.
    pub(super) async fn image_for(
        &self,
        unit: &str,
        template: &Template,
        existing: Option<&ContainerInspectResponse>,
    ) -> Result<Image> {
        if let Some(image) = self.image_with_old_changes(unit, template, existing).await? {
            return Ok(image);
        }
        let is_identified = template.kept.as_ref().is_some_and(|kept| !kept.id.is_empty());
        match (self.find_image(template).await, existing.and_then(|existing| existing.image.as_ref())) {
            // A container whose image has been untagged goes on with the one that it has.
            (Err(RuntimeError::ImageNotFound(_)), Some(old)) if !is_identified => {
                self.engine.image(old).await?.ok_or_else(|| not_found(template))
            }
            (found, _) => found,
        }
    }

    /// Berth 0.1 left root's changes in the container alone. They become an image, which the sandbox stays on.
    async fn image_with_old_changes(
        &self,
        unit: &str,
        template: &Template,
        existing: Option<&ContainerInspectResponse>,
    ) -> Result<Option<Image>> {
        if !template.kept.as_ref().is_some_and(|kept| kept.id.is_empty() && !kept.chosen) {
            return Ok(None);
        }
        let tag = format!("{}-{unit}", self.instance);
        if existing.is_some_and(container::holds_only_copy) {
            info!(unit, "keeping root's changes as an image");
            let options = CommitContainerOptions {
                container: Some(container::name(unit)),
                repo: Some(KEPT_REPOSITORY.into()),
                tag: Some(tag.clone()),
                ..Default::default()
            };
            let committed = self.engine.patient().commit_container(options, ContainerConfig::default()).await;
            committed.map_err(self.engine.failed("keep root's changes"))?;
        }
        self.engine.image(&format!("{KEPT_REPOSITORY}:{tag}")).await
    }

    pub(super) async fn tag_image_of(&self, unit: &str, asked: &KeptImage) -> Result<KeptImage> {
        let gone =
            || RuntimeError::Refused("the sandbox's container was removed as it started; try again".into());
        let id = self.inspect(unit).await?.and_then(|found| found.image).ok_or_else(gone)?;
        let image = self.engine.image(&id).await?.ok_or_else(gone)?;
        let tag = format!("{}-{}", self.instance, Image::short_id(&image.id));
        if !self.throwaway && !image.names.iter().any(|name| name.ends_with(&tag)) {
            let options = TagImageOptions { repo: Some(KEPT_REPOSITORY.into()), tag: Some(tag) };
            self.engine
                .api
                .tag_image(&image.id, Some(options))
                .await
                .map_err(self.engine.failed("tag the image"))?;
        }
        Ok(asked.identified(image.id, image.names))
    }

    /// Returns a folder on the disk that holds the engine's images. For a service in a container of the same
    /// engine, that is the container's own root.
    fn image_folder(&self) -> Option<PathBuf> {
        self.volumes_folder().or_else(|| self.engine.is_local().then(|| "/".into()))
    }

    pub(super) fn image_disk_pressure(&self) -> Pressure {
        self.image_folder().and_then(|folder| Disk::of(&folder)).map_or(Pressure::None, Disk::pressure)
    }

    /// Lists the image's tags that this instance has made in `repository`.
    fn own_tags<'a>(&self, image: &'a ImageSummary, repository: &str) -> Vec<&'a String> {
        let start = format!("{repository}:{}", self.instance);
        // Podman puts `localhost/` before a name that has no registry.
        let is_own = |name: &&String| {
            name.rsplit_once('-').is_some_and(|(rest, _)| rest.trim_start_matches("localhost/") == start)
        };
        image.repo_tags.iter().filter(is_own).collect()
    }

    /// Lists the names that Berth has given the image, the markers last so that a crash cannot orphan it.
    fn own_names<'a>(&self, image: &'a ImageSummary) -> Vec<&'a String> {
        let markers = self.own_tags(image, PULLED_REPOSITORY);
        let is_marked =
            |name: &&String| markers.iter().any(|marker| marker.ends_with(&pulled_tag(&self.instance, name)));
        let pulled: Vec<_> = image.repo_tags.iter().chain(&image.repo_digests).filter(is_marked).collect();
        [pulled, self.own_tags(image, KEPT_REPOSITORY), markers].concat()
    }

    async fn untag(&self, names: Vec<&String>) {
        for name in names {
            // The engine refuses to remove the last name of an image that has come into use meanwhile.
            let _ = self.engine.api.remove_image(name, None::<RemoveImageOptions>, None).await;
        }
    }

    async fn images_of_containers(&self) -> Result<BTreeSet<String>> {
        let options = ListContainersOptions { all: true, ..Default::default() };
        let containers = self.engine.api.list_containers(Some(options)).await;
        let containers = containers.map_err(self.engine.failed("list containers"))?;
        Ok(containers.into_iter().filter_map(|container| container.image_id).collect())
    }

    pub(super) async fn remove_unused_images(&self, needs: &ImageNeeds) -> Result<()> {
        // Both engines list digests unasked, and Podman answers with nothing if it is asked for them.
        let listed = self.engine.api.list_images(None::<ListImagesOptions>).await;
        let mut images = listed.map_err(self.engine.failed("list images"))?;
        let present: BTreeSet<String> = images.iter().map(|image| Image::short_id(&image.id)).collect();
        let is_disk_low = || self.image_disk_pressure() >= Pressure::Low;
        self.remove_image_files(|id| !present.contains(id) || is_disk_low()).await?;
        images.retain(|image| !self.own_names(image).is_empty());
        if images.is_empty() {
            return Ok(());
        }

        let is_pulled = |image: &ImageSummary| !self.own_tags(image, PULLED_REPOSITORY).is_empty();
        let size = |image: &ImageSummary| if is_pulled(image) { image.size.max(0) as u64 } else { 0 };
        let mut pulled_bytes: u64 = images.iter().map(size).sum();
        let most_bytes = needs.most_bytes.or(self.image_folder().is_none().then_some(UNSEEN_DISK_BYTES));
        let of_containers = self.images_of_containers().await?;
        let last_uses: HashMap<String, Instant> = lock(&self.image_uses).clone();
        images.retain(|image| !needs.in_use.contains(&image.id) && !of_containers.contains(&image.id));
        images.sort_by_key(|image| last_uses.get(&image.id).copied());
        for image in &images {
            let _no_lookup = self.image_removal.write().await;
            let last_use = lock(&self.image_uses).get(&image.id).copied();
            if last_use.is_some_and(|used| used + needs.grace > needs.listed_at) {
                continue;
            }
            let mut names = image.repo_tags.iter().chain(&image.repo_digests);
            let is_named = names.any(|name| needs.in_use.contains(short_image_name(name)));
            let is_over = is_pulled(image) && most_bytes.is_some_and(|most| pulled_bytes > most);
            let kept = self.own_tags(image, KEPT_REPOSITORY);
            if !is_named && (is_over || is_disk_low()) {
                info!(image = image.repo_tags.join(" "), "removing an unused image to free room");
                self.untag(self.own_names(image)).await;
                lock(&self.image_uses).remove(&image.id);
                pulled_bytes -= size(image);
            } else if kept.len() < image.repo_tags.len() {
                // An image with no other name stays until room is short. A snapshot that a lost database knew
                // of may still need it.
                self.untag(kept).await;
            }
        }
        Ok(())
    }
}

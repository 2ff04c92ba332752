//! Decides which image a sandbox stays on, and holds it to that.

use std::{collections::BTreeSet, time::Instant};

use berth_proto::v1::Reason;
use futures_util::TryStreamExt;

use super::Sandboxes;
use crate::{
    config::Template,
    domain::{CallError, KeptImage, short_image_name},
    runtime::{ImageNeeds, PullProgress},
};

/// Returns the image that a caller has asked for, or `None` if that is the template's own.
pub(crate) fn choose(
    template_name: &str,
    template: &Template,
    image: &str,
) -> Result<Option<KeptImage>, CallError> {
    if template.allows_image(image) {
        return Ok(Some(KeptImage::named(image, true)));
    }
    if short_image_name(image) == short_image_name(&template.image) {
        return Ok(None);
    }
    let patterns: Vec<_> = template.images.iter().map(ToString::to_string).collect();
    let remedy = match &patterns[..] {
        [] => "choose a template that has `images`".into(),
        _ => format!("choose one that matches {}", patterns.join(", ")),
    };
    Err(CallError::new(
        Reason::ImageNotAllowed,
        format!(
            "template {template_name:?} does not allow the image {image:?}; {remedy}, or have the operator add it \
             to that template's `images`"
        ),
    ))
}

/// Fails unless the template may run the image that a snapshot's changes were made to. The tenant has had that
/// image before, unless the snapshot was imported.
pub(super) fn check_snapshot_image(
    template_name: &str,
    template: &Template,
    image: &KeptImage,
) -> Result<(), CallError> {
    let is_templates_own = image.name == short_image_name(&template.image) && template.can_be_root();
    if !image.imported || is_templates_own || template.allows_image(&image.name) {
        return Ok(());
    }
    Err(CallError::new(
        Reason::ImageNotAllowed,
        format!(
            "the snapshot holds changes to the image {:?}, which template {template_name:?} does not allow; use a \
             template that has it in `images`, or as its `image` together with `sudo`",
            image.name
        ),
    ))
}

impl Sandboxes {
    /// Begins to pull an image if it is missing.
    pub(crate) async fn pull_image(&self, image: &KeptImage) -> Result<PullProgress, CallError> {
        Ok(self.runtime.pull(image).await?)
    }

    /// Waits until the engine has the image that a sandbox of `template` stays on, if that can be pulled.
    pub(super) async fn fetch_image(&self, template: &Template) -> Result<(), CallError> {
        let Some(image) = &template.kept else { return Ok(()) };
        Ok(self.pull_image(image).await?.try_for_each(async |_| Ok(())).await?)
    }

    /// Identifies the image that a unit has started on. It fails if the unit's files belong to another.
    pub(super) async fn confirm_image(
        &self,
        unit: &str,
        template: &Template,
    ) -> Result<Option<KeptImage>, CallError> {
        let Some(asked) = &template.kept else { return Ok(None) };
        let found = self.runtime.keep_image(unit, asked).await?;
        if asked.is_same_as(&found) {
            return Ok(Some(found));
        }
        let KeptImage { name, id, .. } = asked;
        Err(CallError::new(
            Reason::ImageNotFound,
            format!(
                "these files were made on the image {id}, and {name:?} now names another; give that image the name again"
            ),
        ))
    }

    pub(super) async fn tidy_images(&self) -> Result<(), CallError> {
        let listed_at = Instant::now();
        let id_or_name = |image: KeptImage| if image.id.is_empty() { image.name } else { image.id };
        let mut in_use: BTreeSet<String> =
            self.store.kept_images().await?.into_iter().map(id_or_name).collect();
        in_use.extend(self.templates().values().map(|template| short_image_name(&template.image).into()));
        let needs = ImageNeeds {
            in_use,
            listed_at,
            most_bytes: self.config.capacity.images,
            grace: 2 * self.config.reconcile_every,
        };
        Ok(self.runtime.tidy_images(&needs).await?)
    }
}

//! Builds Berth's container images from the recipes in `images/`, by running the `docker` command.
//!
//! An image starts from Debian's public image where a registry answers. Otherwise mmdebstrap makes its
//! base from the host's own Debian sources. Progress is written to stderr.

mod base;
mod builder;
mod docker;
mod recipe;
mod steps;

use anyhow::Result;

use builder::Builder;
use recipe::Recipe;
pub use steps::Interrupted;

/// One of the images that Berth has a recipe for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Image {
    /// `berth-sandbox`, the default image in which commands run.
    Sandbox,
    /// `berth-service`, which runs `berth serve`. It holds a copy of the running program, so only `berth`
    /// itself can build it.
    Service,
    /// `berth-agent`, which runs the agent. It too holds a copy of the running program.
    Agent,
}

impl Image {
    fn recipe(self) -> &'static Recipe {
        match self {
            Self::Sandbox => &recipe::SANDBOX,
            Self::Service => &recipe::SERVICE,
            Self::Agent => &recipe::AGENT,
        }
    }
}

/// Choices that apply to every image of one call to [`build`].
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The name to give the image in place of its usual one. Set it only when building a single image.
    pub tag: Option<String>,
    /// A Debian or Ubuntu image to start from, in place of the default base.
    pub base: Option<String>,
    /// Whether to keep an existing image that was built from the same recipe, base and binary.
    pub if_missing: bool,
}

/// Builds `images` in order, and stops at the first failure.
///
/// This takes over SIGINT, SIGTERM and SIGHUP for the rest of the process. When one arrives, the unfinished
/// layers are removed and the error is an [`Interrupted`].
pub async fn build(images: &[Image], options: Options) -> Result<()> {
    docker::require_engine().await?;
    for name in options.tag.iter().chain(&options.base) {
        docker::require_valid_name(name).await?;
    }

    let mut builder = Builder::new(options.base, options.if_missing).await?;
    for image in images {
        let recipe = image.recipe();
        let tag = options.tag.as_deref().unwrap_or(recipe.name);
        builder.build(recipe, tag).await?;
    }
    Ok(())
}

//! `berth image`: builds the sandbox, service and agent images from the recipes in `images/`.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use berth_images::{Image, Interrupted, Options};
use clap::builder::NonEmptyStringValueParser;

#[derive(clap::Subcommand)]
pub(crate) enum ImageCommand {
    /// Build berth-sandbox, berth-service or berth-agent
    ///
    /// The base is Debian's public image where a registry answers. Otherwise mmdebstrap makes it
    /// from this host's own Debian sources.
    Build(BuildArgs),
}

#[derive(clap::Args)]
pub(crate) struct BuildArgs {
    /// Which image to build
    #[arg(value_enum, default_value_t = Target::Sandbox)]
    target: Target,
    /// Name the image NAME instead
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    tag: Option<String>,
    /// Start from this Debian or Ubuntu image
    #[arg(long, value_name = "IMAGE", value_parser = NonEmptyStringValueParser::new())]
    base: Option<String>,
    /// Keep an image that was built from the same recipe and, if it holds one, the same binary
    #[arg(long)]
    if_missing: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Target {
    /// What commands run in: bash, Python, pandas, matplotlib, git
    Sandbox,
    /// This binary, running `berth serve`
    Service,
    /// This binary, without root or Docker
    Agent,
    /// All three
    All,
}

impl Target {
    fn images(self) -> &'static [Image] {
        match self {
            Self::Sandbox => &[Image::Sandbox],
            Self::Service => &[Image::Service],
            Self::Agent => &[Image::Agent],
            Self::All => &[Image::Sandbox, Image::Service, Image::Agent],
        }
    }
}

pub(crate) async fn main(command: ImageCommand) -> Result<ExitCode> {
    let ImageCommand::Build(args) = command;
    ensure!(
        args.tag.is_none() || args.target != Target::All,
        "--tag names one image, and `all` builds three; build them one at a time"
    );
    let options = Options { tag: args.tag, base: args.base, if_missing: args.if_missing };
    match berth_images::build(args.target.images(), options).await {
        Ok(()) => Ok(ExitCode::SUCCESS),
        Err(error) => error.downcast::<Interrupted>().map(Interrupted::exit_code),
    }
}

//! `berth exec`.

use std::process::ExitCode;

use anyhow::Result;
use berth_client::Acquire;

use crate::{
    connect,
    follow::{CommandArgs, follow},
    interrupt::Interrupts,
    terminal::with_spinner,
};

#[derive(clap::Args)]
#[command(
    after_help = "Exits with the command's code; 124 after a timeout; 125 for an error of Berth's own."
)]
pub(crate) struct Args {
    /// Whose sandbox: any text of up to 256 bytes
    key: String,
    /// The template for a new sandbox [default: default]
    #[arg(long, value_name = "NAME")]
    template: Option<String>,
    /// Run at most once under this id; a second use attaches to the first run
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    id: Option<String>,
    #[command(flatten)]
    command: CommandArgs,
}

pub(crate) async fn main(args: Args) -> Result<ExitCode> {
    let client = connect::client().await?;
    let acquire = Acquire::new(args.key).template(args.template.unwrap_or_default());
    let sandbox = with_spinner("starting the sandbox", client.acquire(acquire)).await?;
    let mut interrupts = Interrupts::new()?;
    let code = follow(&sandbox, args.command, args.id, &mut interrupts).await?;
    Ok(code.into())
}

//! `berth identity` and `berth migrate`: the steps from one service to several.

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use sandbox_svc::Identity;

use crate::{
    local,
    terminal::{say, with_spinner},
};

#[derive(clap::Args)]
pub(crate) struct IdentityArgs {
    /// The folder for them. Files that it has already are kept.
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

pub(crate) fn identity(IdentityArgs { folder }: IdentityArgs) -> Result<ExitCode> {
    Identity::new(&folder).complete()?;
    say(format!(
        "{} has token, keys.json and instance; keep them secret, and back them up",
        folder.display()
    ));
    Ok(ExitCode::SUCCESS)
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The new config, with `database`, `snapshots` and `identity_dir`
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The service's data folder [default: $BERTH_DATA_DIR, then ~/.local/share/berth]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
}

pub(crate) async fn main(args: Args) -> Result<ExitCode> {
    let config = local::config(args.config)?.with_environment()?;
    let data = local::data_dir(args.data_dir)?;
    let tables = with_spinner("copying", sandbox_svc::migrate(&data, &config)).await?;
    let counts: Vec<_> = tables.iter().map(|(table, rows)| format!("{table} {rows}")).collect();
    say(format!("copied these rows: {}", counts.join(", ")));
    if config.uses_kubernetes() {
        say("workspaces that are in Docker stay there; to bring them along, migrate a restored backup");
    }
    say("start the service with the new config, and never again with the old one");
    Ok(ExitCode::SUCCESS)
}

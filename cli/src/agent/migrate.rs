//! `berth agent migrate`.

use std::process::ExitCode;

use agent_core::Database;
use anyhow::{Result, bail};

use super::data::Data;
use crate::terminal::say;

#[derive(clap::Args)]
pub(crate) struct Migrate {
    /// The Postgres to copy into
    #[arg(long, value_name = "URL", env = "BERTH_DATABASE", hide_env_values = true)]
    database: String,
    #[command(flatten)]
    data: Data,
}

pub(super) async fn migrate(args: Migrate) -> Result<ExitCode> {
    let file = args.data.service_file()?;
    if !file.exists() {
        bail!("there is no {}; pass the --data-dir of `berth agent serve`", file.display());
    }
    let target = Database::connect(&args.database).await?;
    let threads = Database::open(&file).await?.copy_to(&target).await?;
    say(format!(
        "copied the store and every thread ({threads}); now start `berth agent serve` with --database, and delete {}, which no erasure will reach",
        file.display()
    ));
    Ok(ExitCode::SUCCESS)
}

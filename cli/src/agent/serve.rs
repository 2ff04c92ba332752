//! `berth agent serve`.

use std::{path::PathBuf, process::ExitCode};

use agent_core::{ConfiguredService, Database};
use anyhow::{Result, bail};

use super::{
    data::Data,
    launch::{Launch, Tuning},
};
use crate::{connect, interrupt::Interrupts, local, terminal::say};

#[derive(clap::Args)]
pub(crate) struct Serve {
    /// The default agent's TOML file, whose [serve] table can name more agents
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The address to listen on [default: the config's, then 127.0.0.1:7422]
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<String>,
    /// Keep threads and the store in this Postgres, which replicas can share [default: the config's,
    /// then SQLite in --data-dir]
    #[arg(long, value_name = "URL", env = "BERTH_DATABASE", hide_env_values = true)]
    database: Option<String>,
    /// Listen off loopback without TLS
    #[arg(long)]
    allow_plaintext: bool,
    #[command(flatten)]
    tuning: Tuning,
    #[command(flatten)]
    data: Data,
}

pub(super) async fn serve(args: Serve) -> Result<ExitCode> {
    let mut interrupts = Interrupts::new()?;
    let config = Launch::of_file(args.config, args.tuning).config()?.hide(args.data.private_folders());
    check_local_start()?;
    let database_url = match args.database {
        Some(url) if !url.is_empty() => Some(url),
        _ => config.database_url()?,
    };
    let store = match database_url {
        Some(url) => Database::connect(&url).await?,
        None => Database::open(args.data.service_file()?).await?,
    };
    let configured = ConfiguredService::new(config, store).await?;
    let (listener, url) = configured.listen(args.listen.as_deref(), args.allow_plaintext).await?;
    let service = configured.into_service(connect::client().await?);
    service.check().await?;
    say(format!("serving agents at {url}"));
    service.serve(listener, async { _ = interrupts.next().await }).await?;
    Ok(ExitCode::SUCCESS)
}

/// A sandbox service that was started from here would take `BERTH_DATABASE` for its own, and so would not
/// know the sandboxes in its data folder.
fn check_local_start() -> Result<()> {
    let would_start = !connect::is_remote() && local::data_dir(None)?.service_url().is_none();
    if would_start && local::variable("BERTH_DATABASE").is_some() {
        bail!(
            "BERTH_DATABASE is set and no sandbox service is running; start `berth serve` first, set BERTH_URL, \
             or pass --database instead"
        );
    }
    Ok(())
}

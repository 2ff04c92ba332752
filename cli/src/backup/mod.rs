//! `berth backup`.

mod agents;
mod create;
mod progress;

use std::{num::NonZeroUsize, path::PathBuf, process::ExitCode};

use anyhow::Result;
use sandbox_svc::backup::{Repository, Summary};
use serde_json::{Value, json};

use self::progress::Bar;
use crate::{
    local,
    report::{Format, time},
    terminal::say,
};

const COLUMNS: [&str; 7] = ["id", "state", "workspaces", "snapshots", "size_bytes", "added_bytes", "keys"];

#[derive(clap::Args)]
pub(crate) struct Place {
    /// A folder, or s3://BUCKET/PREFIX with the AWS_ variables
    #[arg(value_name = "DEST")]
    place: String,
}

#[derive(clap::Subcommand)]
pub(crate) enum BackupCommand {
    /// Save all that a running service has, and print the backup's id
    Create(create::Args),
    /// List backups, oldest first
    Ls {
        #[command(flatten)]
        place: Place,
        #[command(flatten)]
        format: Format,
    },
    /// Read every backup, and check it against its hashes
    Verify {
        #[command(flatten)]
        place: Place,
        /// Only this one
        #[arg(long, value_name = "ID")]
        backup: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Make a data folder from a backup, for the next `berth serve`
    Restore {
        #[command(flatten)]
        place: Place,
        /// A new or empty folder [default: $BERTH_DATA_DIR, then ~/.local/share/berth]
        #[arg(long, value_name = "DIR")]
        data_dir: Option<PathBuf>,
        /// Which one [default: the newest]
        #[arg(long, value_name = "ID")]
        backup: Option<String>,
    },
    /// Delete all but the newest backups
    Prune {
        #[command(flatten)]
        place: Place,
        /// How many to keep
        #[arg(long, value_name = "N")]
        keep: NonZeroUsize,
    },
}

pub(crate) async fn main(command: BackupCommand) -> Result<ExitCode> {
    match command {
        BackupCommand::Create(args) => create::main(args).await,
        BackupCommand::Ls { place, format } => {
            let backups = Repository::open(&place.place).await?.list().await?;
            format.list(backups.iter().map(describe), &COLUMNS)
        }
        BackupCommand::Verify { place, backup, format } => {
            let repository = Repository::open(&place.place).await?;
            let backups = repository.verify(backup.as_deref(), &Bar::new("checking")).await?;
            format.list(backups.iter().map(describe), &COLUMNS)?;
            Ok(report_problems(&backups))
        }
        BackupCommand::Restore { place, data_dir, backup } => {
            let (repository, data) = (Repository::open(&place.place).await?, local::data_dir(data_dir)?);
            let restored =
                repository.restore(backup.as_deref(), &data, agents::load, &Bar::new("restoring")).await?;
            let folder = data.path().display();
            say(format!(
                "restored backup {} into {folder}: {}",
                restored.backup.id,
                contents(&restored.backup)
            ));
            name_local_images(&restored.backup, "load it from `docker save` if this host lacks it");
            if restored.locked_secrets > 0 {
                say(format!(
                    "the backup has no key for its {} secrets; copy the old keys.json into {folder}, or set them again",
                    restored.locked_secrets
                ));
            }
            Ok(report_problems(&[restored.backup]))
        }
        BackupCommand::Prune { place, keep } => {
            prune(&Repository::open(&place.place).await?, Some(keep)).await.map(|()| ExitCode::SUCCESS)
        }
    }
}

async fn prune(repository: &Repository, keep: Option<NonZeroUsize>) -> Result<()> {
    for id in repository.prune(keep).await? {
        say(format!("deleted backup {id}"));
    }
    Ok(())
}

fn contents(backup: &Summary) -> String {
    let counts = [format!("{} workspaces", backup.workspaces), format!("{} snapshots", backup.snapshots)];
    [&counts[..], &backup.agent_databases].concat().join(", ")
}

fn name_local_images(backup: &Summary, remedy: &str) {
    for (id, name) in &backup.local_images {
        say(format!(
            "some files are changes to the image {id} ({name}), which is in no backup or registry; {remedy}"
        ));
    }
}

fn report_problems(backups: &[Summary]) -> ExitCode {
    for backup in backups {
        backup.problems.iter().for_each(|problem| say(format!("backup {}: {problem}", backup.id)));
    }
    if backups.iter().all(|backup| backup.problems.is_empty()) {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

fn describe(backup: &Summary) -> Value {
    json!({
        "id": backup.id,
        "state": if backup.problems.is_empty() { "complete" } else { "incomplete" },
        "created_at": backup.created_at.map(time),
        "workspaces": backup.workspaces,
        "snapshots": backup.snapshots,
        "agent_databases": backup.agent_databases,
        "keys": backup.has_keys,
        "size_bytes": backup.bytes,
        "added_bytes": backup.added_bytes,
        "problems": backup.problems,
    })
}

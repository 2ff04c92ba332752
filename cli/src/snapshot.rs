//! `berth snapshot`.

use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use berth_client::{Client, Snapshot};
use futures_util::{TryStreamExt, stream};
use serde_json::{Value, json};

use crate::{
    connect,
    copy::{Reader, counted, host, reader},
    report::{Format, time},
    sandboxes,
    terminal::with_spinner,
};

#[derive(clap::Subcommand)]
pub(crate) enum SnapshotCommand {
    /// Save a sandbox's files, and print the snapshot's id
    Create {
        /// Whose sandbox
        key: String,
        /// A note on the snapshot
        #[arg(long, default_value = "", hide_default_value = true)]
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// List snapshots, oldest first
    Ls {
        /// Only this key's
        key: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// End a sandbox's processes, and replace its files by a snapshot's
    Restore {
        /// Whose sandbox
        key: String,
        /// The snapshot
        id: String,
        #[command(flatten)]
        format: Format,
    },
    /// Remove snapshots
    Rm {
        /// The snapshot
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
    /// Write a snapshot to a tar
    Export {
        /// The snapshot
        id: String,
        /// The tar, or - for stdout
        file: PathBuf,
    },
    /// Store an export, or any tar of a workspace, and print the snapshot's id
    Import {
        /// An uncompressed tar, or - for stdin
        file: PathBuf,
        /// The key whose token may use it
        #[arg(long, default_value = "", hide_default_value = true)]
        key: String,
        /// A note on the snapshot
        #[arg(long, default_value = "", hide_default_value = true)]
        name: String,
        #[command(flatten)]
        format: Format,
    },
}

pub(crate) async fn main(command: SnapshotCommand) -> Result<ExitCode> {
    let client = connect::client().await?;
    match command {
        SnapshotCommand::Create { key, name, format } => {
            let snapshot = with_spinner("saving the files", client.get(key).await?.snapshot(&name)).await?;
            format.either(&describe(&snapshot), &snapshot.id)
        }
        SnapshotCommand::Ls { key, format } => {
            let snapshots = client.snapshots(key.as_deref()).await?;
            format.list(
                snapshots.iter().map(describe),
                &["id", "key", "size_bytes", "stored_bytes", "created_at", "name"],
            )
        }
        SnapshotCommand::Restore { key, id, format } => {
            let sandbox = client.get(key).await?;
            with_spinner("restoring the files", sandbox.restore(&id)).await?;
            format.either(&sandboxes::describe(&sandbox.info().await?), "")
        }
        SnapshotCommand::Rm { ids } => {
            for id in ids {
                client.delete_snapshot(&id).await?;
            }
            Ok(ExitCode::SUCCESS)
        }
        SnapshotCommand::Export { id, file } => export(&client, &id, &file).await.map(|()| ExitCode::SUCCESS),
        SnapshotCommand::Import { file, key, name, format } => {
            let (tar, size): (Reader, _) = if file == Path::new("-") {
                (Box::new(tokio::io::stdin()), None)
            } else {
                let opened = tokio::fs::File::open(&file)
                    .await
                    .with_context(|| format!("cannot read {}", file.display()))?;
                let size = opened.metadata().await?.len();
                (Box::new(opened), Some(size))
            };
            let snapshot = client.import_snapshot(&key, &name, counted(tar, &file.display(), size)).await?;
            format.either(&describe(&snapshot), &snapshot.id)
        }
    }
}

async fn export(client: &Client, id: &str, file: &Path) -> Result<()> {
    let export = client.export_snapshot(id).await?;
    let size = export.snapshot().size;
    let chunks = stream::try_unfold(export, async |mut export| {
        export.chunk().await.map(|chunk| chunk.zip(Some(export)))
    });
    let tar = counted(reader(chunks.map_err(Into::into)), &id, Some(size));
    if file != Path::new("-") {
        return host::write_file(file, tar, Some(0o600)).await;
    }
    ensure!(!io::stdout().is_terminal(), "a tar is not for a terminal; name a file, or redirect the output");
    host::pour(tar, tokio::io::stdout()).await
}

fn describe(snapshot: &Snapshot) -> Value {
    json!({
        "id": snapshot.id,
        "key": snapshot.key,
        "name": snapshot.name,
        "size_bytes": snapshot.size,
        "stored_bytes": snapshot.stored_bytes,
        "sha256": snapshot.sha256,
        "created_at": time(snapshot.created_at),
    })
}

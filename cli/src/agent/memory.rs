//! `berth thread memory`.

use std::{io, path::PathBuf, process::ExitCode};

use anyhow::Result;
use berth_client::AgentClient;
use serde_json::json;

use super::transfer::read_attachment;
use crate::{
    report::{Format, time},
    terminal::say,
};

#[derive(clap::Subcommand)]
pub(crate) enum MemoryCommand {
    /// List a user's files
    Ls {
        user: String,
        #[command(flatten)]
        format: Format,
    },
    /// Write one of a user's files to stdout
    Cat { user: String, path: String },
    /// Store a local file at a path such as /memories/notes.md, or in a folder such as /memories/
    Put { user: String, local: PathBuf, path: String },
    /// Remove a file or a folder; / removes everything
    Rm { user: String, path: String },
    /// Find the files that are closest in meaning to a text
    Search {
        user: String,
        query: String,
        /// The most files to show
        #[arg(long, value_name = "N", default_value_t = 5)]
        limit: u32,
        #[command(flatten)]
        format: Format,
    },
}

pub(super) async fn run(client: &AgentClient, command: MemoryCommand) -> Result<ExitCode> {
    match command {
        MemoryCommand::Ls { user, format } => {
            let files = client.list_memory(&user).await?.into_iter().map(|file| {
                json!({"path": file.path, "size_bytes": file.size_bytes, "modified_at": time(file.modified_at)})
            });
            return format.list(files, &["path", "size_bytes", "modified_at"]);
        }
        MemoryCommand::Search { user, query, limit, format } => {
            let found = client.search_memory(&user, &query, limit).await?;
            if found.unsearched_files > 0 {
                say(format!("{} files are binary, very large or not indexed yet", found.unsearched_files));
            }
            let matches = found.matches.into_iter().map(|found| {
                let score = (f64::from(found.score) * 1000.0).round() / 1000.0;
                json!({"score": score, "path": found.path, "line": found.line, "text": found.text})
            });
            return format.list(matches, &["score", "path", "line", "text"]);
        }
        MemoryCommand::Cat { user, path } => {
            let content = io::Cursor::new(client.read_memory(&user, &path).await?);
            crate::copy::host::pour(Box::new(content), tokio::io::stdout()).await?;
        }
        MemoryCommand::Put { user, local, path } => {
            let (name, content) = read_attachment(&local)?;
            let path = if path.ends_with('/') { path + &name } else { path };
            client.write_memory(&user, [(path, content.into())]).await?;
        }
        MemoryCommand::Rm { user, path } => client.delete_memory(&user, &path).await?,
    }
    Ok(ExitCode::SUCCESS)
}

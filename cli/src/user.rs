//! `berth user`.

use std::process::ExitCode;

use anyhow::Result;

use crate::{connect, terminal::with_spinner};

#[derive(clap::Subcommand)]
pub(crate) enum UserCommand {
    /// Erase a user's sandbox, snapshots, secrets, tokens, threads and memory for good
    Erase {
        /// The user's key
        key: String,
    },
}

pub(crate) async fn main(command: UserCommand) -> Result<ExitCode> {
    let UserCommand::Erase { key } = command;
    let client = connect::client().await?;
    with_spinner("erasing the user", client.erase_user(&key)).await?;
    Ok(ExitCode::SUCCESS)
}

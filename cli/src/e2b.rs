//! `berth e2b`.

use std::process::ExitCode;

use anyhow::{Result, ensure};

use crate::{connect, local, terminal};

#[derive(clap::Subcommand)]
pub(crate) enum E2bCommand {
    /// Print the `export` lines with which E2B's SDKs use this service, and this token
    Env,
}

pub(crate) async fn main(E2bCommand::Env: E2bCommand) -> Result<ExitCode> {
    ensure!(
        local::variable("BERTH_TENANT").is_none(),
        "E2B's SDKs act in their token's own tenant; unset BERTH_TENANT, and set BERTH_TOKEN to a token of that tenant"
    );
    let client = connect::client().await?;
    // A wrong address or token is easier to understand here than in an SDK's error.
    client.who_am_i().await?;
    let (url, token) = client.address_and_token();
    for (name, value) in sandbox_svc::e2b_variables(url, token) {
        terminal::print(format!("export {name}={}", terminal::shell_word(&value)))?;
    }
    Ok(ExitCode::SUCCESS)
}

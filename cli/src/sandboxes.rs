//! `berth ls`, `berth stop` and `berth rm`.

use std::process::ExitCode;

use anyhow::Result;
use berth_client::{Sandbox, SandboxInfo};
use serde_json::{Value, json};

use crate::{connect, terminal};

#[derive(clap::Args)]
pub(crate) struct ListArgs {
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub(crate) struct Keys {
    /// Whose sandbox
    #[arg(required = true, value_name = "KEY")]
    keys: Vec<String>,
}

pub(crate) async fn list(args: ListArgs) -> Result<ExitCode> {
    let sandboxes = connect::client().await?.list().await?;
    let created = |sandbox: &SandboxInfo| humantime::format_rfc3339_seconds(sandbox.created_at).to_string();
    if args.json {
        let object = |sandbox: &SandboxInfo| {
            json!({
                "key": sandbox.key,
                "state": sandbox.state.to_string(),
                "template": sandbox.template,
                "id": sandbox.id,
                "created_at": created(sandbox),
            })
        };
        terminal::print(format_args!("{:#}", sandboxes.iter().map(object).collect::<Value>()))?;
    } else {
        let row = |sandbox: &SandboxInfo| {
            [sandbox.key.clone(), sandbox.state.to_string(), sandbox.template.clone(), created(sandbox)]
        };
        terminal::print(terminal::table(["KEY", "STATE", "TEMPLATE", "CREATED"], sandboxes.iter().map(row)))?;
    }
    Ok(ExitCode::SUCCESS)
}

pub(crate) async fn stop(keys: Keys) -> Result<ExitCode> {
    for_each(keys, async |sandbox| sandbox.stop().await).await
}

pub(crate) async fn remove(keys: Keys) -> Result<ExitCode> {
    for_each(keys, async |sandbox| sandbox.destroy().await).await
}

/// One key's failure does not spare the others.
async fn for_each(keys: Keys, act: impl AsyncFn(Sandbox) -> berth_client::Result<()>) -> Result<ExitCode> {
    let client = connect::client().await?;
    let mut code = ExitCode::SUCCESS;
    for key in keys.keys {
        if let Err(error) = async { act(client.get(key).await?).await }.await {
            terminal::say(error);
            code = ExitCode::FAILURE;
        }
    }
    Ok(code)
}

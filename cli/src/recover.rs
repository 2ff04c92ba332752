//! `berth recover`.

use std::process::ExitCode;

use anyhow::Result;
use serde_json::json;

use crate::{
    connect,
    report::Format,
    terminal::{say, with_spinner},
};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Only show what would be recovered
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    format: Format,
}

pub(crate) async fn main(args: Args) -> Result<ExitCode> {
    let client = connect::client().await?;
    let recovery = with_spinner("asking each workspace for its owner", client.recover(args.dry_run)).await?;
    if recovery.found.is_empty() {
        say("the database knows every workspace and snapshot of this instance");
        if !recovery.other_instances.is_empty() {
            let others = recovery.other_instances.join(", ");
            say(format!(
                "the engine also has workspaces of: {others}; if one was this service's, set `instance` to it in the config, restart, and recover again"
            ));
        }
        return args.format.either(&json!([]), "");
    }
    let objects = recovery.found.iter().map(|found| {
        json!({
            "kind": if found.unit.is_some() { "workspace" } else { "snapshot" },
            "id": found.unit.as_ref().or(found.snapshot_id.as_ref()),
            "tenant": found.tenant, "key": found.key, "recovered_key": found.recovered_key, "problem": found.problem,
        })
    });
    args.format.list(objects, &["kind", "id", "tenant", "key", "recovered_key", "problem"])?;
    Ok(if recovery.found.iter().any(|found| found.problem.is_some()) {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

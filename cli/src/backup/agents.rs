//! The agent's databases in a backup. A build without the agent can save them only through its service.

use std::path::Path;

use anyhow::Result;
use sandbox_svc::backup::{Data, Rows};

pub(super) const OF_SERVICE: &str = "agent-service.db";
pub(super) const OF_LOCAL_RUNS: &str = "agent.db";

#[cfg(feature = "agent")]
pub(super) async fn read(path: &Path) -> Result<Data> {
    use futures_util::{StreamExt, TryStreamExt};
    let rows = agent_core::Database::open(path).await?.export();
    Ok(rows.map_err(|error| sandbox_svc::backup::Failure::Whole(error.to_string())).boxed())
}

#[cfg(feature = "agent")]
pub(super) async fn load(path: &Path, rows: Rows) -> Result<(), String> {
    agent_core::Database::import(path, rows).await.map_err(|error| error.to_string())
}

#[cfg(not(feature = "agent"))]
const NO_AGENT: &str =
    "this `berth` was built without the feature `agent`, which the agent's data needs; install a full build";

#[cfg(not(feature = "agent"))]
pub(super) async fn read(_: &Path) -> Result<Data> {
    anyhow::bail!(NO_AGENT)
}

#[cfg(not(feature = "agent"))]
pub(super) async fn load(_: &Path, _: Rows) -> Result<(), String> {
    Err(NO_AGENT.into())
}

//! Finds the service: the one at `BERTH_URL`, or else this machine's, started if none runs.

use std::{
    fs::{self, File},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use berth_client::{AgentClient, Client, ClientBuilder};
use sandbox_svc::DataDir;

use crate::{local, terminal};

const START_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) fn is_remote() -> bool {
    local::variable("BERTH_URL").is_some()
}

pub(crate) async fn client() -> Result<Client> {
    if is_remote() {
        return Ok(Client::from_env()?);
    }
    client_of(&local::data_dir(None)?).await
}

/// Works like [`client`], with another data folder than the usual one.
pub(crate) async fn client_of(data: &DataDir) -> Result<Client> {
    if is_remote() {
        return Ok(Client::from_env()?);
    }
    let url = match data.service_url() {
        Some(url) => url,
        None => start(data).await?,
    };
    local_client(data, url)
}

/// Uses the folder's own token unless the user has given another.
pub(crate) fn local_client(data: &DataDir, url: String) -> Result<Client> {
    Ok(with_local_token(data, Client::builder().url(url))?.build()?)
}

fn with_local_token(data: &DataDir, builder: ClientBuilder) -> Result<ClientBuilder> {
    let has_token = local::variable("BERTH_TOKEN").or_else(|| local::variable("BERTH_TOKEN_FILE")).is_some();
    Ok(if has_token { builder } else { builder.token(data.token()?) })
}

/// Makes a client of the agent service. The local service's token is sent only to one on this machine.
pub(crate) fn agents() -> Result<AgentClient> {
    if is_remote() || local::variable("BERTH_AGENT_URL").is_some() {
        return Ok(AgentClient::from_env()?);
    }
    let data = local::data_dir(None)?;
    data.service_url()
        .context("no service runs on this machine; start `berth agent serve`, or set BERTH_AGENT_URL")?;
    Ok(with_local_token(&data, Client::builder())?.build_agents()?)
}

/// Makes a client of the agent service at `BERTH_AGENT_URL`, with the token that [`client_of`] would use.
pub(crate) fn agents_of(data: Option<&DataDir>) -> Result<AgentClient> {
    match data.filter(|_| !is_remote()) {
        Some(data) => Ok(with_local_token(data, Client::builder())?.build_agents()?),
        None => Ok(AgentClient::from_env()?),
    }
}

async fn start(data: &DataDir) -> Result<String> {
    data.create()?;
    let log = data.path().join("serve.log");
    // If several commands run at once, this lock lets the first start the service, and the rest then find it.
    let start_lock = File::create(data.path().join("start.lock"))
        .with_context(|| format!("cannot write in {}; set BERTH_DATA_DIR", data.path().display()))?;
    start_lock.lock()?;
    let began = Instant::now();
    let mut child: Option<Child> = None;
    while began.elapsed() < START_TIMEOUT {
        if let Some(url) = data.service_url() {
            if let Some(pid) = child.as_ref().map(Child::id) {
                terminal::say(format!(
                    "started a local service at {url}, logging to {}; `kill {pid}` stops it",
                    log.display()
                ));
            }
            return Ok(url);
        }
        // While another process holds the data folder's lock, a service is starting or stopping.
        if !data.is_held() {
            match child.as_mut().map(Child::try_wait).transpose()? {
                None => child = Some(spawn(data, &log)?),
                Some(None) => {}
                Some(Some(_)) => {
                    let logged = fs::read_to_string(&log).unwrap_or_default();
                    let cause = logged.rsplit_once("berth: ").map_or(logged.as_str(), |(_, cause)| cause);
                    bail!("the local service did not start: {}", cause.trim());
                }
            }
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    bail!("the local service is not ready after {START_TIMEOUT:?}; see {}", log.display())
}

fn spawn(data: &DataDir, log: &std::path::Path) -> Result<Child> {
    let _ = fs::rename(log, log.with_extension("old.log"));
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["serve", "--any-port", "--data-dir"]).arg(data.path());
    if let Some(config) = local::config_path(None) {
        command.arg("--config").arg(std::path::absolute(config)?);
    }
    command.current_dir("/").stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(log)?);
    // SAFETY: setsid is safe between fork and exec. It keeps the terminal's signals from the service.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
    command.spawn().context("cannot start the local service")
}

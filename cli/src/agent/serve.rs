//! `berth agent serve`.

use std::{path::PathBuf, process::ExitCode, sync::Arc};

use agent_core::{AgentService, Database, Error, ErrorKind, HostedAgent};
use anyhow::{Context, Result, bail};

use super::{
    config::{Config, Either},
    data::Data,
    launch::{Launch, Tuning},
    parts::{With, expand},
    plan::Plan,
};
use crate::{connect, interrupt::Interrupts, local, terminal::say};

const DEFAULT_ADDRESS: &str = "127.0.0.1:7422";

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
    let mut main = Launch::of_file(args.config, args.tuning).config()?;
    main.private_folders = args.data.private_folders();
    check_local_start()?;
    let given = args.database.filter(|url| !url.is_empty()).map(Ok);
    let store = match given.or_else(|| main.serve.database.as_deref().map(expand)) {
        Some(url) => Database::connect(&url?).await?,
        None => Database::open(args.data.service_file()?).await?,
    };
    let mut others = Vec::new();
    for (name, file) in &main.serve.agents {
        let mut config = Config::load(Some(&main.folder.join(file)))?;
        if config.serve.sets_up_service() {
            bail!(
                "in {}, [serve] may have only `sandbox` and `snapshots`; move the rest to the main config",
                file.display()
            );
        }
        config.model = config.model.or(main.model.clone());
        config.private_folders.clone_from(&main.private_folders);
        others.push((name.as_str(), config));
    }
    let configs =
        || [("default", &main)].into_iter().chain(others.iter().map(|(name, config)| (*name, config)));
    let mut agents = Vec::new();
    for (name, config) in configs() {
        for subagent in config.async_subagents.iter().filter(|subagent| subagent.url.is_none()) {
            let wanted = subagent.agent.as_ref().unwrap_or(&subagent.name);
            if configs().all(|(known, _)| known != wanted) {
                bail!(
                    "the async subagent {} needs the agent {wanted:?}; add it to [serve.agents]",
                    subagent.name
                );
            }
        }
        agents.push((name, hosted(config, &store).await.with_context(|| format!("in the agent {name}"))?));
    }

    let tls = main.serve.tls.as_ref().map(|files| files.read(&main.folder)).transpose()?;
    let address = args.listen.as_deref().or(main.serve.listen.as_deref()).unwrap_or(DEFAULT_ADDRESS);
    let may_be_public = tls.is_some() || args.allow_plaintext || main.serve.allow_plaintext;
    let (listener, address) = sandbox_svc::listen(&[address], may_be_public, "--listen HOST:PORT").await?;
    let url = sandbox_svc::local_url(address, tls.is_some());
    let service = AgentService::new(store, connect::client().await?)
        .with(agents, |service, (name, agent)| service.agent(name, agent))
        .with(main.serve.runs_per_user, |service, count| service.runs_per_user(count.get()))
        .with(&main.serve.limits, |service, limits| service.limits(limits.over_defaults()))
        .with(tls, |service, pems| {
            service.tls(pems.cert, pems.key).with(pems.client_ca, AgentService::client_ca)
        });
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

async fn hosted(config: &Config, store: &Database) -> Result<HostedAgent> {
    if config.sandbox.is_some() || config.dir.is_some() {
        bail!("a service gives each user a sandbox of their own; remove `sandbox` and `dir`");
    }
    if let Some((prefix, _)) =
        config.routes.iter().find(|(_, route)| matches!(route, Either::Table(folder) if !folder.read_only))
    {
        bail!(
            "every user could write to the folder of the route {prefix}; make it `read_only`, or use \"store\""
        );
    }
    let plan = Plan::new(config, store).await?;
    let make = move |sandbox: Option<berth_client::Sandbox>| {
        let agent = plan.agent(sandbox.map(|sandbox| Arc::new(sandbox) as _));
        agent.map_err(|error| Error::new(ErrorKind::Config, format!("{error:#}")))
    };
    Ok(HostedAgent::with(make)
        .snapshots(config.serve.snapshots)
        .with(&config.template, HostedAgent::template)
        .with(config.serve.sandbox.filter(|wanted| !wanted), |agent, _| agent.without_sandbox()))
}

//! An agent service from the `[serve]` table of a config.

use std::{fmt, sync::Arc};

use berth_client::Client;
use berth_common::Pems;
use tokio::net::TcpListener;

use super::{
    AgentConfig, config_error,
    factory::check_embeddings_are_used,
    parts::{self, With},
    values::{Either, expand},
};
use crate::{AgentService, ApiEmbedder, Database, Error, HostedAgent, Result};

const DEFAULT_ADDRESS: &str = "127.0.0.1:7422";
const DEFAULT_AGENT: &str = "default";

/// The agents of a config's `[serve]` table, assembled and checked, with the service's other settings.
///
/// ```no_run
/// use agent_core::{AgentConfig, ConfiguredService, Database};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let config = AgentConfig::load("agent.toml")?;
/// let configured = ConfiguredService::new(config, Database::open("agents.db").await?).await?;
/// let (listener, url) = configured.listen(None, false).await?;
/// println!("serving at {url}");
/// let service = configured.into_service(berth_client::Client::from_env()?);
/// service.serve(listener, std::future::pending()).await?;
/// # Ok(())
/// # }
/// ```
pub struct ConfiguredService {
    config: AgentConfig,
    store: Database,
    agents: Vec<(String, HostedAgent)>,
    tls: Option<Pems>,
    url: Option<String>,
    cors_origins: Vec<String>,
    memory_routes: Vec<String>,
    embedder: Option<ApiEmbedder>,
}

impl ConfiguredService {
    /// Assembles `config` as the agent `default`, and each file of its `[serve.agents]` as another. It
    /// refuses a setting that would let one user reach another's files.
    pub async fn new(config: AgentConfig, store: Database) -> Result<Self> {
        let others = config.load_other_agents()?;
        let mut configs = vec![(DEFAULT_AGENT, &config)];
        configs.extend(others.iter().map(|(name, other)| (name.as_str(), other)));
        let names: Vec<_> = configs.iter().map(|(name, _)| *name).collect();
        check_embeddings_are_used(configs.iter().map(|(_, each)| *each))?;
        let memory_routes = configs.iter().flat_map(|(_, each)| each.store_routes()).cloned().collect();

        let mut agents = Vec::new();
        for (name, each) in configs {
            each.check_async_subagents(&names)?;
            let hosted =
                each.hosted(&store).await.map_err(|error| error.context(format!("in the agent {name}")))?;
            agents.push((name.to_owned(), hosted));
        }
        let tls = match &config.keys.serve.tls {
            Some(files) => Some(files.read(&config.folder).map_err(config_error)?),
            None => None,
        };
        let serve = &config.keys.serve;
        let url = serve.url.as_deref().map(expand).transpose()?;
        let cors_origins = serve.cors_origins.iter().map(|origin| expand(origin)).collect::<Result<_>>()?;
        let embedder = config.keys.embeddings.as_ref().map(parts::embedder).transpose()?;
        Ok(Self { config, store, agents, tls, url, cors_origins, memory_routes, embedder })
    }

    /// Listens on `address`, or else on the config's, or else on 127.0.0.1:7422. It also returns the URL at
    /// which this machine reaches the listener. Without TLS it refuses an address off loopback, unless
    /// `allow_plaintext` is set here or in the config.
    pub async fn listen(
        &self,
        address: Option<&str>,
        allow_plaintext: bool,
    ) -> Result<(TcpListener, String)> {
        let serve = &self.config.keys.serve;
        let address = address.or(serve.listen.as_deref()).unwrap_or(DEFAULT_ADDRESS);
        let has_tls = self.tls.is_some();
        let may_be_public = has_tls || allow_plaintext || serve.allow_plaintext;
        let listening = berth_common::listen(&[address], may_be_public, "--listen HOST:PORT").await;
        let (listener, address) = listening.map_err(config_error)?;
        Ok((listener, berth_common::local_url(address, has_tls)))
    }

    /// Makes the service. `sandboxes` is as for [`AgentService::new`].
    pub fn into_service(self, sandboxes: Client) -> AgentService {
        let serve = &self.config.keys.serve;
        let mut service = AgentService::new(self.store, sandboxes);
        for (name, agent) in self.agents {
            service = service.agent(name, agent);
        }
        if let Some(count) = serve.runs_per_user {
            service = service.runs_per_user(count.get());
        }
        if let Some(limits) = &serve.limits {
            service = service.limits(limits.over_defaults());
        }
        if let Some(pems) = self.tls {
            service = service.tls(pems.cert, pems.key).with(pems.client_ca, AgentService::client_ca);
        }
        service
            .with(self.url, AgentService::url)
            .with(self.cors_origins, AgentService::cors_origin)
            .with(serve.user_agents.as_ref(), AgentService::user_agents)
            .with(&self.memory_routes, |service, prefix| service.memory_route(prefix))
            .with(self.embedder, |service, embedder| service.embedder(Arc::new(embedder)))
            .with(&serve.prices, |service, (model, price)| service.price(model, *price))
            .with(serve.budget_per_user, AgentService::budget_per_user)
            .with(serve.budget_per_tenant, AgentService::budget_per_tenant)
            .with(serve.delete_audit_after, |service, period| service.delete_audit_after(period.0))
    }
}

impl fmt::Debug for ConfiguredService {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("ConfiguredService").field("config", &self.config).finish_non_exhaustive()
    }
}

impl AgentConfig {
    /// The URL of the Postgres that `[serve]` names, with the values of its variables put in.
    pub fn database_url(&self) -> Result<Option<String>> {
        self.keys.serve.database.as_deref().map(expand).transpose()
    }

    /// Loads the files of `[serve.agents]`. One that names no model gets this config's.
    fn load_other_agents(&self) -> Result<Vec<(String, Self)>> {
        let mut others = Vec::new();
        for (name, file) in &self.keys.serve.agents {
            let mut other = Self::load(self.folder.join(file))?.hide(self.private_folders.clone());
            if other.keys.serve.sets_up_service() {
                return Err(Error::config(format!(
                    "in {}, [serve] may have only `sandbox` and `snapshots`; move the rest to the main config",
                    file.display()
                )));
            }
            if other.keys.embeddings.is_some() {
                let file = file.display();
                return Err(Error::config(format!(
                    "all agents share one index; move [embeddings] from {file} to the main config"
                )));
            }
            other.keys.embeddings.clone_from(&self.keys.embeddings);
            if other.keys.model.is_none() {
                other.keys.model.clone_from(&self.keys.model);
            }
            others.push((name.clone(), other));
        }
        Ok(others)
    }

    /// Checks that each async subagent that is to run on this service is one of its `agents`.
    fn check_async_subagents(&self, agents: &[&str]) -> Result<()> {
        for subagent in &self.keys.async_subagents {
            let wanted = subagent.agent.as_deref().unwrap_or(&subagent.name);
            if subagent.url.is_none() && !agents.contains(&wanted) {
                return Err(Error::config(format!(
                    "the async subagent {} needs the agent {wanted:?}; add it to [serve.agents]",
                    subagent.name
                )));
            }
        }
        Ok(())
    }

    /// Refuses a sandbox or a writable folder that all of the service's users would share.
    fn check_user_isolation(&self) -> Result<()> {
        if self.keys.sandbox.is_some() || self.keys.dir.is_some() {
            return Err(Error::config(
                "a service gives each user a sandbox of their own; remove `sandbox` and `dir`",
            ));
        }
        for (prefix, route) in &self.keys.routes {
            if matches!(route, Either::Table(folder) if !folder.read_only) {
                return Err(Error::config(format!(
                    "every user could write to the folder of the route {prefix}; make it `read_only`, or use \"store\""
                )));
            }
        }
        Ok(())
    }

    async fn hosted(&self, store: &Database) -> Result<HostedAgent> {
        self.check_user_isolation()?;
        let factory = self.assemble_with(store.clone(), true).await?;
        let serve = &self.keys.serve;
        Ok(HostedAgent::with(move |sandbox| factory.build(sandbox))
            .with(serve.snapshots, HostedAgent::snapshots)
            .with(&self.keys.template, HostedAgent::template)
            .when(serve.sandbox == Some(false), HostedAgent::without_sandbox))
    }
}

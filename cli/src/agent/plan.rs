//! From a config to an agent. All that can be checked comes before the sandbox is attached.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use agent_core::{
    Agent, AgentBuilder, ApiModel, Context, Database, Subagent, Tool, User,
    backend::{Composite, DiskFiles, Files, Sandbox, StateFiles, StoreFiles},
};
use anyhow::{Context as _, Result, bail};

use super::{
    config::{self, Config, Either, Kept},
    parts::{self, With},
};

/// Keeps offloaded results out of the user's own folder.
const ARTIFACTS: &str = "/.berth";

pub(super) struct Plan {
    pub(super) model: ApiModel,
    builder: AgentBuilder,
    routes: Vec<(String, Arc<dyn Files>)>,
    folder: Option<DiskFiles>,
    is_plain: bool,
}

impl Plan {
    pub(super) async fn new(config: &Config, store: &Database) -> Result<Self> {
        let named = config
            .model
            .as_ref()
            .context("no model is named; pass --model PROVIDER:NAME, or --config with a `model`")?;
        let model = parts::model(named)?;
        if config.sandbox.is_some() && config.dir.is_some() {
            bail!("there is both a sandbox and a `dir`; put the folder on a route instead");
        }
        let folder = config.dir.as_ref().map(|dir| disk(config, dir)).transpose()?;
        let mut mounts = Mounts { config, routes: Vec::new(), skill_folders: Vec::new() };
        for (prefix, route) in &config.routes {
            mounts.routes.push((prefix.clone(), route_files(config, prefix, route, store)?));
        }
        let mut servers = BTreeMap::new();
        for (name, mcp) in &config.mcp {
            servers.insert(name.as_str(), config.connect(name, mcp).await?);
        }

        let mut builder =
            settings(config, model.clone())?.with(mounts.skills(&config.skills)?, AgentBuilder::skills);
        for path in &config.memory {
            builder = if path.starts_with('/') {
                builder.memory(path)
            } else {
                builder.memory_text(path, config.read_text(Path::new(path))?)
            };
        }
        for (name, mcp) in config.mcp.iter().filter(|(_, mcp)| !mcp.subagents_only) {
            let tools = servers[name.as_str()].clone();
            builder = if mcp.on_demand { builder.tools_on_demand(tools) } else { builder.tools(tools) };
        }
        for table in &config.subagents {
            let subagent = subagent(table, &mut mounts, &servers)
                .with_context(|| format!("in the subagent {}", table.name))?;
            builder = builder.subagent(subagent);
        }
        if folder.is_some() {
            mounts.routes.push((ARTIFACTS.into(), Arc::new(StateFiles)));
            builder = builder.artifacts_root(ARTIFACTS);
        }
        let plan = Self { model, builder, routes: mounts.routes, folder, is_plain: config.plain };
        plan.agent(None)?;
        Ok(plan)
    }

    pub(super) fn agent(&self, sandbox: Option<Arc<dyn Sandbox>>) -> Result<Agent> {
        let builder = self.builder.clone();
        let builder = match (sandbox, &self.folder) {
            (Some(sandbox), _) => builder.sandbox(self.routed(sandbox)?),
            (None, Some(folder)) => builder.files(self.routed(folder.clone())?),
            (None, None) if self.is_plain && self.routes.is_empty() => builder,
            (None, None) => builder.files(self.routed(StateFiles)?),
        };
        Ok(builder.build()?)
    }

    fn routed<D: Files>(&self, default: D) -> Result<Composite<D>> {
        Ok(self
            .routes
            .iter()
            .try_fold(Composite::new(default), |all, (prefix, files)| all.route(prefix, files.clone()))?)
    }
}

fn settings(config: &Config, model: ApiModel) -> Result<AgentBuilder> {
    Ok(if config.plain { Agent::plain(model) } else { Agent::builder(model) }
        .with(config.prompt(&config.system, config.system_file.as_deref())?, AgentBuilder::system)
        .with(config.todos.then_some(()), |agent, ()| agent.todos())
        .with(config.general_purpose, AgentBuilder::general_purpose)
        .with(config.permissions.clone(), AgentBuilder::permission)
        .with(parts::interrupts(&config.interrupt_on), AgentBuilder::interrupt_on)
        .with(&config.without_tools, AgentBuilder::without_tool)
        .with(&config.without_middleware, AgentBuilder::without_middleware)
        .with(config.format(config.response_format.as_deref())?, AgentBuilder::response_format)
        .with(config.max_steps, AgentBuilder::max_steps)
        .with(config.max_tokens, AgentBuilder::max_tokens)
        .with(config.max_time, |agent, period| agent.max_time(period.0))
        .with(&config.profiles, |agent, (key, table)| agent.profile(key, parts::profile(table)))
        .with(parts::async_subagents(&config.async_subagents)?, AgentBuilder::middleware)
        .with(config.summarization.as_ref().map(parts::summarization).transpose()?, AgentBuilder::middleware)
        .with(
            config.call_limits.iter().map(parts::call_limit).collect::<Result<Vec<_>>>()?,
            AgentBuilder::middleware,
        )
        .with(config.pii.iter().map(parts::pii).collect::<Result<Vec<_>>>()?, AgentBuilder::middleware)
        .with(config.tool_retry.as_ref().map(parts::tool_retry), AgentBuilder::middleware))
}

fn disk(config: &Config, dir: &Path) -> Result<DiskFiles> {
    let files = DiskFiles::new(config.folder.join(dir))?;
    Ok(files.with(own_files(config)?, DiskFiles::protect).with(&config.private_folders, DiskFiles::hide))
}

/// The files that make the agent what it is. A model that changed one could shed its guards, or
/// run programs on this machine.
fn own_files(config: &Config) -> Result<Vec<PathBuf>> {
    let mut named = vec![config.system_file.clone(), config.response_format.clone()];
    for subagent in &config.subagents {
        named.extend([subagent.system_file.clone(), subagent.response_format.clone()]);
    }
    for mcp in config.mcp.values() {
        named.push(mcp.command.as_ref().map(PathBuf::from));
        for argument in &mcp.args {
            named.push(Some(parts::expand(argument)?.into()));
        }
    }
    let named = named.into_iter().flatten().map(|path| config.folder.join(path));
    Ok(named.filter(|path| path.is_file()).chain(config.file.clone()).collect())
}

fn route_files(
    config: &Config,
    prefix: &str,
    route: &Either<Kept, config::Folder>,
    store: &Database,
) -> Result<Arc<dyn Files>> {
    Ok(match route {
        Either::Short(Kept::State) => Arc::new(StateFiles),
        Either::Short(Kept::Store) => {
            let route = prefix.trim_end_matches('/').to_owned();
            let namespace = move |context: &Context| {
                let User { tenant, name, .. } = context.get::<User>()?.clone();
                Some(vec![tenant, name, route.clone()])
            };
            Arc::new(StoreFiles::new(store.clone(), namespace))
        }
        Either::Table(folder) => {
            let files = disk(config, &folder.dir)?;
            Arc::new(if folder.read_only { files.read_only() } else { files })
        }
    })
}

struct Mounts<'a> {
    config: &'a Config,
    routes: Vec<(String, Arc<dyn Files>)>,
    skill_folders: Vec<&'a str>,
}

impl<'a> Mounts<'a> {
    /// The backend's path for each source. A relative one is a folder here, and gets a read-only route.
    fn skills(&mut self, sources: &'a [String]) -> Result<Vec<String>> {
        let mut mount = |source: &'a String| {
            if source.starts_with('/') {
                return Ok(source.clone());
            }
            let known = self.skill_folders.iter().position(|known| known == source);
            let prefix = format!("/skills/{}", known.unwrap_or(self.skill_folders.len()) + 1);
            if known.is_none() {
                self.routes
                    .push((prefix.clone(), Arc::new(disk(self.config, Path::new(source))?.read_only())));
                self.skill_folders.push(source);
            }
            Ok(prefix)
        };
        sources.iter().map(&mut mount).collect()
    }
}

fn subagent<'a>(
    table: &'a config::Subagent,
    mounts: &mut Mounts<'a>,
    servers: &BTreeMap<&str, Vec<Arc<dyn Tool>>>,
) -> Result<Subagent> {
    let config = mounts.config;
    let tools_of = |name: &String| {
        servers.get(name.as_str()).cloned().with_context(|| format!("there is no [mcp.{name}]"))
    };
    let tools =
        table.mcp.as_ref().map(|names| names.iter().map(tools_of).collect::<Result<Vec<_>>>()).transpose()?;
    Ok(Subagent::new(&table.name, &table.description)
        .with(config.prompt(&table.system, table.system_file.as_deref())?, Subagent::system)
        .with(table.model.as_ref().map(parts::model).transpose()?, Subagent::model)
        .with(tools, |subagent, tools| subagent.tools(tools.concat()))
        .with(&table.without_tools, Subagent::without_tool)
        .with(mounts.skills(&table.skills)?, Subagent::skills)
        .with(table.permissions.clone(), Subagent::permissions)
        .with(table.interrupt_on.as_ref().map(parts::interrupts), Subagent::interrupt_on)
        .with(config.format(table.response_format.as_deref())?, Subagent::response_format)
        .with(table.fork.then_some(()), |subagent, ()| subagent.fork()))
}

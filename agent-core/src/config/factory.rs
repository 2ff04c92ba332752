//! From a config to an agent. All that can be checked is checked before a sandbox is needed.

use std::{
    collections::BTreeMap,
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::late::LateServer;
use super::{
    AgentConfig,
    parts::{self, With},
    schema::{self, BuiltInBackend},
    values::{Either, expand},
};
use crate::{
    Agent, AgentBuilder, ApiModel, Context, Error, ErrorKind, MemorySearch, Result, Store, Subagent, Tool,
    User,
    backend::{Composite, DiskFiles, Files, StateFiles, StoreFiles},
};

/// An agent that works in a folder offloads results to this route, which keeps them out of the folder.
const ARTIFACTS: &str = "/.berth";

/// The tools of each MCP server, by the server's name.
type McpTools<'a> = BTreeMap<&'a str, Vec<Arc<dyn Tool>>>;

/// Builds the agent of an [`AgentConfig`] for any sandbox. Its agents share their MCP servers.
pub struct AgentFactory {
    model: ApiModel,
    builder: AgentBuilder,
    routes: Vec<(String, Arc<dyn Files>)>,
    folder: Option<DiskFiles>,
    is_plain: bool,
    late_servers: Vec<LateServer>,
}

impl AgentFactory {
    /// Builds the agent. With no sandbox, it works in the config's `dir`, or else on the state's files.
    pub fn build(&self, sandbox: Option<berth_client::Sandbox>) -> Result<Agent> {
        let builder = self.builder.clone().with(&self.late_servers, |builder, server| server.add_to(builder));
        let builder = match (sandbox, &self.folder) {
            (Some(sandbox), _) => builder.sandbox(self.with_routes(sandbox)?),
            (None, Some(folder)) => builder.files(self.with_routes(folder.clone())?),
            (None, None) if self.is_plain && self.routes.is_empty() => builder,
            (None, None) => builder.files(self.with_routes(StateFiles)?),
        };
        builder.build()
    }

    /// The agent's model.
    pub fn model(&self) -> &ApiModel {
        &self.model
    }

    fn with_routes<D: Files>(&self, default: D) -> Result<Composite<D>> {
        let mut composite = Composite::new(default);
        for (prefix, files) in &self.routes {
            composite = composite.route(prefix, files.clone())?;
        }
        Ok(composite)
    }
}

impl fmt::Debug for AgentFactory {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("AgentFactory").finish_non_exhaustive()
    }
}

impl AgentConfig {
    /// Makes the config's model alone.
    pub fn api_model(&self) -> Result<ApiModel> {
        let missing =
            || Error::config("no model is named; pass --model PROVIDER:NAME, or --config with a `model`");
        parts::model(self.keys.model.as_ref().ok_or_else(missing)?)
    }

    /// Reads the files that the config names, connects to its MCP servers, and checks all of it.
    ///
    /// `store` holds the files of `store` routes. A run that uses one needs a [`User`] in its context.
    pub async fn assemble(&self, store: impl Store + Clone + 'static) -> Result<AgentFactory> {
        check_embeddings_are_used([self])?;
        self.assemble_with(store, false).await
    }

    /// With `goes_on_without_servers`, an MCP server that is down is no error, and its tools come once it is up.
    pub(super) async fn assemble_with(
        &self,
        store: impl Store + Clone + 'static,
        goes_on_without_servers: bool,
    ) -> Result<AgentFactory> {
        let keys = &self.keys;
        let model = self.api_model()?;
        if keys.sandbox.is_some() && keys.dir.is_some() {
            return Err(Error::config(
                "there is both a sandbox and a `dir`; put the folder on a route instead",
            ));
        }
        let folder = keys.dir.as_ref().map(|dir| self.disk_files(dir)).transpose()?;
        let mut mounts = Mounts { config: self, routes: Vec::new(), skill_folders: Vec::new() };
        for (prefix, route) in &keys.routes {
            mounts.routes.push((prefix.clone(), self.route_files(prefix, route, store.clone())?));
        }
        let mut servers = McpTools::new();
        let mut late_servers = Vec::new();
        for (name, mcp) in &keys.mcp {
            let server = self.mcp_server(name, mcp)?;
            let tools = match server
                .clone()
                .connect()
                .await
                .map_err(|error| error.context(format!("[mcp.{name}]")))
            {
                Err(error) if goes_on_without_servers && error.kind() == ErrorKind::BackendUnavailable => {
                    late_servers.push(LateServer::wait_for(server, name, keys, &error));
                    Vec::new()
                }
                tools => tools?,
            };
            servers.insert(name, tools);
        }

        let mut builder = self.builder(model.clone())?;
        if let Some(table) = &keys.embeddings
            && self.store_routes().next().is_some()
        {
            let search = MemorySearch::new(Arc::new(parts::embedder(table)?));
            let add = |search: MemorySearch, prefix: &String| {
                search.route(prefix, users_files(prefix, store.clone()))
            };
            builder = builder.middleware(search.with(self.store_routes(), add));
        }
        for source in &keys.skills {
            builder = builder.skills(mounts.skills(source)?);
        }
        for path in &keys.memory {
            builder = if path.starts_with('/') {
                builder.memory(path)
            } else {
                builder.memory_text(path, self.read_text(Path::new(path))?)
            };
        }
        for (name, mcp) in keys.mcp.iter().filter(|(_, mcp)| !mcp.subagents_only) {
            let tools = servers[name.as_str()].clone();
            builder = if mcp.on_demand { builder.tools_on_demand(tools) } else { builder.tools(tools) };
        }
        for table in &keys.subagents {
            let in_subagent = |error: Error| error.context(format!("in the subagent {}", table.name));
            builder = builder.subagent(self.subagent(table, &mut mounts, &servers).map_err(in_subagent)?);
        }
        if folder.is_some() {
            mounts.routes.push((ARTIFACTS.into(), Arc::new(StateFiles)));
            builder = builder.artifacts_root(ARTIFACTS);
        }

        let factory = AgentFactory {
            model,
            builder,
            routes: mounts.routes,
            folder,
            is_plain: keys.plain,
            late_servers,
        };
        // A trial build finds the remaining mistakes, such as a misspelt tool, before a sandbox is started.
        factory.build(None)?;
        Ok(factory)
    }

    /// Applies the keys that need neither a route nor an MCP server.
    fn builder(&self, model: ApiModel) -> Result<AgentBuilder> {
        let keys = &self.keys;
        let rubric = keys.rubric.as_ref().map(|table| parts::rubric(table, &model)).transpose()?;
        let builder = if keys.plain { Agent::plain(model) } else { Agent::builder(model) };
        let mut builder = builder
            .with(self.system_prompt(&keys.system, keys.system_file.as_deref())?, AgentBuilder::system)
            .when(keys.python, AgentBuilder::python)
            .when(keys.todos, AgentBuilder::todos)
            .with(keys.general_purpose, AgentBuilder::general_purpose)
            .with(keys.permissions.clone(), AgentBuilder::permission)
            .with(parts::interrupts(&keys.interrupt_on), AgentBuilder::interrupt_on)
            .with(&keys.without_tools, AgentBuilder::without_tool)
            .with(&keys.without_middleware, AgentBuilder::without_middleware)
            .with(self.response_format(keys.response_format.as_deref())?, AgentBuilder::response_format)
            .with(keys.max_steps, AgentBuilder::max_steps)
            .with(keys.max_tokens, AgentBuilder::max_tokens)
            .with(keys.max_time, |agent, period| agent.max_time(period.0))
            .with(&keys.profiles, |agent, (key, table)| agent.profile(key, parts::profile(table)));

        // The order in which middleware is added is its order in the stack.
        if !keys.async_subagents.is_empty() {
            builder = builder.middleware(parts::async_subagents(&keys.async_subagents)?);
        }
        if let Some(table) = &keys.summarization {
            builder = builder.middleware(parts::summarization(table)?);
        }
        for table in &keys.call_limits {
            builder = builder.middleware(parts::call_limit(table)?);
        }
        for table in &keys.pii {
            builder = builder.middleware(parts::pii(table)?);
        }
        if let Some(table) = &keys.tool_retry {
            builder = builder.middleware(parts::tool_retry(table));
        }
        Ok(builder.with(rubric, AgentBuilder::middleware))
    }

    fn subagent<'a>(
        &self,
        table: &'a schema::Subagent,
        mounts: &mut Mounts<'a>,
        servers: &McpTools<'_>,
    ) -> Result<Subagent> {
        let mut subagent = Subagent::new(&table.name, &table.description);
        if let Some(names) = &table.mcp {
            let mut tools = Vec::new();
            for name in names {
                let missing = || Error::config(format!("there is no [mcp.{name}]"));
                tools.extend_from_slice(servers.get(name.as_str()).ok_or_else(missing)?);
            }
            subagent = subagent.tools(tools);
        }
        for source in &table.skills {
            subagent = subagent.skills(mounts.skills(source)?);
        }
        Ok(subagent
            .with(self.system_prompt(&table.system, table.system_file.as_deref())?, Subagent::system)
            .with(table.model.as_ref().map(parts::model).transpose()?, Subagent::model)
            .with(&table.tools, Subagent::only_tools)
            .with(&table.without_tools, Subagent::without_tool)
            .with(table.permissions.clone(), Subagent::permissions)
            .with(table.interrupt_on.as_ref().map(parts::interrupts), Subagent::interrupt_on)
            .with(self.response_format(table.response_format.as_deref())?, Subagent::response_format)
            .when(table.fork, Subagent::fork))
    }

    fn route_files(
        &self,
        prefix: &str,
        route: &Either<BuiltInBackend, schema::Folder>,
        store: impl Store + 'static,
    ) -> Result<Arc<dyn Files>> {
        Ok(match route {
            Either::Short(BuiltInBackend::State) => Arc::new(StateFiles),
            Either::Short(BuiltInBackend::Store) => Arc::new(users_files(prefix, store)),
            Either::Table(folder) => {
                Arc::new(self.disk_files(&folder.dir)?.when(folder.read_only, DiskFiles::read_only))
            }
        })
    }

    fn disk_files(&self, dir: &Path) -> Result<DiskFiles> {
        let files = DiskFiles::new(self.folder.join(dir))?;
        Ok(files.with(self.own_files()?, DiskFiles::protect).with(&self.private_folders, DiskFiles::hide))
    }

    /// The files that make the agent what it is. A model that changed one could shed its guards, or
    /// run programs on this machine.
    fn own_files(&self) -> Result<Vec<PathBuf>> {
        let mut named = vec![self.keys.system_file.clone(), self.keys.response_format.clone()];
        for subagent in &self.keys.subagents {
            named.extend([subagent.system_file.clone(), subagent.response_format.clone()]);
        }
        for mcp in self.keys.mcp.values() {
            named.push(mcp.command.as_ref().map(PathBuf::from));
            for argument in &mcp.args {
                named.push(Some(expand(argument)?.into()));
            }
        }
        let named = named.into_iter().flatten().map(|path| self.folder.join(path));
        Ok(named.filter(|path| path.is_file()).chain(self.file.clone()).collect())
    }
}

pub(super) fn check_embeddings_are_used<'a>(
    configs: impl IntoIterator<Item = &'a AgentConfig> + Clone,
) -> Result<()> {
    let has_embeddings = configs.clone().into_iter().any(|config| config.keys.embeddings.is_some());
    if has_embeddings && configs.into_iter().all(|config| config.store_routes().next().is_none()) {
        return Err(Error::config(
            "[embeddings] has no memory to search; add a route such as \"/memories/\" = \"store\" to [routes]",
        ));
    }
    Ok(())
}

/// The files that each user has on the route `prefix`.
fn users_files(prefix: &str, store: impl Store + 'static) -> StoreFiles {
    let route = prefix.trim_end_matches('/').to_owned();
    StoreFiles::new(store, move |context: &Context| {
        let User { tenant, name, .. } = context.get::<User>()?.clone();
        Some(vec![tenant, name, route.clone()])
    })
}

/// The routes of the backend, as they are collected.
struct Mounts<'a> {
    config: &'a AgentConfig,
    routes: Vec<(String, Arc<dyn Files>)>,
    skill_folders: Vec<&'a str>,
}

impl<'a> Mounts<'a> {
    /// Gives the backend's path for a source of skills. A relative source is a folder of this machine, and
    /// gets a read-only route the first time that it is named.
    fn skills(&mut self, source: &'a str) -> Result<String> {
        if source.starts_with('/') {
            return Ok(source.into());
        }
        let known = self.skill_folders.iter().position(|known| *known == source);
        let prefix = format!("/skills/{}", known.unwrap_or(self.skill_folders.len()) + 1);
        if known.is_none() {
            let files = self.config.disk_files(Path::new(source))?.read_only();
            self.routes.push((prefix.clone(), Arc::new(files)));
            self.skill_folders.push(source);
        }
        Ok(prefix)
    }
}

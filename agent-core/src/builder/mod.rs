//! The settings of an agent.

mod assemble;
mod family;
mod profile;

use std::{sync::Arc, time::Duration};

pub use self::profile::Profile;
use crate::{
    Agent, InterruptOn, Middleware, Model, Permission, ResponseFormat, Result, Subagent, Tool,
    agent::Limits,
    backend::{Files, Sandbox, StateFiles},
    middleware::memory,
    run::{Entry, backend::Backend},
};

const DEFAULT_MAX_STEPS: u32 = 1000;

/// Settings for an [`Agent`].
#[derive(Clone)]
#[must_use]
pub struct AgentBuilder {
    name: String,
    model: Arc<dyn Model>,
    system: Vec<String>,
    is_deep: bool,
    backend: Backend,
    has_file_tools: bool,
    has_todos: bool,
    has_python: bool,
    has_general_purpose: bool,
    tools: Vec<Entry>,
    excluded_tools: Vec<String>,
    /// The only tools that a subagent may have, if it has such a list.
    allowed_tools: Option<Vec<String>>,
    /// Whether an MCP server is down, so that settings may name tools which are not known yet.
    lacks_tools: bool,
    middleware: Vec<Arc<dyn Middleware>>,
    excluded_middleware: Vec<String>,
    subagents: Vec<Subagent>,
    skills: Vec<String>,
    skill_tools: Vec<Arc<dyn Tool>>,
    memory: Vec<memory::Source>,
    permissions: Vec<Permission>,
    interrupts: Vec<InterruptOn>,
    profiles: Vec<(String, Profile)>,
    response_format: Option<ResponseFormat>,
    limits: Limits,
}

impl Agent {
    /// A deep agent: the file tools on the state backend, a general-purpose subagent, offloading
    /// and summarization. It has no system prompt.
    pub fn builder(model: impl Model + 'static) -> AgentBuilder {
        AgentBuilder::new(Arc::new(model), true).files(StateFiles)
    }

    /// The same loop with no built-in tools or middleware.
    pub fn plain(model: impl Model + 'static) -> AgentBuilder {
        AgentBuilder::new(Arc::new(model), false)
    }
}

impl AgentBuilder {
    fn new(model: Arc<dyn Model>, is_deep: bool) -> Self {
        Self {
            name: "agent".into(),
            model,
            system: Vec::new(),
            is_deep,
            backend: Backend::default(),
            has_file_tools: false,
            has_todos: false,
            has_python: false,
            has_general_purpose: is_deep,
            tools: Vec::new(),
            excluded_tools: Vec::new(),
            allowed_tools: None,
            lacks_tools: false,
            middleware: Vec::new(),
            excluded_middleware: Vec::new(),
            subagents: Vec::new(),
            skills: Vec::new(),
            skill_tools: Vec::new(),
            memory: Vec::new(),
            permissions: Vec::new(),
            interrupts: Vec::new(),
            profiles: Vec::new(),
            response_format: None,
            limits: Limits { steps: DEFAULT_MAX_STEPS, tokens: None, time: None },
        }
    }

    fn set(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    /// Its name in traces.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// The system prompt, which is sent first and unchanged.
    pub fn system(self, text: impl Into<String>) -> Self {
        Self { system: vec![text.into()], ..self }
    }

    /// Puts the file tools on `files`, with no way to run commands. It replaces an earlier backend.
    pub fn files(self, files: impl Files + 'static) -> Self {
        let backend = Backend { files: Arc::new(files), sandbox: None, ..self.backend };
        Self { backend, has_file_tools: true, ..self }
    }

    /// Puts the file tools on `sandbox`, and adds `execute`. It replaces an earlier backend.
    pub fn sandbox(self, sandbox: impl Sandbox + 'static) -> Self {
        let sandbox = Arc::new(sandbox);
        let backend = Backend { files: sandbox.clone(), sandbox: Some(sandbox), ..self.backend };
        Self { backend, has_file_tools: true, ..self }
    }

    /// The directory that gets `large_tool_results` and `conversation_history`. The default is `/`.
    pub fn artifacts_root(self, directory: impl Into<String>) -> Self {
        self.set(|this| this.backend.artifacts_root = directory.into().into())
    }

    /// Adds a tool.
    pub fn tool(self, tool: impl Tool + 'static) -> Self {
        self.tools([Arc::new(tool) as _])
    }

    /// Adds tools, such as those of an [MCP server](crate::McpServer).
    pub fn tools(self, tools: impl IntoIterator<Item = Arc<dyn Tool>>) -> Self {
        self.set(|this| this.tools.extend(tools.into_iter().map(Entry::from)))
    }

    /// Adds tools of which the model gets only the names, until it asks for more with `describe_tools`.
    pub fn tools_on_demand(self, tools: impl IntoIterator<Item = Arc<dyn Tool>>) -> Self {
        self.set(|this| this.tools.extend(tools.into_iter().map(|tool| Entry { tool, on_demand: true })))
    }

    #[cfg(feature = "config")]
    pub(crate) fn lacking_tools(self) -> Self {
        Self { lacks_tools: true, ..self }
    }

    /// Adds tools to each subagent whose name is listed.
    #[cfg(feature = "config")]
    pub(crate) fn subagent_tools(mut self, names: &[String], tools: &[Arc<dyn Tool>]) -> Self {
        for subagent in self.subagents.iter_mut().filter(|subagent| names.contains(&subagent.name)) {
            *subagent = subagent.clone().tools(tools.to_vec());
        }
        self
    }

    /// Takes a tool away, from subagents too.
    pub fn without_tool(self, name: impl Into<String>) -> Self {
        self.set(|this| this.excluded_tools.push(name.into()))
    }

    /// Adds `python`, with which the model runs cells that keep their variables and show plots. Like `execute`, it
    /// is offered only when there is a sandbox.
    pub fn python(self) -> Self {
        Self { has_python: true, ..self }
    }

    /// Adds `write_todos`, with which the model keeps a [plan](crate::Todos).
    pub fn todos(self) -> Self {
        Self { has_todos: true, ..self }
    }

    /// Adds middleware, inside what was added before. One with the [name](Middleware::name) of a
    /// built-in takes its place.
    pub fn middleware(self, middleware: impl Middleware + 'static) -> Self {
        self.set(|this| this.middleware.push(Arc::new(middleware)))
    }

    /// Takes middleware away, by its name.
    pub fn without_middleware(self, name: impl Into<String>) -> Self {
        self.set(|this| this.excluded_middleware.push(name.into()))
    }

    /// Adds a subagent. One named `general-purpose` replaces the built-in one.
    pub fn subagent(self, subagent: Subagent) -> Self {
        self.set(|this| this.subagents.push(subagent))
    }

    /// Whether there is a general-purpose subagent. With no subagent there is no `task` tool.
    pub fn general_purpose(self, enabled: bool) -> Self {
        Self { has_general_purpose: enabled, ..self }
    }

    /// Adds a directory of the backend whose subdirectories each hold a `SKILL.md`. Of two skills
    /// with one name, the later wins.
    pub fn skills(self, directory: impl Into<String>) -> Self {
        self.set(|this| this.skills.push(directory.into()))
    }

    /// Adds a tool that is offered only once a skill that names it in `metadata.include_tools` is read.
    pub fn skill_tool(self, tool: impl Tool + 'static) -> Self {
        self.set(|this| this.skill_tools.push(Arc::new(tool)))
    }

    /// Adds a file of the backend, such as `/memories/AGENTS.md`, that is always in the system
    /// prompt and that the model is asked to keep up. It need not exist yet.
    pub fn memory(self, path: impl Into<String>) -> Self {
        self.set(|this| this.memory.push(memory::Source { path: path.into(), text: None }))
    }

    /// Adds memory that the model cannot change.
    pub fn memory_text(self, title: impl Into<String>, text: impl Into<String>) -> Self {
        self.set(|this| this.memory.push(memory::Source { path: title.into(), text: Some(text.into()) }))
    }

    /// Adds a rule for the file tools, after those added before. It binds subagents and background tasks too.
    pub fn permission(self, rule: Permission) -> Self {
        self.set(|this| this.permissions.push(rule))
    }

    /// Makes a tool's calls wait for approval, also in subagents and background tasks.
    pub fn interrupt_on(self, rule: impl Into<InterruptOn>) -> Self {
        self.set(|this| this.interrupts.push(rule.into()))
    }

    /// Adds a profile for `provider` or for `provider:model`.
    pub fn profile(self, key: impl Into<String>, profile: Profile) -> Self {
        self.set(|this| this.profiles.push((key.into(), profile)))
    }

    /// Has each run end with a value of this shape.
    pub fn response_format(self, format: ResponseFormat) -> Self {
        Self { response_format: Some(format), ..self }
    }

    /// The most model calls for one prompt, and for each subagent's task. The default is 1,000.
    pub fn max_steps(self, steps: u32) -> Self {
        self.set(|this| this.limits.steps = steps)
    }

    /// Makes no further model call once a prompt has cost this many tokens, in and out, with its subagents.
    pub fn max_tokens(self, tokens: u64) -> Self {
        self.set(|this| this.limits.tokens = Some(tokens))
    }

    /// Cancels [`Agent::run`] after this long. A wait for approval does not count.
    pub fn max_time(self, time: Duration) -> Self {
        self.set(|this| this.limits.time = Some(time))
    }

    /// Checks the settings and makes the agent.
    pub fn build(self) -> Result<Agent> {
        family::build(self)
    }
}

//! Agents that the model can hand work to.

pub(crate) mod background;

pub(crate) mod task;

use std::sync::Arc;

use futures_util::future::BoxFuture;

use crate::{
    Agent, Context, InterruptOn, Middleware, Model, Permission, ResponseFormat, Tool, ToolError, run::Entry,
};

pub(crate) const GENERAL_PURPOSE: &str = "general-purpose";

pub(crate) type Workflow =
    Arc<dyn Fn(String, Context) -> BoxFuture<'static, Result<String, ToolError>> + Send + Sync>;

/// An agent that the `task` tool offers.
#[derive(Clone)]
#[must_use]
pub struct Subagent {
    pub(crate) name: String,
    pub(crate) description: String,
    pub(crate) prebuilt: Option<task::Runner>,
    /// `None` until a method sets something.
    pub(crate) own: Option<SubagentSettings>,
}

/// What a subagent has in the place of its parent's.
#[derive(Clone, Default)]
pub(crate) struct SubagentSettings {
    pub(crate) system: Option<String>,
    pub(crate) model: Option<Arc<dyn Model>>,
    pub(crate) tools: Option<Vec<Entry>>,
    pub(crate) excluded_tools: Vec<String>,
    pub(crate) allowed_tools: Option<Vec<String>>,
    pub(crate) middleware: Vec<Arc<dyn Middleware>>,
    pub(crate) skills: Vec<String>,
    pub(crate) permissions: Option<Vec<Permission>>,
    pub(crate) interrupts: Option<Vec<InterruptOn>>,
    pub(crate) response_format: Option<ResponseFormat>,
    pub(crate) is_fork: bool,
}

impl Subagent {
    /// A subagent with its parent's backend and limits. It also has its parent's model and tools,
    /// unless it is given its own. It cannot start subagents.
    ///
    /// Like every subagent, it is bound by its parent's approvals, permissions, call limits and redaction.
    ///
    /// The parent's model chooses it by `description`.
    pub fn new(name: impl Into<String>, description: impl Into<String>) -> Self {
        Self { name: name.into(), description: description.into(), prebuilt: None, own: None }
    }

    /// An agent that is already built. Its parent's guards bind it, but it takes no other settings from
    /// its parent, or from this type's methods.
    pub fn prebuilt(name: impl Into<String>, description: impl Into<String>, agent: Agent) -> Self {
        Self { prebuilt: Some(task::Runner::Isolated(agent)), ..Self::new(name, description) }
    }

    /// A function from the task to its answer, which can run agents with [`Agent::delegate`].
    ///
    /// After a pause it is called again from its start. After a crash its outcome is reported as
    /// unknown, unless it is [`repeatable`](Self::repeatable).
    pub fn workflow<F>(
        name: impl Into<String>,
        description: impl Into<String>,
        function: impl Fn(String, Context) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<String, ToolError>> + Send + 'static,
    {
        let run: Workflow = Arc::new(move |task, context| Box::pin(function(task, context)));
        Self {
            prebuilt: Some(task::Runner::Workflow { run, repeatable: false }),
            ..Self::new(name, description)
        }
    }

    /// Says that a workflow's own code is safe to repeat, so that it goes on after a crash.
    pub fn repeatable(mut self) -> Self {
        if let Some(task::Runner::Workflow { repeatable, .. }) = &mut self.prebuilt {
            *repeatable = true;
        }
        self
    }

    fn set(mut self, change: impl FnOnce(&mut SubagentSettings)) -> Self {
        change(self.own.get_or_insert_default());
        self
    }

    /// Its system prompt. A fork's follows its parent's.
    pub fn system(self, text: impl Into<String>) -> Self {
        self.set(|own| own.system = Some(text.into()))
    }

    /// Its model.
    pub fn model(self, model: impl Model + 'static) -> Self {
        self.set(|own| own.model = Some(Arc::new(model)))
    }

    /// Adds a tool. It then has none of its parent's but the built-in ones.
    pub fn tool(self, tool: impl Tool + 'static) -> Self {
        self.tools([Arc::new(tool) as _])
    }

    /// Adds tools. It then has none of its parent's but the built-in ones, even if the list is empty.
    pub fn tools(self, tools: impl IntoIterator<Item = Arc<dyn Tool>>) -> Self {
        self.set(|own| own.tools.get_or_insert_default().extend(tools.into_iter().map(Entry::from)))
    }

    /// Leaves it only the tools of these names, built-in ones included.
    pub fn only_tools(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.set(|own| own.allowed_tools.get_or_insert_default().extend(names.into_iter().map(Into::into)))
    }

    /// Takes away a tool, such as a built-in one.
    pub fn without_tool(self, name: impl Into<String>) -> Self {
        self.set(|own| own.excluded_tools.push(name.into()))
    }

    /// Adds middleware.
    pub fn middleware(self, middleware: impl Middleware + 'static) -> Self {
        self.set(|own| own.middleware.push(Arc::new(middleware)))
    }

    /// Adds a directory of skills.
    pub fn skills(self, directory: impl Into<String>) -> Self {
        self.set(|own| own.skills.push(directory.into()))
    }

    /// Its own permissions. A path must pass these and its parent's.
    pub fn permissions(self, rules: impl IntoIterator<Item = Permission>) -> Self {
        self.set(|own| own.permissions = Some(rules.into_iter().collect()))
    }

    /// Its own approvals, which add to its parent's.
    pub fn interrupt_on(self, rules: impl IntoIterator<Item = impl Into<InterruptOn>>) -> Self {
        self.set(|own| own.interrupts = Some(rules.into_iter().map(Into::into).collect()))
    }

    /// Has it answer with JSON of this shape.
    pub fn response_format(self, format: ResponseFormat) -> Self {
        self.set(|own| own.response_format = Some(format))
    }

    /// Starts it from its parent's conversation, with its parent's prompt, skills, memory and middleware.
    pub fn fork(self) -> Self {
        self.set(|own| own.is_fork = true)
    }
}

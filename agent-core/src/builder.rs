//! Putting an agent together.

use std::sync::Arc;

use crate::{
    Agent, Middleware, Model, Result, Tool,
    backend::{Files, Sandbox, StateFiles},
    tools::{Registry, file_tools, sandbox_tools},
};

const DEFAULT_MAX_STEPS: u32 = 1000;

/// Settings for an [`Agent`].
#[must_use]
pub struct AgentBuilder {
    model: Arc<dyn Model>,
    system: Option<String>,
    backend_tools: Vec<Arc<dyn Tool>>,
    own_tools: Vec<Arc<dyn Tool>>,
    middleware: Vec<Arc<dyn Middleware>>,
    max_steps: u32,
}

impl AgentBuilder {
    pub(crate) fn new(model: Arc<dyn Model>) -> Self {
        Self {
            model,
            system: None,
            backend_tools: file_tools(Arc::new(StateFiles)),
            own_tools: Vec::new(),
            middleware: Vec::new(),
            max_steps: DEFAULT_MAX_STEPS,
        }
    }

    /// The system prompt, which is sent unchanged.
    pub fn system(mut self, text: impl Into<String>) -> Self {
        self.system = Some(text.into()).filter(|text| !text.is_empty());
        self
    }

    /// Puts the file tools on `files`, with no way to run commands. It replaces an earlier backend.
    pub fn files(mut self, files: impl Files + 'static) -> Self {
        self.backend_tools = file_tools(Arc::new(files));
        self
    }

    /// Puts the file tools on `sandbox`, and adds `execute`. It replaces an earlier backend.
    pub fn sandbox(mut self, sandbox: impl Sandbox + 'static) -> Self {
        self.backend_tools = sandbox_tools(Arc::new(sandbox));
        self
    }

    /// Adds a tool.
    pub fn tool(mut self, tool: impl Tool + 'static) -> Self {
        self.own_tools.push(Arc::new(tool));
        self
    }

    /// Adds middleware, inside what was added before.
    pub fn middleware(mut self, middleware: impl Middleware + 'static) -> Self {
        self.middleware.push(Arc::new(middleware));
        self
    }

    /// The most model calls for one prompt; running tools does not count. The default is 1,000.
    pub fn max_steps(mut self, steps: u32) -> Self {
        self.max_steps = steps;
        self
    }

    /// Makes the agent. It fails if a tool's name is taken, or is one that models refuse.
    pub fn build(self) -> Result<Agent> {
        Ok(Agent {
            model: self.model,
            system: self.system.into_iter().collect(),
            tools: Registry::new([self.backend_tools, self.own_tools].concat())?,
            middleware: self.middleware,
            max_steps: self.max_steps,
        })
    }
}

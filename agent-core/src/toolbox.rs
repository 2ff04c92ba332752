//! The built-in tools on their own, for a caller that has its own model loop.

use std::sync::Arc;

use crate::{
    Context, Invocation, Result, Tool, ToolCall, ToolResult, ToolSpec,
    agent::turn,
    backend::Sandbox,
    run::{Entry, Registry, slips},
    tools::{execute_tool, file_tools, python_tool},
};

/// `execute` and the file tools on one sandbox, as an agent's model gets them.
#[derive(Clone)]
pub struct Toolbox(Registry);

impl Toolbox {
    /// The tools for `sandbox`.
    pub fn new(sandbox: impl Sandbox + 'static) -> Result<Self> {
        Self::of(Arc::new(sandbox), None)
    }

    /// Works like [`Self::new`], and adds `python`, whose cells run in the interpreter's default context.
    pub fn with_python(sandbox: impl Sandbox + 'static) -> Result<Self> {
        let sandbox = Arc::new(sandbox);
        Self::of(sandbox.clone(), Some(python_tool(sandbox, None, Some("default"))))
    }

    fn of(sandbox: Arc<dyn Sandbox>, python: Option<Arc<dyn Tool>>) -> Result<Self> {
        let tools =
            file_tools(sandbox.clone()).into_iter().chain([execute_tool(sandbox, None)]).chain(python);
        Registry::new(tools.map(Entry::from), &Default::default()).map(Self)
    }

    /// What a model is told.
    pub fn specs(&self) -> &[ToolSpec] {
        self.0.specs()
    }

    /// Runs one call. Any failure is in the result. Cancelling `context` kills a command.
    pub async fn call(&self, mut call: ToolCall, context: &Context) -> ToolResult {
        slips::mend(&mut call, self.specs());
        let invocation = Invocation::new(call);
        let output = match context.unless_cancelled(self.0.dispatch(&invocation, context)).await {
            Some(output) => output,
            None => turn::stop(&self.0, &invocation, context).await,
        };
        turn::result_of(&invocation.call, output)
    }
}

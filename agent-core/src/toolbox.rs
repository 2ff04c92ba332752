//! The built-in tools on their own, for a caller that has its own model loop.

use std::sync::Arc;

use crate::{
    Context, Invocation, Result, ToolCall, ToolResult, ToolSpec,
    agent::turn,
    backend::Sandbox,
    run::{Entry, Registry},
    tools::{execute_tool, file_tools},
};

/// `execute` and the file tools on one sandbox, as an agent's model gets them.
#[derive(Clone)]
pub struct Toolbox(Registry);

impl Toolbox {
    /// The tools for `sandbox`.
    pub fn new(sandbox: impl Sandbox + 'static) -> Result<Self> {
        let sandbox = Arc::new(sandbox);
        let tools = file_tools(sandbox.clone()).into_iter().chain([execute_tool(sandbox, None)]);
        Registry::new(tools.map(Entry::from), &Default::default()).map(Self)
    }

    /// What a model is told.
    pub fn specs(&self) -> &[ToolSpec] {
        self.0.specs()
    }

    /// Runs one call. Any failure is in the result. Cancelling `context` kills a command.
    pub async fn call(&self, call: ToolCall, context: &Context) -> ToolResult {
        let invocation = Invocation::new(call);
        let output = match context.unless_cancelled(self.0.dispatch(&invocation, context)).await {
            Some(output) => output,
            None => turn::stop(&self.0, &invocation, context).await,
        };
        turn::result_of(&invocation.call, output)
    }
}

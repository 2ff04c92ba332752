//! Hooks around the run, each model call and each tool call.

use std::sync::Arc;

use async_trait::async_trait;

use super::{Registry, asking};
use crate::{
    Block, CallLimit, Context, Error, Gate, Invocation, Model, ModelRequest, Pii, Reply, Result, State, Tool,
    ToolCall, ToolError,
};

/// The name of the built-in middleware that makes calls wait for a person.
pub(crate) const APPROVALS_MIDDLEWARE: &str = "approvals";

/// Code that watches or changes a run.
///
/// "Before" hooks run in the order in which the middleware was added, "after" hooks in reverse,
/// and earlier middleware wraps later. If a hook fails, the run ends with its error, and running
/// the state again repeats that hook for every middleware. One value serves all of an agent's runs,
/// so what it must remember goes in a [`Slot`](crate::Slot).
#[async_trait]
pub trait Middleware: Send + Sync {
    /// The name by which it replaces other middleware, or is excluded. The built-in ones are, from
    /// the outside in: `offload`, `summarization`, then the caller's, then `skills`, `memory` and `approvals`.
    fn name(&self) -> Option<&str> {
        None
    }

    /// Whether subagents get it too. Prebuilt ones never do. Its [gate](Self::gate) binds every
    /// subagent in any case.
    fn covers_subagents(&self) -> bool {
        false
    }

    /// The guard that it stands for. The loop applies those itself, so their place in the stack does not matter.
    #[doc(hidden)]
    fn guard(&self) -> Option<Guard> {
        None
    }

    /// Tools that come with it. They are asked for when the agent is built.
    fn tools(&self) -> Vec<Arc<dyn Tool>> {
        Vec::new()
    }

    /// The tools that it is about. The agent is not built if one does not exist, as when it is misspelt.
    fn concerns(&self) -> Vec<String> {
        Vec::new()
    }

    /// Text for the system prompt of each request. Keep it the same, or prompt caches miss.
    fn instructions(&self, _context: &Context) -> Result<Option<String>> {
        refuse_wrapped_guard(self)?;
        Ok(None)
    }

    /// Runs once for each prompt, before anything else.
    async fn before_agent(&self, _state: &mut State, _context: &Context) -> Result<()> {
        refuse_wrapped_guard(self)
    }

    /// Runs before each model call.
    async fn before_model(&self, _state: &mut State, _context: &Context) -> Result<()> {
        refuse_wrapped_guard(self)
    }

    /// Stands around each model call. A change to the request is not saved in the state.
    async fn wrap_model_call(
        &self,
        request: ModelRequest,
        context: &Context,
        next: NextModel<'_>,
    ) -> Result<Reply> {
        refuse_wrapped_guard(self)?;
        next.run(request, context).await
    }

    /// Runs when the reply is the last message, before any of its calls. A call that it removes,
    /// or adds a result for, is not run.
    async fn after_model(&self, _state: &mut State, _context: &Context) -> Result<()> {
        refuse_wrapped_guard(self)
    }

    /// Says whether a call must wait for a person. Of one agent's gates, the first counts. It is also
    /// asked about the calls of subagents and background tasks, with their context.
    async fn gate(&self, _call: &ToolCall, _context: &Context) -> Result<Option<Gate>> {
        refuse_wrapped_guard(self)?;
        Ok(None)
    }

    /// Stands around each tool call.
    async fn wrap_tool_call(
        &self,
        invocation: Invocation,
        context: &Context,
        next: NextTool<'_>,
    ) -> Result<Vec<Block>, ToolError> {
        refuse_wrapped_guard(self)?;
        next.run(invocation, context).await
    }

    /// Runs once the model has given its final answer.
    async fn after_agent(&self, _state: &mut State, _context: &Context) -> Result<()> {
        refuse_wrapped_guard(self)
    }
}

/// The ready-made middleware that binds a whole run.
#[doc(hidden)]
pub enum Guard {
    Limit(CallLimit),
    Pii(Pii),
}

/// The loop applies guards itself and never calls their hooks. So a guard whose hook is called is inside
/// other middleware, where the loop cannot see it and it would protect nothing.
fn refuse_wrapped_guard(middleware: &(impl Middleware + ?Sized)) -> Result<()> {
    let name = match middleware.guard() {
        None => return Ok(()),
        Some(Guard::Limit(_)) => "CallLimit",
        Some(Guard::Pii(_)) => "Pii",
    };
    Err(Error::config(format!(
        "{name} has no effect inside other middleware; add it to the agent itself, with `middleware`"
    )))
}

/// The later middleware, then the model. It may be run any number of times.
#[derive(Clone, Copy)]
pub struct NextModel<'a> {
    pub(crate) middleware: &'a [Arc<dyn Middleware>],
    pub(crate) model: &'a dyn Model,
}

impl NextModel<'_> {
    /// Passes the request on.
    pub async fn run(self, request: ModelRequest, context: &Context) -> Result<Reply> {
        match self.middleware {
            [first, middleware @ ..] => {
                first.wrap_model_call(request, context, Self { middleware, ..self }).await
            }
            [] => asking::ask(self.model, &request.with_tool_instructions(), context).await,
        }
    }
}

/// The later middleware, then the tool. It may be run any number of times.
#[derive(Clone, Copy)]
pub struct NextTool<'a> {
    pub(crate) middleware: &'a [Arc<dyn Middleware>],
    pub(crate) tools: &'a Registry,
    /// An earlier run began the call and saw no result. Middleware still sees it.
    pub(crate) is_lost: bool,
}

impl NextTool<'_> {
    /// Passes the call on.
    pub async fn run(self, invocation: Invocation, context: &Context) -> Result<Vec<Block>, ToolError> {
        match self.middleware {
            [first, middleware @ ..] => {
                first.wrap_tool_call(invocation, context, Self { middleware, ..self }).await
            }
            [] if self.is_lost => Err(ToolError::new(
                "the agent stopped while this call was in flight, so its outcome is unknown: it may have done all, part or \
                 none of its work. Check before you repeat it",
            )),
            // The result is cleaned here, before any middleware can keep it.
            [] => context.redactor().output(self.tools.dispatch(&invocation, context).await),
        }
    }
}

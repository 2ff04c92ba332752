//! The loop: a step function over a [`State`].
//!
//! ```text
//! Start ──▶ Model ──▶ Review ──▶ Finish ──▶ Done
//!             ▲         │ the reply has calls
//!             └─ Tools ◀┘
//! ```
//!
//! A step returns on entering `Tools` and on leaving it, so the caller can save the execution ids
//! before anything is dispatched. A failure leaves the phase as it was: that is why `Review`, the
//! "after model" hooks, is a phase, as a resumed run must not slip past a hook that refused a reply.

use std::{fmt, sync::Arc};

use crate::{
    AgentBuilder, Context, Event, Invocation, Message, Middleware, Model, ModelRequest, NextModel, NextTool,
    Result, Role, State, ToolSpec,
    state::{PendingCall, Phase},
    tools::Registry,
    turn,
};

/// A model with its tools and middleware. It keeps nothing of a run, so it can serve many at once.
#[derive(Clone)]
pub struct Agent {
    pub(crate) model: Arc<dyn Model>,
    pub(crate) system: Vec<String>,
    pub(crate) tools: Registry,
    pub(crate) middleware: Vec<Arc<dyn Middleware>>,
    pub(crate) max_steps: u32,
}

/// Where a run stands after a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub enum Status {
    /// There is more to do.
    Running,
    /// The model has given its [answer](State::answer).
    Finished,
    /// The context was cancelled. Every call has a result.
    Cancelled,
    /// The model was called [as often as allowed](AgentBuilder::max_steps). Every call has a result.
    StepLimit,
}

impl Agent {
    /// Starts from `model`, the file tools on the state backend, and no system prompt.
    pub fn builder(model: impl Model + 'static) -> AgentBuilder {
        AgentBuilder::new(Arc::new(model))
    }

    /// The tools that the model is offered.
    pub fn tools(&self) -> &[ToolSpec] {
        self.tools.specs()
    }

    /// Takes steps until the status is not [`Status::Running`].
    pub async fn run(&self, state: &mut State, context: &Context) -> Result<Status> {
        loop {
            match self.step(state, context).await? {
                Status::Running => {}
                status => return Ok(status),
            }
        }
    }

    /// Calls the model once, or runs the tool calls of its last reply.
    ///
    /// Dropping the future leaves the state valid and commands running: the next step attaches to
    /// them again. [`Context::cancel`] stops them.
    pub async fn step(&self, state: &mut State, context: &Context) -> Result<Status> {
        let context = &context.bound_to(state);
        match &mut state.phase {
            Phase::Done => return Ok(Status::Finished),
            Phase::Tools { calls } => {
                turn::run(calls, NextTool { middleware: &self.middleware, tools: &self.tools }, context)
                    .await?;
            }
            _ => {
                if let Some(status) = context.unless_cancelled(self.consult_model(state, context)).await {
                    return status;
                }
            }
        }
        // A reply whose review was cancelled still needs its calls answered.
        let unreviewed = matches!(state.phase, Phase::Review) && !state.open_calls().is_empty();
        if unreviewed || matches!(state.phase, Phase::Tools { .. }) {
            state.end_turn("the run was cancelled before this call began");
        }
        Ok(if context.is_cancelled() { Status::Cancelled } else { Status::Running })
    }

    async fn consult_model(&self, state: &mut State, context: &Context) -> Result<Status> {
        loop {
            state.phase = match state.phase {
                Phase::Start => {
                    for middleware in &self.middleware {
                        middleware.before_agent(state, context).await?;
                    }
                    Phase::Model
                }
                Phase::Model if state.model_calls >= self.max_steps => return Ok(Status::StepLimit),
                Phase::Model => {
                    self.call_model(state, context).await?;
                    Phase::Review
                }
                Phase::Review => {
                    for middleware in self.middleware.iter().rev() {
                        middleware.after_model(state, context).await?;
                    }
                    phase_after_reply(state)
                }
                Phase::Finish => {
                    for middleware in self.middleware.iter().rev() {
                        middleware.after_agent(state, context).await?;
                    }
                    Phase::Done
                }
                Phase::Tools { .. } => return Ok(Status::Running),
                Phase::Done => return Ok(Status::Finished),
            };
        }
    }

    async fn call_model(&self, state: &mut State, context: &Context) -> Result<()> {
        for middleware in &self.middleware {
            middleware.before_model(state, context).await?;
        }
        let request = ModelRequest {
            system: self.system.clone(),
            messages: state.messages.clone(),
            tools: self.tools.specs().clone(),
        };
        let reply =
            NextModel { middleware: &self.middleware, model: &*self.model }.run(request, context).await?;
        state.model_calls += 1;
        state.usage += reply.usage;
        state.messages_mut().push(reply.message.clone());
        context.emit(Event::Reply(reply));
        Ok(())
    }
}

fn phase_after_reply(state: &State) -> Phase {
    let is_answer = |last: &Message| last.role == Role::Assistant && last.tool_calls().next().is_none();
    if state.messages().last().is_none_or(is_answer) {
        return Phase::Finish;
    }
    let pending = |call| PendingCall { invocation: Invocation::new(call), result: None };
    Phase::Tools { calls: state.open_calls().into_iter().map(pending).collect() }
}

impl fmt::Debug for Agent {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tools: Vec<_> = self.tools().iter().map(|tool| &tool.name).collect();
        formatter.debug_struct("Agent").field("tools", &tools).finish_non_exhaustive()
    }
}

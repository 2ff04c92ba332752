//! The loop: a step function over a [`State`].
//!
//! ```text
//! Start ──▶ Model ──▶ Review ──▶ Finish ──▶ Done
//!             ▲         │ the reply has calls
//!             └─ Tools ◀┘ (paused while a call waits for a decision)
//! ```
//!
//! A step returns on entering `Tools` and on leaving it, so that the execution ids are saved
//! before anything is dispatched. A failure leaves the phase as it was: that is why `Review`, the
//! "after model" hooks, is a phase, as a resumed run must not slip past a hook that refused a reply.

mod delegate;
mod deltas;
mod preview;
mod review;
pub(crate) mod turn;

use std::{fmt, pin::pin, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tracing::Instrument;

use self::deltas::RedactedDeltas;
use crate::{
    Block, Context, Error, ErrorKind, Event, Invocation, Message, Middleware, Model, ModelRequest, NextModel,
    NextTool, Reply, Result, Role, State, StopReason, ToolSpec,
    call_limit::Call,
    redaction::Redactor,
    run::{
        Registry,
        backend::Backend,
        guards::{Admission, Guards},
        trace,
    },
    state::{PendingCall, Phase, Progress},
};

/// A model with its tools and middleware. It keeps nothing of a run, so it can serve many at once.
#[derive(Clone)]
pub struct Agent(pub(crate) Arc<Parts>);

pub(crate) struct Parts {
    pub(crate) name: String,
    pub(crate) model: Arc<dyn Model>,
    pub(crate) system: Vec<String>,
    pub(crate) backend: Backend,
    pub(crate) tools: Registry,
    pub(crate) middleware: Vec<Arc<dyn Middleware>>,
    pub(crate) limits: Limits,
    pub(crate) guards: Arc<Guards>,
    /// The tools whose arguments are only words for a model or a person, and so are cleaned as replies are.
    pub(crate) prose_tools: Vec<String>,
}

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) steps: u32,
    pub(crate) tokens: Option<u64>,
    pub(crate) time: Option<Duration>,
}

/// Where a run stands after a step. After a cancel or a limit every call has a result, and the
/// state can be run on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[must_use]
pub enum Status {
    /// There is more to do.
    Running,
    /// The model has given its [answer](State::answer).
    Finished,
    /// Calls wait for a person: see [`State::approvals`].
    Paused,
    /// The context was cancelled.
    Cancelled,
    /// The model was called [as often as allowed](crate::AgentBuilder::max_steps).
    StepLimit,
    /// The [tokens allowed](crate::AgentBuilder::max_tokens) are spent.
    TokenLimit,
    /// The [time allowed](crate::AgentBuilder::max_time) has passed.
    TimeLimit,
}

impl fmt::Display for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Running => "is running",
            Self::Finished => "has finished",
            Self::Paused => "waits for approval",
            Self::Cancelled => "was cancelled",
            Self::StepLimit => "reached its limit on steps",
            Self::TokenLimit => "reached its limit on tokens",
            Self::TimeLimit => "reached its limit on time",
        })
    }
}

impl Agent {
    /// The tools that the model is offered, before any middleware hides some.
    pub fn tools(&self) -> &[ToolSpec] {
        self.0.tools.specs()
    }

    /// Takes the data that its [`Pii`](crate::Pii) middleware finds out of the state's messages and
    /// decisions. A run does this first, so it is needed only to store or show a state before one.
    ///
    /// It fails if it finds data of a blocked kind, and has then still cleaned the state.
    pub fn redact(&self, state: &mut State) -> Result<()> {
        self.redactor(&Context::new()).state(state)
    }

    /// `context`, for one step of this agent on `state`.
    pub(crate) fn step_context(&self, state: &State, context: &Context) -> Context {
        context.for_step(state, self.0.backend.clone(), self.0.guards.clone(), self.0.limits.tokens)
    }

    /// Returns the redactor for a run of this agent in `context`.
    pub(crate) fn redactor(&self, context: &Context) -> Redactor {
        context.redactor().and(Redactor::of([&*self.0.guards]))
    }

    /// Runs a new conversation to its answer, as one step of the caller's own workflow. Any other
    /// end is an error. Inside a tool, use [`Self::delegate`].
    pub async fn ask(&self, prompt: impl Into<String>, context: &Context) -> Result<State> {
        let mut state = State::new(prompt);
        match self.run(&mut state, context).await? {
            Status::Finished => Ok(state),
            status => Err(Error::new(
                ErrorKind::Unfinished,
                format!("the agent {status}; to go on from such an end, keep a State and use `run`"),
            )),
        }
    }

    /// Takes steps until the status is not [`Status::Running`].
    pub async fn run(&self, state: &mut State, context: &Context) -> Result<Status> {
        let span = trace::agent(&self.0.name, context);
        let usage_before = state.usage();
        let status = self.run_in_time(state, context).instrument(span.clone()).await;
        trace::end_agent(&span, usage_before, state.usage(), status.as_ref().err());
        status
    }

    async fn run_in_time(&self, state: &mut State, context: &Context) -> Result<Status> {
        let Some(limit) = self.0.limits.time else { return self.take_steps(state, context).await };
        let mut timed = context.clone();
        timed.cancellation = context.cancellation.child_token();
        let mut steps = pin!(self.take_steps(state, &timed));
        if let Ok(status) = tokio::time::timeout(limit, &mut steps).await {
            return status;
        }
        timed.cancel();
        Ok(match steps.await? {
            Status::Cancelled if !context.is_cancelled() => Status::TimeLimit,
            status => status,
        })
    }

    async fn take_steps(&self, state: &mut State, context: &Context) -> Result<Status> {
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
        let context = &self.step_context(state, context);
        let redactor = context.redactor();
        let status = match redactor.latest(state) {
            // The box keeps the future of a step shallow, so that callers stay within the recursion limit.
            Ok(()) => Box::pin(self.advance(state, context)).await,
            Err(blocked) => Err(blocked),
        };
        // Middleware may have added messages.
        let cleaned = redactor.latest(state);
        let saved = context.save(state).await;
        // The first of the three failures is the one that is reported.
        let status = status.and_then(|status| cleaned.and(saved).map(|()| status));
        status.map_err(|error| Error::new(error.kind(), redactor.text(error.to_string())))
    }

    async fn advance(&self, state: &mut State, context: &Context) -> Result<Status> {
        match state.phase {
            Phase::Done => return Ok(Status::Finished),
            Phase::Tools { .. } => {
                let next = NextTool { middleware: &self.0.middleware, tools: &self.0.tools, is_lost: false };
                turn::run(state, next, context).await?;
                if state.pending_calls().next().is_some() {
                    return Ok(Status::Paused);
                }
            }
            _ => {
                if let Some(status) = context.unless_cancelled(self.consult_model(state, context)).await {
                    return status;
                }
            }
        }
        // A reply whose review was cancelled still needs its calls answered.
        let unreviewed = state.phase == Phase::Review && !state.open_calls().is_empty();
        if unreviewed || matches!(state.phase, Phase::Tools { .. }) {
            state.end_turn("the run was cancelled before this call began");
        }
        Ok(if context.is_cancelled() { Status::Cancelled } else { Status::Running })
    }

    async fn consult_model(&self, state: &mut State, context: &Context) -> Result<Status> {
        let middleware = &self.0.middleware;
        loop {
            match state.phase {
                Phase::Start => self.start(state, context).await?,
                Phase::Model => {
                    self.prepare(state, context).await?;
                    if state.phase != Phase::Model {
                        continue;
                    }
                    if state.model_calls >= self.0.limits.steps {
                        return Ok(Status::StepLimit);
                    }
                    if context.is_out_of_tokens() {
                        return Ok(Status::TokenLimit);
                    }
                    self.call_model(state, context).await?;
                }
                Phase::Review => {
                    for middleware in middleware.iter().rev() {
                        middleware.after_model(state, context).await?;
                    }
                    if state.phase == Phase::Review {
                        state.phase = self.phase_after_reply(state, context).await?;
                    }
                }
                Phase::Finish => {
                    for middleware in middleware.iter().rev() {
                        // A rubric can send the model back to work.
                        if state.phase != Phase::Model {
                            middleware.after_agent(state, context).await?;
                        }
                    }
                    if state.phase != Phase::Model {
                        state.phase = Phase::Done;
                    }
                }
                Phase::Tools { .. } => return Ok(Status::Running),
                Phase::Done => return Ok(Status::Finished),
            }
        }
    }

    async fn start(&self, state: &mut State, context: &Context) -> Result<()> {
        state.repair();
        context.scope.guards.begin_prompt()?;
        for middleware in &self.0.middleware {
            middleware.before_agent(state, context).await?;
        }
        context.redactor().state(state)?;
        if state.phase == Phase::Start {
            state.phase = Phase::Model;
        }
        Ok(())
    }

    async fn prepare(&self, state: &mut State, context: &Context) -> Result<()> {
        for middleware in &self.0.middleware {
            middleware.before_model(state, context).await?;
        }
        context.redactor().latest(state)
    }

    fn request(&self, state: &State, context: &Context) -> Result<ModelRequest> {
        let mut system = self.0.system.clone();
        for middleware in &self.0.middleware {
            system.extend(middleware.instructions(context)?);
        }
        Ok(ModelRequest {
            system,
            fixed_parts: self.0.system.len(),
            messages: state.messages.clone(),
            encoded: state.encoded.share(),
            tools: self.0.tools.specs().clone(),
            response_schema: None,
        })
    }

    async fn call_model(&self, state: &mut State, context: &Context) -> Result<()> {
        let guards = &context.scope.guards;
        let request = self.request(state, context)?;
        guards.end_turn()?;
        if let Admission::Refused(limit) = guards.admit(&Call::Model).await? {
            let text =
                format!("I stopped before the work was done, at the limit of {} model calls.", limit.most());
            state.push(Message::new(Role::Assistant, vec![Block::text(text)]));
            state.finish();
            return Ok(());
        }
        let mut reply = match self.cleaned_reply(request, context).await {
            Ok(reply) => reply,
            Err(error) => {
                guards.give_back(&Call::Model).await?;
                return Err(error);
            }
        };
        state.model_calls += 1;
        if let Some(host) = context.host().filter(|_| state.is_served) {
            reply.message.id = host.take_reply_id();
            reply.message.stamp();
        }
        state.push(reply.message.clone());
        if reply.stop != StopReason::Unfinished || reply.message.tool_calls().next().is_some() {
            state.phase = Phase::Review;
        }
        context.emit(Event::Reply(reply));
        Ok(())
    }

    async fn cleaned_reply(&self, request: ModelRequest, context: &Context) -> Result<Reply> {
        let next = NextModel { middleware: &self.0.middleware, model: &*self.0.model };
        let redactor = context.redactor();
        if redactor.is_empty() {
            return next.run(request, context).await;
        }
        let deltas = RedactedDeltas::new(&redactor, context);
        let mut reply = next.run(request, &deltas.context()).await?;
        redactor.reply(&mut reply.message, &self.0.prose_tools)?;
        deltas.finish();
        Ok(reply)
    }

    async fn phase_after_reply(&self, state: &State, context: &Context) -> Result<Phase> {
        if state.messages().last().is_none_or(Message::is_answer) {
            return Ok(Phase::Finish);
        }
        let mut calls = Vec::new();
        for call in state.open_calls() {
            let call = self.0.tools.resolve(call);
            let mut progress = Progress::default();
            if call.malformed.is_none() {
                progress.gate = review::gate(&call, &self.0.tools, context).await?;
            }
            calls.push(PendingCall { invocation: Invocation::new(call), progress });
        }
        Ok(Phase::Tools { calls })
    }
}

impl fmt::Debug for Agent {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tools: Vec<_> = self.tools().iter().map(|tool| &tool.name).collect();
        formatter
            .debug_struct("Agent")
            .field("name", &self.0.name)
            .field("tools", &tools)
            .finish_non_exhaustive()
    }
}

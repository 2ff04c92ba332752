//! What binds an agent and everything that it starts: gates, permissions, call limits and redaction.
//!
//! Guards are never copied into a subagent's settings, where they could be replaced. Each step adds
//! its agent's guards to those that its context already has, and hands that context to its tools.
//! So an agent that runs inside a tool call is bound by every agent above it, however it was built.
//! A background task has no such call, so the service puts the guards above it into its context.

mod admission;
mod files;

use std::sync::Arc;

pub(crate) use self::{
    admission::{Admission, Counter, CountsChange, SharedCounts},
    files::GuardedFiles,
};
use super::{APPROVALS_MIDDLEWARE, Guard, backend::Backend};
use crate::{
    CallLimit, Context, DecisionKind, Gate, Middleware, Pii, Result, ToolCall, ToolError, permissions::Rules,
    redaction::Redactor,
};

/// The guards that one agent sets.
pub(crate) struct Guards {
    /// The agent's other middleware, since any of it may have a gate.
    middleware: Vec<Arc<dyn Middleware>>,
    rules: Option<Arc<Rules>>,
    limits: Vec<CallLimit>,
    pii: Vec<Arc<Pii>>,
}

impl Guards {
    pub(crate) fn new(middleware: &[Arc<dyn Middleware>], rules: Option<Rules>) -> Self {
        let mut limits = Vec::new();
        let mut pii = Vec::new();
        for guard in middleware.iter().filter_map(|each| each.guard()) {
            match guard {
                Guard::Limit(limit) => limits.push(limit),
                Guard::Pii(kind) => pii.push(Arc::new(kind)),
            }
        }
        let middleware = middleware.iter().filter(|each| each.guard().is_none()).cloned().collect();
        Self { middleware, rules: rules.map(Arc::new), limits, pii }
    }

    pub(crate) fn has_limits(&self) -> bool {
        !self.limits.is_empty()
    }

    /// Whether it has approvals, permissions or call limits.
    fn restricts_calls(&self) -> bool {
        let has_approvals = self.middleware.iter().any(|each| each.name() == Some(APPROVALS_MIDDLEWARE));
        has_approvals || self.rules.is_some() || self.has_limits()
    }

    /// Within one agent, the first gate counts.
    async fn gate(&self, call: &ToolCall, context: &Context) -> Result<Option<Gate>> {
        for middleware in &self.middleware {
            if let Some(gate) = middleware.gate(call, context).await? {
                return Ok(Some(gate));
            }
        }
        let Some(rules) = &self.rules else { return Ok(None) };
        GuardedFiles::new(context.scope.backend.clone()).gate(rules, call, context).await
    }
}

/// The guards of a running agent and of each one above it, outermost first.
#[derive(Clone, Default)]
pub(crate) struct GuardChain(Vec<Level>);

#[derive(Clone)]
struct Level {
    guards: Arc<Guards>,
    counter: Counter,
}

impl GuardChain {
    /// This lineage with one more agent below it, whose call limits count in `counter`.
    pub(crate) fn with(&self, guards: Arc<Guards>, counter: Counter) -> Self {
        let mut levels = self.0.clone();
        levels.push(Level { guards, counter });
        Self(levels)
    }

    pub(crate) fn rules(&self) -> Vec<Arc<Rules>> {
        self.0.iter().filter_map(|level| level.guards.rules.clone()).collect()
    }

    /// Refuses `execute` to a subagent whose shell could get round a rule of an agent above it.
    pub(crate) fn check_shell(&self, backend: &Backend) -> Result<(), ToolError> {
        for rules in self.rules().iter().filter(|rules| !rules.are_in_routes) {
            if let Some(directory) = rules.restricted_directories().find(|path| backend.shell_reaches(path)) {
                return Err(ToolError::new(format!(
                    "the command was not run, as it could get round a permission for {directory}; use the file tools"
                )));
            }
        }
        Ok(())
    }

    pub(crate) fn redactor(&self) -> Redactor {
        Redactor::of(self.0.iter().map(|level| &*level.guards))
    }

    /// Whether any agent has approvals, permissions or call limits, which another service cannot apply.
    pub(crate) fn restricts_calls(&self) -> bool {
        self.0.iter().any(|level| level.guards.restricts_calls())
    }

    /// Whether a subagent has guards of its own. The service could not find those again for a
    /// background task, as it knows only the agents of threads.
    pub(crate) fn has_guarded_subagent(&self) -> bool {
        let mut subagents = self.0.iter().filter(|level| matches!(level.counter, Counter::InState { .. }));
        subagents.any(|level| level.guards.restricts_calls() || !level.guards.pii.is_empty())
    }

    /// What a person must be asked about a call. A call that several agents gate is asked about once.
    pub(crate) async fn gate(&self, call: &ToolCall, context: &Context) -> Result<Option<Gate>> {
        let mut joined = None;
        for level in &self.0 {
            joined = match (joined, level.guards.gate(call, context).await?) {
                (Some(outer), Some(inner)) => Some(join(outer, inner)),
                (outer, inner) => outer.or(inner),
            };
        }
        Ok(joined.map(|gate| Gate { description: self.redactor().text(gate.description), ..gate }))
    }
}

impl Middleware for CallLimit {
    fn guard(&self) -> Option<Guard> {
        Some(Guard::Limit(self.clone()))
    }

    fn concerns(&self) -> Vec<String> {
        self.tool_name().into_iter().map(String::from).collect()
    }
}

impl Middleware for Pii {
    fn guard(&self) -> Option<Guard> {
        Some(Guard::Pii(self.clone()))
    }
}

impl Redactor {
    /// Cleans what any of these agents would.
    pub(crate) fn of<'a>(guards: impl IntoIterator<Item = &'a Guards>) -> Self {
        Self::new(guards.into_iter().flat_map(|guards| guards.pii.clone()).collect())
    }
}

/// The inner gate can take decisions away, but adds none, and cannot keep a person from rejecting.
fn join(mut outer: Gate, inner: Gate) -> Gate {
    outer.needs_reviewer |= inner.needs_reviewer;
    outer.allowed.retain(|kind| *kind == DecisionKind::Reject || inner.allowed.contains(kind));
    if outer.allowed.is_empty() {
        outer.allowed.push(DecisionKind::Reject);
    }
    if !outer.description.contains(&inner.description) {
        outer.description = format!("{} {}", outer.description, inner.description);
    }
    outer
}

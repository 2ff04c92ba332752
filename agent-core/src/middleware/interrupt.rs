//! Making a tool's calls wait for a person.

use std::sync::Arc;

use async_trait::async_trait;

use crate::{Context, DecisionKind, Gate, Middleware, Result, ToolCall, run::APPROVALS_MIDDLEWARE};

pub(crate) const NAME: &str = APPROVALS_MIDDLEWARE;

type OfCall<T> = Arc<dyn Fn(&ToolCall, &Context) -> T + Send + Sync>;

/// Which calls of a tool need approval. A tool's name alone means all, with all four decisions.
#[derive(Clone)]
#[must_use]
pub struct InterruptOn {
    pub(crate) tool: String,
    pub(crate) allowed: Option<Vec<DecisionKind>>,
    needs_reviewer: bool,
    describe: Option<OfCall<String>>,
    when: Option<OfCall<bool>>,
}

impl InterruptOn {
    /// Every call of `tool`.
    pub fn new(tool: impl Into<String>) -> Self {
        Self { tool: tool.into(), allowed: None, needs_reviewer: false, describe: None, when: None }
    }

    /// Allows only these decisions.
    pub fn allow(mut self, decisions: impl IntoIterator<Item = DecisionKind>) -> Self {
        self.allowed = Some(decisions.into_iter().collect());
        self
    }

    /// In an [`AgentService`](crate::AgentService), lets only the application decide, and not the thread's user.
    pub fn by_reviewers(mut self) -> Self {
        self.needs_reviewer = true;
        self
    }

    /// What the person is told about a call.
    pub fn describe(
        mut self,
        describe: impl Fn(&ToolCall, &Context) -> String + Send + Sync + 'static,
    ) -> Self {
        self.describe = Some(Arc::new(describe));
        self
    }

    /// Narrows the rule to the calls for which `applies` is true.
    pub fn when(mut self, applies: impl Fn(&ToolCall, &Context) -> bool + Send + Sync + 'static) -> Self {
        self.when = Some(Arc::new(applies));
        self
    }
}

impl From<&str> for InterruptOn {
    fn from(tool: &str) -> Self {
        Self::new(tool)
    }
}

pub(crate) struct Approvals(pub(crate) Vec<InterruptOn>);

#[async_trait]
impl Middleware for Approvals {
    fn name(&self) -> Option<&str> {
        Some(NAME)
    }

    async fn gate(&self, call: &ToolCall, context: &Context) -> Result<Option<Gate>> {
        let applies = |rule: &&InterruptOn| {
            rule.tool == call.name && rule.when.as_ref().is_none_or(|when| when(call, context))
        };
        Ok(self.0.iter().find(applies).map(|rule| {
            let description = rule.describe.as_ref().map(|describe| describe(call, context));
            let mut gate = Gate::new(description.unwrap_or_else(|| format!("{} needs approval.", call.name)));
            gate.allowed = rule.allowed.clone().unwrap_or(gate.allowed);
            gate.needs_reviewer = rule.needs_reviewer;
            gate
        }))
    }
}

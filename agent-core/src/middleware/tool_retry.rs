//! Calling a tool again after it fails.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;

use crate::{Context, Invocation, Middleware, NextTool, ToolError, run::Output};

const LONGEST_DELAY: Duration = Duration::from_secs(60);

/// Tries a failed call again, after a wait that doubles. The model sees only the last outcome.
#[derive(Clone)]
#[must_use]
pub struct ToolRetry {
    tools: Vec<String>,
    retries: u32,
    first_delay: Duration,
    when: Arc<dyn Fn(&ToolError) -> bool + Send + Sync>,
}

impl ToolRetry {
    /// For these tools, which must do no harm if they run twice: two retries, the first after a second.
    pub fn new(tools: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let tools = tools.into_iter().map(Into::into).collect();
        Self { tools, retries: 2, first_delay: Duration::from_secs(1), when: Arc::new(|_| true) }
    }

    /// How many times to try again.
    pub fn max_retries(mut self, retries: u32) -> Self {
        self.retries = retries;
        self
    }

    /// The wait before the first retry.
    pub fn first_delay(mut self, delay: Duration) -> Self {
        self.first_delay = delay;
        self
    }

    /// Retries only the errors for which this is true.
    pub fn when(mut self, is_passing: impl Fn(&ToolError) -> bool + Send + Sync + 'static) -> Self {
        self.when = Arc::new(is_passing);
        self
    }
}

#[async_trait]
impl Middleware for ToolRetry {
    fn concerns(&self) -> Vec<String> {
        self.tools.clone()
    }

    fn covers_subagents(&self) -> bool {
        true
    }

    async fn wrap_tool_call(&self, invocation: Invocation, context: &Context, next: NextTool<'_>) -> Output {
        let retries = if self.tools.contains(&invocation.call.name) { self.retries } else { 0 };
        let mut delay = self.first_delay;
        for _ in 0..retries {
            match next.run(invocation.clone(), context).await {
                Err(error) if !matches!(error, ToolError::Paused) && (self.when)(&error) => {
                    tokio::time::sleep(delay).await
                }
                output => return output,
            }
            delay = delay.saturating_mul(2).min(LONGEST_DELAY);
        }
        next.run(invocation, context).await
    }
}

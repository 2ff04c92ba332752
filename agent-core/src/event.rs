//! What a run reports while it works.

use std::time::Duration;

use crate::{Reply, ToolCall, ToolResult};

/// Something that happened in a run. All text in it comes from a model or a sandbox: do not trust it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// The next piece of the reply's text.
    TextDelta(String),
    /// The next piece of the reply's reasoning.
    ReasoningDelta(String),
    /// The request is to be sent again. Discard the pieces of this reply so far.
    Retry(Retry),
    /// The model's whole reply.
    Reply(Reply),
    /// A call is being dispatched.
    ToolStarted(ToolCall),
    /// A call has its result. One that was cancelled while it waited its turn has no `ToolStarted`.
    ToolFinished(ToolResult),
}

/// Why a model request is sent again, and when.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Retry {
    /// The wait before the next attempt.
    pub delay: Duration,
    /// What went wrong.
    pub reason: String,
}

impl Retry {
    /// A retry after `delay`.
    pub fn new(delay: Duration, reason: impl Into<String>) -> Self {
        Self { delay, reason: reason.into() }
    }
}

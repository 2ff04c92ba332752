//! What a run reports while it works.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Reply, Todo, ToolCall, ToolResult};

/// Something that happened in a run. All text in it comes from a model or a sandbox: do not trust it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", content = "data", rename_all = "snake_case")]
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
    /// A call has its result. One that never ran in this process has no `ToolStarted`.
    ToolFinished(ToolResult),
    /// The model has replaced its plan by this one.
    Todos(Vec<Todo>),
    /// Older messages were summarized.
    Compacted(Compacted),
    /// Something is wrong that does not stop the run, such as a broken skill.
    Warning(String),
    /// An event of a subagent.
    Subagent(Box<SubagentEvent>),
}

/// Why a model request is sent again, and when.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Retry {
    /// The wait before the next attempt.
    #[serde(rename = "delay_seconds", with = "seconds")]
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

/// What a summary replaced.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Compacted {
    /// How many messages the summary replaced.
    pub messages: usize,
    /// The file that holds them, unless it could not be written.
    pub file: Option<String>,
}

/// An event, and the subagent that it comes from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SubagentEvent {
    /// The subagent's name.
    pub name: String,
    /// The execution id of the call that started it, which tells parallel runs apart.
    pub id: String,
    /// What happened.
    pub event: Event,
}

mod seconds {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub(super) fn serialize<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(time.as_secs_f64())
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
        Duration::try_from_secs_f64(f64::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}

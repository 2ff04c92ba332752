//! What a person is asked about a call, and how they can answer.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::ReviewedFiles;
use crate::ToolCall;

/// What a person is asked about a call, as [`Middleware::gate`](crate::Middleware::gate) returns it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Gate {
    /// Why the call needs a decision.
    pub description: String,
    /// The decisions that may be made.
    pub allowed: Vec<DecisionKind>,
    /// Whether an [`AgentService`](crate::AgentService) takes the decision only from the application, and not from
    /// the thread's user.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_reviewer: bool,
    /// It is set if the call is of a business tool, and needs a reviewer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) files: Option<ReviewedFiles>,
}

impl Gate {
    /// A gate that allows all four decisions.
    pub fn new(description: impl Into<String>) -> Self {
        use DecisionKind::*;
        Self {
            description: description.into(),
            allowed: vec![Approve, Edit, Reject, Respond],
            needs_reviewer: false,
            files: None,
        }
    }
}

/// A call that waits for a [`Decision`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Approval {
    /// Names it in [`State::decide`](crate::State::decide).
    pub id: String,
    /// The subagents that it comes through, outermost first. Empty for the agent's own call.
    pub subagents: Vec<String>,
    /// What the model asked for.
    pub call: ToolCall,
    /// What the person is asked.
    #[serde(flatten)]
    pub gate: Gate,
}

/// A person's answer to an [`Approval`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Decision {
    /// Run the call.
    Approve,
    /// Run another call instead. The model is told which.
    #[non_exhaustive]
    Edit {
        /// The tool, if not the same.
        #[serde(default)]
        name: Option<String>,
        /// All of its arguments, as an object.
        arguments: Value,
    },
    /// Do not run it. The model gets an error.
    #[non_exhaustive]
    Reject {
        /// The reason, which may be empty.
        #[serde(default)]
        message: String,
    },
    /// Do not run it, and answer in the tool's place.
    #[non_exhaustive]
    Respond {
        /// The result that the model gets.
        message: String,
    },
}

impl Decision {
    /// Run the same tool with these arguments.
    pub fn edit(arguments: Value) -> Self {
        Self::Edit { name: None, arguments }
    }

    /// Run another tool.
    pub fn edit_as(name: impl Into<String>, arguments: Value) -> Self {
        Self::Edit { name: Some(name.into()), arguments }
    }

    /// Do not run it, for this reason.
    pub fn reject(message: impl Into<String>) -> Self {
        Self::Reject { message: message.into() }
    }

    /// Give the model this in place of the tool's result.
    pub fn respond(message: impl Into<String>) -> Self {
        Self::Respond { message: message.into() }
    }

    /// Its kind.
    pub fn kind(&self) -> DecisionKind {
        match self {
            Self::Approve => DecisionKind::Approve,
            Self::Edit { .. } => DecisionKind::Edit,
            Self::Reject { .. } => DecisionKind::Reject,
            Self::Respond { .. } => DecisionKind::Respond,
        }
    }
}

/// The kinds of [`Decision`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum DecisionKind {
    Approve,
    Edit,
    Reject,
    Respond,
}

impl std::fmt::Display for DecisionKind {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

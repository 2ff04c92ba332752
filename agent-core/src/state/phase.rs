//! What the loop does next, and how far each call of a turn has come.

use serde::{Deserialize, Serialize};

use crate::{Gate, Invocation, ToolResult, conversation::ReviewedFiles};

/// What the loop does next. `agent/mod.rs` draws the transitions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(tag = "name", rename_all = "snake_case")]
pub(crate) enum Phase {
    Start,
    Model,
    Review,
    Tools {
        calls: Vec<PendingCall>,
    },
    Finish,
    #[default]
    Done,
}

impl Phase {
    pub(crate) fn calls(&self) -> &[PendingCall] {
        match self {
            Self::Tools { calls } => calls,
            _ => &[],
        }
    }

    pub(crate) fn calls_mut(&mut self) -> &mut [PendingCall] {
        match self {
            Self::Tools { calls } => calls,
            _ => &mut [],
        }
    }

    pub(crate) fn unfinished(&self) -> impl Iterator<Item = (usize, &PendingCall)> {
        self.calls().iter().enumerate().filter(|(_, call)| call.progress.result.is_none())
    }
}

/// A call of the current turn.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PendingCall {
    pub(crate) invocation: Invocation,
    #[serde(flatten)]
    pub(crate) progress: Progress,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Progress {
    /// It is set while the call waits for a person.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) gate: Option<Gate>,
    /// A person put this call in the place of the model's.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) edited: bool,
    /// A person let it run as it was, or a reviewer edited it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) approved: bool,
    /// If a reviewer has allowed the call, these are the only files that its tool may get.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) reviewed_files: Option<ReviewedFiles>,
    /// The call limits have counted it, so it does not count again when it is resumed.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) counted: bool,
    /// This is saved before the tool is called, so that after a crash the call is known to have been in
    /// flight.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) started: bool,
    pub(crate) result: Option<ToolResult>,
}

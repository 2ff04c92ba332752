//! Everything that a run knows between two steps.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    Block, Invocation, Message, Role, ToolCall, ToolResult, Usage,
    backend::{BackendError, FileTable},
};

const VERSION: u32 = 1;

/// A conversation, the files of the state backend, and what is to happen next.
///
/// It can be saved as JSON after any step, and run on from there in another process. A clone
/// has files of its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct State {
    version: Version,
    pub(crate) messages: Arc<Vec<Message>>,
    pub(crate) files: FileTable,
    pub(crate) phase: Phase,
    /// Model calls since the last prompt.
    pub(crate) model_calls: u32,
    pub(crate) usage: Usage,
}

/// What the loop does next. `agent.rs` draws the transitions.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "name", rename_all = "snake_case")]
pub(crate) enum Phase {
    Start,
    Model,
    Review,
    Tools { calls: Vec<PendingCall> },
    Finish,
    Done,
}

/// A call of the current turn.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PendingCall {
    pub(crate) invocation: Invocation,
    /// Set as the call ends, so that a step that fails or is dropped does not run it again.
    pub(crate) result: Option<ToolResult>,
}

impl State {
    /// A conversation that begins with the user's `prompt`.
    pub fn new(prompt: impl Into<String>) -> Self {
        Self::from_messages(vec![Message::user(prompt)])
    }

    /// A conversation whose next turn is the model's.
    pub fn from_messages(messages: Vec<Message>) -> Self {
        Self {
            version: Version,
            messages: Arc::new(messages),
            files: FileTable::default(),
            phase: Phase::Start,
            model_calls: 0,
            usage: Usage::default(),
        }
    }

    /// Adds the user's next message and begins a new run. Calls that are still open get an error
    /// result; to stop their commands too, first run the state with a cancelled context.
    pub fn prompt(&mut self, message: Message) {
        self.end_turn("the call did not complete, and what it did is unknown");
        self.messages_mut().push(message);
        self.phase = Phase::Start;
        self.model_calls = 0;
    }

    /// The conversation so far.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// The conversation, for middleware to change.
    pub fn messages_mut(&mut self) -> &mut Vec<Message> {
        Arc::make_mut(&mut self.messages)
    }

    /// The text of the model's last message, once the run has finished.
    pub fn answer(&self) -> Option<String> {
        let last = self.messages.iter().rfind(|message| message.role == Role::Assistant)?;
        matches!(self.phase, Phase::Done).then(|| last.text())
    }

    /// The calls that the next step dispatches.
    pub fn pending_calls(&self) -> impl Iterator<Item = &Invocation> {
        let calls = match &self.phase {
            Phase::Tools { calls } => calls.as_slice(),
            _ => &[],
        };
        calls.iter().filter(|call| call.result.is_none()).map(|call| &call.invocation)
    }

    /// The tokens used by the whole conversation.
    pub fn usage(&self) -> Usage {
        self.usage
    }

    /// The paths of the state backend's files, sorted.
    pub fn file_paths(&self) -> Vec<String> {
        self.files.paths()
    }

    /// The content of one of the state backend's files.
    pub fn file(&self, path: &str) -> Option<Bytes> {
        self.files.get(path)
    }

    /// Makes or replaces one of the state backend's files.
    pub fn write_file(&mut self, path: &str, content: impl Into<Bytes>) -> Result<(), BackendError> {
        self.files.write(path, content.into())
    }

    /// The calls of the model's last message that no later message answers.
    pub(crate) fn open_calls(&self) -> Vec<ToolCall> {
        let Some(last) = self.messages.iter().rposition(|message| message.role == Role::Assistant) else {
            return Vec::new();
        };
        let results = || self.messages[last..].iter().flat_map(Message::tool_results);
        let open = |call: &&ToolCall| results().all(|result| result.call_id != call.id);
        self.messages[last].tool_calls().filter(open).cloned().collect()
    }

    /// Moves the turn's results into the conversation, with the error `unfinished` for each call that has none.
    pub(crate) fn end_turn(&mut self, unfinished: &str) {
        let results: Vec<_> = match std::mem::replace(&mut self.phase, Phase::Model) {
            Phase::Tools { calls } => calls
                .into_iter()
                .map(|call| {
                    call.result.unwrap_or_else(|| ToolResult::error(&call.invocation.call, unfinished))
                })
                .collect(),
            _ => self.open_calls().iter().map(|call| ToolResult::error(call, unfinished)).collect(),
        };
        if !results.is_empty() {
            let blocks = results.into_iter().map(Block::ToolResult).collect();
            self.messages_mut().push(Message::new(Role::Tool, blocks));
        }
    }
}

/// Refuses a state of another format, which could otherwise be misread without a sign.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(into = "u32", try_from = "u32")]
struct Version;

impl From<Version> for u32 {
    fn from(_: Version) -> Self {
        VERSION
    }
}

impl TryFrom<u32> for Version {
    type Error = String;

    fn try_from(version: u32) -> Result<Self, String> {
        match version {
            VERSION => Ok(Self),
            _ => Err(format!(
                "the state has version {version} and this release reads {VERSION}; upgrade Berth"
            )),
        }
    }
}

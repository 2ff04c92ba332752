//! Everything that a run knows between two steps.

mod approvals;
mod file_table;
mod phase;
mod repair;
mod slots;

use std::{
    any::Any,
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use bytes::Bytes;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

pub use self::slots::Slot;
pub(crate) use self::{
    file_table::{FileTable, SavedFile},
    phase::{PendingCall, Phase, Progress},
    slots::Slots,
};
use crate::{
    Block, Error, ErrorKind, Invocation, Message, Result, Role, ToolCall, ToolResult, Usage,
    conversation::Encoded, error::BackendError, shared::Owned,
};

const VERSION: u32 = 2;
pub(crate) const UNKNOWN_END: &str = "the call did not complete, and what it did is unknown";

/// The states of subagents, by `EXECUTION_ID/NAME`. One that is running is taken out meanwhile.
pub(crate) type Children = BTreeMap<String, State>;

/// A conversation, the files of the state backend, and what is to happen next.
///
/// A [`Thread`](crate::Thread) saves it as it changes. It can also be saved as JSON after any
/// step, and run on from there in another process. A clone shares nothing with the original.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    version: Version,
    pub(crate) messages: Arc<Vec<Message>>,
    pub(crate) files: Owned<FileTable>,
    pub(crate) phase: Phase,
    /// Model calls since the last prompt.
    pub(crate) model_calls: u32,
    pub(crate) usage: Owned<Usage>,
    pub(crate) tokens_before_prompt: u64,
    pub(crate) slots: Owned<Slots>,
    pub(crate) children: Owned<Children>,
    #[serde(skip)]
    pub(crate) revision: Revision,
    #[serde(skip)]
    pub(crate) encoded: Owned<Encoded>,
    /// This is the state of a served thread, so each new message gets an id and a time.
    #[serde(skip)]
    pub(crate) is_served: bool,
    /// The `Agent` that last ran this subagent's state, and so can stop its commands. Agents lie in a
    /// higher layer, so the state only keeps the value, and `agent::delegate` gives it its type.
    #[serde(skip)]
    pub(crate) runner: Option<Arc<dyn Any + Send + Sync>>,
}

impl State {
    /// A conversation that begins with the user's `prompt`.
    pub fn new(prompt: impl Into<String>) -> Self {
        Self::from_messages(vec![Message::user(prompt)])
    }

    /// A conversation whose next turn is the model's.
    pub fn from_messages(messages: Vec<Message>) -> Self {
        Self { messages: Arc::new(messages), phase: Phase::Start, ..Self::default() }
    }

    /// Adds the user's next message and begins a new run. Calls that are still open get an error
    /// result; to stop their commands too, first run the state with a cancelled context.
    pub fn prompt(&mut self, message: Message) {
        self.end_turn(UNKNOWN_END);
        self.push(message);
        self.phase = Phase::Start;
        self.model_calls = 0;
        self.tokens_before_prompt = self.usage().total();
        self.slots.lock().remove::<Structured>();
    }

    /// Ends the run with no more calls to the model or to tools. It is for middleware.
    pub fn finish(&mut self) {
        self.end_turn("the run ended before this call began");
        self.phase = Phase::Finish;
    }

    /// The conversation so far. Summarization does not shorten it.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// Adds a message to the conversation.
    pub fn push(&mut self, mut message: Message) {
        if self.is_served {
            message.stamp();
        }
        Arc::make_mut(&mut self.messages).push(message);
    }

    /// The conversation, for middleware to change.
    pub fn messages_mut(&mut self) -> &mut Vec<Message> {
        // An earlier message may change, so neither the last checkpoint nor the encoded messages can be reused.
        self.revision = Revision::default();
        self.encoded = Owned::default();
        Arc::make_mut(&mut self.messages)
    }

    /// Whether there is nothing to do until the next prompt.
    pub fn is_finished(&self) -> bool {
        self.phase == Phase::Done
    }

    /// Once the run has finished: its structured response as JSON, or else the model's last text.
    pub fn answer(&self) -> Option<String> {
        if !self.is_finished() || self.messages.is_empty() {
            return None;
        }
        if let Ok(Structured(Some(value))) = self.slot() {
            return Some(value.to_string());
        }
        let run = self.messages.iter().rev().take_while(|message| message.role != Role::User);
        let mut texts = run.filter(|message| message.role == Role::Assistant).map(Message::text);
        Some(texts.find(|text| !text.trim().is_empty()).unwrap_or_default())
    }

    /// The response that a [`ResponseFormat`](crate::ResponseFormat) asked for.
    pub fn response<T: DeserializeOwned>(&self) -> Result<T> {
        let wrong = |message| Error::new(ErrorKind::InvalidResponse, message);
        let value = self.slot::<Structured>()?.0.ok_or_else(|| {
            wrong("there is no structured response; set a response format, and run to the end".into())
        })?;
        T::deserialize(value).map_err(|error| wrong(format!("the response is of another type: {error}")))
    }

    /// The calls that the next step dispatches.
    pub fn pending_calls(&self) -> impl Iterator<Item = &Invocation> {
        self.phase.unfinished().map(|(_, call)| &call.invocation)
    }

    /// Whether a command, perhaps a subagent's, may have been started and has no result. Running
    /// such a state on another sandbox would start it again.
    pub fn has_open_commands(&self) -> bool {
        let is_gated = self.phase.unfinished().any(|(_, call)| call.progress.gate.is_some());
        let own = !is_gated
            && self.pending_calls().any(|pending| matches!(&*pending.call.name, "execute" | "python"));
        own || self.children.lock().values().any(Self::has_open_commands)
    }

    /// The tokens used by the whole conversation, with its subagents and summaries.
    pub fn usage(&self) -> Usage {
        let mut usage = *self.usage.lock();
        self.children.lock().values().for_each(|child| usage += child.usage());
        usage
    }

    /// The value of type `T`, or its default.
    pub fn slot<T: Slot>(&self) -> Result<T> {
        self.slots.lock().get()
    }

    /// Replaces the value of type `T`.
    pub fn set_slot<T: Slot>(&mut self, value: &T) -> Result<()> {
        self.slots.lock().set(value)
    }

    /// The paths of the state backend's files, sorted.
    pub fn file_paths(&self) -> Vec<String> {
        self.files.lock().0.keys().cloned().collect()
    }

    /// The content of one of the state backend's files.
    pub fn file(&self, path: &str) -> Option<Bytes> {
        self.files.lock().get(path)
    }

    /// Makes or replaces one of the state backend's files.
    pub fn write_file(&mut self, path: &str, content: impl Into<Bytes>) -> Result<(), BackendError> {
        self.files.lock().write(path, content.into())
    }

    /// The calls of the model's last message that no later message answers.
    pub(crate) fn open_calls(&self) -> Vec<ToolCall> {
        let Some(last) = self.messages.iter().rposition(|message| message.role != Role::Tool) else {
            return Vec::new();
        };
        let results = || self.messages[last..].iter().flat_map(Message::tool_results);
        let open = |call: &&ToolCall| results().all(|result| result.call_id != call.id);
        self.messages[last].tool_calls().filter(open).cloned().collect()
    }

    /// Moves the turn's results into the conversation, with the error `unfinished` for each call that has none.
    pub(crate) fn end_turn(&mut self, unfinished: &str) {
        let results: Vec<_> = match std::mem::replace(&mut self.phase, Phase::Model) {
            Phase::Tools { calls } => {
                let result = |PendingCall { invocation, progress }| {
                    let cause = if progress.gate.is_some() {
                        "nobody approved the call, so it was not run"
                    } else {
                        unfinished
                    };
                    progress.result.unwrap_or_else(|| ToolResult::error(&invocation.call, cause))
                };
                calls.into_iter().map(result).collect()
            }
            _ => self.open_calls().iter().map(|call| ToolResult::error(call, unfinished)).collect(),
        };
        self.retire_children();
        if !results.is_empty() {
            self.push(Message::new(Role::Tool, results.into_iter().map(Block::ToolResult).collect()));
        }
    }

    /// Forgets the subagents whose calls have ended, but not what they cost.
    pub(crate) fn retire_children(&mut self) {
        for child in self.take_ended_children() {
            *self.usage.lock() += child.usage();
        }
    }

    pub(crate) fn take_ended_children(&mut self) -> Vec<State> {
        let is_open = |key: &str| self.pending_calls().any(|call| key.starts_with(&call.execution_id));
        self.children.lock().extract_if(.., |key, _| !is_open(key)).map(|(_, child)| child).collect()
    }

    pub(crate) fn repair(&mut self) {
        if let Some(mended) = repair::repaired(&self.messages) {
            *self.messages_mut() = mended;
        }
    }
}

/// The value that a [`ResponseFormat`](crate::ResponseFormat) has accepted as the answer.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Structured(pub(crate) Option<Value>);

impl Slot for Structured {
    const KEY: &'static str = "berth.response";
}

/// Stays the same only while messages are merely added, so that a checkpoint need not compare them.
#[derive(Debug, PartialEq)]
pub(crate) struct Revision(pub(crate) u64);

impl Default for Revision {
    fn default() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

impl Clone for Revision {
    fn clone(&self) -> Self {
        Self::default()
    }
}

/// The version of the saved format. Any other is refused, since it could be misread without a sign.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(into = "u32", try_from = "u32")]
pub(crate) struct Version;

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
            ..VERSION => Err(format!(
                "the state has version {version}, which no release has written; start a new thread"
            )),
            _ => Err(format!(
                "the state has version {version} and this release reads up to {VERSION}; upgrade Berth"
            )),
        }
    }
}

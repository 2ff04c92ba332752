//! What a tool is, and the built-in ones.

pub(crate) mod bound;
mod change;
mod execute;
mod on_demand;
mod read;
mod registry;
mod search;
mod todos;
mod typed;

use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub(crate) use self::{
    registry::{Entry, NAME_BYTES, Registry, check_name, is_name_character},
    todos::WriteTodos,
    typed::schema_of,
};
pub use self::{
    todos::{Todo, TodoStatus, Todos},
    typed::{FunctionTool, tool},
};
use crate::{
    Block, Context, Error, ToolCall,
    backend::{BackendError, BackendErrorKind, Files, Sandbox},
};

pub(crate) const EXECUTE: &str = execute::NAME;
pub(crate) const READING_TOOLS: [&str; 4] = ["ls", "read_file", "glob", "grep"];
pub(crate) const BUILT_IN_NAMES: [&str; 9] =
    ["ls", "read_file", "write_file", "edit_file", "delete", "glob", "grep", execute::NAME, todos::NAME];

/// Something that the model can call.
#[async_trait]
pub trait Tool: Send + Sync {
    /// What the model is told. It is asked for once, when the agent is built.
    fn spec(&self) -> ToolSpec;

    /// Whether a call waits for the earlier calls of its reply, and holds back the later ones.
    /// Otherwise it runs at the same time as its neighbours.
    fn runs_alone(&self) -> bool {
        false
    }

    /// Whether a call that was in flight when the agent died may be made again. Otherwise the
    /// model is told that its outcome is unknown.
    fn is_repeatable(&self, _call: &ToolCall) -> bool {
        false
    }

    /// Does the work, and returns text and images. The future is dropped if the run is cancelled.
    async fn call(&self, invocation: &Invocation, context: &Context) -> Result<Vec<Block>, ToolError>;

    /// Stops work that outlives the future of [`Self::call`], and gives the cancelled call its
    /// result. The call may never have begun. It has ten seconds.
    async fn cancel(&self, _invocation: &Invocation, _context: &Context) -> Result<Vec<Block>, ToolError> {
        Err(ToolError::cancelled())
    }
}

/// A tool as the model sees it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ToolSpec {
    /// Up to 64 ASCII letters, digits, `_` and `-`.
    pub name: String,
    /// What it does, and when to use it.
    pub description: String,
    /// The JSON Schema of its arguments, which is of type `object`.
    pub parameters: Value,
    /// Text for the system prompt, which is there only while the tool is on offer.
    pub instructions: Option<String>,
}

impl ToolSpec {
    /// Describes a tool.
    pub fn new(name: impl Into<String>, description: impl Into<String>, parameters: Value) -> Self {
        Self { name: name.into(), description: description.into(), parameters, instructions: None }
    }

    /// Adds [`Self::instructions`].
    #[must_use]
    pub fn with_instructions(self, text: impl Into<String>) -> Self {
        Self { instructions: Some(text.into()), ..self }
    }
}

/// A call on its way to a tool.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Invocation {
    /// What the model asked for.
    pub call: ToolCall,
    /// Random, and in the state before the call is dispatched. A resumed run repeats it, so it
    /// serves as an idempotency key.
    pub execution_id: String,
}

impl Invocation {
    /// `call`, with a new execution id.
    pub fn new(call: ToolCall) -> Self {
        Self { call, execution_id: uuid::Uuid::new_v4().simple().to_string() }
    }
}

/// A failed call, by who is to hear of it.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ToolError {
    /// The model reads this as the call's result, and the run goes on.
    #[error("{0}")]
    Correctable(String),
    /// The run ends with this error. A later step makes the call again if it is
    /// [repeatable](Tool::is_repeatable), and otherwise reports its outcome as unknown.
    #[error(transparent)]
    Fatal(#[from] Error),
    /// A subagent of this call waits for approval. Pass it on.
    #[error("a subagent waits for approval")]
    Paused,
}

impl ToolError {
    /// A failure for the model to read.
    pub fn new(message: impl Into<String>) -> Self {
        Self::Correctable(message.into())
    }

    pub(crate) fn cancelled() -> Self {
        Self::new("the run was cancelled, so this call did not complete; it may have done some of its work")
    }
}

impl From<BackendError> for ToolError {
    fn from(error: BackendError) -> Self {
        match error.kind() {
            // Told of this, the model would try again under a new id, and a command might run twice.
            BackendErrorKind::Unavailable => Self::Fatal(error.into()),
            _ => Self::new(error.to_string()),
        }
    }
}

pub(crate) fn file_tools(files: Arc<dyn Files>) -> Vec<Arc<dyn Tool>> {
    vec![
        Arc::new(search::Ls(files.clone())),
        Arc::new(read::ReadFile(files.clone())),
        Arc::new(change::WriteFile(files.clone())),
        Arc::new(change::EditFile(files.clone())),
        Arc::new(change::Delete(files.clone())),
        Arc::new(search::Glob(files.clone())),
        Arc::new(search::Grep(files)),
    ]
}

/// With no `output_bytes`, as much output is kept as one result holds.
pub(crate) fn execute_tool(sandbox: Arc<dyn Sandbox>, output_bytes: Option<u32>) -> Arc<dyn Tool> {
    Arc::new(execute::Execute::new(sandbox, output_bytes.unwrap_or(bound::BODY_CHARS as u32)))
}

/// What a built-in tool returns.
pub(crate) type Output = Result<Vec<Block>, ToolError>;

pub(crate) fn text(text: impl Into<String>) -> Output {
    Ok(vec![Block::text(text)])
}

pub(crate) fn object_schema(properties: Value, required: &[&str]) -> Value {
    json!({"type": "object", "properties": properties, "required": required})
}

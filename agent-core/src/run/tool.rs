//! What a tool is, and what the built-in ones share.

use async_trait::async_trait;
use serde_json::{Value, json};

use crate::{Block, Context, Invocation, ToolCall, ToolError, ToolSpec};

/// The name of the tool that runs commands, which permissions and resuming treat specially.
pub(crate) const EXECUTE: &str = "execute";
/// The name of the tool that runs cells, which they treat in the same way.
pub(crate) const PYTHON: &str = "python";
/// The most characters of text in one result, which is about 20,000 tokens.
pub(crate) const RESULT_CHARS: usize = 80_000;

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

/// What a built-in tool returns.
pub(crate) type Output = Result<Vec<Block>, ToolError>;

pub(crate) fn runs_code(tool: &str) -> bool {
    tool == EXECUTE || tool == PYTHON
}

pub(crate) fn text_output(text: impl Into<String>) -> Output {
    Ok(vec![Block::text(text)])
}

pub(crate) fn object_schema(properties: Value, required: &[&str]) -> Value {
    json!({"type": "object", "properties": properties, "required": required})
}

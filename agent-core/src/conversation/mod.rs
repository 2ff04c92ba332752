//! The plain data that passes between a person, a model and tools. Nothing here does any I/O.

mod approval;
mod event;
mod message;
mod reply;
mod request;
mod reviewed_files;
mod todo;

pub use self::{
    approval::{Approval, Decision, DecisionKind, Gate},
    event::{Compacted, Event, Retry, SubagentEvent},
    message::{Block, Invocation, Message, Native, Role, ToolCall, ToolResult},
    reply::{Reply, StopReason, Usage},
    request::{ModelRequest, ToolSpec},
    todo::{Todo, TodoStatus},
};
pub(crate) use self::{
    message::{arguments_text, replace_text, text_of},
    request::Encoded,
};
pub(crate) use reviewed_files::ReviewedFiles;

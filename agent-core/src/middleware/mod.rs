//! The built-in and ready-made middleware.

pub(crate) mod interrupt;
pub(crate) mod memory;
pub(crate) mod offload;
mod response;
pub(crate) mod skills;
pub(crate) mod summarization;
mod tool_retry;

pub use self::{
    interrupt::InterruptOn, response::ResponseFormat, summarization::Summarization, tool_retry::ToolRetry,
};

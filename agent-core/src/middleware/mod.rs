//! The built-in and ready-made middleware.

pub(crate) mod interrupt;
pub(crate) mod memory;
pub(crate) mod memory_search;
pub(crate) mod offload;
mod response;
pub(crate) mod skills;
pub(crate) mod summarization;
mod tool_retry;

pub use self::{
    interrupt::InterruptOn, memory_search::MemorySearch, response::ResponseFormat,
    summarization::Summarization, tool_retry::ToolRetry,
};

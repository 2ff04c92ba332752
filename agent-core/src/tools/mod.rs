//! The built-in tools, and tools made from Rust functions.

pub(crate) mod bound;
mod change;
mod execute;

mod read;

mod search;
mod todos;
mod typed;

use std::sync::Arc;

pub use self::{
    todos::Todos,
    typed::{FunctionTool, tool},
};
pub(crate) use self::{todos::WriteTodos, typed::schema_of};
use crate::{
    Tool,
    backend::{Files, Sandbox},
    run::EXECUTE,
};

pub(crate) const READING_TOOLS: [&str; 4] = ["ls", "read_file", "glob", "grep"];
pub(crate) const BUILT_IN_NAMES: [&str; 9] =
    ["ls", "read_file", "write_file", "edit_file", "delete", "glob", "grep", EXECUTE, todos::NAME];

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

/// Makes the `execute` tool. With no `output_bytes`, as much output is kept as one result holds.
pub(crate) fn execute_tool(sandbox: Arc<dyn Sandbox>, output_bytes: Option<u32>) -> Arc<dyn Tool> {
    Arc::new(execute::Execute::new(sandbox, output_bytes.unwrap_or(bound::BODY_CHARS as u32)))
}

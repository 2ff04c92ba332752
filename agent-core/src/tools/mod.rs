//! The built-in tools, and tools made from Rust functions.

pub(crate) mod bound;
mod change;
mod execute;
pub(crate) mod images;
mod python;
pub(crate) mod read;
mod search;
mod todos;
mod turns;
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
    run::{EXECUTE, PYTHON},
};

pub(crate) const READING_TOOLS: [&str; 4] = ["ls", "read_file", "glob", "grep"];
pub(crate) const BUILT_IN_NAMES: [&str; 10] =
    ["ls", "read_file", "write_file", "edit_file", "delete", "glob", "grep", EXECUTE, PYTHON, todos::NAME];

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

/// Makes the `python` tool. With no `variables`, each thread and each subagent has a context of its own.
pub(crate) fn python_tool(
    sandbox: Arc<dyn Sandbox>,
    output_bytes: Option<u32>,
    variables: Option<&'static str>,
) -> Arc<dyn Tool> {
    Arc::new(python::Python {
        sandbox,
        output_bytes: output_bytes.unwrap_or(bound::BODY_CHARS as u32),
        variables,
    })
}

//! A command for a [`Sandbox`](super::Sandbox), and what became of it.

use std::time::Duration;

pub use berth_client::End;
use bytes::Bytes;

/// A shell command to run at most once.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Command {
    /// A command whose id the sandbox has seen must not run again: its first run is the answer.
    pub id: String,
    /// The shell text.
    pub script: String,
    /// When to kill it, with its descendants.
    pub timeout: Duration,
    /// How much of its output is wanted, from the start and the end.
    pub max_output_bytes: u32,
}

impl Command {
    /// `script` under `id`, with 120 seconds and 1 MiB of output.
    pub fn new(id: impl Into<String>, script: impl Into<String>) -> Self {
        Self {
            id: id.into(),
            script: script.into(),
            timeout: Duration::from_secs(120),
            max_output_bytes: 1 << 20,
        }
    }
}

/// A command that has ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Execution {
    /// Stdout and stderr in the order written, with a marker line wherever some was dropped.
    pub output: String,
    /// How it ended.
    pub end: End,
    /// How much output was dropped.
    pub dropped_bytes: u64,
    /// Sentences about limits that were met while it ran.
    pub notices: Vec<String>,
    /// The images that a cell showed, such as plots.
    pub images: Vec<Bytes>,
}

impl Execution {
    /// An execution with all of its output, and no notices.
    pub fn new(output: impl Into<String>, end: End) -> Self {
        Self { output: output.into(), end, dropped_bytes: 0, notices: Vec::new(), images: Vec::new() }
    }
}

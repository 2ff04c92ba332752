//! Where the built-in tools keep files and run commands.
//!
//! There are two backends: [`StateFiles`], and [`berth_client::Sandbox`], which implements both
//! traits. None runs a command on the host.

mod execution;
mod file_table;
mod sandbox;
mod state;

use async_trait::async_trait;
pub use berth_files::{Content, Entry, EntryKind, Found, Listing, Match, Page, Truncation};
pub use bytes::Bytes;

pub(crate) use self::file_table::FileTable;
pub use self::{
    execution::{Command, End, Execution},
    state::StateFiles,
};
use crate::Context;

type Result<T> = std::result::Result<T, BackendError>;

/// The seven file operations. Paths come as the model wrote them: the backend resolves them.
#[async_trait]
pub trait Files: Send + Sync {
    /// Lists one directory.
    async fn ls(&self, path: &str, context: &Context) -> Result<Listing>;

    /// Reads up to `limit` lines after skipping `offset`, or all of a small binary file.
    async fn read(&self, path: &str, offset: u64, limit: u64, context: &Context) -> Result<Content>;

    /// Makes or replaces a file, and makes its parents.
    async fn write(&self, path: &str, content: Bytes, context: &Context) -> Result<()>;

    /// Replaces literal text, and returns how many places changed.
    async fn edit(&self, path: &str, edit: &Edit, context: &Context) -> Result<u64>;

    /// Removes a file or a whole tree.
    async fn delete(&self, path: &str, context: &Context) -> Result<()>;

    /// Finds files by name below `path`, or below the working directory.
    async fn glob(&self, pattern: &str, path: Option<&str>, context: &Context) -> Result<Found<Entry>>;

    /// Finds lines that hold a literal text.
    async fn grep(&self, search: &Search, context: &Context) -> Result<Found<Match>>;
}

/// Files, and an isolated place to run commands on them.
#[async_trait]
pub trait Sandbox: Files {
    /// Runs a command to its end, or waits for the first run of its id. Dropping the future
    /// leaves the command running.
    async fn execute(&self, command: &Command, context: &Context) -> Result<Execution>;

    /// Kills the command of this id with its descendants, and returns its end and its output so
    /// far. If it has not started, it never will.
    async fn cancel(&self, id: &str, context: &Context) -> Result<Execution>;
}

/// A replacement for [`Files::edit`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Edit {
    /// The text to find.
    pub old: String,
    /// What takes its place.
    pub new: String,
    /// Whether to replace every occurrence. Otherwise more than one is an error.
    pub replace_all: bool,
}

impl Edit {
    /// Replaces the only occurrence of `old`.
    pub fn new(old: impl Into<String>, new: impl Into<String>) -> Self {
        Self { old: old.into(), new: new.into(), replace_all: false }
    }
}

/// A search for [`Files::grep`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Search {
    /// Literal and case-sensitive.
    pub pattern: String,
    /// The file or directory to search, if not the working directory.
    pub path: Option<String>,
    /// Search only the files that match this glob.
    pub glob: Option<String>,
    /// The most lines to return, over all files. It is at least 1.
    pub max_count: u64,
}

impl Search {
    /// Looks for up to 1,000 lines in the working directory.
    pub fn new(pattern: impl Into<String>) -> Self {
        Self { pattern: pattern.into(), path: None, glob: None, max_count: 1000 }
    }
}

/// A failed operation of a backend.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct BackendError {
    kind: BackendErrorKind,
    message: String,
}

impl BackendError {
    /// An error whose message names the path, the cause and the remedy.
    pub fn new(kind: BackendErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// The cause.
    pub fn kind(&self) -> BackendErrorKind {
        self.kind
    }
}

/// The cause of a [`BackendError`]. The model reads the message of all but `Unavailable`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BackendErrorKind {
    /// Nothing is at the path.
    NotFound,
    /// The backend cannot be used at all. This ends the run.
    Unavailable,
    /// Any other failure of this one operation.
    Other,
}

impl From<berth_files::Error> for BackendError {
    fn from(error: berth_files::Error) -> Self {
        let kind = match error.kind() {
            berth_files::ErrorKind::NotFound => BackendErrorKind::NotFound,
            _ => BackendErrorKind::Other,
        };
        Self::new(kind, error.to_string())
    }
}

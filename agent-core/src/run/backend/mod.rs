//! The traits of a backend, and [`StateFiles`], which is the backend of a run that is given no other.

mod arc;
mod execution;
pub(crate) mod flat;
mod state;

use std::sync::Arc;

use async_trait::async_trait;
pub use berth_files::{Content, Entry, EntryKind, Found, Listing, Match, Page, Truncation};
pub use bytes::Bytes;

pub use self::{
    execution::{Command, End, Execution},
    state::StateFiles,
};
use super::RESULT_CHARS;
use crate::{
    Context,
    error::{BackendError, BackendErrorKind},
    path,
};

pub(crate) type Result<T> = std::result::Result<T, BackendError>;

/// The file operations. Paths come as the model wrote them: the backend resolves them.
#[async_trait]
pub trait Files: Send + Sync {
    /// Where a relative path starts.
    fn working_directory(&self) -> &str {
        "/"
    }

    /// The absolute path that `path` leads to, whether or not it exists. Permissions rely on it, so
    /// a backend with links must follow them here.
    async fn real_path(&self, path: &str, _context: &Context) -> Result<String> {
        path::absolute(self.working_directory(), path)
    }

    /// Lists one directory.
    async fn ls(&self, path: &str, context: &Context) -> Result<Listing>;

    /// Reads up to `limit` lines after skipping `offset`, or all of a small binary file.
    async fn read(&self, path: &str, offset: u64, limit: u64, context: &Context) -> Result<Content>;

    /// All of a file. One over 64 MiB may be refused.
    async fn download(&self, path: &str, context: &Context) -> Result<Bytes>;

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
    /// The directories that the file operations see and commands do not.
    fn outside_shell(&self) -> Vec<String> {
        Vec::new()
    }

    /// Runs a command to its end, or waits for the first run of its id. Dropping the future
    /// leaves the command running.
    async fn execute(&self, command: &Command, context: &Context) -> Result<Execution>;

    /// Works like [`Self::execute`], but runs the script as Python, with the variables that earlier cells have left
    /// in the context named `variables`. The output ends with the values that it showed, or with its traceback.
    async fn run_python(&self, _variables: &str, _cell: &Command, _context: &Context) -> Result<Execution> {
        Err(BackendError::new(BackendErrorKind::Other, "this sandbox has no Python interpreter; use execute"))
    }

    /// Kills the command of this id with its descendants, and returns its end and its output so
    /// far. If it has not started, it never will.
    async fn cancel(&self, id: &str, context: &Context) -> Result<Execution>;
}

/// An agent's backend.
#[derive(Clone)]
pub(crate) struct Backend {
    pub(crate) files: Arc<dyn Files>,
    pub(crate) sandbox: Option<Arc<dyn Sandbox>>,
    pub(crate) artifacts_root: Arc<str>,
    /// The longest result that the agent's model is shown.
    pub(crate) result_chars: usize,
}

impl Default for Backend {
    fn default() -> Self {
        Self {
            files: Arc::new(StateFiles),
            sandbox: None,
            artifacts_root: "/".into(),
            result_chars: RESULT_CHARS,
        }
    }
}

impl Backend {
    pub(crate) fn artifact(&self, name: &str) -> String {
        path::join(&self.artifacts_root, name)
    }

    pub(crate) fn shell_reaches(&self, path: &str) -> bool {
        let is_hidden = |sandbox: &dyn Sandbox| {
            sandbox.outside_shell().iter().any(|route| path::inside(route, path).is_some())
        };
        self.sandbox.as_deref().is_some_and(|sandbox| !is_hidden(sandbox))
    }
}

/// A file that a person wrote, in whatever form their editor saved it.
pub(crate) async fn read_text(files: &dyn Files, path: &str, context: &Context) -> Result<String> {
    let text = berth_files::text_of(&files.download(path, context).await?);
    Ok(berth_files::decode_text(path, text.as_bytes())?)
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
    /// Whether one match in each file is enough, with the others counted in [`Match::further_lines`]. A backend
    /// may return them all instead.
    pub one_per_file: bool,
}

impl Search {
    /// Looks for up to 1,000 lines in the working directory.
    pub fn new(pattern: impl Into<String>) -> Self {
        Self { pattern: pattern.into(), path: None, glob: None, max_count: 1000, one_per_file: false }
    }

    pub(crate) fn cap(&self, found: &mut Found<Match>) {
        if found.items.len() as u64 > self.max_count {
            found.items.sort_by_key(|line| line.is_ignored);
            found.items.truncate(self.max_count as usize);
            found.items.sort_by(|a, b| a.path.cmp(&b.path));
            found.truncation = found.truncation.max(Some(Truncation::Limit));
        }
    }
}

//! Agents from TOML files, the same that `berth agent` reads.
//!
//! `schema` has the file's keys, `parts` turns single tables into the library's types, `factory` puts an
//! agent together from those, and `service` does the same for the `[serve]` table.

mod factory;
mod late;
mod limits;
mod parts;
mod schema;
#[cfg(feature = "server")]
mod service;
mod values;

use std::{
    fmt,
    path::{Path, PathBuf},
    time::Duration,
};

use berth_client::Acquire;

pub use self::factory::AgentFactory;
#[cfg(feature = "server")]
pub use self::service::ConfiguredService;
use self::values::{Either, Period};
use crate::{Error, Result};

/// The settings in an agent's TOML file. Its methods override them, as the flags of `berth agent` do.
///
/// ```no_run
/// use agent_core::{AgentConfig, Context, InMemory};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let config = AgentConfig::load("agent.toml")?.max_steps(50);
/// let factory = config.assemble(InMemory::new()).await?;
/// let sandbox = match config.sandbox_request() {
///     Some(request) => Some(berth_client::Client::from_env()?.acquire(request).await?),
///     None => None,
/// };
/// let state = factory.build(sandbox)?.ask("What is in the workspace?", &Context::new()).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Default)]
#[must_use]
pub struct AgentConfig {
    keys: schema::Agent,
    /// The folder at which relative paths start.
    folder: PathBuf,
    /// The file itself. A model that changed it could run programs on this machine.
    file: Option<PathBuf>,
    /// These hold tokens and other threads, so no model may see them.
    private_folders: Vec<PathBuf>,
}

impl AgentConfig {
    /// Reads a file. An error names the file, the line and the key.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Ok(Self {
            keys: berth_common::read_toml(path).map_err(config_error)?,
            // A server's program starts in this folder, so a relative path to either would be followed twice.
            folder: std::path::absolute(path).map_err(config_error)?.parent().unwrap_or(path).into(),
            file: Some(path.into()),
            private_folders: Vec::new(),
        })
    }

    /// Uses the model `PROVIDER:NAME`. The file's whole `model` table is dropped, so that its key does not
    /// go to another provider.
    pub fn model(mut self, name: impl Into<String>) -> Self {
        self.keys.model = Some(Either::Short(name.into()));
        self
    }

    /// Replaces `system` and `system_file`.
    pub fn system(mut self, text: impl Into<String>) -> Self {
        self.keys.system = Some(text.into());
        self.keys.system_file = None;
        self
    }

    /// Works in the sandbox with this key, in place of the file's `sandbox` or `dir`.
    pub fn sandbox(mut self, key: impl Into<String>) -> Self {
        self.keys.sandbox = Some(key.into());
        self.keys.dir = None;
        self
    }

    /// Works in this folder, in place of the file's `sandbox` or `dir`. A relative path starts at the
    /// file's folder.
    pub fn dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.keys.dir = Some(folder.into());
        self.keys.sandbox = None;
        self
    }

    /// Replaces `template`.
    pub fn template(mut self, name: impl Into<String>) -> Self {
        self.keys.template = Some(name.into());
        self
    }

    /// Sets the text of the `rubric`.
    pub fn rubric(mut self, text: impl Into<String>) -> Self {
        self.keys.rubric.get_or_insert_default().text = text.into();
        self
    }

    /// Turns `python` on.
    pub fn python(mut self) -> Self {
        self.keys.python = true;
        self
    }

    /// Turns `todos` on.
    pub fn todos(mut self) -> Self {
        self.keys.todos = true;
        self
    }

    /// Replaces `max_steps`.
    pub fn max_steps(mut self, steps: u32) -> Self {
        self.keys.max_steps = Some(steps);
        self
    }

    /// Replaces `max_tokens`.
    pub fn max_tokens(mut self, tokens: u64) -> Self {
        self.keys.max_tokens = Some(tokens);
        self
    }

    /// Replaces `max_time`.
    pub fn max_time(mut self, time: Duration) -> Self {
        self.keys.max_time = Some(Period(time));
        self
    }

    /// Keeps the model from seeing these folders of this machine through `dir` or a route. Name the
    /// folders that hold your tokens and your database.
    pub fn hide(mut self, folders: impl IntoIterator<Item = PathBuf>) -> Self {
        self.private_folders.extend(folders);
        self
    }

    /// The request for the sandbox that the config names, if it names one.
    pub fn sandbox_request(&self) -> Option<Acquire> {
        let key = self.keys.sandbox.as_ref()?;
        Some(Acquire::new(key).template(self.keys.template.clone().unwrap_or_default()))
    }

    /// Whether the agent works in a folder of this machine.
    pub fn works_in_folder(&self) -> bool {
        self.keys.dir.is_some()
    }
}

/// The keys are left out, since they can hold secrets.
impl fmt::Debug for AgentConfig {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("AgentConfig").field("file", &self.file).finish_non_exhaustive()
    }
}

fn config_error(cause: impl fmt::Display) -> Error {
    Error::config(cause.to_string())
}

//! The three kinds of failure: an [`Error`] ends a run, a [`ToolError`] comes from one tool call, and a
//! [`BackendError`] comes from one operation on files or commands.

/// The result of building or running an agent.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure that ends a run. The state stays valid, so the run can be tried again.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    /// It is set if a model's provider objected to something in the request, so that another request may succeed.
    refusal: Option<Refusal>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Refusal {
    /// A policy or a filter objected to what the conversation says.
    OfContent,
    Unexplained,
}

impl Error {
    /// An error whose message names the cause and, if there is one, the remedy.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), refusal: None }
    }

    pub(crate) fn refused(self, refusal: Refusal) -> Self {
        Self { refusal: Some(refusal), ..self }
    }

    pub(crate) fn is_refusal(&self) -> bool {
        self.refusal.is_some()
    }

    /// Whether a server refused the request before any reply, for a cause that is not known.
    pub(crate) fn may_be_for_size(&self) -> bool {
        self.refusal == Some(Refusal::Unexplained)
    }

    pub(crate) fn reworded(self, reword: impl FnOnce(String) -> String) -> Self {
        Self { message: reword(self.message), ..self }
    }

    pub(crate) fn config(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    /// Puts `context`, which says where the error arose, before the message.
    pub(crate) fn context(self, context: impl std::fmt::Display) -> Self {
        Self::new(self.kind, format!("{context}: {}", self.message))
    }

    /// The cause.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// The cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The agent's or the model's settings are wrong.
    Config,
    /// The model server refused the API key.
    Unauthenticated,
    /// The account has no credit or quota left.
    Quota,
    /// The model server's rate limit outlasted the retries.
    RateLimited,
    /// The conversation does not fit the model's context window.
    ContextOverflow,
    /// The model server refused the request, or is not a model server.
    ModelRejected,
    /// The model server could not be reached, or failed until the retries ran out.
    ModelUnavailable,
    /// The sandbox, or another backend, cannot be used at all.
    BackendUnavailable,
    /// Checkpoints or the store cannot be read or written.
    Storage,
    /// The disk that holds checkpoints or the store is full.
    StorageFull,
    /// Another run has changed the thread.
    Conflict,
    /// A decision does not fit the calls that wait.
    InvalidDecision,
    /// The user or the tenant has spent its budget in an agent service.
    OverBudget,
    /// The model's reply was empty, cut off or filtered, or does not fit the response format or the rubric.
    InvalidResponse,
    /// Middleware refused some content.
    Blocked,
    /// [`Agent::ask`](crate::Agent::ask) ended without an answer.
    Unfinished,
    /// Any other cause, such as a failure of the caller's tool or middleware.
    Other,
}

/// A failed call, by who is to hear of it.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ToolError {
    /// The model reads this as the call's result, and the run goes on.
    #[error("{0}")]
    Correctable(String),
    /// The run ends with this error. A later step makes the call again if it is
    /// [repeatable](crate::Tool::is_repeatable), and otherwise reports its outcome as unknown.
    #[error(transparent)]
    Fatal(#[from] Error),
    /// A subagent of this call waits for approval. Pass it on.
    #[error("a subagent waits for approval")]
    Paused,
}

impl ToolError {
    /// A failure for the model to read.
    pub fn new(message: impl Into<String>) -> Self {
        Self::Correctable(message.into())
    }

    pub(crate) fn cancelled() -> Self {
        Self::new("the run was cancelled, so this call did not complete; it may have done some of its work")
    }
}

impl From<BackendError> for ToolError {
    fn from(error: BackendError) -> Self {
        match error.kind() {
            // Told of this, the model would try again under a new id, and a command might run twice.
            BackendErrorKind::Unavailable => Self::Fatal(error.into()),
            _ => Self::new(error.to_string()),
        }
    }
}

/// A failed operation of a backend.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct BackendError {
    pub(crate) kind: BackendErrorKind,
    pub(crate) message: String,
}

impl BackendError {
    /// An error whose message names the path, the cause and the remedy.
    pub fn new(kind: BackendErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// The error that a disk would give for this failure, so that all backends word it alike.
    pub(crate) fn io(kind: std::io::ErrorKind, path: &str) -> Self {
        berth_files::Error::io(kind.into(), path.as_ref()).into()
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
    /// A file is where a directory is needed.
    NotADirectory,
    /// The backend cannot be used at all. This ends the run.
    Unavailable,
    /// Any other failure of this one operation.
    Other,
}

impl From<berth_files::Error> for BackendError {
    fn from(error: berth_files::Error) -> Self {
        let kind = match error.kind() {
            berth_files::ErrorKind::NotFound => BackendErrorKind::NotFound,
            berth_files::ErrorKind::NotADirectory => BackendErrorKind::NotADirectory,
            _ => BackendErrorKind::Other,
        };
        Self::new(kind, error.to_string())
    }
}

impl From<BackendError> for Error {
    fn from(error: BackendError) -> Self {
        let is_down = error.kind == BackendErrorKind::Unavailable;
        Self::new(if is_down { ErrorKind::BackendUnavailable } else { ErrorKind::Other }, error.message)
    }
}

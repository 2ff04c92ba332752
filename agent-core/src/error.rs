//! Failures that end a run. Those that the model can correct are [`ToolError`](crate::ToolError)s.

/// The result of building or running an agent.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure that ends a run. The state stays valid, so the run can be tried again.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// An error whose message names the cause and, if there is one, the remedy.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub(crate) fn config(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Config, message)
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
    /// The model's answer does not fit the response format, or its summary is empty.
    InvalidResponse,
    /// Middleware refused some content.
    Blocked,
    /// [`Agent::ask`](crate::Agent::ask) ended without an answer.
    Unfinished,
    /// Any other cause, such as a failure of the caller's tool or middleware.
    Other,
}

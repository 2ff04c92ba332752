//! Where sandboxes run. The rest of the service knows nothing of containers or volumes.

pub(crate) mod docker;

use async_trait::async_trait;
use berth_proto::{error, v1::Reason};
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::Status;

use crate::config::Template;

/// A byte stream to a guest.
pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

#[derive(Debug, thiserror::Error)]
pub(crate) enum RuntimeError {
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    ImageNotFound(String),
    #[error("{0}")]
    Refused(String),
}

impl From<RuntimeError> for Status {
    fn from(cause: RuntimeError) -> Self {
        match cause {
            RuntimeError::Unavailable(message) => error(Reason::RuntimeUnavailable, message),
            RuntimeError::ImageNotFound(message) => error(Reason::ImageNotFound, message),
            RuntimeError::Refused(message) => error(Reason::SandboxFailed, message),
        }
    }
}

pub(crate) type Result<T, E = RuntimeError> = std::result::Result<T, E>;

/// Each method may be called twice, or after one that never finished. Calls for one id never overlap.
#[async_trait]
pub(crate) trait Runtime: Send + Sync {
    /// Fails if sandboxes of this template cannot be made. It makes nothing.
    async fn check(&self, template: &Template) -> Result<()>;

    /// Makes the guest run, on the sandbox's storage, making whatever is missing.
    async fn start(&self, id: &str, template: &Template) -> Result<()>;

    async fn is_running(&self, id: &str) -> Result<bool>;

    /// Opens a new stream to a running guest.
    async fn connect(&self, id: &str) -> Result<Box<dyn Stream>>;

    /// What the guest last logged, to explain why it does not answer.
    async fn last_words(&self, id: &str) -> String;

    /// Ends the guest and every process, and keeps the storage.
    async fn stop(&self, id: &str) -> Result<()>;

    /// Removes everything, storage included.
    async fn destroy(&self, id: &str) -> Result<()>;

    /// Removes what was shared between sandboxes and is no longer used.
    async fn tidy(&self);
}

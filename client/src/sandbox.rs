//! A handle to one sandbox, and its lifecycle.

use std::{fmt, sync::Arc, time::SystemTime};

use berth_proto::v1;

use crate::{
    Error, ErrorKind, Result,
    connection::{Connection, call, system_time},
};

/// One user's sandbox. Process and file calls wake it if it is stopped.
///
/// The handle is tied to this sandbox: once that is destroyed its calls fail, even if the key
/// has been acquired again. Dropping the handle leaves the sandbox as it is.
#[derive(Clone, Debug)]
pub struct Sandbox {
    pub(crate) connection: Arc<Connection>,
    reference: v1::SandboxRef,
}

impl Sandbox {
    pub(crate) fn new(connection: Arc<Connection>, sandbox: Option<v1::Sandbox>) -> Result<Self> {
        let v1::Sandbox { key, id, .. } = sandbox.ok_or_else(|| Error::malformed("sandbox"))?;
        Ok(Self { connection, reference: v1::SandboxRef { key, id } })
    }

    pub(crate) fn reference(&self) -> Option<v1::SandboxRef> {
        Some(self.reference.clone())
    }

    /// The key that it was acquired with.
    pub fn key(&self) -> &str {
        &self.reference.key
    }

    /// Its opaque id, which is never reused.
    pub fn id(&self) -> &str {
        &self.reference.id
    }

    /// Describes it as it is now, without waking it.
    pub async fn info(&self) -> Result<SandboxInfo> {
        let reply = call!(self.connection, sandboxes.get(v1::GetRequest { sandbox: self.reference() }))?;
        reply.sandbox.map(SandboxInfo::from_wire).ok_or_else(|| Error::malformed("sandbox"))
    }

    /// Ends every process and keeps the files.
    pub async fn stop(&self) -> Result<()> {
        call!(self.connection, sandboxes.stop(v1::StopRequest { sandbox: self.reference() })).map(drop)
    }

    /// Removes it and its files for good. It succeeds if that has happened already.
    pub async fn destroy(&self) -> Result<()> {
        match call!(self.connection, sandboxes.destroy(v1::DestroyRequest { sandbox: self.reference() })) {
            Err(error) if error.kind() != ErrorKind::SandboxNotFound => Err(error),
            _ => Ok(()),
        }
    }
}

/// What the service knows about a sandbox.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SandboxInfo {
    /// The caller's name for it.
    pub key: String,
    /// Opaque, and never reused.
    pub id: String,
    /// Where it is in its life.
    pub state: SandboxState,
    /// The template that it was made from.
    pub template: String,
    /// When it was first acquired.
    pub created_at: SystemTime,
}

impl SandboxInfo {
    pub(crate) fn from_wire(sandbox: v1::Sandbox) -> Self {
        let state = match sandbox.state() {
            v1::SandboxState::Unspecified => SandboxState::Unknown,
            v1::SandboxState::Creating => SandboxState::Creating,
            v1::SandboxState::Running => SandboxState::Running,
            v1::SandboxState::Stopping => SandboxState::Stopping,
            v1::SandboxState::Stopped => SandboxState::Stopped,
            v1::SandboxState::Starting => SandboxState::Starting,
            v1::SandboxState::Destroying => SandboxState::Destroying,
        };
        let created_at = system_time(sandbox.created_at).unwrap_or(SystemTime::UNIX_EPOCH);
        Self { key: sandbox.key, id: sandbox.id, state, template: sandbox.template, created_at }
    }
}

/// The states of a sandbox. `Display` gives the name in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SandboxState {
    /// Being made for the first time.
    Creating,
    /// Ready for calls.
    Running,
    /// Its processes are being ended.
    Stopping,
    /// Only its files remain.
    Stopped,
    /// Waking from a stop.
    Starting,
    /// Being removed.
    Destroying,
    /// A state that is newer than this client.
    Unknown,
}

impl fmt::Display for SandboxState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&format!("{self:?}").to_lowercase())
    }
}

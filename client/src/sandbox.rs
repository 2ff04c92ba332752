//! A handle to one sandbox, and its lifecycle.

use std::{sync::Arc, time::Duration};

use berth_proto::v1;

use crate::{
    Error, ErrorKind, Result, SandboxInfo,
    connection::{Connection, call},
    wire::{or_workspace, wire_duration},
};

/// One user's sandbox. Process and file calls wake it if it is paused or stopped.
///
/// The handle is tied to this sandbox: once that is destroyed its calls fail, even if the key
/// has been acquired again. Dropping the handle leaves the sandbox as it is.
#[derive(Clone, Debug)]
pub struct Sandbox {
    pub(crate) connection: Arc<Connection>,
    reference: v1::SandboxRef,
    workdir: String,
    /// The user that its calls act as. It is empty for the sandbox's own.
    pub(crate) user: String,
}

impl Sandbox {
    pub(crate) fn new(connection: Arc<Connection>, sandbox: Option<v1::Sandbox>) -> Result<Self> {
        let v1::Sandbox { key, id, workdir, .. } = sandbox.ok_or_else(|| Error::malformed("sandbox"))?;
        Ok(Self {
            connection,
            reference: v1::SandboxRef { key, id },
            workdir: or_workspace(workdir),
            user: String::new(),
        })
    }

    pub(crate) fn reference(&self) -> Option<v1::SandboxRef> {
        Some(self.reference.clone())
    }

    /// Returns the key that it was acquired with.
    pub fn key(&self) -> &str {
        &self.reference.key
    }

    /// Returns its opaque id, which is never reused.
    pub fn id(&self) -> &str {
        &self.reference.id
    }

    /// Returns the folder in which commands start, as it was when this handle was made.
    pub fn workdir(&self) -> &str {
        &self.workdir
    }

    /// Returns a handle whose commands and file calls act as `user`, which is a name or a uid. Any but the
    /// sandbox's own user needs a template with `sudo` or `root`.
    pub fn as_user(&self, user: impl Into<String>) -> Self {
        Self { user: user.into(), ..self.clone() }
    }

    /// Describes it as it is now, without waking it.
    pub async fn info(&self) -> Result<SandboxInfo> {
        let reply = call!(self.connection, sandboxes.get(v1::GetRequest { sandbox: self.reference() }))?;
        SandboxInfo::of(reply.sandbox)
    }

    /// Schedules its destruction for `lifetime` from now. `None` means the template's lifetime, or else
    /// never.
    pub async fn renew(&self, lifetime: Option<Duration>) -> Result<SandboxInfo> {
        let request = v1::RenewRequest { sandbox: self.reference(), lifetime: lifetime.map(wire_duration) };
        SandboxInfo::of(call!(self.connection, sandboxes.renew(request))?.sandbox)
    }

    /// Wakes it, and keeps it from pausing or stopping for up to 24 hours. Zero ends an earlier request.
    pub async fn keep_awake(&self, duration: Duration) -> Result<()> {
        let request = v1::KeepAwakeRequest {
            sandbox: self.reference(),
            duration: Some(wire_duration(duration)),
            then_pause: false,
        };
        call!(self.connection, sandboxes.keep_awake(request)).map(drop)
    }

    /// Sets each label that has a value, and removes each that has `None`.
    pub async fn set_labels<T: Into<String>>(
        &self,
        labels: impl IntoIterator<Item = (T, Option<T>)>,
    ) -> Result<SandboxInfo> {
        let mut request = v1::SetLabelsRequest { sandbox: self.reference(), ..Default::default() };
        for (name, value) in labels {
            match value {
                Some(value) => drop(request.labels.insert(name.into(), value.into())),
                None => request.remove.push(name.into()),
            }
        }
        SandboxInfo::of(call!(self.connection, sandboxes.set_labels(request))?.sandbox)
    }

    /// Freezes every process, running commands too, until the next process or file call. On Kubernetes, which
    /// cannot pause, it stops the sandbox.
    pub async fn pause(&self) -> Result<SandboxInfo> {
        let request = v1::PauseRequest { sandbox: self.reference(), end_processes: false };
        SandboxInfo::of(call!(self.connection, sandboxes.pause(request))?.sandbox)
    }

    /// Ends every process and keeps the files.
    pub async fn stop(&self) -> Result<()> {
        call!(self.connection, sandboxes.stop(v1::StopRequest { sandbox: self.reference() })).map(drop)
    }

    /// After [`ErrorKind::StorageLost`], gives it a fresh start with no files. If it has lost nothing, this
    /// returns false and leaves its files as they are.
    pub async fn reset(&self) -> Result<bool> {
        let request = v1::ResetRequest { sandbox: self.reference() };
        let reply = call!(self.connection, sandboxes.reset(request))?;
        Ok(reply.was_lost)
    }

    /// Removes it and its files for good. It succeeds if that has happened already.
    pub async fn destroy(&self) -> Result<()> {
        match call!(self.connection, sandboxes.destroy(v1::DestroyRequest { sandbox: self.reference() })) {
            Err(error) if error.kind() != ErrorKind::SandboxNotFound => Err(error),
            _ => Ok(()),
        }
    }
}

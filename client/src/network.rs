//! The ways out of and into a sandbox: allowed hosts, secrets, ports and preview URLs.

use std::time::{Duration, SystemTime};

use berth_proto::v1;
use futures_util::{StreamExt, stream};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::mpsc,
};
use tonic::Streaming;

use crate::{
    Client, Error, Result, Sandbox, SandboxInfo,
    connection::{call, list_all},
    retry::Retry,
    wire::{required_time, unless_empty, wire_duration},
};

impl Sandbox {
    /// Narrows the hosts that it may reach to these, and cuts its connections to others.
    pub async fn set_allow(&self, hosts: impl IntoIterator<Item = impl Into<String>>) -> Result<SandboxInfo> {
        self.replace_allow(Some(allow_list(hosts))).await
    }

    /// Lets it reach all that its template allows again.
    pub async fn reset_allow(&self) -> Result<SandboxInfo> {
        self.replace_allow(None).await
    }

    async fn replace_allow(&self, allow: Option<v1::AllowList>) -> Result<SandboxInfo> {
        let request = v1::SetAllowRequest { sandbox: self.reference(), allow };
        SandboxInfo::of(call!(self.connection, network.set_allow(request))?.sandbox)
    }

    /// Connects to a port on its loopback. It stays awake while the connection is open.
    pub async fn connect(&self, port: u16) -> Result<Tunnel> {
        let mut retry = Retry::default();
        loop {
            let (requests, mut queued) = mpsc::channel(1);
            let first =
                v1::ForwardRequest { sandbox: self.reference(), port: port.into(), ..Default::default() };
            let messages =
                stream::iter([first]).chain(stream::poll_fn(move |context| queued.poll_recv(context)));
            match self.connection.once(self.connection.network().forward(messages)).await {
                Ok(replies) => return Ok(Tunnel { sandbox: self.clone(), requests, replies }),
                Err(error) => retry.pause(&self.connection, error).await?,
            }
        }
    }

    /// Makes a URL at which anyone who has it reaches the web server on `port`, for an hour by default.
    pub async fn preview(&self, port: u16, lifetime: Option<Duration>) -> Result<Preview> {
        let request = v1::CreatePreviewRequest {
            sandbox: self.reference(),
            port: port.into(),
            lifetime: lifetime.map(wire_duration),
        };
        let v1::CreatePreviewResponse { id, url, expires_at } =
            call!(self.connection, network.create_preview(request))?;
        Ok(Preview { id, url, expires_at: required_time(expires_at) })
    }

    /// Ends one preview URL, or all. Returns how many there were.
    pub async fn revoke_previews(&self, id: Option<&str>) -> Result<u32> {
        let request =
            v1::RevokePreviewsRequest { sandbox: self.reference(), id: id.unwrap_or_default().into() };
        Ok(call!(self.connection, network.revoke_previews(request))?.revoked)
    }
}

pub(crate) fn allow_list(hosts: impl IntoIterator<Item = impl Into<String>>) -> v1::AllowList {
    v1::AllowList { hosts: hosts.into_iter().map(Into::into).collect() }
}

/// A TCP connection to a port of a sandbox. Dropping it cuts the connection.
#[derive(Debug)]
pub struct Tunnel {
    sandbox: Sandbox,
    requests: mpsc::Sender<v1::ForwardRequest>,
    replies: Streaming<v1::ForwardResponse>,
}

impl Tunnel {
    /// Joins it to `local`, such as a socket or one end of [`tokio::io::duplex`], until both
    /// directions are closed. Unlike other calls, it is not resumed after a cut.
    pub async fn carry(self, local: impl AsyncRead + AsyncWrite) -> Result<()> {
        let carried = berth_proto::tunnel::carry(local, self.requests, self.replies).await;
        carried.map_err(|status| self.sandbox.connection.error(&status))
    }
}

/// A preview URL.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Preview {
    /// The id that [`Sandbox::revoke_previews`] takes.
    pub id: String,
    /// The URL. It is a credential, and the service does not show it again.
    pub url: String,
    /// When it stops working.
    pub expires_at: SystemTime,
}

impl Client {
    /// Makes or replaces a secret.
    pub async fn set_secret(&self, secret: NewSecret) -> Result<Secret> {
        let NewSecret { mut request, key } = secret;
        request.secret.get_or_insert_default().key = scope(key.as_deref())?;
        let reply = call!(self.connection, network.set_secret(request))?;
        reply.secret.map(Secret::from_wire).ok_or_else(|| Error::malformed("secret"))
    }

    /// Returns the tenant's secrets, without their values.
    pub async fn secrets(&self) -> Result<Vec<Secret>> {
        let request = v1::ListSecretsRequest::default();
        let secrets = list_all!(self.connection, network.list_secrets(request).secrets);
        Ok(secrets.map(Secret::from_wire).collect())
    }

    /// Removes the tenant's secret of this name, or one key's. Says whether there was one.
    pub async fn delete_secret(&self, name: &str, key: Option<&str>) -> Result<bool> {
        let request = v1::DeleteSecretRequest { name: name.into(), key: scope(key)? };
        Ok(call!(self.connection, network.delete_secret(request))?.existed)
    }
}

/// Refuses an empty key. On the wire that means the whole tenant, and an unset variable must not widen a
/// secret so.
fn scope(key: Option<&str>) -> Result<String> {
    if key == Some("") {
        let message = "the secret's key is empty; name one, or give none for the whole tenant";
        return Err(Error::new(crate::ErrorKind::InvalidKey, message));
    }
    Ok(key.unwrap_or_default().into())
}

/// A value that the service puts into HTTPS requests to one host, in the place of a placeholder.
#[derive(Clone)]
#[must_use]
pub struct NewSecret {
    request: v1::SetSecretRequest,
    key: Option<String>,
}

impl NewSecret {
    /// Makes a secret whose placeholder sandboxes get in the variable `name`. `host` may have a port.
    pub fn new(name: impl Into<String>, value: impl Into<String>, host: impl Into<String>) -> Self {
        let secret = v1::Secret { name: name.into(), host: host.into(), ..Default::default() };
        Self { request: v1::SetSecretRequest { secret: Some(secret), value: value.into() }, key: None }
    }

    /// Sets the header in which it is replaced. The default is `Authorization`.
    pub fn header(mut self, name: impl Into<String>) -> Self {
        self.request.secret.get_or_insert_default().header = name.into();
        self
    }

    /// Gives it to this key's sandbox alone, and not to all of the tenant's.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.key = Some(key.into());
        self
    }
}

/// A stored secret, without its value.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Secret {
    /// The variable that holds the placeholder.
    pub name: String,
    /// The one key that has it, if not all.
    pub key: Option<String>,
    /// The host to which it is sent, with its port.
    pub host: String,
    /// The name of the header in which it is replaced, in lower case.
    pub header: String,
    /// What the sandbox sees.
    pub placeholder: String,
    /// When its value was given.
    pub updated_at: SystemTime,
    /// Why it cannot be used, if it cannot.
    pub problem: Option<String>,
}

impl Secret {
    fn from_wire(
        v1::Secret { name, key, host, header, placeholder, updated_at, problem }: v1::Secret,
    ) -> Self {
        Self {
            name,
            key: unless_empty(key),
            host,
            header,
            placeholder,
            updated_at: required_time(updated_at),
            problem: unless_empty(problem),
        }
    }
}

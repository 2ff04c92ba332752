//! Finds the engine that the `docker` command would use, so that images and sandboxes are on the same one.

use std::{env, fmt, path::PathBuf};

use bollard::{API_DEFAULT_VERSION, Docker, context, errors::Error};
use sha2::{Digest, Sha256};

use crate::runtime::{Result, RuntimeError};

const DEFAULT_HOST: &str = "unix:///var/run/docker.sock";

pub(super) struct Endpoint {
    host: String,
    /// The Docker context that names the host, unless that is the default one.
    context: Option<String>,
}

impl Endpoint {
    pub(super) fn find() -> Result<Self> {
        if let Some(host) = env::var("DOCKER_HOST").ok().filter(|host| !host.is_empty()) {
            return Ok(Self { host, context: None });
        }
        let context = context::current_context_name().filter(|name| name != "default");
        let name = context.as_deref().unwrap_or_default();
        let host = context::host_for_context(name, DEFAULT_HOST).map_err(|_| {
            RuntimeError::Unavailable(format!(
                "there is no Docker context {name:?}; choose one that `docker context ls` lists, \
                 with `docker context use` or DOCKER_CONTEXT"
            ))
        })?;
        Ok(Self { host, context })
    }

    /// Whether this is the usual socket of this machine's own engine.
    pub(super) fn is_usual(&self) -> bool {
        self.host == DEFAULT_HOST
    }

    /// Returns the pid of the process that listens on the engine's socket, if that is on this machine.
    pub(super) async fn server_pid(&self) -> Option<i32> {
        let socket = tokio::net::UnixStream::connect(self.host.strip_prefix("unix://")?).await.ok()?;
        socket.peer_cred().ok()?.pid()
    }

    /// Connects, and agrees on the newest version of the API that both sides speak.
    pub(super) async fn connect(&self) -> Result<Docker, Error> {
        let api = match self.certificates() {
            Some(folder) => {
                let [key, certificate, authority] =
                    ["key.pem", "cert.pem", "ca.pem"].map(|name| folder.join(name));
                let seconds = super::engine::CALL_TIMEOUT.as_secs();
                Docker::connect_with_ssl(
                    &self.host,
                    &key,
                    &certificate,
                    &authority,
                    seconds,
                    API_DEFAULT_VERSION,
                )
            }
            None => Docker::connect_with_host(&self.host),
        };
        api?.negotiate_version().await
    }

    /// Returns the folder in which the `docker` command keeps the context's TLS files, if it has any.
    fn certificates(&self) -> Option<PathBuf> {
        let name = self.context.as_ref().filter(|_| self.host.starts_with("tcp://"))?;
        let chosen = env::var_os("DOCKER_CONFIG").filter(|folder| !folder.is_empty());
        let config = chosen.map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".docker")))?;
        let folder = config.join("contexts/tls").join(hex::encode(Sha256::digest(name))).join("docker");
        folder.is_dir().then_some(folder)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.context {
            Some(name) => write!(formatter, "{} of the context {name:?}", self.host),
            None => formatter.write_str(&self.host),
        }
    }
}

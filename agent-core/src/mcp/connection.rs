//! Opens and closes one session with an MCP server. Over stdio, a session is a process.

use std::{
    error::Error,
    os::unix::process::CommandExt,
    process::{Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use rmcp::{
    RoleClient,
    model::ProtocolVersion,
    service::{ClientInitializeError, ClientLifecycleMode, ClientServiceExt, RunningService, ServiceError},
    transport::{
        StreamableHttpClientTransport,
        streamable_http_client::{StreamableHttpClientTransportConfig, StreamableHttpError},
    },
};
use tokio::{
    io::AsyncReadExt,
    process::{ChildStderr, ChildStdin, ChildStdout},
    time::timeout,
};

use super::{Address, McpServer, identity::HttpClient, program::Program};
use crate::{
    model::{header_map, http_client},
    shared::Handle,
};

pub(super) const START_TIMEOUT: Duration = Duration::from_secs(60);
/// How long an HTTP server has to delete a session.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
const LOG_BYTES: usize = 1000;
/// The server gets no other variables of ours, since those hold keys and tokens.
const INHERITED: [&str; 8] = ["PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "TERM", "TMPDIR"];

type HttpError = StreamableHttpError<reqwest::Error>;
/// The end of what a program wrote to stderr.
type Log = Handle<Vec<u8>>;

/// Why a session did not start.
pub(super) struct Failure {
    pub(super) cause: String,
    /// Whether the server may only be down for now.
    pub(super) is_down: bool,
    /// Whether it answered, so that it may take another version of the protocol.
    has_answered: bool,
}

impl<T: Into<String>> From<T> for Failure {
    fn from(cause: T) -> Self {
        Self { cause: cause.into(), is_down: false, has_answered: false }
    }
}

/// Dropping it ends the session.
pub(super) struct Connection {
    pub(super) service: RunningService<RoleClient, ()>,
    program: Option<Program>,
    log: Log,
    http_sessions: Arc<AtomicU32>,
}

impl Connection {
    /// The handshake is tried first, since only the versions that have one have sessions, which keep users apart.
    pub(super) async fn open(server: &McpServer) -> Result<Self, Failure> {
        let discover = || ClientLifecycleMode::Discover { preferred_versions: vec![ProtocolVersion::LATEST] };
        if server.lacks_handshake.load(Ordering::Relaxed) {
            return Self::open_by(server, discover()).await;
        }
        match Self::open_by(server, ClientLifecycleMode::Initialize).await {
            Err(refusal) if refusal.has_answered => {
                let connection = Self::open_by(server, discover()).await.map_err(|_| refusal)?;
                server.lacks_handshake.store(true, Ordering::Relaxed);
                Ok(connection)
            }
            opened => opened,
        }
    }

    async fn open_by(server: &McpServer, lifecycle: ClientLifecycleMode) -> Result<Self, Failure> {
        let log = Log::default();
        let is_down = matches!(server.address, Address::Url(_));
        let started = timeout(START_TIMEOUT, server.start(lifecycle, log.clone())).await;
        let started = started
            .unwrap_or_else(|_| Err(Failure { is_down, ..format!("no answer in {START_TIMEOUT:?}").into() }));
        started.map_err(|failure| Failure { cause: failure.cause + &stderr_note(&log), ..failure })
    }

    pub(super) fn is_closed(&self) -> bool {
        self.service.is_transport_closed()
    }

    /// This changes when an HTTP server has lost the session, and a new one has taken its place.
    pub(super) fn session_number(&self) -> u32 {
        self.http_sessions.load(Ordering::Relaxed)
    }

    pub(super) fn stderr_note(&self) -> String {
        stderr_note(&self.log)
    }

    /// Deletes an HTTP session, or closes a program's input and gives it a moment to exit.
    pub(super) async fn close(mut self) {
        let _ = timeout(CLOSE_TIMEOUT, self.service.close()).await;
        if let Some(program) = self.program {
            program.end().await;
        }
    }
}

impl McpServer {
    /// Puts an error of the MCP library in words. Its own text names Rust's types, and may quote the whole URL.
    pub(super) fn explain(&self, error: &(dyn Error + 'static)) -> String {
        let transport = match (error.downcast_ref(), error.downcast_ref()) {
            (Some(ClientInitializeError::TransportError { error, .. }), _)
            | (_, Some(ServiceError::TransportSend(error))) => error,
            (Some(ClientInitializeError::JsonRpcError(refusal)), _)
            | (_, Some(ServiceError::McpError(refusal))) => {
                return format!("it answered: {:.500}", refusal.message);
            }
            (Some(ClientInitializeError::ConnectionClosed(_)), _)
            | (_, Some(ServiceError::TransportClosed)) => {
                return "it closed the connection".into();
            }
            (Some(ClientInitializeError::NoCompatibleProtocolVersion { .. }), _) => {
                return "it speaks no version of MCP that Berth does".into();
            }
            _ => return "its answer is not what MCP says".into(),
        };
        let words = match transport.error.downcast_ref() {
            Some(HttpError::Client(failure)) => {
                let cause =
                    std::iter::successors(Some(failure as &dyn Error), |&cause| cause.source()).last();
                format!("the request failed: {}", cause.map(ToString::to_string).unwrap_or_default())
            }
            Some(HttpError::UnexpectedContentType(kind)) => {
                let kind = kind.as_deref().unwrap_or("content of no type");
                format!("it sent {kind:.100}, which is not MCP; check its URL, which often ends in /mcp")
            }
            _ => format!("{:.500}", transport.error.to_string()),
        };
        match &self.address {
            Address::Url(url) => reqwest::Url::parse(url)
                .map_or(words.clone(), |url| words.replace(url.as_str(), &self.name())),
            Address::Program(..) => words,
        }
    }

    fn failure_of(&self, error: &ClientInitializeError) -> Failure {
        let cause = self.explain(error);
        let is_down = match error {
            ClientInitializeError::TransportError { error, .. } => {
                matches!(error.error.downcast_ref(), Some(HttpError::Client(_))) || cause.contains("HTTP 5")
            }
            _ => false,
        };
        let has_answered = !is_down && !matches!(error, ClientInitializeError::ConnectionClosed(_));
        Failure { cause, is_down, has_answered }
    }

    async fn start(&self, lifecycle: ClientLifecycleMode, log: Log) -> Result<Connection, Failure> {
        let http_sessions = Arc::<AtomicU32>::default();
        let (service, program) = match &self.address {
            Address::Url(url) => {
                let parsed = url.parse().map_err(|_| "its URL is not like https://HOST/mcp")?;
                let headers = header_map(&self.headers).map_err(|error| error.to_string())?;
                let client = http_client(&parsed)
                    .default_headers(headers)
                    .build()
                    .map_err(|error| error.to_string())?;
                let config = StreamableHttpClientTransportConfig::with_uri(url.as_str());
                let client = HttpClient {
                    client,
                    has_identity_headers: self.has_identity_headers,
                    sessions: http_sessions.clone(),
                };
                let transport = StreamableHttpClientTransport::with_client(client, config);
                (
                    ().serve_with_lifecycle(transport, lifecycle)
                        .await
                        .map_err(|error| self.failure_of(&error))?,
                    None,
                )
            }
            Address::Program(program, args) => {
                let mut command = Command::new(program);
                command.args(args).env_clear();
                command
                    .envs(INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?))))
                    .envs(self.env.clone());
                if let Some(folder) = &self.folder {
                    command.current_dir(folder);
                }
                // In a group of its own, it outlives a Ctrl-C that only cancels one run.
                command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
                let mut child = command
                    .spawn()
                    .map_err(|cause| format!("it did not start ({cause}); check its command"))?;
                let pipes = (
                    child.stdout.take().map(ChildStdout::from_std),
                    child.stdin.take().map(ChildStdin::from_std),
                    child.stderr.take().map(ChildStderr::from_std),
                );
                let program = Program::new(child);
                let (Some(Ok(stdout)), Some(Ok(stdin)), Some(Ok(stderr))) = pipes else {
                    return Err("it has no pipes".into());
                };
                let logging = tokio::spawn(keep_tail(stderr, log.clone()));
                match ().serve_with_lifecycle((stdout, stdin), lifecycle).await {
                    Ok(service) => (service, Some(program)),
                    Err(cause) => {
                        let _ = timeout(Duration::from_secs(1), logging).await;
                        return Err(self.failure_of(&cause));
                    }
                }
            }
        };
        Ok(Connection { service, program, log, http_sessions })
    }
}

async fn keep_tail(mut stderr: ChildStderr, log: Log) {
    let mut buffer = [0; 4096];
    while let Ok(count @ 1..) = stderr.read(&mut buffer).await {
        let mut log = log.lock();
        log.extend_from_slice(&buffer[..count]);
        let excess = log.len().saturating_sub(LOG_BYTES);
        log.drain(..excess);
    }
}

fn stderr_note(log: &Log) -> String {
    match String::from_utf8_lossy(&log.lock()).trim() {
        "" => String::new(),
        words => format!("; it last wrote: {words}"),
    }
}

//! The tools of an MCP server, over stdio or Streamable HTTP.

mod connection;
mod identity;
mod pool;
mod program;
mod tool;

use std::{
    ffi::OsString,
    path::PathBuf,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use tokio::time::timeout;

pub use self::pool::McpSessions;
use self::{
    connection::{Connection, START_TIMEOUT},
    pool::Pool,
    tool::McpTool,
};
use crate::{Error, ErrorKind, Result, Tool};

/// A process takes tens of megabytes of this machine, and an HTTP session only a connection.
const MAX_PROCESSES: usize = 64;
const MAX_HTTP_SESSIONS: usize = 512;

/// How to reach an MCP server.
///
/// Each [`User`](crate::User) in a run's context gets a session of their own, which over stdio is a
/// process. Without a user, each thread or state gets one. A session starts with its first call.
#[derive(Clone)]
#[must_use]
pub struct McpServer {
    address: Address,
    env: Vec<(String, String)>,
    folder: Option<PathBuf>,
    headers: Vec<(String, String)>,
    prefix: String,
    timeout: Duration,
    is_shared: bool,
    is_anonymous: bool,
    has_identity_headers: bool,
    may_fetch_files: bool,
    idle_timeout: Duration,
    max_sessions: usize,
    max_sessions_per_tenant: usize,
    /// Whether it has turned out to speak only the versions that have no handshake.
    lacks_handshake: Arc<AtomicBool>,
}

#[derive(Clone)]
enum Address {
    Program(OsString, Vec<OsString>),
    Url(String),
}

impl McpServer {
    /// A program to start. It runs on this machine, not in a sandbox, and ends when its tools are dropped.
    pub fn stdio(program: impl Into<OsString>, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self::at(Address::Program(program.into(), args.into_iter().map(Into::into).collect()))
    }

    /// A server that speaks Streamable HTTP.
    pub fn http(url: impl Into<String>) -> Self {
        Self::at(Address::Url(url.into()))
    }

    fn at(address: Address) -> Self {
        let max_sessions = match address {
            Address::Program(..) => MAX_PROCESSES,
            Address::Url(_) => MAX_HTTP_SESSIONS,
        };
        Self {
            address,
            env: Vec::new(),
            folder: None,
            headers: Vec::new(),
            prefix: String::new(),
            timeout: Duration::from_mins(5),
            is_shared: false,
            is_anonymous: false,
            has_identity_headers: false,
            may_fetch_files: false,
            idle_timeout: Duration::from_mins(30),
            max_sessions,
            max_sessions_per_tenant: max_sessions / 2,
            lacks_handshake: Arc::default(),
        }
    }

    /// Sets a variable for the program, which otherwise gets only `PATH`, `HOME` and the like.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// The folder in which the program starts.
    pub fn current_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.folder = Some(folder.into());
        self
    }

    /// Adds a header to every HTTP request.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// Tells the server nothing of the tenant, the user, the thread or their context.
    pub fn anonymous(mut self) -> Self {
        self.is_anonymous = true;
        self
    }

    /// Repeats in each call's HTTP headers what its `_meta` says of the caller.
    pub fn identity_headers(mut self) -> Self {
        self.has_identity_headers = true;
        self
    }

    /// In an [`AgentService`](crate::AgentService), lets the server fetch the user's files while a call is open.
    pub fn files(mut self) -> Self {
        self.may_fetch_files = true;
        self
    }

    /// Puts this before each tool's name.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefix = prefix.into();
        self
    }

    /// The limit on one call. The default is 5 minutes.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Gives all users one session, which never ends for being idle. Whatever the server keeps of one
    /// user's calls, the others may see.
    pub fn shared(mut self) -> Self {
        self.is_shared = true;
        self
    }

    /// Ends a session that has had no call for this long. The default is 30 minutes.
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.idle_timeout = timeout;
        self
    }

    /// The most sessions at once: by default 64 over stdio, and 512 over HTTP. At the limit an idle one
    /// is ended, and if none is idle the call is refused.
    pub fn max_sessions(mut self, count: usize) -> Self {
        self.max_sessions = count;
        self
    }

    /// Like [`Self::max_sessions`], for the users of one tenant: by default 32 over stdio, and 256 over HTTP.
    pub fn max_sessions_per_tenant(mut self, count: usize) -> Self {
        self.max_sessions_per_tenant = count;
        self
    }

    /// Connects, and returns the server's tools in order of name. Those that it marks as read-only
    /// or idempotent are safe to repeat.
    pub async fn connect(self) -> Result<Vec<Arc<dyn Tool>>> {
        let unusable = |cause| Error::config(format!("cannot use the MCP server {}: {cause}", self.name()));
        if self.max_sessions == 0 || self.max_sessions_per_tenant == 0 || self.idle_timeout.is_zero() {
            let cause = "`max_sessions`, `max_sessions_per_tenant` and `idle_timeout` must be more than zero";
            return Err(unusable(cause.to_owned()));
        }
        let connection = Connection::open(&self).await.map_err(|failure| {
            let kind = if failure.is_down { ErrorKind::BackendUnavailable } else { ErrorKind::Config };
            Error::new(kind, unusable(failure.cause).to_string())
        })?;
        // The tools are listed once, before any user's call, so no user's state can show in the list.
        let listed = match timeout(START_TIMEOUT, connection.service.list_all_tools()).await {
            Ok(listed) => {
                listed.map_err(|cause| format!("it did not list its tools ({})", self.explain(&cause)))
            }
            Err(_) => Err(format!("no answer in {START_TIMEOUT:?}")),
        };
        let mut tools = listed.map_err(|cause| unusable(cause + &connection.stderr_note()))?;
        // The same order in every process, or a resumed thread would miss its cache.
        tools.sort_by(|a, b| a.name.cmp(&b.name));
        // No two tools of an agent have one name, so the first can stand for the server.
        let server_key =
            tools.first().map(|tool| format!("{}{}", self.prefix, tool.name)).unwrap_or_default();
        let pool = Pool::start(self, connection);
        let wrap = |tool| Arc::new(McpTool::new(tool, server_key.clone(), pool.clone())) as Arc<dyn Tool>;
        Ok(tools.into_iter().map(wrap).collect())
    }

    /// Names the server in messages. It leaves out arguments, password and query, which may hold secrets.
    fn name(&self) -> String {
        match &self.address {
            Address::Program(program, _) => format!("{program:?}"),
            Address::Url(url) => reqwest::Url::parse(url)
                .map_or("given".into(), |url| url.origin().ascii_serialization() + url.path()),
        }
    }
}

//! Opens and closes one session with an MCP server. Over stdio, a session is a process.

use std::{process::Stdio, time::Duration};

use rmcp::{
    RoleClient, ServiceExt,
    service::RunningService,
    transport::{StreamableHttpClientTransport, streamable_http_client::StreamableHttpClientTransportConfig},
};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::AsyncReadExt,
    process::{Child, ChildStderr, Command},
    time::timeout,
};

use super::{Address, McpServer};
use crate::{
    model::{header_map, http_client},
    shared::Handle,
};

pub(super) const START_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a server has to end by itself.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
const LOG_BYTES: usize = 1000;
/// The server gets no other variables of ours, since those hold keys and tokens.
const INHERITED: [&str; 8] = ["PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "TERM", "TMPDIR"];

/// The end of what a program wrote to stderr.
type Log = Handle<Vec<u8>>;

/// Dropping it ends the session at once.
pub(super) struct Connection {
    pub(super) service: RunningService<RoleClient, ()>,
    program: Option<Program>,
    log: Log,
}

impl Connection {
    pub(super) async fn open(server: &McpServer) -> Result<Self, String> {
        let log = Log::default();
        let started = timeout(START_TIMEOUT, server.start(log.clone())).await;
        let started = started.unwrap_or_else(|_| Err(format!("no answer in {START_TIMEOUT:?}")));
        started.map_err(|cause| cause + &stderr_note(&log))
    }

    pub(super) fn is_closed(&self) -> bool {
        self.service.is_transport_closed()
    }

    pub(super) fn stderr_note(&self) -> String {
        stderr_note(&self.log)
    }

    /// Deletes an HTTP session, or closes a program's input and gives it a moment to exit.
    pub(super) async fn close(mut self) {
        let closing = async {
            let _ = self.service.close().await;
            if let Some(program) = &mut self.program {
                let _ = program.child.wait().await;
            }
        };
        let _ = timeout(CLOSE_TIMEOUT, closing).await;
    }
}

/// Dropping it kills its whole group, since a launcher such as `npx` runs the server as its child.
struct Program {
    child: Child,
    group: Option<Pid>,
}

impl Program {
    fn new(child: Child) -> Self {
        let group = child.id().and_then(|id| Pid::from_raw(id as i32));
        Self { child, group }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        if let Some(group) = self.group {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

impl McpServer {
    async fn start(&self, log: Log) -> Result<Connection, String> {
        let (service, program) = match &self.address {
            Address::Url(url) => {
                let parsed = url.parse().map_err(|_| "its URL is not like https://HOST/mcp")?;
                let headers = header_map(&self.headers).map_err(|error| error.to_string())?;
                let client = http_client(&parsed)
                    .default_headers(headers)
                    .build()
                    .map_err(|error| error.to_string())?;
                let config = StreamableHttpClientTransportConfig::with_uri(url.as_str());
                let service = ().serve(StreamableHttpClientTransport::with_client(client, config)).await;
                (service.map_err(|cause| cause.to_string().replace(parsed.as_str(), &self.name()))?, None)
            }
            Address::Program(program, args) => {
                let mut command = Command::new(program);
                command.args(args).env_clear().kill_on_drop(true);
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
                let (Some(stdout), Some(stdin), Some(stderr)) =
                    (child.stdout.take(), child.stdin.take(), child.stderr.take())
                else {
                    return Err("it has no pipes".into());
                };
                let program = Program::new(child);
                let logging = tokio::spawn(keep_tail(stderr, log.clone()));
                match ().serve((stdout, stdin)).await {
                    Ok(service) => (service, Some(program)),
                    Err(cause) => {
                        let _ = timeout(Duration::from_secs(1), logging).await;
                        return Err(cause.to_string());
                    }
                }
            }
        };
        Ok(Connection { service, program, log })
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

//! The tools of an MCP server, over stdio or Streamable HTTP.

use std::{ffi::OsString, path::PathBuf, process::Stdio, sync::Arc, time::Duration};

use async_trait::async_trait;
use rmcp::{
    RoleClient, ServiceExt,
    model::{CallToolRequestParams, CallToolResult, ContentBlock, ResourceContents},
    service::{RunningService, ServiceError},
    transport::{StreamableHttpClientTransport, streamable_http_client::StreamableHttpClientTransportConfig},
};
use serde_json::Value;
use tokio::{
    io::AsyncReadExt,
    process::{Child, ChildStderr, Command},
    time::timeout,
};

use crate::{
    Block, Context, Error, Invocation, Result, Tool, ToolCall, ToolError, ToolSpec,
    model::{header_map, http_client},
    shared::Handle,
    tools::{NAME_BYTES, Output, is_name_character},
};

const START_TIMEOUT: Duration = Duration::from_secs(60);
const LOG_BYTES: usize = 1000;
/// The server gets no other variables of ours, since those hold keys and tokens.
const INHERITED: [&str; 8] = ["PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "TERM", "TMPDIR"];
const IMAGE_TYPES: [&str; 4] = ["image/png", "image/jpeg", "image/gif", "image/webp"];

/// How to reach an MCP server.
#[derive(Clone)]
#[must_use]
pub struct McpServer {
    address: Address,
    env: Vec<(String, String)>,
    folder: Option<PathBuf>,
    headers: Vec<(String, String)>,
    prefix: String,
    timeout: Duration,
}

#[derive(Clone)]
enum Address {
    Program(OsString, Vec<OsString>),
    Url(String),
}

impl McpServer {
    /// A program to start. It runs on this machine, not in a sandbox, until its tools are dropped.
    pub fn stdio(program: impl Into<OsString>, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self::at(Address::Program(program.into(), args.into_iter().map(Into::into).collect()))
    }

    /// A server that speaks Streamable HTTP.
    pub fn http(url: impl Into<String>) -> Self {
        Self::at(Address::Url(url.into()))
    }

    fn at(address: Address) -> Self {
        let timeout = Duration::from_secs(300);
        Self { address, env: Vec::new(), folder: None, headers: Vec::new(), prefix: String::new(), timeout }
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

    /// Connects, and returns the server's tools in order of name. Those that it marks as read-only
    /// or idempotent are safe to repeat.
    pub async fn connect(self) -> Result<Vec<Arc<dyn Tool>>> {
        let log = Handle::default();
        let listing = async {
            let connection = self.open(log.clone()).await?;
            let tools = connection.service.list_all_tools().await.map_err(|cause| cause.to_string())?;
            Ok((Arc::new(connection), tools))
        };
        let listed =
            timeout(START_TIMEOUT, listing).await.unwrap_or(Err(format!("no answer in {START_TIMEOUT:?}")));
        let (connection, mut tools) = listed.map_err(|cause: String| {
            Error::config(format!("cannot use the MCP server {}: {cause}{}", self.name(), last_words(&log)))
        })?;
        // The same order in every process, or a resumed thread would miss its cache.
        tools.sort_by(|a, b| a.name.cmp(&b.name));
        let wrap = |tool: rmcp::model::Tool| {
            let name = self.prefix.chars().chain(tool.name.chars()).take(NAME_BYTES);
            let name: String = name.map(|c| if is_name_character(c) { c } else { '_' }).collect();
            let mut parameters = (*tool.input_schema).clone();
            parameters.shift_remove("$schema");
            parameters.insert("type".into(), "object".into());
            parameters.entry("properties").or_insert_with(|| Value::Object(Default::default()));
            let hints =
                tool.annotations.iter().flat_map(|hints| [hints.read_only_hint, hints.idempotent_hint]);
            Arc::new(McpTool {
                repeatable: hints.flatten().any(|hint| hint),
                spec: ToolSpec::new(name, tool.description.unwrap_or_default(), parameters.into()),
                own_name: tool.name.into(),
                connection: connection.clone(),
            }) as Arc<dyn Tool>
        };
        Ok(tools.into_iter().map(wrap).collect())
    }

    async fn open(&self, log: Handle<Vec<u8>>) -> Result<Connection, String> {
        let (service, child) = match &self.address {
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
                self.folder.as_ref().map(|folder| command.current_dir(folder));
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
                let logging = tokio::spawn(keep_tail(stderr, log.clone()));
                match ().serve((stdout, stdin)).await {
                    Ok(service) => (service, Some(child)),
                    Err(cause) => {
                        let _ = timeout(Duration::from_secs(1), logging).await;
                        return Err(cause.to_string());
                    }
                }
            }
        };
        Ok(Connection { service, _child: child, log, timeout: self.timeout })
    }

    /// Without arguments, password or query, which may hold secrets.
    fn name(&self) -> String {
        match &self.address {
            Address::Program(program, _) => format!("{program:?}"),
            Address::Url(url) => reqwest::Url::parse(url)
                .map_or("given".into(), |url| url.origin().ascii_serialization() + url.path()),
        }
    }
}

async fn keep_tail(mut stderr: ChildStderr, log: Handle<Vec<u8>>) {
    let mut buffer = [0; 4096];
    while let Ok(count @ 1..) = stderr.read(&mut buffer).await {
        let mut log = log.lock();
        log.extend_from_slice(&buffer[..count]);
        let excess = log.len().saturating_sub(LOG_BYTES);
        log.drain(..excess);
    }
}

fn last_words(log: &Handle<Vec<u8>>) -> String {
    match String::from_utf8_lossy(&log.lock()).trim() {
        "" => String::new(),
        words => format!("; it last wrote: {words}"),
    }
}

struct Connection {
    service: RunningService<RoleClient, ()>,
    _child: Option<Child>,
    log: Handle<Vec<u8>>,
    timeout: Duration,
}

struct McpTool {
    spec: ToolSpec,
    own_name: String,
    repeatable: bool,
    connection: Arc<Connection>,
}

#[async_trait]
impl Tool for McpTool {
    fn spec(&self) -> ToolSpec {
        self.spec.clone()
    }

    fn is_repeatable(&self, _: &ToolCall) -> bool {
        self.repeatable
    }

    async fn call(&self, invocation: &Invocation, context: &Context) -> Output {
        let Connection { service, log, timeout: limit, .. } = &*self.connection;
        let request =
            CallToolRequestParams::new(self.own_name.clone()).with_arguments(invocation.call.parse()?);
        let unknown = |cause: &str| {
            Err(ToolError::new(format!("the tool's server {cause}, so what the call did is unknown")))
        };
        match timeout(*limit, service.call_tool(request)).await {
            Ok(Ok(result)) => output(result),
            Ok(Err(ServiceError::McpError(refusal))) => Err(ToolError::new(refusal.message)),
            Ok(Err(_)) => {
                let name = &self.spec.name;
                context.emit(crate::Event::Warning(format!(
                    "the MCP server of {name} failed{}",
                    last_words(log)
                )));
                unknown("failed or went away")
            }
            Err(_) => unknown(&format!("gave no answer in {limit:?}")),
        }
    }
}

fn output(result: CallToolResult) -> Output {
    let mut blocks: Vec<_> = result.content.into_iter().map(block).collect();
    if blocks.is_empty() {
        blocks.push(Block::text(result.structured_content.map_or("Done".into(), |value| value.to_string())));
    }
    match result.is_error {
        Some(true) => Err(ToolError::new(crate::message::text_of(&blocks))),
        _ => Ok(blocks),
    }
}

fn block(content: ContentBlock) -> Block {
    match content {
        ContentBlock::Text(text) => return Block::text(text.text),
        ContentBlock::Image(image) if IMAGE_TYPES.contains(&image.mime_type.as_str()) => {
            return Block::Image { media_type: image.mime_type, base64: image.data };
        }
        ContentBlock::ResourceLink(link) => {
            return Block::text(format!("[Resource {}: {}]", link.name, link.uri));
        }
        ContentBlock::Resource(embedded) => {
            if let ResourceContents::TextResourceContents { uri, text, .. } = embedded.resource {
                return Block::text(format!("[Resource {uri}]\n{text}"));
            }
        }
        _ => {}
    }
    Block::text("[The result has binary content that cannot be shown.]")
}

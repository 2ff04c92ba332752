//! `berth mcp`: a sandbox's tools for any MCP client, over stdio.

use std::{process::ExitCode, sync::Arc};

use agent_core::{Block, Context, ToolCall, ToolSpec, Toolbox};
use anyhow::{Context as _, Result};
use berth_client::Acquire;
use rmcp::{
    ErrorData, RoleServer, ServerHandler, ServiceExt,
    model::{
        CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
        ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool, ToolAnnotations,
    },
    service::RequestContext,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{connect, interrupt::Interrupts};

const READ_ONLY: [&str; 4] = ["ls", "read_file", "glob", "grep"];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Whose sandbox; it is made if there is none
    key: String,
    /// The template for a new sandbox [default: default]
    #[arg(long, value_name = "NAME")]
    template: Option<String>,
}

struct Server {
    tools: Toolbox,
    calls: TaskTracker,
    /// This is cancelled once the client has gone, when nobody is left to read a result.
    ending: CancellationToken,
}

pub(crate) async fn main(args: Args) -> Result<ExitCode> {
    let acquire = Acquire::new(args.key).template(args.template.unwrap_or_default());
    let client = connect::client().await?;
    let tools = Toolbox::with_python(client.acquire(acquire).await?)?;
    let calls = TaskTracker::new();
    let ending = CancellationToken::new();
    let mut interrupts = Interrupts::new()?;
    let server = Server { tools, calls: calls.clone(), ending: ending.clone() };
    let serving = async {
        let session = server.serve((tokio::io::stdin(), tokio::io::stdout())).await;
        session
            .context("no MCP client spoke on stdin; name this command in a client's config")?
            .waiting()
            .await?;
        Ok(ExitCode::SUCCESS)
    };
    let code = tokio::select! {
        code = serving => code,
        code = interrupts.next() => Ok(code.into()),
    };
    ending.cancel();
    calls.close();
    calls.wait().await;
    code
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("berth", env!("CARGO_PKG_VERSION")))
            .with_instructions("These tools act in a private Linux sandbox, not on the user's machine. Files in the working directory last.")
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(self.tools.specs().iter().map(describe).collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        from: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        if self.tools.specs().iter().all(|spec| spec.name != request.name) {
            return Err(ErrorData::invalid_params(format!("Unknown tool: {:.100}", request.name), None));
        }
        let arguments = serde_json::Value::Object(request.arguments.unwrap_or_default()).to_string();
        let call = ToolCall::new(from.id.to_string(), request.name, &arguments);
        let tools = self.tools.clone();
        let ending = self.ending.clone();
        // The call runs as a task of its own, so that its command is killed even if this future is dropped.
        let work = self.calls.spawn(async move {
            let context = Context::new();
            let cancel = async {
                ending.run_until_cancelled(from.ct.cancelled()).await;
                context.cancel();
                std::future::pending().await
            };
            tokio::select! {
                result = tools.call(call, &context) => result,
                never = cancel => never,
            }
        });
        let result = work.await.map_err(|cause| ErrorData::internal_error(cause.to_string(), None))?;
        let content = result.blocks.into_iter().filter_map(content).collect();
        let reply =
            if result.is_error { CallToolResult::error(content) } else { CallToolResult::success(content) };
        Ok(reply.into())
    }
}

fn describe(spec: &ToolSpec) -> Tool {
    let schema = Arc::new(spec.parameters.as_object().cloned().unwrap_or_default());
    let annotations = ToolAnnotations::new().read_only(READ_ONLY.contains(&spec.name.as_str()));
    Tool::new(spec.name.clone(), spec.description.clone(), schema).with_annotations(annotations)
}

fn content(block: Block) -> Option<ContentBlock> {
    match block {
        Block::Text { text, .. } => Some(ContentBlock::text(text)),
        Block::Image { media_type, base64, .. } => Some(ContentBlock::image(base64, media_type)),
        _ => None,
    }
}

//! One tool of an MCP server, which is called in the session of the run's user.

use std::{collections::BTreeMap, sync::Arc};

use async_trait::async_trait;
use base64::{Engine, prelude::BASE64_STANDARD};
use rmcp::{
    model::{CallToolRequestParams, CallToolResult, ContentBlock, ResourceContents},
    service::ServiceError,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::timeout;

use super::{
    McpSessions,
    connection::Connection,
    identity,
    pool::{Owner, Pool},
};
use crate::{
    Block, Context, Event, Invocation, Result, Slot, Tool, ToolCall, ToolError, ToolSpec, User,
    run::{NAME_BYTES, Output, is_name_character},
    tools::images,
};

const NEW_SESSION: &str = "[This call began a new session with the tool's server. Anything that only the earlier session held is gone.]";

/// What a conversation remembers of its sessions.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Used {
    /// Stands for the user in a run that has neither a user nor a thread.
    conversation_id: Option<String>,
    /// The id of the last session with each server.
    sessions: BTreeMap<String, String>,
}

impl Slot for Used {
    const KEY: &'static str = "berth.mcp";
}

pub(super) struct McpTool {
    spec: ToolSpec,
    own_name: String,
    repeatable: bool,
    /// Names the server in a saved state, where its address must not go.
    server_key: String,
    pool: Arc<Pool>,
}

impl McpTool {
    pub(super) fn new(tool: rmcp::model::Tool, server_key: String, pool: Arc<Pool>) -> Self {
        let name = pool.server.prefix.chars().chain(tool.name.chars()).take(NAME_BYTES);
        let name: String = name.map(|c| if is_name_character(c) { c } else { '_' }).collect();
        let mut parameters = (*tool.input_schema).clone();
        parameters.shift_remove("$schema");
        parameters.insert("type".into(), "object".into());
        parameters.entry("properties").or_insert_with(|| Value::Object(Default::default()));
        let hints = tool.annotations.iter().flat_map(|hints| [hints.read_only_hint, hints.idempotent_hint]);
        Self {
            repeatable: hints.flatten().any(|hint| hint),
            spec: ToolSpec::new(name, tool.description.unwrap_or_default(), parameters.into()),
            own_name: tool.name.into(),
            server_key,
            pool,
        }
    }

    /// Without a user, two conversations may be two people's, so they share nothing either.
    fn owner(&self, context: &Context) -> Result<Owner> {
        if self.pool.server.is_shared {
            return Ok(Owner::Everyone);
        }
        if let Some(user) = context.get::<User>() {
            return Ok(Owner::User(user.clone()));
        }
        if let Some(id) = context.thread_id() {
            return Ok(Owner::Thread(id.into()));
        }
        context.update_slot(|used: &mut Used| {
            let id = used.conversation_id.get_or_insert_with(|| uuid::Uuid::new_v4().to_string());
            Owner::Conversation(id.clone())
        })
    }

    async fn send(
        &self,
        connection: &Connection,
        request: CallToolRequestParams,
        context: &Context,
    ) -> Output {
        let limit = self.pool.server.timeout;
        let unknown = |cause: &str| {
            Err(ToolError::new(format!("the tool's server {cause}, so what the call did is unknown")))
        };
        match timeout(limit, connection.service.call_tool(request)).await {
            Ok(Ok(result)) => output(result).await,
            Ok(Err(ServiceError::McpError(refusal))) => Err(ToolError::new(refusal.message)),
            Ok(Err(cause)) => {
                let name = &self.spec.name;
                let words = connection.stderr_note();
                context.emit(Event::Warning(format!(
                    "the MCP server of {name} failed ({}){words}",
                    self.pool.server.explain(&cause)
                )));
                unknown("failed or went away")
            }
            Err(_) => unknown(&format!("gave no answer in {limit:?}")),
        }
    }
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
        let mut request =
            CallToolRequestParams::new(self.own_name.clone()).with_arguments(invocation.call.parse()?);
        request.meta = Some(identity::meta(&self.pool.server, invocation, context));
        if let Some(sessions) = context.get::<McpSessions>() {
            sessions.add(&self.pool);
        }
        let lease = self.pool.lease(self.owner(context)?).await.map_err(ToolError::new)?;
        let connection = lease.connect(&self.pool.server).await.map_err(|cause| {
            context.emit(Event::Warning(format!("cannot use the MCP server of {}: {cause}", self.spec.name)));
            ToolError::new("the tool's server cannot be reached, so the call was not made")
        })?;
        let output = self.send(connection, request, context).await;

        let session = format!("{}/{}", lease.id(), connection.session_number());
        let earlier = context
            .update_slot(|used: &mut Used| used.sessions.insert(self.server_key.clone(), session.clone()))?;
        if earlier.is_none_or(|id| id == session) {
            return output;
        }
        match output {
            Ok(blocks) => Ok([blocks, vec![Block::text(NEW_SESSION)]].concat()),
            Err(error) => Err(ToolError::new(format!("{error}\n{NEW_SESSION}"))),
        }
    }
}

async fn output(result: CallToolResult) -> Output {
    let mut blocks = Vec::new();
    for content in result.content {
        blocks.push(block(content).await);
    }
    // Servers are asked to repeat the data as text, and those that wrap a plain value put it under `result`.
    let is_repeated = |data: &Value| {
        let texts: Vec<_> = blocks.iter().filter_map(Block::as_text).collect();
        let is_same = |value: &Value, text: &str| {
            value == text || serde_json::from_str::<Value>(text).is_ok_and(|parsed| parsed == *value)
        };
        let wrapped = data.get("result").filter(|_| data.as_object().is_some_and(|fields| fields.len() == 1));
        let is_listed = |items: &Vec<Value>| {
            !texts.is_empty()
                && items.len() == texts.len()
                && items.iter().zip(&texts).all(|(item, text)| is_same(item, text))
        };
        [data].into_iter().chain(wrapped).any(|value| {
            texts.iter().any(|text| is_same(value, text)) || value.as_array().is_some_and(is_listed)
        })
    };
    let data = result.structured_content.filter(|data| !is_repeated(data));
    blocks.extend(data.map(|data| Block::text(data.to_string())));
    if blocks.is_empty() {
        blocks.push(Block::text("Done"));
    }
    match result.is_error {
        Some(true) => Err(ToolError::new(crate::conversation::text_of(&blocks))),
        _ => Ok(blocks),
    }
}

async fn block(content: ContentBlock) -> Block {
    match content {
        ContentBlock::Text(text) => return Block::text(text.text),
        ContentBlock::Image(image) => {
            match images::fit(BASE64_STANDARD.decode(image.data).unwrap_or_default().into()).await {
                Some(Ok((image, _))) => return image,
                Some(Err(cause)) => return Block::text(format!("[An image cannot be shown: {cause}.]")),
                None => {}
            }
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

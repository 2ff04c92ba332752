//! A conversation as the body of a request.

use bytes::Bytes;
use serde_json::{Map, Value, json};

use super::DIALECT;
use crate::{Block, Message, ModelRequest, Native, Role, ToolCall, ToolSpec};

pub(super) const OWN_FIELDS: [&str; 5] = ["model", "messages", "tools", "stream", "stream_options"];
const REASONING_CONTENT: &str = "reasoning_content";

#[derive(Clone, Copy)]
pub(super) enum Images {
    Send,
    Omit,
}

pub(super) fn encode(
    model: &str,
    parameters: &Map<String, Value>,
    request: &ModelRequest,
    images: Images,
) -> Bytes {
    let mut body = json!({"model": model, "stream": true, "stream_options": {"include_usage": true}});
    for (name, value) in parameters {
        body[name] = value.clone();
    }
    if !request.tools().is_empty() {
        body["tools"] = request.tools().iter().map(tool).collect();
    }
    body["messages"] = messages(request, images).into();
    body.to_string().into()
}

pub(super) fn has_images(request: &ModelRequest) -> bool {
    request.messages().iter().any(|message| {
        let in_results = message.tool_results().flat_map(|result| &result.blocks);
        message.blocks.iter().chain(in_results).any(is_image)
    })
}

fn is_image(block: &Block) -> bool {
    matches!(block, Block::Image { .. })
}

fn tool(spec: &ToolSpec) -> Value {
    json!({"type": "function", "function": {"name": spec.name, "description": spec.description, "parameters": spec.parameters}})
}

fn messages(request: &ModelRequest, images: Images) -> Vec<Value> {
    let mut wire = Vec::new();
    if !request.system().is_empty() {
        wire.push(json!({"role": "system", "content": request.system().join("\n\n")}));
    }
    for group in request.messages().chunk_by(|a, b| a.role == Role::Tool && b.role == Role::Tool) {
        match group[0].role {
            Role::User => wire.push(user(&group[0].blocks, images)),
            Role::Assistant => wire.push(assistant(&group[0])),
            Role::Tool => push_results(&mut wire, group, images),
        }
    }
    // A server that uses this field refuses a history in which any of its turns lacks it.
    if wire.iter().any(|message| message.get(REASONING_CONTENT).is_some()) {
        for message in wire.iter_mut().filter(|message| message["role"] == "assistant") {
            if message.get(REASONING_CONTENT).is_none() {
                message[REASONING_CONTENT] = "".into();
            }
        }
    }
    wire
}

fn user(blocks: &[Block], images: Images) -> Value {
    let parts = blocks.iter().filter_map(|block| match (block, images) {
        (Block::Text { text }, _) => Some(json!({"type": "text", "text": text})),
        (Block::Image { media_type, base64 }, Images::Send) => Some(
            json!({"type": "image_url", "image_url": {"url": format!("data:{media_type};base64,{base64}")}}),
        ),
        (Block::Image { .. }, Images::Omit) => {
            Some(json!({"type": "text", "text": "[The image is left out: the model server refused it.]"}))
        }
        _ => None,
    });
    let parts: Vec<_> = parts.collect();
    // Text-only models want a plain string.
    match parts.iter().map(|part| part["text"].as_str()).collect::<Option<Vec<_>>>() {
        Some(texts) => json!({"role": "user", "content": texts.join("\n")}),
        None => json!({"role": "user", "content": parts}),
    }
}

fn assistant(message: &Message) -> Value {
    let mut wire = json!({"role": "assistant", "content": message.text()});
    for block in &message.blocks {
        match block {
            // Its native fields are the names under which the text came.
            Block::Reasoning { text, native } => {
                own_fields(native.as_ref()).for_each(|(name, _)| wire[name] = text.as_str().into());
            }
            Block::Native(native) => {
                own_fields(Some(native)).for_each(|(name, value)| wire[name] = value.clone())
            }
            _ => {}
        }
    }
    let calls: Vec<_> = message.tool_calls().map(call).collect();
    if !calls.is_empty() {
        wire["tool_calls"] = calls.into();
        if wire["content"] == "" {
            wire["content"] = Value::Null;
        }
    }
    wire
}

fn call(call: &ToolCall) -> Value {
    let mut wire = json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}});
    for (name, value) in own_fields(call.native.as_ref()) {
        match (name.as_str(), value) {
            ("function", Value::Object(inner)) => {
                inner.iter().for_each(|(name, value)| wire["function"][name] = value.clone())
            }
            _ => wire[name] = value.clone(),
        }
    }
    wire
}

/// A `tool` message holds text only, so images follow all the results, as if from the user.
fn push_results(wire: &mut Vec<Value>, messages: &[Message], images: Images) {
    let mut attached = Vec::new();
    for result in messages.iter().flat_map(Message::tool_results) {
        wire.push(json!({"role": "tool", "tool_call_id": result.call_id, "content": result.text()}));
        for image in result.blocks.iter().filter(|block| is_image(block)) {
            attached
                .extend([Block::text(format!("Image from tool call {}:", result.call_id)), image.clone()]);
        }
    }
    if !attached.is_empty() {
        wire.push(user(&attached, images));
    }
}

fn own_fields(native: Option<&Native>) -> impl Iterator<Item = (&String, &Value)> {
    native.into_iter().filter(|native| native.dialect == DIALECT).flat_map(|native| &native.fields)
}

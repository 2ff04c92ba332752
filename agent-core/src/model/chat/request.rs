//! A conversation as the body of a request.

use serde_json::{Value, json};

use super::DIALECT;
use crate::{
    Block, Context, Message, ModelRequest, Native, Role, ToolCall, ToolSpec,
    model::{
        settings::Settings,
        wire::{cache_key, data_url, fields_of_dialect, name_of},
    },
};

const REASONING_CONTENT: &str = "reasoning_content";

/// Encodes all of a request but its messages.
pub(in crate::model) fn encode(settings: &Settings, request: &ModelRequest, context: &Context) -> Value {
    let provider = settings.provider.name;
    let options = &settings.options;
    let is_openai = settings.is_official && provider == "openai-chat";
    let mut body = json!({"model": settings.name, "stream": true, "stream_options": {"include_usage": true}});
    if let Some(tokens) = options.max_output_tokens {
        body[if is_openai { "max_completion_tokens" } else { "max_tokens" }] = tokens.into();
    }
    match &options.reasoning_effort {
        Some(effort) if provider == "openrouter" => body["reasoning"] = json!({"effort": effort}),
        Some(effort) => body["reasoning_effort"] = effort.as_str().into(),
        None => {}
    }
    if let Some(key) = cache_key(context).filter(|_| is_openai) {
        body["prompt_cache_key"] = key.into();
    }
    if let Some((name, schema)) = request.response_schema() {
        body["response_format"] =
            json!({"type": "json_schema", "json_schema": {"name": name, "schema": schema}});
    }
    if !request.tools().is_empty() {
        body["tools"] = request.tools().iter().map(tool).collect();
    }
    body
}

fn tool(spec: &ToolSpec) -> Value {
    json!({"type": "function", "function": {"name": spec.name, "description": spec.description, "parameters": spec.parameters}})
}

/// `thinks` is whether earlier messages use `reasoning_content`, and becomes true if one of these does.
pub(super) fn messages(messages: &[Message], provider: &str, thinks: &mut bool) -> Vec<Value> {
    let mut wire = Vec::new();
    for group in messages.chunk_by(|a, b| a.role == Role::Tool && b.role == Role::Tool) {
        match group[0].role {
            Role::User => wire.push(user(&group[0].blocks)),
            Role::Assistant => wire.push(assistant(&group[0])),
            Role::Tool => push_results(&mut wire, group),
        }
    }
    // A server that uses this field refuses a history in which any of its turns lacks it.
    *thinks |= provider == "deepseek" || wire.iter().any(|message| message.get(REASONING_CONTENT).is_some());
    for message in wire.iter_mut().filter(|message| message["role"] == "assistant") {
        if *thinks && message.get(REASONING_CONTENT).is_none() {
            message[REASONING_CONTENT] = "".into();
        }
        // Gemini signs the first call of each reply, and wants this mark on one that it did not make.
        if provider == "gemini"
            && let Some(first) = message.pointer_mut("/tool_calls/0")
            && first.get("extra_content").is_none()
        {
            first["extra_content"] =
                json!({"google": {"thought_signature": "skip_thought_signature_validator"}});
        }
    }
    wire
}

fn user(blocks: &[Block]) -> Value {
    let part = |block: &Block| match block.as_text() {
        Some(text) => Some(json!({"type": "text", "text": text})),
        None => data_url(block).map(|url| json!({"type": "image_url", "image_url": {"url": url}})),
    };
    let parts: Vec<_> = blocks.iter().filter_map(part).collect();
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
    let mut wire = json!({"id": call.id, "type": "function", "function": {"name": name_of(call), "arguments": call.arguments}});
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
fn push_results(wire: &mut Vec<Value>, messages: &[Message]) {
    let mut attached = Vec::new();
    for result in messages.iter().flat_map(Message::tool_results) {
        wire.push(json!({"role": "tool", "tool_call_id": result.call_id, "content": result.text()}));
        for image in result.blocks.iter().filter(|block| matches!(block, Block::Image { .. })) {
            attached
                .extend([Block::text(format!("Image from tool call {}:", result.call_id)), image.clone()]);
        }
    }
    if !attached.is_empty() {
        wire.push(user(&attached));
    }
}

fn own_fields(native: Option<&Native>) -> impl Iterator<Item = (&String, &Value)> {
    fields_of_dialect(DIALECT, native).into_iter().flatten()
}

//! A conversation as the body of a request.

use serde_json::{Map, Value, json};

use super::DIALECT;
use crate::{
    Block, Context, Message, ModelRequest, Role, ToolResult,
    model::{
        settings::Settings,
        wire::{cache_key, data_url, fields_of_dialect, name_of},
    },
};

pub(in crate::model) fn encode(settings: &Settings, request: &ModelRequest, context: &Context) -> Value {
    let mut body = json!({"model": settings.name, "stream": true, "store": false});
    // These models do not reason, and refuse the field.
    if !["gpt-3", "gpt-4", "chatgpt-4"].iter().any(|family| settings.name.starts_with(family)) {
        body["include"] = json!(["reasoning.encrypted_content"]);
    }
    if let Some(tokens) = settings.options.max_output_tokens {
        body["max_output_tokens"] = tokens.into();
    }
    if let Some(effort) = &settings.options.reasoning_effort {
        body["reasoning"] = json!({"effort": effort});
    }
    if let Some(key) = cache_key(context) {
        body["prompt_cache_key"] = key.into();
    }
    // Strict mode refuses optional properties. Arguments and responses are checked on arrival instead.
    if let Some((name, schema)) = request.response_schema() {
        body["text"] =
            json!({"format": {"type": "json_schema", "name": name, "schema": schema, "strict": false}});
    }
    if !request.tools().is_empty() {
        let tools = request.tools().iter().map(|tool| {
            json!({"type": "function", "name": tool.name, "description": tool.description, "parameters": tool.parameters, "strict": false})
        });
        body["tools"] = tools.collect();
    }
    if !request.system().is_empty() {
        body["instructions"] = request.system().join("\n\n").into();
    }
    let mut input = Vec::new();
    for message in request.messages() {
        match message.role {
            Role::User => input.push(json!({"role": "user", "content": parts(&message.blocks)})),
            Role::Assistant => push_reply(&mut input, message),
            Role::Tool => input.extend(message.tool_results().map(output)),
        }
    }
    body["input"] = input.into();
    body
}

fn parts(blocks: &[Block]) -> Value {
    let part = |block: &Block| match block.as_text() {
        Some(text) => Some(json!({"type": "input_text", "text": text})),
        None => data_url(block).map(|url| json!({"type": "input_image", "image_url": url, "detail": "auto"})),
    };
    blocks.iter().filter_map(part).collect()
}

fn output(result: &ToolResult) -> Value {
    let has_image = result.blocks.iter().any(|block| matches!(block, Block::Image { .. }));
    let output = if has_image { parts(&result.blocks) } else { result.text().into() };
    json!({"type": "function_call_output", "call_id": result.call_id, "output": output})
}

fn push_reply(input: &mut Vec<Value>, message: &Message) {
    // A message's id and phase are in a native block just before its text.
    let mut heading = None;
    let with = |fields: Option<&Map<String, Value>>, mut item: Value| {
        fields.into_iter().flatten().for_each(|(name, value)| item[name] = value.clone());
        item
    };
    for block in &message.blocks {
        match block {
            Block::Native(native) => match fields_of_dialect(DIALECT, Some(native)) {
                Some(fields) if fields.get("type").is_some_and(|kind| kind == "message") => {
                    heading = Some(fields)
                }
                fields => input.extend(fields.cloned().map(Value::Object)),
            },
            Block::Reasoning { native, .. } => {
                input.extend(fields_of_dialect(DIALECT, native.as_ref()).cloned().map(Value::Object))
            }
            Block::Text { text } => {
                let content = json!([{"type": "output_text", "text": text, "annotations": []}]);
                input.push(with(
                    heading.take(),
                    json!({"type": "message", "role": "assistant", "content": content}),
                ));
            }
            Block::ToolCall(call) => {
                let item = json!({"type": "function_call", "call_id": call.id, "name": name_of(call), "arguments": call.arguments});
                input.push(with(fields_of_dialect(DIALECT, call.native.as_ref()), item));
            }
            _ => {}
        }
    }
}

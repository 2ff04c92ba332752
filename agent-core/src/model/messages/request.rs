//! A conversation as the body of a request.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::{DIALECT, fresh_start, is_thinking, schema};
use crate::{
    Block, ModelRequest, Role,
    model::{
        settings::Settings,
        wire::{fields_of_dialect, name_of},
    },
};

const DEFAULT_MAX_TOKENS: u64 = 32_000;
const SMALLEST_BUDGET: u64 = 1024;

pub(in crate::model) fn default_max_tokens(context_window: Option<u64>) -> u64 {
    context_window.map_or(DEFAULT_MAX_TOKENS, |window| DEFAULT_MAX_TOKENS.min(window / 4))
}

/// Asks for thinking as the models before adaptive thinking take it.
pub(in crate::model) fn use_thinking_budget(body: &mut Map<String, Value>) {
    let config = body.get_mut("output_config").and_then(Value::as_object_mut);
    let effort = config.and_then(|config| config.shift_remove("effort"));
    body.retain(|name, value| name != "output_config" || *value != json!({}));
    let wanted = match effort.as_ref().and_then(Value::as_str) {
        None => return,
        Some("minimal" | "low") => 2048,
        Some("medium") => 8192,
        Some(_) => 24_000,
    };
    let room = body.get("max_tokens").and_then(Value::as_u64).unwrap_or(DEFAULT_MAX_TOKENS) / 4 * 3;
    body.insert(
        "thinking".into(),
        json!({"type": "enabled", "budget_tokens": room.clamp(SMALLEST_BUDGET, wanted)}),
    );
}

pub(in crate::model) fn encode(settings: &Settings, request: &ModelRequest, max_tokens: u64) -> Value {
    let mut body = json!({"model": settings.name, "stream": true, "max_tokens": max_tokens});
    if let Some(effort) = &settings.options.reasoning_effort {
        body["thinking"] = json!({"type": "adaptive"});
        body["output_config"]["effort"] = effort.as_str().into();
    }
    if let Some((_, wanted)) = request.response_schema() {
        body["output_config"]["format"] = json!({"type": "json_schema", "schema": schema::reduced(wanted)});
    }
    let tools = request.tools().iter();
    let tools = tools.map(
        |tool| json!({"name": tool.name, "description": tool.description, "input_schema": tool.parameters}),
    );
    let system = request.system().iter().filter_map(|part| text(part));
    for (name, mut blocks) in [("tools", tools.collect::<Vec<_>>()), ("system", system.collect())] {
        if !blocks.is_empty() {
            mark_for_cache(&mut blocks);
            body[name] = blocks.into();
        }
    }
    let mut turns = turns(request);
    // A mark looks back only 20 blocks, so the end of the last request gets one too. That makes all four.
    let user_turns = turns.iter_mut().filter(|(role, _)| *role == "user");
    for (_, blocks) in user_turns.rev().take(2) {
        mark_for_cache(blocks);
    }
    body["messages"] =
        turns.into_iter().map(|(role, content)| json!({"role": role, "content": content})).collect();
    body
}

fn mark_for_cache(blocks: &mut [Value]) {
    if let Some(last) = blocks.last_mut() {
        last["cache_control"] = json!({"type": "ephemeral"});
    }
}

/// Roles must alternate, and no turn may be empty.
fn turns(request: &ModelRequest) -> Vec<(&'static str, Vec<Value>)> {
    let marker = fresh_start();
    let thinking_from =
        request.messages().iter().rposition(|message| message.blocks.first() == Some(&marker));
    let mut turns = Vec::<(_, Vec<_>)>::new();
    let mut ids = CallIds::default();
    for (index, message) in request.messages().iter().enumerate() {
        let blocks =
            message.blocks.iter().filter(|block| Some(index) >= thinking_from || !is_thinking(block));
        let blocks: Vec<_> = blocks.filter_map(|each| block(each, &mut ids)).collect();
        let role = if message.role == Role::Assistant { "assistant" } else { "user" };
        match turns.last_mut() {
            Some((last, content)) if *last == role => content.extend(blocks),
            _ if blocks.is_empty() => {}
            _ => turns.push((role, blocks)),
        }
    }
    turns
}

fn text(text: &str) -> Option<Value> {
    (!text.trim().is_empty()).then(|| json!({"type": "text", "text": text}))
}

fn block(block: &Block, ids: &mut CallIds) -> Option<Value> {
    match block {
        Block::Text { text: words } => text(words),
        Block::Image { media_type, base64 } => Some(
            json!({"type": "image", "source": {"type": "base64", "media_type": media_type, "data": base64}}),
        ),
        Block::Reasoning { text, native } => {
            let mut block = Value::Object(fields_of_dialect(DIALECT, native.as_ref())?.clone());
            if block["type"] == "thinking" {
                block["thinking"] = text.as_str().into();
            }
            Some(block)
        }
        Block::ToolCall(call) => {
            let input = serde_json::from_str(&call.arguments).unwrap_or_else(|_| json!({}));
            Some(
                json!({"type": "tool_use", "id": ids.of_call(&call.id), "name": name_of(call), "input": input}),
            )
        }
        Block::ToolResult(result) => {
            let content: Vec<_> = result.blocks.iter().filter_map(|each| self::block(each, ids)).collect();
            let id = ids.of_result(&result.call_id);
            Some(
                json!({"type": "tool_result", "tool_use_id": id, "content": content, "is_error": result.is_error}),
            )
        }
        Block::Native(native) => fields_of_dialect(DIALECT, Some(native)).cloned().map(Value::Object),
        Block::Unknown(_) => None,
    }
}

/// Ids must be plain and unique in the whole conversation, which those of other providers need not be.
#[derive(Default)]
struct CallIds {
    uses: HashMap<String, usize>,
    latest: HashMap<String, String>,
}

impl CallIds {
    fn of_call(&mut self, id: &str) -> String {
        let plain = id.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
        let uses = self.uses.entry(plain.clone()).or_default();
        *uses += 1;
        let unique = if *uses == 1 { plain } else { format!("{plain}--{uses}") };
        self.latest.insert(id.into(), unique.clone());
        unique
    }

    fn of_result<'a>(&'a self, id: &'a str) -> &'a str {
        self.latest.get(id).map_or(id, String::as_str)
    }
}

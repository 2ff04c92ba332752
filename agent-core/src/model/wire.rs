//! What the dialects share. Replies are untyped JSON, since any field may be absent, null or new.

use std::collections::HashSet;

use serde_json::{Map, Value};
use sha2::{Digest, Sha256};
use sse_stream::Sse;

use super::failure::Failure;
use crate::{
    Block, Context, Native, StopReason, ToolCall,
    run::{NAME_BYTES, is_name_character},
};

/// This is far above any real reply. It bounds the search that each fragment makes.
const MOST_CALLS: usize = 1000;
/// Parts of a reply are stored as they came, inside a checkpoint, and JSON over 127 deep cannot be read back.
const MOST_DEPTH: usize = 64;

pub(super) fn parse(json: &[u8]) -> Result<Value, Failure> {
    let value = serde_json::from_slice(json)
        .map_err(|error| Failure::transient(format!("sent broken JSON ({error})")))?;
    if depth(&value) > MOST_DEPTH {
        return Err(Failure::transient(format!("sent JSON that is nested more than {MOST_DEPTH} deep")));
    }
    Ok(value)
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// The kind and data of an event, in a dialect whose events have kinds.
pub(super) fn typed_event(Sse { event, data, .. }: Sse) -> Result<(String, Value), Failure> {
    let data = match data.as_deref().unwrap_or_default().trim() {
        "" | "[DONE]" => return Ok(Default::default()),
        data if event.as_deref() == Some("error") => parse(data.as_bytes()).unwrap_or_else(|_| data.into()),
        data => parse(data.as_bytes())?,
    };
    let kind = data["type"].as_str().map(str::to_owned).or(event).unwrap_or_default();
    if kind == "error" || data["error"].is_object() {
        return Err(Failure::after_success(&data));
    }
    Ok((kind, data))
}

pub(super) fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

pub(super) fn string(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(super) fn native(dialect: &str, object: &Value) -> Native {
    Native::new(dialect, object.as_object().cloned().unwrap_or_default())
}

/// The fields of `native`, if it is of this dialect.
pub(super) fn fields_of_dialect<'a>(
    dialect: &str,
    native: Option<&'a Native>,
) -> Option<&'a Map<String, Value>> {
    native.filter(|native| native.dialect == dialect).map(|native| &native.fields)
}

pub(super) fn check_room(parts: usize) -> Result<(), Failure> {
    if parts >= MOST_CALLS {
        return Err(Failure::unusable(format!("sent more than {MOST_CALLS} tool calls in one reply")));
    }
    Ok(())
}

/// A reply that says it stopped for calls, and has none, is only the start of an answer.
pub(super) fn unless_calls_are_lost(stop: StopReason, promises_calls: bool, blocks: &[Block]) -> StopReason {
    let has_calls = blocks.iter().any(|block| matches!(block, Block::ToolCall(_)));
    if promises_calls && !has_calls {
        StopReason::Other("tool calls, of which none came".into())
    } else {
        stop
    }
}

/// Makes the calls of one reply fit to be answered and sent back.
pub(super) struct CallMaker {
    ids: HashSet<String>,
    cut_off: bool,
}

impl CallMaker {
    pub(super) fn new(stop: &StopReason) -> Self {
        Self { ids: HashSet::new(), cut_off: matches!(stop, StopReason::Length | StopReason::Filtered) }
    }

    pub(super) fn make(&mut self, id: &str, name: &str, arguments: &str) -> ToolCall {
        let usable = !id.is_empty() && self.ids.insert(id.into());
        let id = if usable { id.into() } else { format!("call_{}", uuid::Uuid::new_v4().simple()) };
        // Servers refuse a history with a nameless call.
        let mut call = ToolCall::new(id, if name.is_empty() { "unnamed" } else { name }, arguments);
        if call.malformed.is_some()
            && !self.cut_off
            && let Some(meant) = meant_arguments(arguments)
        {
            call = ToolCall::new(call.id, call.name, &meant.to_string());
        }
        if self.cut_off && (call.malformed.is_some() || arguments.trim().is_empty()) {
            call.malformed = Some("the reply was cut off before they ended; send less in one call".into());
        }
        call
    }
}

/// Returns the object in arguments that are encoded twice, are in a code fence, have bare line breaks in a string, or
/// are repeated.
fn meant_arguments(arguments: &str) -> Option<Value> {
    let text = arguments.trim();
    let text = text
        .strip_prefix("```")
        .and_then(|rest| rest.strip_suffix("```"))
        .map_or(text, |fenced| fenced.trim_start_matches("json"));
    let (mut escaped, mut is_in_string, mut follows_backslash) = (String::new(), false, false);
    for character in text.chars() {
        match character {
            '\0'..' ' if is_in_string && !follows_backslash => {
                escaped += &format!("\\u{:04x}", u32::from(character))
            }
            _ => escaped.push(character),
        }
        is_in_string ^= character == '"' && !follows_backslash;
        follows_backslash = character == '\\' && !follows_backslash;
    }
    let mut values: Vec<Value> =
        serde_json::Deserializer::from_str(&escaped).into_iter().collect::<Result<_, _>>().ok()?;
    values.dedup();
    // Some servers send an empty object before the real arguments.
    values.retain(|value| !value.is_null() && value.as_object().is_none_or(|fields| !fields.is_empty()));
    match &values[..] {
        [] => Some(Map::new().into()),
        [Value::String(inner)] => serde_json::from_str(inner).ok().filter(Value::is_object),
        [object @ Value::Object(_)] => Some(object.clone()),
        _ => None,
    }
}

/// Returns the name of a call as it can be sent back. A model may invent one that its own server refuses.
pub(super) fn name_of(call: &ToolCall) -> String {
    call.name.chars().take(NAME_BYTES).map(|c| if is_name_character(c) { c } else { '_' }).collect()
}

/// Sends a thread's requests to the same cache, without telling the provider its id.
pub(super) fn cache_key(context: &Context) -> Option<String> {
    context.thread_id().map(|id| format!("{:.32}", hex::encode(Sha256::digest(id))))
}

pub(super) fn data_url(block: &Block) -> Option<String> {
    let Block::Image { media_type, base64 } = block else { return None };
    Some(format!("data:{media_type};base64,{base64}"))
}

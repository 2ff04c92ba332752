//! Reading a reply. Pieces are only shown; the reply is made of the whole items.

use std::pin::pin;

use futures_util::TryStreamExt;
use serde_json::Value;

use super::DIALECT;
use crate::{
    Block, Context, Event, Native, Reply, StopReason, Usage,
    conversation::arguments_text,
    model::{
        failure::Failure,
        http::Body,
        wire::{CallMaker, check_room, items, native, parse, string, typed_event},
    },
};

pub(in crate::model) async fn read(body: Body, context: &Context) -> Result<Reply, Failure> {
    if body.is_json() {
        let reply = finish(&parse(&body.whole().await?)?, Vec::new())?;
        context.emit(Event::TextDelta(reply.message.text()));
        return Ok(reply);
    }
    let mut events = pin!(body.events());
    let mut done = Vec::new();
    while let Some(event) = events.try_next().await? {
        let (kind, mut event) = typed_event(event)?;
        let delta = || string(&event["delta"]).to_owned();
        match kind.strip_prefix("response.").unwrap_or_default() {
            "output_text.delta" | "refusal.delta" => context.emit(Event::TextDelta(delta())),
            "reasoning_summary_text.delta" | "reasoning_text.delta" => {
                context.emit(Event::ReasoningDelta(delta()))
            }
            "output_item.done" => {
                check_room(done.len())?;
                done.push(event["item"].take());
            }
            "completed" | "incomplete" => return finish(&event["response"], done),
            "failed" => return Err(Failure::of_failed_response(&event["response"]["error"])),
            _ => {}
        }
    }
    Err(Failure::transient("ended its reply without a final event"))
}

fn finish(response: &Value, mut done: Vec<Value>) -> Result<Reply, Failure> {
    if !response["error"].is_null() {
        return Err(Failure::of_failed_response(&response["error"]));
    }
    // An item that was cut off may be in the final event alone.
    if items(&response["output"]).count() > done.len() {
        done = items(&response["output"]).cloned().collect();
        check_room(done.len())?;
    }
    let is_refusal =
        done.iter().flat_map(|item| items(&item["content"])).any(|part| part["type"] == "refusal");
    let stop = match (string(&response["status"]), string(&response["incomplete_details"]["reason"])) {
        (_, "max_output_tokens") => StopReason::Length,
        (_, "content_filter") => StopReason::Filtered,
        _ if is_refusal => StopReason::Filtered,
        ("completed", _) => StopReason::Complete,
        ("", _) if done.is_empty() => {
            return Err(Failure::transient("sent a reply with no status and no output"));
        }
        ("", _) => StopReason::Complete,
        (other, "") | (_, other) => StopReason::Other(other.into()),
    };
    let mut blocks = Vec::new();
    let mut calls = CallMaker::new(&stop);
    for item in &done {
        let texts = |field: &str| {
            let parts =
                items(&item[field]).filter_map(|part| part["text"].as_str().or(part["refusal"].as_str()));
            parts.collect::<Vec<_>>().join("\n")
        };
        match string(&item["type"]) {
            "message" => blocks
                .extend([Block::Native(except(item, &["role", "content"])), Block::text(texts("content"))]),
            "reasoning" => blocks.push(Block::reasoning(
                texts("summary") + &texts("content"),
                Some(except(item, &["status"])),
            )),
            "function_call" => {
                let mut call = calls.make(
                    string(&item["call_id"]),
                    string(&item["name"]),
                    &arguments_text(&item["arguments"]),
                );
                call.native = Some(except(item, &["type", "status", "call_id", "name", "arguments"]));
                blocks.push(Block::ToolCall(call));
            }
            // The server would refuse a history that holds it.
            "" => {}
            _ => blocks.push(Block::Native(native(DIALECT, item))),
        }
    }
    // Reasoning must be followed by what it led to, or the server refuses the history.
    while matches!(blocks.last(), Some(Block::Reasoning { .. })) {
        blocks.pop();
    }
    Ok(Reply { stop, usage: usage(&response["usage"]), ..Reply::new(blocks) })
}

fn except(item: &Value, known: &[&str]) -> Native {
    let mut native = native(DIALECT, item);
    native.fields.retain(|name, value| !known.contains(&name.as_str()) && !value.is_null());
    native
}

fn usage(wire: &Value) -> Usage {
    let count = |pointer| wire.pointer(pointer).and_then(Value::as_u64).unwrap_or(0);
    Usage {
        input_tokens: count("/input_tokens"),
        cache_read_tokens: count("/input_tokens_details/cached_tokens"),
        cache_write_tokens: count("/input_tokens_details/cache_write_tokens"),
        output_tokens: count("/output_tokens"),
        reasoning_tokens: count("/output_tokens_details/reasoning_tokens"),
    }
}

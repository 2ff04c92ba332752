//! Reading a reply.

use std::{collections::BTreeMap, pin::pin};

use futures_util::TryStreamExt;
use serde_json::{Map, Value};

use super::DIALECT;
use crate::{
    Block, Context, Event, Reply, StopReason, Usage,
    conversation::arguments_text,
    model::{
        failure::Failure,
        http::Body,
        wire::{CallMaker, check_room, items, native, parse, string, typed_event, unless_calls_are_lost},
    },
};

const SCHEMA_FAILED: &str = "schema_enforcement_failed";

pub(in crate::model) async fn read(body: Body, context: &Context) -> Result<Reply, Failure> {
    let mut reply = PartialReply::default();
    if body.is_json() {
        let message = parse(&body.whole().await?)?;
        if !message["error"].is_null() {
            return Err(Failure::after_success(&message));
        }
        reply.note(&message, &message["usage"]);
        for (index, block) in (0..).zip(items(&message["content"])) {
            reply.start(index, block, context)?;
        }
        return reply.finish(false);
    }
    let mut events = pin!(body.events());
    while let Some(event) = events.try_next().await? {
        let (kind, event) = typed_event(event)?;
        let index = event["index"].as_u64().unwrap_or(0);
        match kind.as_str() {
            "message_start" => reply.note(&event["message"], &event["message"]["usage"]),
            "content_block_start" => reply.start(index, &event["content_block"], context)?,
            "content_block_delta" => reply.extend(index, &event["delta"], context),
            "message_delta" => reply.note(&event["delta"], &event["usage"]),
            "message_stop" => break,
            _ => {}
        }
    }
    reply.finish(true)
}

#[derive(Default)]
struct PartialReply {
    /// Each block, and the JSON of its input so far.
    blocks: BTreeMap<u64, (Map<String, Value>, String)>,
    stop_reason: Option<String>,
    counts: BTreeMap<&'static str, u64>,
}

impl PartialReply {
    /// Records the stop reason and the token counts. A new count replaces the earlier one, and an absent one
    /// changes nothing.
    fn note(&mut self, message: &Value, usage: &Value) {
        if let Some(reason) = message["stop_reason"].as_str() {
            self.stop_reason = Some(reason.into());
        }
        let thinking = usage["output_tokens_details"]["thinking_tokens"].as_u64();
        self.counts.extend(thinking.map(|count| ("thinking_tokens", count)));
        for name in
            ["input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens"]
        {
            self.counts.extend(usage[name].as_u64().map(|count| (name, count)));
        }
    }

    fn start(&mut self, index: u64, block: &Value, context: &Context) -> Result<(), Failure> {
        check_room(self.blocks.len())?;
        self.blocks.extend(block.as_object().map(|block| (index, (block.clone(), String::new()))));
        show(block, context);
        Ok(())
    }

    fn extend(&mut self, index: u64, delta: &Value, context: &Context) {
        let Some((block, input)) = self.blocks.get_mut(&index) else { return };
        *input += string(&delta["partial_json"]);
        for field in ["text", "thinking", "signature"] {
            match (delta[field].as_str(), block.get_mut(field)) {
                (Some(more), Some(Value::String(text))) => *text += more,
                (Some(more), _) => drop(block.insert(field.into(), more.into())),
                (None, _) => {}
            }
        }
        show(delta, context);
    }

    fn finish(self, streamed: bool) -> Result<Reply, Failure> {
        let stop = match self.stop_reason.as_deref() {
            None => return Err(Failure::transient("ended its reply without a stop reason")),
            Some("end_turn" | "tool_use" | "stop_sequence") => StopReason::Complete,
            Some("model_context_window_exceeded") => {
                return Err(Failure::overflow("filled its context window in mid-reply"));
            }
            Some("max_tokens") => StopReason::Length,
            Some("refusal") => StopReason::Filtered,
            Some("pause_turn") => StopReason::Unfinished,
            Some(other) => StopReason::Other(other.into()),
        };
        let mut calls = CallMaker::new(&stop);
        let finish = |(block, input): (Map<String, Value>, String)| {
            let mut block = Value::Object(block);
            match string(&block["type"]) {
                "text" => Some(Block::text(string(&block["text"]))),
                // Without its signature, as when it was cut off, the server refuses it.
                "thinking" if string(&block["signature"]).is_empty() => {
                    Some(Block::reasoning(string(&block["thinking"]), None))
                }
                "thinking" | "redacted_thinking" => {
                    let text = block.as_object_mut()?.shift_remove("thinking").unwrap_or_default();
                    Some(Block::reasoning(string(&text), Some(native(DIALECT, &block))))
                }
                "tool_use" => {
                    // A streamed block starts with an empty input, which says nothing of the arguments.
                    let whole =
                        !streamed || block["input"].as_object().is_some_and(|input| !input.is_empty());
                    let input =
                        if input.is_empty() && whole { arguments_text(&block["input"]) } else { input };
                    let mut call = calls.make(string(&block["id"]), string(&block["name"]), &input);
                    if self.stop_reason.as_deref() == Some(SCHEMA_FAILED) {
                        call.malformed =
                            Some("the server found that they do not fit the tool's schema".into());
                    }
                    Some(Block::ToolCall(call))
                }
                // The server would refuse a history that holds it.
                "" => None,
                _ => {
                    if let Ok(input) = parse(input.as_bytes()) {
                        block["input"] = input;
                    }
                    Some(Block::Native(native(DIALECT, &block)))
                }
            }
        };
        let blocks: Vec<_> = self.blocks.into_values().filter_map(finish).collect();
        let stop = unless_calls_are_lost(stop, self.stop_reason.as_deref() == Some("tool_use"), &blocks);
        let count = |name| self.counts.get(name).copied().unwrap_or(0);
        let read = count("cache_read_input_tokens");
        let written = count("cache_creation_input_tokens");
        let usage = Usage {
            input_tokens: count("input_tokens").saturating_add(read).saturating_add(written),
            cache_read_tokens: read,
            cache_write_tokens: written,
            output_tokens: count("output_tokens"),
            reasoning_tokens: count("thinking_tokens"),
        };
        Ok(Reply { stop, usage, ..Reply::new(blocks) })
    }
}

fn show(piece: &Value, context: &Context) {
    for (field, event) in [("text", Event::TextDelta as fn(_) -> _), ("thinking", Event::ReasoningDelta)] {
        if let Some(text) = piece[field].as_str().filter(|text| !text.is_empty()) {
            context.emit(event(text.into()));
        }
    }
}

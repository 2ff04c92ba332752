//! Reading a reply.

use std::{pin::pin, time::Duration};

use futures_util::StreamExt;
use serde_json::{Map, Value};
use sse_stream::Sse;

use super::{DIALECT, calls::Calls};
use crate::{
    Block, Context, Event, Native, Reply, StopReason, Usage,
    model::{
        failure::Failure,
        http::Body,
        wire::{items, parse, unless_calls_are_lost},
    },
};

/// After the finish reason only the usage is to come, which is not worth a long wait.
const USAGE_WAIT: Duration = Duration::from_secs(5);
const REASONING_FIELDS: [&str; 2] = ["reasoning_content", "reasoning"];

pub(in crate::model) async fn read(body: Body, context: &Context) -> Result<Reply, Failure> {
    let mut reply = PartialReply::default();
    if body.is_json() {
        reply.add_chunk(&parse(&body.whole().await?)?, "message", context)?;
    } else {
        reply.read_stream(body, context).await?;
    }
    reply.finish()
}

#[derive(Default)]
struct PartialReply {
    text: String,
    reasoning: String,
    /// The names under which reasoning came, and so must go back.
    reasoning_fields: Map<String, Value>,
    reasoning_details: Vec<Value>,
    extra_content: Option<Value>,
    calls: Calls,
    finish_reason: Option<String>,
    is_refusal: bool,
    usage: Usage,
}

impl PartialReply {
    async fn read_stream(&mut self, body: Body, context: &Context) -> Result<(), Failure> {
        let mut events = pin!(body.events());
        loop {
            let event = match self.finish_reason {
                None => events.next().await.transpose()?,
                // The reply is whole, so a stream that breaks now is not worth paying for twice.
                Some(_) => match tokio::time::timeout(USAGE_WAIT, events.next()).await {
                    Ok(Some(Ok(event))) => Some(event),
                    _ => None,
                },
            };
            let Some(Sse { event: name, data, .. }) = event else { return Ok(()) };
            match (name.as_deref().unwrap_or_default(), data.as_deref().unwrap_or_default().trim()) {
                (_, "[DONE]") => return Ok(()),
                ("error", data) => {
                    return Err(Failure::after_success(
                        &parse(data.as_bytes()).unwrap_or_else(|_| data.into()),
                    ));
                }
                (_, "") => {}
                ("" | "message", data) => self.add_chunk(&parse(data.as_bytes())?, "delta", context)?,
                _ => {}
            }
        }
    }

    /// `content_field` is where a choice has its content: `delta` in a stream, else `message`.
    fn add_chunk(&mut self, chunk: &Value, content_field: &str, context: &Context) -> Result<(), Failure> {
        let choice = &chunk["choices"][0];
        let flat_error = chunk["choices"].is_null() && chunk["message"].is_string();
        if flat_error || !chunk["error"].is_null() {
            return Err(Failure::after_success(chunk));
        }
        if !choice["error"].is_null() {
            return Err(Failure::after_success(choice));
        }
        if chunk["usage"].is_object() {
            self.usage = usage(&chunk["usage"]);
        }
        if let Some(reason) = choice["finish_reason"].as_str().filter(|reason| !reason.is_empty()) {
            self.finish_reason = Some(reason.into());
        }
        let delta = &choice[content_field];
        self.add_reasoning(delta, context);
        self.is_refusal |= delta["refusal"].as_str().is_some_and(|text| !text.is_empty());
        let parts = items(&delta["content"]).map(|part| &part["text"]);
        for text in parts.chain([&delta["content"], &delta["refusal"]]).filter_map(Value::as_str) {
            if !text.is_empty() {
                self.text += text;
                context.emit(Event::TextDelta(text.into()));
            }
        }
        items(&delta["tool_calls"]).try_for_each(|fragment| self.calls.add(fragment))
    }

    fn add_reasoning(&mut self, delta: &Value, context: &Context) {
        let mut piece = "";
        for field in REASONING_FIELDS {
            let Some(text) = delta[field].as_str() else { continue };
            self.reasoning_fields.insert(field.into(), Value::Null);
            // A server that sends both fields sends the same text in each.
            if piece.is_empty() {
                piece = text;
            }
        }
        if !piece.is_empty() {
            self.reasoning += piece;
            context.emit(Event::ReasoningDelta(piece.into()));
        }
        items(&delta["reasoning_details"]).for_each(|detail| add_detail(&mut self.reasoning_details, detail));
        if !delta["extra_content"].is_null() {
            self.extra_content = Some(delta["extra_content"].clone());
        }
    }

    fn finish(self) -> Result<Reply, Failure> {
        let reason = self.finish_reason.as_deref().map(str::to_ascii_lowercase);
        let promises_calls =
            matches!(reason.as_deref(), Some("tool_calls" | "function_call" | "tool_use" | "tool_call"));
        let stop = match reason.as_deref() {
            None => return Err(Failure::transient("ended its reply without a finish reason")),
            Some(reason @ ("error" | "aborted" | "insufficient_system_resource")) => {
                return Err(Failure::transient(format!(
                    "gave up its reply with the finish reason {reason:?}"
                )));
            }
            Some(_) if self.is_refusal => StopReason::Filtered,
            Some("stop" | "tool_calls" | "function_call") => StopReason::Complete,
            // Compatible servers and gateways pass on their engines' own words.
            Some("eos" | "eos_token" | "end_turn" | "stop_sequence" | "tool_use" | "tool_call") => {
                StopReason::Complete
            }
            Some("length" | "max_tokens" | "model_length") => StopReason::Length,
            Some(
                "content_filter" | "safety" | "recitation" | "prohibited_content" | "refusal" | "sensitive",
            ) => StopReason::Filtered,
            Some(_) => StopReason::Other(self.finish_reason.unwrap_or_default()),
        };
        let mut blocks = Vec::new();
        if !self.reasoning_fields.is_empty() {
            blocks.push(Block::reasoning(self.reasoning, Some(Native::new(DIALECT, self.reasoning_fields))));
        }
        let mut native = Map::new();
        if !self.reasoning_details.is_empty() {
            native.insert("reasoning_details".into(), self.reasoning_details.into());
        }
        native.extend(self.extra_content.map(|content| ("extra_content".into(), content)));
        if !native.is_empty() {
            blocks.push(Block::Native(Native::new(DIALECT, native)));
        }
        if !self.text.is_empty() {
            blocks.push(Block::text(self.text));
        }
        blocks.extend(self.calls.finish(&stop).into_iter().map(Block::ToolCall));
        let stop = unless_calls_are_lost(stop, promises_calls, &blocks);
        Ok(Reply { stop, usage: self.usage, ..Reply::new(blocks) })
    }
}

/// Joins the pieces of a readable detail, since its signature covers the whole. Others come whole.
fn add_detail(details: &mut Vec<Value>, piece: &Value) {
    let readable = piece["type"] == "reasoning.text" || piece["type"] == "reasoning.summary";
    let continues =
        |last: &&mut Value| readable && last["type"] == piece["type"] && last["index"] == piece["index"];
    let Some(last) = details.last_mut().filter(continues) else { return details.push(piece.clone()) };
    for (name, value) in piece.as_object().into_iter().flatten() {
        match (name.as_str(), &mut last[name], value) {
            ("text" | "summary", Value::String(text), Value::String(more)) => *text += more,
            _ if value.is_null() || value == "" => {}
            (_, field, _) => *field = value.clone(),
        }
    }
}

fn usage(wire: &Value) -> Usage {
    let count = |pointer| wire.pointer(pointer).and_then(Value::as_u64);
    let (input_tokens, shown) =
        (count("/prompt_tokens").unwrap_or(0), count("/completion_tokens").unwrap_or(0));
    // Gemini counts its thinking only in the total.
    let unlisted = count("/total_tokens").unwrap_or(0).saturating_sub(input_tokens).saturating_sub(shown);
    Usage {
        input_tokens,
        cache_read_tokens: count("/prompt_tokens_details/cached_tokens")
            .or(count("/prompt_cache_hit_tokens"))
            .unwrap_or(0),
        cache_write_tokens: count("/prompt_tokens_details/cache_write_tokens").unwrap_or(0),
        output_tokens: shown + unlisted,
        reasoning_tokens: count("/completion_tokens_details/reasoning_tokens").unwrap_or(0).max(unlisted),
    }
}

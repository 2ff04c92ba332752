//! Charges each call of a model to the user of a served thread.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::{Block, Context, Event, Model, ModelInfo, ModelRequest, Reply, Result, Usage, host::Host};

const BYTES_PER_TOKEN: u64 = 4;

pub(super) async fn metered_reply(
    model: &dyn Model,
    request: &ModelRequest,
    context: &Context,
) -> Result<Reply> {
    let Some(host) = context.host() else { return model.reply(request, context).await };
    let ModelInfo { provider, name, .. } = model.info();
    let name = format!("{provider}:{name}");
    host.check_budget(&name).await?;

    let mut estimate =
        Estimate { host, model: &name, request, streamed_bytes: Arc::default(), is_owed: true };
    let streamed_bytes = estimate.streamed_bytes.clone();
    let outer = context.clone();
    let counting = context.clone().on_event(move |event| {
        if let Event::TextDelta(text) | Event::ReasoningDelta(text) = &event {
            streamed_bytes.fetch_add(text.len() as u64, Relaxed);
        }
        outer.emit(event);
    });
    let reply = model.reply(request, &counting).await;
    // A request that the provider refused cost nothing.
    let was_begun = context.is_cancelled() || estimate.streamed_bytes.load(Relaxed) > 0;
    estimate.is_owed = reply.is_err() && was_begun;
    let reply = reply?;
    let usage =
        if reply.usage.total() > 0 { reply.usage } else { estimate.usage(text_bytes(&reply.message.blocks)) };
    host.charge(&name, usage).await;
    Ok(reply)
}

/// Charges a reply that is cut off. Providers count tokens only at the end, so a user who cancelled each reply just
/// before that would otherwise never reach a budget.
struct Estimate<'a> {
    host: &'a dyn Host,
    model: &'a str,
    request: &'a ModelRequest,
    streamed_bytes: Arc<AtomicU64>,
    is_owed: bool,
}

impl Estimate<'_> {
    fn usage(&self, output_bytes: u64) -> Usage {
        Usage {
            input_tokens: input_tokens(self.request),
            output_tokens: output_bytes.div_ceil(BYTES_PER_TOKEN),
            ..Usage::default()
        }
    }
}

impl Drop for Estimate<'_> {
    fn drop(&mut self) {
        if self.is_owed {
            drop(self.host.charge(self.model, self.usage(self.streamed_bytes.load(Relaxed))));
        }
    }
}

/// Estimates the tokens of a request from its text.
pub(super) fn input_tokens(request: &ModelRequest) -> u64 {
    let system: usize = request.system.iter().map(String::len).sum();
    let messages: u64 = request.messages.iter().map(|message| text_bytes(&message.blocks)).sum();
    (system as u64 + messages).div_ceil(BYTES_PER_TOKEN)
}

fn text_bytes(blocks: &[Block]) -> u64 {
    let size = |block: &Block| match block {
        Block::Text { text } | Block::Reasoning { text, .. } => text.len() as u64,
        Block::ToolCall(call) => call.arguments.len() as u64,
        Block::ToolResult(result) => text_bytes(&result.blocks),
        _ => 0,
    };
    blocks.iter().map(size).sum()
}

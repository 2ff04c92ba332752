//! Guessing how many tokens a request takes.

use crate::{Block, Message, ModelInfo, ModelRequest};

const MESSAGE_TOKENS: u64 = 3;
const IMAGE_TOKENS: u64 = 1000;

/// Estimates tokens from bytes and not from characters, which suits scripts such as Chinese better.
#[derive(Clone, Copy)]
pub(super) struct TokenEstimator {
    bytes_in_ten_tokens: u64,
}

impl TokenEstimator {
    pub(super) fn of(model: &ModelInfo) -> Self {
        Self { bytes_in_ten_tokens: if model.provider == "anthropic" { 33 } else { 40 } }
    }

    pub(super) fn bytes(self, tokens: u64) -> usize {
        (tokens.saturating_mul(self.bytes_in_ten_tokens) / 10) as usize
    }

    fn tokens(self, bytes: usize) -> u64 {
        bytes as u64 * 10 / self.bytes_in_ten_tokens
    }

    pub(super) fn request(self, request: &ModelRequest) -> u64 {
        let tools = request.tools().iter().map(|tool| {
            tool.name.len()
                + tool.description.len()
                + tool.instructions.as_ref().map_or(0, String::len)
                + json_bytes(&tool.parameters)
        });
        self.tokens(request.system().iter().map(String::len).chain(tools).sum())
            + self.messages(request.messages())
    }

    pub(super) fn messages(self, messages: &[Message]) -> u64 {
        messages.iter().map(|message| MESSAGE_TOKENS + self.blocks(&message.blocks)).sum()
    }

    fn blocks(self, blocks: &[Block]) -> u64 {
        let size = |block: &Block| match block {
            Block::Text { text } | Block::Reasoning { text, .. } => self.tokens(text.len()),
            Block::Image { .. } => IMAGE_TOKENS,
            Block::ToolCall(call) => MESSAGE_TOKENS + self.tokens(call.name.len() + call.arguments.len()),
            Block::ToolResult(result) => MESSAGE_TOKENS + self.blocks(&result.blocks),
            Block::Native(_) | Block::Unknown(_) => 0,
        };
        blocks.iter().map(size).sum()
    }
}

fn json_bytes(value: &serde_json::Value) -> usize {
    use serde_json::Value::*;
    match value {
        String(text) => text.len() + 2,
        Array(items) => 1 + items.iter().map(|item| json_bytes(item) + 1).sum::<usize>(),
        Object(fields) => {
            1 + fields.iter().map(|(name, value)| name.len() + 4 + json_bytes(value)).sum::<usize>()
        }
        Null | Bool(_) | Number(_) => 4,
    }
}

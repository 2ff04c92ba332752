//! Anthropic's Messages dialect.
//!
//! A thinking block is bound to all that came before it, so the server refuses it once anything
//! earlier has changed. The remedy is to leave out all thinking up to that point, from then on.

mod reply;
mod request;
mod schema;

use serde_json::Map;

pub(crate) use self::schema::can_enforce;
pub(super) use self::{
    reply::read,
    request::{default_max_tokens, encode, use_thinking_budget},
};
use super::wire::fields_of_dialect;
use crate::{Block, Message, Native};

const DIALECT: &str = "anthropic";
/// The version that gateways also take. Later ones refuse `temperature`.
pub(super) const VERSION: &str = "2023-06-01";

pub(crate) fn strip_thinking(message: &mut Message) {
    message.blocks.retain(|block| !is_thinking(block));
}

fn is_thinking(block: &Block) -> bool {
    matches!(block, Block::Reasoning { native, .. } if fields_of_dialect(DIALECT, native.as_ref()).is_some())
}

/// Marks a reply that was made without the thinking of the messages before it.
pub(super) fn fresh_start() -> Block {
    Block::Native(Native::new("berth.fresh-start", Map::new()))
}

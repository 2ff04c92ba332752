//! What a model answers, and what that cost.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use crate::{Block, Message, Role};

/// A model's whole reply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Reply {
    /// What it said, and the calls that it made.
    pub message: Message,
    /// Why it stopped.
    pub stop: StopReason,
    /// What it cost. Counts that the server did not give are 0.
    pub usage: Usage,
}

impl Reply {
    /// A complete reply that cost nothing.
    pub fn new(blocks: Vec<Block>) -> Self {
        Self {
            message: Message::new(Role::Assistant, blocks),
            stop: StopReason::Complete,
            usage: Usage::default(),
        }
    }
}

/// Why a reply ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StopReason {
    /// The model said all that it meant to, with or without calls.
    Complete,
    /// It reached the limit on output tokens.
    Length,
    /// The provider's content filter cut it off.
    Filtered,
    /// The provider paused a long turn, and goes on when it is asked again.
    Unfinished,
    /// A reason that this release does not know, in the provider's word.
    #[serde(untagged)]
    Other(String),
}

/// Counts of tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Usage {
    /// All input, cached or not.
    pub input_tokens: u64,
    /// The part of the input that was read from the provider's cache.
    pub cache_read_tokens: u64,
    /// The part of the input that was written to the provider's cache.
    pub cache_write_tokens: u64,
    /// All output, with reasoning.
    pub output_tokens: u64,
    /// The part of the output that was reasoning.
    pub reasoning_tokens: u64,
}

impl Usage {
    /// Input and output together.
    pub fn total(self) -> u64 {
        self.input_tokens.saturating_add(self.output_tokens)
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.input_tokens = self.input_tokens.saturating_add(other.input_tokens);
        self.cache_read_tokens = self.cache_read_tokens.saturating_add(other.cache_read_tokens);
        self.cache_write_tokens = self.cache_write_tokens.saturating_add(other.cache_write_tokens);
        self.output_tokens = self.output_tokens.saturating_add(other.output_tokens);
        self.reasoning_tokens = self.reasoning_tokens.saturating_add(other.reasoning_tokens);
    }
}

//! What the loop needs from a language model.

mod api;
mod chat;
mod failure;
#[cfg(test)]
mod fuzz;
mod http;
mod messages;
mod provider;
mod responses;
mod retry;
mod settings;
mod wire;

use std::{ops::AddAssign, sync::Arc};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::{api::ApiModel, settings::ApiModelBuilder};
pub(crate) use self::{
    chat::Encoded,
    http::{header_map, http_client},
    messages::strip_thinking,
    wire::arguments,
};
use crate::{Block, Context, Message, Result, Role, ToolSpec, shared::Handle};

/// A language model behind some API.
#[async_trait]
pub trait Model: Send + Sync {
    /// What is known of it.
    fn info(&self) -> ModelInfo {
        ModelInfo::new("custom", "model")
    }

    /// The model's next message. Pieces of it go to `context` as they arrive. The future is
    /// dropped if the run is cancelled.
    async fn reply(&self, request: &ModelRequest, context: &Context) -> Result<Reply>;
}

#[async_trait]
impl<M: Model + ?Sized> Model for Arc<M> {
    fn info(&self) -> ModelInfo {
        (**self).info()
    }

    async fn reply(&self, request: &ModelRequest, context: &Context) -> Result<Reply> {
        (**self).reply(request, context).await
    }
}

/// Facts about a model, for profiles, traces and summarization.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ModelInfo {
    /// Such as `anthropic`.
    pub provider: String,
    /// Its name at that provider.
    pub name: String,
    /// How many tokens it can hold.
    pub context_window: Option<u64>,
    /// How many of those are set aside for its reply.
    pub max_output_tokens: Option<u64>,
    /// Whether it obeys [`ModelRequest::response_schema`] while it also has tools.
    pub native_response_format: bool,
}

impl ModelInfo {
    /// A model of which only the name is known.
    pub fn new(provider: impl Into<String>, name: impl Into<String>) -> Self {
        Self {
            provider: provider.into(),
            name: name.into(),
            context_window: None,
            max_output_tokens: None,
            native_response_format: false,
        }
    }
}

/// What a model is asked. Cloning it does not copy the conversation.
#[derive(Clone, Debug)]
pub struct ModelRequest {
    pub(crate) system: Vec<String>,
    /// How many of those are the caller's and the profile's.
    pub(crate) fixed_parts: usize,
    pub(crate) messages: Arc<Vec<Message>>,
    /// Shared with other requests for as long as messages are only added.
    pub(crate) encoded: Handle<Encoded>,
    pub(crate) tools: Arc<Vec<ToolSpec>>,
    pub(crate) response_schema: Option<Arc<(String, Value)>>,
}

impl ModelRequest {
    /// A request with no system prompt and no tools.
    pub fn new(messages: Vec<Message>) -> Self {
        Self {
            system: Vec::new(),
            fixed_parts: 0,
            messages: Arc::new(messages),
            encoded: Handle::default(),
            tools: Arc::default(),
            response_schema: None,
        }
    }

    /// The parts of the system prompt, which are sent with blank lines between them.
    pub fn system(&self) -> &[String] {
        &self.system
    }

    /// The parts of the system prompt, to change.
    pub fn system_mut(&mut self) -> &mut Vec<String> {
        &mut self.system
    }

    /// The conversation.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// The conversation, to change.
    pub fn messages_mut(&mut self) -> &mut Vec<Message> {
        self.encoded = Handle::default();
        Arc::make_mut(&mut self.messages)
    }

    pub(crate) fn with_messages(&self, messages: Vec<Message>) -> Self {
        Self { messages: Arc::new(messages), encoded: Handle::default(), ..self.clone() }
    }

    /// The tools on offer.
    pub fn tools(&self) -> &[ToolSpec] {
        &self.tools
    }

    /// The tools on offer, to change. Removing one hides it, but does not stop a call to it.
    pub fn tools_mut(&mut self) -> &mut Vec<ToolSpec> {
        Arc::make_mut(&mut self.tools)
    }

    /// The name and JSON Schema that the final answer must fit.
    pub fn response_schema(&self) -> Option<(&str, &Value)> {
        self.response_schema.as_deref().map(|(name, schema)| (name.as_str(), schema))
    }

    /// Done last, so that middleware which hides a tool hides its instructions too.
    pub(crate) fn with_tool_instructions(mut self) -> Self {
        let at = self.fixed_parts.min(self.system.len());
        self.system.splice(at..at, self.tools.iter().filter_map(|tool| tool.instructions.clone()));
        self
    }
}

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

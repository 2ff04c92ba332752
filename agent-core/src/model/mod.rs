//! What the loop needs from a language model.

mod chat;
mod failure;
mod http;
mod retry;

use std::{ops::AddAssign, sync::Arc};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

pub use self::chat::{ChatCompletions, ChatCompletionsBuilder};
use crate::{Block, Context, Error, ErrorKind, Message, Result, Role, ToolSpec};

/// A language model behind some API.
#[async_trait]
pub trait Model: Send + Sync {
    /// The model's next message. Pieces of it go to `context` as they arrive. The future is
    /// dropped if the run is cancelled.
    async fn reply(&self, request: &ModelRequest, context: &Context) -> Result<Reply>;
}

#[async_trait]
impl<M: Model + ?Sized> Model for Arc<M> {
    async fn reply(&self, request: &ModelRequest, context: &Context) -> Result<Reply> {
        (**self).reply(request, context).await
    }
}

/// The model that `spec` names, set up from the environment.
///
/// `openai-chat:NAME` is [`ChatCompletions::from_env`].
pub fn model_from_spec(spec: &str) -> Result<Arc<dyn Model>> {
    match spec.split_once(':') {
        Some((chat::DIALECT, name)) => Ok(Arc::new(ChatCompletions::from_env(name).build()?)),
        _ => {
            let remedy =
                "write it as openai-chat:NAME, and set OPENAI_BASE_URL for a server other than OpenAI's";
            Err(Error::new(
                ErrorKind::Config,
                format!("the model {spec:?} names no known provider; {remedy}"),
            ))
        }
    }
}

/// What a model is asked. Cloning it does not copy the conversation.
#[derive(Clone, Debug)]
pub struct ModelRequest {
    pub(crate) system: Vec<String>,
    pub(crate) messages: Arc<Vec<Message>>,
    pub(crate) tools: Arc<Vec<ToolSpec>>,
}

impl ModelRequest {
    /// A request with no system prompt and no tools.
    pub fn new(messages: Vec<Message>) -> Self {
        Self { system: Vec::new(), messages: Arc::new(messages), tools: Arc::default() }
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
        Arc::make_mut(&mut self.messages)
    }

    /// The tools on offer.
    pub fn tools(&self) -> &[ToolSpec] {
        &self.tools
    }

    /// The tools on offer, to change. Removing one hides it, but does not stop a call to it.
    pub fn tools_mut(&mut self) -> &mut Vec<ToolSpec> {
        Arc::make_mut(&mut self.tools)
    }
}

/// A model's whole reply.
#[derive(Clone, Debug, PartialEq)]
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
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StopReason {
    /// The model said all that it meant to, with or without calls.
    Complete,
    /// It reached the limit on output tokens.
    Length,
    /// The provider's content filter cut it off.
    Filtered,
    /// A reason that this release does not know, in the provider's word.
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

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.input_tokens = self.input_tokens.saturating_add(other.input_tokens);
        self.cache_read_tokens = self.cache_read_tokens.saturating_add(other.cache_read_tokens);
        self.cache_write_tokens = self.cache_write_tokens.saturating_add(other.cache_write_tokens);
        self.output_tokens = self.output_tokens.saturating_add(other.output_tokens);
        self.reasoning_tokens = self.reasoning_tokens.saturating_add(other.reasoning_tokens);
    }
}

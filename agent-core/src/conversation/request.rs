//! What a model is asked.

use std::{fmt, sync::Arc};

use serde_json::Value;

use crate::{Message, shared::Handle};

/// What a model is asked. Cloning it does not copy the conversation.
#[derive(Clone, Debug)]
pub struct ModelRequest {
    pub(crate) system: Vec<String>,
    /// How many parts of the system prompt are the caller's and the profile's.
    pub(crate) fixed_parts: usize,
    pub(crate) messages: Arc<Vec<Message>>,
    /// The encoded messages are shared with other requests for as long as messages are only added.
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

    /// Adds the tools' instructions to the system prompt. This is done last, so that middleware which hides a
    /// tool hides its instructions too.
    pub(crate) fn with_tool_instructions(mut self) -> Self {
        let at = self.fixed_parts.min(self.system.len());
        self.system.splice(at..at, self.tools.iter().filter_map(|tool| tool.instructions.clone()));
        self
    }
}

/// A tool as the model sees it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ToolSpec {
    /// Up to 64 ASCII letters, digits, `_` and `-`.
    pub name: String,
    /// What it does, and when to use it.
    pub description: String,
    /// The JSON Schema of its arguments, which is of type `object`.
    pub parameters: Value,
    /// Text for the system prompt, which is there only while the tool is on offer.
    pub instructions: Option<String>,
}

impl ToolSpec {
    /// Describes a tool.
    pub fn new(name: impl Into<String>, description: impl Into<String>, parameters: Value) -> Self {
        Self { name: name.into(), description: description.into(), parameters, instructions: None }
    }

    /// Adds [`Self::instructions`].
    #[must_use]
    pub fn with_instructions(self, text: impl Into<String>) -> Self {
        Self { instructions: Some(text.into()), ..self }
    }
}

/// The first messages of a conversation, already encoded as JSON for one provider.
///
/// Every request carries the whole conversation, so the Chat Completions dialect keeps its work here.
#[derive(Clone, Default)]
pub(crate) struct Encoded {
    pub(crate) provider: &'static str,
    /// Whether these messages use the field `reasoning_content`.
    pub(crate) thinks: bool,
    /// How many messages `json` covers.
    pub(crate) count: usize,
    /// One JSON object for each message, each followed by a comma.
    pub(crate) json: String,
}

impl fmt::Debug for Encoded {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Encoded").field("count", &self.count).finish_non_exhaustive()
    }
}

//! The conversation, in a form that belongs to no provider.

use std::time::SystemTime;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use crate::ToolError;

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Who it is from.
    pub role: Role,
    /// Its content, in order.
    pub blocks: Vec<Block>,
    /// Names it within its thread. Only an [`AgentService`](crate::AgentService) sets it, and no model sees it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// When the service added it, in the form of RFC 3339.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub created_at: Option<String>,
}

impl Message {
    /// A message of these blocks.
    pub fn new(role: Role, blocks: Vec<Block>) -> Self {
        Self { role, blocks, id: None, created_at: None }
    }

    /// Gives it an id and the present time, unless it has them.
    pub(crate) fn stamp(&mut self) {
        self.id.get_or_insert_with(|| uuid::Uuid::new_v4().to_string());
        self.created_at
            .get_or_insert_with(|| humantime::format_rfc3339_millis(SystemTime::now()).to_string());
    }

    /// Text from the user.
    pub fn user(text: impl Into<String>) -> Self {
        Self::new(Role::User, vec![Block::text(text)])
    }

    /// Its text blocks, joined.
    pub fn text(&self) -> String {
        text_of(&self.blocks)
    }

    /// The calls that it makes.
    pub fn tool_calls(&self) -> impl Iterator<Item = &ToolCall> {
        self.blocks.iter().filter_map(|block| match block {
            Block::ToolCall(call) => Some(call),
            _ => None,
        })
    }

    pub(crate) fn is_answer(&self) -> bool {
        self.role == Role::Assistant && self.tool_calls().next().is_none()
    }

    /// The results that it carries.
    pub fn tool_results(&self) -> impl Iterator<Item = &ToolResult> {
        self.blocks.iter().filter_map(|block| match block {
            Block::ToolResult(result) => Some(result),
            _ => None,
        })
    }
}

/// The author of a [`Message`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// The person, or the program that stands for them.
    User,
    /// The model.
    Assistant,
    /// The tools, answering the calls of the assistant's last message.
    Tool,
}

/// A part of a [`Message`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Block {
    /// Plain text.
    #[non_exhaustive]
    Text {
        /// The text.
        text: String,
    },
    /// A picture.
    #[non_exhaustive]
    Image {
        /// The image's format, such as `image/png`.
        media_type: String,
        /// The file, in standard Base64.
        base64: String,
    },
    /// What the model thought before it answered.
    #[non_exhaustive]
    Reasoning {
        /// The readable part, which may be empty.
        text: String,
        /// What the provider needs to be given it back.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        native: Option<Native>,
    },
    /// A request to run a tool.
    ToolCall(ToolCall),
    /// The answer to such a request.
    ToolResult(ToolResult),
    /// Content that only its provider understands.
    Native(Native),
    /// A block of a kind that this release does not know. It is saved again as it was, and not sent.
    #[serde(untagged)]
    Unknown(Value),
}

impl Block {
    /// A block of text.
    pub fn text(text: impl Into<String>) -> Self {
        Self::Text { text: text.into() }
    }

    /// Its text, if it is a block of text.
    pub fn as_text(&self) -> Option<&str> {
        match self {
            Self::Text { text } => Some(text),
            _ => None,
        }
    }

    /// A picture, from the bytes of its file.
    pub fn image(media_type: impl Into<String>, bytes: &[u8]) -> Self {
        use base64::{Engine, prelude::BASE64_STANDARD};
        Self::Image { media_type: media_type.into(), base64: BASE64_STANDARD.encode(bytes) }
    }

    /// A block of reasoning.
    pub fn reasoning(text: impl Into<String>, native: Option<Native>) -> Self {
        Self::Reasoning { text: text.into(), native }
    }
}

/// A provider's own fields. They go back to the dialect that they came from, and to no other.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Native {
    /// The dialect's name, such as `openai-chat`.
    pub dialect: String,
    /// The fields.
    pub fields: Map<String, Value>,
}

impl Native {
    /// Fields that belong to `dialect`.
    pub fn new(dialect: impl Into<String>, fields: Map<String, Value>) -> Self {
        Self { dialect: dialect.into(), fields }
    }
}

/// The model's request to run a tool.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ToolCall {
    /// Pairs it with its result. It is unique within its message only.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// A JSON object as the model wrote it, or `{}` if the call is malformed.
    pub arguments: String,
    /// What was wrong with the arguments. Such a call is answered with an error and never run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub malformed: Option<String>,
    /// The provider's other fields, such as a signature.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub native: Option<Native>,
}

impl ToolCall {
    /// A call with these arguments. Blank ones mean `{}`; any but a JSON object make it malformed.
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: &str) -> Self {
        let arguments = if arguments.trim().is_empty() { "{}" } else { arguments };
        // Servers refuse a history that holds broken arguments, so those are not kept.
        let (arguments, malformed) = match serde_json::from_str(arguments) {
            Ok(Value::Object(_)) => (arguments, None),
            Ok(_) => ("{}", Some("they are not a JSON object".to_owned())),
            Err(error) => ("{}", Some(format!("they are not valid JSON ({error})"))),
        };
        Self { id: id.into(), name: name.into(), arguments: arguments.into(), malformed, native: None }
    }

    /// The arguments as a `T`, or an error that tells the model what to correct.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, ToolError> {
        serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(&self.arguments))
            .map_err(|error| ToolError::new(format!("wrong arguments for {}: {error}", self.name)))
    }
}

/// A call on its way to a tool.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Invocation {
    /// What the model asked for.
    pub call: ToolCall,
    /// A random id, which is in the state before the call is dispatched. A resumed run repeats it, so it
    /// serves as an idempotency key.
    pub execution_id: String,
}

impl Invocation {
    /// `call`, with a new execution id.
    pub fn new(call: ToolCall) -> Self {
        Self { call, execution_id: uuid::Uuid::new_v4().simple().to_string() }
    }
}

/// The answer to a [`ToolCall`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ToolResult {
    /// The [`ToolCall::id`] that it answers.
    pub call_id: String,
    /// Text and images.
    pub blocks: Vec<Block>,
    /// Whether the call failed. A command that ran has not failed, whatever its exit code.
    pub is_error: bool,
}

impl ToolResult {
    /// The result of a call that worked.
    pub fn success(call: &ToolCall, blocks: Vec<Block>) -> Self {
        Self { call_id: call.id.clone(), blocks, is_error: false }
    }

    /// The result of a call that failed. Its text says so too, since not every dialect has a flag.
    pub fn error(call: &ToolCall, message: &str) -> Self {
        Self {
            call_id: call.id.clone(),
            blocks: vec![Block::text(format!("Error: {message}"))],
            is_error: true,
        }
    }

    /// Its text blocks, joined.
    pub fn text(&self) -> String {
        text_of(&self.blocks)
    }
}

pub(crate) fn text_of(blocks: &[Block]) -> String {
    blocks.iter().filter_map(Block::as_text).collect::<Vec<_>>().join("\n")
}

/// Puts `text` in the place of all the text blocks, and keeps the images.
pub(crate) fn replace_text(blocks: &mut Vec<Block>, text: String) {
    blocks.retain(|block| block.as_text().is_none());
    blocks.insert(0, Block::text(text));
}

/// The arguments of a call as text, whether they came as text or parsed.
pub(crate) fn arguments_text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        parsed => parsed.to_string(),
    }
}

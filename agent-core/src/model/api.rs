//! A model behind an HTTP API, in any of the three dialects.

use std::time::Duration;

use async_trait::async_trait;
use serde_json::Value;

use super::{
    ApiModelBuilder, chat,
    failure::Failure,
    http::{Body, Endpoint},
    messages,
    provider::Dialect,
    responses,
    settings::Settings,
};
use crate::{Block, Context, Error, ErrorKind, Event, Model, ModelInfo, ModelRequest, Reply, Result, Retry};

/// A model that speaks Chat Completions, OpenAI Responses or Anthropic Messages.
#[derive(Clone, Debug)]
pub struct ApiModel {
    pub(super) settings: Settings,
    pub(super) endpoint: Endpoint,
}

impl ApiModel {
    /// The model `provider:name`, with the provider's key and URL from the environment.
    pub fn new(spec: impl Into<String>) -> Result<Self> {
        Self::builder(spec).build()
    }

    /// Settings for the model `provider:name`.
    pub fn builder(spec: impl Into<String>) -> ApiModelBuilder {
        ApiModelBuilder::new(spec.into())
    }

    /// The JSON that would be sent for `request`.
    pub fn body(&self, request: &ModelRequest, context: &Context) -> Value {
        serde_json::from_str(&self.encode(request, context)).unwrap_or_default()
    }

    fn encode(&self, request: &ModelRequest, context: &Context) -> String {
        let settings = &self.settings;
        let text_only = settings.options.text_only.then(|| without_images(request)).flatten();
        let request = text_only.as_ref().unwrap_or(request);
        let mut body = match settings.provider.dialect {
            Dialect::Chat => chat::encode(settings, request, context),
            Dialect::Responses => responses::encode(settings, request, context),
            Dialect::Messages => messages::encode(settings, request),
        };
        settings.options.parameters.iter().for_each(|(name, value)| merge(&mut body[name], value));
        let mut body = body.to_string();
        if matches!(settings.provider.dialect, Dialect::Chat) {
            chat::add_messages(&mut body, request, settings.provider.name);
        }
        body
    }

    async fn send(&self, request: &ModelRequest, context: &Context) -> Result<Reply> {
        let read = |body| self.read(body, context);
        self.endpoint.post(self.encode(request, context).into(), context, read).await
    }

    pub(super) async fn read(&self, body: Body, context: &Context) -> Result<Reply, Failure> {
        let body = body.checked()?;
        match self.settings.provider.dialect {
            Dialect::Chat => chat::read(body, context).await,
            Dialect::Responses => responses::read(body, context).await,
            Dialect::Messages => messages::read(body, context).await,
        }
    }
}

#[async_trait]
impl Model for ApiModel {
    fn info(&self) -> ModelInfo {
        let Settings { provider, name, options, is_official } = &self.settings;
        ModelInfo {
            context_window: options.context_window,
            max_output_tokens: match provider.dialect {
                Dialect::Messages => Some(messages::max_tokens(options)),
                _ => options.max_output_tokens,
            },
            native_response_format: *is_official && matches!(provider.variables, "OPENAI" | "ANTHROPIC"),
            ..ModelInfo::new(provider.name, name)
        }
    }

    async fn reply(&self, request: &ModelRequest, context: &Context) -> Result<Reply> {
        let error = match self.send(request, context).await {
            Ok(reply) => return Ok(reply),
            Err(error) => error,
        };
        let retry = |without: &str| {
            context.emit(Event::Retry(Retry::new(Duration::ZERO, format!("{error}; leaving {without} out"))));
        };
        if says(&error, &[messages::STALE_THINKING]) {
            retry("earlier reasoning");
            let mut request = request.clone();
            request.messages_mut().iter_mut().for_each(messages::strip_thinking);
            let mut reply = self.send(&request, context).await?;
            reply.message.blocks.insert(0, messages::fresh_start());
            return Ok(reply);
        }
        // No endpoint tells whether a model can see. An image stays in the history, so without
        // this one look at a chart would end a text-only model's conversation for good.
        if says(&error, &["image", "multimodal"])
            && let Some(request) = without_images(request)
        {
            retry("the images");
            return self.send(&request, context).await;
        }
        Err(error)
    }
}

fn says(error: &Error, words: &[&str]) -> bool {
    let message = error.to_string().to_lowercase();
    matches!(error.kind(), ErrorKind::ModelRejected | ErrorKind::ModelUnavailable)
        && words.iter().any(|word| message.contains(word))
}

/// Replaces each image by a note. It returns `None` if the request has no image.
fn without_images(request: &ModelRequest) -> Option<ModelRequest> {
    fn replace(blocks: &mut [Block]) -> usize {
        let replace_one = |block: &mut Block| match block {
            Block::ToolResult(result) => replace(&mut result.blocks),
            Block::Image { .. } => {
                *block = Block::text("[The image is left out: this model cannot take it.]");
                1
            }
            _ => 0,
        };
        blocks.iter_mut().map(replace_one).sum()
    }
    let mut request = request.clone();
    let replaced: usize = request.messages_mut().iter_mut().map(|message| replace(&mut message.blocks)).sum();
    (replaced > 0).then_some(request)
}

fn merge(into: &mut Value, value: &Value) {
    match value {
        Value::Object(fields) if into.is_object() => {
            fields.iter().for_each(|(name, value)| merge(&mut into[name], value))
        }
        _ => *into = value.clone(),
    }
}

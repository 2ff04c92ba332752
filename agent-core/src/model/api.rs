//! A model behind an HTTP API, in any of the three dialects.

use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use serde_json::Value;

use super::{
    ApiModelBuilder, chat,
    failure::Failure,
    http::{Body, Endpoint},
    messages,
    provider::Dialect,
    recovery::{Adaptations, Learned},
    responses,
    settings::Settings,
    window::{self, Told},
};
use crate::{Context, Event, Model, ModelInfo, ModelRequest, Reply, Result, Retry};

/// Each remedy changes the request, so this is reached only by a server that refuses everything.
const MOST_REMEDIES: u32 = 16;

/// A model that speaks Chat Completions, OpenAI Responses or Anthropic Messages.
#[derive(Clone)]
pub struct ApiModel {
    pub(super) settings: Settings,
    pub(super) endpoint: Endpoint,
    pub(super) fallbacks: Vec<Arc<dyn Model>>,
    pub(super) told: Arc<OnceLock<Told>>,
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
        let adaptations = self.adaptations(context).unwrap_or_default();
        let request = adaptations.request(request);
        serde_json::from_str(&self.encode(&self.fields(&request, &adaptations, context), &request))
            .unwrap_or_default()
    }

    fn key(&self) -> String {
        format!("{}:{}", self.settings.provider.name, self.settings.name)
    }

    fn adaptations(&self, context: &Context) -> Result<Adaptations> {
        let mut adaptations = context.slot::<Learned>()?.0.remove(&self.key()).unwrap_or_default();
        adaptations.cannot_see |= self.settings.options.text_only;
        Ok(adaptations)
    }

    /// Encodes a request, except for the messages of the Chat Completions dialect.
    fn fields(&self, request: &ModelRequest, adaptations: &Adaptations, context: &Context) -> Value {
        let settings = &self.settings;
        let mut body = match settings.provider.dialect {
            Dialect::Chat => chat::encode(settings, request, context),
            Dialect::Responses => responses::encode(settings, request, context),
            Dialect::Messages => messages::encode(settings, request, self.max_tokens()),
        };
        settings.options.parameters.iter().for_each(|(name, value)| merge(&mut body[name], value));
        adaptations.change_fields(&mut body);
        body
    }

    fn encode(&self, fields: &Value, request: &ModelRequest) -> String {
        let Settings { provider, name, .. } = &self.settings;
        let mut body = fields.to_string();
        match provider.dialect {
            Dialect::Chat if chat::needs_cache_marks(provider.name, name) => {
                chat::add_marked_messages(&mut body, request, provider.name)
            }
            Dialect::Chat => chat::add_messages(&mut body, request, provider.name),
            Dialect::Responses | Dialect::Messages => {}
        }
        body
    }

    fn context_window(&self) -> Option<u64> {
        self.settings.options.context_window.or(self.told.get().and_then(|told| told.context_window))
    }

    fn max_tokens(&self) -> u64 {
        let most = self.told.get().and_then(|told| told.max_output_tokens);
        let usual = || messages::default_max_tokens(self.context_window()).min(most.unwrap_or(u64::MAX));
        self.settings.options.max_output_tokens.unwrap_or_else(usual)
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
            context_window: self.context_window(),
            max_output_tokens: match provider.dialect {
                Dialect::Messages => Some(self.max_tokens()),
                _ => options.max_output_tokens,
            },
            native_response_format: *is_official && matches!(provider.variables, "OPENAI" | "ANTHROPIC"),
            ..ModelInfo::new(provider.name, name)
        }
    }

    async fn learn_limits(&self) {
        if self.settings.options.context_window.is_none()
            && self.told.get().is_none()
            && let Some(told) = window::ask(&self.settings, &self.endpoint).await
        {
            let _ = self.told.set(told);
        }
    }

    fn fallbacks(&self) -> &[Arc<dyn Model>] {
        &self.fallbacks
    }

    async fn reply(&self, original: &ModelRequest, context: &Context) -> Result<Reply> {
        let mut adaptations = self.adaptations(context)?;
        let mut remedies = Vec::new();
        let mut reply = loop {
            let request = adaptations.request(original);
            let fields = self.fields(&request, &adaptations, context);
            let body = self.encode(&fields, &request).into();
            let failure = match self.endpoint.post(body, context, |body| self.read(body, context)).await {
                Ok(reply) => break reply,
                Err(failure) => failure,
            };
            let remedy = adaptations.remedy(&failure, &request, &fields, self.settings.provider.dialect);
            let Some(remedy) = remedy.filter(|_| remedies.len() < MOST_REMEDIES as usize) else {
                return Err(self.endpoint.give_up(&failure));
            };
            let reason = format!("{}; {remedy}", self.endpoint.describe(&failure));
            context.emit(Event::Retry(Retry::new(Duration::ZERO, reason)));
            remedies.push(remedy);
        };
        if adaptations.starts_fresh {
            reply.message.blocks.insert(0, messages::fresh_start());
        }
        if !remedies.is_empty() {
            // A setting must not outlast a change of the config.
            adaptations.cannot_see &= !self.settings.options.text_only;
            context.update_slot(|Learned(all)| all.insert(self.key(), adaptations))?;
        }
        Ok(reply)
    }
}

impl fmt::Debug for ApiModel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { settings, endpoint, .. } = self;
        formatter
            .debug_struct("ApiModel")
            .field("settings", settings)
            .field("endpoint", endpoint)
            .finish_non_exhaustive()
    }
}

fn merge(into: &mut Value, value: &Value) {
    match value {
        Value::Object(fields) if into.is_object() => {
            fields.iter().for_each(|(name, value)| merge(&mut into[name], value))
        }
        _ => *into = value.clone(),
    }
}

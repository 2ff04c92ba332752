//! The Chat Completions dialect, as OpenAI and the servers compatible with it speak it.

mod calls;
mod reply;
mod request;

use std::time::Duration;

use async_trait::async_trait;
use reqwest::Url;
use serde_json::{Map, Value};

use self::request::Images;
use super::http::{Endpoint, Limits, Variables};
use crate::{Context, Error, ErrorKind, Event, Model, ModelRequest, Reply, Result, Retry};

pub(super) const DIALECT: &str = "openai-chat";
const OPENAI_URL: &str = "https://api.openai.com/v1";
const OPENAI_HOST: &str = "api.openai.com";
const VARIABLES: Variables = Variables { url: "OPENAI_BASE_URL", key: "OPENAI_API_KEY" };

/// A model behind a `/chat/completions` endpoint.
#[derive(Clone, Debug)]
pub struct ChatCompletions {
    name: String,
    parameters: Map<String, Value>,
    endpoint: Endpoint,
}

impl ChatCompletions {
    /// Settings for the model `name`. It ignores `OPENAI_API_KEY`, so that the key cannot reach
    /// another provider by accident.
    pub fn builder(name: impl Into<String>) -> ChatCompletionsBuilder {
        ChatCompletionsBuilder {
            name: name.into(),
            base_url: None,
            api_key: None,
            parameters: Map::new(),
            limits: Limits::default(),
        }
    }

    /// Like [`Self::builder`], starting from `OPENAI_BASE_URL` and `OPENAI_API_KEY`.
    pub fn from_env(name: impl Into<String>) -> ChatCompletionsBuilder {
        let variable = |name| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned());
        ChatCompletionsBuilder {
            base_url: variable(VARIABLES.url),
            api_key: variable(VARIABLES.key),
            ..Self::builder(name)
        }
    }

    async fn send(&self, request: &ModelRequest, images: Images, context: &Context) -> Result<Reply> {
        let body = request::encode(&self.name, &self.parameters, request, images);
        self.endpoint.post(body, context, |body| reply::read(body, context)).await
    }
}

#[async_trait]
impl Model for ChatCompletions {
    async fn reply(&self, request: &ModelRequest, context: &Context) -> Result<Reply> {
        match self.send(request, Images::Send, context).await {
            // No endpoint tells whether a model can see. An image stays in the history, so without
            // this one look at a chart would end a text-only model's conversation for good.
            Err(error) if blames_an_image(&error) && request::has_images(request) => {
                context.emit(Event::Retry(Retry::new(
                    Duration::ZERO,
                    format!("{error}; leaving the images out"),
                )));
                self.send(request, Images::Omit, context).await
            }
            result => result,
        }
    }
}

fn blames_an_image(error: &Error) -> bool {
    let message = error.to_string().to_lowercase();
    matches!(error.kind(), ErrorKind::ModelRejected | ErrorKind::ModelUnavailable)
        && ["image", "multimodal"].iter().any(|word| message.contains(word))
}

/// Settings for a [`ChatCompletions`] model.
#[derive(Clone)]
#[must_use]
pub struct ChatCompletionsBuilder {
    name: String,
    base_url: Option<String>,
    api_key: Option<String>,
    parameters: Map<String, Value>,
    limits: Limits,
}

impl ChatCompletionsBuilder {
    /// The URL that `/chat/completions` is added to. The default is `https://api.openai.com/v1`.
    pub fn base_url(mut self, url: impl Into<String>) -> Self {
        self.base_url = Some(url.into());
        self
    }

    /// The bearer token. Only OpenAI's own host is sure to need one.
    pub fn api_key(mut self, key: impl Into<String>) -> Self {
        self.api_key = Some(key.into());
        self
    }

    /// Adds a field to every request, such as `temperature`, `max_tokens` or `reasoning_effort`.
    /// It cannot replace `model`, `messages`, `tools`, `stream` or `stream_options`.
    pub fn parameter(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.parameters.insert(name.into(), value.into());
        self
    }

    /// How often a request is sent again after a passing fault. The default is 2.
    pub fn max_retries(mut self, retries: u32) -> Self {
        self.limits.retries = retries;
        self
    }

    /// The limit on one attempt, to the end of its reply. The default is 10 minutes.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.limits.attempt = timeout;
        self
    }

    /// How long the server may send nothing. The default is 5 minutes.
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.limits.silence = timeout;
        self
    }

    /// Checks the settings and makes the model. It connects on its first request.
    pub fn build(self) -> Result<ChatCompletions> {
        let given = |value: Option<String>| {
            value.map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
        };
        let wrong = |message: &str| Err(Error::new(ErrorKind::Config, message));
        let Some(name) = given(Some(self.name)) else {
            return wrong("the model has no name; write it as openai-chat:NAME");
        };
        // The URL is not quoted: the usual mistake is a key in the wrong variable.
        let Some(url) = endpoint_url(given(self.base_url).as_deref().unwrap_or(OPENAI_URL)) else {
            return wrong(
                "the base URL is not an HTTP address; write OPENAI_BASE_URL like http://localhost:11434/v1",
            );
        };
        let key = given(self.api_key);
        if key.is_none() && url.host_str() == Some(OPENAI_HOST) {
            return wrong(
                "there is no API key for OpenAI; set OPENAI_API_KEY, or set OPENAI_BASE_URL to another server",
            );
        }
        if let Some(field) = request::OWN_FIELDS.iter().find(|field| self.parameters.contains_key(**field)) {
            return wrong(&format!("the parameter {field:?} is set by the agent; remove it"));
        }
        Ok(ChatCompletions {
            name,
            parameters: self.parameters,
            endpoint: Endpoint::new(url, key, self.limits, VARIABLES)?,
        })
    }
}

fn endpoint_url(base: &str) -> Option<Url> {
    let mut url = Url::parse(base).ok().filter(|url| matches!(url.scheme(), "http" | "https"))?;
    url.set_path(&format!("{}/chat/completions", url.path().trim_end_matches('/')));
    Some(url)
}

//! Setting up an [`ApiModel`].

use std::{sync::Arc, time::Duration};

use reqwest::Url;
use serde_json::{Map, Value};

use super::{
    ApiModel,
    http::{Credential, Endpoint, Limits},
    provider::{Dialect, PROVIDERS, Provider},
    retry::FEW_RETRIES,
};
use crate::{Error, Model, Result};

/// What the dialects need to write a request.
#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub(super) provider: &'static Provider,
    pub(super) name: String,
    /// Whether the server is the provider's own, and not one that imitates it.
    pub(super) is_official: bool,
    pub(super) options: Options,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Options {
    pub(super) parameters: Map<String, Value>,
    pub(super) context_window: Option<u64>,
    pub(super) max_output_tokens: Option<u64>,
    pub(super) reasoning_effort: Option<String>,
    pub(super) text_only: bool,
}

/// Settings for an [`ApiModel`].
#[derive(Clone)]
#[must_use]
pub struct ApiModelBuilder {
    spec: String,
    base_url: Option<String>,
    api_key: Option<String>,
    headers: Vec<(String, String)>,
    options: Options,
    limits: Limits,
    fallbacks: Vec<Arc<dyn Model>>,
}

impl ApiModelBuilder {
    pub(super) fn new(spec: String) -> Self {
        Self {
            spec,
            base_url: None,
            api_key: None,
            headers: Vec::new(),
            options: Options::default(),
            limits: Limits::default(),
            fallbacks: Vec::new(),
        }
    }

    /// The server. The provider's key variable is then ignored, so that a key cannot reach
    /// another server by accident.
    pub fn base_url(mut self, url: impl Into<String>) -> Self {
        self.base_url = Some(url.into());
        self
    }

    /// The API key.
    pub fn api_key(mut self, key: impl Into<String>) -> Self {
        self.api_key = Some(key.into());
        self
    }

    /// Adds a header to every request.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// Adds a field to every request, in the dialect's own terms, such as `temperature`. It cannot
    /// replace the model, the conversation, the tools or the streaming.
    pub fn parameter(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.options.parameters.insert(name.into(), value.into());
        self
    }

    /// How many tokens the model can hold. Summarization and offloading scale to it. By default the server is asked.
    pub fn context_window(mut self, tokens: u64) -> Self {
        self.options.context_window = Some(tokens);
        self
    }

    /// The longest reply, with its reasoning. Only Anthropic needs one, and by default gets 32,000, or a
    /// quarter of the context window if that is less.
    pub fn max_output_tokens(mut self, tokens: u64) -> Self {
        self.options.max_output_tokens = Some(tokens);
        self
    }

    /// How hard the model is to think, in the provider's word, such as `low` or `high`.
    pub fn reasoning_effort(mut self, effort: impl Into<String>) -> Self {
        self.options.reasoning_effort = Some(effort.into());
        self
    }

    /// Sends a note in the place of each image.
    pub fn text_only(mut self) -> Self {
        self.options.text_only = true;
        self
    }

    /// How often a request is sent again after a transient fault. By default a rate limit or an overload is
    /// retried 8 times, over more than a minute. Other faults are retried twice, and so are all if it has a fallback.
    pub fn max_retries(mut self, retries: u32) -> Self {
        self.limits.retries = Some(retries);
        self
    }

    /// Adds a model that is asked when this one, and each fallback before it, has failed.
    pub fn fallback(mut self, model: impl Model + 'static) -> Self {
        self.fallbacks.push(Arc::new(model));
        self
    }

    /// The limit on one attempt, to the end of its reply. The default is 2 hours.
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
    pub fn build(self) -> Result<ApiModel> {
        let (provider, name) = parse(&self.spec)?;
        let dialect = provider.dialect;
        let prefix = provider.variables;
        let variable = |suffix| {
            given(std::env::var_os(format!("{prefix}_{suffix}")).map(|value| value.to_string_lossy().into()))
        };
        let own_url = given(self.base_url);
        let from_env = |suffix| variable(suffix).filter(|_| own_url.is_none());
        let base = own_url.clone().or_else(|| variable("BASE_URL"));
        // The URL is not quoted: the usual mistake is a key in the wrong variable.
        let url = endpoint_url(base.as_deref().unwrap_or(provider.url), dialect).ok_or_else(|| {
            Error::config(format!(
                "the base URL is not an HTTP address; write {prefix}_BASE_URL like {}",
                provider.url
            ))
        })?;
        let key = given(self.api_key).or_else(|| from_env("API_KEY"));
        let credential = match dialect {
            Dialect::Messages => {
                key.map(Credential::ApiKey).or_else(|| from_env("AUTH_TOKEN").map(Credential::Bearer))
            }
            _ => key.map(Credential::Bearer),
        };
        let is_official =
            url.scheme() == "https" && Url::parse(provider.url).is_ok_and(|own| own.host() == url.host());
        if credential.is_none() && is_official {
            let provider = provider.name;
            return Err(Error::config(match own_url {
                Some(_) => format!(
                    "there is no API key for {provider}; {prefix}_API_KEY is not read when a base URL is given, so give the key too"
                ),
                None => format!(
                    "there is no API key for {provider}; set {prefix}_API_KEY, or set {prefix}_BASE_URL to another server"
                ),
            }));
        }
        if let Some(field) =
            dialect.own_fields().iter().find(|field| self.options.parameters.contains_key(**field))
        {
            return Err(Error::config(format!("the parameter {field:?} is set by the agent; remove it")));
        }
        let Options { context_window, max_output_tokens, .. } = self.options;
        if context_window.is_some_and(|window| window < max_output_tokens.unwrap_or(0).saturating_add(1000)) {
            return Err(Error::config(
                "the context window leaves under 1,000 tokens for input; raise it, or lower the output limit",
            ));
        }
        let version = (dialect == Dialect::Messages)
            .then(|| ("anthropic-version".into(), super::messages::VERSION.into()));
        let headers = version.into_iter().chain(self.headers).collect();
        let retries = self.limits.retries.or((!self.fallbacks.is_empty()).then_some(FEW_RETRIES));
        Ok(ApiModel {
            endpoint: Endpoint::new(url, credential, headers, Limits { retries, ..self.limits }, prefix)?,
            fallbacks: self.fallbacks,
            told: Arc::default(),
            settings: Settings { provider, name: name.into(), is_official, options: self.options },
        })
    }
}

pub(super) fn parse(spec: &str) -> Result<(&'static Provider, &str)> {
    let found = spec.split_once(':').and_then(|(provider, name)| {
        let provider = PROVIDERS.iter().find(|known| known.name == provider.trim())?;
        Some((provider, name.trim())).filter(|(_, name)| !name.is_empty())
    });
    found.ok_or_else(|| {
        let names = PROVIDERS.map(|provider| provider.name).join(", ");
        Error::config(format!(
            "the model {spec:?} is not PROVIDER:NAME; the providers are {names}. For any other Chat Completions \
             server, write openai-chat:NAME and set OPENAI_BASE_URL"
        ))
    })
}

pub(super) fn given(value: Option<String>) -> Option<String> {
    value.map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn endpoint_url(base: &str, dialect: Dialect) -> Option<Url> {
    let mut url = Url::parse(base).ok().filter(|url| matches!(url.scheme(), "http" | "https"))?;
    let mut path = url.path().trim_end_matches('/');
    // Anthropic's base URL has no /v1, but people add one as for the others.
    if dialect == Dialect::Messages {
        path = path.trim_end_matches("/v1");
    }
    url.set_path(&format!("{path}{}", dialect.path()));
    Some(url)
}

//! An embedding model behind OpenAI's `/embeddings`, or any server that speaks it.

use std::{fmt, time::Duration};

use async_trait::async_trait;
use reqwest::{Client, StatusCode, Url};
use serde::Deserialize;
use serde_json::json;

use super::{
    http_client,
    provider::Dialect,
    settings::{given, parse},
};
use crate::{Embedder, Error, ErrorKind, Result};

const TIMEOUT: Duration = Duration::from_secs(60);
/// The waits before each retry. They are short, since the index tries again by itself and a search has a caller.
const PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(1)];
const REPLY_BYTES: usize = 32 << 20;

/// An [`Embedder`] behind an OpenAI-compatible endpoint.
#[derive(Clone)]
#[must_use]
pub struct ApiEmbedder {
    client: Client,
    url: Url,
    key: Option<String>,
    model: String,
    dimensions: Option<u32>,
    query_prefix: String,
    passage_prefix: String,
}

#[derive(Deserialize)]
struct Embeddings {
    data: Vec<Embedding>,
}

#[derive(Deserialize)]
struct Embedding {
    /// Some servers leave out an index of 0.
    #[serde(default)]
    index: usize,
    embedding: Vec<f32>,
}

impl ApiEmbedder {
    /// The model `PROVIDER:NAME`, with the address and the key from the same variables as for an
    /// [`ApiModel`](crate::ApiModel).
    pub fn new(model: &str) -> Result<Self> {
        Self::at(model, None, None)
    }

    /// Like [`Self::new`], with another address or key. With a `base_url`, no variable is read, so that a provider's
    /// key does not go to another server.
    pub fn at(model: &str, base_url: Option<String>, api_key: Option<String>) -> Result<Self> {
        let (provider, name) = parse(model)?;
        if provider.dialect == Dialect::Messages {
            let message =
                format!("{} has no embeddings; name a provider that is OpenAI-compatible", provider.name);
            return Err(Error::config(message));
        }
        let prefix = provider.variables;
        let own_url = given(base_url);
        let variable =
            |suffix| given(std::env::var(format!("{prefix}_{suffix}")).ok()).filter(|_| own_url.is_none());
        let key = given(api_key).or_else(|| variable("API_KEY"));
        let base = own_url.clone().or_else(|| variable("BASE_URL")).unwrap_or(provider.url.into());
        if key.is_none() && base == provider.url && base.starts_with("https:") {
            return Err(Error::config(format!(
                "there is no API key for the embedding model; set {prefix}_API_KEY, or give `api_key`"
            )));
        }
        let url = Url::parse(&base).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut url = url.ok_or_else(|| {
            Error::config(format!(
                "the embedding model's base URL is not an HTTP address; write it like {}",
                provider.url
            ))
        })?;
        url.set_path(&format!("{}/embeddings", url.path().trim_end_matches('/')));
        let client =
            http_client(&url).timeout(TIMEOUT).build().map_err(|cause| Error::config(cause.to_string()))?;
        let (query_prefix, passage_prefix) = Default::default();
        Ok(Self { client, url, key, model: name.into(), dimensions: None, query_prefix, passage_prefix })
    }

    /// Asks for vectors of this size, which only some models can give.
    pub fn dimensions(self, count: u32) -> Self {
        Self { dimensions: Some(count), ..self }
    }

    /// Puts these before each query and each passage, as models such as E5 need.
    pub fn prefixes(self, query: impl Into<String>, passage: impl Into<String>) -> Self {
        Self { query_prefix: query.into(), passage_prefix: passage.into(), ..self }
    }

    /// The address without its password and query, which may hold secrets.
    fn address(&self) -> String {
        self.url.origin().ascii_serialization() + self.url.path()
    }

    async fn embed(&self, prefix: &str, texts: &[&str]) -> Result<Vec<Vec<f32>>> {
        let input: Vec<_> = texts.iter().map(|text| format!("{prefix}{text}")).collect();
        let mut body = json!({"model": self.model, "input": input, "encoding_format": "float"});
        if let Some(count) = self.dimensions {
            body["dimensions"] = count.into();
        }
        let mut pauses = PAUSES.into_iter();
        loop {
            match (self.send(&body).await, pauses.next()) {
                (Err(error), Some(pause)) if error.kind() == ErrorKind::ModelUnavailable => {
                    tokio::time::sleep(pause).await;
                }
                (result, _) => return result,
            }
        }
    }

    async fn send(&self, body: &serde_json::Value) -> Result<Vec<Vec<f32>>> {
        let failure = |kind, what: String| {
            let what = self.key.as_ref().map_or(what.clone(), |key| what.replace(key, "***"));
            Error::new(kind, format!("the embedding server at {} {what:.400}", self.address()))
        };
        let down = |cause: reqwest::Error| {
            failure(
                ErrorKind::ModelUnavailable,
                format!("does not answer ({}); check that it is up", cause.without_url()),
            )
        };
        let request = self.client.post(self.url.clone()).json(body);
        let request = self.key.iter().fold(request, |request, key| request.bearer_auth(key));
        let mut response = request.send().await.map_err(down)?;
        let mut bytes = Vec::new();
        while bytes.len() < REPLY_BYTES
            && let Some(chunk) = response.chunk().await.map_err(down)?
        {
            bytes.extend(chunk);
        }
        let status = response.status();
        if !status.is_success() {
            let kind = match status {
                StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => ErrorKind::Unauthenticated,
                StatusCode::NOT_FOUND => ErrorKind::Config,
                StatusCode::TOO_MANY_REQUESTS | StatusCode::REQUEST_TIMEOUT => ErrorKind::ModelUnavailable,
                // llama.cpp and Ollama answer a text that is too long with a 500.
                _ if status.as_u16() <= 500 => ErrorKind::ModelRejected,
                _ => ErrorKind::ModelUnavailable,
            };
            return Err(failure(
                kind,
                format!("answered {status}: {}", String::from_utf8_lossy(&bytes).trim()),
            ));
        }
        let Embeddings { mut data } = serde_json::from_slice(&bytes).map_err(|cause| {
            failure(ErrorKind::InvalidResponse, format!("gave no embeddings ({cause}); check the base URL"))
        })?;
        data.sort_by_key(|each| each.index);
        Ok(data.into_iter().map(|each| each.embedding).collect())
    }
}

#[async_trait]
impl Embedder for ApiEmbedder {
    /// The address is part of it, since some servers answer to any name with the one model that they have.
    fn name(&self) -> String {
        json!([self.address(), self.model, self.dimensions, self.passage_prefix]).to_string()
    }

    async fn embed_query(&self, text: &str) -> Result<Vec<f32>> {
        Ok(self.embed(&self.query_prefix, &[text]).await?.pop().unwrap_or_default())
    }

    async fn embed_passages(&self, texts: &[&str]) -> Result<Vec<Vec<f32>>> {
        self.embed(&self.passage_prefix, texts).await
    }
}

impl fmt::Debug for ApiEmbedder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("ApiEmbedder").field("model", &self.model).finish_non_exhaustive()
    }
}

//! What the loop needs from a language model.

use std::sync::Arc;

use async_trait::async_trait;

use crate::{Context, ModelRequest, Reply, Result};

/// A language model behind some API.
#[async_trait]
pub trait Model: Send + Sync {
    /// What is known of the model.
    fn info(&self) -> ModelInfo {
        ModelInfo::new("custom", "model")
    }

    /// Lets it find out its limits, which [`Self::info`] then gives. It is called before each request that is
    /// fitted to them, so it must remember what it finds.
    async fn learn_limits(&self) {}

    /// The models that are asked in turn when this one fails.
    fn fallbacks(&self) -> &[Arc<dyn Model>] {
        &[]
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

    async fn learn_limits(&self) {
        (**self).learn_limits().await;
    }

    fn fallbacks(&self) -> &[Arc<dyn Model>] {
        (**self).fallbacks()
    }

    async fn reply(&self, request: &ModelRequest, context: &Context) -> Result<Reply> {
        (**self).reply(request, context).await
    }
}

/// Facts about a model, for profiles, traces and summarization.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ModelInfo {
    /// The provider's name, such as `anthropic`.
    pub provider: String,
    /// Its name at that provider.
    pub name: String,
    /// How many tokens it can hold.
    pub context_window: Option<u64>,
    /// How many tokens of the window are set aside for its reply.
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

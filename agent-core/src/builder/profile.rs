//! Changes to an agent that depend on its model.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{Middleware, ModelInfo};

/// What to change for one provider or model. Each subagent uses the profile of its own model.
#[derive(Clone, Default)]
#[must_use]
pub struct Profile {
    pub(crate) base_prompt: Option<String>,
    pub(crate) prompt_suffix: Option<String>,
    pub(crate) descriptions: BTreeMap<String, String>,
    pub(crate) excluded_tools: BTreeSet<String>,
    pub(crate) excluded_middleware: BTreeSet<String>,
    pub(crate) middleware: Vec<Arc<dyn Middleware>>,
    pub(crate) general_purpose: Option<bool>,
}

impl Profile {
    /// A profile that changes nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Text after the caller's system prompt.
    pub fn base_prompt(mut self, text: impl Into<String>) -> Self {
        self.base_prompt = Some(text.into());
        self
    }

    /// Text after the base prompt.
    pub fn prompt_suffix(mut self, text: impl Into<String>) -> Self {
        self.prompt_suffix = Some(text.into());
        self
    }

    /// Replaces a tool's description.
    pub fn tool_description(mut self, tool: impl Into<String>, description: impl Into<String>) -> Self {
        self.descriptions.insert(tool.into(), description.into());
        self
    }

    /// Takes a tool away.
    pub fn without_tool(mut self, name: impl Into<String>) -> Self {
        self.excluded_tools.insert(name.into());
        self
    }

    /// Takes middleware away, by its [name](Middleware::name).
    pub fn without_middleware(mut self, name: impl Into<String>) -> Self {
        self.excluded_middleware.insert(name.into());
        self
    }

    /// Adds middleware, inside the caller's.
    pub fn middleware(mut self, middleware: impl Middleware + 'static) -> Self {
        self.middleware.push(Arc::new(middleware));
        self
    }

    /// Whether there is a general-purpose subagent.
    pub fn general_purpose(mut self, enabled: bool) -> Self {
        self.general_purpose = Some(enabled);
        self
    }

    /// The model's entries over the provider's, and later ones over earlier.
    pub(crate) fn of(model: &ModelInfo, registered: &[(String, Self)]) -> Self {
        let keys = [model.provider.clone(), format!("{}:{}", model.provider, model.name)];
        let entries = keys.iter().flat_map(|key| registered.iter().filter(move |(name, _)| name == key));
        entries.fold(Self::default(), |all, (_, profile)| all.merge(profile.clone()))
    }

    fn merge(mut self, over: Self) -> Self {
        self.descriptions.extend(over.descriptions);
        self.excluded_tools.extend(over.excluded_tools);
        self.excluded_middleware.extend(over.excluded_middleware);
        self.middleware
            .retain(|old| old.name().is_none() || over.middleware.iter().all(|new| new.name() != old.name()));
        self.middleware.extend(over.middleware);
        Self {
            base_prompt: over.base_prompt.or(self.base_prompt),
            prompt_suffix: over.prompt_suffix.or(self.prompt_suffix),
            general_purpose: over.general_purpose.or(self.general_purpose),
            ..self
        }
    }
}

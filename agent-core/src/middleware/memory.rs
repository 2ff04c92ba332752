//! Files such as `AGENTS.md`, which are always in the system prompt.

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::{Context, Middleware, Result, Slot, State, backend::BackendErrorKind, run::backend::read_text};

pub(crate) const NAME: &str = "memory";

pub(crate) struct Memory(pub(crate) Vec<Source>);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Source {
    pub(crate) path: String,
    /// Text that the caller gave. It is not in the backend, so the model cannot change it.
    pub(crate) text: Option<String>,
}

/// Memory is loaded once for a thread, so that its system prompt stays the same.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Loaded {
    sources: Vec<Source>,
    prompt: Option<String>,
}

impl Slot for Loaded {
    const KEY: &'static str = "berth.memory";
}

#[async_trait]
impl Middleware for Memory {
    fn name(&self) -> Option<&str> {
        Some(NAME)
    }

    async fn before_model(&self, state: &mut State, context: &Context) -> Result<()> {
        if state.slot::<Loaded>()?.sources == self.0 {
            return Ok(());
        }
        let mut prompt = "<agent_memory>".to_owned();
        for Source { path, text } in &self.0 {
            let text = match text {
                Some(text) => text.clone(),
                None => match read_text(context.files(), path, context).await {
                    Err(error) if error.kind() == BackendErrorKind::NotFound => continue,
                    text => context.redactor().text(text?),
                },
            };
            let text = without_comments(&text).replace("</agent_memory", "<\\/agent_memory");
            prompt += &format!("\n{path}\n{}\n", text.trim());
        }
        prompt += "</agent_memory>\nThat is what you know from before this conversation.";
        let editable: Vec<_> =
            self.0.iter().filter(|source| source.text.is_none()).map(|source| source.path.as_str()).collect();
        if !editable.is_empty() {
            prompt += &format!(
                " When the user corrects you, or tells you something that will matter in later conversations, record it \
                 briefly in {}, making the file if need be. Never record secrets.",
                editable.join(" or ")
            );
        }
        state.set_slot(&Loaded { sources: self.0.clone(), prompt: Some(prompt) })
    }

    fn instructions(&self, context: &Context) -> Result<Option<String>> {
        Ok(context.slot::<Loaded>()?.prompt)
    }
}

fn without_comments(mut text: &str) -> String {
    let mut kept = String::new();
    while let Some((before, rest)) = text.split_once("<!--")
        && let Some((_, after)) = rest.split_once("-->")
    {
        kept += before;
        text = after;
    }
    kept + text
}

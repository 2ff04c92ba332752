//! Keeping a conversation inside the model's context window.
//!
//! Nothing earlier in a request changes between two compactions, so that prompt caches hit.

mod compact;
mod history;
mod refusals;
mod size;
mod view;

use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::{
    compact::Compaction,
    refusals::{Experience, Sending},
    size::TokenEstimator,
};
pub(crate) use self::{history::transcript, view::View};
use crate::{
    Context, Event, Middleware, Model, ModelInfo, ModelRequest, NextModel, Reply, Result, Role, Slot, Tool,
    ToolError,
};

pub(crate) const NAME: &str = "summarization";
const UNKNOWN_WINDOW_TRIGGER: u64 = 170_000;
const MESSAGE_BYTES: usize = 200_000;

/// Replaces older messages by a summary when the context window fills or overflows, and keeps
/// their full text in files. A deep agent has one; adding another replaces it.
#[derive(Clone, Default)]
#[must_use]
pub struct Summarization {
    model: Option<Arc<dyn Model>>,
    trigger: Option<u64>,
    keep: Option<u64>,
    with_tool: bool,
}

impl Summarization {
    /// Summarizes at 85% of the model's window and keeps the latest 10%. If the window is unknown:
    /// at 170,000 tokens, keeping six messages.
    pub fn new() -> Self {
        Self::default()
    }

    /// The model that writes summaries, if not the agent's own.
    pub fn model(mut self, model: impl Model + 'static) -> Self {
        self.model = Some(Arc::new(model));
        self
    }

    /// Summarizes when a request would be larger than this.
    pub fn trigger_tokens(mut self, tokens: u64) -> Self {
        self.trigger = Some(tokens);
        self
    }

    /// Keeps the latest messages that fit in this.
    pub fn keep_tokens(mut self, tokens: u64) -> Self {
        self.keep = Some(tokens);
        self
    }

    /// Adds the tool `compact_conversation`, with which the model can ask for a summary from half
    /// the trigger on.
    pub fn with_tool(mut self) -> Self {
        self.with_tool = true;
        self
    }
}

#[derive(Clone, Copy)]
struct Budget {
    estimator: TokenEstimator,
    trigger: u64,
    keep: Option<u64>,
}

impl Budget {
    fn new(model: &ModelInfo, trigger: Option<u64>, keep: Option<u64>) -> Self {
        let of_window = model.context_window.map(|window| {
            (window / 100 * 85).min(window.saturating_sub(model.max_output_tokens.unwrap_or(0)) / 100 * 95)
        });
        let trigger = trigger.or(of_window);
        let keep = keep.or(trigger.map(|trigger| trigger / 85 * 10));
        Self {
            estimator: TokenEstimator::of(model),
            trigger: trigger.unwrap_or(UNKNOWN_WINDOW_TRIGGER),
            keep,
        }
    }

    fn clip_chars(self) -> usize {
        compact::CLIPPED_CHARS.min(self.estimator.bytes(self.trigger) / 16).max(400)
    }
}

/// What the server counted for the last request and its reply, which beats any guess.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct LastMeasurement {
    messages: usize,
    tokens: u64,
    /// The request was at least half the trigger, so the model may ask for a summary.
    is_half_full: bool,
    /// The model has asked for a summary.
    is_wanted: bool,
}

impl Slot for LastMeasurement {
    const KEY: &'static str = "berth.measure";
}

#[async_trait]
impl Middleware for Summarization {
    fn name(&self) -> Option<&str> {
        Some(NAME)
    }

    fn tools(&self) -> Vec<Arc<dyn Tool>> {
        #[derive(Deserialize, JsonSchema)]
        struct Nothing {}
        let description =
            "Replace the conversation so far by a summary. Use it between large pieces of work.";
        let compact =
            crate::tool("compact_conversation", description, async |_: Nothing, context: Context| {
                let is_accepted = context.update_slot(|measure: &mut LastMeasurement| {
                    measure.is_wanted = measure.is_half_full;
                    measure.is_wanted
                })?;
                if !is_accepted {
                    return Err(ToolError::new("the conversation is still short; go on without a summary"));
                }
                Ok("Earlier messages are now summarized.")
            });
        Vec::from_iter(self.with_tool.then(|| Arc::new(compact.repeatable()) as _))
    }

    async fn wrap_model_call(
        &self,
        request: ModelRequest,
        context: &Context,
        next: NextModel<'_>,
    ) -> Result<Reply> {
        next.model.learn_limits().await;
        let info = next.model.info();
        let messages = request.messages();
        let experience = context.slot::<Experience>()?.of(&info);
        let mut budget = Budget::new(&info, self.trigger, self.keep);
        if let Some(trigger) = experience.trigger().filter(|&trigger| trigger < budget.trigger) {
            budget = Budget::new(&info, Some(trigger), self.keep.filter(|&keep| keep < trigger / 2));
        }
        let summarizer = self.model.as_deref().unwrap_or(next.model);
        let mut view = context.slot::<View>()?;
        if !view.fits(messages) {
            // The emptied view is saved, or the old one could seem to fit again once the thread has grown.
            view = view.emptied();
            context.set_slot(&view)?;
            context.set_slot(&LastMeasurement::default())?;
        }
        let has_files = request.tools().iter().any(|tool| tool.name == "read_file");
        let compaction = Compaction { view, messages, budget, has_files, context };
        let mut sending = Sending { compaction, request: &request, next, summarizer };
        let new_from =
            messages.iter().rposition(|message| message.role == Role::Assistant).map_or(0, |last| last + 1);
        sending
            .compaction
            .clip(new_from, MESSAGE_BYTES.min(budget.estimator.bytes(budget.trigger) / 2), &[Role::User])
            .await?;

        let measure = context.slot::<LastMeasurement>()?;
        let mut sent = sending.shown();
        let measured = messages.get(measure.messages..).filter(|_| measure.tokens > 0);
        let measured =
            measured.map_or(0, |since| measure.tokens.saturating_add(budget.estimator.messages(since)));
        let mut size = budget.estimator.request(&sent);
        // Each remedy loses more than the one before, so it is used only if the request is still too large.
        if measure.is_wanted || measured.max(size) > budget.trigger {
            sending.compaction.summarize(summarizer, measure.is_wanted).await?;
            if sending.size() > budget.trigger {
                sending.compaction.clip(0, budget.clip_chars(), &[Role::Tool]).await?;
            }
            if sending.size() > budget.trigger {
                sending.compaction.summarize(summarizer, true).await?;
            }
            sent = sending.shown();
            size = budget.estimator.request(&sent);
        }

        let changed_at = sending.compaction.view.changed_at;
        let reply = sending.send(sent, size, experience).await?;
        if sending.compaction.view.changed_at != changed_at {
            size = sending.size();
        }
        if info.provider == "ollama" && size > 4096 && (1..size / 2).contains(&reply.usage.input_tokens) {
            let warning = "Ollama seems to have cut the prompt; raise OLLAMA_CONTEXT_LENGTH on its server, and set the \
                model's context window to match";
            context.emit(Event::Warning(warning.into()));
        }
        let tokens = reply.usage.total();
        let is_half_full = self.with_tool && size.max(tokens) >= budget.trigger / 2;
        context.set_slot(&LastMeasurement {
            messages: messages.len() + 1,
            tokens,
            is_half_full,
            is_wanted: false,
        })?;
        Ok(reply)
    }
}

//! Makes a conversation smaller once a server has refused it, so that no refusal is the end of a thread.

use serde::{Deserialize, Serialize};

use super::compact::Compaction;
use crate::{
    Block, Error, ErrorKind, Model, ModelInfo, ModelRequest, NextModel, Reply, Result, Role, Slot,
    conversation::replace_text,
};

/// No model's window is smaller than this, so a smaller request is not refused for its size.
const SMALLEST_WINDOW: u64 = 3000;
const LARGEST_GUESS: u64 = 2_000_000;

/// What the thread's requests have shown of its model. Sizes are estimates, in tokens.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Experience {
    model: String,
    /// The size of the smallest request that was too large.
    too_large: Option<u64>,
    /// The server did not say that the size was the cause, so that refusal may have been a passing fault.
    is_guess: bool,
    /// Whether the last request was refused for what it holds.
    was_refused: bool,
}

impl Slot for Experience {
    const KEY: &'static str = "berth.refusals";
}

impl Experience {
    pub(super) fn of(self, model: &ModelInfo) -> Self {
        if self.model == model.name { self } else { Self { model: model.name.clone(), ..Self::default() } }
    }

    /// Lets a guess fade, so that one stray refusal does not keep a thread's requests small for good. If the guess was
    /// right, that costs one more refusal. It returns whether there was a guess.
    fn relax(&mut self) -> bool {
        let was_guess = self.is_guess;
        if was_guess {
            self.too_large = self.too_large.map(|size| size + size / 10).filter(|&size| size < LARGEST_GUESS);
            self.is_guess = self.too_large.is_some();
        }
        was_guess
    }

    /// Returns the size at which to summarize, so as not to be refused again.
    pub(super) fn trigger(&self) -> Option<u64> {
        self.too_large.map(|size| size / 10 * 7)
    }
}

/// One model call of the summarization middleware.
pub(super) struct Sending<'a> {
    pub(super) compaction: Compaction<'a>,
    pub(super) request: &'a ModelRequest,
    pub(super) next: NextModel<'a>,
    pub(super) summarizer: &'a dyn Model,
}

impl Sending<'_> {
    /// Returns the request as the model sees it.
    pub(super) fn shown(&self) -> ModelRequest {
        match self.compaction.view.changed_at {
            0 => self.request.clone(),
            _ => self.request.with_messages(self.compaction.view.apply(self.request.messages())),
        }
    }

    pub(super) fn size(&self) -> u64 {
        self.compaction.budget.estimator.request(&self.shown())
    }

    /// Sends `shown`, whose size is `size`, and then whatever smaller request may mend its refusal.
    pub(super) async fn send(
        &mut self,
        shown: ModelRequest,
        size: u64,
        mut experience: Experience,
    ) -> Result<Reply> {
        let context = self.compaction.context;
        let was_refused = std::mem::take(&mut experience.was_refused);
        let error = match self.next.run(shown, context).await {
            Ok(reply) => {
                if experience.relax() || was_refused {
                    context.set_slot(&experience)?;
                }
                return Ok(reply);
            }
            Err(error) => error,
        };
        let mut result = Err(error.clone());
        if error.kind() == ErrorKind::ContextOverflow
            || (error.may_be_for_size() && self.may_be_too_large(size))
        {
            result = self.send_smaller(&error, size).await;
            if result.is_ok() && size >= SMALLEST_WINDOW * 2 {
                experience.too_large = Some(size);
                experience.is_guess = error.kind() != ErrorKind::ContextOverflow;
            }
        }
        // A summary keeps the last turn, whose images alone can overflow the window.
        let is_stuck = |error: &Error| error.is_refusal() || error.kind() == ErrorKind::ContextOverflow;
        if was_refused && result.as_ref().is_err_and(is_stuck) {
            result = self.send_without_the_newest(&error).await;
        }
        experience.was_refused = result.as_ref().is_err_and(is_stuck);
        context.set_slot(&experience)?;
        result
    }

    /// Servers word an overflow in any way, so the request's size decides whether a refusal may be one.
    fn may_be_too_large(&self, size: u64) -> bool {
        // The estimate can be far too low, as for digits.
        size >= self.next.model.info().context_window.map_or(SMALLEST_WINDOW, |window| window / 3)
    }

    async fn send_smaller(&mut self, error: &Error, size: u64) -> Result<Reply> {
        let before = self.compaction.view.clone();
        let attempt = async {
            self.compaction.summarize(self.summarizer, true).await?;
            self.compaction.clip(0, self.compaction.budget.clip_chars(), &[Role::Tool, Role::User]).await?;
            if self.size() >= size {
                return Err(error.clone());
            }
            self.next.run(self.shown(), self.compaction.context).await
        };
        let result = attempt.await;
        // If the size was only a suspicion, and a smaller request is refused too, nothing need be lost.
        if error.is_refusal() && result.as_ref().is_err_and(Error::is_refusal) {
            self.compaction.go_back_to(before)?;
        }
        result
    }

    /// A server that refuses the same conversation twice may object to something in it, as a content filter does. This
    /// leaves out what the model has not seen yet, except for a new prompt.
    async fn send_without_the_newest(&mut self, error: &Error) -> Result<Reply> {
        let (before, messages) = (self.compaction.view.clone(), self.request.messages());
        let first =
            messages.iter().rposition(|message| message.role == Role::Assistant).map_or(0, |last| last + 1);
        let end = messages.len() - usize::from(messages.last().is_some_and(|last| last.role == Role::User));
        let unseen = first.max(before.cutoff)..end;
        if unseen.is_empty() {
            return Err(error.clone());
        }
        let note = "[This is left out, because the model's provider refused the conversation with it. Do not fetch it again.]";
        for index in unseen {
            let mut short = messages[index].clone();
            for block in &mut short.blocks {
                if let Block::ToolResult(result) = block {
                    result.blocks = vec![Block::text(note)];
                }
            }
            if short.role == Role::User {
                replace_text(&mut short.blocks, note.into());
            }
            self.compaction.view.clipped.insert(index, short);
        }
        self.compaction.changed()?;
        let result = self.next.run(self.shown(), self.compaction.context).await;
        if result.is_err() {
            self.compaction.go_back_to(before)?;
        }
        result
    }
}

//! Keeping personal data out of the pieces of a reply that a run's listener sees.

use crate::{
    Context, Event,
    redaction::{Redactor, Stream},
    shared::Handle,
};

/// Stands between one model call and the listener of its run.
pub(super) struct RedactedDeltas {
    outer: Context,
    redactor: Redactor,
    streams: Handle<Streams>,
}

#[derive(Default)]
struct Streams {
    reasoning: Stream,
    text: Stream,
}

impl RedactedDeltas {
    pub(super) fn new(redactor: &Redactor, outer: &Context) -> Self {
        Self { outer: outer.clone(), redactor: redactor.for_replies(), streams: Handle::default() }
    }

    /// The context for the model call.
    pub(super) fn context(&self) -> Context {
        if self.redactor.is_empty() {
            return self.outer.clone();
        }
        let this = Self {
            outer: self.outer.clone(),
            redactor: self.redactor.clone(),
            streams: self.streams.clone(),
        };
        self.outer.clone().on_event(move |event| this.pass_on(event))
    }

    /// Shows what was held back, once the reply is whole.
    pub(super) fn finish(self) {
        let mut streams = self.streams.lock();
        self.emit(Event::ReasoningDelta, streams.reasoning.rest(&self.redactor));
        self.emit(Event::TextDelta, streams.text.rest(&self.redactor));
    }

    fn pass_on(&self, event: Event) {
        let mut streams = self.streams.lock();
        match event {
            Event::ReasoningDelta(piece) => {
                self.emit(Event::ReasoningDelta, streams.reasoning.push(&piece, &self.redactor));
            }
            Event::TextDelta(piece) => {
                self.emit(Event::ReasoningDelta, streams.reasoning.rest(&self.redactor));
                self.emit(Event::TextDelta, streams.text.push(&piece, &self.redactor));
            }
            Event::Retry(_) => {
                *streams = Streams::default();
                self.outer.emit(event);
            }
            _ => self.outer.emit(event),
        }
    }

    fn emit(&self, delta: fn(String) -> Event, piece: String) {
        if !piece.is_empty() {
            self.outer.emit(delta(piece));
        }
    }
}

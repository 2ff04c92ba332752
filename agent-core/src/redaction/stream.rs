//! Cleaning a reply while it streams. A match can be split over any number of deltas, so the end of
//! the text is held back for as long as more text could make it a part of one.

use super::{Redactor, replaced};
use crate::{Context, Event, shared::Handle};

/// Each delta has the held text searched again, so with more than this it waits for the reply's end.
const HELD_BYTES: usize = 4096;

/// Stands between one model call and the listener of its run.
pub(crate) struct RedactedDeltas {
    outer: Context,
    redactor: Redactor,
    streams: Handle<Streams>,
}

#[derive(Default)]
struct Streams {
    reasoning: Stream,
    text: Stream,
}

#[derive(Default)]
struct Stream {
    text: String,
    /// How much of it the listener has had.
    shown: usize,
}

impl RedactedDeltas {
    pub(crate) fn new(redactor: &Redactor, outer: &Context) -> Self {
        Self { outer: outer.clone(), redactor: redactor.for_replies(), streams: Handle::default() }
    }

    /// The context for the model call.
    pub(crate) fn context(&self) -> Context {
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
    pub(crate) fn finish(self) {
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

impl Stream {
    /// Adds a piece, and returns the cleaned text that no later piece can change.
    fn push(&mut self, piece: &str, redactor: &Redactor) -> String {
        let is_stuck = self.text.len() - self.shown > HELD_BYTES;
        self.text += piece;
        if is_stuck {
            return String::new();
        }
        let open = redactor.0.iter().map(|kind| kind.first_open_match(&self.text, self.shown)).min();
        self.show_until(open.unwrap_or(self.text.len()), redactor)
    }

    fn rest(&mut self, redactor: &Redactor) -> String {
        self.show_until(self.text.len(), redactor)
    }

    fn show_until(&mut self, mut end: usize, redactor: &Redactor) -> String {
        if end == self.shown {
            return String::new();
        }
        let mut finds = redactor.finds(&self.text, self.shown);
        finds.retain(|find| find.range.start < end);
        if let Some(split) = finds.pop_if(|find| find.range.end > end) {
            end = split.range.start;
        }
        let cleaned = replaced(&self.text, self.shown..end, &finds);
        // A pattern looks back one character at most, for a word boundary, and an escape has two.
        let kept_from = self.text[..end].char_indices().rev().nth(1).map_or(0, |(index, _)| index);
        self.text.drain(..kept_from);
        self.shown = end - kept_from;
        cleaned
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::Pii;

    #[test]
    fn a_text_comes_out_the_same_however_it_is_split() {
        let built_in =
            ["email", "credit_card", "ip", "mac_address", "url"].map(|kind| Pii::new(kind).unwrap());
        let kinds = built_in.into_iter().chain([Pii::custom("name", r"Dr\. \w+ \w+").unwrap()]);
        let redactor = Redactor::new(kinds.map(Arc::new).collect());
        let text = "写给ada.l@mail.example.org。Dr. Åsa Berg paid 4111 1111 1111 1111 12/29 from 2001:db8::1, \
                    00:1A:2b:3c:4d:5e; see https://a.example/bob@b.example. Or 10.0.0.1";
        let whole = redactor.text(text.into());
        assert_eq!(whole.matches("[REDACTED_").count(), 7, "{whole}");
        let characters: Vec<_> = text.chars().collect();
        for size in 1..=characters.len() {
            let mut stream = Stream::default();
            let pieces = characters.chunks(size).map(String::from_iter);
            let streamed: String = pieces.map(|piece| stream.push(&piece, &redactor)).collect();
            assert_eq!(streamed + "[REDACTED_IP]", whole, "in pieces of {size}");
            assert_eq!(stream.rest(&redactor), "[REDACTED_IP]");
        }
    }
}

//! Cleaning a reply while it streams. A match can be split over any number of deltas, so the end of
//! the text is held back for as long as more text could make it a part of one.

use super::{Redactor, replaced};

/// Each delta has the held text searched again, so with more than this it waits for the reply's end.
const HELD_BYTES: usize = 4096;

/// A text that arrives in pieces.
#[derive(Default)]
pub(crate) struct Stream {
    text: String,
    /// How many bytes of the text the listener has had.
    shown: usize,
}

impl Stream {
    /// Adds a piece, and returns the cleaned text that no later piece can change.
    pub(crate) fn push(&mut self, piece: &str, redactor: &Redactor) -> String {
        let is_stuck = self.text.len() - self.shown > HELD_BYTES;
        self.text += piece;
        if is_stuck {
            return String::new();
        }
        let open = redactor.0.iter().map(|kind| kind.first_open_match(&self.text, self.shown)).min();
        self.show_until(open.unwrap_or(self.text.len()), redactor)
    }

    /// Returns the cleaned text that was held back, once no more will come.
    pub(crate) fn rest(&mut self, redactor: &Redactor) -> String {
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

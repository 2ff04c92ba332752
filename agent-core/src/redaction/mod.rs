//! Taking personal data out of text where it enters a run, before it is stored, shown or sent.

mod content;
mod pii;
mod stream;

use std::{ops::Range, sync::Arc};

pub use self::pii::{Pii, PiiStrategy};
pub(crate) use self::stream::Stream;
use crate::{Error, ErrorKind, Result};

/// Every kind of personal data that binds a run. Cleaning a text twice gives the same text.
#[derive(Clone, Default)]
pub(crate) struct Redactor(Vec<Arc<Pii>>);

/// A part of a text that is personal data.
struct Find<'a> {
    range: Range<usize>,
    kinds: Vec<&'a Pii>,
}

impl Redactor {
    pub(crate) fn new(kinds: Vec<Arc<Pii>>) -> Self {
        Self(kinds)
    }

    /// Returns a redactor that also cleans what `other` does.
    pub(crate) fn and(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The text without the data. Data of a blocked kind is redacted like any other.
    pub(crate) fn text(&self, mut text: String) -> String {
        self.pass().text(&mut text);
        text
    }

    /// The kinds that also apply to what the model writes.
    pub(crate) fn for_replies(&self) -> Self {
        Self(self.0.iter().filter(|kind| kind.covers_replies()).cloned().collect())
    }

    fn pass(&self) -> Pass<'_> {
        Pass { redactor: self, changes: 0, blocked: Vec::new() }
    }

    /// The finds that start at `from` or later, in order. Those that overlap are joined.
    fn finds(&self, text: &str, from: usize) -> Vec<Find<'_>> {
        let unescaped = without_escapes(text);
        let mut all = Vec::new();
        for kind in &self.0 {
            for form in [text].into_iter().chain(unescaped.as_deref()) {
                all.extend(kind.finds(form, from).into_iter().map(|range| (range, &**kind)));
            }
        }
        if !all.is_empty() {
            let mut placeholders: Vec<_> = self.0.iter().flat_map(|kind| kind.placeholders(text)).collect();
            placeholders.sort_by_key(|placeholder| placeholder.start);
            all.retain(|(range, _)| {
                let before = placeholders.partition_point(|placeholder| placeholder.start <= range.start);
                placeholders[..before].last().is_none_or(|placeholder| placeholder.end < range.end)
            });
        }
        all.sort_by_key(|(range, _)| range.start);
        let mut finds = Vec::<Find>::new();
        for (range, kind) in all {
            match finds.last_mut() {
                Some(last) if range.start < last.range.end => {
                    last.range.end = last.range.end.max(range.end);
                    last.kinds.push(kind);
                }
                _ => finds.push(Find { range, kinds: vec![kind] }),
            }
        }
        finds
    }
}

/// A tool's result is often JSON, in which the `n` of a line break would hide the start of a number.
/// This gives the text with spaces for such escapes, if it has any.
fn without_escapes(text: &str) -> Option<String> {
    let escapes = ["\\n", "\\r", "\\t"];
    let has_any = escapes.iter().any(|escape| text.contains(escape));
    has_any.then(|| escapes.iter().fold(text.to_owned(), |text, escape| text.replace(escape, "  ")))
}

/// The `part` of a text, with a replacement for each of `finds`, which all lie in it.
fn replaced(text: &str, part: Range<usize>, finds: &[Find<'_>]) -> String {
    let mut cleaned = String::new();
    let mut copied = part.start;
    for Find { range, kinds } in finds {
        cleaned += &text[copied..range.start];
        // A mask or a hash of one kind could give away data of another.
        let is_of_one_kind = kinds.iter().all(|kind| kind.acts_as(kinds[0]));
        cleaned +=
            &if is_of_one_kind { kinds[0].replacement(&text[range.clone()]) } else { kinds[0].label() };
        copied = range.end;
    }
    cleaned + &text[copied..part.end]
}

/// One cleaning of some content, and what it found.
struct Pass<'a> {
    redactor: &'a Redactor,
    changes: usize,
    blocked: Vec<&'a Pii>,
}

impl Pass<'_> {
    fn text(&mut self, text: &mut String) {
        let finds = self.redactor.finds(text, 0);
        if !finds.is_empty() {
            self.changes += 1;
            self.blocked.extend(finds.iter().flat_map(|find| &find.kinds).filter(|kind| kind.blocks()));
            *text = replaced(text, 0..text.len(), &finds);
        }
    }

    /// Fails if data of a blocked kind was found in `what`.
    fn verdict(&self, what: &str) -> Result<()> {
        let Some(blocked) = self.blocked.first() else { return Ok(()) };
        let message = format!("{what} holds personal data ({}), which is blocked", blocked.kind());
        Err(Error::new(ErrorKind::Blocked, message))
    }
}

//! Finds and replaces text whatever its line ends are. A read shows them all as LF, so the caller cannot know which
//! is where. One file can have several kinds: Excel puts CRLF between the rows of a CSV file, and LF inside a cell.

use std::borrow::Cow;
use std::ops::Range;

use memchr::{memchr, memchr2, memmem, memrchr2};

/// Returns where the first line end of `text` is.
fn first_end(text: &[u8]) -> Option<Range<usize>> {
    let start = memchr2(b'\r', b'\n', text)?;
    Some(start..start + if text[start..].starts_with(b"\r\n") { 2 } else { 1 })
}

/// Yields each line of `text` and its end. The last has no end, and may be empty.
fn lines(text: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let mut rest = Some(text);
    std::iter::from_fn(move || {
        let text = rest.take()?;
        let Some(end) = first_end(text) else { return Some((text, &[][..])) };
        rest = Some(&text[end.end..]);
        Some((&text[..end.start], &text[end]))
    })
}

/// Returns the first line end of `text`, if it has one.
fn first(text: &[u8]) -> Option<&[u8]> {
    first_end(text).map(|end| &text[end])
}

fn last(text: &[u8]) -> Option<&[u8]> {
    let at = memrchr2(b'\r', b'\n', text)?;
    Some(if text[..=at].ends_with(b"\r\n") { b"\r\n" } else { &text[at..=at] })
}

/// Appends `text`, with `end` in the place of each of its line ends.
pub(crate) fn append_with(text: &[u8], end: &[u8], out: &mut Vec<u8>) {
    for (line, own_end) in lines(text) {
        out.extend_from_slice(line);
        if !own_end.is_empty() {
            out.extend_from_slice(end);
        }
    }
}

fn with_lf(text: &[u8]) -> Cow<'_, [u8]> {
    if memchr(b'\r', text).is_none() {
        return text.into();
    }
    let mut converted = Vec::with_capacity(text.len());
    append_with(text, b"\n", &mut converted);
    converted.into()
}

/// A search for the old text of an edit.
pub(crate) struct Search<'a> {
    text: &'a [u8],
    old: &'a [u8],
    /// These two are the same with LF for every line end, unless the search is exact.
    haystack: Cow<'a, [u8]>,
    needle: Cow<'a, [u8]>,
}

impl<'a> Search<'a> {
    pub(crate) fn new(text: &'a [u8], old: &'a [u8]) -> Self {
        // A caller who spells out a CR that is there means that very line end, perhaps to convert it.
        let names_cr = memchr(b'\r', old).is_some() && memmem::find(text, old).is_some();
        if names_cr || first(old).is_none() {
            return Self { text, old, haystack: text.into(), needle: old.into() };
        }
        Self { text, old, haystack: with_lf(text), needle: with_lf(old) }
    }

    /// Yields each place of the text that matches.
    pub(crate) fn places(&self) -> impl Iterator<Item = Range<usize>> {
        // Each CRLF has become one byte, which has moved all that follows it.
        let shortened = if self.haystack.len() < self.text.len() { self.text } else { &[] };
        let mut pairs = memmem::find_iter(shortened, b"\r\n").peekable();
        let mut moved = 0;
        let mut in_text = move |at: usize| {
            while pairs.next_if(|pair| pair - moved < at).is_some() {
                moved += 1;
            }
            at + moved
        };
        let starts = memmem::find_iter(&self.haystack, &*self.needle);
        starts.map(move |start| in_text(start)..in_text(start + self.needle.len()))
    }

    /// Returns the text with `new` in each of `places`, or `None` if that would be longer than `most_bytes`.
    pub(crate) fn replace(
        &self,
        places: impl Iterator<Item = Range<usize>>,
        new: &[u8],
        most_bytes: usize,
    ) -> Option<Vec<u8>> {
        let mut edited = Vec::with_capacity((self.text.len() + new.len()).min(most_bytes));
        let mut copied = 0;
        // The current line is remembered, so that many places in one long line do not take quadratic time.
        let mut line = (0, &b"\n"[..]);
        for place in places {
            edited.extend_from_slice(&self.text[copied..place.start]);
            copied = place.end;
            let replaced = &self.text[place];
            let is_within_line = first(replaced).is_none();
            if is_within_line && copied > line.0 {
                line = self.line_at(copied);
            }
            if replaced != self.old {
                append_in_place_of(replaced, new, &mut edited);
            } else if is_within_line && line.1 != b"\n" {
                append_with(new, line.1, &mut edited);
            } else {
                edited.extend_from_slice(new);
            }
            if edited.len() > most_bytes {
                return None;
            }
        }
        edited.extend_from_slice(&self.text[copied..]);
        Some(edited).filter(|edited| edited.len() <= most_bytes)
    }

    /// Returns where the line at `position` ends, and how. A last line with no end follows the line before it.
    fn line_at(&self, position: usize) -> (usize, &[u8]) {
        let rest = &self.text[position..];
        match first_end(rest) {
            Some(end) => (position + end.start, &rest[end]),
            None => (self.text.len(), last(self.text).unwrap_or(b"\n")),
        }
    }
}

/// Appends `new` with the line ends of the text that it replaces. The lines before the first change keep their ends,
/// and the others are matched up from the last.
fn append_in_place_of(replaced: &[u8], new: &[u8], out: &mut Vec<u8>) {
    let old_ends = lines(replaced).count() - 1;
    let new_ends = lines(new).count() - 1;
    let same_lines = lines(replaced).zip(lines(new)).take_while(|(old, new)| old.0 == new.0);
    let unchanged = same_lines.count();

    let mut ends = lines(replaced).take(old_ends).map(|(_, end)| end).enumerate().peekable();
    let mut end = &b"\n"[..];
    for (number, (line, _)) in lines(new).enumerate() {
        out.extend_from_slice(line);
        let from_last = (old_ends + number).saturating_sub(new_ends).max(unchanged);
        let wanted = if number < unchanged { number } else { from_last };
        while let Some((_, next)) = ends.next_if(|(index, _)| *index <= wanted) {
            end = next;
        }
        if number < new_ends {
            out.extend_from_slice(end);
        }
    }
}

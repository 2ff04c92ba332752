//! Keeping a result small enough for a context window.

use crate::{Context, ToolResult, middleware::offload::replace_text};

/// The most characters of text in one result: about 20,000 tokens.
pub(crate) const RESULT_CHARS: usize = 80_000;
/// What a built-in tool may fill before its headers and notes, so that [`fit`] never cuts it again.
pub(super) const BODY_CHARS: usize = RESULT_CHARS - 2_000;

/// One result may take a quarter of the window, at four characters a token.
pub(crate) fn result_chars(context_window: Option<u64>) -> usize {
    context_window.map_or(RESULT_CHARS, |tokens| RESULT_CHARS.min(tokens as usize))
}

/// Cuts the middle out of a result's text if it is too long.
pub(crate) fn fit(result: &mut ToolResult) {
    let text = result.text();
    if first_chars(&text, RESULT_CHARS).len() < text.len() {
        replace_text(&mut result.blocks, ends(&text, BODY_CHARS));
    }
}

/// The first and last characters of a text, `count` in all, with a note for the rest.
pub(crate) fn ends(text: &str, count: usize) -> String {
    let length = text.chars().count();
    if length <= count {
        return text.into();
    }
    let (head, tail) =
        (first_chars(text, count - count / 2), &text[first_chars(text, length - count / 2).len()..]);
    format!("{head}\n[... {} characters left out ...]\n{tail}", length - count)
}

pub(crate) fn first_chars(text: &str, count: usize) -> &str {
    text.char_indices().nth(count).map_or(text, |(end, _)| &text[..end])
}

/// The part of a text that fits in one result, with its header.
pub(super) enum Kept<'a> {
    All,
    Lines(&'a str),
    PartOfFirstLine(&'a str),
}

pub(super) fn keep_lines<'a>(text: &'a str, context: &Context) -> Kept<'a> {
    let head = first_chars(text, context.scope.backend.result_chars * BODY_CHARS / RESULT_CHARS);
    match text.as_bytes().get(head.len()) {
        None => Kept::All,
        Some(b'\n') => Kept::Lines(head),
        Some(_) => {
            head.rsplit_once('\n').map_or(Kept::PartOfFirstLine(head), |(lines, _)| Kept::Lines(lines))
        }
    }
}

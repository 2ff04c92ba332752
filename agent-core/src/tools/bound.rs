//! Keeping a result small enough for a context window.

use crate::{
    Context, ToolResult,
    conversation::replace_text,
    run::RESULT_CHARS,
    text::{ends, first_chars},
};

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

//! Keeping a result small enough for a context window.

use crate::{Block, ToolResult};

/// The most characters of text in one result: about 20,000 tokens.
const RESULT_CHARS: usize = 80_000;
/// What a built-in tool may fill before its headers and notes, so that [`fit`] never cuts it again.
pub(super) const BODY_CHARS: usize = RESULT_CHARS - 2_000;

/// Cuts the middle out of a result's text if it is too long.
pub(crate) fn fit(result: &mut ToolResult) {
    let text = result.text();
    let length = text.chars().count();
    if length <= RESULT_CHARS {
        return;
    }
    let head = first_chars(&text, BODY_CHARS / 2);
    let tail = &text[first_chars(&text, length - BODY_CHARS / 2).len()..];
    let cut = format!("{head}\n[... {} characters left out ...]\n{tail}", length - BODY_CHARS);
    result.blocks.retain(|block| !matches!(block, Block::Text { .. }));
    result.blocks.insert(0, Block::text(cut));
}

pub(super) fn first_chars(text: &str, count: usize) -> &str {
    text.char_indices().nth(count).map_or(text, |(end, _)| &text[..end])
}

/// The part of a text that fits in [`BODY_CHARS`].
pub(super) enum Kept<'a> {
    All,
    Lines(&'a str),
    PartOfFirstLine(&'a str),
}

pub(super) fn keep_lines(text: &str) -> Kept<'_> {
    let head = first_chars(text, BODY_CHARS);
    match text.as_bytes().get(head.len()) {
        None => Kept::All,
        Some(b'\n') => Kept::Lines(head),
        Some(_) => {
            head.rsplit_once('\n').map_or(Kept::PartOfFirstLine(head), |(lines, _)| Kept::Lines(lines))
        }
    }
}

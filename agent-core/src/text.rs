//! Shortening text by characters, so that no cut falls inside one.

/// The first and last characters of a text, `count` in all, with a note for the rest.
pub(crate) fn ends(text: &str, count: usize) -> String {
    let length = text.chars().count();
    if length <= count {
        return text.into();
    }
    let head = first_chars(text, count - count / 2);
    let tail = &text[first_chars(text, length - count / 2).len()..];
    format!("{head}\n[... {} characters left out ...]\n{tail}", length - count)
}

pub(crate) fn first_chars(text: &str, count: usize) -> &str {
    text.char_indices().nth(count).map_or(text, |(end, _)| &text[..end])
}

//! Unicode can store an accented letter as one character, or as a plain letter followed by a mark, as macOS often does.
//! Both look the same in a read, so the caller cannot know which a file has.

use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::{compose, is_combining_mark};

/// Functions that give a text in the composed form (NFC) and in the decomposed form (NFD).
pub(crate) const FORMS: [fn(&str) -> String; 2] = [|text| text.nfc().collect(), |text| text.nfd().collect()];

/// Returns whether `rest` starts with a further part of the last letter of `text`, such as a second accent.
pub(crate) fn continues_letter(text: &str, rest: &[u8]) -> bool {
    let start = String::from_utf8_lossy(&rest[..rest.len().min(4)]);
    let Some(next) = start.chars().next() else { return false };
    // The parts of a Korean syllable are not marks, and three characters hold a whole one.
    let tail = text.char_indices().nth_back(2).map_or(text, |(at, _)| &text[at..]);
    is_combining_mark(next) || tail.nfc().last().is_some_and(|last| compose(last, next).is_some())
}

//! Decodes text in the encodings that editors save.

use crate::{Error, ErrorKind, Result};

/// Decodes a file in UTF-8, or in UTF-16 with a byte order mark. The mark is dropped, and lines end in LF.
/// `path` is used only in messages.
pub fn decode_text(path: &str, bytes: &[u8]) -> Result<String> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    // UTF-16 with no mark can be valid UTF-8, with a NUL after each letter.
    match text.find(|c| c == '\0' || (malformed && c == char::REPLACEMENT_CHARACTER)) {
        None => Ok(text),
        Some(at) => {
            let line = 1 + text[..at].matches('\n').count();
            Err(Error::at(
                ErrorKind::NotText,
                path,
                format!("line {line} is not UTF-8 text; save the file as UTF-8"),
            ))
        }
    }
}

//! Postgres cannot store the character NUL in text. These are the two ways around that.

/// Replaces each NUL with U+FFFD. [`sql!`](crate::sql) does this to every text that it sends to Postgres.
pub fn replace_nul(text: &str) -> String {
    text.replace('\0', "\u{fffd}")
}

/// Encodes a text without NUL, so that [`unescape_nul`] can restore it. Encoded texts sort as the
/// originals do, and the encoding of a prefix is a prefix of the encoding.
pub fn escape_nul(text: &str) -> String {
    text.replace('\x01', "\x01\x02").replace('\0', "\x01\x01")
}

/// Restores a text that [`escape_nul`] has encoded.
pub fn unescape_nul(text: String) -> String {
    if !text.contains('\x01') {
        return text;
    }
    text.replace("\x01\x01", "\0").replace("\x01\x02", "\x01")
}

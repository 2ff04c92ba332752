//! Gives a file's new text the form in which the old one was saved.

use crate::encoding::{encode, exact_encoding, is_binary, other_than_utf8, text_of};
use crate::line_ends;

const UTF_8_MARK: &[u8] = b"\xef\xbb\xbf";

/// New content for a file.
#[derive(Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rewritten {
    /// What to write.
    pub bytes: Vec<u8>,
    /// How that differs from the text in plain UTF-8, such as "the encoding GBK".
    pub kept: Vec<String>,
    /// The old encoding, if it cannot hold the old text or the new one exactly. The bytes are then UTF-8.
    pub lost_encoding: Option<String>,
}

/// Encodes `text` with the encoding, the byte order mark and the line ends of `old`, which it is to replace. A text
/// that has a CR of its own keeps its line ends.
pub fn rewrite(old: &[u8], text: &str) -> Rewritten {
    let mut new = Rewritten { bytes: text.into(), kept: Vec::new(), lost_encoding: None };
    if is_binary(old) {
        return new;
    }
    let old_text = text_of(old);
    let end = usual_line_end(&old_text);
    if end != "\n" && text.contains('\n') && !text.contains('\r') {
        new.bytes.clear();
        line_ends::append_with(text.as_bytes(), end.as_bytes(), &mut new.bytes);
        new.kept.push(format!("{} line ends", if end == "\r" { "CR" } else { "CRLF" }));
    }
    if let Some(found) = other_than_utf8(old) {
        // An encoding in which the old text does not give the old bytes is a wrong guess.
        let encoding = exact_encoding(found, &old_text, old);
        match encoding.and_then(|encoding| encode(encoding, &String::from_utf8_lossy(&new.bytes))) {
            Some(bytes) if bytes == new.bytes => {}
            Some(bytes) => {
                new.bytes = bytes;
                new.kept.push(format!("the encoding {}", encoding.unwrap_or(found).name()));
            }
            None => new.lost_encoding = Some(found.name().into()),
        }
    } else if old.starts_with(UTF_8_MARK) && !new.bytes.starts_with(UTF_8_MARK) {
        new.bytes = [UTF_8_MARK, &new.bytes].concat();
        new.kept.push("a byte order mark".into());
    }
    new
}

/// In a file that has any LF, a lone CR is more likely from a progress bar than the end of a line.
fn usual_line_end(text: &str) -> &'static str {
    match text.matches('\n').count() {
        0 if text.contains('\r') => "\r",
        lines if 2 * text.matches("\r\n").count() > lines => "\r\n",
        _ => "\n",
    }
}

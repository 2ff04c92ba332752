//! Replaces literal text, and keeps the file's encoding and line ends.

use std::path::Path;

use crate::accents::{FORMS, continues_letter};
use crate::encoding::{encode, exact_encoding, is_binary, other_than_utf8, text_of};
use crate::error::quote;
use crate::limits::{EDIT_BYTES, MIB};
use crate::line_ends::Search;
use crate::{Error, ErrorKind, Result};

/// Replaces `old` by `new` in a file held in memory. Returns the new content and the number of
/// places that were replaced.
///
/// `path` is used only in messages.
pub fn edit_bytes(
    path: &str,
    bytes: &[u8],
    old: &str,
    new: &str,
    replace_all: bool,
) -> Result<(Vec<u8>, u64)> {
    check_old(Path::new(path), old)?;
    check_size(Path::new(path), bytes.len() as u64)?;
    let not_text = |detail: String| Error::at(ErrorKind::NotText, path, detail);
    if is_binary(bytes) && str::from_utf8(bytes).is_err() {
        return Err(not_text("not a text file; change it with a command, or write it anew".into()));
    }
    let Some(encoding) = other_than_utf8(bytes) else { return replace(path, bytes, old, new, replace_all) };
    let name = encoding.name();
    let text = text_of(bytes);
    let encoding = exact_encoding(encoding, &text, bytes).ok_or_else(|| {
        not_text(format!(
            "not a text file that {name} can hold without a loss; convert it with iconv, or write it anew"
        ))
    })?;
    let (edited, count) = replace(path, text.as_bytes(), old, new, replace_all)?;
    let edited = encode(encoding, &String::from_utf8_lossy(&edited)).ok_or_else(|| {
        let lacking = new.chars().find(|&c| encode(encoding, c.encode_utf8(&mut [0; 4])).is_none()).unwrap_or_default();
        not_text(format!(
            "the file seems to be in {name}, which has no {lacking:?}; use another character, or convert the file to UTF-8"
        ))
    })?;
    Ok((edited, count))
}

/// `text` is UTF-8, perhaps with damaged bytes, which stay as they are.
fn replace(path: &str, text: &[u8], old: &str, new: &str, replace_all: bool) -> Result<(Vec<u8>, u64)> {
    let mut spellings = vec![(old.to_owned(), new.to_owned())];
    for form in FORMS {
        let spelled = form(old);
        if spelled != old {
            spellings.push((spelled, form(new)));
        }
    }
    for (spelled, new) in spellings {
        let is_as_given = spelled == old;
        let search = Search::new(text, spelled.as_bytes());
        let places =
            || search.places().filter(|place| is_as_given || !continues_letter(&spelled, &text[place.end..]));
        let count = places().count() as u64;
        if count > 0 {
            check_count(path, old, count, replace_all)?;
            let edited = search.replace(places(), new.as_bytes(), EDIT_BYTES);
            return Ok((edited.ok_or_else(|| too_large(Path::new(path)))?, count));
        }
    }
    let detail = format!("String not found in file: {}; read the file and copy the text exactly", quote(old));
    Err(Error::at(ErrorKind::NoMatch, path, detail))
}

fn check_count(path: &str, old: &str, count: u64, replace_all: bool) -> Result<()> {
    if count > 1 && !replace_all {
        let detail = format!(
            "{} appears multiple times ({count}); include more of the text around it, or set replace_all",
            quote(old)
        );
        return Err(Error::at(ErrorKind::ManyMatches, path, detail));
    }
    Ok(())
}

pub(crate) fn check_old(path: &Path, old: &str) -> Result<()> {
    if old.is_empty() {
        let detail = "old_string cannot be empty; give the text to replace, or write the file anew";
        return Err(Error::at(ErrorKind::InvalidArgument, path, detail));
    }
    Ok(())
}

pub(crate) fn check_size(path: &Path, size: u64) -> Result<()> {
    if size > EDIT_BYTES as u64 { Err(too_large(path)) } else { Ok(()) }
}

fn too_large(path: &Path) -> Error {
    let detail = format!(
        "a file may hold at most {} MiB before and after an edit; use a command such as sed",
        EDIT_BYTES / MIB
    );
    Error::at(ErrorKind::TooLarge, path, detail)
}

//! Replaces literal text, and keeps the file's encoding and line ends.

use std::borrow::Cow;
use std::path::Path;

use memchr::memmem;

use crate::encoding::{encode, exact_encoding, is_binary, other_than_utf8, text_of};
use crate::error::quote;
use crate::limits::{EDIT_BYTES, MIB};
use crate::{Error, ErrorKind, Result, mixed_ends};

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
    let Some(search) = Search::new(text, old) else {
        return replace_across_mixed_ends(path, text, old, new, replace_all);
    };

    let lengths =
        [LineEnds::AsGiven, LineEnds::Crlf, LineEnds::Lf, LineEnds::Cr].map(|ends| ends.length(new) as u64);
    let mut count = 0;
    let mut added = 0;
    for (_, ends) in search.occurrences() {
        count += 1;
        added += lengths[ends as usize];
    }
    check_count(path, old, count, replace_all)?;
    let length = text.len() as u64 - count * search.needle.len() as u64 + added;
    check_size(Path::new(path), length)?;

    let mut edited = Vec::with_capacity(length as usize);
    let mut copied = 0;
    for (start, ends) in search.occurrences() {
        edited.extend_from_slice(&text[copied..start]);
        ends.append(new, &mut edited);
        copied = start + search.needle.len();
    }
    edited.extend_from_slice(&text[copied..]);
    Ok((edited, count))
}

fn replace_across_mixed_ends(
    path: &str,
    text: &[u8],
    old: &str,
    new: &str,
    replace_all: bool,
) -> Result<(Vec<u8>, u64)> {
    let (wanted, new) = (mixed_ends::with_lf(old.as_bytes()), mixed_ends::with_lf(new.as_bytes()));
    let found: Vec<_> =
        if wanted.contains(&b'\n') { mixed_ends::find(text, &wanted).collect() } else { Vec::new() };
    check_count(path, old, found.len() as u64, replace_all)?;
    let mut edited = Vec::new();
    let mut copied = 0;
    for place in &found {
        edited.extend_from_slice(&text[copied..place.start]);
        mixed_ends::append(&text[place.clone()], &new, &mut edited);
        check_size(Path::new(path), edited.len() as u64)?;
        copied = place.end;
    }
    edited.extend_from_slice(&text[copied..]);
    check_size(Path::new(path), edited.len() as u64)?;
    Ok((edited, found.len() as u64))
}

fn check_count(path: &str, old: &str, count: u64, replace_all: bool) -> Result<()> {
    if count == 0 {
        let detail =
            format!("String not found in file: {}; read the file and copy the text exactly", quote(old));
        return Err(Error::at(ErrorKind::NoMatch, path, detail));
    }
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
    if size > EDIT_BYTES as u64 {
        let detail = format!(
            "a file may hold at most {} MiB before and after an edit; use a command such as sed",
            EDIT_BYTES / MIB
        );
        return Err(Error::at(ErrorKind::TooLarge, path, detail));
    }
    Ok(())
}

/// What is done to the line ends of the caller's text.
#[derive(Clone, Copy)]
enum LineEnds {
    AsGiven,
    Crlf,
    Lf,
    Cr,
}

impl LineEnds {
    fn length(self, text: &str) -> usize {
        let count = |end: &str| memmem::find_iter(text.as_bytes(), end).count();
        match self {
            Self::AsGiven => text.len(),
            Self::Crlf => text.len() + count("\n") - count("\r\n"),
            Self::Lf | Self::Cr => text.len() - count("\r\n"),
        }
    }

    fn append(self, text: &str, out: &mut Vec<u8>) {
        let end = match self {
            Self::AsGiven => return out.extend_from_slice(text.as_bytes()),
            Self::Crlf => "\r\n",
            Self::Lf => "\n",
            Self::Cr => "\r",
        };
        for line in text.split_inclusive('\n') {
            let parts = line
                .strip_suffix('\n')
                .map_or([line, ""], |body| [body.strip_suffix('\r').unwrap_or(body), end]);
            parts.iter().for_each(|part| out.extend_from_slice(part.as_bytes()));
        }
    }

    fn convert(self, text: &str) -> Cow<'_, [u8]> {
        if matches!(self, Self::AsGiven) || !text.contains('\n') {
            return Cow::Borrowed(text.as_bytes());
        }
        let mut converted = Vec::with_capacity(self.length(text));
        self.append(text, &mut converted);
        Cow::Owned(converted)
    }
}

/// Returns whether the lines end in a lone CR, as in a CSV file that Excel saves for the Macintosh.
fn has_only_cr(text: &[u8]) -> bool {
    memchr::memchr(b'\n', text).is_none() && memchr::memchr(b'\r', text).is_some()
}

/// The form of the old text that the file holds.
struct Search<'a> {
    text: &'a [u8],
    needle: Cow<'a, [u8]>,
    ends: LineEnds,
}

impl<'a> Search<'a> {
    fn new(text: &'a [u8], old: &'a str) -> Option<Self> {
        // A leading LF would match the second half of a CRLF and leave its CR stranded.
        let splits_crlf = old.starts_with('\n')
            && memmem::find(text, old.as_bytes()).is_some_and(|at| text[..at].ends_with(b"\r"));
        let forms = if splits_crlf {
            [LineEnds::Crlf, LineEnds::AsGiven, LineEnds::Lf]
        } else {
            [LineEnds::AsGiven, LineEnds::Crlf, LineEnds::Lf]
        };
        forms
            .into_iter()
            .chain(has_only_cr(text).then_some(LineEnds::Cr))
            .filter(|ends| ends.length(old) <= text.len())
            .map(|ends| Self { text, needle: ends.convert(old), ends })
            .find(|search| memmem::find(text, &search.needle).is_some())
    }

    /// Returns where each occurrence starts, and the line ends that its replacement gets.
    fn occurrences(&self) -> impl Iterator<Item = (usize, LineEnds)> {
        let within_one_line = !self.needle.contains(&b'\n');
        // The current line is remembered, so that many occurrences in one long line do not take quadratic
        // time.
        let mut next_line = 0;
        let mut ends = self.ends;
        memmem::find_iter(self.text, &*self.needle).map(move |start| {
            if within_one_line && start >= next_line {
                (next_line, ends) = self.line_at(start);
            }
            (start, ends)
        })
    }

    /// Returns where the line at `position` ends, and the line ends that suit it. A last line with no end
    /// of its own follows the line before it.
    fn line_at(&self, position: usize) -> (usize, LineEnds) {
        let own_end = memchr::memchr(b'\n', &self.text[position..]).map(|at| position + at);
        let is_crlf = own_end
            .or_else(|| memchr::memrchr(b'\n', self.text))
            .is_some_and(|at| self.text[..at].ends_with(b"\r"));
        let ends = match (is_crlf, own_end) {
            (true, _) => LineEnds::Crlf,
            (false, None) if has_only_cr(self.text) => LineEnds::Cr,
            (false, _) => LineEnds::AsGiven,
        };
        (own_end.unwrap_or(self.text.len()), ends)
    }
}

//! Replaces literal text, and keeps the file's line ends consistent.

use std::borrow::Cow;
use std::path::Path;

use memchr::memmem;

use crate::error::quote;
use crate::limits::{EDIT_BYTES, MIB};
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
) -> Result<(String, u64)> {
    check_old(Path::new(path), old)?;
    check_size(Path::new(path), bytes.len() as u64)?;
    let text = str::from_utf8(bytes).map_err(|error| {
        let detail = format!(
            "not a text file, as the byte at offset {} is not UTF-8; convert it with iconv, or write it anew",
            error.valid_up_to()
        );
        Error::at(ErrorKind::NotText, path, detail)
    })?;
    let Some(search) = Search::new(text, old) else {
        let detail =
            format!("String not found in file: {}; read the file and copy the text exactly", quote(old));
        return Err(Error::at(ErrorKind::NoMatch, path, detail));
    };

    let lengths = [LineEnds::AsGiven, LineEnds::Crlf, LineEnds::Lf].map(|ends| ends.length(new) as u64);
    let mut count = 0;
    let mut added = 0;
    for (_, ends) in search.occurrences() {
        count += 1;
        added += lengths[ends as usize];
    }
    if count > 1 && !replace_all {
        let detail = format!(
            "{} appears multiple times ({count}); include more of the text around it, or set replace_all",
            quote(old)
        );
        return Err(Error::at(ErrorKind::ManyMatches, path, detail));
    }
    let length = text.len() as u64 - count * search.needle.len() as u64 + added;
    check_size(Path::new(path), length)?;

    let mut edited = String::with_capacity(length as usize);
    let mut copied = 0;
    for (start, ends) in search.occurrences() {
        edited.push_str(&text[copied..start]);
        ends.append(new, &mut edited);
        copied = start + search.needle.len();
    }
    edited.push_str(&text[copied..]);
    Ok((edited, count))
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
}

impl LineEnds {
    fn length(self, text: &str) -> usize {
        let count = |end: &str| memmem::find_iter(text.as_bytes(), end).count();
        match self {
            Self::AsGiven => text.len(),
            Self::Crlf => text.len() + count("\n") - count("\r\n"),
            Self::Lf => text.len() - count("\r\n"),
        }
    }

    fn append(self, text: &str, out: &mut String) {
        let end = match self {
            Self::AsGiven => return out.push_str(text),
            Self::Crlf => "\r\n",
            Self::Lf => "\n",
        };
        for line in text.split_inclusive('\n') {
            match line.strip_suffix('\n') {
                Some(body) => out.extend([body.strip_suffix('\r').unwrap_or(body), end]),
                None => out.push_str(line),
            }
        }
    }

    fn convert(self, text: &str) -> Cow<'_, str> {
        let length = self.length(text);
        if length == text.len() {
            return Cow::Borrowed(text);
        }
        let mut converted = String::with_capacity(length);
        self.append(text, &mut converted);
        Cow::Owned(converted)
    }
}

/// The form of the old text that the file holds.
struct Search<'a> {
    text: &'a [u8],
    needle: Cow<'a, str>,
    ends: LineEnds,
}

impl<'a> Search<'a> {
    fn new(text: &'a str, old: &'a str) -> Option<Self> {
        let text = text.as_bytes();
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
            .filter(|ends| ends.length(old) <= text.len())
            .map(|ends| Self { text, needle: ends.convert(old), ends })
            .find(|search| memmem::find(text, search.needle.as_bytes()).is_some())
    }

    /// Returns where each occurrence starts, and the line ends that its replacement gets.
    fn occurrences(&self) -> impl Iterator<Item = (usize, LineEnds)> {
        let within_one_line = !self.needle.contains('\n');
        // The current line is remembered, so that many occurrences in one long line do not take quadratic
        // time.
        let mut next_line = 0;
        let mut ends = self.ends;
        memmem::find_iter(self.text, self.needle.as_bytes()).map(move |start| {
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
        let ends = if is_crlf { LineEnds::Crlf } else { LineEnds::AsGiven };
        (own_end.unwrap_or(self.text.len()), ends)
    }
}

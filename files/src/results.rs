//! What the operations return.

use std::time::SystemTime;

/// A file, directory or link.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// Its absolute path. Bytes of a name that are not UTF-8 appear as U+FFFD.
    pub path: String,
    /// What it is.
    pub kind: EntryKind,
    /// Its length in bytes.
    pub size: u64,
    /// Its permission bits, such as `0o755`.
    pub mode: u32,
    /// When its content last changed, if that is known.
    pub modified: Option<SystemTime>,
    /// Whether a search found it among the files that its project ignores, such as those in `.venv`.
    pub is_ignored: bool,
}

impl Entry {
    /// Makes an entry with these fields.
    pub fn new(
        path: impl Into<String>,
        kind: EntryKind,
        size: u64,
        mode: u32,
        modified: Option<SystemTime>,
    ) -> Self {
        Self { path: path.into(), kind, size, mode, modified, is_ignored: false }
    }
}

/// The kinds of [`Entry`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EntryKind {
    /// A regular file.
    File,
    /// A directory.
    Directory,
    /// A symbolic link, whatever it points to.
    Symlink,
    /// A pipe, socket or device.
    Other,
}

/// The entries of one directory.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Listing {
    /// The entries, sorted by path.
    pub entries: Vec<Entry>,
    /// Whether the directory has more.
    pub truncated: bool,
}

impl Listing {
    /// Makes a listing with these fields.
    pub fn new(entries: Vec<Entry>, truncated: bool) -> Self {
        Self { entries, truncated }
    }
}

/// What a read returns.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Content {
    /// Some lines of a text file.
    Text(Page),
    /// All of a media file, or of any other that is not text.
    Binary(Vec<u8>),
}

/// Some lines of a text file.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Page {
    /// The lines, joined by LF with no final one.
    pub text: String,
    /// The number of the first line, from 1. It is 0 if the file is empty or the limit was 0.
    pub start_line: u64,
    /// The number of the last line. It is 0 whenever `start_line` is.
    pub end_line: u64,
    /// How many lines the file has. `None` for a limit of 0, and for a large file that was not
    /// read to its end.
    pub total_lines: Option<u64>,
    /// The offset of the next page. `None` at the end of the file.
    pub next_offset: Option<u64>,
    /// Whether the size limit left out lines that were asked for, or cut the only line.
    pub truncated: bool,
    /// The encoding in which the file was read, if that was a guess.
    pub guessed_encoding: Option<String>,
}

impl Page {
    /// Makes a page with these fields.
    pub fn new(
        text: impl Into<String>,
        start_line: u64,
        end_line: u64,
        total_lines: Option<u64>,
        next_offset: Option<u64>,
        truncated: bool,
    ) -> Self {
        Self {
            text: text.into(),
            start_line,
            end_line,
            total_lines,
            next_offset,
            truncated,
            guessed_encoding: None,
        }
    }
}

/// A line that holds the text searched for.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Match {
    /// The file's absolute path.
    pub path: String,
    /// The line's number, from 1.
    pub line: u64,
    /// The line without its end. A very long line is cut to the part around the first occurrence.
    pub text: String,
    /// How many further lines of the file match. It is counted only by a search for one match in each file.
    pub further_lines: u64,
    /// Whether its project ignores the file, as it does those in `.venv`.
    pub is_ignored: bool,
    /// The encoding in which the file was read, if that was a guess.
    pub guessed_encoding: Option<String>,
}

impl Match {
    /// Makes a match with these fields.
    pub fn new(path: impl Into<String>, line: u64, text: impl Into<String>) -> Self {
        Self {
            path: path.into(),
            line,
            text: text.into(),
            further_lines: 0,
            is_ignored: false,
            guessed_encoding: None,
        }
    }
}

/// The result of a search.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Found<T> {
    /// What was found, sorted by path and then by line.
    pub items: Vec<T>,
    /// Why some may be missing. `None` if the result is complete.
    pub truncation: Option<Truncation>,
    /// The first of the project's own files that a search for text skipped, because they are not text.
    pub binary_files: Vec<String>,
    /// How many more such files it skipped.
    pub further_binary_files: u64,
}

impl<T> Found<T> {
    /// Makes a result with these fields.
    pub fn new(items: Vec<T>, truncation: Option<Truncation>) -> Self {
        Self { items, truncation, binary_files: Vec::new(), further_binary_files: 0 }
    }
}

/// Why a search's result is not all there is. Of several reasons, the greatest is reported.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Truncation {
    /// It reached a limit on matches or on size.
    Limit,
    /// It ran out of time.
    Time,
    /// Some part of the tree could not be read.
    Unreadable,
}

//! The arguments and results of file operations.

use std::time::SystemTime;

use berth_proto::v1;
use bytes::Bytes;

use crate::{
    Error, Result,
    wire::{system_time, unless_empty},
};

/// A file, directory or link in a sandbox.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// Its absolute path.
    pub path: String,
    /// What it is.
    pub kind: EntryKind,
    /// Its length in bytes.
    pub size: u64,
    /// Its permission bits.
    pub mode: u32,
    /// When its content last changed.
    pub modified: Option<SystemTime>,
    /// Its owner's name, or the uid if that has none. A search leaves this and the fields below unset.
    pub owner: Option<String>,
    /// Its group's name, or the gid if that has none.
    pub group: Option<String>,
    /// For a link, the path that it holds.
    pub link_target: Option<String>,
    /// Whether a search found it among the files that its project ignores, such as those in `.venv`.
    pub is_ignored: bool,
}

impl Entry {
    pub(crate) fn of(entry: Option<v1::Entry>) -> Result<Self> {
        entry.map(Self::from_wire).ok_or_else(|| Error::malformed("entry"))
    }

    pub(crate) fn from_wire(entry: v1::Entry) -> Self {
        let kind = match entry.kind() {
            v1::EntryKind::File => EntryKind::File,
            v1::EntryKind::Directory => EntryKind::Directory,
            v1::EntryKind::Symlink => EntryKind::Symlink,
            v1::EntryKind::Other | v1::EntryKind::Unspecified => EntryKind::Other,
        };
        let modified = system_time(entry.modified_at);
        Self {
            path: entry.path,
            kind,
            size: entry.size_bytes,
            mode: entry.mode,
            modified,
            owner: unless_empty(entry.owner),
            group: unless_empty(entry.group),
            link_target: unless_empty(entry.link_target),
            is_ignored: entry.is_ignored,
        }
    }
}

/// The kinds of [`Entry`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EntryKind {
    /// A regular file.
    File,
    /// A directory.
    Directory,
    /// A symbolic link.
    Symlink,
    /// A pipe, socket or device.
    Other,
}

/// What a read gives.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Content {
    /// A page of a text file.
    Text(Page),
    /// All of a media file, or of any other that is not text.
    Binary(Bytes),
}

/// Some lines of a text file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Page {
    /// The lines, joined by LF with no final one.
    pub text: String,
    /// The number of the first line, from 1. It is 0 if there are no lines.
    pub start_line: u64,
    /// The number of the last line that counts as read.
    pub end_line: u64,
    /// How many lines the file has, if that is known.
    pub total_lines: Option<u64>,
    /// The offset of the next page, if there is one.
    pub next_offset: Option<u64>,
    /// Whether the size limit cut the page short.
    pub truncated: bool,
    /// The encoding in which the file was read, if that was a guess.
    pub guessed_encoding: Option<String>,
}

impl Page {
    pub(crate) fn from_wire(page: v1::Page) -> Self {
        let v1::Page { text, start_line, end_line, total_lines, next_offset, truncated, guessed_encoding } =
            page;
        let guessed_encoding = unless_empty(guessed_encoding);
        Self { text, start_line, end_line, total_lines, next_offset, truncated, guessed_encoding }
    }
}

/// The result of a listing or a search.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Found<T> {
    /// What was found, sorted by path.
    pub items: Vec<T>,
    /// Why there may be more.
    pub truncation: Option<Truncation>,
    /// The first of the project's own files that a search for text skipped, because they are not text.
    pub binary_files: Vec<String>,
    /// How many more such files it skipped.
    pub further_binary_files: u64,
}

impl<T> Found<T> {
    pub(crate) fn from_wire<W>(items: Vec<W>, convert: fn(W) -> T, truncation: i32) -> Self {
        let truncation = match v1::Truncation::try_from(truncation) {
            Ok(v1::Truncation::Unspecified) => None,
            Ok(v1::Truncation::Limit) | Err(_) => Some(Truncation::Limit),
            Ok(v1::Truncation::Time) => Some(Truncation::Time),
            Ok(v1::Truncation::Unreadable) => Some(Truncation::Unreadable),
        };
        Self {
            items: items.into_iter().map(convert).collect(),
            truncation,
            binary_files: Vec::new(),
            further_binary_files: 0,
        }
    }
}

/// Why a result is not all there is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Truncation {
    /// It reached its limit on matches or on size.
    Limit,
    /// It ran out of time.
    Time,
    /// Some part of the tree could not be read.
    Unreadable,
}

/// A line that a search found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Match {
    /// The file's absolute path.
    pub path: String,
    /// The line's number, from 1.
    pub line: u64,
    /// The line, without its line end.
    pub text: String,
    /// With [`Grep::one_per_file`], how many further lines of the file match.
    pub further_lines: u64,
    /// Whether its project ignores the file, as it does those in `.venv`.
    pub is_ignored: bool,
    /// The encoding in which the file was read, if that was a guess.
    pub guessed_encoding: Option<String>,
}

impl Match {
    pub(crate) fn from_wire(found: v1::Match) -> Self {
        let v1::Match { path, line, text, further_lines, is_ignored, guessed_encoding } = found;
        Self { path, line, text, further_lines, is_ignored, guessed_encoding: unless_empty(guessed_encoding) }
    }
}

/// A search for [`Sandbox::grep`](crate::Sandbox::grep).
#[derive(Clone, Debug)]
#[must_use]
pub struct Grep(pub(crate) v1::GrepRequest);

impl Grep {
    /// Looks for this literal, case-sensitive text in the working folder.
    pub fn new(pattern: impl Into<String>) -> Self {
        Self(v1::GrepRequest { pattern: pattern.into(), ..Default::default() })
    }

    /// Searches this file or directory instead.
    pub fn path(mut self, path: impl Into<String>) -> Self {
        self.0.path = path.into();
        self
    }

    /// Searches only the files that match this glob.
    pub fn glob(mut self, glob: impl Into<String>) -> Self {
        self.0.glob = glob.into();
        self
    }

    /// Returns only the first match in each file, and counts the others.
    pub fn one_per_file(mut self) -> Self {
        self.0.one_per_file = true;
        self
    }

    /// Returns at most this many lines.
    pub fn max_count(mut self, count: u64) -> Self {
        self.0.max_count = count;
        self
    }
}

//! The one error type, and the wording of failures that the system reports.

use std::fmt::Display;
use std::io;
use std::path::Path;

use rustix::io::Errno;

/// The result of a file operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed operation. It displays as the path, the cause and the remedy.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The cause of an [`Error`], for programs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Nothing is at the path.
    NotFound,
    /// The path, or a part of it, is not a directory.
    NotADirectory,
    /// The path is a directory.
    IsADirectory,
    /// The path is a pipe, socket or device.
    NotAFile,
    /// The user lacks the right.
    PermissionDenied,
    /// The file system is mounted read-only.
    ReadOnly,
    /// The disk is full, or a quota or a limit on file size is reached.
    DiskFull,
    /// The path is empty, too long, holds a NUL, or loops through links.
    InvalidPath,
    /// The glob or search pattern cannot be used.
    InvalidPattern,
    /// Some other argument is wrong.
    InvalidArgument,
    /// The file or the work is over a stated limit.
    TooLarge,
    /// The file is not UTF-8.
    NotText,
    /// The file has no line at the offset.
    OffsetPastEnd,
    /// The text to replace is not in the file.
    NoMatch,
    /// The text to replace occurs more than once.
    ManyMatches,
    /// The tar is malformed, is cut short, or reaches outside its directory.
    InvalidArchive,
    /// Any other failure of the file system or of a stream.
    Io,
}

impl Error {
    /// Makes an error that displays as `message`.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// Explains a failure that the system reported for `path`.
    pub fn io(error: io::Error, path: &Path) -> Self {
        use io::ErrorKind as Io;
        let (kind, detail) = match error.kind() {
            Io::NotFound => {
                let path = quote(&path.to_string_lossy());
                let message = format!("{path} not found; list its directory to see what is there");
                return Self::new(ErrorKind::NotFound, message);
            }
            Io::NotADirectory => {
                (ErrorKind::NotADirectory, "the path, or a part of it, is not a directory; check each part")
            }
            Io::IsADirectory => {
                (ErrorKind::IsADirectory, "a directory, not a regular file; name a file inside it")
            }
            Io::PermissionDenied => (
                ErrorKind::PermissionDenied,
                "Permission denied; check the owner and mode of the path and of its directories",
            ),
            Io::ReadOnlyFilesystem => {
                (ErrorKind::ReadOnly, "the file system is read-only; use a writable directory")
            }
            Io::StorageFull | Io::QuotaExceeded | Io::FileTooLarge => {
                (ErrorKind::DiskFull, "no space is left for it; delete files or raise the disk limit")
            }
            Io::InvalidFilename => {
                (ErrorKind::InvalidPath, "the path, or a name in it, is too long; use a shorter one")
            }
            _ if Errno::from_io_error(&error) == Some(Errno::LOOP) => {
                (ErrorKind::InvalidPath, "its symbolic links form a loop; delete one of them")
            }
            _ => return Self::at(ErrorKind::Io, path, error),
        };
        Self::at(kind, path, detail)
    }

    /// Returns what went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn at(kind: ErrorKind, path: impl AsRef<Path>, detail: impl Display) -> Self {
        let path = quote(&path.as_ref().to_string_lossy());
        Self::new(kind, format!("{path}: {detail}"))
    }

    pub(crate) fn pattern(pattern: &str, detail: impl Display) -> Self {
        let message = format!("Pattern {}: {detail}", quote(pattern));
        Self::new(ErrorKind::InvalidPattern, message)
    }
}

/// Quotes the start of a text from outside. Control characters are escaped, as the text may
/// come from a hostile tar and end up on a terminal.
pub(crate) fn quote(text: &str) -> String {
    const SHOWN_BYTES: usize = 200;
    let shown = &text[..text.floor_char_boundary(SHOWN_BYTES)];
    let mut quoted = String::from("'");
    for character in shown.chars() {
        if character.is_control() {
            quoted.extend(character.escape_default());
        } else {
            quoted.push(character);
        }
    }
    quoted + if shown.len() < text.len() { "…'" } else { "'" }
}

/// Names the path in a system call's failure.
pub(crate) trait AtPath<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> AtPath<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|error| Error::io(error.into(), path))
    }
}

//! Resolves paths in a sandbox, and turns file errors into messages for the caller.

use std::path::{Component, Path, PathBuf};

use berth_files::{Error, ErrorKind, disk};
use berth_proto::{
    error,
    sandbox::{DURABLE_FOLDERS, HOME, WORKSPACE},
    v1::Reason,
};
use tonic::Status;

/// Reads `path` as a shell in the workspace would. The empty path is the workspace.
pub(crate) fn resolve(path: &str) -> Result<PathBuf, Status> {
    let (base, path) = match path.strip_prefix('~') {
        Some(rest) if rest.is_empty() || rest.starts_with('/') => (HOME, rest.trim_start_matches('/')),
        _ => (WORKSPACE, path),
    };
    disk::resolve(Path::new(base), if path.is_empty() { "." } else { path }).map_err(failed)
}

pub(crate) fn is_writable(path: &Path) -> bool {
    let mut folders = DURABLE_FOLDERS.iter().map(|(_, folder)| *folder).chain(["/tmp", "/dev/shm"]);
    folders.any(|folder| path.starts_with(folder))
        && !path.components().any(|part| part == Component::ParentDir)
}

/// Returns whether a file at `path` would be in `/tmp` once symbolic links are followed.
pub(super) fn is_in_tmp(path: &Path) -> bool {
    let existing = path.ancestors().find(|ancestor| ancestor.symlink_metadata().is_ok());
    existing.and_then(|existing| existing.canonicalize().ok()).is_some_and(|real| real.starts_with("/tmp"))
}

pub(crate) fn failed(cause: Error) -> Status {
    error(reason(&cause), cause.to_string())
}

/// Works like [`failed`], and adds which folders are writable if `path` is outside them.
pub(crate) fn failed_change(path: &Path) -> impl Fn(Error) -> Status {
    move |cause| {
        let misplaced = match cause.kind() {
            ErrorKind::ReadOnly => true,
            ErrorKind::PermissionDenied | ErrorKind::NotFound | ErrorKind::NotAFile | ErrorKind::Io => {
                !is_writable(path)
            }
            _ => false,
        };
        if !misplaced || crate::user::id() == 0 {
            return failed(cause);
        }
        let cause_text = cause.to_string();
        let advice = format!(
            "Files can be changed only under {WORKSPACE}, {HOME} and /tmp; a relative path starts at {WORKSPACE}"
        );
        error(reason(&cause), format!("{}. {advice}", cause_text.trim_end_matches('.')))
    }
}

fn reason(cause: &Error) -> Reason {
    match cause.kind() {
        ErrorKind::NotFound => Reason::FileNotFound,
        ErrorKind::NotADirectory => Reason::NotADirectory,
        ErrorKind::IsADirectory => Reason::IsADirectory,
        ErrorKind::NotAFile => Reason::NotAFile,
        ErrorKind::PermissionDenied | ErrorKind::ReadOnly => Reason::FilePermissionDenied,
        ErrorKind::DiskFull => Reason::DiskFull,
        ErrorKind::InvalidPath => Reason::InvalidPath,
        ErrorKind::InvalidPattern => Reason::InvalidPattern,
        ErrorKind::InvalidArgument => Reason::InvalidArgument,
        ErrorKind::TooLarge => Reason::TooLarge,
        ErrorKind::NotText => Reason::NotText,
        ErrorKind::OffsetPastEnd => Reason::OffsetPastEnd,
        ErrorKind::NoMatch => Reason::NoMatch,
        ErrorKind::ManyMatches => Reason::ManyMatches,
        ErrorKind::InvalidArchive => Reason::InvalidArchive,
        _ => Reason::FileIo,
    }
}

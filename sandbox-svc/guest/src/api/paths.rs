//! Resolves paths in a sandbox, and turns file errors into messages for the caller.

use std::path::{Component, Path, PathBuf};

use berth_files::{Error, ErrorKind, disk};
use berth_proto::{
    error,
    sandbox::{DURABLE_FOLDERS, E2B_HOME, TMP, VAR_TMP, WORKSPACE},
    v1::Reason,
};
use berth_system::accounts::Account;
use tonic::Status;

use crate::{user, workdir};

/// Reads `path` as a shell of `account` would in the working folder. The empty path is that folder.
pub(crate) fn resolve(path: &str, account: &Account) -> Result<PathBuf, Status> {
    let (base, path) = match path.strip_prefix('~') {
        Some(rest) if rest.is_empty() || rest.starts_with('/') => {
            (Path::new(&account.home), rest.trim_start_matches('/'))
        }
        _ => (workdir::get(), path),
    };
    disk::resolve(base, if path.is_empty() { "." } else { path }).map_err(failed)
}

pub(crate) fn is_writable(path: &Path) -> bool {
    let mut folders = DURABLE_FOLDERS
        .iter()
        .map(|(_, folder)| *folder)
        .chain([TMP, VAR_TMP, "/dev/shm"])
        .chain((user::own().home == E2B_HOME).then_some(E2B_HOME));
    folders.any(|folder| path.starts_with(folder))
        && !path.components().any(|part| part == Component::ParentDir)
}

pub(crate) fn failed(cause: Error) -> Status {
    error(reason(&cause), cause.to_string())
}

/// Works like [`failed`], and adds where or how files can be changed if `path` is out of reach.
pub(crate) fn failed_change(path: &Path) -> impl Fn(Error) -> Status {
    move |cause| {
        let misplaced = match cause.kind() {
            ErrorKind::ReadOnly => true,
            ErrorKind::PermissionDenied | ErrorKind::NotFound | ErrorKind::NotAFile | ErrorKind::Io => {
                !is_writable(path)
            }
            _ => false,
        };
        let advice = match cause.kind() {
            _ if !misplaced => return failed(cause),
            ErrorKind::PermissionDenied if user::may_change() => {
                "Name the user `root` in the call, or use `sudo`".into()
            }
            _ if user::may_change() => return failed(cause),
            _ => format!(
                "Files can be changed only under {WORKSPACE}, {} and /tmp; a relative path starts at {}",
                user::own().home,
                workdir::get().display()
            ),
        };
        let cause_text = cause.to_string();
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

//! The directory that a tar is unpacked into, and cannot reach out of.

use std::ffi::OsStr;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use cap_std::fs::Dir;
use rustix::fs::{AtFlags, Gid, Timespec, Timestamps, UTIME_OMIT, Uid};

use crate::disk::children::split_long_path;
use crate::error::{AtPath, quote};
use crate::{Error, ErrorKind, Result};

/// Every lookup of a directory goes through cap-std. What is done inside one takes a single name
/// and follows no link.
pub(super) struct Destination<'a> {
    path: &'a Path,
    root: Dir,
    longest_name: usize,
}

impl<'a> Destination<'a> {
    pub(super) fn create(path: &'a Path, longest_name: usize) -> Result<Self> {
        match std::fs::create_dir_all(path) {
            // A file is in the way, and the open below gives the better error for that.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            created => created.at(path)?,
        }
        let root = Dir::open_ambient_dir(path, cap_std::ambient_authority()).at(path)?;
        Ok(Self { path, root, longest_name })
    }

    /// Returns a member's name as a path of plain names. It is empty for the destination itself.
    pub(super) fn relative_path(&self, name: &[u8]) -> Result<PathBuf> {
        let name = Path::new(OsStr::from_bytes(name));
        let mut path = PathBuf::new();
        for component in name.components() {
            match component {
                Component::Normal(part) => path.push(part),
                Component::CurDir => {}
                _ => return Err(self.escapes(name)),
            }
        }
        let bytes = path.as_os_str().as_bytes();
        if bytes.len() > self.longest_name || bytes.contains(&0) {
            return Err(self.refuse(name, "has a name that is too long or holds a NUL"));
        }
        Ok(path)
    }

    pub(super) fn open_directory(&self, path: &Path) -> io::Result<Dir> {
        let mut pieces = split_long_path(path.as_os_str().as_bytes()).map(OsStr::from_bytes);
        let Some(first) = pieces.next() else { return self.root.try_clone() };
        pieces.try_fold(self.root.open_dir(first)?, |directory, piece| directory.open_dir(piece))
    }

    /// Returns the directory that holds `path`, and the name in it.
    pub(super) fn locate<'p>(&self, path: &'p Path) -> io::Result<(Dir, &'p OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::IsADirectory)?;
        Ok((self.open_directory(parent)?, name))
    }

    /// Works like [`Self::locate`], but makes the parents that the tar has no members for.
    pub(super) fn prepare<'p>(&self, path: &'p Path) -> io::Result<(Dir, &'p OsStr)> {
        match self.locate(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            located => return located,
        }
        let is_missing = |parent: &&Path| {
            self.open_directory(parent).is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
        };
        let missing: Vec<_> = path.ancestors().skip(1).take_while(is_missing).collect();
        for parent in missing.into_iter().rev() {
            let (directory, name) = self.locate(parent)?;
            match directory.create_dir(name) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                created => created?,
            }
        }
        self.locate(path)
    }

    /// Explains a failure to unpack the member at `path`.
    pub(super) fn failure(&self, error: io::Error, path: &Path) -> Error {
        // cap-std's refusal of an escape is the one denial that has no errno.
        if error.kind() == io::ErrorKind::PermissionDenied && error.raw_os_error().is_none() {
            return self.escapes(path);
        }
        Error::io(error, &self.path.join(path))
    }

    pub(super) fn refuse(&self, name: &Path, fault: &str) -> Error {
        let name = quote(&name.to_string_lossy());
        let detail = format!("the tar's member {name} {fault}; leave it out of the tar");
        Error::at(ErrorKind::InvalidArchive, self.path, detail)
    }

    fn escapes(&self, name: &Path) -> Error {
        self.refuse(name, "reaches outside this directory")
    }
}

pub(super) fn modified_at(seconds: i64) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec { tv_sec: seconds, tv_nsec: 0 },
    }
}

/// The user and the group that an entry belongs to.
#[derive(Clone, Copy)]
pub(super) struct Owner(Uid, Gid);

impl Owner {
    /// Returns `None` for ids that Linux does not have.
    pub(super) fn new(uid: u64, gid: u64) -> Option<Self> {
        let valid = |id: u64| u32::try_from(id).ok().filter(|&id| id != u32::MAX);
        Some(Self(Uid::from_raw(valid(uid)?), Gid::from_raw(valid(gid)?)))
    }

    /// This clears the file's setuid bit, so the mode must be set afterwards.
    pub(super) fn give_open(self, file: impl AsFd) -> io::Result<()> {
        Ok(rustix::fs::fchown(file, Some(self.0), Some(self.1))?)
    }

    pub(super) fn give(self, parent: &Dir, name: &OsStr) -> io::Result<()> {
        Ok(rustix::fs::chownat(parent, name, Some(self.0), Some(self.1), AtFlags::SYMLINK_NOFOLLOW)?)
    }
}

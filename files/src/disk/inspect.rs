//! Describing, opening and reading one file.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

use super::Access;
use crate::error::AtPath;
use crate::read::Request;
use crate::{Content, Entry, EntryKind, Error, ErrorKind, Result};

/// Describes `path`, following links.
pub fn stat(path: &Path) -> Result<Entry> {
    Ok(entry(path, &rustix::fs::stat(path).at(path)?))
}

/// Describes `path`, or the link itself if it is one.
pub fn stat_link(path: &Path) -> Result<Entry> {
    Ok(entry(path, &rustix::fs::lstat(path).at(path)?))
}

/// Opens a regular file for reading, following links, and describes it as it is now.
pub fn open(path: &Path) -> Result<(File, Entry)> {
    Access::OPEN.open(path)
}

/// Reads up to `limit` lines after skipping `offset` lines, or the whole of a small binary file.
pub fn read(path: &Path, offset: u64, limit: u64) -> Result<Content> {
    Access::OPEN.read(path, offset, limit)
}

impl Access<'_> {
    /// Works like [`open`].
    pub fn open(self, path: &Path) -> Result<(File, Entry)> {
        // The kind is checked before the open, since merely opening a pipe or a device has effects.
        require_regular(&self.links.stat(path).at(path)?, path)?;
        let file = self.links.open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY).at(path)?;
        let stat = rustix::fs::fstat(&file).at(path)?;
        require_regular(&stat, path)?;
        Ok((file.into(), entry(path, &stat)))
    }

    /// Works like [`read`].
    pub fn read(self, path: &Path, offset: u64, limit: u64) -> Result<Content> {
        let (file, entry) = self.open(path)?;
        Request { path: &entry.path, size: entry.size, offset, limit }.read(file)
    }
}

/// Opens what should be a regular file. Neither this nor a read blocks if it has become a pipe.
pub(super) fn open_at(
    directory: impl AsFd,
    name: impl rustix::path::Arg,
    flags: OFlags,
) -> Result<File, Errno> {
    let flags = flags | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    rustix::fs::openat(directory, name, flags, Mode::empty()).map(File::from)
}

pub(super) fn require_regular(stat: &Stat, path: &Path) -> Result<()> {
    match kind(stat) {
        EntryKind::File => Ok(()),
        EntryKind::Directory => Err(Errno::ISDIR).at(path),
        EntryKind::Symlink | EntryKind::Other => {
            let detail = "not a regular file but a pipe, socket or device; use a command for it";
            Err(Error::at(ErrorKind::NotAFile, path, detail))
        }
    }
}

pub(super) fn entry(path: &Path, stat: &Stat) -> Entry {
    Entry::new(path.to_string_lossy(), kind(stat), stat.st_size as u64, stat.st_mode & 0o7777, modified(stat))
}

pub(super) fn kind(stat: &Stat) -> EntryKind {
    kind_of(FileType::from_raw_mode(stat.st_mode))
}

pub(super) fn kind_of(file_type: FileType) -> EntryKind {
    match file_type {
        FileType::RegularFile => EntryKind::File,
        FileType::Directory => EntryKind::Directory,
        FileType::Symlink => EntryKind::Symlink,
        _ => EntryKind::Other,
    }
}

fn modified(stat: &Stat) -> Option<SystemTime> {
    let seconds = Duration::from_secs(stat.st_mtime.unsigned_abs());
    let whole =
        if stat.st_mtime < 0 { UNIX_EPOCH.checked_sub(seconds) } else { UNIX_EPOCH.checked_add(seconds) };
    whole?.checked_add(Duration::new(0, stat.st_mtime_nsec as u32))
}

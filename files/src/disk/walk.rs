//! Walking a tree in order of path, with three descriptors and a few MiB whatever its shape.
//!
//! `ignore` does not fit: to sort, it holds every entry of every open directory, and it cannot be
//! stopped while it reads them.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{AtFlags, OFlags, Stat};
use rustix::io::Errno;

use super::access::{Links, open_without_links};
use super::children::{BATCH_BYTES, Batch, open_directory, split_long_path};
use super::inspect::open_at;
use crate::deadline::Deadline;
use crate::error::AtPath;
use crate::{EntryKind, Result};

const LISTING: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY);

/// A walk that follows no link below its root. A directory whose relative path is too long for
/// the kernel is a failure, which also bounds the depth.
pub(crate) struct Walk<F> {
    root: OwnedFd,
    /// Says which entries to visit, by relative path. A directory that is not visited is not entered.
    wanted: F,
    deadline: Deadline,
    /// The latest entry's path from the root. A directory's ends in a slash, so that it sorts as
    /// the paths inside it do.
    path: Vec<u8>,
    levels: Vec<Level>,
    /// The innermost level's directory. The outer ones are closed, and opened again on return.
    directory: Option<OwnedFd>,
    has_long_paths: bool,
}

/// A directory that the walk is inside.
#[derive(Default)]
struct Level {
    /// How much of the walk's path names this directory.
    prefix: usize,
    batch: Batch,
    /// The key of the latest child visited. The next batch starts after it.
    latest: Vec<u8>,
}

/// An entry that the walk has reached.
pub(crate) struct Visit<'a> {
    pub(crate) relative_path: &'a Path,
    pub(crate) kind: EntryKind,
    parent: BorrowedFd<'a>,
    name: &'a [u8],
}

impl<F: Fn(&[u8], EntryKind) -> bool> Walk<F> {
    pub(crate) fn new(root: &Path, deadline: Deadline, wanted: F) -> Result<Self> {
        Self::start(Links::Follow, root, deadline, wanted)
    }

    /// Starts a walk. `links` applies only to the path of the root, since no link below it is followed.
    pub(super) fn start(links: Links, root: &Path, deadline: Deadline, wanted: F) -> Result<Self> {
        let opened = links.open_directory(root, OFlags::RDONLY).at(root)?;
        // Opening "." in it proves the right to search it, as well as to list it.
        let root = open_directory(opened, ".", OFlags::PATH).at(root)?;
        Ok(Self {
            root,
            wanted,
            deadline,
            path: Vec::new(),
            levels: vec![Level::default()],
            directory: None,
            has_long_paths: false,
        })
    }

    /// Also enters directories whose paths are too long for the kernel. The caller must then bound the depth.
    pub(crate) fn allow_long_paths(&mut self) {
        self.has_long_paths = true;
    }

    /// Returns the next entry. After a failure, the walk can go on past the directory that caused it.
    pub(crate) fn next(&mut self) -> Option<io::Result<Visit<'_>>> {
        loop {
            let level = self.levels.last()?;
            if level.batch.is_last && level.batch.children.len() == 0 {
                self.leave();
                continue;
            }
            match self.advance() {
                Ok(None) => {}
                Ok(Some(kind)) => return self.visit(kind).map(Ok),
                Err(error) => {
                    self.leave();
                    // A directory that was deleted meanwhile is no error, since nothing in it is missed.
                    if error.kind() != io::ErrorKind::NotFound {
                        return Some(Err(error));
                    }
                }
            }
        }
    }

    /// Returns the directory that the latest failure is about, relative to the root.
    pub(crate) fn position(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.path))
    }

    fn leave(&mut self) {
        self.levels.pop();
        self.directory = None;
    }

    /// Moves the path to the innermost level's next child, if one is left.
    fn advance(&mut self) -> io::Result<Option<EntryKind>> {
        self.deadline.check()?;
        let Some((level, outer)) = self.levels.split_last_mut() else {
            return Ok(None);
        };
        self.path.truncate(level.prefix);
        let needs_batch = level.batch.children.len() == 0;
        if needs_batch || self.directory.is_none() {
            self.directory = None;
            let path = self.path.strip_suffix(b"/").unwrap_or(b".");
            // Any directory on the way may have been swapped for a link since the walk passed it.
            let directory = if self.has_long_paths {
                open_in_pieces(self.root.as_fd(), path)?
            } else {
                open_without_links(&self.root, path, LISTING)?
            };
            if needs_batch {
                release_memory(outer);
                let mut path = self.path.clone();
                level.batch = Batch::read(directory.as_fd(), self.deadline, |name, kind| {
                    path.truncate(level.prefix);
                    path.extend_from_slice(name);
                    let length = path.len();
                    if kind == EntryKind::Directory {
                        path.push(b'/');
                    }
                    let key = &path[level.prefix..];
                    (*key > *level.latest && (self.wanted)(&path[..length], kind)).then(|| key.to_vec())
                })?;
            }
            self.directory = Some(directory);
        }
        Ok(level.batch.children.next().map(|child| {
            self.path.extend_from_slice(&child.key);
            level.latest = child.key;
            child.kind
        }))
    }

    fn visit(&mut self, kind: EntryKind) -> Option<Visit<'_>> {
        let prefix = self.levels.last()?.prefix;
        if kind == EntryKind::Directory {
            self.levels.push(Level { prefix: self.path.len(), ..Level::default() });
        }
        let path = self.path.strip_suffix(b"/").unwrap_or(&self.path);
        Some(Visit {
            relative_path: Path::new(OsStr::from_bytes(path)),
            kind,
            parent: self.directory.as_ref()?.as_fd(),
            name: &path[prefix..],
        })
    }
}

fn open_in_pieces(root: BorrowedFd<'_>, path: &[u8]) -> Result<OwnedFd, Errno> {
    let mut pieces = split_long_path(path);
    let first = open_without_links(root, pieces.next().unwrap_or(b"."), LISTING)?;
    pieces.try_fold(first, |parent, piece| open_without_links(parent, piece, LISTING))
}

/// Forgets the outer levels' batches if together they are too large. They are read again on return.
fn release_memory(outer: &mut [Level]) {
    if outer.iter().map(|level| level.batch.bytes).sum::<usize>() > 2 * BATCH_BYTES {
        for level in outer {
            level.batch = Batch::default();
        }
    }
}

impl Visit<'_> {
    /// Describes the entry itself, even if it is a link.
    pub(crate) fn stat(&self) -> Result<Stat, Errno> {
        rustix::fs::statat(self.parent, self.name, AtFlags::SYMLINK_NOFOLLOW)
    }

    pub(crate) fn open(&self) -> Result<File, Errno> {
        open_at(self.parent, self.name, OFlags::RDONLY | OFlags::NOFOLLOW)
    }

    pub(crate) fn link_target(&self) -> Result<Vec<u8>, Errno> {
        rustix::fs::readlinkat(self.parent, self.name, Vec::new()).map(|target| target.into_bytes())
    }
}

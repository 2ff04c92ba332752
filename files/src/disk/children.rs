//! Reading a directory in sorted order, in bounded memory however large it is.

use std::collections::BinaryHeap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, RawDir};
use rustix::io::Errno;

use super::inspect::{kind, kind_of};
use crate::EntryKind;
use crate::deadline::Deadline;
use crate::limits::{ITEM_OVERHEAD, KIB, MIB, PATH_BYTES};

/// The memory that one batch of names may take.
pub(super) const BATCH_BYTES: usize = 4 * MIB;

#[derive(PartialEq, Eq)]
pub(super) struct Child {
    /// The name, with whatever suffix makes it sort as the reader needs.
    pub(super) key: Vec<u8>,
    pub(super) kind: EntryKind,
}

impl Child {
    fn cost(&self) -> usize {
        self.key.len() + ITEM_OVERHEAD
    }
}

impl Ord for Child {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        (&self.key, self.kind as u8).cmp(&(&other.key, other.kind as u8))
    }
}

impl PartialOrd for Child {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

/// The first children of a directory.
#[derive(Default)]
pub(super) struct Batch {
    pub(super) children: std::vec::IntoIter<Child>,
    /// The memory that they took when read.
    pub(super) bytes: usize,
    /// Whether this batch reaches the end of the directory.
    pub(super) is_last: bool,
}

impl Batch {
    /// Reads a freshly opened directory, and keeps the smallest of the keys that `select` returns.
    pub(super) fn read(
        directory: BorrowedFd<'_>,
        deadline: Deadline,
        mut select: impl FnMut(&[u8], EntryKind) -> Option<Vec<u8>>,
    ) -> io::Result<Self> {
        let mut buffer = [MaybeUninit::uninit(); 32 * KIB];
        let mut entries = RawDir::new(directory, &mut buffer);
        let mut smallest = BinaryHeap::new();
        let mut bytes = 0;
        let mut first_dropped: Option<Child> = None;
        while let Some(entry) = entries.next() {
            deadline.check()?;
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            if name == b"." || name == b".." {
                continue;
            }
            let kind = match entry.file_type() {
                FileType::Unknown => match rustix::fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW) {
                    Err(Errno::NOENT) => continue,
                    stat => kind(&stat?),
                },
                known => kind_of(known),
            };
            let Some(child) = select(name, kind).map(|key| Child { key, kind }) else {
                continue;
            };
            if first_dropped.as_ref().is_some_and(|dropped| child >= *dropped) {
                continue;
            }
            bytes += child.cost();
            smallest.push(child);
            while bytes > BATCH_BYTES
                && let Some(greatest) = smallest.pop()
            {
                bytes -= greatest.cost();
                first_dropped = Some(greatest);
            }
        }
        let mut children = smallest.into_vec();
        children.sort_unstable();
        // A name that is replaced while the directory is read can be listed twice.
        children.dedup_by(|next, kept| next.key == kept.key);
        Ok(Self { children: children.into_iter(), bytes, is_last: first_dropped.is_none() })
    }
}

/// Splits a relative path at slashes into pieces that are short enough for the kernel.
pub(crate) fn split_long_path(mut path: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let slash = path.get(..=PATH_BYTES).and_then(|start| memchr::memrchr(b'/', start));
        let piece = &path[..slash.unwrap_or(path.len())];
        path = path.get(piece.len() + 1..).unwrap_or_default();
        (!piece.is_empty()).then_some(piece)
    })
}

pub(crate) fn open_directory(
    parent: impl AsFd,
    name: impl rustix::path::Arg,
    flags: OFlags,
) -> Result<OwnedFd, Errno> {
    let flags = flags | OFlags::DIRECTORY | OFlags::CLOEXEC;
    rustix::fs::openat(parent, name, flags, Mode::empty())
}

//! Listing one directory.

use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{AtFlags, OFlags};
use rustix::io::Errno;

use super::Access;
use super::children::Batch;
use super::inspect::entry;
use crate::deadline::{Deadline, is_timeout};
use crate::error::AtPath;
use crate::limits::{ENTRIES, ITEM_OVERHEAD, LIST_TIME, REPLY_BYTES};
use crate::{Entry, Error, ErrorKind, Listing, Result};

/// Lists the directory at `path`, which may be a link to one. Links among the entries are not
/// followed.
pub fn ls(path: &Path) -> Result<Listing> {
    Access::OPEN.ls(path)
}

impl Access<'_> {
    /// Works like [`ls`].
    pub fn ls(self, path: &Path) -> Result<Listing> {
        ls_until(self, path, Deadline::after(LIST_TIME))
    }
}

fn ls_until(access: Access<'_>, path: &Path, deadline: Deadline) -> Result<Listing> {
    let directory = access.links.open_directory(path, OFlags::RDONLY).at(path)?;
    let shown =
        |name: &[u8], _| (!(access.hides)(&path.join(OsStr::from_bytes(name)))).then(|| name.to_vec());
    let batch = match Batch::read(directory.as_fd(), deadline, shown) {
        Err(error) if is_timeout(&error) => {
            let detail = format!(
                "the directory could not be read in {} s; use a command such as `ls -f | head`",
                LIST_TIME.as_secs()
            );
            return Err(Error::at(ErrorKind::TooLarge, path, detail));
        }
        batch => batch.at(path)?,
    };
    let mut entries = Entries::default();
    for child in batch.children {
        let name = OsStr::from_bytes(&child.key);
        let stat = match rustix::fs::statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => continue,
            stat => stat.at(path)?,
        };
        if deadline.check().is_err() || !entries.admit(entry(&path.join(name), &stat)) {
            return Ok(Listing::new(entries.into_sorted(), true));
        }
    }
    Ok(Listing::new(entries.into_sorted(), !batch.is_last))
}

/// As many entries as one reply holds.
#[derive(Default)]
pub(super) struct Entries {
    entries: Vec<Entry>,
    bytes: usize,
}

impl Entries {
    /// Adds `entry`, or returns false if there is no room for it.
    pub(super) fn admit(&mut self, entry: Entry) -> bool {
        self.bytes += entry.path.len() + ITEM_OVERHEAD;
        let fits = self.entries.len() < ENTRIES && self.bytes <= REPLY_BYTES;
        if fits {
            self.entries.push(entry);
        }
        fits
    }

    /// Sorts the entries. They arrive in the order of their bytes, which U+FFFD in a name can upset.
    pub(super) fn into_sorted(mut self) -> Vec<Entry> {
        self.entries.sort_by(|a, b| a.path.cmp(&b.path));
        self.entries
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_that_runs_out_of_time_says_so() {
        let root = tempfile::tempdir().unwrap();
        let error =
            ls_until(Access::OPEN, root.path(), Deadline::after(std::time::Duration::ZERO)).unwrap_err();
        assert!(error.kind() == ErrorKind::TooLarge && error.to_string().contains("5 s"), "{error}");
    }
}

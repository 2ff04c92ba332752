//! Removing a file, a link or a tree of any depth.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{AtFlags, Dir, OFlags};
use rustix::io::Errno;

use super::access::{Access, Links};
use super::children::open_directory;
use super::lock::NameLock;
use super::staged::temporary_name;
use crate::deadline::{Deadline, is_timeout};
use crate::error::AtPath;
use crate::limits::DELETE_TIME;
use crate::{Error, ErrorKind, Result};

/// How many directories are open at once. Deeper ones are moved to the top and removed from there.
const OPEN_DEPTH: usize = 32;

/// Removes the file, link or whole tree at `path`. A link's target is kept.
///
/// A failure may leave a tree partly removed.
pub fn delete(path: &Path) -> Result<()> {
    Access::OPEN.delete(path)
}

impl Access<'_> {
    /// Works like [`delete`]. The last part of the path may always be a link.
    pub fn delete(self, path: &Path) -> Result<()> {
        remove(self.links, path)
    }
}

fn remove(links: Links, path: &Path) -> Result<()> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        let detail = "this path has no name to remove; name a file or directory inside it";
        return Err(Error::at(ErrorKind::InvalidPath, path, detail));
    };
    let parent = links.open_directory(&Path::new(".").join(parent), OFlags::PATH).at(path)?;
    if links == Links::Follow {
        // This refuses `file/`, whose slash the name no longer has.
        rustix::fs::lstat(path).at(path)?;
    }
    let _lock = NameLock::acquire(&parent, name).at(path)?;
    let removed = match rustix::fs::unlinkat(&parent, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => remove_tree(parent.as_fd(), name, Deadline::after(DELETE_TIME)),
        unlinked => unlinked.map_err(io::Error::from),
    };
    match removed {
        Err(error) if is_timeout(&error) => {
            let detail = format!(
                "only part of the tree was removed in {} s; stop whatever writes to it, and delete it again",
                DELETE_TIME.as_secs()
            );
            Err(Error::at(ErrorKind::TooLarge, path, detail))
        }
        removed => removed.at(path),
    }
}

fn remove_tree(parent: BorrowedFd<'_>, name: &OsStr, deadline: Deadline) -> io::Result<()> {
    if remove_if_empty(parent, name)? {
        return Ok(());
    }
    let top = open_directory(parent, name, OFlags::PATH | OFlags::NOFOLLOW)?;
    Removal { top: top.as_fd(), deadline }.remove_directory(parent, name, 0)
}

struct Removal<'a> {
    top: BorrowedFd<'a>,
    deadline: Deadline,
}

impl Removal<'_> {
    fn remove_directory(&self, parent: BorrowedFd<'_>, name: &OsStr, depth: usize) -> io::Result<()> {
        // This loops because entries can appear meanwhile, moved up from below or made by a command.
        while !remove_if_empty(parent, name)? {
            self.deadline.check()?;
            if depth == OPEN_DEPTH {
                return Ok(rustix::fs::renameat(parent, name, self.top, temporary_name())?);
            }
            let mut entries = Dir::new(open_directory(parent, name, OFlags::RDONLY | OFlags::NOFOLLOW)?)?;
            while let Some(entry) = entries.read() {
                self.remove_entry(entries.fd()?, entry?.file_name().to_bytes(), depth + 1)?;
            }
        }
        Ok(())
    }

    fn remove_entry(&self, parent: BorrowedFd<'_>, name: &[u8], depth: usize) -> io::Result<()> {
        if name == b"." || name == b".." {
            return Ok(());
        }
        self.deadline.check()?;
        let removed = match rustix::fs::unlinkat(parent, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => self.remove_directory(parent, OsStr::from_bytes(name), depth),
            unlinked => unlinked.map_err(io::Error::from),
        };
        match removed {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }
}

fn remove_if_empty(parent: BorrowedFd<'_>, name: &OsStr) -> Result<bool, Errno> {
    match rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR) {
        Ok(()) | Err(Errno::NOENT) => Ok(true),
        Err(Errno::NOTEMPTY | Errno::EXIST) => Ok(false),
        Err(errno) => Err(errno),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delete_that_runs_out_of_time_fails_and_a_second_goes_on() {
        let root = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(root.path().join("a/b")).unwrap();
        let parent = std::fs::File::open(root.path()).unwrap();
        let late = Deadline::after(std::time::Duration::ZERO);
        assert!(is_timeout(&remove_tree(parent.as_fd(), OsStr::new("a"), late).unwrap_err()));
        delete(&root.path().join("a")).unwrap();
        assert!(!root.path().join("a").exists());
    }
}

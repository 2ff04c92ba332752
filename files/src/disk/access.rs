//! How an operation reaches its path, and which files it may report.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;

use crate::limits::PATH_BYTES;

/// How the operations of this module treat symbolic links and hidden files. The free functions of the same
/// names follow links and report every file.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    pub(super) links: Links,
    pub(super) hides: &'a dyn Fn(&Path) -> bool,
}

impl<'a> Access<'a> {
    pub(super) const OPEN: Self = Self { links: Links::Follow, hides: &|_| false };

    /// Refuses links, for paths that the caller has already resolved and checked. An operation fails if any
    /// part of its path is a link, so a link that appears after the check leads nowhere.
    ///
    /// Listings and searches skip each entry whose absolute path `hides` accepts, so it counts
    /// toward none of their limits. A search still enters such a directory.
    pub fn without_links(hides: &'a dyn Fn(&Path) -> bool) -> Self {
        Self { links: Links::Refuse, hides }
    }
}

/// Whether a symbolic link in a path is followed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Links {
    Follow,
    Refuse,
}

impl Links {
    pub(super) fn open(self, path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
        match self {
            Self::Follow => rustix::fs::open(path, flags | OFlags::CLOEXEC, Mode::empty()),
            Self::Refuse => open_without_links(CWD, path.as_os_str().as_bytes(), flags),
        }
    }

    pub(super) fn open_directory(self, path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
        self.open(path, flags | OFlags::DIRECTORY)
    }

    pub(super) fn stat(self, path: &Path) -> Result<Stat, Errno> {
        match self {
            Self::Follow => rustix::fs::stat(path),
            Self::Refuse => rustix::fs::fstat(self.open(path, OFlags::PATH)?),
        }
    }
}

/// Opens `path`, starting at `start` if it is relative. The kernel refuses a link in any part of it.
pub(super) fn open_without_links(start: impl AsFd, path: &[u8], flags: OFlags) -> Result<OwnedFd, Errno> {
    let flags = flags | OFlags::CLOEXEC;
    match rustix::fs::openat2(&start, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
        // An old kernel lacks `openat2`, and an old seccomp profile forbids it.
        Err(Errno::NOSYS | Errno::PERM) if path.len() > PATH_BYTES => Err(Errno::NAMETOOLONG),
        Err(Errno::NOSYS | Errno::PERM) => open_name_by_name(start, path, flags),
        opened => opened,
    }
}

fn open_name_by_name(start: impl AsFd, path: &[u8], flags: OFlags) -> Result<OwnedFd, Errno> {
    let on_the_way = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let first = if path.starts_with(b"/") { "/" } else { "." };
    let mut directory = rustix::fs::openat(start, first, on_the_way, Mode::empty())?;
    let mut names = path.split(|&byte| byte == b'/').filter(|name| !name.is_empty());
    let last = names.next_back().unwrap_or(b".");
    for name in names {
        directory = rustix::fs::openat(&directory, name, on_the_way, Mode::empty())?;
    }
    rustix::fs::openat(&directory, last, flags | OFlags::NOFOLLOW, Mode::empty())
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn the_fallback_for_old_kernels_follows_no_link() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().canonicalize().unwrap();
        fs::create_dir(root.join("real")).unwrap();
        fs::write(root.join("real/file"), "").unwrap();
        symlink("real", root.join("door")).unwrap();
        symlink("file", root.join("real/alias")).unwrap();
        let opens = |path: &str| {
            open_name_by_name(CWD, root.join(path).as_os_str().as_bytes(), OFlags::RDONLY).is_ok()
        };
        assert_eq!(["real/file", "door/file", "real/alias"].map(opens), [true, false, false]);
    }
}

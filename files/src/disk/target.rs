//! The place that a write to some path changes, once links are followed.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Gid, Mode, OFlags, Stat, Uid, XattrFlags};
use rustix::io::Errno;

use super::access::Links;
use super::inspect::{open_at, require_regular};
use super::lock::NameLock;
use super::staged::Staged;
use crate::Result;
use crate::error::AtPath;
use crate::limits::LINK_HOPS;

const NEW_FILE_MODE: u32 = 0o644;
/// The longest value of an extended attribute that Linux allows.
const ATTRIBUTE_BYTES: usize = 64 << 10;

/// A name in a directory. Neither need exist yet.
pub(super) struct Target<'a> {
    /// The path as the caller spelled it, for messages.
    path: &'a Path,
    parent: PathBuf,
    name: OsString,
    links: Links,
}

impl<'a> Target<'a> {
    pub(super) fn find(path: &'a Path, links: Links) -> Result<Self> {
        // The kernel resolves the path first, since it has rules of its own about which links may be
        // followed.
        match links.stat(path) {
            Err(Errno::NOENT) => {}
            stat => require_regular(&stat.at(path)?, path)?,
        }
        let mut current = path.to_owned();
        for _ in 0..=LINK_HOPS {
            let names_directory = current.as_os_str().as_bytes().ends_with(b"/");
            let (Some(parent), Some(name), false) = (current.parent(), current.file_name(), names_directory)
            else {
                return Err(Errno::ISDIR).at(path);
            };
            match fs::read_link(&current) {
                Ok(destination) if links == Links::Follow => current = parent.join(destination),
                _ => {
                    return Ok(Self {
                        path,
                        parent: Path::new(".").join(parent),
                        name: name.to_owned(),
                        links,
                    });
                }
            }
        }
        Err(Errno::LOOP).at(path)
    }

    /// Starts the new content without making any parent, so that giving up changes nothing.
    pub(super) fn stage(&self) -> Result<Staged> {
        for (height, ancestor) in self.parent.ancestors().enumerate() {
            let directory = match self.links.open_directory(ancestor, OFlags::PATH) {
                Err(Errno::NOENT) => continue,
                opened => opened.at(self.path)?,
            };
            if height == 0 {
                // The right to write is checked now, so that a refusal does not come after a long upload.
                self.check_writable(directory.as_fd())?;
            }
            return Staged::create(directory.as_fd()).at(self.path);
        }
        Err(Errno::NOENT).at(self.path)
    }

    pub(super) fn create_parents(&self) -> Result<()> {
        let missing = |ancestor: &&Path| self.links.stat(ancestor).is_err_and(|errno| errno == Errno::NOENT);
        let ancestors: Vec<_> = self.parent.ancestors().take_while(missing).collect();
        for ancestor in ancestors.into_iter().rev() {
            // A path that ends in `..` exists once the directories before it do.
            let (Some(parent), Some(name)) = (ancestor.parent(), ancestor.file_name()) else { continue };
            let parent = self.links.open_directory(parent, OFlags::PATH).at(self.path)?;
            match rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(0o777)) {
                Err(Errno::EXIST) => {}
                created => created.at(self.path)?,
            }
        }
        Ok(())
    }

    /// Waits for any other change to the file to end.
    pub(super) fn lock(self) -> Result<Locked<'a>> {
        let directory = self.links.open_directory(&self.parent, OFlags::PATH).at(self.path)?;
        let lock = NameLock::acquire(&directory, &self.name).at(self.path)?;
        let old = self.check_writable(directory.as_fd())?;
        Ok(Locked { target: self, directory, old, _lock: lock })
    }

    /// Describes the old file, if there is one. A rename asks for no right to the file that it
    /// replaces, so that right is tested here.
    fn check_writable(&self, directory: BorrowedFd<'_>) -> Result<Option<Stat>> {
        let old = match rustix::fs::statat(directory, &self.name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => return Ok(None),
            old => old.at(self.path)?,
        };
        require_regular(&old, self.path)?;
        match open_at(directory, &self.name, OFlags::WRONLY | OFlags::NOFOLLOW) {
            // A running program is "busy" only after the right was granted, and can be replaced.
            Ok(_) | Err(Errno::TXTBSY) => Ok(Some(old)),
            Err(Errno::NOENT) => Ok(None),
            Err(errno) => Err(errno).at(self.path),
        }
    }
}

/// A target that this thread may change, and no other can.
pub(super) struct Locked<'a> {
    target: Target<'a>,
    directory: OwnedFd,
    old: Option<Stat>,
    _lock: NameLock,
}

impl Locked<'_> {
    /// Opens the old file, and gives its size.
    pub(super) fn open_old(&self) -> Result<(File, u64)> {
        let Target { path, name, .. } = &self.target;
        let file = open_at(&self.directory, name, OFlags::RDONLY | OFlags::NOFOLLOW).at(path)?;
        Ok((file, self.old.map_or(0, |old| old.st_size as u64)))
    }

    pub(super) fn stage(&self) -> Result<Staged> {
        Staged::create(self.directory.as_fd()).at(self.target.path)
    }

    /// Replaces the old file. Like any write, this clears setuid and setgid.
    pub(super) fn install(self, staged: Staged, mode: Option<u32>) -> Result<()> {
        let Target { path, name, .. } = &self.target;
        let mode = mode.or(self.old.map(|old| old.st_mode)).unwrap_or(NEW_FILE_MODE);
        if self.old.is_some()
            && let Ok((old, _)) = self.open_old()
        {
            copy_attributes(&old, staged.file());
        }
        rustix::fs::fchmod(staged.file(), Mode::from_raw_mode(mode & 0o777)).at(path)?;
        if let Some(old) = self.old {
            // Only root can give a file away. For anyone else, the file becomes their own.
            let owner = Uid::from_raw(old.st_uid);
            let group = Gid::from_raw(old.st_gid);
            let _ = rustix::fs::fchown(staged.file(), Some(owner), Some(group));
        }
        staged.install(self.directory.as_fd(), name).at(path)
    }
}

/// Carries over the user's extended attributes and the access control list. Not every file system
/// has them, so a failure is ignored.
fn copy_attributes(old: &File, new: &File) {
    let Ok(length @ 1..) = rustix::fs::flistxattr_query(old) else { return };
    let mut names = vec![0_u8; length];
    let Ok(length) = rustix::fs::flistxattr(old, &mut names[..]) else { return };
    let is_carried = |name: &&[u8]| name.starts_with(b"user.") || *name == b"system.posix_acl_access";
    for name in names[..length].split(|&byte| byte == 0).filter(is_carried) {
        let mut value = vec![0_u8; ATTRIBUTE_BYTES];
        if let Ok(length) = rustix::fs::fgetxattr(old, name, &mut value[..]) {
            let _ = rustix::fs::fsetxattr(new, name, &value[..length], XattrFlags::empty());
        }
    }
}

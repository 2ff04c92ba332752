//! A file that is written out of sight and then takes a name in one step.

use std::ffi::OsStr;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Seek};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, fchown};

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;

const PRIVATE: Mode = Mode::from_raw_mode(0o600);

/// A staged file. Dropping it before it is installed leaves nothing behind.
#[derive(Debug)]
pub(crate) struct Staged {
    file: File,
    /// Its directory and temporary name. It has them only where the file system lacks `O_TMPFILE`.
    temporary: Option<(OwnedFd, String)>,
}

impl Staged {
    /// Makes an empty file on the same file system as `directory`.
    pub(crate) fn create(directory: BorrowedFd<'_>) -> io::Result<Self> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        match rustix::fs::openat(directory, ".", flags, PRIVATE) {
            Ok(file) => Ok(Self::from_file(file.into())),
            Err(Errno::OPNOTSUPP | Errno::ISDIR | Errno::INVAL) => Self::create_named(directory),
            Err(errno) => Err(errno.into()),
        }
    }

    pub(super) fn from_file(unnamed: File) -> Self {
        Self { file: unnamed, temporary: None }
    }

    fn create_named(directory: BorrowedFd<'_>) -> io::Result<Self> {
        let directory = directory.try_clone_to_owned()?;
        let name = temporary_name();
        let flags = OFlags::CREATE | OFlags::EXCL | OFlags::RDWR | OFlags::CLOEXEC;
        let file = rustix::fs::openat(&directory, &name, flags, PRIVATE)?;
        Ok(Self { file: file.into(), temporary: Some((directory, name)) })
    }

    pub(crate) fn file(&self) -> &File {
        &self.file
    }

    /// Puts the file in the place of whatever has `name`, other than a directory.
    pub(crate) fn install(mut self, directory: BorrowedFd<'_>, name: &OsStr) -> io::Result<()> {
        if let Some((home, temporary)) = &self.temporary {
            rustix::fs::renameat(home, temporary, directory, name)?;
            self.temporary = None;
            return Ok(());
        }
        match link_replacing(directory, name, |name| self.link(directory, name)) {
            // There is no /proc, or hard links are forbidden.
            Err(Errno::NOENT | Errno::PERM | Errno::OPNOTSUPP) => {
                self.copy_to_named(directory)?.install(directory, name)
            }
            placed => Ok(placed?),
        }
    }

    fn link(&self, directory: BorrowedFd<'_>, name: &OsStr) -> Result<(), Errno> {
        match rustix::fs::linkat(&self.file, "", directory, name, AtFlags::EMPTY_PATH) {
            // `AT_EMPTY_PATH` needs a capability, or Linux 6.10 and unchanged credentials, so /proc is the
            // fallback.
            Err(Errno::NOENT) => {
                let alias = format!("/proc/self/fd/{}", self.file.as_raw_fd());
                rustix::fs::linkat(CWD, alias, directory, name, AtFlags::SYMLINK_FOLLOW)
            }
            linked => linked,
        }
    }

    fn copy_to_named(&mut self, directory: BorrowedFd<'_>) -> io::Result<Self> {
        let mut copy = Self::create_named(directory)?;
        let metadata = self.file.metadata()?;
        self.file.rewind()?;
        io::copy(&mut self.file, &mut copy.file)?;
        // Only root can have given the file another owner, and so only root has to do it again.
        let _ = fchown(&copy.file, Some(metadata.uid()), Some(metadata.gid()));
        copy.file.set_permissions(metadata.permissions())?;
        copy.file.set_modified(metadata.modified()?)?;
        Ok(copy)
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        if let Some((directory, name)) = &self.temporary {
            let _ = rustix::fs::unlinkat(directory, name, AtFlags::empty());
        }
    }
}

/// Has `create` make a link of some kind at `name`, replacing what is there in one step.
pub(crate) fn link_replacing(
    directory: impl AsFd,
    name: &OsStr,
    create: impl Fn(&OsStr) -> Result<(), Errno>,
) -> Result<(), Errno> {
    match create(name) {
        Err(Errno::EXIST) => {}
        created => return created,
    }
    let temporary = temporary_name();
    create(temporary.as_ref())?;
    let renamed = rustix::fs::renameat(&directory, &temporary, &directory, name);
    // This is needed even on success, since a rename between two hard links to one file leaves both.
    let _ = rustix::fs::unlinkat(&directory, &temporary, AtFlags::empty());
    renamed
}

pub(super) fn temporary_name() -> String {
    format!(".berth-{:016x}", RandomState::new().hash_one(()))
}

/// Whether this is one of the names that a file has for a moment, before it replaces another.
pub fn is_temporary_name(name: &OsStr) -> bool {
    let digits = name.to_str().and_then(|name| name.strip_prefix(".berth-"));
    digits.is_some_and(|digits| digits.len() == 16 && digits.bytes().all(|digit| digit.is_ascii_hexdigit()))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn the_named_fallback_leaves_no_litter() {
        let root = tempfile::tempdir().unwrap();
        let directory = File::open(root.path()).unwrap();
        let count = || fs::read_dir(root.path()).unwrap().count();

        let dropped = Staged::create_named(directory.as_fd()).unwrap();
        assert_eq!(count(), 1);
        drop(dropped);
        assert_eq!(count(), 0);

        let mut staged = Staged::create(directory.as_fd()).unwrap();
        staged.file().write_all(b"new").unwrap();
        staged.file().set_permissions(fs::Permissions::from_mode(0o751)).unwrap();
        let copy = staged.copy_to_named(directory.as_fd()).unwrap();
        copy.install(directory.as_fd(), "a".as_ref()).unwrap();
        drop(staged);

        let path = root.path().join("a");
        assert_eq!(fs::read(&path).unwrap(), b"new");
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o751);
        assert_eq!(count(), 1);
    }
}

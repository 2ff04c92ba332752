//! Scratch directories, and acting as an ordinary user.

use std::fmt::Debug;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use berth_files::{Content, ErrorKind, Page, Result};
use rustix::fs::{CWD, FileType, Mode, OFlags};

pub(crate) const MIB: usize = 1024 * 1024;

pub(crate) struct Scratch(tempfile::TempDir);

impl Scratch {
    pub(crate) fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub(crate) fn root(&self) -> &Path {
        self.0.path()
    }

    pub(crate) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root().join(name)
    }

    pub(crate) fn file(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.with_parents(name);
        fs::write(&path, content).unwrap();
        path
    }

    pub(crate) fn dir(&self, name: impl AsRef<Path>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(&path).unwrap();
        path
    }

    pub(crate) fn link(&self, name: impl AsRef<Path>, target: impl AsRef<Path>) -> PathBuf {
        let path = self.with_parents(name);
        std::os::unix::fs::symlink(target, &path).unwrap();
        path
    }

    pub(crate) fn fifo(&self, name: &str) -> PathBuf {
        let path = self.with_parents(name);
        rustix::fs::mknodat(CWD, &path, FileType::Fifo, Mode::RWXU, 0).unwrap();
        path
    }

    /// A file of 1 TiB that takes no space.
    pub(crate) fn sparse(&self, name: &str) -> PathBuf {
        let path = self.path(name);
        fs::File::create(&path).unwrap().set_len(1 << 40).unwrap();
        path
    }

    /// Nests `depth` directories named `d`, each with a file `f`. It may go past `PATH_MAX`.
    pub(crate) fn nest(&self, depth: usize) -> PathBuf {
        let mut parent = rustix::fs::open(self.root(), OFlags::RDONLY, Mode::empty()).unwrap();
        for _ in 0..depth {
            rustix::fs::mkdirat(&parent, "d", Mode::RWXU).unwrap();
            parent = rustix::fs::openat(&parent, "d", OFlags::RDONLY, Mode::empty()).unwrap();
            rustix::fs::mknodat(&parent, "f", FileType::RegularFile, Mode::RWXU, 0).unwrap();
        }
        self.path("d")
    }

    /// Makes many empty files, as hard links since those are quick.
    pub(crate) fn crowd(&self, names: impl Iterator<Item = String>) {
        let mut original = PathBuf::new();
        for (index, name) in names.enumerate() {
            if index % 10_000 == 0 {
                original = self.file(name, "");
            } else {
                fs::hard_link(&original, self.path(name)).unwrap();
            }
        }
    }

    /// The names directly inside, sorted.
    pub(crate) fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(self.root()).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    pub(crate) fn relative<'a>(&self, path: &'a str) -> &'a str {
        &path.strip_prefix(self.root().to_str().unwrap()).unwrap()[1..]
    }

    fn with_parents(&self, name: impl AsRef<Path>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }
}

/// Runs `test` without root's rights, by switching one thread as the guest does.
pub(crate) fn as_user(test: impl FnOnce() + Send) {
    const NOBODY: u32 = 65534;
    // Failures are reported under the thread's name.
    let thread = std::thread::Builder::new().name(std::thread::current().name().unwrap_or_default().into());
    std::thread::scope(|scope| {
        let run = || {
            // SAFETY: both take a plain number and affect only this thread. Unless it is root
            // they do nothing.
            unsafe {
                libc::setfsgid(NOBODY);
                libc::setfsuid(NOBODY);
            }
            test();
        };
        thread.spawn_scoped(scope, run).unwrap();
    });
}

pub(crate) fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

pub(crate) fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().mode() & 0o7777
}

pub(crate) fn text(path: &Path) -> String {
    fs::read_to_string(path).unwrap()
}

#[track_caller]
pub(crate) fn page(content: Result<Content>) -> Page {
    match content.unwrap() {
        Content::Text(page) => page,
        _ => panic!("got no text"),
    }
}

#[track_caller]
pub(crate) fn assert_fails<T: Debug>(result: Result<T>, kind: ErrorKind, phrase: &str) {
    let error = result.unwrap_err();
    let message = error.to_string();
    assert_eq!(error.kind(), kind, "{message}");
    assert!(message.contains(phrase), "{message}");
    assert!(message.len() < 1000, "{message}");
}

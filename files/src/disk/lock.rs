//! Allows one change at a time to each file, within this process.

use std::ffi::{OsStr, OsString};
use std::os::fd::AsFd;
use std::sync::{Condvar, Mutex, PoisonError};

use rustix::io::Errno;

/// A name in a directory. The file's own inode would not do, as each change gives it a new one.
#[derive(Clone, PartialEq)]
struct Key {
    device: u64,
    directory: u64,
    name: OsString,
}

/// The names that are locked. Each thread holds at most one, so the list stays short.
static HELD: Mutex<Vec<Key>> = Mutex::new(Vec::new());
static RELEASED: Condvar = Condvar::new();

/// The sole right to change one name, until dropped.
pub(crate) struct NameLock(Key);

impl NameLock {
    pub(crate) fn acquire(directory: impl AsFd, name: &OsStr) -> Result<Self, Errno> {
        let stat = rustix::fs::fstat(directory)?;
        let key = Key { device: stat.st_dev, directory: stat.st_ino, name: name.to_owned() };
        let held = HELD.lock().unwrap_or_else(PoisonError::into_inner);
        RELEASED
            .wait_while(held, |held| held.contains(&key))
            .unwrap_or_else(PoisonError::into_inner)
            .push(key.clone());
        Ok(Self(key))
    }
}

impl Drop for NameLock {
    fn drop(&mut self) {
        HELD.lock().unwrap_or_else(PoisonError::into_inner).retain(|key| *key != self.0);
        RELEASED.notify_all();
    }
}

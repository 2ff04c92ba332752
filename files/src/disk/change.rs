//! Writing and editing. The new content takes the old one's place in one step, or not at all.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use super::access::{Access, Links};
use super::staged::Staged;
use super::target::Target;
use crate::edit::{check_old, check_size};
use crate::error::AtPath;
use crate::limits::{EDIT_BYTES, MIB};
use crate::{Error, Result, edit_bytes};

/// Makes or replaces the file at `path`. It follows links, makes parents and keeps the mode.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    Access::OPEN.write(path, bytes)
}

/// Replaces `old` by `new` in the file at `path`, and returns how many places changed.
pub fn edit(path: &Path, old: &str, new: &str, replace_all: bool) -> Result<u64> {
    Access::OPEN.edit(path, old, new, replace_all)
}

impl Access<'_> {
    /// Works like [`write`].
    pub fn write(self, path: &Path, bytes: &[u8]) -> Result<()> {
        // With the content at hand, the path need be looked up only once, unless its parents must be made.
        if let Ok(target) = Target::find(path, self.links)?.lock() {
            let staged = target.stage()?;
            staged.file().write_all(bytes).at(path)?;
            return target.install(staged, None);
        }
        let mut replacement = Replacement::begin_with(self.links, path, None)?;
        replacement.write(bytes)?;
        replacement.commit().map(drop)
    }

    /// Works like [`edit`].
    pub fn edit(self, path: &Path, old: &str, new: &str, replace_all: bool) -> Result<u64> {
        replace_text(self.links, path, old, new, replace_all)
    }
}

fn replace_text(links: Links, path: &Path, old: &str, new: &str, replace_all: bool) -> Result<u64> {
    /// An edit holds its file in memory twice, so only one large edit runs at a time.
    static LARGE_EDIT: Mutex<()> = Mutex::new(());

    check_old(path, old)?;
    let target = Target::find(path, links)?.lock()?;
    let (file, size) = target.open_old()?;
    check_size(path, size)?;
    let _guard = (size > MIB as u64).then(|| LARGE_EDIT.lock().unwrap_or_else(PoisonError::into_inner));
    let mut bytes = Vec::with_capacity(size as usize + 1);
    file.take(EDIT_BYTES as u64 + 1).read_to_end(&mut bytes).at(path)?;
    let (edited, count) = edit_bytes(&path.to_string_lossy(), &bytes, old, new, replace_all)?;
    drop(bytes);
    let staged = target.stage()?;
    staged.file().write_all(&edited).at(path)?;
    target.install(staged, None)?;
    Ok(count)
}

/// A [`write`] in pieces. Nothing is visible until the commit, and dropping it changes nothing.
///
/// Begin, commit and drop it with the same rights.
#[derive(Debug)]
pub struct Replacement {
    path: PathBuf,
    links: Links,
    mode: Option<u32>,
    staged: Staged,
    size: u64,
    /// The first failure is kept, so that content with a gap in it can never be committed.
    failure: Option<Error>,
}

impl Replacement {
    /// Starts new content for `path`. With no `mode`, an old file's is kept and a new file gets 0644.
    pub fn begin(path: &Path, mode: Option<u32>) -> Result<Self> {
        Self::begin_with(Links::Follow, path, mode)
    }

    fn begin_with(links: Links, path: &Path, mode: Option<u32>) -> Result<Self> {
        let staged = Target::find(path, links)?.stage()?;
        Ok(Self { path: path.to_owned(), links, mode, staged, size: 0, failure: None })
    }

    /// Appends `bytes`. After one failure, every later call fails the same way.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        if self.failure.is_none() {
            self.failure = self.staged.file().write_all(bytes).at(&self.path).err();
            self.size += bytes.len() as u64;
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Puts the content in place, and returns its length.
    pub fn commit(self) -> Result<u64> {
        if let Some(failure) = self.failure {
            return Err(failure);
        }
        // The target is looked up again, since links and directories may have changed during a long upload.
        let target = Target::find(&self.path, self.links)?;
        target.create_parents()?;
        target.lock()?.install(self.staged, self.mode)?;
        Ok(self.size)
    }
}

#[cfg(test)]
mod tests {
    use rustix::fs::{MemfdFlags, SealFlags};

    use super::*;

    #[test]
    fn content_that_failed_to_be_written_is_never_committed() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("a");
        write(&path, b"old").unwrap();
        let mut replacement = Replacement::begin(&path, None).unwrap();
        // A sealed file refuses to grow, as one on a full disk does.
        let full = rustix::fs::memfd_create("full", MemfdFlags::ALLOW_SEALING).unwrap();
        rustix::fs::fcntl_add_seals(&full, SealFlags::GROW).unwrap();
        replacement.staged = Staged::from_file(full.into());

        let failure = replacement.write(b"new").unwrap_err();
        assert_eq!(replacement.write(b""), Err(failure.clone()));
        assert_eq!(replacement.commit(), Err(failure));
        assert_eq!(std::fs::read(&path).unwrap(), b"old");
    }
}

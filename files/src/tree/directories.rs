//! Unpacking directories. They get their mode and time last: a read-only one could not be filled,
//! and filling one changes its time.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::destination::{Destination, modified_at};
use super::reader::Member;
use crate::Result;
use crate::disk::children::open_directory;
use crate::limits::{ITEM_OVERHEAD, MIB};

/// The memory for unfinished directories, besides the latest and its ancestors.
const PENDING_BYTES: usize = 8 * MIB;

#[derive(Default)]
pub(super) struct Directories {
    latest: PathBuf,
    /// The latest directory and its ancestors, each by the length of its path. Paths of their own
    /// would take memory by the square of the depth.
    open: Vec<(usize, Attributes)>,
    /// The other unfinished directories. They are sorted, so in reverse each comes before its parent.
    pending: BTreeMap<PathBuf, Attributes>,
    bytes: usize,
}

struct Attributes {
    mode: u32,
    modified: i64,
}

impl Directories {
    /// Makes the directory at `path`, or makes an existing one writable for now.
    pub(super) fn begin(
        &mut self,
        destination: &Destination<'_>,
        path: &Path,
        member: &Member,
    ) -> Result<()> {
        if !make_writable(destination, path).map_err(|error| destination.failure(error, path))? {
            return Ok(());
        }
        if let Some(owner) = member.owner {
            let given = destination.locate(path).and_then(|(parent, name)| owner.give(&parent, name));
            given.map_err(|error| destination.failure(error, path))?;
        }
        self.close_unless(destination, |other| other != path && path.starts_with(other))?;
        path.clone_into(&mut self.latest);
        self.open.push((path.as_os_str().len(), Attributes { mode: member.mode, modified: member.modified }));
        Ok(())
    }

    /// Gives every directory its final mode and time.
    pub(super) fn finish(&mut self, destination: &Destination<'_>) -> Result<()> {
        self.close_unless(destination, |_| false)?;
        self.apply_pending(destination, |_| true)
    }

    /// Moves open directories to the pending ones, from the innermost up to one that `stays_open`.
    fn close_unless(
        &mut self,
        destination: &Destination<'_>,
        stays_open: impl Fn(&Path) -> bool,
    ) -> Result<()> {
        let latest = self.latest.clone();
        let path_of = |length: usize| Path::new(OsStr::from_bytes(&latest.as_os_str().as_bytes()[..length]));
        while let Some((length, attributes)) = self.open.pop_if(|(length, _)| !stays_open(path_of(*length))) {
            let path = path_of(length);
            if self.pending.insert(path.to_owned(), attributes).is_none() {
                self.bytes += cost(path);
            }
            if self.bytes > PENDING_BYTES {
                // A tar in the usual order is done with all but the directories that it is still in.
                self.apply_pending(destination, |other| !stays_open(other))?;
            }
        }
        Ok(())
    }

    fn apply_pending(
        &mut self,
        destination: &Destination<'_>,
        is_done: impl Fn(&Path) -> bool,
    ) -> Result<()> {
        for (path, attributes) in std::mem::take(&mut self.pending).into_iter().rev() {
            if is_done(&path) {
                self.bytes -= cost(&path);
                apply(destination, &path, &attributes).map_err(|error| destination.failure(error, &path))?;
            } else {
                self.pending.insert(path, attributes);
            }
        }
        Ok(())
    }
}

/// Returns false for a link to a directory inside the destination, which is used as it is.
fn make_writable(destination: &Destination<'_>, path: &Path) -> io::Result<bool> {
    let (parent, name) = destination.prepare(path)?;
    match rustix::fs::mkdirat(&parent, name, Mode::RWXU) {
        Ok(()) => return Ok(true),
        Err(Errno::EXIST) => {}
        Err(errno) => return Err(errno.into()),
    }
    let directory = match open_directory(&parent, name, OFlags::RDONLY | OFlags::NOFOLLOW) {
        Err(Errno::NOTDIR | Errno::LOOP) => return destination.open_directory(path).map(|_| false),
        opened => opened?,
    };
    let mode = Mode::from_raw_mode(rustix::fs::fstat(&directory)?.st_mode);
    unless_foreign(rustix::fs::fchmod(&directory, mode | Mode::RWXU))?;
    Ok(true)
}

fn apply(destination: &Destination<'_>, path: &Path, attributes: &Attributes) -> io::Result<()> {
    let (parent, name) = destination.locate(path)?;
    let directory = open_directory(&parent, name, OFlags::RDONLY | OFlags::NOFOLLOW)?;
    unless_foreign(rustix::fs::futimens(&directory, &modified_at(attributes.modified)))?;
    unless_foreign(rustix::fs::fchmod(&directory, Mode::from_raw_mode(attributes.mode)))
}

/// Ignores a refusal to change another user's directory, which keeps its mode and time and may still be
/// filled.
fn unless_foreign(result: Result<(), Errno>) -> io::Result<()> {
    match result {
        Err(Errno::PERM) => Ok(()),
        result => Ok(result?),
    }
}

fn cost(path: &Path) -> usize {
    path.as_os_str().len() + 2 * ITEM_OVERHEAD
}

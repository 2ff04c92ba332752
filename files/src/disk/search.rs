//! Glob and grep over a tree.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::Stat;
use rustix::io::Errno;

use super::access::{Access, Links};
use super::inspect::{entry, kind};
use super::list::Entries;
use super::walk::{Visit, Walk};
use crate::deadline::{Deadline, is_timeout};
use crate::error::AtPath;
use crate::limits::LIST_TIME;
use crate::{Entry, EntryKind, Found, Glob, Grep, Match, Result, Truncation};

/// Finds the regular files below `root` that match `pattern`.
pub fn glob(root: &Path, pattern: &str) -> Result<Found<Entry>> {
    Access::OPEN.glob(root, pattern)
}

/// Finds the lines that hold `pattern` in the file or tree at `root`. See [`Grep::new`].
pub fn grep(root: &Path, pattern: &str, glob: Option<&str>, max_count: Option<u64>) -> Result<Found<Match>> {
    Access::OPEN.grep(root, pattern, glob, max_count)
}

impl Access<'_> {
    /// Works like [`glob`].
    pub fn glob(self, root: &Path, pattern: &str) -> Result<Found<Entry>> {
        glob_until(self, root, pattern, Deadline::after(LIST_TIME))
    }

    /// Works like [`grep`].
    pub fn grep(
        self,
        root: &Path,
        pattern: &str,
        glob: Option<&str>,
        max_count: Option<u64>,
    ) -> Result<Found<Match>> {
        let mut grep = Grep::new(pattern, glob, max_count)?;
        if kind(&self.links.stat(root).at(root)?) == EntryKind::Directory {
            grep_tree(self, &mut grep, root)?;
        } else {
            let (file, entry) = self.open(root)?;
            let name = root.file_name().unwrap_or_default().to_string_lossy();
            if grep.scope().includes_file(&name) {
                grep.scan(&entry.path, file).at(root)?;
            }
        }
        Ok(grep.finish())
    }

    fn real_root(self, root: &Path) -> Result<PathBuf> {
        match self.links {
            Links::Follow => fs::canonicalize(root).at(root),
            Links::Refuse => Ok(root.to_owned()),
        }
    }
}

fn glob_until(access: Access<'_>, root: &Path, pattern: &str, deadline: Deadline) -> Result<Found<Entry>> {
    let glob = Glob::new(pattern)?;
    let real_root = access.real_root(root)?;
    let mut walk = Walk::start(access.links, root, deadline, |path, kind| {
        let path = String::from_utf8_lossy(path);
        match kind {
            EntryKind::Directory => !is_kernel_tree(&real_root, &path) && glob.may_match_below(&path),
            EntryKind::File | EntryKind::Symlink => glob.matches(&path),
            EntryKind::Other => false,
        }
    })?;
    let mut entries = Entries::default();
    let mut truncation = None;
    while let Some(visit) = walk.next() {
        let reason = match visit.and_then(|visit| describe_file(access, root, &real_root, &visit)) {
            Ok(None) => continue,
            Ok(Some((path, stat))) => {
                if entries.admit(entry(&path, &stat)) {
                    continue;
                }
                Truncation::Limit
            }
            Err(error) => reason_for(&error),
        };
        truncation = truncation.max(Some(reason));
        if reason != Truncation::Unreadable {
            break;
        }
    }
    Ok(Found::new(entries.into_sorted(), truncation))
}

/// Describes a regular file, or the regular file inside the root that a link leads to.
fn describe_file(
    access: Access<'_>,
    root: &Path,
    real_root: &Path,
    visit: &Visit<'_>,
) -> io::Result<Option<(PathBuf, Stat)>> {
    let path = root.join(visit.relative_path);
    let stat = match visit.kind {
        _ if (access.hides)(&path) => None,
        EntryKind::File => match visit.stat() {
            Err(Errno::NOENT) => None,
            stat => Some(stat?),
        },
        EntryKind::Symlink => fs::canonicalize(&path)
            .ok()
            .filter(|target| target.starts_with(real_root))
            .and_then(|target| access.links.stat(&target).ok()),
        EntryKind::Directory | EntryKind::Other => None,
    };
    Ok(stat.filter(|stat| kind(stat) == EntryKind::File).map(|stat| (path, stat)))
}

fn grep_tree(access: Access<'_>, grep: &mut Grep, root: &Path) -> Result<()> {
    let scope = grep.scope().clone();
    let real_root = access.real_root(root)?;
    let mut walk = Walk::start(access.links, root, grep.deadline(), |path, kind| {
        let path = String::from_utf8_lossy(path);
        match kind {
            EntryKind::Directory => !is_kernel_tree(&real_root, &path) && scope.includes_directory(&path),
            EntryKind::File => scope.includes_file(&path),
            EntryKind::Symlink | EntryKind::Other => false,
        }
    })?;
    while !grep.is_full()
        && let Some(visit) = walk.next()
    {
        if let Err(error) = visit.and_then(|visit| grep_file(access, grep, root, &visit)) {
            grep.note(reason_for(&error));
            if is_timeout(&error) {
                break;
            }
        }
    }
    Ok(())
}

fn grep_file(access: Access<'_>, grep: &mut Grep, root: &Path, visit: &Visit<'_>) -> io::Result<()> {
    let path = root.join(visit.relative_path);
    if visit.kind != EntryKind::File || (access.hides)(&path) {
        return Ok(());
    }
    match visit.open() {
        Err(Errno::NOENT) => Ok(()),
        file => grep.scan(&path.to_string_lossy(), file?),
    }
}

/// Returns whether this is `/dev`, `/proc` or `/sys`. They hold nobody's files, and would use up the budget
/// of a search of `/`.
fn is_kernel_tree(real_root: &Path, relative_path: &str) -> bool {
    real_root == Path::new("/") && matches!(relative_path, "dev" | "proc" | "sys")
}

fn reason_for(error: &io::Error) -> Truncation {
    if is_timeout(error) { Truncation::Time } else { Truncation::Unreadable }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_glob_that_runs_out_of_time_says_so() {
        let root = tempfile::tempdir().unwrap();
        fs::write(root.path().join("a"), "").unwrap();
        let found = glob_until(Access::OPEN, root.path(), "*", Deadline::after(std::time::Duration::ZERO));
        assert_eq!(found, Ok(Found::new(vec![], Some(Truncation::Time))));
    }
}

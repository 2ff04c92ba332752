//! Glob and grep over a tree.

use std::cell::{Cell, RefCell};
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use rustix::fs::Stat;
use rustix::io::Errno;

use super::access::{Access, Links};
use super::inspect::{entry, kind};
use super::list::Entries;
use super::walk::{Visit, Walk};
use crate::deadline::{Deadline, is_timeout};
use crate::error::AtPath;
use crate::limits::{LIST_TIME, MIB};
use crate::{Entry, EntryKind, Found, Glob, Grep, Ignored, Match, Result, Truncation};

/// Finds the regular files below `root` that match `pattern`.
pub fn glob(root: &Path, pattern: &str) -> Result<Found<Entry>> {
    Access::OPEN.glob(root, pattern)
}

/// Finds the lines that hold `pattern` in the file or tree at `root`. See [`Grep::new`].
pub fn grep(root: &Path, pattern: &str, glob: Option<&str>, max_count: Option<u64>) -> Result<Found<Match>> {
    Access::OPEN.grep(root, pattern, glob, max_count)
}

/// Works like [`grep`], for a search that is set up already.
pub fn run_grep(root: &Path, grep: Grep) -> Result<Found<Match>> {
    Access::OPEN.run_grep(root, grep)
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
        self.run_grep(root, Grep::new(pattern, glob, max_count)?)
    }

    /// Works like [`run_grep`].
    pub fn run_grep(self, root: &Path, mut grep: Grep) -> Result<Found<Match>> {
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

/// Visits the project's own files in order of path, and then those that it ignores, until `visit` returns false.
/// `visit` is also told whether the file is an ignored one.
fn walk_own_files_first(
    access: Access<'_>,
    root: &Path,
    deadline: Deadline,
    is_wanted: impl Fn(&str, EntryKind) -> bool,
    mut visit: impl FnMut(io::Result<Visit<'_>>, bool) -> bool,
) -> Result<()> {
    let real_root = access.real_root(root)?;
    let ignored = RefCell::new(Ignored::new(|relative: &str| {
        let path = Some(root.join(relative)).filter(|path| !(access.hides)(path))?;
        let mut rules = Vec::new();
        access.open(&path).ok()?.0.take(MIB as u64).read_to_end(&mut rules).ok().map(|_| rules)
    }));
    let has_ignored = Cell::new(false);
    for wants_ignored in [false, true] {
        if wants_ignored && !has_ignored.get() {
            break;
        }
        let mut walk = Walk::start(access.links, root, deadline, |path, kind| {
            let (path, is_directory) = (String::from_utf8_lossy(path), kind == EntryKind::Directory);
            if (is_directory && is_kernel_tree(&real_root, &path)) || !is_wanted(&path, kind) {
                return false;
            }
            let is_ignored = ignored.borrow_mut().contains(&path, is_directory);
            has_ignored.set(has_ignored.get() || is_ignored);
            is_ignored == wants_ignored || (wants_ignored && is_directory)
        })?;
        while let Some(next) = walk.next() {
            if !visit(next, wants_ignored) {
                return Ok(());
            }
        }
    }
    Ok(())
}

fn glob_until(access: Access<'_>, root: &Path, pattern: &str, deadline: Deadline) -> Result<Found<Entry>> {
    let glob = Glob::new(pattern)?;
    let real_root = access.real_root(root)?;
    let is_wanted = |path: &str, kind| match kind {
        EntryKind::Directory => glob.may_match_below(path),
        EntryKind::File | EntryKind::Symlink => glob.matches(path),
        EntryKind::Other => false,
    };
    let mut entries = Entries::default();
    let mut truncation = None;
    walk_own_files_first(access, root, deadline, is_wanted, |visit, is_ignored| {
        let reason = match visit.and_then(|visit| describe_file(access, root, &real_root, &visit)) {
            Ok(None) => return true,
            Ok(Some((path, stat))) => {
                if entries.admit(Entry { is_ignored, ..entry(&path, &stat) }) {
                    return true;
                }
                Truncation::Limit
            }
            Err(error) => reason_for(&error),
        };
        truncation = truncation.max(Some(reason));
        reason == Truncation::Unreadable
    })?;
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
    let is_wanted = |path: &str, kind| match kind {
        EntryKind::Directory => scope.includes_directory(path),
        EntryKind::File => scope.includes_file(path),
        EntryKind::Symlink | EntryKind::Other => false,
    };
    let mut is_among_ignored = false;
    walk_own_files_first(access, root, grep.deadline(), is_wanted, |visit, is_ignored| {
        if is_ignored && !std::mem::replace(&mut is_among_ignored, true) {
            grep.begin_ignored();
        }
        match visit.and_then(|visit| grep_file(access, grep, root, &visit)) {
            Ok(()) => !grep.is_full(),
            Err(error) => {
                grep.note(reason_for(&error));
                !is_timeout(&error)
            }
        }
    })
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

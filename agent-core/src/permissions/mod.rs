//! Rules for the built-in file tools, by path.

mod checked;

mod pattern;

use serde::{Deserialize, Serialize};

pub(crate) use self::checked::CheckedPath;
use self::pattern::Pattern;
use crate::{Error, Result, path};

/// What the file tools may do at some paths. The first rule that matches wins; with none, all is allowed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Permission {
    #[serde(default)]
    mode: Mode,
    #[serde(default = "both")]
    operations: Vec<Operation>,
    paths: Vec<String>,
}

/// The verdict of a rule. The variants are in order of strictness.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Mode {
    #[default]
    Allow,
    Interrupt,
    Deny,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Operation {
    Read,
    Write,
}

fn both() -> Vec<Operation> {
    vec![Operation::Read, Operation::Write]
}

impl Permission {
    /// Allows reading and writing at `paths`: absolute globs, whose wildcards also match names that
    /// start with a dot. A path with no wildcard covers all below it.
    pub fn allow(paths: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { mode: Mode::Allow, operations: both(), paths: paths.into_iter().map(Into::into).collect() }
    }

    /// Refuses reading and writing at `paths`, and leaves the paths out of listings and searches.
    pub fn deny(paths: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { mode: Mode::Deny, ..Self::allow(paths) }
    }

    /// Makes reading and writing at `paths` wait for approval.
    pub fn interrupt(paths: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { mode: Mode::Interrupt, ..Self::allow(paths) }
    }

    /// Narrows the rule to `ls`, `read_file`, `glob` and `grep`.
    pub fn reads(self) -> Self {
        Self { operations: vec![Operation::Read], ..self }
    }

    /// Narrows the rule to `write_file`, `edit_file` and `delete`.
    pub fn writes(self) -> Self {
        Self { operations: vec![Operation::Write], ..self }
    }
}

/// One agent's permissions.
pub(crate) struct Rules {
    /// One entry for each path of each rule, in order.
    entries: Vec<(Mode, Vec<Operation>, Pattern)>,
    /// The agent has a sandbox, so its rules are all about routes, whose files no shell sees.
    pub(crate) are_in_routes: bool,
}

impl Rules {
    /// `shell_reaches` says whether a command in the agent's sandbox could get at a path.
    pub(crate) fn new(
        permissions: &[Permission],
        has_sandbox: bool,
        shell_reaches: impl Fn(&str) -> bool,
    ) -> Result<Self> {
        let mut rules = Vec::new();
        for Permission { mode, operations, paths } in permissions {
            if paths.is_empty() || operations.is_empty() {
                return Err(Error::config(
                    "a permission has no paths or no operations; add some, or remove it",
                ));
            }
            for text in paths {
                let pattern = Pattern::new(text)?;
                if shell_reaches(pattern.base()) {
                    return Err(Error::config(format!(
                        "the permission for {text:?} cannot hold, as `execute` could reach that path; with a sandbox, \
                         rules must be inside a route of a composite backend"
                    )));
                }
                rules.push((*mode, operations.clone(), pattern));
            }
        }
        Ok(Self { entries: rules, are_in_routes: has_sandbox })
    }

    /// The directories in which some rule denies an operation, or asks for approval.
    pub(crate) fn restricted_directories(&self) -> impl Iterator<Item = &str> {
        let restricting = self.entries.iter().filter(|(mode, ..)| *mode != Mode::Allow);
        restricting.map(|(_, _, pattern)| pattern.base())
    }

    fn on(&self, operation: Operation) -> impl Iterator<Item = (Mode, &Pattern)> {
        self.entries.iter().filter(move |rule| rule.1.contains(&operation)).map(|rule| (rule.0, &rule.2))
    }

    fn at(&self, operation: Operation, path: &str) -> Mode {
        self.on(operation).find(|(_, pattern)| pattern.matches(path)).map_or(Mode::Allow, |(mode, _)| mode)
    }

    /// Whether `wanted` may be the verdict for `directory` or for anything below it.
    pub(crate) fn may_give(&self, wanted: Mode, operation: Operation, directory: &str) -> bool {
        for (mode, pattern) in self.on(operation).filter(|(_, pattern)| pattern.may_overlap(directory)) {
            if mode == wanted || pattern.covers(directory) {
                return mode == wanted;
            }
        }
        false
    }
}

/// `found`, which is at or below `from`, as seen from `to`.
fn rebase(found: &str, from: &str, to: &str) -> String {
    path::inside(from, found).map_or_else(|| found.into(), |rest| path::join(to, rest))
}

//! Tells a project's own files from those that it ignores, so that a search can give its own first.

use ignore::gitignore::{Gitignore, GitignoreBuilder};

/// These hold dependencies and caches, whether or not a `.gitignore` says so.
const USUAL_FOLDERS: [&str; 12] = [
    ".cache",
    ".mypy_cache",
    ".next",
    ".pytest_cache",
    ".ruff_cache",
    ".tox",
    ".venv",
    "__pycache__",
    "dist-packages",
    "node_modules",
    "site-packages",
    "venv",
];
/// The rules that are held at once take no more text than this, since each pattern costs memory.
const RULE_BYTES: usize = 64 << 10;

/// The rules below the root of one search. Ask about paths in sorted order, which reads each `.gitignore` once.
pub struct Ignored<F> {
    /// Returns the content of the file at a relative path.
    read: F,
    /// The directories above the latest path, from the root down.
    above: Vec<Directory>,
}

struct Directory {
    /// Its relative path with a final slash, which is empty for the root.
    prefix: String,
    is_ignored: bool,
    rules: Option<Gitignore>,
    rule_bytes: usize,
}

impl<F: Fn(&str) -> Option<Vec<u8>>> Ignored<F> {
    /// `read` returns the content of the file at a path relative to the root, if it has one.
    pub fn new(read: F) -> Self {
        Self { read, above: Vec::new() }
    }

    /// Returns whether this path, relative to the root, is ignored or is inside a directory that is.
    pub fn contains(&mut self, path: &str, is_directory: bool) -> bool {
        while self.above.last().is_some_and(|last| !path.starts_with(&last.prefix)) {
            self.above.pop();
        }
        if self.above.is_empty() {
            self.enter(String::new(), false);
        }
        let known = self.above.last().map_or(0, |last| last.prefix.len());
        for (slash, _) in path.match_indices('/').filter(|(slash, _)| *slash >= known) {
            let is_ignored = self.matches(&path[..slash], true);
            self.enter(path[..=slash].into(), is_ignored);
        }
        self.matches(path, is_directory)
    }

    fn enter(&mut self, prefix: String, is_ignored: bool) {
        let room = RULE_BYTES.saturating_sub(self.above.iter().map(|directory| directory.rule_bytes).sum());
        let file = if is_ignored { None } else { (self.read)(&format!("{prefix}.gitignore")) };
        let file = file.filter(|file| file.len() <= room);
        let rules = file.as_ref().and_then(|file| {
            let mut rules = GitignoreBuilder::new(".");
            for line in String::from_utf8_lossy(file).trim_start_matches('\u{feff}').lines() {
                // Git skips a pattern that it cannot read.
                let _ = rules.add_line(None, line);
            }
            rules.build().ok()
        });
        self.above.push(Directory {
            prefix,
            is_ignored,
            rules,
            rule_bytes: file.map_or(0, |file| file.len()),
        });
    }

    /// `path` must be directly inside the last directory that was entered.
    fn matches(&self, path: &str, is_directory: bool) -> bool {
        let Some(parent) = self.above.last() else { return false };
        let verdict = |directory: &Directory| {
            let found = directory.rules.as_ref()?.matched(&path[directory.prefix.len()..], is_directory);
            (!found.is_none()).then(|| found.is_ignore())
        };
        let is_usual = || is_directory && USUAL_FOLDERS.contains(&&path[parent.prefix.len()..]);
        parent.is_ignored || self.above.iter().rev().find_map(verdict).unwrap_or_else(is_usual)
    }
}

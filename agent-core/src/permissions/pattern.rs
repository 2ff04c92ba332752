//! The path of a rule.

use globset::{GlobBuilder, GlobMatcher};

use crate::{Error, Result, path};

const SPECIAL: [char; 5] = ['*', '?', '[', '{', '\\'];

pub(super) struct Pattern {
    /// The whole names before the first wildcard.
    base: String,
    exact: GlobMatcher,
    /// For a pattern that takes all below some directories: those directories.
    tops: Option<GlobMatcher>,
    /// The most names in a path that it matches, if there is a limit.
    depth: Option<usize>,
}

impl Pattern {
    pub(super) fn new(text: &str) -> Result<Self> {
        let wrong = |why: &dyn std::fmt::Display| {
            Error::config(format!("the permission path {text:?} is wrong: {why}"))
        };
        let clean = path::absolute("/", text).map_err(|error| wrong(&error))?;
        if !text.starts_with('/') || text.split(['/', '{', '}', ',']).any(|name| name == ".." || name == "~")
        {
            return Err(wrong(&"it must start with /, and have no .. or ~"));
        }
        let wildcard = clean.find(SPECIAL);
        let base = wildcard.map_or(&*clean, |at| &clean[..clean[..at].rfind('/').unwrap_or(0)]);
        let glob =
            if wildcard.is_none() || text.ends_with('/') { path::join(&clean, "**") } else { clean.clone() };
        let compile = |glob: &str| {
            let glob = GlobBuilder::new(glob).literal_separator(true).empty_alternates(true).build();
            glob.map(|glob| glob.compile_matcher()).map_err(|error| wrong(error.kind()))
        };
        Ok(Self {
            base: path::join(base, ""),
            exact: compile(&glob)?,
            tops: glob.strip_suffix("/**").map(|top| compile(&path::join(top, ""))).transpose()?,
            depth: (!glob.contains("**")).then(|| glob.matches('/').count()),
        })
    }

    pub(super) fn base(&self) -> &str {
        &self.base
    }

    pub(super) fn matches(&self, path: &str) -> bool {
        self.exact.is_match(path) || self.tops.as_ref().is_some_and(|tops| tops.is_match(path))
    }

    /// Whether it is sure to match `directory` and all below it.
    pub(super) fn covers(&self, directory: &str) -> bool {
        self.tops.is_some() && self.matches(directory)
    }

    /// Whether it may match `directory` or something below it.
    pub(super) fn may_overlap(&self, directory: &str) -> bool {
        let names = directory.trim_end_matches('/').matches('/').count();
        let reaches_down =
            path::inside(&self.base, directory).is_some() && self.depth.is_none_or(|depth| depth > names);
        self.matches(directory) || reaches_down || path::inside(directory, &self.base).is_some()
    }
}

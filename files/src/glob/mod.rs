//! Glob patterns.
//!
//! `globset` does not fit: it has no rule for names that start with a dot, its `?` and classes
//! match bytes rather than characters, and it cannot say which directories to leave out of a walk.

mod braces;
mod name;

use crate::limits::PATTERN_BYTES;
use crate::{Error, Result};
use name::NamePattern;

/// A pattern for paths below some root.
///
/// Without a slash it matches a file's name at any depth, and with one, the whole relative path.
#[derive(Debug, Clone)]
pub struct Glob {
    alternatives: Vec<Alternative>,
}

impl Glob {
    /// Parses `pattern`. It fails if the pattern has a `..` segment or is too large.
    pub fn new(pattern: &str) -> Result<Self> {
        if pattern.len() > PATTERN_BYTES {
            let detail = format!("it is over {PATTERN_BYTES} bytes; use a shorter one");
            return Err(Error::pattern(pattern, detail));
        }
        let Some(expansions) = braces::expand(pattern) else {
            return Err(Error::pattern(
                pattern,
                "its braces expand to too much, over 1,000 patterns or 64 KiB; use fewer alternatives",
            ));
        };
        if expansions.iter().flat_map(|each| each.split('/')).any(|segment| segment == "..") {
            return Err(Error::pattern(pattern, "'..' is not allowed; search from a higher directory"));
        }
        let alternatives = expansions.iter().filter_map(|each| Alternative::parse(each)).collect();
        Ok(Self { alternatives })
    }

    /// Returns whether the file at `relative_path`, such as `src/main.rs`, matches.
    pub fn matches(&self, relative_path: &str) -> bool {
        let name = relative_path.rsplit('/').next().unwrap_or_default();
        self.alternatives.iter().any(|alternative| match alternative {
            Alternative::Name(pattern) => pattern.matches(name),
            // Most files fail on their name alone, which is the cheapest test.
            Alternative::Path(segments) => match segments.last() {
                Some(Segment::Name(last)) if !last.matches(name) => false,
                _ => reached(segments, relative_path)[segments.len()],
            },
        })
    }

    /// Returns whether anything below the directory at `relative_path` could match.
    pub(crate) fn may_match_below(&self, relative_path: &str) -> bool {
        self.alternatives.iter().any(|alternative| match alternative {
            Alternative::Name(_) => true,
            Alternative::Path(segments) => reached(segments, relative_path)[..segments.len()].contains(&true),
        })
    }
}

/// One expansion of a pattern's braces.
#[derive(Debug, Clone)]
enum Alternative {
    Name(NamePattern),
    Path(Vec<Segment>),
}

#[derive(Debug, Clone)]
enum Segment {
    Name(NamePattern),
    /// `**`: any number of directories that are not hidden.
    Directories,
}

impl Alternative {
    /// Returns `None` for a pattern that no file can match, because it is empty or names a directory.
    fn parse(pattern: &str) -> Option<Self> {
        if matches!(pattern.rsplit('/').next(), Some("" | ".")) {
            return None;
        }
        if !pattern.contains('/') {
            return Some(Self::Name(NamePattern::parse(pattern)));
        }
        let mut segments: Vec<_> = pattern
            .split('/')
            .filter(|segment| !matches!(*segment, "" | "."))
            .map(|segment| match segment {
                "**" => Segment::Directories,
                name => Segment::Name(NamePattern::parse(name)),
            })
            .collect();
        if matches!(segments.last(), Some(Segment::Directories)) {
            segments.push(Segment::Name(NamePattern::parse("*")));
        }
        Some(Self::Path(segments))
    }
}

/// Returns, for each `n`, whether the first `n` segments can match `path`. Tracking all of them at once
/// avoids backtracking, which repeated `**` would make exponential.
fn reached(segments: &[Segment], path: &str) -> Vec<bool> {
    let pass_empty_directories = |states: &mut [bool]| {
        for (index, segment) in segments.iter().enumerate() {
            states[index + 1] |= states[index] && matches!(segment, Segment::Directories);
        }
    };
    let mut states = vec![false; segments.len() + 1];
    states[0] = true;
    pass_empty_directories(&mut states);
    for name in path.split('/').filter(|name| !name.is_empty()) {
        states[segments.len()] = false;
        // The states are visited backwards, so that each is read before its predecessor writes to it.
        for (index, segment) in segments.iter().enumerate().rev() {
            if std::mem::take(&mut states[index]) {
                match segment {
                    Segment::Name(pattern) => states[index + 1] |= pattern.matches(name),
                    Segment::Directories => states[index] = !name.starts_with('.'),
                }
            }
        }
        pass_empty_directories(&mut states);
    }
    states
}

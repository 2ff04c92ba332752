//! Searching files for a literal text, with ripgrep's searcher.

mod matches;

use std::io::{self, Read};

use grep_matcher::Matcher;
use grep_regex::{RegexMatcher, RegexMatcherBuilder};
use grep_searcher::{BinaryDetection, Searcher, SearcherBuilder, Sink, SinkError, SinkMatch};

use crate::deadline::{Deadline, is_timeout};
use crate::limits::{GREP_TIME, KIB, MATCH_TEXT_BYTES, PATTERN_BYTES, SEARCHED_LINE_BYTES};
use crate::{Error, Found, Glob, Match, Result, Truncation};
use matches::Matches;

/// A file shorter than this is read whole, which takes the fewest system calls.
const HEAD_BYTES: usize = 64 * KIB;

/// One search for a literal text. Feed it files in any order, then call [`Grep::finish`].
#[derive(Debug)]
pub struct Grep {
    scope: Scope,
    matcher: RegexMatcher,
    searcher: Searcher,
    head: Vec<u8>,
    matches: Matches,
    truncation: Option<Truncation>,
    deadline: Deadline,
}

impl Grep {
    /// Starts a search for `pattern` in the files that match `glob`, for at most `max_count` lines.
    ///
    /// An empty `glob` is the same as none.
    pub fn new(pattern: &str, glob: Option<&str>, max_count: Option<u64>) -> Result<Self> {
        if pattern.len() > PATTERN_BYTES {
            let detail = format!("it is over {PATTERN_BYTES} bytes; search for a part of it");
            return Err(Error::pattern(pattern, detail));
        }
        if pattern.contains('\n') {
            return Err(Error::pattern(pattern, "a match cannot span lines; search for one line of it"));
        }
        let matcher = RegexMatcherBuilder::new()
            .fixed_strings(true)
            .line_terminator(Some(b'\n'))
            .build(pattern)
            .map_err(|error| Error::pattern(pattern, error))?;
        let searcher = SearcherBuilder::new()
            .binary_detection(BinaryDetection::quit(0))
            .bom_sniffing(false)
            .heap_limit(Some(SEARCHED_LINE_BYTES))
            .build();
        let filter = glob.filter(|glob| !glob.is_empty()).map(Glob::new).transpose()?;
        Ok(Self {
            scope: Scope { filter },
            matcher,
            searcher,
            head: Vec::with_capacity(HEAD_BYTES),
            matches: Matches::new(max_count.unwrap_or(u64::MAX)),
            truncation: None,
            deadline: Deadline::after(GREP_TIME),
        })
    }

    /// Searches one file, unless it is filtered out, is inside a `.git` or holds a NUL.
    ///
    /// `relative_path` starts at the root of the search. If the root is this file, it is the name.
    pub fn search(&mut self, path: &str, relative_path: &str, bytes: &[u8]) {
        if self.scope.includes_file(relative_path) && self.scan(path, bytes).is_err() {
            self.note(Truncation::Unreadable);
        }
    }

    /// Returns the first matches in order of path and line.
    pub fn finish(self) -> Found<Match> {
        let capped = self.matches.overflowed().then_some(Truncation::Limit);
        Found::new(self.matches.into_vec(), self.truncation.max(capped))
    }

    pub(crate) fn scope(&self) -> &Scope {
        &self.scope
    }

    pub(crate) fn deadline(&self) -> Deadline {
        self.deadline
    }

    /// Returns whether files that sort after those already fed can no longer change the result.
    pub(crate) fn is_full(&self) -> bool {
        self.matches.overflowed()
    }

    pub(crate) fn note(&mut self, truncation: Truncation) {
        self.truncation = self.truncation.max(Some(truncation));
    }

    /// Searches a file that is in scope. It fails only if `input` does.
    pub(crate) fn scan(&mut self, path: &str, input: impl Read) -> io::Result<()> {
        let mut file = FileSink {
            path,
            matcher: &self.matcher,
            matches: self.matches.for_one_file(),
            has_cut_line: false,
            is_binary: false,
        };
        let outcome = file.fill(&mut self.searcher, &mut self.head, self.deadline.guard(input));
        let FileSink { matches, has_cut_line, is_binary, .. } = file;
        if is_binary {
            return Ok(());
        }
        self.matches.merge(matches);
        if has_cut_line {
            self.note(Truncation::Limit);
        }
        match outcome {
            Ok(()) => {}
            Err(error) if is_timeout(&error) => self.note(Truncation::Time),
            // An error with no errno is the searcher's own, and means that a line is over its heap limit.
            Err(error) if error.raw_os_error().is_none() => self.note(Truncation::Limit),
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

/// Which files below the root are searched.
#[derive(Debug, Clone)]
pub(crate) struct Scope {
    filter: Option<Glob>,
}

impl Scope {
    pub(crate) fn includes_file(&self, relative_path: &str) -> bool {
        !relative_path.rsplit('/').skip(1).any(|name| name == ".git")
            && self.filter.as_ref().is_none_or(|glob| glob.matches(relative_path))
    }

    pub(crate) fn includes_directory(&self, relative_path: &str) -> bool {
        relative_path.rsplit('/').next() != Some(".git")
            && self.filter.as_ref().is_none_or(|glob| glob.may_match_below(relative_path))
    }
}

/// Keeps one file's matches apart, since a NUL further on makes the file binary and discards them.
struct FileSink<'a> {
    path: &'a str,
    matcher: &'a RegexMatcher,
    matches: Matches,
    has_cut_line: bool,
    is_binary: bool,
}

impl FileSink<'_> {
    fn fill(&mut self, searcher: &mut Searcher, head: &mut Vec<u8>, mut input: impl Read) -> io::Result<()> {
        head.clear();
        input.by_ref().take(HEAD_BYTES as u64).read_to_end(head)?;
        if memchr::memchr(0, head).is_some() {
            self.is_binary = true;
            Ok(())
        } else if head.len() < HEAD_BYTES {
            searcher.search_slice(self.matcher, head, self)
        } else {
            searcher.search_reader(self.matcher, head.as_slice().chain(input), self)
        }
    }

    /// Returns the part of a long line around the first occurrence, cut between characters.
    fn excerpt<'l>(&self, line: &'l [u8]) -> io::Result<&'l [u8]> {
        let found = self.matcher.find(line).map_err(io::Error::error_message)?;
        let start = found
            .map_or(0, |found| found.start())
            .saturating_sub(MATCH_TEXT_BYTES / 2)
            .min(line.len() - MATCH_TEXT_BYTES);
        // Three steps reach a character's first byte, unless the line is not UTF-8.
        let is_boundary = |at: &usize| line.get(*at).is_none_or(|byte| byte & 0xC0 != 0x80);
        let end = start + MATCH_TEXT_BYTES;
        let end = (end - 3..=end).rev().find(is_boundary).unwrap_or(end);
        let start = (start..=start + 3).find(is_boundary).unwrap_or(start);
        Ok(&line[start..end])
    }
}

impl Sink for FileSink<'_> {
    type Error = io::Error;

    fn matched(&mut self, _: &Searcher, found: &SinkMatch<'_>) -> io::Result<bool> {
        let mut line = found.bytes();
        if let Some(body) = line.strip_suffix(b"\n") {
            line = body.strip_suffix(b"\r").unwrap_or(body);
        }
        if line.len() > MATCH_TEXT_BYTES {
            line = self.excerpt(line)?;
            self.has_cut_line = true;
        }
        let number = found.line_number().unwrap_or_default();
        self.matches.push(Match::new(self.path, number, String::from_utf8_lossy(line)));
        Ok(!self.matches.overflowed())
    }

    fn binary_data(&mut self, _: &Searcher, _offset: u64) -> io::Result<bool> {
        self.is_binary = true;
        Ok(false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grep_that_runs_out_of_time_says_so() {
        let mut grep = Grep::new("x", None, None).unwrap();
        grep.deadline = Deadline::after(std::time::Duration::ZERO);
        grep.search("/a", "a", b"x\n");
        assert_eq!(grep.finish().truncation, Some(Truncation::Time));
    }
}

//! Searching files for a literal text, with ripgrep's searcher.

mod line_ends;
mod matches;

use std::io::{self, Read};

use grep_matcher::Matcher;
use grep_regex::{RegexMatcher, RegexMatcherBuilder};
use grep_searcher::{Searcher, SearcherBuilder, Sink, SinkError, SinkMatch};

use crate::accents::FORMS;
use crate::deadline::{Deadline, is_timeout};
use crate::encoding::{Text, is_binary};
use crate::limits::{
    GREP_TIME, KIB, MATCH_TEXT_BYTES, NAMED_BINARY_FILES, PATTERN_BYTES, SEARCHED_LINE_BYTES,
};
use crate::{Error, Found, Glob, Match, Result, Truncation, media_type};
use line_ends::LineFeeds;
use matches::Matches;

/// A file shorter than this is read whole, which takes the fewest system calls.
const HEAD_BYTES: usize = 64 * KIB;

/// One search for a literal text. Feed it the project's own files in any order, call [`Grep::begin_ignored`],
/// feed it the others, and then call [`Grep::finish`].
#[derive(Debug)]
pub struct Grep {
    scope: Scope,
    matcher: RegexMatcher,
    searcher: Searcher,
    head: Vec<u8>,
    matches: Matches,
    /// The matches in the project's own files, once the search has gone on to the others.
    own_matches: Option<Matches>,
    is_one_per_file: bool,
    binary_files: Vec<String>,
    further_binary_files: u64,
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
        let mut spellings = vec![pattern.to_owned()];
        spellings.extend(FORMS.iter().map(|form| form(pattern)).filter(|spelled| spelled != pattern));
        let matcher = RegexMatcherBuilder::new()
            .fixed_strings(true)
            .line_terminator(Some(b'\n'))
            .build_many(&spellings)
            .map_err(|error| Error::pattern(pattern, error))?;
        let searcher =
            SearcherBuilder::new().bom_sniffing(false).heap_limit(Some(SEARCHED_LINE_BYTES)).build();
        let filter = glob.filter(|glob| !glob.is_empty()).map(Glob::new).transpose()?;
        Ok(Self {
            scope: Scope { filter },
            matcher,
            searcher,
            head: Vec::with_capacity(HEAD_BYTES),
            matches: Matches::new(max_count.unwrap_or(u64::MAX)),
            own_matches: None,
            is_one_per_file: false,
            binary_files: Vec::new(),
            further_binary_files: 0,
            truncation: None,
            deadline: Deadline::after(GREP_TIME),
        })
    }

    /// With `is_on`, keeps only the first match in each file, and counts the others.
    #[must_use]
    pub fn one_per_file(self, is_on: bool) -> Self {
        Self { is_one_per_file: is_on, ..self }
    }

    /// Says that the files from now on are ones that their project ignores. They get the room that is left.
    pub fn begin_ignored(&mut self) {
        let rest = self.matches.for_the_rest();
        self.own_matches = Some(std::mem::replace(&mut self.matches, rest));
    }

    /// Searches one file, unless it is filtered out, is inside a `.git` or is not text.
    ///
    /// `relative_path` starts at the root of the search. If the root is this file, it is the name.
    pub fn search(&mut self, path: &str, relative_path: &str, bytes: &[u8]) {
        if self.scope.includes_file(relative_path) && self.scan(path, bytes).is_err() {
            self.note(Truncation::Unreadable);
        }
    }

    /// Returns the first matches in order of path and line.
    pub fn finish(self) -> Found<Match> {
        let sets = self.own_matches.into_iter().chain([self.matches]);
        let mut found = Found::new(Vec::new(), self.truncation);
        for set in sets {
            found.truncation = found.truncation.max(set.overflowed().then_some(Truncation::Limit));
            found.items.extend(set.into_vec());
        }
        found.items.sort_by(|a, b| a.path.cmp(&b.path));
        Found { binary_files: self.binary_files, further_binary_files: self.further_binary_files, ..found }
    }

    fn note_binary(&mut self, path: &str) {
        // Dependencies have thousands of compiled files, but a project often ignores its own data too.
        let ending = path.rsplit('.').next().unwrap_or_default().to_ascii_lowercase();
        let is_worth_naming = self.own_matches.is_none() || DOCUMENT_ENDINGS.contains(&&*ending);
        match (is_worth_naming, self.binary_files.len() < NAMED_BINARY_FILES) {
            (true, true) => self.binary_files.push(path.into()),
            (true, false) => self.further_binary_files += 1,
            (false, _) => {}
        }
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
            is_one_per_file: self.is_one_per_file,
            count: 0,
            guess: None,
        };
        let outcome = file.fill(&mut self.searcher, &mut self.head, self.deadline.guard(input));
        let FileSink { mut matches, has_cut_line, is_binary, count, guess, .. } = file;
        if is_binary {
            self.note_binary(path);
            return Ok(());
        }
        for found in matches.iter_mut() {
            found.further_lines = if self.is_one_per_file { count - 1 } else { 0 };
            found.is_ignored = self.own_matches.is_some();
            found.guessed_encoding.clone_from(&guess);
        }
        self.matches.merge(matches);
        if has_cut_line {
            self.note(Truncation::Limit);
        }
        match outcome {
            Ok(()) => {}
            Err(error) if is_timeout(&error) => self.note(Truncation::Time),
            // An error with no errno is the searcher's own, and means that a line is over its heap limit.
            Err(error) if error.raw_os_error().is_none() => self.note(Truncation::Unreadable),
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

const DOCUMENT_ENDINGS: [&str; 11] =
    ["csv", "doc", "docx", "ods", "parquet", "pdf", "pptx", "tsv", "txt", "xls", "xlsx"];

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

/// Collects the matches of one file.
struct FileSink<'a> {
    path: &'a str,
    matcher: &'a RegexMatcher,
    matches: Matches,
    has_cut_line: bool,
    is_binary: bool,
    is_one_per_file: bool,
    count: u64,
    guess: Option<String>,
}

impl FileSink<'_> {
    fn fill(&mut self, searcher: &mut Searcher, head: &mut Vec<u8>, mut input: impl Read) -> io::Result<()> {
        head.clear();
        input.by_ref().take(HEAD_BYTES as u64).read_to_end(head)?;
        if !head.is_empty() && (is_binary(head) || media_type(self.path).is_some()) {
            self.is_binary = true;
            return Ok(());
        }
        if head.len() < HEAD_BYTES && memchr::memchr(b'\r', head).is_none() && str::from_utf8(head).is_ok() {
            return searcher.search_slice(self.matcher, head, self);
        }
        let mut text = Text::new(head.as_slice().chain(input));
        let outcome = searcher.search_reader(self.matcher, LineFeeds::new(&mut text), &mut *self);
        self.guess = text.guess();
        outcome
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
        self.count += 1;
        if self.is_one_per_file && self.count > 1 {
            return Ok(true);
        }
        let mut line = found.bytes().strip_suffix(b"\n").unwrap_or(found.bytes());
        if line.len() > MATCH_TEXT_BYTES {
            line = self.excerpt(line)?;
            self.has_cut_line = !self.is_one_per_file;
        }
        let number = found.line_number().unwrap_or_default();
        self.matches.push(Match::new(self.path, number, String::from_utf8_lossy(line)));
        Ok(!self.matches.overflowed())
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

//! Reading a page of a text file, or the whole of a binary one.

use std::io::{self, BufRead, Read};
use std::path::Path;

use crate::deadline::{Deadline, is_timeout};
use crate::encoding::{Text, is_binary};
use crate::limits::{COUNTED_FILE_BYTES, CUT_LINE_LOOKAHEAD, PAGE_BYTES, READ_TIME, SNIFF_BYTES};
use crate::lines::Lines;
use crate::{Content, Error, ErrorKind, Page, Result, media_type};

/// Reads up to `limit` lines of a file held in memory, after skipping `offset` lines.
///
/// `path` is used for its extension and in messages.
pub fn read_bytes(path: &str, bytes: &[u8], offset: u64, limit: u64) -> Result<Content> {
    Request { path, size: bytes.len() as u64, offset, limit }.read(bytes)
}

pub(crate) struct Request<'a> {
    pub(crate) path: &'a str,
    /// The size is only a hint, since procfs reports 0 and a file may be growing.
    pub(crate) size: u64,
    pub(crate) offset: u64,
    pub(crate) limit: u64,
}

impl Request<'_> {
    pub(crate) fn read(&self, input: impl Read) -> Result<Content> {
        let mut input = Deadline::after(READ_TIME).guard(input);
        let mut head = Vec::with_capacity(SNIFF_BYTES);
        self.read_up_to(SNIFF_BYTES, &mut input, &mut head)?;
        if !head.is_empty() && (media_type(self.path).is_some() || is_binary(&head)) {
            return self.binary(head, input).map(Content::Binary);
        }
        let mut text = Text::new(head.as_slice().chain(input));
        if text.fill_buf().map_err(|error| self.failure(error))?.is_empty() {
            return Ok(Content::Text(Page { total_lines: Some(0), ..Page::default() }));
        }
        if self.limit == 0 {
            return Ok(Content::Text(Page::default()));
        }
        let page = self.page(Lines::new(&mut text))?;
        Ok(Content::Text(Page { guessed_encoding: text.guess(), ..page }))
    }

    fn binary(&self, mut bytes: Vec<u8>, input: impl Read) -> Result<Vec<u8>> {
        self.read_up_to(PAGE_BYTES + 1, input, &mut bytes)?;
        if bytes.len() > PAGE_BYTES {
            let detail = format!(
                "Binary file exceeds maximum preview size of {PAGE_BYTES} bytes; download it, or inspect it with a command"
            );
            return Err(Error::at(ErrorKind::TooLarge, self.path, detail));
        }
        Ok(bytes)
    }

    fn page(&self, mut lines: Lines<impl BufRead>) -> Result<Page> {
        let failed = |error| self.failure(error);
        let skipped = lines.skip_lines(self.offset).map_err(failed)?;
        if lines.at_end().map_err(failed)? {
            let detail = format!(
                "Line offset {} exceeds file length ({skipped} lines); use a smaller offset",
                self.offset
            );
            return Err(Error::at(ErrorKind::OffsetPastEnd, self.path, detail));
        }
        let window = Window::fill(&mut lines, self.limit).map_err(failed)?;
        let end_line = self.offset + window.lines;
        let remaining = self.count_remaining(&mut lines, window.stop).map_err(failed)?;
        Ok(Page {
            start_line: self.offset + 1,
            end_line,
            total_lines: remaining.map(|remaining| end_line + remaining),
            next_offset: (remaining != Some(0)).then_some(end_line),
            truncated: window.stop != Stop::BetweenLines,
            text: window.into_text(),
            guessed_encoding: None,
        })
    }

    /// Returns how many lines follow the page, if that is cheap to learn.
    fn count_remaining(&self, lines: &mut Lines<impl BufRead>, stop: Stop) -> io::Result<Option<u64>> {
        let mut count = 0;
        match stop {
            Stop::BetweenLines | Stop::BeforeNextLine => {}
            Stop::InsideOnlyLine => {
                if !lines.skip(CUT_LINE_LOOKAHEAD)? {
                    return Ok(None);
                }
            }
            Stop::InsideNextLine => {
                lines.skip(COUNTED_FILE_BYTES as usize)?;
                count = 1;
            }
        }
        if count == 0 && lines.at_end()? {
            return Ok(Some(0));
        }
        while self.size.max(lines.position()) <= COUNTED_FILE_BYTES {
            if lines.at_end()? {
                return Ok(Some(count));
            }
            lines.skip(COUNTED_FILE_BYTES as usize)?;
            count += 1;
        }
        Ok(None)
    }

    fn read_up_to(&self, length: usize, input: impl Read, bytes: &mut Vec<u8>) -> Result<()> {
        let mut wanted = input.take((length - bytes.len()) as u64);
        wanted.read_to_end(bytes).map_err(|error| self.failure(error))?;
        Ok(())
    }

    fn failure(&self, error: io::Error) -> Error {
        if !is_timeout(&error) {
            return Error::io(error, Path::new(self.path));
        }
        let detail = format!(
            "the lines were not reached in {} s; use a smaller offset, or a command such as tail",
            READ_TIME.as_secs()
        );
        Error::at(ErrorKind::TooLarge, self.path, detail)
    }
}

/// The lines of a page, not yet checked to be UTF-8.
struct Window {
    bytes: Vec<u8>,
    lines: u64,
    stop: Stop,
}

/// Where the input stands once a window is filled.
#[derive(Clone, Copy, PartialEq)]
enum Stop {
    /// The line limit or the end of the file was reached.
    BetweenLines,
    /// The page is full to the last byte.
    BeforeNextLine,
    /// A line did not fit, and is left for the next page.
    InsideNextLine,
    /// The first line alone is longer than a page. It counts as read, or paging would stall.
    InsideOnlyLine,
}

impl Window {
    fn into_text(mut self) -> String {
        if self.stop == Stop::InsideOnlyLine {
            let cut_character = self.bytes.utf8_chunks().last().map_or(0, |last| last.invalid().len());
            self.bytes.truncate(self.bytes.len() - cut_character);
        }
        String::from_utf8(self.bytes)
            .unwrap_or_else(|damaged| String::from_utf8_lossy(damaged.as_bytes()).into())
    }

    fn fill(input: &mut Lines<impl BufRead>, limit: u64) -> io::Result<Self> {
        let mut bytes = Vec::new();
        if !input.take(PAGE_BYTES, |part| bytes.extend_from_slice(part))? {
            return Ok(Self { bytes, lines: 1, stop: Stop::InsideOnlyLine });
        }
        let mut lines = 1;
        let stop = loop {
            if lines == limit || input.at_end()? {
                break Stop::BetweenLines;
            }
            let kept = bytes.len();
            if kept == PAGE_BYTES {
                break Stop::BeforeNextLine;
            }
            bytes.push(b'\n');
            if !input.take(PAGE_BYTES - bytes.len(), |part| bytes.extend_from_slice(part))? {
                bytes.truncate(kept);
                break Stop::InsideNextLine;
            }
            lines += 1;
        };
        Ok(Self { bytes, lines, stop })
    }
}

//! Steps through lines that end in LF, CRLF or a lone CR, without ever holding a whole one.

use std::io::{self, BufRead};

pub(crate) struct Lines<R> {
    input: R,
    position: u64,
}

impl<R: BufRead> Lines<R> {
    pub(crate) fn new(input: R) -> Self {
        Self { input, position: 0 }
    }

    /// Returns how many bytes have been passed.
    pub(crate) fn position(&self) -> u64 {
        self.position
    }

    pub(crate) fn at_end(&mut self) -> io::Result<bool> {
        Ok(self.input.fill_buf()?.is_empty())
    }

    /// Gives `sink` up to `room` bytes of the current line. If that was all of it, passes the
    /// line's end too and returns true.
    pub(crate) fn take(&mut self, mut room: usize, mut sink: impl FnMut(&[u8])) -> io::Result<bool> {
        loop {
            let buffer = self.input.fill_buf()?;
            if buffer.is_empty() {
                return Ok(true);
            }
            let end = memchr::memchr2(b'\n', b'\r', buffer);
            let terminator = end.map(|end| buffer[end]);
            let available = end.unwrap_or(buffer.len());
            let taken = available.min(room);
            sink(&buffer[..taken]);
            self.consume(taken);
            room -= taken;
            if taken < available {
                return Ok(false);
            }
            if let Some(terminator) = terminator {
                self.consume(1);
                if terminator == b'\r' && self.input.fill_buf()?.starts_with(b"\n") {
                    self.consume(1);
                }
                return Ok(true);
            }
        }
    }

    /// Works like [`Self::take`], but discards the bytes.
    pub(crate) fn skip(&mut self, room: usize) -> io::Result<bool> {
        self.take(room, |_| {})
    }

    /// Passes up to `count` lines, and says how many there were.
    pub(crate) fn skip_lines(&mut self, count: u64) -> io::Result<u64> {
        let mut skipped = 0;
        let mut one_by_one_until = 0;
        while skipped < count && !self.at_end()? {
            if self.position >= one_by_one_until {
                // Counting a buffer's line ends is far quicker than finding each.
                let buffer = self.input.fill_buf()?;
                let ends = memchr::memchr_iter(b'\n', buffer).count() as u64;
                let is_plain = ends <= count - skipped && memchr::memchr(b'\r', buffer).is_none();
                one_by_one_until = self.position + buffer.len() as u64;
                if let Some(last) = memchr::memrchr(b'\n', buffer).filter(|_| is_plain) {
                    self.consume(last + 1);
                    skipped += ends;
                    continue;
                }
            }
            self.skip(usize::MAX)?;
            skipped += 1;
        }
        Ok(skipped)
    }

    fn consume(&mut self, count: usize) {
        self.input.consume(count);
        self.position += count as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn line_ends_are_found_wherever_the_buffer_breaks() {
        for capacity in 1..12 {
            let input = io::BufReader::with_capacity(capacity, &b"ab\r\n\rc\n\r\nd"[..]);
            let mut lines = Lines::new(input);
            let mut seen = Vec::new();
            while !lines.at_end().unwrap() {
                let mut line = Vec::new();
                assert!(lines.take(2, |part| line.extend(part)).unwrap());
                seen.push(String::from_utf8(line).unwrap());
            }
            assert_eq!(seen, ["ab", "", "c", "", "d"], "capacity {capacity}");
        }
    }

    #[test]
    fn skipping_many_lines_ends_where_skipping_each_does() {
        let text = b"a\nbb\n\n\ncccccc\nd\r\ne\rf\ng\n\nh";
        for (capacity, count) in (1..30).flat_map(|capacity| (0..13).map(move |count| (capacity, count))) {
            let [mut at_once, mut each] =
                [(); 2].map(|()| Lines::new(io::BufReader::with_capacity(capacity, &text[..])));
            (0..count).for_each(|_| assert!(each.skip(usize::MAX).unwrap()));
            let skipped = at_once.skip_lines(count).unwrap();
            assert_eq!(
                (skipped, at_once.position()),
                (count.min(11), each.position()),
                "capacity {capacity}"
            );
        }
    }
}

//! Gives the searcher, which knows only LF, the same lines as a read has.

use std::io::{self, Read};

/// Turns each CRLF and each lone CR into LF.
pub(super) struct LineFeeds<R> {
    input: R,
    follows_cr: bool,
}

impl<R> LineFeeds<R> {
    pub(super) fn new(input: R) -> Self {
        Self { input, follows_cr: false }
    }
}

impl<R: Read> Read for LineFeeds<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.input.read(buffer)?;
            if count == 0 || (!self.follows_cr && memchr::memchr(b'\r', &buffer[..count]).is_none()) {
                return Ok(count);
            }
            let mut kept = 0;
            for index in 0..count {
                let byte = buffer[index];
                if byte != b'\n' || !self.follows_cr {
                    buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                    kept += 1;
                }
                self.follows_cr = byte == b'\r';
            }
            // Returning nothing would mean the end of the file.
            if kept > 0 {
                return Ok(kept);
            }
        }
    }
}

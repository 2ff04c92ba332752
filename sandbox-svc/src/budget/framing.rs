//! Reads the lengths of gRPC messages from a body as it passes, before any message is buffered.

/// Each message begins with a flag and its length as four big-endian bytes.
pub(crate) const PREFIX_BYTES: usize = 5;

#[derive(Default)]
pub(crate) struct Framing {
    prefix: Vec<u8>,
    /// How much of the current message is still to come.
    left: usize,
}

impl Framing {
    /// The length of the largest message that begins in `data`, if any does.
    pub(crate) fn feed(&mut self, mut data: &[u8]) -> Option<usize> {
        let mut largest = None;
        while !data.is_empty() {
            let skipped = self.left.min(data.len());
            self.left -= skipped;
            data = &data[skipped..];

            let (part, rest) = data.split_at(data.len().min(PREFIX_BYTES - self.prefix.len()));
            self.prefix.extend_from_slice(part);
            data = rest;
            if let [_, a, b, c, d] = self.prefix[..] {
                self.left = u32::from_be_bytes([a, b, c, d]) as usize;
                self.prefix.clear();
                largest = largest.max(Some(self.left));
            }
        }
        largest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lengths_are_found_however_the_body_is_cut() {
        let message = |length: u8| [vec![0, 0, 0, 0, length], vec![0xff; length.into()]].concat();
        let body = [message(3), message(0), message(200), message(7)].concat();
        let lengths = |piece: usize| {
            let mut framing = Framing::default();
            body.chunks(piece).filter_map(|data| framing.feed(data)).collect::<Vec<_>>()
        };
        assert_eq!(lengths(1), [3, 0, 200, 7]);
        assert_eq!(lengths(4), [3, 0, 200, 7]);
        assert_eq!(lengths(1000), [200]);
    }
}

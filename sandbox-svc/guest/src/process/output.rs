//! A command's output in bounded memory, read by offset.

use std::collections::VecDeque;

use berth_proto::{
    limits::OUTPUT_BYTES,
    v1::{Output, OutputMode, output::Piece},
};

/// A run is a stretch of output from one stream. Each costs memory here and in replies, so a span keeps
/// at most one run for every so many bytes of its room.
const BYTES_PER_RUN: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stream {
    Stdout,
    Stderr,
}

/// The log has a head that fills once, and then a tail that slides. Only buffered output has a head.
pub(crate) struct OutputLog {
    head: Span,
    tail: Span,
    /// For streamed output, the first offset that may not be dropped.
    unacknowledged: Option<u64>,
}

/// A stretch of output with no gap in it.
struct Span {
    start: u64,
    room: usize,
    bytes: VecDeque<u8>,
    /// The stream and length of each stretch of `bytes`.
    runs: VecDeque<(Stream, u32)>,
}

impl OutputLog {
    pub(crate) fn new(mode: OutputMode, room: usize) -> Self {
        let head = if mode == OutputMode::Buffered { room / 2 } else { 0 };
        let unacknowledged = (mode == OutputMode::Streamed).then_some(0);
        Self { head: Span::new(head), tail: Span::new(room - head), unacknowledged }
    }

    /// Makes a log for output of which only the length is remembered.
    pub(crate) fn forgotten(length: u64) -> Self {
        Self { head: Span::new(0), tail: Span { start: length, ..Span::new(0) }, unacknowledged: None }
    }

    /// Makes a log for streamed output that a stop interrupted. Everything before `offset` had been read.
    pub(crate) fn unread_from(offset: u64) -> Self {
        let tail = Span { start: offset, ..Span::new(OUTPUT_BYTES) };
        Self { head: Span::new(0), tail, unacknowledged: Some(offset) }
    }

    pub(crate) fn first_unread(&self) -> u64 {
        self.unacknowledged.unwrap_or(self.length())
    }

    /// Returns how much the command has written, including what has been dropped.
    pub(crate) fn length(&self) -> u64 {
        self.tail.end()
    }

    pub(crate) fn memory(&self) -> usize {
        self.head.memory() + self.tail.memory()
    }

    pub(crate) fn awaits_reader(&self) -> bool {
        self.unacknowledged.is_some_and(|offset| offset < self.length())
    }

    /// Returns how much may be appended now. 0 means that the command must wait for its reader.
    pub(crate) fn free(&self) -> usize {
        let Some(offset) = self.unacknowledged else { return usize::MAX };
        let waiting = (self.length() - offset) as usize;
        let crowded = self.tail.runs.len() >= self.tail.max_runs() && waiting >= self.tail.max_runs();
        if crowded && offset == self.tail.start { 0 } else { self.tail.room.saturating_sub(waiting) }
    }

    pub(crate) fn acknowledge(&mut self, offset: u64) {
        let length = self.length();
        if let Some(unacknowledged) = &mut self.unacknowledged {
            *unacknowledged = offset.min(length).max(*unacknowledged);
        }
    }

    pub(crate) fn detach(&mut self) {
        self.unacknowledged = None;
    }

    /// Streamed output may exceed [`Self::free`], as when the pipes are drained at the end.
    pub(crate) fn append(&mut self, stream: Stream, mut data: &[u8]) {
        if self.tail.end() == self.head.end() && self.head.runs.len() < self.head.max_runs() {
            let head_free = self.head.room - self.head.bytes.len();
            let (fits, rest) = data.split_at(data.len().min(head_free));
            data = rest;
            self.head.push(stream, fits);
            self.tail.start = self.head.end();
        }
        let droppable = self.unacknowledged.unwrap_or(u64::MAX);
        // Room is made first, so that the buffer never grows past its size.
        let keep_from =
            (self.tail.end() + data.len() as u64).saturating_sub(self.tail.room as u64).min(droppable);
        let skipped = keep_from.saturating_sub(self.tail.end()) as usize;
        self.tail.drop_before(keep_from);
        self.tail.push(stream, &data[skipped..]);
        while self.tail.runs.len() > self.tail.max_runs() && self.tail.start < droppable {
            self.tail.drop_before((self.tail.start + u64::from(self.tail.runs[0].1)).min(droppable));
        }
    }

    /// Returns the pieces from `offset` on, with up to `max_bytes` of data.
    pub(crate) fn read(&self, mut offset: u64, mut max_bytes: usize) -> Vec<Output> {
        let mut pieces = Vec::new();
        for span in [&self.head, &self.tail] {
            if offset < span.start && max_bytes > 0 {
                pieces.push(Output { offset, piece: Some(Piece::Gap(span.start - offset)) });
                offset = span.start;
            }
            let mut run_end = span.start;
            for &(stream, length) in &span.runs {
                run_end += u64::from(length);
                let taken = (run_end.saturating_sub(offset) as usize).min(max_bytes);
                if taken == 0 {
                    continue;
                }
                let data = span.copy((offset - span.start) as usize, taken).into();
                let piece = if stream == Stream::Stdout { Piece::Stdout(data) } else { Piece::Stderr(data) };
                pieces.push(Output { offset, piece: Some(piece) });
                offset += taken as u64;
                max_bytes -= taken;
            }
        }
        pieces
    }
}

impl Span {
    fn new(room: usize) -> Self {
        Self { start: 0, room, bytes: VecDeque::new(), runs: VecDeque::new() }
    }

    fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    fn max_runs(&self) -> usize {
        (self.room / BYTES_PER_RUN).max(256)
    }

    fn memory(&self) -> usize {
        self.bytes.capacity() + self.runs.capacity() * size_of::<(Stream, u32)>()
    }

    fn push(&mut self, stream: Stream, data: &[u8]) {
        let needed = self.bytes.len() + data.len();
        if needed > self.bytes.capacity() {
            let capacity = (self.bytes.capacity() * 2).min(self.room).max(needed);
            self.bytes.reserve_exact(capacity - self.bytes.len());
        }
        self.bytes.extend(data);
        match self.runs.back_mut() {
            Some((last, length)) if *last == stream => *length += data.len() as u32,
            _ if data.is_empty() => {}
            _ => self.runs.push_back((stream, data.len() as u32)),
        }
    }

    fn drop_before(&mut self, offset: u64) {
        let mut count = (offset.saturating_sub(self.start) as usize).min(self.bytes.len());
        self.bytes.drain(..count);
        self.start = self.start.max(offset);
        while let Some((_, length)) = self.runs.front_mut() {
            if *length as usize > count {
                *length -= count as u32;
                break;
            }
            count -= *length as usize;
            self.runs.pop_front();
        }
    }

    fn copy(&self, from: usize, length: usize) -> Vec<u8> {
        let (front, back) = self.bytes.as_slices();
        let to = from + length;
        let split = front.len();
        let in_front = &front[from.min(split)..to.min(split)];
        let in_back = &back[from.saturating_sub(split)..to.saturating_sub(split)];
        [in_front, in_back].concat()
    }
}

#[cfg(test)]
mod tests {
    use proptest::{
        collection::vec,
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use super::*;

    type Written = Vec<(Stream, u8)>;

    fn writes() -> impl Strategy<Value = Vec<(Stream, Vec<u8>)>> {
        let stream = || prop_oneof![Just(Stream::Stdout), Just(Stream::Stderr)];
        prop_oneof![
            vec((stream(), vec(any::<u8>(), 1..3000)), 0..12),
            vec((stream(), vec(any::<u8>(), 1..3)), 0..1500),
        ]
    }

    /// Reads to the end in steps, checks each byte against `written`, and returns the gaps.
    fn read_all(log: &OutputLog, written: &Written, offset: &mut u64, step: usize) -> Vec<(u64, u64)> {
        let mut gaps = Vec::new();
        while *offset < log.length() {
            for output in log.read(*offset, step) {
                assert_eq!(output.offset, *offset);
                let expected = &written[*offset as usize..output.next_offset() as usize];
                *offset = output.next_offset();
                let (stream, data) = match output.piece.unwrap() {
                    Piece::Stdout(data) => (Stream::Stdout, data),
                    Piece::Stderr(data) => (Stream::Stderr, data),
                    Piece::Gap(size) => {
                        gaps.push((output.offset, size));
                        continue;
                    }
                };
                assert_eq!(data.iter().map(|&byte| (stream, byte)).collect::<Written>(), expected);
            }
        }
        gaps
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, cases: 128, ..Config::default() })]

        #[test]
        fn keeps_the_promised_part_and_counts_the_rest(
            writes in writes(), room in 1usize..6000, buffered: bool, step in 1usize..5000,
        ) {
            let mut log = OutputLog::new(if buffered { OutputMode::Buffered } else { OutputMode::Detached }, room);
            let mut written = Written::new();
            for (stream, data) in &writes {
                log.append(*stream, data);
                written.extend(data.iter().map(|&byte| (*stream, byte)));
            }
            prop_assert_eq!(log.length(), written.len() as u64);
            prop_assert!(log.head.bytes.capacity() + log.tail.bytes.capacity() <= room);
            prop_assert!(log.tail.runs.len() <= log.tail.max_runs());
            let gaps = read_all(&log, &written, &mut 0, step);
            if writes.len() < 256 {
                let head = if buffered { room as u64 / 2 } else { 0 };
                let dropped = written.len().saturating_sub(room) as u64;
                prop_assert_eq!(gaps, Vec::from_iter((dropped > 0).then_some((head, dropped))));
            }
        }

        #[test]
        fn a_reader_that_acknowledges_each_sixteenth_loses_nothing_and_is_never_stuck(
            writes in writes(), room in 1usize..6000, step in 1usize..5000,
        ) {
            let mut log = OutputLog::new(OutputMode::Streamed, room);
            let mut written = Written::new();
            let mut offset = 0;
            let mut acknowledged = 0;
            for (stream, data) in &writes {
                let mut data = data.as_slice();
                while !data.is_empty() {
                    if log.free() == 0 {
                        prop_assert_eq!(read_all(&log, &written, &mut offset, step), vec![]);
                        prop_assert!(offset - acknowledged >= (room as u64 / 16).max(1));
                        log.acknowledge(offset);
                        acknowledged = offset;
                    }
                    let (now, rest) = data.split_at(data.len().min(log.free()));
                    data = rest;
                    prop_assert!(!now.is_empty());
                    log.append(*stream, now);
                    written.extend(now.iter().map(|&byte| (*stream, byte)));
                    prop_assert!(log.tail.bytes.len() <= room && log.tail.runs.len() <= log.tail.max_runs() + 1);
                }
            }
            prop_assert_eq!(read_all(&log, &written, &mut offset, step), vec![]);
        }
    }
}

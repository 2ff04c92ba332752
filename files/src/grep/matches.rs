//! Keeps the first matches that fit in a reply, whatever order their files come in.

use crate::Match;
use crate::limits::{ITEM_OVERHEAD, REPLY_BYTES};

#[derive(Debug)]
pub(super) struct Matches {
    /// The matches, sorted by path and line.
    kept: Vec<Match>,
    bytes: usize,
    max_bytes: usize,
    max_count: u64,
    /// The earliest match that did not fit. Nothing after it is kept, so the result has no gap.
    first_dropped: Option<Match>,
}

impl Matches {
    pub(super) fn new(max_count: u64) -> Self {
        Self { kept: Vec::new(), bytes: 0, max_bytes: REPLY_BYTES, max_count, first_dropped: None }
    }

    /// Returns an empty set with the same limits.
    pub(super) fn for_one_file(&self) -> Self {
        Self { max_bytes: self.max_bytes, ..Self::new(self.max_count) }
    }

    /// Returns an empty set for the room that this one leaves.
    pub(super) fn for_the_rest(&self) -> Self {
        let max_count = if self.overflowed() { 0 } else { self.max_count - self.kept.len() as u64 };
        Self { max_bytes: self.max_bytes - self.bytes, ..Self::new(max_count) }
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Match> {
        self.kept.iter_mut()
    }

    pub(super) fn overflowed(&self) -> bool {
        self.first_dropped.is_some()
    }

    /// Adds a match that sorts after all the others.
    pub(super) fn push(&mut self, found: Match) {
        self.bytes += cost(&found);
        self.kept.push(found);
        self.trim();
    }

    /// Adds the matches of one more file.
    pub(super) fn merge(&mut self, file: Self) {
        let Some(first) = file.kept.first().or(file.first_dropped.as_ref()) else {
            return;
        };
        if self.first_dropped.as_ref().is_some_and(|dropped| dropped.path <= first.path) {
            return;
        }
        let position = self.kept.partition_point(|kept| kept.path <= first.path);
        if file.overflowed() {
            self.bytes -= self.kept.drain(position..).map(|later| cost(&later)).sum::<usize>();
            self.first_dropped = file.first_dropped;
        }
        self.bytes += file.bytes;
        self.kept.splice(position..position, file.kept);
        self.trim();
    }

    pub(super) fn into_vec(self) -> Vec<Match> {
        self.kept
    }

    fn trim(&mut self) {
        while (self.bytes > self.max_bytes || self.kept.len() as u64 > self.max_count)
            && let Some(last) = self.kept.pop()
        {
            self.bytes -= cost(&last);
            self.first_dropped = Some(last);
        }
    }
}

fn cost(found: &Match) -> usize {
    found.path.len() + found.text.len() + ITEM_OVERHEAD
}

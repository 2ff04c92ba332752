//! The choices of one case.

/// A mutation that repeats a piece adds no more than this.
const GROWTH_BYTES: usize = 32 << 10;

/// A small seeded generator (SplitMix64), whose sequence no dependency can change.
#[derive(Debug)]
pub struct Rng(u64);

impl Rng {
    pub(crate) fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// A number from 0 to just under `bound`.
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) % bound as u64) as usize
    }

    /// True once in `times`.
    pub fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == 0
    }

    /// One of `items`.
    pub fn pick<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.below(items.len())]
    }

    /// Drops, repeats or swaps up to two of `items`, such as events or members.
    pub fn rearrange<T: Clone>(&mut self, items: &mut Vec<T>) {
        for _ in 0..self.below(3) {
            if items.is_empty() {
                return;
            }
            let (one, other) = (self.below(items.len()), self.below(items.len()));
            match self.below(3) {
                0 => drop(items.remove(one)),
                1 => items.insert(other, items[one].clone()),
                _ => items.swap(one, other),
            }
        }
    }

    /// `sample` with up to three changes to its bytes. `words` mean something to the parser.
    pub fn mutate(&mut self, sample: &[u8], words: &[&str]) -> Vec<u8> {
        let mut bytes = sample.to_vec();
        for _ in 0..self.below(4) {
            let start = self.below(bytes.len() + 1);
            let longest = *self.pick(&[1, 1, 4, 64]);
            let end = bytes.len().min(start + 1 + self.below(longest));
            let (old, word) = (&bytes[start..end], self.pick(words).as_bytes());
            let new = match self.below(16) {
                0 | 1 => Vec::new(),
                2..=4 => old.iter().map(|byte| byte ^ 1 << self.below(8)).collect(),
                5 | 6 => old.iter().map(|_| *self.pick(&[0, 1, 0x7f, 0x80, 0xff])).collect(),
                7 => old.iter().map(|_| self.below(256) as u8).collect(),
                8 | 9 => word.to_vec(),
                10 | 11 => [word, old].concat(),
                12 => [&self.many(word), old].concat(),
                13 => self.many(old),
                14 => bytes[self.below(start + 1)..end].to_vec(),
                _ => {
                    bytes.truncate(start);
                    continue;
                }
            };
            bytes.splice(start..end, new);
        }
        bytes
    }

    /// Like [`Self::mutate`], for a parser that takes only UTF-8.
    pub fn mutate_text(&mut self, sample: &str, words: &[&str]) -> String {
        String::from_utf8_lossy(&self.mutate(sample.as_bytes(), words)).into_owned()
    }

    /// `bytes` as a network might deliver them. No piece is empty.
    pub fn pieces<'a>(&mut self, mut bytes: &'a [u8]) -> Vec<&'a [u8]> {
        let longest = self.pick(&[1, 7, 600]) + bytes.len() / 256;
        let mut pieces = Vec::new();
        while !bytes.is_empty() {
            pieces.extend(bytes.split_off(..bytes.len().min(1 + self.below(longest))));
        }
        pieces
    }

    fn many(&mut self, piece: &[u8]) -> Vec<u8> {
        piece.repeat((*self.pick(&[2, 9, 130, 1500])).min(GROWTH_BYTES / piece.len().max(1)))
    }
}

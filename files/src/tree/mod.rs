//! Whole directories as uncompressed tar streams.

mod destination;
mod directories;
mod links;
mod pack;
mod reader;
mod unpack;

pub use pack::{pack, pack_snapshot};
pub use unpack::{unpack, unpack_snapshot};

/// The unit of a tar. Headers take one, and content is padded to a whole number of them.
const BLOCK_BYTES: usize = 512;
/// How much is moved at a time.
const BUFFER_BYTES: usize = 128 * crate::limits::KIB;

/// One directory of a snapshot.
#[derive(Debug, Clone, Copy)]
pub struct Part<'a> {
    /// Its name in the tar. If it is empty, the whole tar is this directory's contents.
    pub name: &'a str,
    /// Where it is on disk.
    pub dir: &'a std::path::Path,
}

/// What was packed or unpacked.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// How many files, directories and links.
    pub entries: u64,
    /// The files' lengths together.
    pub bytes: u64,
}

impl Totals {
    /// Totals with these fields.
    pub fn new(entries: u64, bytes: u64) -> Self {
        Self { entries, bytes }
    }
}

/// How many bytes fill the last block of content that is `size` long.
fn padding(size: u64) -> usize {
    (size.wrapping_neg() % BLOCK_BYTES as u64) as usize
}

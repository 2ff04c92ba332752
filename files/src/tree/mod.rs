//! Whole directories as uncompressed tar streams.

mod changes;
mod chunks;
mod destination;
mod directories;
mod links;
mod pack;
mod reader;
mod sparse;
mod taken;
mod unpack;
mod writer;

pub use changes::{Changes, Root};
pub use chunks::in_chunks;
pub use pack::{Contents, pack, pack_snapshot};
pub use sparse::Holes;
pub use unpack::{unpack, unpack_snapshot};

/// The unit of a tar. Headers take one, and content is padded to a whole number of them.
const BLOCK_BYTES: usize = 512;
/// How much is moved at a time.
const BUFFER_BYTES: usize = 128 * crate::limits::KIB;
/// The longest name in a snapshot. With its NUL and a final slash, it fits in a long-name record.
const SNAPSHOT_PATH_BYTES: usize = crate::limits::TAR_RECORD_BYTES as usize - 2;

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
    /// The number of files, directories and links.
    pub entries: u64,
    /// The total length of the files.
    pub bytes: u64,
}

impl Totals {
    /// Makes totals with these fields.
    pub fn new(entries: u64, bytes: u64) -> Self {
        Self { entries, bytes }
    }
}

/// The room that a snapshot's files took on their disk, and so will need when it is restored.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Footprint {
    /// The number of files, directories and symbolic links. The further names of a file are not counted.
    pub inodes: u64,
    /// The total size of their blocks.
    pub bytes: u64,
}

impl Footprint {
    fn add(&mut self, stat: &rustix::fs::Stat) {
        self.inodes += 1;
        self.bytes += stat.st_blocks as u64 * 512;
    }
}

/// Returns how many bytes fill the last block of content that is `size` long.
fn padding(size: u64) -> usize {
    (size.wrapping_neg() % BLOCK_BYTES as u64) as usize
}

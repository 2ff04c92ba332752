//! Recognising the further names of a file that has been packed.
//!
//! A tree can have millions of such files, so each takes only about 60 bytes here.

use std::collections::HashMap;

use rustix::fs::Stat;

/// An entry of the map, with its share of the map's spare capacity.
const ENTRY_BYTES: usize = 40;

#[derive(Default)]
pub(super) struct HardLinks {
    by_inode: HashMap<u64, FirstName>,
    /// Directories and names, each followed by a NUL. Neighbours share one copy of their directory.
    text: Vec<u8>,
    latest_directory: usize,
}

/// Both parts of the name are offsets into the text.
struct FirstName {
    directory: u32,
    name: u32,
    /// The time of its last change, which tells it from a later file that got its inode.
    changed: i64,
}

impl HardLinks {
    /// Returns the name under which this file was packed before, if it was.
    pub(super) fn earlier_name(&self, stat: &Stat) -> Option<Vec<u8>> {
        let first = self.by_inode.get(&stat.st_ino).filter(|first| first.changed == changed(stat))?;
        Some([self.text_at(first.directory as usize), self.text_at(first.name as usize)].concat())
    }

    /// Notes that the file was packed as `path`, if it has other names.
    pub(super) fn remember(&mut self, path: &[u8], stat: &Stat) {
        if stat.st_nlink <= 1 {
            return;
        }
        let (directory, name) = path.split_at(memchr::memrchr(b'/', path).map_or(0, |slash| slash + 1));
        if self.text.is_empty() || self.text_at(self.latest_directory) != directory {
            self.latest_directory = self.add_text(directory);
        }
        let first = FirstName {
            directory: self.latest_directory as u32,
            name: self.add_text(name) as u32,
            changed: changed(stat),
        };
        self.by_inode.insert(stat.st_ino, first);
    }

    pub(super) fn memory(&self) -> usize {
        self.by_inode.len() * ENTRY_BYTES + self.text.len()
    }

    fn add_text(&mut self, text: &[u8]) -> usize {
        let offset = self.text.len();
        self.text.extend_from_slice(text);
        self.text.push(0);
        offset
    }

    fn text_at(&self, offset: usize) -> &[u8] {
        let rest = &self.text[offset..];
        &rest[..memchr::memchr(0, rest).unwrap_or(rest.len())]
    }
}

/// Returns the time of the inode's last change, in nanoseconds.
fn changed(stat: &Stat) -> i64 {
    stat.st_ctime.wrapping_mul(1_000_000_000).wrapping_add(stat.st_ctime_nsec as i64)
}

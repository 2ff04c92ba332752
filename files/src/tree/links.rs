//! Recognising the further names of a file that has been packed.

use std::collections::HashMap;

use rustix::fs::Stat;

use crate::limits::{ITEM_OVERHEAD, MIB};

/// Beyond this, further names of a file are packed as copies.
const MEMORY_BYTES: usize = 16 * MIB;

#[derive(Default)]
pub(super) struct HardLinks {
    first_names: HashMap<Identity, Vec<u8>>,
    bytes: usize,
}

/// The times tell a file from a later one that got its inode.
type Identity = (u64, i64, u64);

impl HardLinks {
    /// The name under which this file was packed before, if it was.
    pub(super) fn earlier_name(&mut self, name: &[u8], stat: &Stat) -> Option<Vec<u8>> {
        if stat.st_nlink <= 1 {
            return None;
        }
        let identity = (stat.st_ino, stat.st_ctime, stat.st_ctime_nsec);
        let earlier = self.first_names.get(&identity).cloned();
        if earlier.is_none() && self.bytes < MEMORY_BYTES {
            self.bytes += name.len() + ITEM_OVERHEAD;
            self.first_names.insert(identity, name.to_vec());
        }
        earlier
    }
}

//! The resources that one sandbox may use.

use berth_proto::v1;
use serde::{Deserialize, Serialize};

/// A sandbox's limits. In a client's request, a field that is 0 stands for the template's limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Limits {
    pub(crate) memory: u64,
    pub(crate) cpus: f64,
    pub(crate) pids: u32,
    pub(crate) disk: u64,
}

impl From<v1::Limits> for Limits {
    fn from(limits: v1::Limits) -> Self {
        Self { memory: limits.memory_bytes, cpus: limits.cpus, pids: limits.pids, disk: limits.disk_bytes }
    }
}

impl From<Limits> for v1::Limits {
    fn from(Limits { memory, cpus, pids, disk }: Limits) -> Self {
        Self { memory_bytes: memory, cpus, pids, disk_bytes: disk }
    }
}

/// The largest snapshot of a disk of this size. Headers and padding can double the size of small files.
pub(crate) fn snapshot_bytes(disk: u64) -> u64 {
    2 * disk + (64 << 20)
}

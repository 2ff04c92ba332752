//! How much room a disk has, and the levels at which the service stops filling it.

use std::{io, path::Path};

/// The most that the service holds in reserve on the disk of its data folder.
pub(crate) const LARGEST_BALLAST: u64 = 32 << 20;

/// The room on one file system, in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Disk {
    pub(crate) free: u64,
    pub(crate) size: u64,
}

impl Disk {
    /// Measures the file system that holds `path`, or would hold it. Some network file systems report no
    /// size.
    pub(crate) fn of(path: &Path) -> Option<Self> {
        let path = std::path::absolute(path).ok()?;
        let statistics = path.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok())?;
        // Blocks that are reserved for root count as neither used nor free, as in `df`.
        let used = statistics.f_blocks.saturating_sub(statistics.f_bfree).saturating_mul(statistics.f_frsize);
        let free = statistics.f_bavail.saturating_mul(statistics.f_frsize);
        (statistics.f_blocks > 0).then_some(Self { free, size: used.saturating_add(free) })
    }
}

/// How short of room a disk is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Pressure {
    None,
    /// Everything still works.
    Low,
    /// Snapshots and new sandboxes are refused.
    NoGrowth,
    /// Only reading, and what frees room, still work.
    Full,
}

impl Disk {
    pub(crate) fn pressure(self) -> Pressure {
        let levels = [Pressure::Full, Pressure::NoGrowth, Pressure::Low];
        levels.into_iter().find(|&level| self.free < self.threshold(level)).unwrap_or(Pressure::None)
    }

    /// The free room below which `level` begins.
    pub(crate) fn threshold(self, level: Pressure) -> u64 {
        match level {
            Pressure::None => self.size,
            Pressure::Low => (self.size / 10).min(10 << 30).max(2 * self.threshold(Pressure::NoGrowth)),
            Pressure::NoGrowth => (self.size / 20).min(1 << 30).max(3 * self.ballast()),
            // Giving up the whole ballast must not let other calls in again.
            Pressure::Full => 2 * self.ballast(),
        }
    }

    pub(crate) fn ballast(self) -> u64 {
        (self.size / 16).min(LARGEST_BALLAST)
    }
}

pub(crate) fn is_disk_full(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

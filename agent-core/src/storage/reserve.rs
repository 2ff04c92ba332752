//! Room that the agent service sets aside on the disk of its SQLite file.
//!
//! To delete a row, SQLite must first write to its log. So a file beside the database holds some
//! blocks, and gives them up when the disk has no others.

use std::{
    fs::{self, OpenOptions},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use rustix::fs::{FallocateFlags, fallocate, statvfs};
use sqlx::query_scalar;

use super::Database;
use crate::Result;

const LARGEST_RESERVE: u64 = 64 << 20;

pub(super) struct Reserve {
    file: PathBuf,
    folder: PathBuf,
}

struct Disk {
    total: u64,
    free: u64,
}

impl Disk {
    fn reserve_bytes(&self) -> u64 {
        LARGEST_RESERVE.min(self.total / 8)
    }
}

impl Reserve {
    pub(super) fn beside(database: &Path) -> Self {
        let database = std::path::absolute(database).unwrap_or_else(|_| database.into());
        let folder = database.parent().unwrap_or(&database).into();
        let mut file = database.into_os_string();
        file.push(".reserve");
        Self { file: file.into(), folder }
    }

    /// Some network file systems report no size, and then nothing is known of their room.
    fn disk(&self) -> Option<Disk> {
        let found = statvfs(&self.folder).ok().filter(|found| found.f_blocks > 0)?;
        Some(Disk { total: found.f_blocks * found.f_frsize, free: found.f_bavail * found.f_frsize })
    }

    pub(super) fn free_bytes(&self) -> u64 {
        self.disk().map_or(u64::MAX, |disk| disk.free)
    }

    fn held_bytes(&self) -> u64 {
        fs::metadata(&self.file).map_or(0, |found| found.len())
    }

    /// Makes room for a write of about `bytes`. It keeps what it can, since another program may take what it frees.
    pub(super) fn release(&self, bytes: u64) {
        let Some(disk) = self.disk() else { return };
        let step = disk.reserve_bytes() / 8;
        if disk.free < bytes + step
            && let Ok(file) = OpenOptions::new().write(true).open(&self.file)
        {
            let _ = file.set_len(self.held_bytes().saturating_sub(bytes + 2 * step));
        }
    }

    fn fill(&self, bytes: u64) -> std::io::Result<()> {
        let file =
            OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(&self.file)?;
        Ok(fallocate(&file, FallocateFlags::empty(), 0, bytes)?)
    }
}

impl Database {
    /// The size of the SQLite file's disk.
    pub(crate) fn disk_bytes(&self) -> Option<u64> {
        Some(self.reserve.as_ref()?.disk()?.total)
    }

    /// Call it before a write of about `bytes` that must work on a full disk.
    pub(crate) fn make_room(&self, bytes: u64) {
        if let Some(reserve) = &self.reserve {
            reserve.release(bytes);
        }
    }

    /// Whether the disk has room for new data, after the reserve. It also fills the reserve when it can.
    pub(crate) async fn has_room(&self) -> Result<bool> {
        let (Some(reserve), Some(pool)) = (&self.reserve, self.pool.as_sqlite()) else { return Ok(true) };
        let Some(disk) = reserve.disk() else { return Ok(true) };
        let wanted = disk.reserve_bytes();
        let missing = wanted.saturating_sub(reserve.held_bytes());
        if disk.free >= wanted + missing {
            // A file system that cannot allocate blocks has only the margin that is checked here.
            if missing > 0 {
                let _ = reserve.fill(wanted);
            }
            return Ok(true);
        }
        let select = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size";
        let reusable: i64 = self.checked(query_scalar(select).fetch_one(pool)).await?;
        Ok(disk.free >= wanted / 4 && disk.free + reusable as u64 >= wanted + missing)
    }
}

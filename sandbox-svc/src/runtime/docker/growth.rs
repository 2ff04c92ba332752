//! Keeps the disks from growing past the host's free room.
//!
//! A disk's image is sparse, so its file system believes that it has room which the host may lack. A write would
//! then be accepted, and fail later with an I/O error. So ext4 is told to hold back the blocks that the host could
//! not store, and a command gets "No space left on device" in time.

use std::{
    collections::HashSet,
    ffi::OsStr,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use rustix::fs::StatVfs;

use super::{
    disk::{BLOCK, RESERVED_PERCENT, mount_disk},
    loop_device,
    pool::Pool,
};

/// By default ext4 holds back this many blocks for its own needs, or a fiftieth of a small disk.
const KERNEL_RESERVE: u64 = 4096;

/// A disk that is mounted.
struct Mounted {
    /// How full it was when it was opened.
    room: StatVfs,
    /// The folder in which the kernel has the file system's settings and counters.
    settings: PathBuf,
    /// While this is open, the device's name cannot pass to another disk.
    _device: File,
}

impl Mounted {
    /// It is `None` for a disk whose sandbox has just stopped.
    fn open(name: &OsStr, image: &Path) -> Option<Self> {
        let settings = Some(Path::new("/sys/fs/ext4").join(name)).filter(|folder| folder.exists())?;
        let device = loop_device::open_if_of(name, image)?;
        let room = rustix::fs::fstatvfs(&mount_disk(&device).ok()?.root).ok()?;
        Some(Self { room, settings, _device: device })
    }

    fn read(&self, name: &str) -> u64 {
        fs::read_to_string(self.settings.join(name))
            .ok()
            .and_then(|text| text.trim().parse().ok())
            .unwrap_or(0)
    }

    /// Leaves commands no more than this many blocks, counted from when the disk was opened.
    fn leave(&self, blocks: u64, may_have_gvisor: bool) -> io::Result<()> {
        let room = &self.room;
        // gVisor makes every write as the host's root, so its commands can use the guest's blocks too.
        let for_the_guest = if may_have_gvisor { 0 } else { room.f_blocks * RESERVED_PERCENT / 100 };
        let too_many = room.f_bfree.saturating_sub(for_the_guest).saturating_sub(blocks);
        let held_back = too_many.max(KERNEL_RESERVE.min(room.f_blocks / 50));
        fs::write(self.settings.join("reserved_clusters"), held_back.to_string())
    }
}

/// Lets the pool's disks take only as much more from the host as `spare_bytes` returns.
///
/// Commands write on meanwhile. So the disks are measured first, then the data on its way, and the host last.
/// In that order, data that moves on is counted twice rather than not at all.
pub(super) fn limit(pool: &Pool, may_have_gvisor: bool, spare_bytes: impl FnOnce() -> u64) -> io::Result<()> {
    let images: HashSet<PathBuf> = pool.units()?.iter().map(|unit| pool.disk_of(unit)).collect();
    let folder = pool.disk_of("");
    let mut disks = Vec::new();
    for (name, image) in loop_device::attached() {
        let image = folder.with_file_name(image);
        if images.contains(&image) {
            disks.extend(Mounted::open(&name, &image));
        }
    }
    // These blocks have been accepted from commands, and have not reached the host yet.
    let unwritten: Vec<u64> = disks.iter().map(|disk| disk.read("delayed_allocation_blocks")).collect();
    let spare_blocks = (spare_bytes() / BLOCK).saturating_sub(unwritten.iter().sum());
    let writers = unwritten.iter().filter(|&&blocks| blocks > 0).count().max(1) as u64;
    for disk in disks {
        // This fails for a disk whose sandbox has just stopped.
        let _ = disk.leave(spare_blocks / writers, may_have_gvisor);
    }
    Ok(())
}

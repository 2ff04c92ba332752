//! Copies a disk as it is at one instant, while its sandbox runs on.

use std::{
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::Path,
    sync::Arc,
};

use berth_proto::sandbox::{DURABLE_FOLDERS, LEDGER_FILE, SEEDED_FILE, UPPER_FOLDER};
use tracing::info;

use super::{
    disk::{self, mount_disk},
    loop_device,
    mounts::ensure_folder,
    pool::{Pool, names_in},
    watchdog::{FITHAW, Watchdog},
};
use crate::runtime::{DiskCopy, shared_disks::link};

const FIFREEZE: u32 = 0xC004_5877;
const EXT4_IOC_CHECKPOINT: u32 = 0x4004_662B;

pub(super) fn capture(pool: &Pool, unit: &str) -> io::Result<DiskCopy> {
    thaw_abandoned(pool)?;
    let path = pool.disk_of(unit);
    let image = File::open(&path)?;
    let device = loop_device::share(&path)?;
    let disk = mount_disk(&device)?;
    // Commands go on writing during a sync, and wait during a freeze, which then has little left to write.
    rustix::fs::syncfs(&disk.root)?;
    let copy = match clone_if_quiet(pool, &image, &device, &disk.root) {
        Ok(Some(copy)) => copy,
        Ok(None) | Err(_) => clone_frozen(pool, unit, &image, &disk.root)?,
    };
    let used_bytes = remove_private_files(&copy)?;
    Ok(DiskCopy { image: Arc::new(copy), used_bytes })
}

/// Clones a disk that has just been synced, and returns the clone if nothing has changed on the disk meanwhile. That
/// saves a freeze, which takes tens of milliseconds however little there is to write. It fails before Linux 5.13.
fn clone_if_quiet(pool: &Pool, image: &File, device: &File, root: &File) -> io::Result<Option<File>> {
    // With an empty journal, the clone has nothing to replay when it is mounted.
    request(root, EXT4_IOC_CHECKPOINT)?;
    let before = loop_device::changed_sectors(device)?;
    let copy = pool.clone_of(image)?;
    rustix::fs::syncfs(root)?;
    Ok((loop_device::changed_sectors(device)? == before).then_some(copy))
}

fn clone_frozen(pool: &Pool, unit: &str, image: &File, root: &File) -> io::Result<File> {
    // The marker is locked from before it has a name, so one that is not locked has lost its service.
    let marker = pool.frozen().join(unit);
    let marker_lock = pool.new_file()?;
    marker_lock.lock()?;
    link(&marker_lock, &marker)?;
    let watchdog = Watchdog::start(root)?;
    let copy = request(root, FIFREEZE).and_then(|()| pool.clone_of(image));
    thaw(root)?;
    drop(watchdog);
    fs::remove_file(marker)?;
    copy
}

/// Thaws the disks that a service had frozen when it was killed together with its watchdog.
pub(super) fn thaw_abandoned(pool: &Pool) -> io::Result<()> {
    for unit in names_in(&pool.frozen())? {
        let path = pool.frozen().join(&unit);
        let Ok(marker) = File::open(&path) else { continue };
        if marker.try_lock().is_err() || marker.metadata()?.nlink() == 0 {
            continue;
        }
        if let Some(device) = loop_device::find(&pool.disk_of(&unit)) {
            info!(unit, "thawing a disk that was left frozen");
            thaw(&mount_disk(&device)?.root)?;
        }
        fs::remove_file(path)?;
    }
    Ok(())
}

fn thaw(root: &File) -> io::Result<()> {
    match request(root, FITHAW) {
        // The disk is not frozen.
        Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) => Ok(()),
        thawed => thawed,
    }
}

fn request(root: &File, request: u32) -> io::Result<()> {
    let no_flags = 0u32;
    // SAFETY: each request reads at most this one number.
    loop_device::checked(unsafe { libc::ioctl(root.as_raw_fd(), request as _, &raw const no_flags) })
        .map(drop)
}

/// Leaves only what belongs in a snapshot, and returns the room that this takes. The owner, the used ids, unread
/// output and temporary files are the original's alone.
fn remove_private_files(image: &File) -> io::Result<u64> {
    let disk = mount_disk(&loop_device::attach_new(image)?)?;
    disk.as_root(|| {
        let is_kept = |name: &str| {
            name == "lost+found"
                || Path::new(UPPER_FOLDER).starts_with(name)
                || DURABLE_FOLDERS.iter().any(|(part, _)| *part == name)
        };
        for entry in fs::read_dir("/")? {
            let entry = entry?;
            if !entry.file_name().to_str().is_some_and(is_kept) {
                berth_files::disk::delete(&entry.path()).map_err(io::Error::other)?;
            }
        }
        disk::parts().try_for_each(|part| ensure_folder(Path::new(part)))?;
        // These tell the next guest that the folders have their owners and their content already. They share an
        // inode, since a full disk has no more than the original's guest used.
        File::create_new(LEDGER_FILE)?;
        fs::hard_link(LEDGER_FILE, SEEDED_FILE)
    })?;
    rustix::fs::syncfs(&disk.root)?;
    let room = rustix::fs::fstatvfs(&disk.root)?;
    Ok((room.f_blocks - room.f_bfree) * room.f_frsize)
}

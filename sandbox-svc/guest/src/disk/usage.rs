//! How much the durable folders hold.

use std::{collections::HashSet, fs, os::unix::fs::MetadataExt};

use berth_proto::sandbox::{DURABLE_FOLDERS, USER_ID, WORKSPACE};
use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, openat, statat, statvfs};

use crate::{supervisor::descendants, user::set_file_ids};

/// What an inode itself takes, so that empty files count.
const INODE_BYTES: u64 = 256;
/// Each level holds a descriptor and a buffer. Whatever is deeper counts as too much.
const MAX_DEPTH: usize = 4096;
const TOO_MUCH: u64 = 1 << 50;

/// Counts blocks, not lengths, so sparse files count little and preallocated ones in full.
pub(super) fn measure() -> u64 {
    let mut linked = HashSet::new();
    DURABLE_FOLDERS.iter().map(|(_, folder)| tree(folder, &mut linked)).sum::<u64>() + deleted_but_open()
}

fn tree(root: &str, linked: &mut HashSet<u64>) -> u64 {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut open = Vec::from_iter(openat(CWD, root, flags, Mode::empty()).and_then(Dir::new));
    let mut total = 0;
    while let Some(folder) = open.last_mut() {
        let (Some(Ok(entry)), Ok(parent)) = (folder.next(), folder.fd()) else {
            open.pop();
            continue;
        };
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        let Ok(stat) = statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) else { continue };
        let is_folder = FileType::from_raw_mode(stat.st_mode).is_dir();
        if is_folder || stat.st_nlink <= 1 || linked.insert(stat.st_ino) {
            total += stat.st_blocks as u64 * 512 + INODE_BYTES;
        }
        if is_folder {
            let child = openat(parent, name, flags, Mode::empty()).and_then(Dir::new);
            open.extend(child);
            if open.len() > MAX_DEPTH {
                return TOO_MUCH;
            }
        }
    }
    total
}

/// Files with no name still take space. Uploads under way are among them.
fn deleted_but_open() -> u64 {
    let devices: Vec<u64> =
        DURABLE_FOLDERS.iter().filter_map(|(_, folder)| Some(fs::metadata(folder).ok()?.dev())).collect();
    let (mut seen, mut total) = (HashSet::new(), 0);
    // Without CAP_SYS_PTRACE, only the user may look at the user's descriptors.
    set_file_ids(USER_ID);
    for pid in descendants::pids() {
        let descriptors =
            fs::read_dir(format!("/proc/{}/fd", pid.as_raw_pid())).into_iter().flatten().flatten();
        for file in descriptors.filter_map(|descriptor| fs::metadata(descriptor.path()).ok()) {
            if file.nlink() == 0 && devices.contains(&file.dev()) && seen.insert(file.ino()) {
                total += file.blocks() * 512;
            }
        }
    }
    set_file_ids(0);
    total
}

/// How much the whole file system has grown: a cheap upper bound on what this sandbox has added.
pub(super) struct Growth {
    last: u64,
    risen: u64,
}

impl Growth {
    pub(super) fn new() -> Self {
        Self { last: file_system_used(), risen: 0 }
    }

    pub(super) fn reset(&mut self) {
        *self = Self::new();
    }

    pub(super) fn since_reset(&mut self) -> u64 {
        let now = file_system_used();
        self.risen += now.saturating_sub(self.last);
        self.last = now;
        self.risen
    }
}

fn file_system_used() -> u64 {
    statvfs(WORKSPACE).map_or(0, |system| {
        system.f_blocks.saturating_sub(system.f_bfree) * system.f_frsize
            + system.f_files.saturating_sub(system.f_ffree) * INODE_BYTES
    })
}

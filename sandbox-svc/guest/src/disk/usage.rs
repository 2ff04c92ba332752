//! Measures how much the sandbox has written.

use std::{collections::HashSet, fs, os::unix::fs::MetadataExt, path::Path, time::SystemTime};

use berth_files::tree::Footprint;
use berth_proto::sandbox::{DURABLE_FOLDERS, PRIVATE_FOLDER, WORKSPACE};
use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, Stat, openat, statat, statvfs};

use crate::{
    gvisor,
    supervisor::descendants,
    user::{self, act_as},
};

/// Each inode is counted as this many bytes, so that empty files count too.
pub(super) const INODE_BYTES: u64 = 256;
/// Each level of the walk holds a descriptor and a buffer, so a deeper tree counts as over any limit.
const MAX_DEPTH: usize = 4096;
const TOO_MUCH: u64 = 1 << 50;

/// This file is made when a sandbox with a writable root first starts. Files that have changed since then
/// count as written by the sandbox.
const FIRST_START_MARKER: &str = "/.berth/born";
const IN_MEMORY: [&str; 8] = ["proc", "sysfs", "tmpfs", "devtmpfs", "devpts", "mqueue", "cgroup", "cgroup2"];

/// The places on disk that a command may be able to write.
pub(super) struct WritableMounts {
    /// Mounts that began with the image's content, such as a writable root.
    from_image: Vec<String>,
    /// The time of the first start, in seconds and nanoseconds.
    first_start: (i64, u64),
}

impl WritableMounts {
    pub(super) fn find(root: bool) -> Self {
        if root {
            let _ = fs::File::create_new(FIRST_START_MARKER);
        }
        let marked_at = fs::metadata(FIRST_START_MARKER).and_then(|marker| marker.modified());
        let first_start = marked_at.unwrap_or_else(|_| SystemTime::now());
        let since_epoch = first_start.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
        Self {
            from_image: other_writable(&mounts),
            first_start: (since_epoch.as_secs() as i64, since_epoch.subsec_nanos().into()),
        }
    }

    /// Counts blocks, not lengths, so sparse files count little and preallocated ones in full.
    pub(super) fn measure(&self) -> u64 {
        let mut linked = HashSet::new();
        let durable: u64 =
            DURABLE_FOLDERS.iter().map(|(_, folder)| tree_bytes(folder, &mut linked, |_| true)).sum();
        let is_new = |stat: &Stat| (stat.st_ctime, stat.st_ctime_nsec) >= self.first_start;
        let others: u64 = self.from_image.iter().map(|folder| tree_bytes(folder, &mut linked, is_new)).sum();
        durable + others + deleted_but_open(&self.from_image)
    }
}

fn other_writable(mounts: &str) -> Vec<String> {
    let is_ours =
        |folder: &str| folder == PRIVATE_FOLDER || DURABLE_FOLDERS.iter().any(|(_, ours)| folder == *ours);
    let writable = mounts.lines().filter_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, folder, kind, options, ..] if options.starts_with("rw") && !IN_MEMORY.contains(&kind) => {
            Some(folder.replace("\\040", " "))
        }
        _ => None,
    });
    writable.filter(|folder| !is_ours(folder)).collect()
}

/// Adds up the entries below `root` for which `counts` is true, without leaving the file system of `root`.
fn tree_bytes(root: &str, linked: &mut HashSet<(u64, u64)>, counts: impl Fn(&Stat) -> bool) -> u64 {
    let Ok(top) = rustix::fs::stat(root) else { return 0 };
    if !FileType::from_raw_mode(top.st_mode).is_dir() {
        return top.st_blocks as u64 * 512;
    }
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
        if is_folder && stat.st_dev != top.st_dev {
            continue;
        }
        if counts(&stat) && (is_folder || stat.st_nlink <= 1 || linked.insert((stat.st_dev, stat.st_ino))) {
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

/// Adds up the files that are open but have no name, such as uploads under way. They still take space.
fn deleted_but_open(others: &[String]) -> u64 {
    let folders = DURABLE_FOLDERS.iter().map(|(_, folder)| *folder).chain(others.iter().map(String::as_str));
    let devices: Vec<u64> = folders.filter_map(|folder| Some(fs::metadata(folder).ok()?.dev())).collect();
    let mut seen = HashSet::new();
    let mut total = 0;
    // Without CAP_SYS_PTRACE, only the user may look at the user's descriptors.
    act_as(user::id());
    for pid in descendants::pids() {
        let descriptors =
            fs::read_dir(format!("/proc/{}/fd", pid.as_raw_pid())).into_iter().flatten().flatten();
        for path in descriptors.map(|descriptor| descriptor.path()) {
            let Ok(file) = fs::metadata(&path) else { continue };
            if devices.contains(&file.dev())
                && has_no_name(&path, &file)
                && seen.insert((file.dev(), file.ino()))
            {
                total += file.blocks() * 512;
            }
        }
    }
    act_as(0);
    total
}

/// gVisor goes on counting the link of a file that has been deleted, but says so in the descriptor's path.
fn has_no_name(descriptor: &Path, file: &fs::Metadata) -> bool {
    let says_deleted =
        || fs::read_link(descriptor).is_ok_and(|path| path.to_string_lossy().ends_with(" (deleted)"));
    file.nlink() == 0 || (gvisor::is_kernel() && file.nlink() == 1 && says_deleted())
}

/// Tracks how much the whole file system has grown, which is a cheap upper bound on what this sandbox added.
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

pub(super) fn file_system_used() -> u64 {
    statvfs(WORKSPACE).map_or(0, |system| {
        system.f_blocks.saturating_sub(system.f_bfree) * system.f_frsize
            + system.f_files.saturating_sub(system.f_ffree) * INODE_BYTES
    })
}

/// Returns how much a sandbox with a file system of its own can still write. It is 0 if no inode is left.
pub(super) fn room() -> u64 {
    statvfs(WORKSPACE)
        .map_or(0, |system| if system.f_favail == 0 { 0 } else { system.f_bavail * system.f_frsize })
}

/// Returns whether files with this footprint would fit in the sandbox's own file system if it were empty.
pub(super) fn could_hold(footprint: Footprint) -> bool {
    statvfs(WORKSPACE).is_ok_and(|system| {
        let capacity = (system.f_blocks - system.f_bfree + system.f_bavail) * system.f_frsize;
        footprint.bytes <= capacity.saturating_sub(ledger_bytes()) && footprint.inodes <= system.f_files
    })
}

fn ledger_bytes() -> u64 {
    fs::metadata(format!("{PRIVATE_FOLDER}/ledger")).map_or(0, |ledger| ledger.blocks() * 512)
}

/// Returns how much a sandbox with a file system of its own has written.
pub(super) fn taken() -> u64 {
    let used = statvfs(WORKSPACE).map_or(0, |system| (system.f_blocks - system.f_bfree) * system.f_frsize);
    used.saturating_sub(ledger_bytes())
}

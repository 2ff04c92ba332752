//! Measures how much the sandbox has written.

use std::{
    collections::HashSet,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use berth_files::tree::Footprint;
use berth_proto::sandbox::{
    DURABLE_FOLDERS, E2B_HOME, GuestSettings, PRIVATE_FOLDER, RootFiles, TMP, VAR_TMP, WORKSPACE,
};
use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, Stat, openat, statat, statvfs};

use crate::{gvisor, root::FIRST_START_MARKER, supervisor::descendants, user};

/// Each inode is counted as this many bytes, so that empty files count too.
pub(super) const INODE_BYTES: u64 = 256;
/// Each level of the walk holds a descriptor and a buffer, so a deeper tree counts as over any limit.
const MAX_DEPTH: usize = 4096;
const TOO_MUCH: u64 = 1 << 50;

const IN_MEMORY: [&str; 8] = ["proc", "sysfs", "tmpfs", "devtmpfs", "devpts", "mqueue", "cgroup", "cgroup2"];

/// The places on disk that a command may be able to write.
pub(super) struct WritableMounts {
    /// Whether all of them are on one file system, which holds nothing else.
    is_one_disk: bool,
    /// Mounts that began empty.
    own: Vec<&'static str>,
    /// Mounts that began with the image's content, such as a writable root.
    from_image: Vec<String>,
    /// The time of the first start, in seconds and nanoseconds.
    first_start: (i64, u64),
}

impl WritableMounts {
    pub(super) fn find(settings: &GuestSettings) -> Self {
        let marked_at = fs::metadata(FIRST_START_MARKER).and_then(|marker| marker.modified());
        let first_start = marked_at.unwrap_or_else(|_| SystemTime::now());
        let since_epoch = first_start.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let mounts = other_mounts();
        let mut from_image = [mounts.writable, mounts.files].concat();
        let temporary =
            [TMP, VAR_TMP].into_iter().filter(|folder| from_image.iter().any(|other| other == folder));
        let own: Vec<_> = DURABLE_FOLDERS.iter().map(|(_, folder)| *folder).chain(temporary).collect();
        let is_second_home = |folder: &str| settings.e2b_user && folder == E2B_HOME;
        from_image.retain(|folder| !own.contains(&folder.as_str()) && !is_second_home(folder));
        Self {
            is_one_disk: settings.root_files == RootFiles::OnDisk,
            own,
            from_image,
            first_start: (since_epoch.as_secs() as i64, since_epoch.subsec_nanos().into()),
        }
    }

    /// Counts blocks, not lengths, so sparse files count little and preallocated ones in full.
    pub(super) fn measure(&self) -> u64 {
        if self.is_one_disk {
            return taken();
        }
        let mut linked = HashSet::new();
        let own: u64 = self.own.iter().map(|folder| tree_bytes(folder, &mut linked, |_| true)).sum();
        let is_new = |stat: &Stat| (stat.st_ctime, stat.st_ctime_nsec) >= self.first_start;
        let others: u64 = self.from_image.iter().map(|folder| tree_bytes(folder, &mut linked, is_new)).sum();
        own + others
            + deleted_but_open(self.own.iter().copied().chain(self.from_image.iter().map(String::as_str)))
    }
}

/// The mount points other than those of the durable folders and the private storage.
pub(crate) struct OtherMounts {
    /// The folders on a disk that can be written, which may include the root.
    pub(crate) writable: Vec<String>,
    /// The rest, other than the root. They are read-only, in memory, or single files that the engine provides.
    pub(crate) unwritable: Vec<PathBuf>,
    /// The single files among those that can be written.
    files: Vec<String>,
}

pub(crate) fn other_mounts() -> OtherMounts {
    let mut found = OtherMounts { writable: Vec::new(), unwritable: Vec::new(), files: Vec::new() };
    for line in fs::read_to_string("/proc/self/mounts").unwrap_or_default().lines() {
        let [_, folder, kind, options, ..] = line.split(' ').collect::<Vec<_>>()[..] else { continue };
        let folder = folder.replace("\\040", " ");
        if folder == PRIVATE_FOLDER || DURABLE_FOLDERS.iter().any(|(_, ours)| folder == *ours) {
            continue;
        }
        let is_writable = options.starts_with("rw") && !IN_MEMORY.contains(&kind);
        if is_writable && Path::new(&folder).is_dir() {
            found.writable.push(folder);
        } else if folder != "/" {
            found.files.extend(is_writable.then(|| folder.clone()));
            found.unwritable.push(folder.into());
        }
    }
    found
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
fn deleted_but_open<'a>(folders: impl Iterator<Item = &'a str>) -> u64 {
    let devices: Vec<u64> = folders.filter_map(|folder| Some(fs::metadata(folder).ok()?.dev())).collect();
    let mut seen = HashSet::new();
    let mut total = 0;
    for pid in descendants::pids() {
        // Without CAP_SYS_PTRACE, only its own user may look at a process's descriptors.
        let Ok(owner) = fs::metadata(format!("/proc/{}", pid.as_raw_pid())) else { continue };
        if pid.is_init() {
            user::act_as(user::own());
        } else {
            user::act_with(owner.uid(), owner.gid(), &[]);
        }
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
    user::act_as_root();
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

/// Returns whether far more of the sandbox's own file system is free than commands may use.
pub(super) fn has_unusable_room() -> bool {
    statvfs(WORKSPACE)
        .is_ok_and(|system| system.f_bfree.saturating_sub(system.f_bavail) > system.f_blocks / 10)
}

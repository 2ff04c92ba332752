//! The folder that holds an instance's disks, on a file system whose files can share blocks.
//!
//! If the host's file system can do that, the folder is on it. Otherwise it is on an XFS file system in a sparse
//! image. That is mounted at no path, and lasts as long as the service or any sandbox's disk uses it.

use std::{
    fs::{self, DirBuilder, File, OpenOptions},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{DirBuilderExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use rustix::fs::{FallocateFlags, OFlags, fallocate, ioctl_ficlone};
use tracing::warn;

use super::{loop_device, mounts::Detached};
use crate::{host::Disk, lock, runtime::shared_disks::give_name};

/// Each name carries its layout's version.
const IMAGE: &str = "pool.v1.xfs";
const PLAIN_FOLDER: &str = "pool.v1";
const UNITS: &str = "units";
const SNAPSHOTS: &str = "snapshots";
const FROZEN: &str = "frozen";

/// `scripts/make-empty-pool` makes this, and decides the three figures below.
static EMPTY_POOL: &[u8] = include_bytes!("empty-pool.tar.zst");
const BLOCK_BYTES: u64 = 4096;
const GROUP_BYTES: u64 = 64 << 30;
/// The journal is within this much of the start of the second group.
const JOURNAL_END: u64 = 65 << 20;
/// This is just below the largest file that ext4 can hold.
const LARGEST_IMAGE: u64 = 255 * GROUP_BYTES;
const XFS_IOC_FSGROWFSDATA: u32 = 0x4010_586E;

pub(super) struct Pool {
    root: PathBuf,
    pub(super) shares_blocks: bool,
    mount: Option<Detached>,
}

impl Pool {
    fn at(root: PathBuf, mount: Option<Detached>) -> io::Result<Self> {
        [UNITS, SNAPSHOTS, FROZEN].iter().try_for_each(|name| make_folder(&root.join(name)))?;
        Ok(Self { shares_blocks: mount.is_some() || can_share_blocks(&root), root, mount })
    }

    fn in_image(path: &Path) -> io::Result<Self> {
        let device = loop_device::share(path)?;
        // Every pool begins as the same bytes, and so has the same UUID.
        let mount = Detached::new("xfs", &device, "nouuid,discard")?;
        if let Err(cause) = grow(path, &device, &mount.root) {
            warn!("{} cannot grow to the size of its disk: {cause}", path.display());
        }
        Self::at(mount.path(), Some(mount))
    }

    pub(super) fn disk_of(&self, unit: &str) -> PathBuf {
        self.root.join(UNITS).join(format!("{unit}.ext4"))
    }

    pub(super) fn units(&self) -> io::Result<Vec<String>> {
        let names = names_in(&self.root.join(UNITS))?;
        Ok(names.iter().filter_map(|name| name.strip_suffix(".ext4")).map(Into::into).collect())
    }

    pub(super) fn snapshots(&self) -> PathBuf {
        self.root.join(SNAPSHOTS)
    }

    /// The folder that has a file for each unit whose disk may be frozen.
    pub(super) fn frozen(&self) -> PathBuf {
        self.root.join(FROZEN)
    }

    /// Makes a file that has no name, so that a crash leaves nothing of it.
    pub(super) fn new_file(&self) -> io::Result<File> {
        unnamed_file(&self.root)
    }

    pub(super) fn clone_of(&self, image: &File) -> io::Result<File> {
        let clone = self.new_file()?;
        ioctl_ficlone(&clone, image)?;
        Ok(clone)
    }

    /// Has the blocks of deleted files go back to the host now, and not within the next half minute.
    pub(super) fn return_room(&self) -> io::Result<()> {
        if self.mount.is_some() {
            rustix::fs::syncfs(File::open(&self.root)?)?;
        }
        Ok(())
    }
}

/// The place of an instance's pool, which is made when it is first needed.
pub(super) struct PoolFolder {
    pub(super) path: PathBuf,
    opened: Mutex<Option<Arc<Pool>>>,
}

impl PoolFolder {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { path, opened: Mutex::default() }
    }

    /// Opens the pool if there is one.
    pub(super) fn existing(&self) -> io::Result<Option<Arc<Pool>>> {
        let mut opened = lock(&self.opened);
        if opened.is_none() && self.path.try_exists()? {
            let _no_other_replica = self.lock()?;
            *opened = self.find()?.map(Arc::new);
        }
        Ok(opened.clone())
    }

    /// Opens the pool, and makes it if there is none.
    pub(super) fn open(&self) -> io::Result<Arc<Pool>> {
        let mut opened = lock(&self.opened);
        if let Some(pool) = &*opened {
            return Ok(pool.clone());
        }
        make_folder(&self.path)?;
        let _no_other_replica = self.lock()?;
        let pool = self.find()?.map_or_else(|| self.make(), Ok)?;
        Ok(opened.insert(Arc::new(pool)).clone())
    }

    /// Returns whether a new pool here would share blocks, without making one.
    pub(super) fn could_share_blocks(&self) -> bool {
        let has_xfs = || {
            let is_loaded =
                fs::read_to_string("/proc/filesystems").is_ok_and(|kinds| kinds.contains("\txfs\n"));
            let release = rustix::system::uname().release().to_string_lossy().into_owned();
            is_loaded || Path::new("/lib/modules").join(release).join("kernel/fs/xfs").exists()
        };
        self.path.ancestors().find(|folder| folder.exists()).is_some_and(can_share_blocks) || has_xfs()
    }

    /// Removes a pool that holds nothing. No other service may be using it.
    pub(super) fn remove_if_empty(&self) -> io::Result<()> {
        let Some(pool) = self.existing()? else { return Ok(()) };
        let mut opened = lock(&self.opened);
        if pool.units()?.is_empty() && names_in(&pool.snapshots())?.is_empty() {
            *opened = None;
            fs::remove_dir_all(&self.path)?;
        }
        Ok(())
    }

    fn lock(&self) -> io::Result<File> {
        let folder = File::open(&self.path)?;
        folder.lock().map(|()| folder)
    }

    fn find(&self) -> io::Result<Option<Pool>> {
        let names = names_in(&self.path)?;
        match names.iter().find(|name| name.starts_with("pool.")).map(String::as_str) {
            None => Ok(None),
            Some(IMAGE) => Pool::in_image(&self.path.join(IMAGE)).map(Some),
            Some(PLAIN_FOLDER) => Pool::at(self.path.join(PLAIN_FOLDER), None).map(Some),
            Some(other) => Err(io::Error::other(format!("{other} has a newer format; upgrade Berth"))),
        }
    }

    fn make(&self) -> io::Result<Pool> {
        if !can_share_blocks(&self.path) {
            let image = self.path.join(IMAGE);
            match write_empty_image(&self.path, &image).and_then(|()| Pool::in_image(&image)) {
                Ok(pool) => return Ok(pool),
                Err(cause) => {
                    let _ = fs::remove_file(image);
                    // The choice is for good, so only a lack of XFS decides it.
                    if !matches!(cause.raw_os_error(), Some(libc::ENODEV | libc::EINVAL | libc::EFBIG)) {
                        return Err(cause);
                    }
                    warn!(
                        "forks and snapshots will copy every file, since this host cannot mount XFS: {cause}"
                    );
                }
            }
        }
        Pool::at(self.path.join(PLAIN_FOLDER), None)
    }
}

fn write_empty_image(folder: &Path, path: &Path) -> io::Result<()> {
    let draft = folder.join("draft");
    let mut archive = tar::Archive::new(zstd::Decoder::new(EMPTY_POOL)?);
    archive.entries()?.next().ok_or(io::ErrorKind::InvalidData)??.unpack(&draft)?;
    let image = OpenOptions::new().write(true).open(&draft)?;
    // XFS shuts down if it cannot write its journal, so the journal must not depend on the host's free room.
    match fallocate(&image, FallocateFlags::empty(), GROUP_BYTES, JOURNAL_END) {
        Ok(()) | Err(rustix::io::Errno::OPNOTSUPP) => {}
        Err(cause) => return Err(cause.into()),
    }
    give_name(&image, path)?;
    fs::remove_file(draft)
}

/// Makes the pool larger than the disk that it is on, so that the host's free room is the only limit.
fn grow(path: &Path, device: &File, root: &File) -> io::Result<()> {
    let image = OpenOptions::new().write(true).open(path)?;
    let host_bytes = Disk::of(path).map_or(0, |disk| disk.size);
    let wanted = (host_bytes.next_multiple_of(GROUP_BYTES) + GROUP_BYTES).min(LARGEST_IMAGE);
    let present = rustix::fs::fstatvfs(root)?;
    if present.f_blocks * present.f_frsize + GROUP_BYTES / 2 > wanted {
        return Ok(());
    }
    image.set_len(wanted.max(image.metadata()?.len()))?;
    image.sync_all()?;
    loop_device::update_size(device)?;

    /// The kernel's `xfs_growfs_data`.
    #[repr(C)]
    struct Growth {
        blocks: u64,
        most_inodes_percent: u32,
    }
    let growth = Growth { blocks: wanted / BLOCK_BYTES, most_inodes_percent: 5 };
    // SAFETY: the kernel only reads `growth`, which outlives the call.
    loop_device::checked(unsafe {
        libc::ioctl(root.as_raw_fd(), XFS_IOC_FSGROWFSDATA as _, &raw const growth)
    })
    .map(drop)
}

fn can_share_blocks(folder: &Path) -> bool {
    let attempt = || io::Result::Ok(ioctl_ficlone(unnamed_file(folder)?, unnamed_file(folder)?)?);
    attempt().is_ok()
}

fn unnamed_file(folder: &Path) -> io::Result<File> {
    OpenOptions::new()
        .read(true)
        .write(true)
        .mode(0o600)
        .custom_flags(OFlags::TMPFILE.bits() as i32)
        .open(folder)
}

pub(super) fn make_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

pub(super) fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
}

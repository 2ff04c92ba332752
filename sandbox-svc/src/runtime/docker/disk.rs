//! The hard disk limit: an ext4 image in the pool, which the engine mounts as a volume.
//!
//! The service attaches a loop device that detaches itself with its last user, and lends it to the engine through
//! a link to its own open descriptor. So no device name is stored, and a crash leaves nothing attached. The volume
//! holds only that link, and is made again if it has been pruned.

use std::{
    collections::HashMap,
    env,
    fs::{self, File},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, symlink},
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Arc,
};

use berth_proto::sandbox::{DURABLE_FOLDERS, RESERVE_GROUP_ID};

use super::{host::Host, loop_device, mounts::Detached, pool::PoolFolder, storage::disk_volume};
use crate::runtime::{TEMPORARY_FOLDERS, shared_disks::give_name};

pub(super) const BLOCK: u64 = 4096;
const MIB: u64 = 1 << 20;
/// The name under which Berth 0.1 kept an image in its volume's folder.
const OLD_IMAGE: &str = "disk.v1.ext4";
/// This file is in a volume's folder while its container has a disk that the engine knows nothing of.
pub(super) const PLUGGED_IN: &str = "plugged-in";
/// The tools get the image as their input. They thereby inherit its lock, so it is never mounted under a tool that
/// has outlived this service.
const INPUT: &str = "/proc/self/fd/0";
const DATA: &str = "_data";
pub(super) const DEVICE_LINK: &str = "device";
const BYTES_PER_INODE: u64 = 8192;
const INODE_BYTES: u64 = 256;
/// The room for the guest's ledger, and for the file system's own small tables.
const FIXED_BYTES: u64 = 4 * MIB + MIB / 2;
/// The same files take a few more or fewer blocks in each file system, so a full disk can be restored
/// only with room to spare. Commands cannot use these blocks.
pub(super) const RESERVED_PERCENT: u64 = 2;

/// Lists the folders on a disk that are mounted in its sandbox.
pub(super) fn parts() -> impl Iterator<Item = &'static str> {
    DURABLE_FOLDERS.into_iter().chain(TEMPORARY_FOLDERS).map(|(part, _)| part)
}

/// With `discard`, the image gives back to the host what the sandbox deletes.
pub(super) fn mount_options() -> String {
    format!("discard,resgid={RESERVE_GROUP_ID}")
}

pub(super) fn mount_disk(device: &File) -> io::Result<Detached> {
    Detached::new("ext4", device, &mount_options())
}

/// Whether the image is no larger than `limit` asks for.
pub(super) fn fits(image: &fs::Metadata, limit: u64) -> bool {
    image.len() <= with_reserve(image_bytes(limit))
}

#[derive(Clone)]
pub(super) struct HardDisks {
    pub(super) pool: Arc<PoolFolder>,
    volumes: PathBuf,
    tools: PathBuf,
}

/// A disk that the engine can mount for as long as this lives.
pub(super) struct Attached {
    /// The folder of the disk's volume.
    pub(super) volume: PathBuf,
    pub(super) mount_point: PathBuf,
    /// Whether the disk is no larger than the limit asks for.
    pub(super) fits_limit: bool,
    link: PathBuf,
    pub(super) device: File,
}

impl Drop for Attached {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.link);
    }
}

impl HardDisks {
    /// Checks that this host can give sandboxes disks of their own. An error says what to do so that it
    /// can.
    pub(super) fn find(engine_host: &Host, folder: Option<&Path>, instance: &str) -> Result<Self, String> {
        if engine_host.is_podman {
            return Err("use Docker in place of Podman".into());
        }
        if engine_host.has_security_option("userns") || engine_host.has_security_option("rootless") {
            return Err("run Docker as root, without user namespaces".into());
        }
        // Docker does not relabel the bind mounts through which a sandbox reaches its disk.
        if engine_host.has_security_option("selinux") {
            return Err("use a Docker that does not label containers for SELinux".into());
        }
        let engine = &engine_host.info;
        let volumes = Path::new(engine.docker_root_dir.as_deref().unwrap_or_default()).join("volumes");
        let host = rustix::system::uname();
        let same_host =
            engine.name.as_deref() == host.nodename().to_str().ok() && volumes.join("metadata.db").exists();
        if !rustix::process::geteuid().is_root() || !same_host {
            return Err("run the service as root on Docker's host, outside any container".into());
        }
        loop_device::check()
            .map_err(|cause| format!("use Linux 5.8 or later with the `loop` module ({cause})"))?;
        let path = env::var_os("PATH").unwrap_or_default();
        let mut folders =
            ["/usr/sbin", "/sbin"].map(PathBuf::from).into_iter().chain(env::split_paths(&path));
        let tools = folders
            .find(|folder| ["mke2fs", "e2fsck", "resize2fs"].iter().all(|tool| folder.join(tool).exists()));
        let folder = folder.map_or_else(|| volumes.with_file_name("berth"), Into::into);
        let folder = std::path::absolute(folder).map_err(|cause| format!("mend `disks` ({cause})"))?;
        let pool = Arc::new(PoolFolder::new(folder.join(instance)));
        Ok(Self { pool, volumes, tools: tools.ok_or("install e2fsprogs")? })
    }

    pub(super) fn folder(&self, volume: &str) -> PathBuf {
        self.volumes.join(volume)
    }

    pub(super) fn mount_point(&self, volume: &str) -> PathBuf {
        self.volumes.join(volume).join(DATA)
    }

    pub(super) fn volume_options(&self, volume: &str) -> HashMap<String, String> {
        let device = self.volumes.join(volume).join(DEVICE_LINK).display().to_string();
        let flags = format!("nosuid,nodev,{}", mount_options());
        let options = [("type", "ext4"), ("device", &device), ("o", &flags)];
        options.map(|(name, value)| (name.into(), value.into())).into()
    }

    pub(super) fn old_image(&self, unit: &str) -> PathBuf {
        self.folder(&disk_volume(unit)).join(OLD_IMAGE)
    }

    pub(super) fn is_plugged_in(&self, unit: &str) -> bool {
        self.folder(&disk_volume(unit)).join(PLUGGED_IN).exists()
    }

    /// Returns the path of the unit's image, if it has one.
    pub(super) fn image_of(&self, unit: &str) -> io::Result<Option<PathBuf>> {
        let in_pool = self.pool.existing()?.map(|pool| pool.disk_of(unit));
        // The pool comes last too, since a disk may be moving there.
        for path in in_pool.iter().chain([&self.old_image(unit)]).chain(&in_pool) {
            if path.try_exists()? {
                return Ok(Some(path.clone()));
            }
        }
        Ok(None)
    }

    /// Whether e2fsck finds more wrong with the image than it can safely mend by itself.
    pub(super) fn is_damaged(&self, unit: &str) -> bool {
        let check = || {
            let image = loop_device::lock_detached(&self.image_of(unit).ok()??).ok()?;
            Command::new(self.tools.join("e2fsck"))
                .args(["-fp", INPUT])
                .stdin(image)
                .output()
                .ok()?
                .status
                .code()
        };
        // In the exit code, 4 stands for errors that are left, and 8 for an image that is no file system.
        check().is_some_and(|code| code & (4 | 8) != 0)
    }

    /// Attaches the unit's image to a loop device, and first grows it if need be. With `may_format`, it makes the
    /// image if that is missing.
    pub(super) fn attach(&self, unit: &str, limit: u64, may_format: bool) -> io::Result<Attached> {
        let folder = self.folder(&disk_volume(unit));
        let mount_point = folder.join(DATA);
        let link = folder.join(DEVICE_LINK);
        let _ = fs::remove_file(folder.join(PLUGGED_IN));
        // The engine wants the bind mounts' sources to exist before the disk is mounted over them.
        for part in parts() {
            match fs::create_dir(mount_point.join(part)) {
                Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => return Err(cause),
                _ => {}
            }
        }
        let path = match self.image_of(unit)? {
            Some(path) => path,
            None if may_format => self.format(unit, &mount_point, limit)?,
            None => return Err(io::ErrorKind::NotFound.into()),
        };
        let device = loop_device::attach(&path, |image| self.grow(image, limit))?;
        let _ = fs::remove_file(&link);
        symlink(format!("/proc/{}/fd/{}", std::process::id(), device.as_raw_fd()), &link)?;
        Ok(Attached { volume: folder, mount_point, fits_limit: fits(&path.metadata()?, limit), link, device })
    }

    fn format(&self, unit: &str, skeleton: &Path, limit: u64) -> io::Result<PathBuf> {
        let pool = self.pool.open()?;
        let image = pool.new_file()?;
        image.set_len(with_reserve(image_bytes(limit)))?;
        let mut mke2fs = Command::new(self.tools.join("mke2fs"));
        mke2fs.args([
            "-q",
            "-F",
            "-t",
            "ext4",
            "-m",
            &RESERVED_PERCENT.to_string(),
            "-O",
            "^resize_inode",
            "-E",
            "lazy_journal_init=1",
        ]);
        mke2fs.args([format!("-b{BLOCK}"), format!("-i{BYTES_PER_INODE}"), format!("-I{INODE_BYTES}")]);
        mke2fs.arg(format!("-Jsize={}", journal_bytes(limit) / MIB)).arg("-d").arg(skeleton);
        run(mke2fs.arg(INPUT).stdin(image.try_clone()?), 0)?;
        give_name(&image, &pool.disk_of(unit))?;
        Ok(pool.disk_of(unit))
    }

    /// Grows the image to fit `limit`.
    fn grow(&self, image: &File, limit: u64) -> io::Result<()> {
        // resize2fs leaves out a last block group that is too small to be of use.
        let is_grown = file_system_bytes(image)? + 8 * MIB > image.metadata()?.len();
        if image.metadata()?.len() >= image_bytes(limit) && is_grown {
            return Ok(());
        }
        let length = with_reserve(image_bytes(limit)).max(image.metadata()?.len());
        image.set_len(length)?;
        // e2fsck exits with 1 when it has mended something.
        run(Command::new(self.tools.join("e2fsck")).args(["-fp", INPUT]).stdin(image.try_clone()?), 1)?;
        run(Command::new(self.tools.join("resize2fs")).arg(INPUT).stdin(image.try_clone()?), 0)?;
        image.set_len(length)
    }
}

fn journal_bytes(limit: u64) -> u64 {
    (limit / 64).clamp(4 * MIB, 64 * MIB) / MIB * MIB
}

/// The size of an image that leaves about `limit` for files, after the journal, the inode tables and the
/// kernel's own reserve.
fn image_bytes(limit: u64) -> u64 {
    let rest = limit + journal_bytes(limit) + FIXED_BYTES;
    let rest = rest + (rest / 48).min(16 * MIB);
    (rest + rest / (BYTES_PER_INODE / INODE_BYTES - 1)).next_multiple_of(BLOCK)
}

fn with_reserve(image_bytes: u64) -> u64 {
    (image_bytes + image_bytes / (100 / RESERVED_PERCENT - 1)).next_multiple_of(BLOCK)
}

/// Reads the file system's size from the superblock, which has the two halves of the count of blocks at
/// these offsets.
fn file_system_bytes(image: &File) -> io::Result<u64> {
    let mut count = [0; 8];
    image.read_exact_at(&mut count[..4], 1024 + 0x4)?;
    image.read_exact_at(&mut count[4..], 1024 + 0x150)?;
    Ok(u64::from_le_bytes(count).saturating_mul(BLOCK))
}

fn run(tool: &mut Command, worst_code: i32) -> io::Result<()> {
    let output = tool.stdout(Stdio::null()).output()?;
    if output.status.code().is_some_and(|code| code <= worst_code) {
        return Ok(());
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    Err(io::Error::other(format!("{} failed: {}", tool.get_program().display(), stderr.trim())))
}

//! Reads a copy of a disk as a snapshot's tar, with no container.
//!
//! The files are not to be trusted. So they are read by a thread that has a mount namespace of its own, in which
//! there is nothing else.

use std::{
    env,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use berth_files::tree::{self, Changes, Contents, Holes, Part, Root};
use berth_proto::{
    limits::CHUNK_BYTES,
    sandbox::{
        BERTH_FOLDER, DURABLE_FOLDERS, GuestSettings, PLAIN_SNAPSHOT_FORMAT, SNAPSHOT_FORMAT, SNAPSHOT_IMAGE,
        SNAPSHOT_MARKER, UPPER_FOLDER, name_in_snapshot,
    },
};
use bytes::Bytes;
use rustix::{
    mount::{MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_change, unmount},
    process::pivot_root,
    thread::{UnshareFlags, unshare_unsafe},
};
use tokio::sync::mpsc;

use super::{disk::mount_disk, image_files::Layers, loop_device, mounts::mount_overlay};
use crate::domain::KeptImage;

/// This has room for the names of a million files with several links.
const LINK_MEMORY: u32 = 64 << 20;

/// Writes the tar to `out`. The calling thread is of no use afterwards. `image` is written to, so it must be a
/// clone, and `stage` is any folder that holds none of the layers.
pub(super) fn pack(
    image: &File,
    changed: Option<(&KeptImage, &Layers)>,
    stage: &Path,
    out: mpsc::Sender<Bytes>,
) -> io::Result<()> {
    enter(image, changed.map(|(_, layers)| layers), stage)?;

    let folders =
        DURABLE_FOLDERS.map(|(part, folder)| (name_in_snapshot(folder), Path::new("/disk").join(part)));
    let parts = folders.each_ref().map(|(name, dir)| Part { name, dir });
    let format = format!("{}\n", if changed.is_some() { SNAPSHOT_FORMAT } else { PLAIN_SNAPSHOT_FORMAT });
    let name = changed.map(|(image, _)| serde_json::json!(image).to_string());
    let notes: Vec<_> = [(SNAPSHOT_MARKER, format.as_str())]
        .into_iter()
        .chain(name.as_deref().map(|name| (SNAPSHOT_IMAGE, name)))
        .collect();

    let settings = GuestSettings::default();
    let mounted = settings.mounts_to_carry().into_iter().chain([BERTH_FOLDER]);
    let excluded: Vec<PathBuf> = mounted.map(|folder| folder[1..].into()).collect();
    let upper = Path::new("/disk").join(UPPER_FOLDER);
    let is_in_upper = |path: &Path| {
        !upper.join(path).symlink_metadata().is_err_and(|cause| cause.kind() == io::ErrorKind::NotFound)
    };
    let changes = Changes {
        root: Root { dir: Path::new("/root"), excluded: &excluded },
        may_differ: &is_in_upper,
        differs: &|_, _| true,
    };

    let contents = Contents {
        notes: &notes,
        parts: &parts,
        changes: changed.map(|_| changes),
        link_memory: LINK_MEMORY,
        holes: Holes::Ask,
    };
    let send = |data: &[u8]| out.blocking_send(Bytes::copy_from_slice(data)).is_ok();
    tree::in_chunks(CHUNK_BYTES, send, |out| tree::pack_snapshot(contents, out))
        .map(drop)
        .map_err(io::Error::other)
}

/// Leaves this thread with the disk at `/disk`, and with `layers` the sandbox's root at `/root`.
fn enter(image: &File, layers: Option<&Layers>, stage: &Path) -> io::Result<()> {
    let disk = mount_disk(&loop_device::attach_new(image)?)?;
    // SAFETY: only this thread's mounts, root and working folder stop being shared, and its descriptors do not.
    unsafe { unshare_unsafe(UnshareFlags::FS | UnshareFlags::NEWNS) }?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount("tmpfs", stage, "tmpfs", MountFlags::empty(), c"size=4096")?;
    fs::create_dir(stage.join("disk"))?;
    disk.mount_at(&stage.join("disk"))?;
    if let Some(layers) = layers {
        mount_overlay(&stage.join("disk"), layers, &stage.join("root"))?;
    }
    env::set_current_dir(stage)?;
    pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)?;
    env::set_current_dir("/")
}

//! Makes the overlay on a sandbox's disk the root of its container, which an engine cannot be asked to do.
//!
//! The service runs this with the host's rights, in a mount namespace whose files are not to be trusted. So
//! nothing here unmounts by a path that the sandbox could redirect, and the mounts that hide parts of `/proc`
//! always move together with it.

use std::{
    fs, io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use berth_proto::sandbox::{BERTH_FOLDER, GuestSettings, NEW_ROOT, RUN_FOLDER};
use rustix::{
    fs::{Mode, OFlags},
    mount::{UnmountFlags, mount_bind_recursive, mount_move, unmount},
    process::{chdir, fchdir, pivot_root},
};

/// This folder appears when the guest is ready for the service to make the switch.
pub const WAITING: &str = "/.berth/run/waiting";
/// This folder appears when the switch is complete.
pub const DONE: &str = "/.berth/run/switched";
/// Below this folder are the image's own versions of the folders that are seeded from it.
pub const SEEDS: &str = "/.berth/run/seeds";
const OLD_ROOT: &str = "/.berth/old";

/// How a mount gets from the old root to the new one.
#[derive(Clone, Copy)]
pub enum Carry {
    /// The mount is moved.
    Move,
    /// The mount is copied, since gVisor cannot move one.
    Copy,
}

/// Switches the root of the calling thread's mount namespace, for every process in it.
pub fn switch_root(settings: &GuestSettings, carry: Carry) -> io::Result<()> {
    // Without the overlay this is a bare folder of the host, which no limit covers.
    if fs::read_dir(NEW_ROOT)?.next().is_none() {
        return Err(io::Error::other("the engine does not see the service's mounts"));
    }
    let mounts = settings.mounts_to_carry();
    let sources = mounts.iter().map(fs::canonicalize).collect::<io::Result<Vec<PathBuf>>>()?;
    let run_folder = fs::canonicalize(RUN_FOLDER)?;
    let old_root: OwnedFd = rustix::fs::open("/", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    make_folder(format!("{NEW_ROOT}{BERTH_FOLDER}"))?;
    make_folder(format!("{NEW_ROOT}{OLD_ROOT}"))?;
    pivot_root(NEW_ROOT, format!("{NEW_ROOT}{OLD_ROOT}"))?;

    // From here on, absolute paths are in the new root, and relative ones in the old.
    fchdir(&old_root)?;
    for folder in settings.seeded_folders().iter().filter(|folder| Path::new(folder).is_dir()) {
        let seed = relative(&run_folder).join("seeds").join(relative(Path::new(folder)));
        fs::create_dir_all(&seed)?;
        mount_bind_recursive(*folder, seed)?;
    }
    for (source, target) in sources.iter().zip(mounts) {
        make_folder(target)?;
        match carry {
            Carry::Move => mount_move(relative(source), target)?,
            Carry::Copy => mount_bind_recursive(relative(source), target)?,
        }
    }
    unmount(".", UnmountFlags::DETACH)?;
    if matches!(carry, Carry::Copy) {
        // gVisor ends a sandbox as soon as nothing uses the root that it started on.
        std::mem::forget(old_root);
    }
    chdir("/")?;
    fs::create_dir(DONE)
}

fn relative(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
}

/// Makes a mount point. Root may have left a file or a broken link in its place.
fn make_folder(path: impl AsRef<Path>) -> io::Result<()> {
    for folder in path.as_ref().ancestors().take_while(|folder| !folder.is_dir()) {
        let _ = fs::remove_file(folder);
    }
    fs::create_dir_all(path)
}

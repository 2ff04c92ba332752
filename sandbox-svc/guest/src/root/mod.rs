//! The root file system of a sandbox that keeps its changes to the image.
//!
//! With a disk of its own, the sandbox's root is an overlay whose upper folder is on that disk, and so every
//! change is durable at once. Otherwise the root is the container's own layer. The guest then saves the changes
//! in its private storage, and replays them in a new container.

mod changes;
mod saver;
mod saves;

use std::{
    env, fs, io,
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use berth_proto::sandbox::{GuestSettings, RootFiles};
use berth_system::switch_root::{Carry, DONE, WAITING, switch_root};

pub(crate) use self::{changes::ImageChanges, saver::Saver};
use crate::gvisor;

/// This file is made when the guest first starts on a root. Whatever has changed since is the sandbox's doing.
pub(crate) const FIRST_START_MARKER: &str = "/.berth/started";
const SWITCH_TIMEOUT: Duration = Duration::from_secs(60);

/// Moves the guest to the root on the sandbox's disk, if it has one.
pub(crate) fn enter(settings: &GuestSettings) -> io::Result<()> {
    if settings.root_files != RootFiles::OnDisk {
        return Ok(());
    }
    if gvisor::is_kernel() {
        let switched = switch_root(settings, Carry::Copy);
        return switched
            .map_err(|cause| io::Error::other(format!("cannot enter the sandbox's root: {cause}")));
    }
    // On the host's kernel a container never has the right to mount, so the service does it from outside.
    fs::create_dir(WAITING)?;
    let began = Instant::now();
    while !Path::new(DONE).exists() {
        if began.elapsed() > SWITCH_TIMEOUT {
            return Err(io::Error::other("the service did not mount the sandbox's root"));
        }
        sleep(Duration::from_millis(1));
    }
    env::set_current_dir("/")
}

/// Notes the guest's first start on this root, and returns whether this is it. A read-only root is always new.
pub(crate) fn note_start() -> bool {
    !fs::File::create_new(FIRST_START_MARKER).is_err_and(|cause| cause.kind() == io::ErrorKind::AlreadyExists)
}

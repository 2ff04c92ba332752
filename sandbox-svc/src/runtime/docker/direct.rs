//! A link through the guest's socket in its private storage, for a service on the engine's host.
//! It spares the engine's copying, and the start of a relay.

use std::{
    io,
    os::fd::AsRawFd,
    path::Path,
    time::{Duration, Instant},
};

use berth_proto::sandbox::DIRECT_SOCKET;
use rustix::fs::{FileType, Mode, OFlags};
use tokio::net::UnixStream;

use super::{
    DockerRuntime,
    disk::{HardDisks, mount_disk},
    loop_device,
};

/// A guest that has no socket after this long has a full disk, predates the socket, or is under a runtime
/// that hides sockets.
const BOOT_WAIT: Duration = Duration::from_millis(250);

impl DockerRuntime {
    /// Connects to the guest's socket, if it can.
    pub(super) async fn connect_directly(&self, unit: &str) -> Option<UnixStream> {
        let disks = self.hard_disks.as_ref().ok()?;
        if !disks.is_plugged_in(unit) {
            return open(self.private_folders(unit).iter().find(|folder| folder.exists())?).await;
        }
        // The engine has mounted only the disk that the container started with.
        let unit = unit.to_owned();
        let mount = move |disks: &HardDisks| {
            mount_disk(&loop_device::find(&disks.pool.open()?.disk_of(&unit)).ok_or(io::ErrorKind::NotFound)?)
        };
        let disk = self.on_disks("reach the sandbox's disk", mount).await.ok()?;
        open(&disk.path()).await
    }
}

/// `folder` is where the private storage is mounted on this host.
async fn open(folder: &Path) -> Option<UnixStream> {
    let began = Instant::now();
    while began.elapsed() < BOOT_WAIT {
        if let Ok(stream) = connect(&folder.join(DIRECT_SOCKET)).await {
            return Some(stream);
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    None
}

/// The guest can replace the socket with a link. So the file is opened once, without following links, and
/// the connection goes through that descriptor and never to a socket of the host.
async fn connect(path: &Path) -> io::Result<UnixStream> {
    let pinned = rustix::fs::open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    if FileType::from_raw_mode(rustix::fs::fstat(&pinned)?.st_mode) != FileType::Socket {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    UnixStream::connect(format!("/proc/self/fd/{}", pinned.as_raw_fd())).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_link_to_another_socket_is_not_followed() {
        let folder = tempfile::tempdir().unwrap();
        let real = folder.path().join("real");
        let link = folder.path().join("link");
        let _listener = tokio::net::UnixListener::bind(&real).unwrap();
        std::os::unix::fs::symlink(&real, &link).unwrap();
        assert!(connect(&real).await.is_ok() && connect(&link).await.is_err());
    }
}

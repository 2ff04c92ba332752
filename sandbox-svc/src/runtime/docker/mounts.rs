//! The mounts that the service makes on the host while a container starts. Each goes again once the container
//! has its own copy. The files on a sandbox's disk are not to be trusted here, since root can change them all.

use std::{
    env,
    ffi::CString,
    fs::{self, DirBuilder, File},
    io,
    os::{fd::AsFd, unix::fs::DirBuilderExt},
    path::{Path, PathBuf},
    thread,
};

use berth_proto::sandbox::{RESERVE_GROUP_ID, UPPER_FOLDER};
use rustix::{
    mount::{MountFlags, UnmountFlags, mount, mount_remount, unmount},
    thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe},
};

use super::{disk, image_files::Layers};

/// Below a disk's volume, this is where the disk is mounted for a moment.
pub(super) const STAGING: &str = "staging";
/// Below a disk's volume, this is where the sandbox's root is mounted.
pub(super) const ROOT: &str = "root";

/// Runs `work` on a new thread that has its own working folder, and is in `namespace` if that is given.
pub(super) fn in_namespace<T: Send>(
    namespace: Option<&File>,
    work: impl FnOnce() -> io::Result<T> + Send,
) -> io::Result<T> {
    let enter_and_work = || {
        // SAFETY: only this thread's root and working folder stop being shared, and its descriptors do not.
        unsafe { unshare_unsafe(UnshareFlags::FS) }?;
        if let Some(namespace) = namespace {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Mount))?;
        }
        work()
    };
    thread::scope(|scope| {
        thread::Builder::new()
            .spawn_scoped(scope, enter_and_work)?
            .join()
            .map_err(|_| io::Error::other("a thread panicked"))?
    })
}

/// Keeps a disk's file system open, and its root mounted if it has one.
pub(super) struct Mounted {
    volume: PathBuf,
    namespace: Option<File>,
    _disk: File,
}

impl Drop for Mounted {
    fn drop(&mut self) {
        release(&self.volume, self.namespace.as_ref());
    }
}

/// Removes the mounts below a disk's volume, which a killed service may have left.
pub(super) fn release(volume: &Path, namespace: Option<&File>) {
    let _ = in_namespace(namespace, || {
        for name in [ROOT, STAGING] {
            while unmount(volume.join(name), UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_ok() {}
        }
        Ok(())
    });
}

/// Mounts the disk and checks its folders. With `layers`, it also mounts the sandbox's root over them.
pub(super) fn mount_disk(
    volume: PathBuf,
    layers: Option<Layers>,
    namespace: Option<File>,
) -> io::Result<Mounted> {
    release(&volume, namespace.as_ref());
    let mounted = in_namespace(namespace.as_ref(), || {
        let staging = volume.join(STAGING);
        fs::create_dir_all(&staging)?;
        let flags = MountFlags::NOSUID | MountFlags::NODEV;
        let options = CString::new(disk::mount_options())?;
        mount(volume.join(disk::DEVICE_LINK), &staging, "ext4", flags, options.as_c_str())?;
        let disk = File::open(&staging)?;
        disk::parts().try_for_each(|part| ensure_folder(&staging.join(part)))?;
        if let Some(layers) = &layers {
            // An overlay that cannot make its work folder is read-only, so a full disk could never be emptied.
            // Root may therefore use the blocks that are held in reserve until the overlay is mounted.
            mount_overlay(&staging, layers, &volume.join(ROOT))?;
            mount_remount(&staging, flags, format!("{},resuid={RESERVE_GROUP_ID}", disk::mount_options()))?;
        }
        unmount(&staging, UnmountFlags::DETACH)?;
        Ok(disk)
    });
    match mounted {
        Ok(disk) => Ok(Mounted { volume, namespace, _disk: disk }),
        Err(cause) => {
            release(&volume, namespace.as_ref());
            Err(cause)
        }
    }
}

/// Makes sure that `path` is a folder. The engine and the kernel would follow a link there to the host's files.
fn ensure_folder(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => return Ok(()),
        Ok(_) => fs::remove_file(path)?,
        Err(_) => {}
    }
    DirBuilder::new().mode(0o755).create(path)?;
    // The service's umask may have taken rights away.
    fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o755))
}

fn mount_overlay(disk: &Path, layers: &Layers, target: &Path) -> io::Result<()> {
    let upper = disk.join(UPPER_FOLDER);
    let work = upper.with_file_name("work");
    upper.parent().into_iter().chain([&*upper, &work]).try_for_each(ensure_folder)?;
    fs::create_dir_all(target)?;
    env::set_current_dir(&layers.base)?;
    // With these features off, the upper folder holds each changed file whole, under its own name.
    let options = format!(
        "lowerdir={},upperdir={},workdir={},index=off,metacopy=off,redirect_dir=off,xino=on",
        layers.names.join(":"),
        upper.display(),
        work.display()
    );
    Ok(mount(
        "overlay",
        target,
        "overlay",
        MountFlags::NOSUID | MountFlags::NODEV,
        CString::new(options)?.as_c_str(),
    )?)
}

//! The mounts that the service makes on the host while a container starts. Each goes again once the container
//! has its own copy. The files on a sandbox's disk are not to be trusted here, since root can change them all.

use std::{
    env,
    ffi::CString,
    fs::{self, DirBuilder, File},
    io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::fs::DirBuilderExt,
    },
    path::{Path, PathBuf},
    thread,
};

use berth_proto::sandbox::{RESERVE_GROUP_ID, UPPER_FOLDER};
use rustix::{
    fs::{CWD, Mode, OFlags},
    mount::{
        FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MoveMountFlags, UnmountFlags, fsconfig_create,
        fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, mount, mount_remount, move_mount, unmount,
    },
    process::{chroot, fchdir},
    thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe},
};

use super::{disk, image_files::Layers};

/// Below a disk's volume, this is where the disk is mounted for a moment.
pub(super) const STAGING: &str = "staging";
/// Below a disk's volume, this is where the sandbox's root is mounted.
pub(super) const ROOT: &str = "root";
/// Below a disk's volume, this is an empty folder on the host's disk that holds the pool.
pub(super) const HOST_DISK: &str = "host-disk";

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

/// A file system that is mounted at no path, until this is dropped.
pub(super) struct Detached {
    pub(super) root: File,
    mount: OwnedFd,
}

impl Detached {
    /// Mounts a device. If it is mounted elsewhere already, both mounts are of the same file system.
    pub(super) fn new(kind: &str, device: &File, options: &str) -> io::Result<Self> {
        let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_set_string(
            &context,
            "source",
            fs::read_link(format!("/proc/self/fd/{}", device.as_raw_fd()))?,
        )?;
        for option in options.split(',') {
            match option.split_once('=') {
                Some((name, value)) => fsconfig_set_string(&context, name, value)?,
                None => fsconfig_set_flag(&context, option)?,
            }
        }
        fsconfig_create(&context)?;
        let flags = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
        let mount = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags)?;
        let root = rustix::fs::openat(&mount, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { root: root.into(), mount })
    }

    /// A path to the file system's root. It must never be canonicalized, which would give the host's root.
    pub(super) fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.root.as_raw_fd()).into()
    }

    /// Runs `work` with this file system as its root, so that no link there leads out of it.
    pub(super) fn as_root<T: Send>(&self, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        in_namespace(None, || {
            fchdir(&self.root)?;
            chroot(".")?;
            work()
        })
    }

    /// Gives the mount a place in the calling thread's namespace.
    pub(super) fn mount_at(&self, path: &Path) -> io::Result<()> {
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
        Ok(move_mount(&self.mount, "", CWD, path, flags)?)
    }
}

/// The mounts below a disk's volume, in the engine's namespace. They are removed when this is dropped.
pub(super) struct VolumeMounts {
    pub(super) volume: PathBuf,
    pub(super) namespace: Option<File>,
}

/// Keeps a disk's file system open, and its root mounted if it has one.
pub(super) struct Mounted {
    _mounts: VolumeMounts,
    _disk: File,
}

impl Drop for VolumeMounts {
    fn drop(&mut self) {
        release(&self.volume, self.namespace.as_ref());
    }
}

/// Removes the mounts below a disk's volume, which a killed service may have left.
pub(super) fn release(volume: &Path, namespace: Option<&File>) {
    let _ = in_namespace(namespace, || {
        for name in [ROOT, STAGING, HOST_DISK] {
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
    // This comes first, so that a failure also removes what was mounted before it.
    let mounts = VolumeMounts { volume, namespace };
    Ok(Mounted { _disk: mounted?, _mounts: mounts })
}

/// Makes sure that `path` is a folder. The engine and the kernel would follow a link there to the host's files.
pub(super) fn ensure_folder(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => return Ok(()),
        Ok(_) => fs::remove_file(path)?,
        Err(_) => {}
    }
    DirBuilder::new().mode(0o755).create(path)?;
    // The service's umask may have taken rights away.
    fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o755))
}

pub(super) fn mount_overlay(disk: &Path, layers: &Layers, target: &Path) -> io::Result<()> {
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

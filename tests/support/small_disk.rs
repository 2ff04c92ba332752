//! A small file system that a test can fill to its last byte. Mounting it needs root.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    process::Command,
};

use super::Service;

/// A tmpfs, which is unmounted when this is dropped.
pub(crate) struct SmallDisk(PathBuf);

impl SmallDisk {
    pub(crate) fn mount(path: &Path, mebibytes: u64) -> Self {
        fs::create_dir_all(path).unwrap();
        let options = format!("size={mebibytes}m,mode=700");
        let mount = Command::new("mount").args(["-t", "tmpfs", "-o", &options, "tmpfs"]).arg(path).output();
        let mount = mount.unwrap();
        assert!(mount.status.success(), "{}", String::from_utf8_lossy(&mount.stderr));
        Self(path.into())
    }

    /// Takes all the room that is left, as another program might. It can be called again.
    pub(crate) fn fill(&self) {
        let mut filler = File::options().create(true).append(true).open(self.0.join("filler")).unwrap();
        let zeros = vec![0; 1 << 20];
        while filler.write_all(&zeros).is_ok() {}
    }

    /// Gives back what [`Self::fill`] took.
    pub(crate) fn free(&self) {
        let _ = fs::remove_file(self.0.join("filler"));
    }

    pub(crate) fn free_bytes(&self) -> u64 {
        let status = rustix::fs::statvfs(&self.0).unwrap();
        status.f_bavail * status.f_frsize
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        // Lazily, since the service may still have files open there.
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).output();
    }
}

impl Service {
    /// One on SQLite, not yet started, whose data folder is a disk of its own. Bind the two in this
    /// order, so that the disk is unmounted before the service's folder is removed.
    pub(crate) fn on_small_disk(config: &str, mebibytes: u64) -> (Self, SmallDisk) {
        let service = Self::on_sqlite(config);
        let disk = SmallDisk::mount(&service.path("data"), mebibytes);
        (service, disk)
    }
}

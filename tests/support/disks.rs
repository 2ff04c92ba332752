//! The pool that holds a service's disks. It is mounted at no path, so it is reached through the running service.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use berth_client::Sandbox;

use super::{Service, engine::*};

/// Where the pools of all instances are by default.
pub(crate) static POOLS: LazyLock<PathBuf> = LazyLock::new(|| {
    let info = Command::new("docker").args(["info", "--format", "{{.DockerRootDir}}"]).output();
    Path::new(info.map(|info| String::from_utf8_lossy(&info.stdout).into_owned()).unwrap_or_default().trim())
        .join("berth")
});

/// The room that the files below `path` take.
pub(crate) fn bytes_below(path: &Path) -> u64 {
    let below = fs::read_dir(path).into_iter().flatten().flatten().map(|entry| bytes_below(&entry.path()));
    below.sum::<u64>() + path.metadata().map_or(0, |found| found.blocks() * 512)
}

impl Service {
    pub(crate) fn pool_folder(&self) -> PathBuf {
        POOLS.join(self.instance())
    }

    /// A path in the pool. It leads nowhere if the service has none.
    pub(crate) fn in_pool(&self, name: &str) -> PathBuf {
        let open = self.is_running().then(|| fs::read_dir(format!("/proc/{}/fd", self.pid())).ok()).flatten();
        let mut roots = open.into_iter().flatten().flatten().map(|entry| entry.path());
        let is_pool = |root: &PathBuf| root.join("units").is_dir() && root.join("frozen").is_dir();
        // The service opens the pool's root for moments too, and its lasting descriptor is the first.
        roots.find(is_pool).unwrap_or_else(|| self.pool_folder().join("pool.v1")).join(name)
    }

    pub(crate) fn count_in_pool(&self, folder: &str) -> usize {
        fs::read_dir(self.in_pool(folder)).map_or(0, Iterator::count)
    }

    pub(crate) fn disk_of(&self, unit: &str) -> PathBuf {
        self.in_pool(&format!("units/{unit}.ext4"))
    }

    /// Stops the sandbox, and removes its container, its volumes and its disk.
    pub(crate) async fn remove_storage(&self, sandbox: &Sandbox) {
        sandbox.stop().await.unwrap();
        let unit = sandbox.info().await.unwrap().unit;
        prune(&unit);
        let _ = fs::remove_file(self.disk_of(&unit));
    }
}

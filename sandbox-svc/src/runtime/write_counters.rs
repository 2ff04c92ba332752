//! How much a sandbox has written to its disk, as the host's kernel counts it.

use std::{
    fs::{self, File},
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

const SECTOR_BYTES: u64 = 512;
const BLOCK_BYTES: u64 = 4096;
/// The place of the sectors written among a block device's statistics.
const SECTORS_WRITTEN: usize = 6;

/// One reading of the counters, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Writes {
    /// The data in memory that the kernel has not begun to write.
    pub(crate) dirty: u64,
    /// That, and the data that it is writing.
    pub(crate) unwritten: u64,
    /// The dirty data that replaces old data. The rest goes to new blocks, which a file system can refuse.
    pub(crate) overwrites: u64,
    /// The bounds of all that has been written so far. They differ, since the kernel counts data as being
    /// written for a while after the disk has counted it as stored.
    pub(crate) total_at_least: u64,
    pub(crate) total_at_most: u64,
}

/// The counters of one run of a container. They read as 0 once it has ended.
pub(crate) struct WriteCounters {
    device_stat: PathBuf,
    memory_stat: PathBuf,
    /// ext4's count of the new blocks that dirty data will take.
    new_blocks: PathBuf,
}

impl WriteCounters {
    /// `membership` is the content of `/proc/PID/cgroup` for a process of the container.
    pub(super) fn find(device: &File, membership: &str) -> io::Result<Self> {
        let path = fs::read_link(format!("/proc/self/fd/{}", device.as_raw_fd()))?;
        let name = path.file_name().ok_or(io::ErrorKind::NotFound)?;
        let memory_stat = find_memory_stat(Path::new("/sys/fs/cgroup"), membership);
        Ok(Self {
            device_stat: Path::new("/sys/block").join(name).join("stat"),
            memory_stat: memory_stat.ok_or(io::ErrorKind::NotFound)?,
            new_blocks: Path::new("/sys/fs/ext4").join(name).join("delayed_allocation_blocks"),
        })
    }

    pub(crate) fn read(&self) -> Writes {
        let stored_before = self.stored_bytes();
        let text = fs::read_to_string(&self.memory_stat).unwrap_or_default();
        let counter = |name: &str| {
            // Under cgroup v2 the names have a prefix.
            let mut lines = text.lines().map(|line| line.trim_start_matches("file_"));
            lines.find_map(|line| line.strip_prefix(name)?.parse::<u64>().ok()).unwrap_or(0)
        };
        let dirty = counter("dirty ");
        let unwritten = dirty + counter("writeback ");
        let new_blocks = fs::read_to_string(&self.new_blocks).unwrap_or_default().trim().parse().unwrap_or(0);
        Writes {
            dirty,
            unwritten,
            overwrites: dirty.saturating_sub(new_blocks * BLOCK_BYTES),
            total_at_least: stored_before + dirty,
            total_at_most: self.stored_bytes() + unwritten,
        }
    }

    fn stored_bytes(&self) -> u64 {
        let text = fs::read_to_string(&self.device_stat).unwrap_or_default();
        let sectors = text.split_whitespace().nth(SECTORS_WRITTEN).and_then(|count| count.parse().ok());
        sectors.unwrap_or(0) * SECTOR_BYTES
    }
}

fn find_memory_stat(mount: &Path, membership: &str) -> Option<PathBuf> {
    let file_of = |line: &str| {
        let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { return None };
        let has_memory = controllers.is_empty() || controllers.split(',').any(|name| name == "memory");
        has_memory.then(|| mount.join(controllers).join(path.trim_start_matches('/')).join("memory.stat"))
    };
    membership.lines().filter_map(file_of).find(|file| file.exists())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_counters_are_found_in_either_version_of_cgroups() {
        let v1 = "dirty 5000\nwriteback 7\ntotal_dirty 5000\n";
        let v2 = "anon 9\nfile_dirty 5000\nfile_writeback 7\n";
        for (membership, folder, content) in [
            ("5:pids:/docker/ab\n4:memory:/docker/ab\n0::/docker/ab\n", "memory/docker/ab", v1),
            ("0::/system.slice/docker-ab.scope\n", "system.slice/docker-ab.scope", v2),
        ] {
            let mount = tempfile::tempdir().unwrap();
            fs::create_dir_all(mount.path().join(folder)).unwrap();
            fs::write(mount.path().join(folder).join("memory.stat"), content).unwrap();
            let device_stat = mount.path().join("stat");
            fs::write(&device_stat, "   9   0  800   3   5   0   10   4   0\n").unwrap();
            let memory_stat = find_memory_stat(mount.path(), membership).unwrap();
            let new_blocks = mount.path().join("blocks");
            fs::write(&new_blocks, "1\n").unwrap();
            let counters = WriteCounters { device_stat, memory_stat, new_blocks };
            let expected = Writes {
                dirty: 5000,
                unwritten: 5007,
                overwrites: 904,
                total_at_least: 10_120,
                total_at_most: 10_127,
            };
            assert_eq!(counters.read(), expected);
        }
    }
}

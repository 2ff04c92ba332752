//! The container's own counters, under cgroup v1 or v2.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::Path,
};

/// The open counter files of the container. A counter that the runtime does not provide reads as 0.
pub(crate) struct Cgroup {
    memory_events: Option<File>,
    pids_current: Option<File>,
    pids_events: Option<File>,
    memory_current: Option<File>,
    memory_stat: Option<File>,
    cpu_nanos: Option<File>,
    cpu_stat: Option<File>,
}

impl Cgroup {
    pub(super) fn find() -> Self {
        let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        Self::find_in(Path::new("/sys/fs/cgroup"), &membership)
    }

    fn find_in(root: &Path, membership: &str) -> Self {
        // In its own cgroup namespace a v2 container sees itself at the root, and otherwise below it.
        let below = membership.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
        let open = |v1: &str, v2: &str| {
            [root.join(v1), root.join(below).join(v2), root.join(v2)]
                .into_iter()
                .find_map(|path| File::open(path).ok())
        };
        Self {
            memory_events: open("memory/memory.oom_control", "memory.events"),
            pids_current: open("pids/pids.current", "pids.current"),
            pids_events: open("pids/pids.events", "pids.events"),
            memory_current: open("memory/memory.usage_in_bytes", "memory.current"),
            memory_stat: open("memory/memory.stat", "memory.stat"),
            cpu_nanos: File::open(root.join("cpuacct/cpuacct.usage")).ok(),
            cpu_stat: open("cpu/cpu.stat", "cpu.stat"),
        }
    }

    /// Returns how many processes the kernel has killed at the memory limit.
    pub(super) fn oom_kills(&self) -> u64 {
        counter(&self.memory_events, "oom_kill ")
    }

    /// Returns how many forks the process limit has refused.
    pub(super) fn refused_forks(&self) -> u64 {
        counter(&self.pids_events, "max ")
    }

    /// Returns the memory in use. Like `docker stats`, it leaves out the file cache that is easiest to drop.
    pub(super) fn memory_bytes(&self) -> u64 {
        counter(&self.memory_current, "").saturating_sub(counter(&self.memory_stat, "inactive_file "))
    }

    pub(super) fn cpu_millis(&self) -> u64 {
        let under_v1 = counter(&self.cpu_nanos, "") / 1_000_000;
        let under_v2 = counter(&self.cpu_stat, "usage_usec ") / 1000;
        under_v1.max(under_v2)
    }

    pub(super) fn pids(&self) -> u64 {
        counter(&self.pids_current, "")
    }
}

fn counter(file: &Option<File>, prefix: &str) -> u64 {
    let mut buffer = [0; 4096];
    let length = file.as_ref().and_then(|file| file.read_at(&mut buffer, 0).ok()).unwrap_or(0);
    let text = str::from_utf8(&buffer[..length]).unwrap_or_default();
    text.lines().find_map(|line| line.strip_prefix(prefix)?.parse().ok()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const V1_MEMORY: &str = "oom_kill_disable 0\nunder_oom 0\noom_kill 3\n";
    const V2_MEMORY: &str = "low 0\nhigh 0\nmax 41\noom 5\noom_kill 3\noom_group_kill 0\n";

    #[test]
    fn reads_usage_under_v2() {
        let root = tempfile::tempdir().unwrap();
        let files = [
            ("memory.current", "9000\n"),
            ("memory.stat", "anon 5000\nactive_file 1000\ninactive_file 3000\n"),
            ("cpu.stat", "usage_usec 2500000\nuser_usec 2000000\n"),
        ];
        files.iter().for_each(|(name, content)| fs::write(root.path().join(name), content).unwrap());
        let cgroup = Cgroup::find_in(root.path(), "0::/\n");
        assert_eq!((cgroup.memory_bytes(), cgroup.cpu_millis()), (6000, 2500));
    }

    #[test]
    fn reads_each_layout() {
        let layouts = [
            ("4:memory:/docker/ab\n0::/docker/ab\n", "memory/memory.oom_control", V1_MEMORY, "pids/"),
            ("0::/\n", "memory.events", V2_MEMORY, ""),
            ("0::/system.slice/ab\n", "system.slice/ab/memory.events", V2_MEMORY, "system.slice/ab/"),
        ];
        for (membership, memory_file, memory, pids) in layouts {
            let root = tempfile::tempdir().unwrap();
            let files = [
                (memory_file.into(), memory),
                (format!("{pids}pids.current"), "12\n"),
                (format!("{pids}pids.events"), "max 7\n"),
            ];
            for (name, content) in files {
                let path = root.path().join::<String>(name);
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, content).unwrap();
            }
            let cgroup = Cgroup::find_in(root.path(), membership);
            assert_eq!(
                (cgroup.oom_kills(), cgroup.pids(), cgroup.refused_forks()),
                (3, 12, 7),
                "{membership}"
            );
        }
    }
}

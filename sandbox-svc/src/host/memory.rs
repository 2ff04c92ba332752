//! How much memory this process has, from which the defaults of its limits follow.

use std::{fs, path::Path};

use rustix::process::{Resource, getrlimit};

/// This stands in for the host's memory where `/proc` does not tell it.
const ASSUMED_MEMORY: u64 = 8 << 30;

/// How much of the service's memory may go to data in flight.
pub(crate) fn memory_for_data_in_flight() -> u64 {
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limits = [
        cgroup_limit(Path::new("/sys/fs/cgroup"), &membership).map(|bytes| bytes / 2),
        getrlimit(Resource::Data).current.map(|bytes| bytes / 2),
        // The program itself, the stacks and the allocator's reservations take address space too.
        getrlimit(Resource::As).current.map(|bytes| bytes / 4),
    ];
    // Most of the host's memory is for the sandboxes.
    let memory = sum_from_meminfo(&["MemTotal"]).unwrap_or(ASSUMED_MEMORY);
    limits.into_iter().flatten().fold(memory / 8, u64::min)
}

/// How much file data the whole host has yet to write to its disks.
pub(crate) fn unwritten_bytes() -> u64 {
    sum_from_meminfo(&["Dirty", "Writeback"]).unwrap_or(0)
}

/// How much file data the kernel lets gather in memory before it makes writers wait.
pub(crate) fn most_unwritten_bytes() -> u64 {
    let setting = |name: &str| fs::read_to_string(format!("/proc/sys/vm/{name}")).ok()?.trim().parse().ok();
    let memory = sum_from_meminfo(&["MemTotal"]).unwrap_or(ASSUMED_MEMORY);
    let share = memory / 100 * setting("dirty_ratio").unwrap_or(100);
    // The kernel uses one of the two settings, and shows the other as 0.
    share.max(setting("dirty_bytes").unwrap_or(0))
}

fn sum_from_meminfo(names: &[&str]) -> Option<u64> {
    let text = fs::read_to_string("/proc/meminfo").ok()?;
    let bytes = |name: &&str| {
        let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
        let kibibytes: u64 = value.trim().trim_end_matches(" kB").parse().ok()?;
        Some(kibibytes << 10)
    };
    names.iter().map(bytes).sum()
}

/// The lowest limit of the process's cgroup and those above it. In a container the mount's root is
/// the container's own cgroup, whatever path `membership` gives.
fn cgroup_limit(mount: &Path, membership: &str) -> Option<u64> {
    let mut files = Vec::new();
    for line in membership.lines() {
        let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        for folder in Path::new(path.trim_start_matches('/')).ancestors() {
            if controllers.is_empty() {
                files.extend(["memory.max", "memory.high"].map(|name| mount.join(folder).join(name)));
            } else if controllers.split(',').any(|name| name == "memory") {
                files.push(mount.join("memory").join(folder).join("memory.limit_in_bytes"));
            }
        }
    }
    files.into_iter().filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}

/// Limits how much freed memory the allocator keeps. By default glibc keeps freed buffers of up to 32 MiB
/// in a heap for each thread, and reserves 64 MiB of address space for each heap. The process could then
/// hold many times its budget.
pub(crate) fn limit_allocator_cache() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` takes no pointers, and locks the allocator while it changes a setting.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 8 << 20);
        // More heaps than cores would spare no waiting, and each keeps freed memory of its own.
        let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as i32);
        libc::mallopt(libc::M_ARENA_MAX, if getrlimit(Resource::As).current.is_some() { 1 } else { cores });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_above_the_process_counts_in_either_version_of_cgroups() {
        let mount = tempfile::tempdir().unwrap();
        for (file, content) in [
            ("system.slice/memory.max", "700\n"),
            ("system.slice/berth.service/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "500\n"),
        ] {
            let file = mount.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, content).unwrap();
        }
        assert_eq!(cgroup_limit(mount.path(), "0::/system.slice/berth.service\n"), Some(700));
        assert_eq!(cgroup_limit(mount.path(), "5:pids:/\n4:memory:/docker/abc\n0::/\n"), Some(500));
        assert_eq!(cgroup_limit(mount.path(), "0::/user.slice\n"), None);
    }
}

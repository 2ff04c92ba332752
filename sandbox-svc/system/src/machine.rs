//! The files from which programs learn how much memory and how many cores they have. The kernel's own describe
//! the host, so Berth's are mounted over them.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use berth_proto::sandbox::TRUST_FOLDER;
use rustix::mount::mount_bind;

/// The file that describes the memory.
pub const MEMINFO: &str = "/proc/meminfo";
/// The file that describes the cores.
pub const CPUINFO: &str = "/proc/cpuinfo";

/// Returns the path of the file that is mounted over `original`.
pub fn replacement(original: &str) -> PathBuf {
    Path::new(TRUST_FOLDER).join(original.trim_start_matches("/proc/"))
}

/// Returns the content of [`MEMINFO`]. Its length never changes, so it can be rewritten in place.
pub fn meminfo(limit_bytes: u64, used_bytes: u64) -> String {
    let used = used_bytes.min(limit_bytes);
    let free = limit_bytes - used;
    let sizes = [("MemTotal", limit_bytes), ("MemFree", free), ("MemAvailable", free), ("Active", used)];
    // Programs such as psutil warn of a missing line.
    let unused = [
        "Inactive",
        "Buffers",
        "Cached",
        "Shmem",
        "Slab",
        "SReclaimable",
        "SwapCached",
        "SwapTotal",
        "SwapFree",
    ];
    let lines = sizes.into_iter().chain(unused.map(|name| (name, 0)));
    lines.map(|(name, bytes)| format!("{:<14}{:>12} kB\n", format!("{name}:"), bytes >> 10)).collect()
}

/// Returns the content of [`CPUINFO`] for the first `cores` of the cores that `host` describes.
pub fn cpuinfo(host: &str, cores: u64) -> String {
    let is_core = |block: &&str| block.starts_with("processor");
    let blocks: Vec<&str> = host.split_terminator("\n\n").collect();
    let count = (cores as usize).min(blocks.iter().copied().filter(is_core).count());
    let kept = blocks.iter().copied().filter(is_core).take(count);
    let mut text = String::new();
    for block in kept.chain(blocks.iter().copied().filter(|block| !is_core(block))) {
        for line in block.lines() {
            match line.split_once(':').map(|(name, _)| (name, name.trim())) {
                Some((name, "siblings" | "cpu cores")) => text += &format!("{name}: {count}\n"),
                // The speed changes from moment to moment, so a stored one would be wrong.
                Some((_, "cpu MHz")) => {}
                _ => text += &format!("{line}\n"),
            }
        }
        text.push('\n');
    }
    text
}

/// Writes both replacements, the one for the memory last.
pub fn write_replacements(limit_bytes: u64, cores: u64) -> io::Result<()> {
    fs::write(replacement(CPUINFO), cpuinfo(&fs::read_to_string(CPUINFO)?, cores))?;
    fs::write(replacement(MEMINFO), meminfo(limit_bytes, 0))
}

/// Mounts both replacements over the kernel's files.
pub fn mount_replacements() -> io::Result<()> {
    [CPUINFO, MEMINFO].into_iter().try_for_each(|original| Ok(mount_bind(replacement(original), original)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_sandboxs_cores_are_listed() {
        let core =
            |number| format!("processor\t: {number}\ncpu MHz\t\t: 2450.1\ncpu cores\t: 3\nflags\t: avx\n\n");
        let host = format!("{}{}{}Hardware\t: Board\n", core(0), core(1), core(2));
        let one = "processor\t: 0\ncpu cores\t: 1\nflags\t: avx\n\nHardware\t: Board\n\n";
        assert_eq!(cpuinfo(&host, 1), one);
        assert_eq!(cpuinfo(one, 1), one);
        assert_eq!(cpuinfo(&host, 8).matches("cpu cores\t: 3").count(), 3);
    }
}

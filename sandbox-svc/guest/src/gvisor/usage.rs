//! Reads what a gVisor sandbox uses.

use std::{fs, fs::File, io, os::unix::fs::FileExt, sync::OnceLock};

use rustix::process::Pid;

/// A reading that costs one quick system call.
pub(crate) struct Usage {
    /// An upper bound on the memory in use, since it includes the files that programs have mapped.
    pub(super) at_most_bytes: u64,
    /// The number of processes and threads.
    pub(crate) tasks: u64,
}

impl Usage {
    pub(crate) fn read() -> Self {
        let system = rustix::system::sysinfo();
        let units = system.totalram.saturating_sub(system.freeram);
        Self { at_most_bytes: units * u64::from(system.mem_unit), tasks: system.procs.into() }
    }
}

/// The open file `/proc/meminfo`, which is slower to read and exact.
pub(super) struct MemoryInfo(&'static File);

impl MemoryInfo {
    /// The file stays open from the first call on, since another is then mounted over it.
    pub(super) fn open() -> io::Result<Self> {
        static FILE: OnceLock<File> = OnceLock::new();
        let file = File::open("/proc/meminfo")?;
        Ok(Self(FILE.get_or_init(|| file)))
    }

    /// Returns the memory that the host cannot take back: that of programs, and of files in `/tmp`.
    pub(super) fn held_bytes(&self) -> u64 {
        let mut buffer = [0; 2048];
        let length = self.0.read_at(&mut buffer, 0).unwrap_or(0);
        let text = str::from_utf8(&buffer[..length]).unwrap_or_default();
        let line = text.lines().find_map(|line| line.strip_prefix("AnonPages:"));
        let kibibytes = line.and_then(|line| line.trim_end_matches("kB").trim().parse::<u64>().ok());
        kibibytes.unwrap_or(0) << 10
    }
}

/// Returns how much memory the process has mapped in, or 0 if it has ended.
pub(super) fn resident_bytes(pid: Pid) -> u64 {
    let sizes = fs::read_to_string(format!("/proc/{}/statm", pid.as_raw_pid())).unwrap_or_default();
    let pages = sizes.split(' ').nth(1).and_then(|pages| pages.parse::<u64>().ok());
    pages.unwrap_or(0) * rustix::param::page_size() as u64
}

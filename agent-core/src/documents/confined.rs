//! Runs a function in a copy of this process, with limits on its time and memory.
//!
//! A thread cannot be stopped, and running out of memory or stack ends a whole process. The copy is made by `fork`
//! alone, because a library has no program of its own to start.

use std::{
    io::{self, Write},
    os::fd::{AsRawFd, OwnedFd},
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use rustix::process::{Pid, Resource, Rlimit, Signal, WaitOptions, kill_process, setrlimit, waitpid};
use tokio::{io::AsyncReadExt, net::unix::pipe, sync::Semaphore};

const MEMORY_BYTES: u64 = 768 << 20;
/// No more run at once, which bounds the memory that all of them take.
static TURNS: Semaphore = Semaphore::const_new(2);

/// The last byte that the copy writes says what came before it.
const SUCCESS: u8 = b'+';
const FAILURE: u8 = b'-';

/// `work` must only compute: the copy has none of this process's threads or files.
pub(super) async fn run(
    work: impl FnOnce() -> Result<Vec<u8>, String> + Send,
    time_limit: Duration,
) -> Result<Vec<u8>, String> {
    let _turn = TURNS.acquire().await;
    let no_process = |cause| format!("no process could be started to read it ({cause}); try again");
    let (_child, reader) = start(work, time_limit).map_err(no_process)?;
    let mut reader = pipe::Receiver::from_owned_fd(reader).map_err(no_process)?;
    let mut output = Vec::new();
    let read = tokio::time::timeout(time_limit, reader.read_to_end(&mut output)).await;
    read.map_err(|_| format!("reading it takes over {time_limit:?}"))?.map_err(no_process)?;
    let length = output.len().saturating_sub(9);
    // The length shows that the copy was not killed in the middle of its output.
    match output.split_off(length).split_last() {
        Some((&SUCCESS, written)) if written == (length as u64).to_le_bytes() => Ok(output),
        Some((&FAILURE, written)) if written == (length as u64).to_le_bytes() => {
            Err(String::from_utf8_lossy(&output).into())
        }
        _ => Err(format!("it is damaged, or reading it takes over {} MiB of memory", MEMORY_BYTES >> 20)),
    }
}

/// Dropping it ends the copy.
struct Child(Pid);

impl Drop for Child {
    fn drop(&mut self) {
        let _ = kill_process(self.0, Signal::KILL);
        let pid = self.0;
        std::thread::spawn(move || waitpid(Some(pid), WaitOptions::empty()));
    }
}

fn start(
    work: impl FnOnce() -> Result<Vec<u8>, String>,
    time_limit: Duration,
) -> io::Result<(Child, OwnedFd)> {
    let (reader, mut writer) = io::pipe()?;
    // SAFETY: the copy only computes, writes to its pipe and exits. The C library keeps its allocator usable after a
    // fork. If the copy waits for a lock that another thread held, it is killed at the time limit.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        0 => {
            confine(writer.as_raw_fd(), time_limit);
            if let Ok(result) = catch_unwind(AssertUnwindSafe(work)) {
                let (output, mark) =
                    result.map_or_else(|cause| (cause.into(), FAILURE), |output| (output, SUCCESS));
                let end = [&(output.len() as u64).to_le_bytes()[..], &[mark]].concat();
                let _ = writer.write_all(&output).and_then(|()| writer.write_all(&end));
            }
            // SAFETY: this ends the copy without running the exit handlers and destructors of the original.
            unsafe { libc::_exit(0) }
        }
        pid => Ok((Child(Pid::from_raw(pid).ok_or(io::ErrorKind::InvalidData)?), reader.into())),
    }
}

fn confine(pipe: i32, time_limit: Duration) {
    let limit = |resource, most| setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) });
    let sizes = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
    if let Some(pages) = sizes.split(' ').next().and_then(|pages| pages.parse::<u64>().ok()) {
        let _ = limit(Resource::As, pages * rustix::param::page_size() as u64 + MEMORY_BYTES);
    }
    // It ends by itself even if the original is killed first.
    let _ = limit(Resource::Cpu, time_limit.as_secs() + 1);
    let _ = limit(Resource::Core, 0);
    // If a container's memory runs out first, the kernel should choose the copy.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    // A socket or a lock must not stay open in the copy after the original has closed it.
    let listed = std::fs::read_dir("/dev/fd").into_iter().flatten().flatten();
    let open: Vec<i32> = listed.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|&descriptor| descriptor != pipe) {
        // SAFETY: the copy never uses or drops the owners of these descriptors.
        unsafe { libc::close(descriptor) };
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[tokio::test]
    async fn no_fault_of_the_work_reaches_this_process() {
        fn recurse(depth: u64) -> u64 {
            if black_box(depth) == u64::MAX { 0 } else { black_box(recurse(depth + 1)) + 1 }
        }
        let minute = Duration::from_mins(1);
        assert_eq!(run(|| Ok(vec![7; 1 << 20]), minute).await.unwrap(), vec![7; 1 << 20]);
        assert_eq!(run(|| Err("refused".into()), minute).await.unwrap_err(), "refused");
        let faults: [fn() -> Vec<u8>; 3] =
            [|| panic!("damaged"), || vec![recurse(0) as u8], || vec![black_box(vec![1u8; 2 << 30])[0]]];
        for fault in faults {
            assert!(run(|| Ok(fault()), minute).await.unwrap_err().contains("damaged, or"));
        }
        let endless = || Ok(vec![(0..u64::MAX).map(black_box).fold(0, u64::wrapping_add) as u8]);
        assert!(run(endless, Duration::from_millis(50)).await.unwrap_err().contains("takes over 50ms"));
    }
}

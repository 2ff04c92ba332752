//! A script can send its output through a filter, as in `exec > >(tee log)`. The shell does not wait for that
//! filter, so the last output is still on its way when the script ends. The guest waits for it, and not for a
//! background job that only holds the output open.

use std::{fs, path::Path, time::Duration};

use rustix::process::Pid;

use crate::supervisor::descendants::Table;

/// A new process gets this long to set up its input, before it is taken for a background job.
const START_WAIT: Duration = Duration::from_millis(100);
/// It also gets this many looks, since a sandbox at its CPU limit can stand still for longer than that.
const START_LOOKS: u32 = 4;
const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// A larger tree than this is no filter, and is slow to look at.
const MOST_PROCESSES: usize = 32;

/// Returns whether some process below the supervisor is at work on output that the command wrote. `waited` is
/// how long ago the command ended, and `looks` counts these calls. While output `is_flowing`, a filter may sleep because its pipe is full.
pub(super) fn are_busy(supervisor: Pid, waited: Duration, looks: u32, is_flowing: bool) -> bool {
    if waited > LONGEST_WAIT {
        return false;
    }
    let members = Table::read().below(supervisor);
    let may_be_starting = waited < START_WAIT || looks <= START_LOOKS;
    let is_busy_filter = |pid| {
        if reads_pipe(pid) { is_flowing || is_running(pid) } else { may_be_starting && is_running(pid) }
    };
    members.len() <= MOST_PROCESSES && members.iter().any(|member| member.alive && is_busy_filter(member.pid))
}

/// A filter whose input has ended waits for nothing but files until it exits. Its first thread may, while others work.
fn is_running(pid: Pid) -> bool {
    let threads = fs::read_dir(format!("/proc/{}/task", pid.as_raw_pid())).into_iter().flatten().flatten();
    // A thread can change from one of the two to the other between the reads, so both are repeated.
    let is_at_work = |thread: &Path| (0..3).any(|_| is_awake(thread) || waits_for_fuse(thread));
    threads.into_iter().any(|thread| is_at_work(&thread.path()))
}

fn is_awake(thread: &Path) -> bool {
    let stat = fs::read(thread.join("stat")).unwrap_or_default();
    let after_name = stat.rsplit(|&byte| byte == b')').next().unwrap_or_default();
    matches!(after_name, [b' ', b'R' | b'D', ..])
}

/// On fuse-overlayfs, a thread that loads a program from the image shows as asleep.
fn waits_for_fuse(thread: &Path) -> bool {
    let function = fs::read_to_string(thread.join("wchan")).unwrap_or_default();
    function.contains("fuse") || function.starts_with("request_wait_answer")
}

/// A shell gives a background job `/dev/null` as its input.
fn reads_pipe(pid: Pid) -> bool {
    let input = fs::read_link(format!("/proc/{}/fd/0", pid.as_raw_pid()));
    input.is_ok_and(|input| input.to_string_lossy().starts_with("pipe:"))
}

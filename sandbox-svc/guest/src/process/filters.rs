//! A script can send its output through a filter, as in `exec > >(tee log)`. The shell does not wait for that
//! filter, so the last output is still on its way when the script ends. The guest waits for it, and not for a
//! background job that only holds the output open.

use std::{fs, time::Duration};

use rustix::process::Pid;

use crate::supervisor::descendants::Table;

/// A new process gets this long to set up its input, before it is taken for a background job.
const START_WAIT: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// A larger tree than this is no filter, and is slow to look at.
const MOST_PROCESSES: usize = 32;

/// Returns whether some process below the supervisor is at work on output that the command wrote. `waited` is
/// how long ago the command ended. While output `is_flowing`, a filter may sleep because its pipe is full.
pub(super) fn are_busy(supervisor: Pid, waited: Duration, is_flowing: bool) -> bool {
    if waited > LONGEST_WAIT {
        return false;
    }
    let members = Table::read().below(supervisor);
    let is_busy_filter = |pid| {
        if reads_pipe(pid) { is_flowing || is_running(pid) } else { waited < START_WAIT && is_running(pid) }
    };
    members.len() <= MOST_PROCESSES && members.iter().any(|member| member.alive && is_busy_filter(member.pid))
}

/// A filter whose input has ended never sleeps until it exits. Its first thread may, while others work.
fn is_running(pid: Pid) -> bool {
    let threads = fs::read_dir(format!("/proc/{}/task", pid.as_raw_pid())).into_iter().flatten().flatten();
    threads.filter_map(|thread| fs::read(thread.path().join("stat")).ok()).any(|stat| {
        let after_name = stat.rsplit(|&byte| byte == b')').next().unwrap_or_default();
        matches!(after_name, [b' ', b'R' | b'D', ..])
    })
}

/// A shell gives a background job `/dev/null` as its input.
fn reads_pipe(pid: Pid) -> bool {
    let input = fs::read_link(format!("/proc/{}/fd/0", pid.as_raw_pid()));
    input.is_ok_and(|input| input.to_string_lossy().starts_with("pipe:"))
}

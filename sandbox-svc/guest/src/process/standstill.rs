//! Stops the whole sandbox while the guest looks for what to kill.
//!
//! Hundreds of busy processes leave a reader of `/proc` so little of the processor and memory that
//! one pass takes many seconds. A signal to all is one system call. Stopping can be noticed, and
//! the end of it resumes jobs that the user had stopped, so it is for emergencies.

use rustix::process::getpid;

/// Fewer processes than this cannot starve the guest.
const CROWD: u64 = 64;

/// Never hold one across an await: the supervisors and the link's relay are stopped too.
pub(super) struct Standstill(());

impl Standstill {
    pub(super) fn if_crowded(pids: u64) -> Option<Self> {
        // Only as PID 1 is "all" the sandbox, and the caller safe from being stopped in turn.
        (pids >= CROWD && getpid().is_init()).then(|| {
            signal_all(libc::SIGSTOP);
            Self(())
        })
    }
}

impl Drop for Standstill {
    fn drop(&mut self) {
        signal_all(libc::SIGCONT);
    }
}

fn signal_all(signal: i32) {
    // SAFETY: this takes plain integers.
    unsafe { libc::kill(-1, signal) };
}

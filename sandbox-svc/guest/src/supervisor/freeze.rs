//! Freezes every process in the sandbox while the guest looks for what to kill.
//!
//! Hundreds of busy processes leave a reader of `/proc` so little of the processor and memory that
//! one pass takes many seconds, while stopping them all takes one system call. Programs can notice
//! the freeze, and its end also resumes jobs that the user had stopped, so it is only for emergencies.

use std::sync::{Mutex, MutexGuard};

use rustix::process::getpid;

/// Fewer processes than this cannot starve the guest.
const MIN_PIDS_TO_FREEZE: u64 = 64;
/// gVisor gives the guest no priority, so there it takes fewer.
const MIN_PIDS_UNDER_GVISOR: u64 = 20;

/// The sandbox is frozen until this is dropped. Never hold one across an await, since the supervisors and
/// the link's relay are frozen too.
pub(crate) struct Freeze {
    /// Only one freeze exists at a time, or the end of one would end the other too.
    _turn: MutexGuard<'static, ()>,
}

impl Freeze {
    pub(crate) fn if_crowded(pids: u64) -> Option<Self> {
        let least = if crate::gvisor::is_kernel() { MIN_PIDS_UNDER_GVISOR } else { MIN_PIDS_TO_FREEZE };
        // Only for PID 1 does a signal to all processes mean the sandbox, with the sender safe from being
        // stopped.
        (pids >= least && getpid().is_init()).then(Self::now)
    }

    /// Only PID 1 may call this.
    pub(crate) fn now() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = crate::lock(&TURN);
        signal_all(libc::SIGSTOP);
        Self { _turn: turn }
    }

    /// Also stops the processes that have appeared since the freeze began.
    pub(crate) fn renew(&self) {
        signal_all(libc::SIGSTOP);
    }
}

impl Drop for Freeze {
    fn drop(&mut self) {
        signal_all(libc::SIGCONT);
    }
}

fn signal_all(signal: i32) {
    // SAFETY: this takes plain integers.
    unsafe { libc::kill(-1, signal) };
}

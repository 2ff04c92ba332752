//! Ends a server's program as the specification says: by the end of its input, then SIGTERM, and then SIGKILL.

use std::{
    process::Child,
    sync::{Condvar, Mutex, Once, PoisonError},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use tokio::sync::oneshot;

/// How long a program has to end by itself, and again after SIGTERM.
const GRACE: Duration = Duration::from_secs(2);
const LOOK_EVERY: Duration = Duration::from_millis(5);

/// How many programs are being ended.
static ENDING: (Mutex<usize>, Condvar) = (Mutex::new(0), Condvar::new());

/// A program in a process group of its own. Dropping it ends the whole group, since a launcher such as `npx` runs the
/// server as its child. Its input must be closed by then, or soon after.
pub(super) struct Program(Option<Child>);

impl Program {
    pub(super) fn new(child: Child) -> Self {
        Self(Some(child))
    }

    pub(super) async fn end(mut self) {
        let _ = self.begin_to_end().await;
    }

    /// The work has a thread of its own, since a program is often dropped together with its runtime.
    fn begin_to_end(&mut self) -> oneshot::Receiver<()> {
        static AT_EXIT: Once = Once::new();
        let (ended, receiver) = oneshot::channel();
        let Some(child) = self.0.take() else { return receiver };
        // SAFETY: the function does not unwind, and only waits for threads that go on while exit handlers run.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(wait_for_all) });
        *ENDING.0.lock().unwrap_or_else(PoisonError::into_inner) += 1;
        thread::spawn(move || {
            end_group(child);
            *ENDING.0.lock().unwrap_or_else(PoisonError::into_inner) -= 1;
            ENDING.1.notify_all();
            let _ = ended.send(());
        });
        receiver
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.begin_to_end();
    }
}

extern "C" fn wait_for_all() {
    if let Ok(count) = ENDING.0.lock() {
        drop(ENDING.1.wait_timeout_while(count, GRACE * 3, |count| *count > 0));
    }
}

fn end_group(mut child: Child) {
    let group = Pid::from_child(&child);
    // The program is not reaped until the end, so that its id cannot pass to another process before the signals.
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    for signal in [Signal::TERM, Signal::KILL] {
        let began = Instant::now();
        while began.elapsed() < GRACE && matches!(waitid(WaitId::Pid(group), options), Ok(None)) {
            thread::sleep(LOOK_EVERY);
        }
        let _ = kill_process_group(group, signal);
    }
    let _ = child.wait();
}

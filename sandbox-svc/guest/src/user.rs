//! Threads that touch files with the sandbox user's rights.
//!
//! Only their effective ids change. If a thread's real uid were the user's, a command could signal
//! the thread or lower its resource limits, and either would affect the whole of PID 1.

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Mutex, OnceLock, mpsc},
    thread,
};

use berth_proto::{
    error,
    sandbox::{RESERVE_GROUP_ID, USER_ID},
    v1::Reason,
};
use rustix::{
    process::{Gid, Uid},
    thread::{
        CapabilitySet, capabilities, set_capabilities, set_thread_groups, set_thread_res_gid,
        set_thread_res_uid,
    },
};
use tokio::sync::oneshot;
use tonic::Status;

use crate::lock;

/// The pool is small because each thread counts against the sandbox's process limit.
const THREADS: usize = 4;

static ID: OnceLock<u32> = OnceLock::new();

/// Sets the sandbox user's id. It is called once, when the guest starts.
pub(crate) fn set_id(id: u32) {
    let _ = ID.set(id);
}

pub(crate) fn id() -> u32 {
    *ID.get().unwrap_or(&USER_ID)
}

type Job = Box<dyn FnOnce() + Send>;

/// A fixed pool of threads. Work that waits on a client must not run here, since it could block them all.
#[derive(Clone)]
pub(crate) struct UserThreads(mpsc::Sender<Job>);

impl UserThreads {
    pub(crate) fn start() -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let queue = Arc::new(Mutex::new(queue));
        for _ in 0..THREADS {
            let queue = queue.clone();
            thread::Builder::new().spawn(move || {
                act_as(id());
                let next = || lock(&queue).recv();
                while let Ok(job) = next() {
                    // A panic must not end the thread. The caller learns of it when its reply is dropped.
                    let _ = catch_unwind(AssertUnwindSafe(job));
                }
            })?;
        }
        Ok(Self(jobs))
    }

    /// Queues `work` at once. It runs even if the future is dropped.
    pub(crate) fn run<T, F>(&self, work: F) -> impl Future<Output = Result<T, Status>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> Result<T, Status> + Send + 'static,
    {
        let (job, result) = job(work);
        let _ = self.0.send(job);
        result
    }
}

/// Works like [`UserThreads::run`], but on a new thread, so `work` may wait on a client.
pub(crate) fn run_on_new_thread<T, F>(
    work: F,
) -> Result<impl Future<Output = Result<T, Status>> + use<T, F>, Status>
where
    T: Send + 'static,
    F: FnOnce() -> Result<T, Status> + Send + 'static,
{
    let (job, result) = job(work);
    let spawned = thread::Builder::new().spawn(|| {
        act_as(id());
        job();
    });
    spawned.map_err(|cause| {
        error(
            Reason::SandboxBusy,
            format!(
                "the sandbox has no thread to spare for the transfer ({cause}); end some of its processes"
            ),
        )
    })?;
    Ok(result)
}

fn job<T, F>(work: F) -> (Job, impl Future<Output = Result<T, Status>>)
where
    T: Send + 'static,
    F: FnOnce() -> Result<T, Status> + Send + 'static,
{
    let (reply, result) = oneshot::channel();
    let panicked = |_| Err(error(Reason::Internal, "the guest failed during a file operation"));
    let job = Box::new(move || drop(reply.send(work())));
    (job, async move { result.await.unwrap_or_else(panicked) })
}

/// Gives this thread the rights to restore anything that a snapshot can hold: files in folders that
/// their owner has locked, and a disk that was full to its last block. The thread must end afterwards.
/// If the runtime refuses these rights, all other snapshots can still be restored.
pub(crate) fn gain_rights_to_restore() {
    if let Ok(mut sets) = capabilities(None) {
        sets.effective |= CapabilitySet::DAC_OVERRIDE | CapabilitySet::SETGID;
        let _ = set_capabilities(None, sets);
    }
    let _ = set_thread_groups(&[Gid::from_raw(RESERVE_GROUP_ID)]);
}

/// Sets the effective uid and gid of this thread alone. The kernel suspends the thread's capabilities while
/// the id is not 0. gVisor lacks `setfsuid`, which would change less.
pub(crate) fn act_as(id: u32) {
    // Changing the group takes a capability, so the thread becomes root again first.
    let changed = set_thread_res_uid(None, Uid::ROOT, None)
        .and_then(|()| set_thread_res_gid(None, Gid::from_raw(id), None))
        .and_then(|()| set_thread_res_uid(None, Uid::from_raw(id), None));
    if let Err(cause) = changed {
        eprintln!("berth-guest: cannot act as uid {id} ({cause}); the container needs SETUID and SETGID");
        std::process::exit(1);
    }
}

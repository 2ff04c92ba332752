//! Threads that touch files with the sandbox user's rights.
//!
//! Only their effective ids change. If a thread's real uid were the user's, a command could signal
//! the thread or lower its resource limits, and either would affect the whole of PID 1.

use std::{
    collections::VecDeque,
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicBool, Ordering},
    sync::{Arc, Condvar, Mutex, OnceLock, PoisonError},
    thread,
};

use berth_proto::{error, sandbox::RESERVE_GROUP_ID, v1::Reason};
use berth_system::accounts::{Account, Accounts};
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

static OWN: OnceLock<Arc<Account>> = OnceLock::new();
static USES_RESERVE: AtomicBool = AtomicBool::new(false);
static MAY_CHANGE: OnceLock<bool> = OnceLock::new();

/// Sets the sandbox's own user, and whether calls may name another. It is called once, when the guest starts.
pub(crate) fn set(account: Account, may_change: bool) {
    let _ = OWN.set(Arc::new(account));
    let _ = MAY_CHANGE.set(may_change);
}

/// Returns the sandbox's own user.
pub(crate) fn own() -> &'static Arc<Account> {
    OWN.get_or_init(|| Arc::new(Accounts::default().usual(false)))
}

/// Returns the guest's own rights, as an account.
pub(crate) fn root() -> Arc<Account> {
    Arc::new(Accounts::default().usual(true))
}

/// Returns whether a call may name any user.
pub(crate) fn may_change() -> bool {
    MAY_CHANGE.get() == Some(&true)
}

/// Returns the user that a call names. The empty name stands for the sandbox's own.
pub(crate) fn named(name: &str) -> Result<Arc<Account>, Status> {
    let own = own();
    if name.is_empty() || name == own.name || name.parse() == Ok(own.uid) {
        return Ok(own.clone());
    }
    let refusal = if may_change() {
        match Accounts::read().find(name).filter(is_possible) {
            Some(account) => return Ok(Arc::new(account)),
            None => format!(
                "the sandbox has no user {name:?}; name one from its /etc/passwd, or add it with `useradd`"
            ),
        }
    } else {
        format!(
            "this sandbox runs everything as {:?}, and not as {name:?}; use a template with `sudo = true`",
            own.name
        )
    };
    Err(error(Reason::UserNotAllowed, refusal))
}

type Job = Box<dyn FnOnce() + Send>;

/// A fixed pool of threads. Work that waits on a client must not run here, since it could block them all.
#[derive(Clone)]
pub(crate) struct UserThreads(Arc<Queue>);

/// Each job wakes one thread. With a channel behind a lock, it would wake a second one to take over the lock.
#[derive(Default)]
struct Queue {
    jobs: Mutex<VecDeque<Job>>,
    has_jobs: Condvar,
}

impl Queue {
    fn push(&self, job: Job) {
        lock(&self.jobs).push_back(job);
        self.has_jobs.notify_one();
    }

    fn wait_for_job(&self) -> Option<Job> {
        let waited = self.has_jobs.wait_while(lock(&self.jobs), |jobs| jobs.is_empty());
        waited.unwrap_or_else(PoisonError::into_inner).pop_front()
    }
}

impl UserThreads {
    pub(crate) fn start() -> io::Result<Self> {
        let queue = Arc::new(Queue::default());
        for _ in 0..THREADS {
            let queue = queue.clone();
            thread::Builder::new().spawn(move || {
                act_as(own());
                while let Some(job) = queue.wait_for_job() {
                    // A panic must not end the thread. The caller learns of it when its reply is dropped.
                    let _ = catch_unwind(AssertUnwindSafe(job));
                }
            })?;
        }
        Ok(Self(queue))
    }

    /// Queues `work` at once. It runs even if the future is dropped.
    pub(crate) fn run<T, F>(&self, work: F) -> impl Future<Output = Result<T, Status>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> Result<T, Status> + Send + 'static,
    {
        let (job, result) = job(work);
        self.0.push(job);
        result
    }

    /// Works like [`Self::run`], with the rights of `account`.
    pub(crate) fn run_as<T, F>(
        &self,
        account: &Arc<Account>,
        work: F,
    ) -> impl Future<Output = Result<T, Status>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> Result<T, Status> + Send + 'static,
    {
        let other = (account != own()).then(|| account.clone());
        self.run(move || {
            let _acting = other.as_deref().map(ActingAsOther::begin);
            work()
        })
    }
}

/// Gives a thread of the pool its usual rights back when it is dropped, even after a panic.
struct ActingAsOther;

impl ActingAsOther {
    fn begin(account: &Account) -> Self {
        act_as(account);
        Self
    }
}

impl Drop for ActingAsOther {
    fn drop(&mut self) {
        act_as(own());
    }
}

/// Works like [`UserThreads::run_as`], but on a new thread, so `work` may wait on a client.
pub(crate) fn run_on_new_thread<T, F>(
    account: Arc<Account>,
    work: F,
) -> Result<impl Future<Output = Result<T, Status>> + use<T, F>, Status>
where
    T: Send + 'static,
    F: FnOnce() -> Result<T, Status> + Send + 'static,
{
    let (job, result) = job(work);
    let spawned = thread::Builder::new().spawn(move || {
        act_as(&account);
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

/// Gives this thread alone the rights of `account`.
pub(crate) fn act_as(account: &Account) {
    act_with(account.uid, account.gid, &account.groups);
}

/// Gives this thread alone the guest's own rights.
pub(crate) fn act_as_root() {
    act_with(0, 0, if USES_RESERVE.load(Ordering::Relaxed) { &[RESERVE_GROUP_ID] } else { &[] });
}

/// Lets the guest use a hard disk's reserved blocks, on a disk where being root is not enough for that.
pub(crate) fn use_reserve() {
    USES_RESERVE.store(true, Ordering::Relaxed);
    act_as_root();
}

/// Sets the effective ids of this thread alone. The kernel suspends the thread's capabilities while the uid is
/// not 0. gVisor lacks `setfsuid`, which would change less.
pub(crate) fn act_with(uid: u32, gid: u32, groups: &[u32]) {
    let groups: Vec<Gid> = groups.iter().map(|&id| Gid::from_raw(id)).collect();
    // Changing the group takes a capability, so the thread becomes root again first.
    let changed = set_thread_res_uid(None, Uid::ROOT, None)
        .and_then(|()| set_thread_groups(&groups))
        .and_then(|()| set_thread_res_gid(None, Gid::from_raw(gid), None))
        .and_then(|()| set_thread_res_uid(None, Uid::from_raw(uid), None));
    if let Err(cause) = changed {
        eprintln!("berth-guest: cannot act as uid {uid} ({cause}); the container needs SETUID and SETGID");
        std::process::exit(1);
    }
}

/// Returns whether the sandbox can have the ids of `account`. A user namespace maps only some.
pub(crate) fn is_possible(account: &Account) -> bool {
    let is_mapped = |map: &str, id: u32| {
        let ranges = std::fs::read_to_string(map).unwrap_or_default();
        let covers = |line: &str| match line.split_whitespace().flat_map(str::parse).collect::<Vec<u64>>()[..]
        {
            [first, _, count] => (first..first + count).contains(&id.into()),
            _ => false,
        };
        ranges.is_empty() || ranges.lines().any(covers)
    };
    let mut groups = account.groups.iter().chain([&account.gid]);
    is_mapped("/proc/self/uid_map", account.uid) && groups.all(|&id| is_mapped("/proc/self/gid_map", id))
}

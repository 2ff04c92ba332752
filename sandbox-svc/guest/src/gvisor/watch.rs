//! A thread that acts when the memory limit is passed, and notes when the process limit is met.

use std::{
    io,
    sync::{
        Arc, Condvar, Mutex,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    thread::{self, sleep},
    time::Duration,
};

use berth_proto::sandbox::GuestSettings;

use super::{
    killer::Killer,
    usage::{MemoryInfo, Usage},
};
use crate::{lock, supervisor::Freeze};

/// About the most memory that programs can fill in a millisecond, which decides how soon to look again.
const BYTES_PER_MILLISECOND: u64 = 2 << 20;
const SHORTEST_SLEEP: Duration = Duration::from_millis(5);
const LONGEST_SLEEP: Duration = Duration::from_millis(50);
/// The search for a victim is slow beside busy programs, so from this far over the limit they are frozen.
const FREEZE_EXCESS_BYTES: u64 = 16 << 20;
/// They are also frozen if there are this many tasks besides the guest's own.
const FREEZE_TASKS: u64 = 12;
/// The guest's threads and its first supervisor. Under Linux they count toward the process limit too.
const GUEST_TASKS: u64 = 8;
/// A count this close to the process limit is taken as at it, since the limit's last pids come and go.
const PIDS_OF_SLACK: u64 = 2;

pub(crate) struct LimitWatch {
    settings: GuestSettings,
    memory: MemoryInfo,
    kills: AtomicU64,
    times_at_process_limit: AtomicU64,
    /// The number of commands that have live processes. While it is 0, the thread sleeps.
    commands: Mutex<usize>,
    command_began: Condvar,
}

/// While one of these exists, the limits are watched.
pub(crate) struct Activity(Arc<LimitWatch>);

impl Drop for Activity {
    fn drop(&mut self) {
        *lock(&self.0.commands) -= 1;
    }
}

impl LimitWatch {
    pub(crate) fn start(settings: &GuestSettings) -> io::Result<Arc<Self>> {
        let watch = Arc::new(Self {
            settings: settings.clone(),
            memory: MemoryInfo::open()?,
            kills: AtomicU64::new(0),
            times_at_process_limit: AtomicU64::new(0),
            commands: Mutex::new(0),
            command_began: Condvar::new(),
        });
        let watcher = watch.clone();
        thread::Builder::new().spawn(move || watcher.watch())?;
        Ok(watch)
    }

    pub(crate) fn activity(self: &Arc<Self>) -> Activity {
        *lock(&self.commands) += 1;
        self.command_began.notify_one();
        Activity(self.clone())
    }

    /// Returns the `RLIMIT_NPROC` for commands. It counts one user's tasks, which for root include the guest's.
    pub(crate) fn max_processes(&self) -> u64 {
        if self.settings.root { self.settings.pids } else { self.settings.pids.saturating_sub(GUEST_TASKS) }
    }

    pub(crate) fn kills(&self) -> u64 {
        self.kills.load(SeqCst)
    }

    pub(crate) fn memory_bytes(&self) -> u64 {
        self.memory.held_bytes()
    }

    /// Returns how many readings have found the sandbox at its process limit. gVisor does not count the
    /// forks that it refuses.
    pub(crate) fn times_at_process_limit(&self) -> u64 {
        self.read_usage();
        self.times_at_process_limit.load(SeqCst)
    }

    fn read_usage(&self) -> Usage {
        let usage = Usage::read();
        if usage.tasks + PIDS_OF_SLACK >= self.settings.pids {
            self.times_at_process_limit.fetch_add(1, SeqCst);
        }
        usage
    }

    fn watch(&self) {
        let limit = self.settings.memory_bytes;
        let mut killer = Killer::new(&self.memory, limit, &self.kills);
        let mut tasks_before = 0;
        loop {
            drop(self.command_began.wait_while(lock(&self.commands), |commands| *commands == 0));
            let usage = self.read_usage();
            let held =
                if usage.at_most_bytes > limit { self.memory.held_bytes() } else { usage.at_most_bytes };
            if held > limit {
                let is_urgent =
                    held > limit + FREEZE_EXCESS_BYTES || usage.tasks > GUEST_TASKS + FREEZE_TASKS;
                killer.free_memory(is_urgent.then(Freeze::now));
            }
            let time_to_fill = Duration::from_millis(limit.saturating_sub(held) / BYTES_PER_MILLISECOND);
            let is_forking = usage.tasks > tasks_before.max(GUEST_TASKS + FREEZE_TASKS);
            tasks_before = usage.tasks;
            sleep(if is_forking {
                SHORTEST_SLEEP
            } else {
                time_to_fill.clamp(SHORTEST_SLEEP, LONGEST_SLEEP)
            });
        }
    }
}

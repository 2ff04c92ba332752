//! The guest enforces a watched disk limit by measuring usage, since an ordinary volume has no quota.
//!
//! The API refuses writes that would not fit. Commands get a cap on the size of one file, and are
//! killed if usage is over the limit and still growing. Deleting always works.
//!
//! Under a hard limit the kernel does all of that, and this module only asks it how full the disk is.

mod usage;

use std::{
    io,
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicU64, AtomicUsize,
            Ordering::{Relaxed, SeqCst},
        },
        mpsc,
    },
    time::{Duration, Instant},
};

use berth_files::tree::Footprint;
use berth_proto::{error, sandbox::GuestSettings, v1::Reason};
use tokio::sync::{Notify, oneshot};
use tonic::Status;

pub(crate) use self::usage::other_mounts;

const TICK: Duration = Duration::from_millis(100);
/// Others may free space on the same file system, which hides growth from the cheap check.
const MEASURE_AT_LEAST_EVERY: Duration = Duration::from_secs(10);
/// After a measurement the watcher rests this many times as long as it took, to use little processor time.
const REST_FACTOR: u32 = 4;
/// A sandbox that is over its limit may still add this much, which is enough for a shell to tidy up.
/// It is also the largest file that such a sandbox may write.
const SLACK_BYTES: u64 = 1 << 20;
/// A snapshot may hold twice a watched limit and this much more, since that limit can be passed.
const SNAPSHOT_EXCESS_BYTES: u64 = 64 << 20;
/// A command waits no longer than this to learn whether a sandbox has started over its limit.
const FIRST_MEASURE_WAIT: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub(crate) struct DiskWatch {
    shared: Arc<Shared>,
    /// Wakes the watcher. A message may carry a sender, which is answered after a fresh measurement.
    wake: mpsc::Sender<Option<oneshot::Sender<()>>>,
}

#[derive(Default)]
struct Shared {
    limit: u64,
    hard: bool,
    /// Until this is set, the sandbox may be over its limit whatever `measured` says.
    is_measured: AtomicBool,
    measured: AtomicU64,
    /// How full the whole file system was when the last measurement began.
    file_system_used: AtomicU64,
    /// The bytes that were reserved for writes through the API since the last measurement.
    reserved: AtomicU64,
    writers: AtomicUsize,
    overrun: Notify,
    measurement: Notify,
}

/// While one of these exists, the disk is watched. An idle sandbox costs nothing.
pub(crate) struct Activity(Arc<Shared>);

impl Drop for Activity {
    fn drop(&mut self) {
        self.0.writers.fetch_sub(1, Relaxed);
    }
}

impl DiskWatch {
    pub(crate) fn start(settings: &GuestSettings) -> io::Result<Self> {
        let shared =
            Arc::new(Shared { limit: settings.disk_bytes, hard: settings.hard_disk, ..Shared::default() });
        let (wake, woken) = mpsc::channel();
        if !shared.hard {
            let watcher = shared.clone();
            let mounts = usage::WritableMounts::find(settings);
            std::thread::Builder::new().spawn(move || watcher.watch(&mounts, &woken))?;
        }
        Ok(Self { shared, wake })
    }

    /// Returns the bytes in use. A watched disk is measured again only if `fresh` is set.
    pub(crate) async fn used(&self, fresh: bool) -> u64 {
        if self.shared.hard {
            return usage::taken();
        }
        if fresh {
            self.measure().await;
        }
        self.shared.measured.load(Relaxed)
    }

    pub(crate) fn activity(&self) -> Activity {
        if self.shared.writers.fetch_add(1, Relaxed) == 0 {
            let _ = self.wake.send(None);
        }
        Activity(self.shared.clone())
    }

    pub(crate) fn is_over(&self) -> bool {
        if self.shared.hard {
            usage::room() < SLACK_BYTES
        } else {
            self.shared.measured.load(Relaxed) >= self.shared.limit
        }
    }

    /// Returns whether a hard disk has free blocks that the service holds back, because its host lacks the room.
    /// The service keeps a margin while data is being written, so a write can fail with more room left afterwards.
    pub(crate) fn is_held_back(&self, command_failed: bool) -> bool {
        let little = if command_failed { 256 * SLACK_BYTES } else { 16 * SLACK_BYTES };
        self.shared.hard && usage::room() < little && usage::has_unusable_room()
    }

    pub(crate) fn report_overrun(&self) {
        self.shared.overrun.notify_one();
    }

    /// Resolves when usage is over the limit, or the host is full, and commands have gone on writing.
    pub(crate) async fn overrun(&self) {
        self.shared.overrun.notified().await;
    }

    /// Returns the size of the largest file that a new command may write.
    pub(crate) async fn max_file_bytes(&self) -> u64 {
        if self.shared.hard {
            return libc::RLIM_INFINITY;
        }
        if !self.shared.is_measured.load(Relaxed) {
            let _ = tokio::time::timeout(FIRST_MEASURE_WAIT, self.shared.first_measurement()).await;
        } else if self.is_over() {
            self.measure().await;
        }
        if self.is_over() { SLACK_BYTES } else { self.shared.limit }
    }

    pub(crate) fn limit(&self) -> u64 {
        self.shared.limit
    }

    /// Returns how many bytes a restore may write in a watched sandbox.
    pub(crate) fn restore_limit(&self) -> u64 {
        // The same files can take a little more room than where they were saved.
        self.watched_snapshot_limit() + self.watched_snapshot_limit() / 16
    }

    fn watched_snapshot_limit(&self) -> u64 {
        2 * self.shared.limit + SNAPSHOT_EXCESS_BYTES
    }

    /// Fails for a snapshot that would not fit in storage like this sandbox's. Files that are moved
    /// or rewritten while it is taken can make it larger than the disk that they are on.
    pub(crate) fn check_restorable(&self, footprint: Footprint) -> Result<(), Status> {
        let fits = if self.shared.hard {
            usage::could_hold(footprint)
        } else {
            footprint.bytes + footprint.inodes * usage::INODE_BYTES <= self.watched_snapshot_limit()
        };
        if fits {
            return Ok(());
        }
        let message = format!(
            "the snapshot would hold {}, and could not be restored under the disk limit of {}; \
             delete files, or try again while no command moves or rewrites them",
            crate::size(footprint.bytes),
            crate::size(self.shared.limit),
        );
        Err(error(Reason::TooLarge, message))
    }

    /// Fails unless `bytes` more would fit.
    pub(crate) async fn reserve(&self, bytes: u64) -> Result<(), Status> {
        self.reserve_within(self.shared.limit, bytes).await
    }

    pub(crate) async fn reserve_within(&self, limit: u64, bytes: u64) -> Result<(), Status> {
        let shared = &self.shared;
        if shared.hard {
            return Ok(());
        }
        shared.first_measurement().await;
        let needed = || shared.measured.load(Relaxed) + shared.reserved.load(Relaxed) + bytes;
        // A command may have written since the last measurement, but no more than this.
        let growth = usage::file_system_used().saturating_sub(shared.file_system_used.load(Relaxed));
        if needed() + growth > limit {
            self.measure().await;
            if needed() > limit {
                let message = format!(
                    "this would take the sandbox over its disk limit of {}; delete files, or use a template with more `disk`",
                    crate::size(shared.limit)
                );
                return Err(error(Reason::DiskFull, message));
            }
        }
        shared.reserved.fetch_add(bytes, Relaxed);
        Ok(())
    }

    async fn measure(&self) {
        let (done, measured) = oneshot::channel();
        let _ = self.wake.send(Some(done));
        let _ = measured.await;
    }
}

impl Shared {
    async fn first_measurement(&self) {
        let measurement = self.measurement.notified();
        if !self.is_measured.load(SeqCst) {
            measurement.await;
        }
    }

    fn watch(&self, mounts: &usage::WritableMounts, woken: &mpsc::Receiver<Option<oneshot::Sender<()>>>) {
        let mut growth = usage::Growth::new();
        let mut waiting: Vec<oneshot::Sender<()>> = Vec::new();
        // While usage is over the limit, this holds the level from which further growth is counted.
        let mut over_at: Option<u64> = None;
        loop {
            let began = Instant::now();
            let reserved = self.reserved.load(Relaxed);
            let file_system_used = usage::file_system_used();
            growth.reset();
            let used = mounts.measure();
            self.measured.store(used, Relaxed);
            self.file_system_used.store(file_system_used, Relaxed);
            // Reservations are released only now, or the earlier measurement would miss those writes.
            self.reserved.fetch_sub(reserved, SeqCst);
            self.is_measured.store(true, SeqCst);
            self.measurement.notify_waiters();
            for done in waiting.drain(..) {
                let _ = done.send(());
            }
            over_at = match over_at {
                _ if used <= self.limit => None,
                // The first measurement over the limit kills nothing, since the writer may have ended
                // already.
                None => Some(used),
                Some(before) if used > before + SLACK_BYTES => {
                    self.overrun.notify_one();
                    Some(used)
                }
                Some(before) => Some(before.min(used)),
            };

            let measured_at = Instant::now();
            let rest = began.elapsed() * REST_FACTOR;
            let allowance = self.limit.saturating_sub(used);
            loop {
                if self.writers.load(Relaxed) == 0 {
                    let Ok(request) = woken.recv() else { return };
                    waiting.extend(request);
                }
                let tick_ends = Instant::now() + TICK;
                while waiting.is_empty()
                    && let Some(left) = tick_ends.checked_duration_since(Instant::now())
                {
                    waiting.extend(woken.recv_timeout(left).ok().flatten());
                }
                let due = growth.since_reset() > allowance || measured_at.elapsed() > MEASURE_AT_LEAST_EVERY;
                if !waiting.is_empty() || (due && measured_at.elapsed() >= rest) {
                    break;
                }
            }
        }
    }
}

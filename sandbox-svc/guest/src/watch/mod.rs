//! Watches of folders. The guest keeps each one's latest changes, so a reader can go on after a cut link.

mod folders;

use std::{
    collections::{HashMap, VecDeque},
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use berth_proto::{
    error,
    limits::{WATCH_CHANGES, WATCHES},
    v1::{FileChange, ReadWatchResponse, Reason},
};
use berth_system::accounts::Account;
use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::watch,
    task::AbortHandle,
    time::{Instant, timeout},
};
use tonic::Status;

use self::folders::{Batch, Folders};
use crate::{lock, user::UserThreads};

/// A watch that nobody has read for this long gives way to a new one.
const ABANDONED_AFTER: Duration = Duration::from_mins(10);
/// The paths that a watch keeps take no more than this, however few they are.
const KEPT_BYTES: usize = 512 << 10;

#[derive(Default)]
pub(crate) struct Watches(Mutex<HashMap<String, Watch>>);

struct Watch {
    log: Arc<watch::Sender<Log>>,
    /// The position after the last change that any reader has been given.
    read_to: u64,
    read_at: Instant,
    task: AbortHandle,
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.task.abort();
    }
}

#[derive(Default)]
struct Log {
    /// The position of the first change that is kept.
    first: u64,
    changes: VecDeque<FileChange>,
    bytes: usize,
}

impl Log {
    fn end(&self) -> u64 {
        self.first + self.changes.len() as u64
    }

    fn add(&mut self, batch: Batch) {
        if batch.is_incomplete {
            // A skipped position shows each reader that it has missed something.
            *self = Self { first: self.end() + 1, ..Self::default() };
        }
        self.bytes += batch.changes.iter().map(|change| change.path.len()).sum::<usize>();
        self.changes.extend(batch.changes);
        while self.changes.len() > WATCH_CHANGES || self.bytes > KEPT_BYTES {
            self.bytes -= self.changes.pop_front().map_or(0, |change| change.path.len());
            self.first += 1;
        }
    }
}

impl Watches {
    /// Does nothing if there is a watch with this id.
    pub(crate) async fn start(
        &self,
        id: String,
        (folder, recursive): (PathBuf, bool),
        account: Arc<Account>,
        threads: UserThreads,
    ) -> Result<(), Status> {
        let mut folders = threads.run_as(&account, move || Folders::watch(folder, recursive)).await?;
        let mut all = lock(&self.0);
        if all.contains_key(&id) {
            return Ok(());
        }
        if all.len() >= WATCHES {
            all.retain(|_, watch| watch.read_at.elapsed() < ABANDONED_AFTER);
        }
        if all.len() >= WATCHES {
            return Err(error(Reason::SandboxBusy, format!("the sandbox has {WATCHES} watches; stop some")));
        }
        let failed =
            |cause| error(Reason::SandboxBusy, format!("cannot watch the folder ({cause}); try again"));
        let events = folders.descriptor().map_err(failed)?;
        // SAFETY: an `OwnedFd` stays open and the same for as long as it is owned.
        let events = unsafe { AsyncFd::register_with_interest(events, Interest::READABLE) };
        let events = events.map_err(|cause| failed(cause.into()))?;
        let log = Arc::new(watch::Sender::new(Log::default()));
        let writer = log.clone();
        let task = tokio::spawn(async move {
            while let Ok(mut ready) = events.readable().await {
                let read = threads.run_as(&account, move || Ok((folders.read(), folders)));
                let Ok((batch, same)) = read.await else { return };
                folders = same;
                if batch.is_last {
                    ready.clear_ready();
                }
                writer.send_modify(|log| log.add(batch));
            }
        });
        all.insert(id, Watch { log, read_to: 0, read_at: Instant::now(), task: task.abort_handle() });
        Ok(())
    }

    pub(crate) async fn read(
        &self,
        id: &str,
        after: Option<u64>,
        wait: Duration,
    ) -> Result<ReadWatchResponse, Status> {
        let (mut log, from) =
            self.with(id, |watch| (watch.log.subscribe(), after.unwrap_or(watch.read_to)))?;
        let _ = timeout(wait, log.wait_for(|log| log.end() > from)).await;
        self.with(id, |watch| {
            let (log, from) = (watch.log.borrow(), after.unwrap_or(watch.read_to));
            let changes = log.changes.iter().skip(from.saturating_sub(log.first) as usize).cloned().collect();
            watch.read_to = log.end();
            ReadWatchResponse { changes, position: log.end(), missed: from < log.first }
        })
    }

    pub(crate) fn stop(&self, id: &str) -> bool {
        lock(&self.0).remove(id).is_some()
    }

    fn with<T>(&self, id: &str, work: impl FnOnce(&mut Watch) -> T) -> Result<T, Status> {
        let mut all = lock(&self.0);
        let watch = all.get_mut(id).ok_or_else(|| {
            error(Reason::WatchNotFound, "the watch has been stopped, or its sandbox has; start a new one")
        })?;
        watch.read_at = Instant::now();
        Ok(work(watch))
    }
}

//! Locks that hold across replicas, and a thread's record while its lock is held.

use std::{
    sync::{Arc, Mutex, Weak},
    time::SystemTime,
};

use berth_proto::v1::Reason;
use tokio::sync::{OwnedMutexGuard, watch};
use tokio_util::sync::CancellationToken;

use super::{
    Caller, Core, Record, ServiceError, ServiceResult, cleanup::Cleanup, lock, table::Entry,
    threads::resolve_id,
};
use crate::{Context, storage::session::Lock};

/// What exists of a thread in memory, for as long as anything runs, watches or changes it.
#[derive(Default)]
pub(super) struct LiveThread {
    guard: Arc<tokio::sync::Mutex<()>>,
    pub(super) changed: watch::Sender<()>,
    /// The context of the thread's last run. Cancelling it stops that run.
    pub(super) context: Mutex<Context>,
    /// Cancelling this ends the thread's last run at once, with nothing more saved.
    pub(super) abort: Mutex<CancellationToken>,
}

/// A lock that no other task has, on any replica.
pub(super) struct NamedLock {
    // This field is dropped first, so that Postgres releases the lock before the next task here asks for it.
    _across_replicas: Option<Lock>,
    _in_process: OwnedMutexGuard<()>,
    live: Arc<LiveThread>,
}

/// A thread whose lock this task holds. Changes to `record` count only once they are committed.
pub(super) struct LockedThread {
    pub(super) core: Arc<Core>,
    pub(super) live: Arc<LiveThread>,
    pub(super) record: Record,
    _guard: NamedLock,
}

impl LockedThread {
    pub(super) async fn commit(&mut self, events: &[Entry]) -> ServiceResult<()> {
        self.commit_with(events, &[]).await
    }

    pub(super) async fn commit_with(&mut self, events: &[Entry], cleanups: &[Cleanup]) -> ServiceResult<()> {
        self.record.updated_at = Some(SystemTime::now());
        // A transaction's future is deeply nested. The box keeps callers within the compiler's recursion limit.
        Box::pin(self.core.table.save(&self.record, events, cleanups)).await?;
        self.record.changes = Default::default();
        self.live.changed.send_replace(());
        Ok(())
    }

    pub(super) fn exists(&self) -> bool {
        !self.record.id.is_empty()
    }
}

impl Core {
    pub(super) fn live_thread(&self, id: &str) -> Arc<LiveThread> {
        let mut all = lock(&self.live);
        all.get(id).and_then(Weak::upgrade).unwrap_or_else(|| {
            if all.len() == all.capacity() {
                all.retain(|_, live| live.strong_count() > 0);
            }
            let live = Arc::default();
            all.insert(id.into(), Arc::downgrade(&live));
            live
        })
    }

    pub(super) async fn lock_named(&self, name: &str) -> ServiceResult<NamedLock> {
        let live = self.live_thread(name);
        let _in_process = live.guard.clone().lock_owned().await;
        let stopping = || ServiceError::new(Reason::Unavailable, "the agent service is stopping; try again");
        let _across_replicas = match &self.locks {
            Some(locks) => Some(locks.take(name).await.ok_or_else(stopping)?),
            None => None,
        };
        Ok(NamedLock { _across_replicas, _in_process, live })
    }

    /// Locks a thread's id and reads its record. If there is no such thread, the record is an empty one.
    pub(super) async fn lock_thread(self: &Arc<Self>, id: &str) -> ServiceResult<LockedThread> {
        let _guard = self.lock_named(id).await?;
        let live = _guard.live.clone();
        Ok(LockedThread {
            core: self.clone(),
            live,
            record: self.table.record(id).await?.unwrap_or_default(),
            _guard,
        })
    }

    /// Locks a thread that the caller may see. A rewind that was cut short is finished first.
    pub(super) async fn lock_thread_for(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
    ) -> ServiceResult<LockedThread> {
        // The caller is checked before the lock is taken, so that a stranger neither waits for it nor learns
        // of it.
        let id = self.find(caller, id).await?.id;
        let mut locked = self.lock_thread(&id).await?;
        if !caller.sees(&locked.record) {
            return Err(not_found());
        }
        locked.finish_rewind().await?;
        Ok(locked)
    }

    /// Finds a thread that the caller may see, by its id or by its external id.
    pub(super) async fn find(&self, caller: &Caller, id: &str) -> ServiceResult<Record> {
        self.table
            .record(&resolve_id(&caller.tenant, id))
            .await?
            .filter(|record| caller.sees(record))
            .ok_or_else(not_found)
    }
}

pub(super) fn not_found() -> ServiceError {
    ServiceError::new(Reason::ThreadNotFound, "there is no such thread; `berth thread ls` lists them")
}

//! Deleting a thread.
//!
//! One commit hides the thread and queues what it left in the sandbox service. Its rows then go in
//! small steps, which a full disk has room for. If a crash comes between, any replica finishes the job.

use std::{sync::Arc, time::Duration};

use super::{
    Caller, Core, Record, ServiceResult,
    cleanup::{Cleanup, Job},
    lifecycle::Transition,
    locks::LockedThread,
};
use crate::{Checkpoints, Offloaded, offloaded::untagged_paths};

/// After this long the call returns, and leaves the rest to the queue.
const CLEANUP_WAIT: Duration = Duration::from_secs(20);

impl Core {
    pub(super) async fn delete(self: &Arc<Self>, caller: &Caller, id: &str) -> ServiceResult<()> {
        let mut locked = self.lock_thread_for(caller, id).await?;
        locked.record.check_not_running()?;
        let cleanups = self.cleanups_after(&locked.record).await?;
        locked.record.apply(Transition::Delete)?;
        locked.commit_with(&[], &cleanups).await?;
        locked.remove().await?;
        drop(locked);
        self.store.scrub().await?;
        let _ = tokio::time::timeout(CLEANUP_WAIT, self.clean_up(cleanups)).await;
        Ok(())
    }

    async fn cleanups_after(&self, record: &Record) -> ServiceResult<Vec<Cleanup>> {
        let thread = &record.id;
        let mut jobs = Vec::new();
        if let Some(key) = &record.sandbox_key {
            let takes_snapshots =
                self.agents.get(&record.agent).is_none_or(|agent| agent.snapshots_to_keep() > 0);
            if takes_snapshots || record.points.iter().any(|point| point.snapshot.is_some()) {
                jobs.push(Job::Snapshots { thread: thread.clone(), key: key.clone() });
            }
            if *key != record.user {
                jobs.push(Job::Branch { thread: thread.clone(), key: key.clone() });
            }
        }
        let mut text = Offloaded { threads: record.offloaded.clone(), ..Offloaded::default() };
        if !record.tags_all_text {
            let records = self.store.records(thread).await?;
            // A task's first checkpoint can be a copy of its parent's conversation.
            let inherited = usize::from(record.parent.is_some()).min(records.len());
            text.untagged = &untagged_paths(&records[inherited..]) - &untagged_paths(&records[..inherited]);
        }
        if !text.threads.is_empty() || !text.untagged.is_empty() {
            let agent = record.agent.clone();
            let key = record.sandbox_key.clone();
            jobs.push(Job::Text { thread: thread.clone(), agent, key, text });
        }
        Ok(jobs.into_iter().map(|job| Cleanup::new(record, job)).collect())
    }

    /// Like [`Self::lock_thread`], and first finishes a removal, unless that still waits for a run to stop.
    pub(super) async fn lock_thread_after_removal(self: &Arc<Self>, id: &str) -> ServiceResult<LockedThread> {
        let mut locked = self.lock_thread(id).await?;
        if locked.record.lifecycle.is_hidden() {
            let is_running = locked.record.lifecycle.is_running()
                && self.store.replicas().await?.contains(&locked.record.replica);
            if !is_running {
                locked.remove().await?;
            }
        }
        Ok(locked)
    }
}

impl LockedThread {
    async fn remove(&mut self) -> ServiceResult<()> {
        let Record { tenant, user, has_own_user, .. } = &self.record;
        if *has_own_user && self.core.table.stored(tenant, Some(user)).await?.threads <= 1 {
            self.core.store.remove_namespaces(&[tenant, user]).await?;
        }
        self.core.table.delete(&self.record).await?;
        self.record = Record::default();
        self.live.changed.send_replace(());
        Ok(())
    }
}

//! Deleting a thread.
//!
//! One commit hides the thread and queues what it left in the sandbox service. Its rows then go in
//! small steps, which a full disk has room for. If a crash comes between, any replica finishes the job.

use std::{sync::Arc, time::Duration};

use super::{
    Answer, Caller, Core, Record,
    cleanup::{Cleanup, Job},
    held::Held,
    record::Standing,
};
use crate::{Checkpoints, Offloaded, offloaded::untagged_paths};

/// After this long the call returns, and leaves the rest to the queue.
const CLEANUP_WAIT: Duration = Duration::from_secs(20);

impl Core {
    pub(super) async fn delete(self: &Arc<Self>, caller: &Caller, id: &str) -> Answer<()> {
        let mut held = self.hold_for(caller, id).await?;
        held.record.check_not_running()?;
        let cleanups = self.cleanups_after(&held.record).await?;
        held.record.removing = true;
        held.commit_with(&[], &cleanups).await?;
        held.remove().await?;
        drop(held);
        self.store.scrub().await?;
        let _ = tokio::time::timeout(CLEANUP_WAIT, self.clean_up(cleanups)).await;
        Ok(())
    }

    async fn cleanups_after(&self, record: &Record) -> Answer<Vec<Cleanup>> {
        let thread = &record.id;
        let mut jobs = Vec::new();
        if let Some(key) = &record.sandbox_key {
            let takes_snapshots = self.agents.get(&record.agent).is_none_or(|agent| agent.snapshots > 0);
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
            let (agent, key) = (record.agent.clone(), record.sandbox_key.clone());
            jobs.push(Job::Text { thread: thread.clone(), agent, key, text });
        }
        Ok(jobs.into_iter().map(|job| Cleanup::new(record, job)).collect())
    }

    /// Like [`Self::hold`], and first finishes a removal, unless that still waits for a run to stop.
    pub(super) async fn hold_settled(self: &Arc<Self>, id: &str) -> Answer<Held> {
        let mut held = self.hold(id).await?;
        if held.record.removing {
            let is_running = held.record.status == Standing::Running
                && self.store.replicas().await?.contains(&held.record.replica);
            if !is_running {
                held.remove().await?;
            }
        }
        Ok(held)
    }
}

impl Held {
    async fn remove(&mut self) -> Answer<()> {
        self.core.table.delete(&self.record).await?;
        self.record = Record::default();
        self.live.changed.send_replace(());
        Ok(())
    }
}

//! Waking a thread that has finished, when one of its background tasks has news.

use std::sync::Arc;

use super::{
    Core, Record, ServiceResult, claims::Claim, driver::retry_until_done, lifecycle::Transition,
    locks::LiveThread,
};
use crate::host::RemoteTaskWatch;

impl Core {
    /// Tells a thread that one of its tasks has ended. The thread may have been deleted.
    pub(super) async fn wake(self: &Arc<Self>, id: &str) -> ServiceResult<()> {
        let mut locked = self.lock_thread(id).await?;
        let lifecycle = locked.record.lifecycle;
        let is_unaffected = lifecycle.apply(Transition::TaskEnded)?.next == lifecycle;
        // A rewind is about to replace the state that the news is for.
        if is_unaffected || locked.record.rewinding.is_some() {
            return Ok(());
        }
        locked.transition(Transition::TaskEnded, Claim::ACCEPTED_RUN).await
    }

    /// Wakes the parent of a task that has ended. It never holds both threads' locks, so it cannot deadlock.
    pub(super) async fn notify_parent(self: &Arc<Self>, id: &str) -> ServiceResult<()> {
        let record = self.table.record(id).await?.filter(|record| record.lifecycle.owes_parent());
        let Some(Record { parent: Some(parent), run_offset, .. }) = record else { return Ok(()) };
        self.wake(&parent.id).await?;
        let mut locked = self.lock_thread(id).await?;
        // If a later run has started meanwhile, its own end is still to be told.
        if locked.exists() && locked.record.run_offset == run_offset {
            locked.record.apply(Transition::ParentNotified)?;
            locked.commit(&[]).await?;
        }
        Ok(())
    }

    /// Wakes the thread when `watch` resolves, unless the run of `ended` is no longer its last by then.
    pub(super) async fn watch_remote_tasks(
        self: &Arc<Self>,
        ended: &Record,
        live: &LiveThread,
        watch: RemoteTaskWatch,
    ) {
        let mut changes = live.changed.subscribe();
        let is_current =
            |now: Record| now.run_offset == ended.run_offset && now.lifecycle.watches_remote_tasks();
        let superseded = async {
            // A record that cannot be read is taken to be unchanged.
            while self.table.record(&ended.id).await.map_or(true, |now| now.is_some_and(is_current)) {
                let _ = changes.changed().await;
            }
        };
        tokio::select! {
            biased;
            () = superseded => {}
            () = watch => retry_until_done(&ended.id, || self.wake(&ended.id)).await,
        }
    }
}

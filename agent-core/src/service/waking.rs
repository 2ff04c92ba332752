//! Waking a thread that has finished, when one of its background tasks has news.

use std::sync::Arc;

use super::{
    Core, Record, ServiceResult,
    claims::Claim,
    driver::{RunCause, retry_until_done},
    locks::LiveThread,
    record::{Prompt, ThreadStatus},
};

use crate::host::RemoteTaskWatch;

impl Core {
    pub(super) async fn wake(self: &Arc<Self>, id: &str) -> ServiceResult<()> {
        let mut locked = self.lock_thread(id).await?;
        match locked.record.status {
            _ if locked.record.removing => Ok(()),
            ThreadStatus::Running => {
                locked.record.has_news = true;
                locked.commit(&[]).await
            }
            ThreadStatus::Finished if locked.record.rewinding.is_none() => {
                locked.record.prompt = Some(Prompt::new(None));
                locked.begin(Claim::ACCEPTED_RUN, RunCause::Task, None).await
            }
            // It looks at its tasks when it next runs.
            _ => Ok(()),
        }
    }

    /// No two threads' locks are held at once.
    pub(super) async fn notify_parent(self: &Arc<Self>, id: &str) -> ServiceResult<()> {
        let record = self.table.record(id).await?.filter(|record| record.owes_parent);
        let Some(Record { parent: Some(parent), run_offset, .. }) = record else { return Ok(()) };
        self.wake(&parent.id).await?;
        let mut locked = self.lock_thread(id).await?;
        if locked.exists() && locked.record.run_offset == run_offset {
            locked.record.owes_parent = false;
            locked.commit(&[]).await?;
        }
        Ok(())
    }

    /// For as long as the run of `ended` is the thread's last.
    pub(super) async fn watch_remote_tasks(
        self: &Arc<Self>,
        ended: &Record,
        live: &LiveThread,
        watch: RemoteTaskWatch,
    ) {
        let mut changes = live.changed.subscribe();
        let is_due = |now: Record| now.run_offset == ended.run_offset && now.watches_remote_tasks();
        let superseded = async {
            while self.table.record(&ended.id).await.map_or(true, |now| now.is_some_and(is_due)) {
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

//! Hearing from the other replicas, and going on with the work of those that are gone.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::task::JoinHandle;
use tracing::{info, warn};

use super::{
    Core, ServiceResult,
    claims::Claim,
    driver::{RunCause, retry_until_done},
    lock,
    record::ThreadStatus,
};
use crate::storage::session::News;

const LOOK_EVERY: Duration = Duration::from_secs(1);

impl Core {
    pub(super) fn handle_notification(self: &Arc<Self>, News { thread, cancels }: News) {
        let Some(live) = lock(&self.live).get(&thread).and_then(Weak::upgrade) else { return };
        live.changed.send_replace(());
        if cancels {
            let core = self.clone();
            self.spawn(async move { retry_until_done(&thread, || core.apply_cancel(&thread)).await });
        }
    }

    /// The record decides, since the run that the news meant may have given way to the next.
    async fn apply_cancel(self: &Arc<Self>, id: &str) -> ServiceResult<()> {
        let locked = self.lock_thread(id).await?;
        if locked.record.removing {
            lock(&locked.live.abort).cancel();
        } else if locked.record.cancelling {
            lock(&locked.live.context).cancel();
        }
        Ok(())
    }

    pub(super) async fn adopt_orphans(self: &Arc<Self>) -> Infallible {
        let mut adopting = HashMap::<String, JoinHandle<_>>::new();
        loop {
            adopting.retain(|_, task| !task.is_finished());
            match self.orphans().await {
                Ok(orphans) => {
                    for id in orphans {
                        adopting.entry(id.clone()).or_insert_with(|| {
                            tokio::spawn(
                                self.closing.clone().run_until_cancelled_owned(self.clone().adopt(id)),
                            )
                        });
                    }
                }
                Err(error) => warn!("cannot look for runs to take over: {}", error.message()),
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    async fn orphans(&self) -> ServiceResult<Vec<String>> {
        let (work, living) = (self.table.with_work().await?, self.store.replicas().await?);
        Ok(work.into_iter().filter(|(_, replica)| !living.contains(replica)).map(|(id, _)| id).collect())
    }

    async fn adopt(self: Arc<Self>, id: String) {
        match self.take_over(&id).await {
            Ok(Some(watches_remote_tasks)) => {
                if watches_remote_tasks {
                    retry_until_done(&id, || self.wake(&id)).await;
                }
                retry_until_done(&id, || self.notify_parent(&id)).await;
            }
            Ok(None) => {}
            Err(error) => warn!(thread = id, "cannot go on with it yet: {}", error.message()),
        }
    }

    /// Says whether the thread kept a vigil, if it is now this replica's and has no run to go on with.
    async fn take_over(self: &Arc<Self>, id: &str) -> ServiceResult<Option<bool>> {
        // Its owner may have been erased while no service was running.
        self.own_token().await?;
        let Some(found) = self.table.record(id).await? else { return Ok(None) };
        self.catch_up_in_background(&found.tenant).await?;
        let mut locked = self.lock_thread_after_removal(id).await?;
        if locked.record.removing {
            return Ok(None);
        }
        locked.finish_rewind().await?;
        // Asked again under the lock, as another replica may have been first.
        if !locked.record.has_work() || self.store.replicas().await?.contains(&locked.record.replica) {
            return Ok(None);
        }
        info!(thread = id, "going on with the work of a process that is gone");
        if locked.record.status == ThreadStatus::Running {
            return locked.begin(Claim::ACCEPTED_RUN, RunCause::Restart, None).await.map(|()| None);
        }
        locked.record.replica = self.replica;
        locked.commit(&[]).await?;
        Ok(Some(locked.record.watches_remote_tasks()))
    }
}

//! Hearing from the other replicas, and going on with the work of those that are gone.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::task::JoinHandle;
use tracing::{info, warn};

use super::{Core, ServiceResult, claims::Claim, driver::retry_until_done, lifecycle::Transition, lock};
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

    /// Cancels the run if its record says so. The run that the notification meant may have ended already.
    async fn apply_cancel(self: &Arc<Self>, id: &str) -> ServiceResult<()> {
        let locked = self.lock_thread(id).await?;
        if locked.record.lifecycle.is_hidden() {
            lock(&locked.live.abort).cancel();
        } else if locked.record.lifecycle.is_cancelling() {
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
        let work = self.table.with_work().await?;
        let living = self.store.replicas().await?;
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

    /// Makes the thread's work this replica's. If that work is not a run, the result is `Some`, and says
    /// whether the thread was watching tasks on other services.
    async fn take_over(self: &Arc<Self>, id: &str) -> ServiceResult<Option<bool>> {
        // Its owner may have been erased while no service was running.
        self.own_token().await?;
        let Some(found) = self.table.record(id).await? else { return Ok(None) };
        self.catch_up_in_background(&found.tenant).await?;
        let mut locked = self.lock_thread_after_removal(id).await?;
        if locked.record.lifecycle.is_hidden() {
            return Ok(None);
        }
        locked.finish_rewind().await?;
        // The check is made again under the lock, as another replica may have been first.
        if !locked.record.has_work() || self.store.replicas().await?.contains(&locked.record.replica) {
            return Ok(None);
        }
        info!(thread = id, "going on with the work of a process that is gone");
        if locked.record.lifecycle.is_running() {
            locked.transition(Transition::Restart, Claim::ACCEPTED_RUN).await?;
            return Ok(None);
        }
        locked.record.replica = self.replica;
        locked.commit(&[]).await?;
        Ok(Some(locked.record.lifecycle.watches_remote_tasks()))
    }
}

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
    Answer, Core,
    claims::Need,
    driver::{Cause, persist},
    lock,
    record::Standing,
};
use crate::storage::session::News;

const LOOK_EVERY: Duration = Duration::from_secs(1);

impl Core {
    pub(super) fn hear(self: &Arc<Self>, News { thread, cancels }: News) {
        let Some(live) = lock(&self.live).get(&thread).and_then(Weak::upgrade) else { return };
        live.changed.send_replace(());
        if cancels {
            let core = self.clone();
            self.spawn(async move { persist(&thread, || core.obey_cancel(&thread)).await });
        }
    }

    /// The record decides, since the run that the news meant may have given way to the next.
    async fn obey_cancel(self: &Arc<Self>, id: &str) -> Answer<()> {
        let held = self.hold(id).await?;
        if held.record.removing {
            lock(&held.live.abort).cancel();
        } else if held.record.cancelling {
            lock(&held.live.context).cancel();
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
                Err(refusal) => warn!("cannot look for runs to take over: {}", refusal.message()),
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    async fn orphans(&self) -> Answer<Vec<String>> {
        let (work, living) = (self.table.with_work().await?, self.store.replicas().await?);
        Ok(work.into_iter().filter(|(_, replica)| !living.contains(replica)).map(|(id, _)| id).collect())
    }

    async fn adopt(self: Arc<Self>, id: String) {
        match self.take_over(&id).await {
            Ok(Some(keeps_vigil)) => {
                if keeps_vigil {
                    persist(&id, || self.wake(&id)).await;
                }
                persist(&id, || self.tell_parent(&id)).await;
            }
            Ok(None) => {}
            Err(refusal) => warn!(thread = id, "cannot go on with it yet: {}", refusal.message()),
        }
    }

    /// Says whether the thread kept a vigil, if it is now this replica's and has no run to go on with.
    async fn take_over(self: &Arc<Self>, id: &str) -> Answer<Option<bool>> {
        // Its owner may have been erased while no service was running.
        self.own().await?;
        let Some(found) = self.table.record(id).await? else { return Ok(None) };
        self.catch_up_unasked(&found.tenant).await?;
        let mut held = self.hold_settled(id).await?;
        if held.record.removing {
            return Ok(None);
        }
        held.finish_rewind().await?;
        // Asked again under the lock, as another replica may have been first.
        if !held.record.has_work() || self.store.replicas().await?.contains(&held.record.replica) {
            return Ok(None);
        }
        info!(thread = id, "going on with the work of a process that is gone");
        if held.record.status == Standing::Running {
            return held.begin(Need::OWED_RUN, Cause::Restart, None).await.map(|()| None);
        }
        held.record.replica = self.replica;
        held.commit(&[]).await?;
        Ok(Some(held.record.keeps_vigil()))
    }
}

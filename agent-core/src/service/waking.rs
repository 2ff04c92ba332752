//! Waking a thread that has finished, when one of its background tasks has news.

use std::sync::Arc;

use super::{
    Answer, Core, Record,
    claims::Need,
    driver::{Cause, persist},
    held::Live,
    record::{Prompt, Standing},
};

use crate::host::RemoteTaskWatch;

impl Core {
    pub(super) async fn wake(self: &Arc<Self>, id: &str) -> Answer<()> {
        let mut held = self.hold(id).await?;
        match held.record.status {
            _ if held.record.removing => Ok(()),
            Standing::Running => {
                held.record.has_news = true;
                held.commit(&[]).await
            }
            Standing::Finished if held.record.rewinding.is_none() => {
                held.record.prompt = Some(Prompt::new(None));
                held.begin(Need::OWED_RUN, Cause::Task, None).await
            }
            // It looks at its tasks when it next runs.
            _ => Ok(()),
        }
    }

    /// No two threads' locks are held at once.
    pub(super) async fn tell_parent(self: &Arc<Self>, id: &str) -> Answer<()> {
        let record = self.table.record(id).await?.filter(|record| record.owes_parent);
        let Some(Record { parent: Some(parent), run_offset, .. }) = record else { return Ok(()) };
        self.wake(&parent.id).await?;
        let mut held = self.hold(id).await?;
        if held.exists() && held.record.run_offset == run_offset {
            held.record.owes_parent = false;
            held.commit(&[]).await?;
        }
        Ok(())
    }

    /// For as long as the run of `ended` is the thread's last.
    pub(super) async fn keep_vigil(self: &Arc<Self>, ended: &Record, live: &Live, vigil: RemoteTaskWatch) {
        let mut changes = live.changed.subscribe();
        let is_due = |now: Record| now.run_offset == ended.run_offset && now.keeps_vigil();
        let superseded = async {
            while self.table.record(&ended.id).await.map_or(true, |now| now.is_some_and(is_due)) {
                let _ = changes.changed().await;
            }
        };
        tokio::select! {
            biased;
            () = superseded => {}
            () = vigil => persist(&ended.id, || self.wake(&ended.id)).await,
        }
    }
}

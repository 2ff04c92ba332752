//! One thread's lock, and its record while that is held.

use std::{
    sync::{Arc, Mutex, Weak},
    time::SystemTime,
};

use berth_proto::v1::Reason;
use tokio::sync::{OwnedMutexGuard, watch};
use tokio_util::sync::CancellationToken;

use super::{Answer, Caller, Core, Record, Refusal, cleanup::Cleanup, lock, table::Entry};
use crate::{Context, storage::session::Lock};

/// What exists of a thread in memory, for as long as anything runs, watches or changes it.
#[derive(Default)]
pub(super) struct Live {
    turn: Arc<tokio::sync::Mutex<()>>,
    pub(super) changed: watch::Sender<()>,
    /// That of its last run, by which it is cancelled.
    pub(super) context: Mutex<Context>,
    /// Ends its last run at once, with nothing more saved.
    pub(super) abort: Mutex<CancellationToken>,
}

/// A lock that no other task has, on any replica.
pub(super) struct Turn {
    // First, so that the session gives it up before the next task here asks for it.
    _everywhere: Option<Lock>,
    _here: OwnedMutexGuard<()>,
    live: Arc<Live>,
}

/// Changes to `record` count only once they are committed.
pub(super) struct Held {
    pub(super) core: Arc<Core>,
    pub(super) live: Arc<Live>,
    pub(super) record: Record,
    _turn: Turn,
}

impl Held {
    pub(super) async fn commit(&mut self, events: &[Entry]) -> Answer<()> {
        self.commit_with(events, &[]).await
    }

    pub(super) async fn commit_with(&mut self, events: &[Entry], cleanups: &[Cleanup]) -> Answer<()> {
        self.record.updated_at = Some(SystemTime::now());
        self.core.table.save(&self.record, events, cleanups).await?;
        self.live.changed.send_replace(());
        Ok(())
    }

    pub(super) fn exists(&self) -> bool {
        !self.record.id.is_empty()
    }
}

impl Core {
    pub(super) fn live(&self, id: &str) -> Arc<Live> {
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

    pub(super) async fn turn(&self, name: &str) -> Answer<Turn> {
        let live = self.live(name);
        let _here = live.turn.clone().lock_owned().await;
        let stopping = || Refusal::new(Reason::Unavailable, "the agent service is stopping; try again");
        let _everywhere = match &self.locks {
            Some(locks) => Some(locks.take(name).await.ok_or_else(stopping)?),
            None => None,
        };
        Ok(Turn { _everywhere, _here, live })
    }

    /// Whether or not there is such a thread.
    pub(super) async fn hold(self: &Arc<Self>, id: &str) -> Answer<Held> {
        let _turn = self.turn(id).await?;
        let live = _turn.live.clone();
        Ok(Held { core: self.clone(), live, record: self.table.record(id).await?.unwrap_or_default(), _turn })
    }

    /// A rewind that was cut short is finished first.
    pub(super) async fn hold_for(self: &Arc<Self>, caller: &Caller, id: &str) -> Answer<Held> {
        // Before the lock, so that a stranger neither waits for it nor learns of it.
        self.find(caller, id).await?;
        let mut held = self.hold(id).await?;
        if !caller.sees(&held.record) {
            return Err(not_found());
        }
        held.finish_rewind().await?;
        Ok(held)
    }

    pub(super) async fn find(&self, caller: &Caller, id: &str) -> Answer<Record> {
        self.table.record(id).await?.filter(|record| caller.sees(record)).ok_or_else(not_found)
    }
}

pub(super) fn not_found() -> Refusal {
    Refusal::new(Reason::ThreadNotFound, "there is no such thread; `berth thread ls` lists them")
}

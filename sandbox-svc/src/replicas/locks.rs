//! Named locks that hold across every replica, and end with the replica that holds them.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use berth_database::SessionEnded;
use berth_proto::v1::Reason;
use tokio::sync::OwnedMutexGuard;

use super::Replicas;
use crate::{domain::CallError, lock, store::SessionLock};

const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// A Postgres session can take the same lock twice, so this process's tasks first exclude each other with
/// these mutexes.
#[derive(Default)]
pub(super) struct Local(Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>);

/// A lock that is held until this is dropped.
pub(crate) struct NamedLock {
    _shared: Option<SessionLock>,
    _local: OwnedMutexGuard<()>,
}

impl Local {
    fn of(&self, name: &str) -> Arc<tokio::sync::Mutex<()>> {
        let mut all = lock(&self.0);
        all.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
            if all.len() == all.capacity() {
                all.retain(|_, mutex| mutex.strong_count() > 0);
            }
            let mutex = Arc::default();
            all.insert(name.into(), Arc::downgrade(&mutex));
            mutex
        })
    }
}

impl Replicas {
    pub(crate) async fn lock(&self, name: &str) -> Result<NamedLock, CallError> {
        let _local = self.locks.of(name).lock_owned().await;
        let Some(session) = &self.session else { return Ok(NamedLock { _shared: None, _local }) };
        // Whoever waits holds the gate, so a busy replica cannot take the lock again and again while
        // another waits.
        let _gate = session.lock(&format!("gate {name}")).await.map_err(session_ended)?;
        Ok(NamedLock { _shared: Some(session.lock(name).await.map_err(session_ended)?), _local })
    }

    /// Takes the lock, or returns `None` if it stays taken for all of `time_limit`.
    pub(crate) async fn lock_within(
        &self,
        name: &str,
        time_limit: Duration,
    ) -> Result<Option<NamedLock>, CallError> {
        let began = Instant::now();
        loop {
            match self.try_lock(name).await? {
                None if began.elapsed() < time_limit => tokio::time::sleep(RETRY_PAUSE).await,
                guard => return Ok(guard),
            }
        }
    }

    /// Takes the lock, or returns `None` at once if it is taken.
    pub(crate) async fn try_lock(&self, name: &str) -> Result<Option<NamedLock>, CallError> {
        let Ok(_local) = self.locks.of(name).try_lock_owned() else { return Ok(None) };
        let Some(session) = &self.session else { return Ok(Some(NamedLock { _shared: None, _local })) };
        let held = session.try_lock(name).await.map_err(session_ended)?;
        Ok(held.map(|held| NamedLock { _shared: Some(held), _local }))
    }
}

fn session_ended(_: SessionEnded) -> CallError {
    CallError::new(Reason::Unavailable, "this replica has lost its database; try again")
}

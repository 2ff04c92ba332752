//! The database: what the service must know after a restart.

mod access;
mod audit;
mod backup;
mod capacity;
mod chunks;
mod copy;
mod erasures;
mod events;
mod heartbeat;
mod narrowings;
mod network;
mod open;
mod outbox;
mod sandboxes;
mod session;
mod sizes;
mod snapshots;
#[cfg(test)]
mod tests;
mod units;
mod usage;

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, SystemTime},
};

use berth_database::{Pool, Transaction, is_disk_full, is_fenced};
use berth_proto::v1::Reason;
use tokio::sync::watch;

pub(crate) use self::{
    access::{StoredTenant, Token},
    audit::{AuditEntry, AuditFilter},
    capacity::{Resource, Room, Shortage},
    erasures::{Erased, ErasureFilter},
    events::EventFilter,
    network::{Preview, StoredSecret},
    sandboxes::Saved,
    session::{MAX_REPLICAS, Session, SessionLock},
    snapshots::{Form, Snapshot},
    units::UnitUse,
};
use crate::domain::{CallError, Owner, Record, State};

#[derive(Debug, thiserror::Error)]
#[error("the service's database failed: {0}; check its server, or the disk that holds it")]
pub(crate) struct StoreError(#[from] sqlx::Error);

impl From<StoreError> for CallError {
    fn from(error: StoreError) -> Self {
        tracing::error!("{error}");
        if is_fenced(&error.0) {
            return CallError::new(Reason::Unavailable, "this replica has lost its database; try again");
        }
        if is_disk_full(&error.0) {
            return CallError::data_folder_full("the disk of the service's database is full");
        }
        CallError::new(Reason::Internal, error.to_string())
    }
}

type Result<T, E = StoreError> = std::result::Result<T, E>;

/// The service's database. Clones share its connections.
#[derive(Clone)]
pub(crate) struct Store {
    /// The connections for writes and short reads. Once the replica has joined, its writes are fenced.
    pool: Pool,
    /// The connections for listings and searches, so that those of one tenant cannot hold up another's sandbox.
    readers: Pool,
    /// The replica's session with Postgres, once [`Store::session`] has opened it.
    session: Arc<OnceLock<berth_database::Session>>,
    /// Wakes those who watch for events.
    new_events: watch::Sender<()>,
}

impl Store {
    /// Begins a transaction that holds the write lock, so that what it reads still holds when it commits.
    async fn begin(&self) -> Result<Transaction> {
        Ok(self.pool.begin_exclusive().await?)
    }

    /// Chooses the text of a statement that the two databases spell differently.
    fn either(&self, sqlite: &'static str, postgres: &'static str) -> &'static str {
        if self.pool.is_postgres() { postgres } else { sqlite }
    }
}

fn json(value: &impl serde::Serialize) -> String {
    serde_json::json!(value).to_string()
}

fn from_json<T: serde::de::DeserializeOwned>(text: &str) -> sqlx::Result<T> {
    serde_json::from_str(text).map_err(sqlx::Error::decode)
}

/// Returns the current time, rounded down to the millisecond as a column stores it.
pub(crate) fn stored_now() -> SystemTime {
    time(now())
}

fn now() -> i64 {
    epoch_millis(crate::clock::now())
}

fn millis(duration: Duration) -> i64 {
    duration.as_millis().try_into().unwrap_or(i64::MAX)
}

fn epoch_millis(time: SystemTime) -> i64 {
    millis(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
}

fn duration(millis: i64) -> Duration {
    Duration::from_millis(millis.max(0) as u64)
}

fn time(epoch_millis: i64) -> SystemTime {
    SystemTime::UNIX_EPOCH + duration(epoch_millis)
}

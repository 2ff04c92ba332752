//! The database: what the service must know after a restart.

mod access;
mod audit;
mod capacity;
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
mod sql;
#[cfg(test)]
mod tests;
mod units;
mod usage;

use std::time::{Duration, SystemTime};

use berth_proto::v1::Reason;
use tokio::sync::watch;

use self::sql::{Pool, Work, sql};
pub(crate) use self::{
    access::{StoredTenant, Token},
    audit::{AuditEntry, AuditFilter},
    capacity::{Resource, Room, Shortage},
    erasures::{Erased, ErasureFilter},
    events::EventFilter,
    network::{Preview, StoredSecret},
    sandboxes::Saved,
    session::{SEATS, Session, SessionLock},
    snapshots::Snapshot,
    units::Holder,
};
use crate::domain::{CallError, Owner, Record, State};

#[derive(Debug, thiserror::Error)]
#[error("the service's database failed: {0}; check its server, or the disk that holds it")]
pub(crate) struct StoreError(#[from] sqlx::Error);

impl From<StoreError> for CallError {
    fn from(error: StoreError) -> Self {
        tracing::error!("{error}");
        // SQLite's code for a full disk, and Postgres's.
        let code = error.0.as_database_error().and_then(|cause| cause.code());
        if matches!(code.as_deref(), Some("13" | "53100")) {
            return CallError::data_folder_full("the disk of the service's database is full");
        }
        CallError::new(Reason::Internal, error.to_string())
    }
}

type Result<T, E = StoreError> = std::result::Result<T, E>;

#[derive(Clone)]
pub(crate) struct Store {
    pool: Pool,
    /// For listings and searches, so that one tenant's cannot hold up another's sandbox.
    readers: Pool,
    new_events: watch::Sender<()>,
}

impl Store {
    /// Takes the write lock at once, so that what is read inside still holds at the commit.
    async fn begin(&self) -> Result<Work> {
        match &self.pool {
            Pool::Sqlite(pool) => Ok(Work::Sqlite(pool.begin_with("BEGIN IMMEDIATE").await?)),
            Pool::Postgres(pool) => {
                // Whatever the server's default: each statement must see what the last holder wrote.
                let mut work = Work::Postgres(pool.begin_with("BEGIN ISOLATION LEVEL READ COMMITTED").await?);
                sql!("SELECT pg_advisory_xact_lock($1::int, 0)", i64::from(session::WRITE_LOCK))
                    .run(&mut work)
                    .await?;
                Ok(work)
            }
        }
    }

    /// For the few statements that the two spell differently.
    fn either(&self, sqlite: &'static str, postgres: &'static str) -> &'static str {
        if matches!(self.pool, Pool::Sqlite(_)) { sqlite } else { postgres }
    }
}

/// Postgres keeps no NUL in text.
pub(crate) fn without_nul(text: &str) -> String {
    text.replace('\0', "\u{fffd}")
}

fn json(value: &impl serde::Serialize) -> String {
    serde_json::json!(value).to_string()
}

fn from_json<T: serde::de::DeserializeOwned>(text: &str) -> sqlx::Result<T> {
    serde_json::from_str(text).map_err(sqlx::Error::decode)
}

/// The time, as exactly as a column keeps it.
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

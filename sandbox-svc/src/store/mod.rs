//! The database: what the service must know after a restart.

mod access;
mod audit;
mod events;
mod heartbeat;
mod network;
mod room;
mod sandboxes;
mod snapshots;
mod units;
mod usage;

use std::{
    path::Path,
    time::{Duration, SystemTime},
};

use berth_proto::v1::Reason;
use sqlx::{
    SqlSafeStr, Sqlite, SqlitePool, Transaction,
    migrate::{MigrateError, Migration, MigrationType, Migrator},
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};
use tokio::sync::watch;
use tonic::Status;

pub(crate) use self::{
    access::{StoredTenant, Token},
    audit::{AuditEntry, AuditFilter},
    events::EventFilter,
    network::{Preview, StoredSecret},
    room::{Resource, Room, Shortage},
    sandboxes::{Details, Owner, Record, Saved, State},
    snapshots::Snapshot,
    units::Holder,
};
use crate::Error;

/// A released migration never changes; the last one's number is the database's format.
const MIGRATIONS: [&str; 2] = [
    include_str!("../../migrations/sqlite/0001_tables.sql"),
    include_str!("../../migrations/sqlite/0002_network.sql"),
];

#[derive(Debug, thiserror::Error)]
#[error("the service's database failed: {0}; check the disk that holds its data folder")]
pub(crate) struct StoreError(#[from] sqlx::Error);

impl From<StoreError> for Status {
    fn from(error: StoreError) -> Self {
        tracing::error!("{error}");
        berth_proto::error(Reason::Internal, error.to_string())
    }
}

type Result<T, E = StoreError> = std::result::Result<T, E>;

#[derive(Clone)]
pub(crate) struct Store {
    pool: SqlitePool,
    /// For listings and searches, so that one tenant's cannot hold up another's sandbox.
    readers: SqlitePool,
    new_events: watch::Sender<()>,
}

impl Store {
    /// With no path, the database lives in memory.
    pub(crate) async fn open(path: Option<&Path>) -> Result<Self, Error> {
        let name = path.map_or("in memory".into(), |path| path.display().to_string());
        let unusable = |cause: &dyn std::fmt::Display| {
            Error(format!(
                "cannot open the database {name}: {cause}; check the file's rights, or restore it from a backup"
            ))
        };
        let options = match path {
            Some(path) => SqliteConnectOptions::new()
                .filename(path)
                .create_if_missing(true)
                .journal_mode(SqliteJournalMode::Wal),
            None => SqliteConnectOptions::new().in_memory(true),
        };
        // One connection: SQLite has one writer anyway, and no command or file call reads the store.
        let pool = SqlitePoolOptions::new()
            .max_connections(1)
            .idle_timeout(None)
            .max_lifetime(None)
            .test_before_acquire(false);
        let readers =
            path.map(|_| SqlitePoolOptions::new().max_connections(4).connect_lazy_with(options.clone()));
        let pool = pool
            .connect_with(options.synchronous(SqliteSynchronous::Full))
            .await
            .map_err(|cause| unusable(&cause))?;
        let migrations = (1..).zip(MIGRATIONS).map(|(version, sql)| {
            Migration::new(version, "".into(), MigrationType::Simple, sql.into_sql_str(), false)
        });
        match Migrator::with_migrations(migrations.collect()).run(&pool).await {
            Ok(()) => Ok(Self {
                readers: readers.unwrap_or_else(|| pool.clone()),
                pool,
                new_events: watch::Sender::new(()),
            }),
            Err(MigrateError::VersionMissing(version)) => Err(Error(format!(
                "the database {name} has format {version}, and this Berth reads up to {}; upgrade Berth",
                MIGRATIONS.len(),
            ))),
            Err(cause) => Err(unusable(&cause)),
        }
    }

    /// Takes the write lock at once, so that what is read inside still holds at the commit.
    async fn begin(&self) -> Result<Transaction<'static, Sqlite>> {
        Ok(self.pool.begin_with("BEGIN IMMEDIATE").await?)
    }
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
    epoch_millis(SystemTime::now())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_first_format_opens_with_its_rows() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("berth.db");
        let old =
            SqlitePool::connect_with(SqliteConnectOptions::new().filename(&path).create_if_missing(true))
                .await
                .unwrap();
        let first = Migration::new(1, "".into(), MigrationType::Simple, MIGRATIONS[0].into_sql_str(), false);
        Migrator::with_migrations(vec![first]).run(&old).await.unwrap();
        let rows = r#"INSERT INTO tenants (name, created_at) VALUES ('t', 0);
            INSERT INTO sandboxes (id, version, unit, tenant, key, state, cause, changed_at, awake, memory, millicpus, labels, details)
            VALUES ('i', 1, 'u', 't', 'ada', 'stopped', 1, 0, 0, 0, 0, '{}', '{"template": "small"}')"#;
        sqlx::raw_sql(rows).execute(&old).await.unwrap();
        old.close().await;
        let store = Store::open(Some(&path)).await.unwrap();
        let details = store.all_sandboxes().await.unwrap().remove(0).details;
        assert_eq!(
            (details.template.as_str(), details.allow, store.secrets().await.unwrap().len()),
            ("small", None, 0)
        );
    }

    #[tokio::test]
    async fn a_newer_format_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("berth.db");
        let store = Store::open(Some(&path)).await.unwrap();
        let newer = "INSERT INTO _sqlx_migrations (version, description, success, checksum, execution_time) VALUES (99, '', 1, x'', 0)";
        sqlx::query(newer).execute(&store.pool).await.unwrap();
        let error = Store::open(Some(&path)).await.err().unwrap().to_string();
        assert!(error.contains("format 99") && error.contains("upgrade"), "{error}");
    }
}

//! The database: what the service must know after a restart.

mod sandboxes;

use std::{
    path::Path,
    time::{Duration, SystemTime},
};

use berth_proto::v1::Reason;
use sqlx::{
    SqlSafeStr, SqlitePool,
    migrate::{MigrateError, Migration, MigrationType, Migrator},
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};
use tonic::Status;

pub(crate) use sandboxes::{Owner, Record, State};

use crate::{Error, new_id};

/// A released migration never changes; the last one's number is the database's format.
const MIGRATIONS: [&str; 1] = [include_str!("../../migrations/sqlite/0001_sandboxes.sql")];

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

pub(crate) struct Store {
    pool: SqlitePool,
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
        let pool = pool
            .connect_with(options.synchronous(SqliteSynchronous::Full))
            .await
            .map_err(|cause| unusable(&cause))?;
        let migrations = (1..).zip(MIGRATIONS).map(|(version, sql)| {
            Migration::new(version, "".into(), MigrationType::Simple, sql.into_sql_str(), false)
        });
        match Migrator::with_migrations(migrations.collect()).run(&pool).await {
            Ok(()) => Ok(Self { pool }),
            Err(MigrateError::VersionMissing(version)) => Err(Error(format!(
                "the database {name} has format {version}, and this Berth reads up to {}; upgrade Berth",
                MIGRATIONS.len(),
            ))),
            Err(cause) => Err(unusable(&cause)),
        }
    }

    /// A name that is unique to this store.
    pub(crate) async fn instance(&self) -> Result<String> {
        let insert = "INSERT INTO settings VALUES ('instance', ?) ON CONFLICT DO UPDATE SET value = value RETURNING value";
        Ok(sqlx::query_scalar(insert).bind(&new_id()[..12]).fetch_one(&self.pool).await?)
    }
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
    async fn a_store_keeps_its_instance_and_refuses_a_newer_format() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("berth.db");
        let first = Store::open(Some(&path)).await.unwrap().instance().await.unwrap();
        let store = Store::open(Some(&path)).await.unwrap();
        assert_eq!(store.instance().await.unwrap(), first);
        assert_ne!(Store::open(None).await.unwrap().instance().await.unwrap(), first);

        let newer = "INSERT INTO _sqlx_migrations (version, description, success, checksum, execution_time) VALUES (99, '', 1, x'', 0)";
        sqlx::query(newer).execute(&store.pool).await.unwrap();
        let error = Store::open(Some(&path)).await.err().unwrap().to_string();
        assert!(error.contains("format 99") && error.contains("upgrade"), "{error}");
    }
}

//! Moving a SQLite database's rows to Postgres.

use std::path::Path;

use berth_database::{CopyError, copy_tables, replace_nul, sql};

use super::{Result, Store, StoreError};
use crate::{Error, domain::CallError};

/// Each table comes after those that it refers to.
pub(super) const TABLES: &[&str] = &[
    "heartbeat",
    "tenants",
    "tokens",
    "sandboxes",
    "spare_units",
    "snapshots",
    "events",
    "audit",
    "secrets",
    "previews",
    "erasures",
    "narrowings",
    "chunks",
    "chunk_uses",
];

impl Store {
    /// Returns whether no service has ever started on this database.
    pub(crate) async fn is_unused(&self) -> Result<bool> {
        Ok(sql!("SELECT NOT EXISTS (SELECT 1 FROM tenants)").one(&self.pool).await?)
    }

    /// Copies this SQLite database to a new file, and opens that.
    pub(crate) async fn copy_to_file(&self, path: &Path) -> Result<Self, Error> {
        let copied = sql!("VACUUM INTO $1", path.to_string_lossy().into_owned()).run(&self.pool).await;
        copied.map_err(|cause| CallError::from(StoreError(cause)))?;
        Self::open(Some(path)).await
    }

    pub(crate) async fn forget_all_chunks(&self) -> Result<()> {
        sql!("DELETE FROM chunk_uses").run(&self.pool).await?;
        sql!("DELETE FROM chunks").run(&self.pool).await?;
        Ok(())
    }

    /// Copies every row of the SQLite database `source`, or none, and returns how many each table has.
    pub(crate) async fn copy_from(&self, source: &Self) -> Result<Vec<(&'static str, usize)>> {
        let Some(source_pool) = source.pool.as_sqlite() else {
            return Err(sqlx::Error::Configuration("only a SQLite database can be copied".into()).into());
        };
        let mut transaction = self.begin().await?;
        // A new database has one row here, which the source's row replaces.
        sql!("DELETE FROM heartbeat").run(&mut transaction).await?;
        let counts = copy_tables(source_pool, &mut transaction, TABLES, replace_nul).await?;

        // New events are numbered after the old ones, so that the cursors which clients hold stay valid.
        let latest_event = source.latest_event().await?;
        sql!("SELECT setval('events_sequence_seq', $1 + 1, false)", latest_event)
            .run(&mut transaction)
            .await?;
        transaction.commit().await?;
        Ok(counts)
    }
}

impl From<CopyError> for StoreError {
    fn from(error: CopyError) -> Self {
        match error {
            CopyError::Source(cause) | CopyError::Target(cause) => Self(cause),
            CopyError::TargetNotEmpty => Self(sqlx::Error::Configuration(error.into())),
        }
    }
}

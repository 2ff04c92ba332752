//! Moving a SQLite database's rows to Postgres.

use berth_database::{CopyError, copy_tables, replace_nul, sql};

use super::{Result, Store, StoreError};

/// Each table comes after those that it refers to.
const TABLES: &[&str] = &[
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
];

impl Store {
    /// Returns whether no service has ever started on this database.
    pub(crate) async fn is_unused(&self) -> Result<bool> {
        Ok(sql!("SELECT NOT EXISTS (SELECT 1 FROM tenants)").one(&self.pool).await?)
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

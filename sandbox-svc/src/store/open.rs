//! Opening the service's database, which is SQLite or Postgres.

use std::{path::Path, sync::Arc, time::Duration};

use berth_database::{FormatRecord, Migrations, OpenError, Pool, PostgresSettings, SqliteSettings};
use tokio::sync::watch;

use super::Store;
use crate::Error;

/// A released migration never changes. Their count is the database's format.
const SQLITE_MIGRATIONS: &[&str] = &[
    include_str!("../../migrations/sqlite/0001_tables.sql"),
    include_str!("../../migrations/sqlite/0002_network.sql"),
    include_str!("../../migrations/sqlite/0003_replicas.sql"),
    include_str!("../../migrations/sqlite/0004_owners.sql"),
    include_str!("../../migrations/sqlite/0005_images.sql"),
    include_str!("../../migrations/sqlite/0006_chunks.sql"),
];
const POSTGRES_MIGRATIONS: &[&str] = &[
    include_str!("../../migrations/postgres/0001_tables.sql"),
    include_str!("../../migrations/postgres/0002_owners.sql"),
    include_str!("../../migrations/postgres/0003_images.sql"),
    include_str!("../../migrations/postgres/0004_chunks.sql"),
];

pub(super) const SQLITE: SqliteSettings = SqliteSettings {
    migrations: Migrations { scripts: SQLITE_MIGRATIONS, record: FormatRecord::Checksums },
    busy_timeout: Duration::from_secs(5),
};

/// The lock numbers start with 0x4245, because the agent service has those that start with 0x4246.
pub(super) const POSTGRES: PostgresSettings = PostgresSettings {
    schema: "berth",
    migrations: Migrations { scripts: POSTGRES_MIGRATIONS, record: FormatRecord::Checksums },
    application_name: Some("berth"),
    max_connections: 6,
    ping_after: Duration::from_secs(5),
    schema_lock: 0x4245_0000,
    liveness_lock: 0x4245_0001,
    session_timeout: Duration::from_secs(15),
    answer_timeout: Duration::from_secs(10),
};

const SQLITE_READERS: u32 = 4;
const POSTGRES_READERS: u32 = 6;

const SQLITE_REMEDY: &str = "check the file's rights, or restore it from a backup";
const POSTGRES_REMEDY: &str =
    "check that Postgres 14 or later runs there, and that the user may make the schema `berth`";

impl Store {
    /// Opens a SQLite file, which the caller must have to itself. With no path, the database is in memory.
    pub(crate) async fn open(path: Option<&Path>) -> Result<Self, Error> {
        let failed = |error| explain(error, SQLITE_REMEDY);
        let Some(path) = path else {
            // A second pool would get a database of its own.
            let pool = Pool::in_memory(SQLITE.migrations).await.map_err(failed)?;
            return Ok(Self::new(pool.clone(), pool));
        };
        let pool = Pool::open(path, &SQLITE).await.map_err(failed)?;
        let readers = pool.for_reading(SQLITE_READERS);
        Ok(Self::new(pool, readers))
    }

    /// Connects to Postgres, where the tables are in the schema `berth`.
    pub(crate) async fn connect(url: &str) -> Result<Self, Error> {
        let pool = Pool::connect(url, &POSTGRES).await.map_err(|error| explain(error, POSTGRES_REMEDY))?;
        let readers = pool.for_reading(POSTGRES_READERS);
        Ok(Self::new(pool, readers))
    }

    fn new(pool: Pool, readers: Pool) -> Self {
        Self { pool, readers, session: Arc::default(), new_events: watch::Sender::new(()) }
    }
}

/// Adds `remedy` to those errors that have none of their own.
fn explain(error: OpenError, remedy: &str) -> Error {
    match error {
        OpenError::Failed { .. } => Error(format!("{error}; {remedy}")),
        _ => Error(error.to_string()),
    }
}

//! Connecting to Postgres, where everything is in the schema `berth_agent`.

use std::time::Duration;

use berth_database::{FormatRecord, Migrations, Pool, PostgresSettings};

use super::{
    Database,
    database::{POSTGRES_REMEDY, open_failure},
};
use crate::Result;

/// A released migration never changes. Their count is the database's format.
const MIGRATIONS: &[&str] = &[
    include_str!("../../migrations/postgres/0001_tables.sql"),
    include_str!("../../migrations/postgres/0002_owners.sql"),
    include_str!("../../migrations/postgres/0003_products.sql"),
];

/// The lock numbers start with 0x4246, because the sandbox service has those that start with 0x4245.
const SETTINGS: PostgresSettings = PostgresSettings {
    schema: "berth_agent",
    migrations: Migrations { scripts: MIGRATIONS, record: FormatRecord::Counter },
    application_name: None,
    max_connections: 8,
    ping_after: Duration::ZERO,
    schema_lock: 0x4246_0000,
    liveness_lock: 0x4246_0001,
    session_timeout: Duration::from_secs(10),
    answer_timeout: Duration::from_secs(8),
};

impl Database {
    /// Connects to Postgres 14 or later, and makes its tables in the schema `berth_agent`. A newer
    /// format is refused.
    pub async fn connect(url: &str) -> Result<Self> {
        let pool = Pool::connect(url, &SETTINGS).await;
        let pool = pool.map_err(|error| open_failure(error, POSTGRES_REMEDY))?;
        Ok(Self::new(pool, None))
    }
}

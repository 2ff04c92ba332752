//! Connecting to Postgres, where everything is in the schema `berth_agent`.

use std::time::Duration;

use sqlx::{
    Connection, Executor, PgConnection,
    postgres::{PgConnectOptions, PgPoolOptions},
    query, query_as, query_scalar,
};

use super::{Database, Pool};
use crate::{Error, Result};

/// A released migration never changes; their count is the database's format.
const MIGRATIONS: [&str; 2] = [
    include_str!("../../migrations/postgres/0001_tables.sql"),
    include_str!("../../migrations/postgres/0002_owners.sql"),
];
/// The first half of an advisory lock's key. The sandbox service has 0x4245____.
const MIGRATION_LOCK: i32 = 0x4246_0000;
const CONNECTIONS: u32 = 8;
const CONNECT_WAIT: Duration = Duration::from_secs(15);
/// A frozen replica's open transaction ends before its session does, so it cannot commit after a takeover.
const SETTINGS: &str = "SET search_path = berth_agent; SET idle_in_transaction_session_timeout = '8s'";

impl Database {
    /// Connects to Postgres 14 or later, and makes its tables in the schema `berth_agent`. A newer
    /// format is refused.
    pub async fn connect(url: &str) -> Result<Self> {
        let invalid = |cause: String| {
            Error::config(format!(
                "the database's URL is not valid ({cause}); write postgres://USER:PASSWORD@HOST/NAME"
            ))
        };
        if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
            return Err(invalid("it is not one of Postgres".into()));
        }
        let options = url.parse::<PgConnectOptions>().map_err(|cause| invalid(cause.to_string()))?;
        // sqlx would send `extra_float_digits` at startup, which PgBouncer refuses.
        let options = options.extra_float_digits(None);
        let database = options.get_database().unwrap_or(options.get_username());
        let name = format!("{database} at {}:{}", options.get_host(), options.get_port());
        let pool = PgPoolOptions::new()
            .max_connections(CONNECTIONS)
            .after_connect(|connection, _| Box::pin(configure(connection)))
            .connect_lazy_with(options.clone());
        let this = Self::new(Pool::Postgres(pool), name);

        // Not from the pool, which would hide the cause behind its retries.
        let connecting = tokio::time::timeout(CONNECT_WAIT, PgConnection::connect_with(&options));
        let connected = connecting.await.map_err(|_| this.failure("it does not answer"))?;
        let connection = connected.map_err(|cause| this.failure(cause))?;
        if connection.server_version_num().is_some_and(|version| version < 14_00_00) {
            return Err(Error::config(format!(
                "the database {} is before Postgres 14; upgrade it",
                this.name
            )));
        }
        this.check_format(this.checked(migrate(connection)).await?, MIGRATIONS.len())?;
        Ok(this)
    }
}

/// Gives a new connection its settings. They are not startup options, since a pooler refuses those.
async fn configure(connection: &mut PgConnection) -> sqlx::Result<()> {
    connection.execute(SETTINGS).await.map(drop)
}

/// Returns the format that it found.
async fn migrate(mut connection: PgConnection) -> sqlx::Result<usize> {
    configure(&mut connection).await?;
    // Before the transaction, so that it sees the tables of whoever had the lock first.
    query("SELECT pg_advisory_lock($1, 0)").bind(MIGRATION_LOCK).execute(&mut connection).await?;
    let mut transaction = connection.begin().await?;
    let select = query_as(
        "SELECT to_regnamespace('berth_agent') IS NOT NULL, to_regclass('berth_agent.format') IS NOT NULL",
    );
    let (has_schema, has_tables): (bool, bool) = select.fetch_one(&mut *transaction).await?;
    // `IF NOT EXISTS` would need the right to make one even where an administrator has.
    if !has_schema {
        transaction.execute("CREATE SCHEMA berth_agent").await?;
    }
    let mut found = 0;
    if has_tables {
        found =
            query_scalar::<_, i64>("SELECT version FROM format").fetch_one(&mut *transaction).await? as usize;
    }
    for (format, sql) in (1_i64..).zip(MIGRATIONS).skip(found) {
        transaction.execute(sql).await?;
        query("UPDATE format SET version = $1").bind(format).execute(&mut *transaction).await?;
    }
    transaction.commit().await?;
    connection.close().await.map(|()| found)
}

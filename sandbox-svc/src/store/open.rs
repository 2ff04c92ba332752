//! Opening either database, and bringing its format up to date.

use std::{fmt::Display, path::Path, str::FromStr, time::Duration};

use sqlx::{
    Connection, Executor, PgConnection, SqlSafeStr,
    migrate::{MigrateError, Migration, MigrationType, Migrator},
    postgres::{PgConnectOptions, PgPoolOptions},
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};
use tokio::{sync::watch, time::timeout};

use super::{Store, sql::Pool};
use crate::Error;

/// A released migration never changes; the last one's number is the database's format.
pub(super) const SQLITE: [&str; 4] = [
    include_str!("../../migrations/sqlite/0001_tables.sql"),
    include_str!("../../migrations/sqlite/0002_network.sql"),
    include_str!("../../migrations/sqlite/0003_replicas.sql"),
    include_str!("../../migrations/sqlite/0004_owners.sql"),
];
const POSTGRES: [&str; 2] = [
    include_str!("../../migrations/postgres/0001_tables.sql"),
    include_str!("../../migrations/postgres/0002_owners.sql"),
];

const PING_AFTER: Duration = Duration::from_secs(5);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

impl Store {
    /// With no path, the database lives in memory.
    pub(crate) async fn open(path: Option<&Path>) -> Result<Self, Error> {
        let name = path.map_or("in memory".into(), |path| path.display().to_string());
        let unusable = |cause: &dyn Display| {
            Error(format!(
                "cannot open the database {name}: {cause}; check the file's rights, or restore it from a backup"
            ))
        };
        let options = match path {
            Some(path) => SqliteConnectOptions::new()
                .filename(path)
                .create_if_missing(true)
                // What is erased must not stay behind in free pages.
                .pragma("secure_delete", "ON")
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
        migrator(&SQLITE).run(&pool).await.map_err(|cause| explain(cause, &name, &SQLITE, unusable))?;
        Ok(Self::on(Pool::Sqlite(pool.clone()), Pool::Sqlite(readers.unwrap_or(pool))))
    }

    /// The tables are in the schema `berth`. No message shows the URL, which may hold a password.
    pub(crate) async fn connect(url: &str) -> Result<Self, Error> {
        let is_postgres = ["postgres://", "postgresql://"].iter().any(|scheme| url.starts_with(scheme));
        let options = PgConnectOptions::from_str(url).ok().filter(|_| is_postgres).ok_or_else(|| {
            Error("the database's URL is not one for Postgres; write it as postgres://USER:PASSWORD@HOST/NAME, with special characters percent-encoded".into())
        })?;
        let name = format!(
            "{} at {}:{}",
            options.get_database().unwrap_or_default(),
            options.get_host(),
            options.get_port()
        );
        let unusable = |cause: &dyn Display| {
            Error(format!(
                "cannot open the database {name}: {cause}; check that Postgres 14 or later runs there, and that the user may make the schema `berth`"
            ))
        };
        // sqlx would send `extra_float_digits` at startup, which PgBouncer refuses.
        let options = options.application_name("berth").extra_float_digits(None);
        let first = timeout(CONNECT_TIMEOUT, PgConnection::connect_with(&options)).await;
        let mut first = first.map_err(|cause| unusable(&cause))?.map_err(|cause| unusable(&cause))?;
        make_schema(&mut first).await.map_err(|cause| unusable(&cause))?;
        let pool = |size| {
            let pool = PgPoolOptions::new().max_connections(size).test_before_acquire(false);
            let pool = pool.after_connect(|connection, _| Box::pin(configure(connection)));
            // A firewall may have forgotten one that was idle.
            let pool = pool.before_acquire(|connection, state| {
                Box::pin(async move {
                    Ok(state.idle_for < PING_AFTER
                        || matches!(timeout(PING_AFTER, connection.ping()).await, Ok(Ok(()))))
                })
            });
            pool.idle_timeout(Duration::from_mins(2)).connect_lazy_with(options.clone())
        };
        let (writers, readers) = (pool(6), pool(6));
        migrator(&POSTGRES)
            .run(&writers)
            .await
            .map_err(|cause| explain(cause, &name, &POSTGRES, unusable))?;
        let _ = first.close().await;
        Ok(Self::on(Pool::Postgres(writers), Pool::Postgres(readers)))
    }

    fn on(pool: Pool, readers: Pool) -> Self {
        Self { pool, readers, new_events: watch::Sender::new(()) }
    }
}

/// Gives a new connection its settings. They are not startup options, since a pooler refuses those.
pub(super) async fn configure(connection: &mut PgConnection) -> sqlx::Result<()> {
    // A replica that is cut off in mid-transaction must not keep the write lock.
    let settings = "SET search_path = berth; \
        SET idle_in_transaction_session_timeout = '15s'; \
        SET client_min_messages = warning";
    connection.execute(settings).await.map(drop)
}

/// It is no failure if the operator or another replica has made it.
async fn make_schema(connection: &mut PgConnection) -> sqlx::Result<()> {
    let exists =
        || sqlx::query_scalar::<_, bool>("SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'berth')");
    if !exists().fetch_one(&mut *connection).await?
        && let Err(cause) = sqlx::query("CREATE SCHEMA berth").execute(&mut *connection).await
        && !exists().fetch_one(connection).await?
    {
        return Err(cause);
    }
    Ok(())
}

pub(super) fn migrator(scripts: &[&'static str]) -> Migrator {
    let migrations = (1..).zip(scripts).map(|(version, &sql)| {
        Migration::new(version, "".into(), MigrationType::Simple, sql.into_sql_str(), false)
    });
    Migrator::with_migrations(migrations.collect())
}

fn explain(
    cause: MigrateError,
    name: &str,
    known: &[&str],
    unusable: impl Fn(&dyn Display) -> Error,
) -> Error {
    match cause {
        MigrateError::VersionMissing(version) => Error(format!(
            "the database {name} has format {version}, and this Berth reads up to {}; upgrade Berth",
            known.len(),
        )),
        cause => unusable(&cause),
    }
}

//! Connecting to Postgres.

mod migrate;
mod session;
mod transaction;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use sqlx::{
    AssertSqlSafe, Connection, Executor, PgConnection, PgExecutor, PgPool,
    postgres::{PgConnectOptions, PgPoolOptions},
};
use tokio::time::timeout;

pub use self::transaction::PostgresTransaction;
use crate::{OpenError, PostgresSettings};

const OLDEST_SERVER_VERSION: u32 = 14_00_00;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const PING_TIMEOUT: Duration = Duration::from_secs(5);
const CLOSE_IDLE_AFTER: Duration = Duration::from_mins(2);
/// The server ends an idle transaction this much sooner than a silent session. The margin is longer
/// than the time between two heartbeats, so a replica that freezes between the fencing check and the
/// commit loses its transaction before anyone can take over its work.
const TRANSACTION_TIMEOUT_MARGIN: Duration = Duration::from_secs(2);

/// The Postgres side of a [`Pool`](crate::Pool).
#[derive(Clone)]
pub struct PostgresPool {
    connections: PgPool,
    settings: &'static PostgresSettings,
    /// The replica that must be alive for a write to commit, once the pool is fenced.
    replica: Arc<OnceLock<i32>>,
}

impl PostgresPool {
    pub(crate) async fn connect(url: &str, settings: &'static PostgresSettings) -> Result<Self, OpenError> {
        let options = connect_options(url, settings)?;
        let pool = Self::new(options.clone(), settings, settings.max_connections);
        let name = pool.name();

        // The first connection is not from the pool, which would hide the cause behind its retries.
        let connection = match timeout(CONNECT_TIMEOUT, PgConnection::connect_with(&options)).await {
            Ok(connected) => connected.map_err(|cause| OpenError::failed(&name, cause))?,
            Err(_) => return Err(OpenError::failed(&name, "it does not answer")),
        };
        if connection.server_version_num().is_some_and(|version| version < OLDEST_SERVER_VERSION) {
            return Err(OpenError::OldServer { name });
        }
        pool.migrate(connection).await?;
        Ok(pool)
    }

    fn new(options: PgConnectOptions, settings: &'static PostgresSettings, max_connections: u32) -> Self {
        let connections = PgPoolOptions::new()
            .max_connections(max_connections)
            .idle_timeout(CLOSE_IDLE_AFTER)
            .after_connect(move |connection, _| Box::pin(configure(connection, settings)))
            // sqlx's own test has no timeout, and a connection that a firewall has dropped never answers.
            .test_before_acquire(false)
            .before_acquire(move |connection, state| {
                let needs_ping = state.idle_for >= settings.ping_after;
                Box::pin(async move { Ok(!needs_ping || answers_ping(connection).await) })
            })
            .connect_lazy_with(options);
        Self { connections, settings, replica: Arc::default() }
    }

    pub(crate) fn with_new_connections(&self, max_connections: u32) -> Self {
        Self::new(self.options(), self.settings, max_connections)
    }

    /// Returns sqlx's pool.
    pub fn connections(&self) -> &PgPool {
        &self.connections
    }

    pub(crate) fn name(&self) -> String {
        let options = self.connections.connect_options();
        let database = options.get_database().unwrap_or(options.get_username());
        format!("{database} at {}:{}", options.get_host(), options.get_port())
    }

    pub(crate) fn fence(&self, replica: i32) {
        self.replica.get_or_init(|| replica);
    }

    pub(crate) fn is_fenced(&self) -> bool {
        self.replica.get().is_some()
    }

    pub(crate) async fn live_replicas(&self) -> sqlx::Result<Vec<i32>> {
        live_replicas(&self.connections, self.settings).await
    }

    fn options(&self) -> PgConnectOptions {
        (*self.connections.connect_options()).clone()
    }
}

fn connect_options(url: &str, settings: &PostgresSettings) -> Result<PgConnectOptions, OpenError> {
    let options =
        url.parse::<PgConnectOptions>().map_err(|cause| OpenError::InvalidUrl(cause.to_string()))?;
    // sqlx would send `extra_float_digits` at startup, which PgBouncer refuses.
    let options = options.extra_float_digits(None);
    Ok(match settings.application_name {
        Some(name) => options.application_name(name),
        None => options,
    })
}

/// Gives a new connection its settings. They are not startup options, because a pooler refuses those.
async fn configure(connection: &mut PgConnection, settings: &PostgresSettings) -> sqlx::Result<()> {
    let schema = settings.schema;
    let transaction_millis = (settings.session_timeout - TRANSACTION_TIMEOUT_MARGIN).as_millis();
    let statements = format!(
        "SET search_path = {schema}; \
         SET idle_in_transaction_session_timeout = {transaction_millis}; \
         SET client_min_messages = warning"
    );
    connection.execute(AssertSqlSafe(statements)).await?;
    Ok(())
}

async fn answers_ping(connection: &mut PgConnection) -> bool {
    matches!(timeout(PING_TIMEOUT, connection.ping()).await, Ok(Ok(())))
}

/// Reads which liveness locks are held. Only exclusive ones count, because the fencing check of a
/// dead replica holds its lock in shared mode for a moment.
async fn live_replicas(executor: impl PgExecutor<'_>, settings: &PostgresSettings) -> sqlx::Result<Vec<i32>> {
    let select = "SELECT objid::integer FROM pg_locks \
        WHERE locktype = 'advisory' AND classid = $1::oid AND objsubid = 2 \
        AND mode = 'ExclusiveLock' AND granted \
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
    sqlx::query_scalar(select).bind(settings.liveness_lock).fetch_all(executor).await
}

//! What differs between the services that use this crate.

use std::time::Duration;

use crate::Migrations;

/// How a service uses a SQLite file.
#[derive(Clone, Copy, Debug)]
pub struct SqliteSettings {
    /// The scripts that make the service's tables.
    pub migrations: Migrations,
    /// How long a statement waits for another connection to release the file.
    pub busy_timeout: Duration,
}

/// How a service uses Postgres.
///
/// Two services can share a database if their schemas and their lock numbers differ. A lock number
/// never changes, because replicas of two releases run side by side during an upgrade.
#[derive(Clone, Copy, Debug)]
pub struct PostgresSettings {
    /// The schema that holds the service's tables. It goes into statements unquoted.
    pub schema: &'static str,
    /// The scripts that make the service's tables.
    pub migrations: Migrations,
    /// The name that the server shows for the connections. If it is `None`, the URL decides.
    pub application_name: Option<&'static str>,
    /// The most connections that one pool opens.
    pub max_connections: u32,
    /// A connection that has been idle for this long is tested before it is used.
    pub ping_after: Duration,
    /// The first half of the advisory lock that stands for the whole schema. It is taken by
    /// [`Pool::begin_exclusive`](crate::Pool::begin_exclusive), and by migrations that keep a
    /// [`FormatRecord::Counter`](crate::FormatRecord::Counter).
    pub schema_lock: i32,
    /// The first half of the advisory lock that a live replica holds. The second half is its id.
    pub liveness_lock: i32,
    /// The server ends a session that has been silent for this long. It must be over two seconds.
    pub session_timeout: Duration,
    /// A replica gives up its session if the server takes this long to answer. It must be shorter
    /// than `session_timeout`, so that a replica which is cut off stops before it is replaced.
    pub answer_timeout: Duration,
}

//! The connections to one database.

use sqlx::{SqlitePool, sqlite::SqlitePoolOptions};

#[cfg(feature = "postgres")]
use crate::PostgresPool;
use crate::{OpenError, PostgresSettings, Session, Transaction};

/// The connections to a SQLite or Postgres database. Clones share them.
///
/// The variants are public for this crate's macros. Other code should not match on them, because
/// `Postgres` exists only with the feature `postgres`.
#[derive(Clone)]
pub enum Pool {
    /// A file, or a database in memory.
    Sqlite(SqlitePool),
    /// A schema on a server.
    #[cfg(feature = "postgres")]
    Postgres(PostgresPool),
}

#[cfg_attr(not(feature = "postgres"), expect(unused_variables))]
impl Pool {
    /// Connects to Postgres 14 or later, makes the schema if it is missing, and migrates it.
    pub async fn connect(url: &str, settings: &'static PostgresSettings) -> Result<Self, OpenError> {
        if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
            return Err(OpenError::InvalidUrl("it is not one for Postgres".into()));
        }
        #[cfg(feature = "postgres")]
        return PostgresPool::connect(url, settings).await.map(Self::Postgres);
        #[cfg(not(feature = "postgres"))]
        Err(OpenError::PostgresNotBuilt)
    }

    /// Returns a second pool for the same file or server, so that slow queries there cannot use up
    /// the connections of this one. It is not fenced, so use it only to read.
    pub fn for_reading(&self, max_connections: u32) -> Self {
        match self {
            Self::Sqlite(pool) => {
                let options = (*pool.connect_options()).clone();
                let pool_options = SqlitePoolOptions::new().max_connections(max_connections);
                Self::Sqlite(pool_options.connect_lazy_with(options))
            }
            #[cfg(feature = "postgres")]
            Self::Postgres(pool) => Self::Postgres(pool.with_new_connections(max_connections)),
        }
    }

    /// Describes the database for a message, without its password.
    pub fn name(&self) -> String {
        match self {
            Self::Sqlite(pool) => pool.connect_options().get_filename().display().to_string(),
            #[cfg(feature = "postgres")]
            Self::Postgres(pool) => pool.name(),
        }
    }

    /// Returns sqlx's pool if the database is SQLite.
    pub fn as_sqlite(&self) -> Option<&SqlitePool> {
        match self {
            Self::Sqlite(pool) => Some(pool),
            #[cfg(feature = "postgres")]
            Self::Postgres(_) => None,
        }
    }

    /// Returns whether the database is Postgres, which several replicas can share.
    pub fn is_postgres(&self) -> bool {
        self.as_sqlite().is_none()
    }

    /// Begins a transaction that will write. On SQLite it takes the file's write lock at once. On
    /// Postgres it runs beside other transactions, and each statement sees what those have committed.
    pub async fn begin(&self) -> sqlx::Result<Transaction> {
        match self {
            Self::Sqlite(pool) => pool.begin_with("BEGIN IMMEDIATE").await.map(Transaction::Sqlite),
            #[cfg(feature = "postgres")]
            Self::Postgres(pool) => pool.begin().await.map(Transaction::Postgres),
        }
    }

    /// Begins a transaction that runs alone among those begun this way, on every replica. No other
    /// one can change what it has read before it commits.
    pub async fn begin_exclusive(&self) -> sqlx::Result<Transaction> {
        match self {
            Self::Sqlite(_) => self.begin().await,
            #[cfg(feature = "postgres")]
            Self::Postgres(pool) => pool.begin_exclusive().await.map(Transaction::Postgres),
        }
    }

    /// Opens a session for a replica. It returns `None` on SQLite, which one process has to itself.
    pub async fn open_session(&self) -> sqlx::Result<Option<Session>> {
        match self {
            Self::Sqlite(_) => Ok(None),
            #[cfg(feature = "postgres")]
            Self::Postgres(pool) => pool.open_session().await.map(Some),
        }
    }

    /// From now on, this pool and its clones commit only while `replica` is alive, as
    /// [`Session::join`] makes it. That covers their transactions, and the single statements of
    /// [`sql!`](crate::sql). A pool belongs to one replica, so only the first call counts.
    pub fn fence(&self, replica: i32) {
        match self {
            Self::Sqlite(_) => {}
            #[cfg(feature = "postgres")]
            Self::Postgres(pool) => pool.fence(replica),
        }
    }

    pub(crate) fn is_fenced(&self) -> bool {
        match self {
            Self::Sqlite(_) => false,
            #[cfg(feature = "postgres")]
            Self::Postgres(pool) => pool.is_fenced(),
        }
    }

    /// Returns the ids of the replicas that are alive. On SQLite there are none.
    pub async fn live_replicas(&self) -> sqlx::Result<Vec<i32>> {
        match self {
            Self::Sqlite(_) => Ok(Vec::new()),
            #[cfg(feature = "postgres")]
            Self::Postgres(pool) => pool.live_replicas().await,
        }
    }
}

//! SQLite or Postgres behind one type, so that each query is written once.

use std::{fmt, sync::Arc};

use sqlx::{PgPool, SqlitePool};

use super::reserve::Reserve;
use crate::{Error, ErrorKind, Result};

/// [`Checkpoints`](crate::Checkpoints) and a [`Store`](crate::Store) in SQLite or Postgres. A
/// checkpoint is committed before the run goes on.
#[derive(Clone)]
pub struct Database {
    pub(crate) pool: Pool,
    /// For messages, so it has no password.
    pub(super) name: Arc<str>,
    /// The replica that writes through this handle. Once it counts as dead, its transactions fail.
    pub(crate) replica: Option<i32>,
    /// Only a SQLite file has one.
    pub(super) reserve: Option<Arc<Reserve>>,
}

#[derive(Clone)]
pub(crate) enum Pool {
    Sqlite(SqlitePool),
    Postgres(PgPool),
}

/// Compiles `$body`, which gives a `sqlx::Result`, for each kind of pool, and awaits it.
macro_rules! on_pool {
    ($database:expr, |$pool:ident| $body:expr) => {
        $database
            .checked(async {
                match &$database.pool {
                    $crate::storage::Pool::Sqlite($pool) => $body,
                    $crate::storage::Pool::Postgres($pool) => $body,
                }
            })
            .await
    };
}

/// Likewise in a transaction, whose commit tells the other replicas `$news`. `$body` gives a plain value.
macro_rules! in_transaction {
    ($database:expr, $news:expr, |$transaction:ident| $body:expr) => {
        $database
            .checked(async {
                match &$database.pool {
                    $crate::storage::Pool::Sqlite(pool) => {
                        $database.make_room(0);
                        let mut $transaction = pool.begin_with("BEGIN IMMEDIATE").await?;
                        let value = $body;
                        $transaction.commit().await.map(|()| value)
                    }
                    $crate::storage::Pool::Postgres(pool) => {
                        let mut $transaction = pool.begin().await?;
                        let value = $body;
                        $crate::storage::commit(pool, $transaction, $database.replica, $news)
                            .await
                            .map(|()| value)
                    }
                }
            })
            .await
    };
}

pub(crate) use {in_transaction, on_pool};

impl Database {
    pub(super) fn new(pool: Pool, name: String) -> Self {
        Self { pool, name: name.into(), replica: None, reserve: None }
    }

    pub(crate) fn is_postgres(&self) -> bool {
        matches!(self.pool, Pool::Postgres(_))
    }

    /// Postgres has no NUL in text. This escape keeps the order of texts, and their prefixes.
    pub(crate) fn escape(&self, text: &str) -> String {
        if self.is_postgres() {
            text.replace('\x01', "\x01\x02").replace('\0', "\x01\x01")
        } else {
            text.into()
        }
    }

    pub(crate) fn unescape(&self, text: String) -> String {
        if self.is_postgres() && text.contains('\x01') {
            return text.replace("\x01\x01", "\0").replace("\x01\x02", "\x01");
        }
        text
    }

    pub(crate) async fn checked<T>(&self, work: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
        work.await.map_err(|cause| {
            // These are SQLite's and Postgres's codes for a full disk.
            let code = cause.as_database_error().and_then(|cause| cause.code());
            if !matches!(code.as_deref(), Some("13" | "53100")) {
                return self.failure(cause);
            }
            let message =
                format!("the disk of the database {} is full; delete threads, or free some room", self.name);
            Error::new(ErrorKind::StorageFull, message)
        })
    }

    pub(super) fn failure(&self, cause: impl fmt::Display) -> Error {
        let remedy = match self.pool {
            Pool::Sqlite(_) => "check its folder's rights and free space",
            Pool::Postgres(_) => "check its URL, and that its server is up",
        };
        Error::new(ErrorKind::Storage, format!("the database {} failed: {cause}; {remedy}", self.name))
    }

    pub(super) fn check_format(&self, found: usize, known: usize) -> Result<()> {
        if found > known {
            let name = &self.name;
            let message = format!(
                "the database {name} has format {found}, and this Berth reads up to {known}; upgrade Berth"
            );
            return Err(Error::new(ErrorKind::Storage, message));
        }
        Ok(())
    }
}

impl fmt::Debug for Database {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Database").field("name", &self.name).finish_non_exhaustive()
    }
}

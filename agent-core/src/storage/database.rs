//! The handle of the agent's database, and the errors that it reports.

use std::{fmt, sync::Arc};

use berth_database::{OpenError, Pool, Transaction, escape_nul, is_disk_full, unescape_nul};
use tokio::sync::OnceCell;

use super::{reserve::Reserve, session::News, vectors::VectorType};
use crate::{Error, ErrorKind, Result};

pub(super) const SQLITE_REMEDY: &str = "check its folder's rights and free space";
pub(super) const POSTGRES_REMEDY: &str = "check its URL, and that its server is up";

/// [`Checkpoints`](crate::Checkpoints) and a [`Store`](crate::Store) in SQLite or Postgres. A
/// checkpoint is committed before the run goes on.
#[derive(Clone)]
pub struct Database {
    pub(crate) pool: Pool,
    /// What messages call the database. It has no password in it.
    pub(super) name: Arc<str>,
    /// The replica that writes through this handle. Once it has lost its session, its transactions fail.
    pub(crate) replica: Option<i32>,
    /// The room that is set aside on the disk. Only a SQLite file has that.
    pub(super) reserve: Option<Arc<Reserve>>,
    pub(super) vector_type: Arc<OnceCell<VectorType>>,
}

/// Compiles `$body`, which gives a `sqlx::Result`, for each kind of pool, and awaits it.
macro_rules! on_pool {
    ($database:expr, |$pool:ident| $body:expr) => {
        $database.checked(async { berth_database::with_pool!(&$database.pool, |$pool| $body) }).await
    };
}

/// Compiles `$body`, which gives a plain value, for each kind of connection, and runs it in a
/// transaction. The commit tells the other replicas `$news`. If `$body` returns early, nothing is stored.
macro_rules! in_transaction {
    ($database:expr, $news:expr, |$connection:ident| $body:expr) => {
        $database
            .checked(async {
                let mut transaction = $database.begin($news).await?;
                let value = berth_database::with_transaction!(&mut transaction, |$connection| $body);
                transaction.commit().await.map(|()| value)
            })
            .await
    };
}

pub(crate) use {in_transaction, on_pool};

impl Database {
    pub(super) fn new(pool: Pool, reserve: Option<Reserve>) -> Self {
        let name = pool.name().into();
        Self { pool, name, replica: None, reserve: reserve.map(Arc::new), vector_type: Arc::default() }
    }

    pub(crate) fn is_postgres(&self) -> bool {
        self.pool.is_postgres()
    }

    /// Begins a transaction. If this handle is a replica's, the commit is fenced, and sends `news`.
    pub(crate) async fn begin(&self, news: Option<News>) -> sqlx::Result<Transaction> {
        self.make_room(0);
        let mut transaction = self.pool.begin().await?;
        if let Some(replica) = self.replica
            && self.is_postgres()
        {
            transaction.fence(replica);
            if let Some(news) = news {
                news.send_on_commit(&mut transaction, replica);
            }
        }
        Ok(transaction)
    }

    /// Encodes a text for this database, because Postgres cannot store the character NUL.
    pub(crate) fn escape(&self, text: &str) -> String {
        if self.is_postgres() { escape_nul(text) } else { text.into() }
    }

    /// Restores a text that was stored through [`Self::escape`].
    pub(crate) fn unescape(&self, text: String) -> String {
        if self.is_postgres() { unescape_nul(text) } else { text }
    }

    /// Awaits `work`, and turns its failure into an error that names the database and a remedy.
    pub(crate) async fn checked<T>(&self, work: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
        work.await.map_err(|cause| self.query_failure(cause))
    }

    pub(super) fn query_failure(&self, cause: sqlx::Error) -> Error {
        if is_disk_full(&cause) { disk_full(&self.name) } else { self.failure(cause) }
    }

    pub(super) fn failure(&self, cause: impl fmt::Display) -> Error {
        let remedy = if self.is_postgres() { POSTGRES_REMEDY } else { SQLITE_REMEDY };
        failure(&self.name, cause, remedy)
    }
}

impl fmt::Debug for Database {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Database").field("name", &self.name).finish_non_exhaustive()
    }
}

/// Converts a failure to open a database. `remedy` is added to those errors that have none of their own.
pub(super) fn open_failure(error: OpenError, remedy: &str) -> Error {
    match &error {
        OpenError::Failed { name, .. } if error.is_disk_full() => disk_full(name),
        OpenError::Failed { name, cause } => failure(name, cause, remedy),
        OpenError::NewerFormat { .. } => Error::new(ErrorKind::Storage, error.to_string()),
        OpenError::InvalidUrl(_) | OpenError::PostgresNotBuilt | OpenError::OldServer { .. } => {
            Error::config(error.to_string())
        }
    }
}

fn disk_full(name: &str) -> Error {
    let message = format!("the disk of the database {name} is full; delete threads, or free some room");
    Error::new(ErrorKind::StorageFull, message)
}

fn failure(name: &str, cause: impl fmt::Display, remedy: &str) -> Error {
    Error::new(ErrorKind::Storage, format!("the database {name} failed: {cause}; {remedy}"))
}

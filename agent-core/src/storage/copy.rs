//! Copying all of a database: from SQLite to Postgres, into a backup, and out of one.

use std::path::Path;

use berth_database::{CopyError, Pool, Transaction, copy_tables, escape_nul, sql, unescape_nul};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use tokio::io::AsyncBufRead;

use super::{Database, sqlite::SETTINGS};
use crate::{Error, ErrorKind, Result};

const TABLES: &[&str] = &[
    "threads",
    "checkpoints",
    "store",
    "served",
    "events",
    "sizes",
    "erasure_cursors",
    "cleanups",
    "tenant_names",
    "runs",
    "inputs",
    "audit",
    "spending",
    "budgets",
];

impl Database {
    /// Streams everything in the database as it is at one instant, even while it is in use.
    pub fn export(&self) -> impl Stream<Item = Result<Bytes>> + Send + use<> {
        let database = self.clone();
        let rows = self.pool.dump(TABLES.into(), &SETTINGS, unescape_nul);
        rows.map_ok(Bytes::from).map_err(move |cause| database.query_failure(cause))
    }

    /// Makes a new SQLite file with what [`Self::export`] wrote.
    pub async fn import(path: impl AsRef<Path>, export: impl AsyncBufRead + Unpin) -> Result<()> {
        let path = path.as_ref();
        if path.exists() {
            return Err(Error::new(
                ErrorKind::Conflict,
                format!("{} exists; name a new file", path.display()),
            ));
        }
        let loaded = Pool::load(path, &SETTINGS, export, |_| true).await;
        loaded.map_err(|cause| {
            Error::new(ErrorKind::Storage, format!("cannot load the agent's database: {cause}"))
        })
    }

    /// Copies all of this SQLite file into an empty Postgres, in one transaction, and returns how
    /// many threads that was. It is refused while an agent service uses the file.
    pub async fn copy_to(&self, target: &Self) -> Result<u64> {
        let (Some(source), true) = (self.pool.as_sqlite(), target.is_postgres()) else {
            return Err(Error::config(
                "a copy goes from SQLite to Postgres; `open` the one and `connect` the other",
            ));
        };
        let _file_lock = self.hold_file()?;
        let mut transaction = target.checked(target.pool.begin()).await?;
        match copy_tables(source, &mut transaction, TABLES, escape_nul).await {
            Ok(_) => target.checked(finish_copy(transaction)).await,
            Err(CopyError::Source(cause)) => Err(self.query_failure(cause)),
            Err(CopyError::Target(cause)) => Err(target.query_failure(cause)),
            Err(CopyError::TargetNotEmpty) => {
                let name = &target.name;
                let message = format!("the database {name} has an agent's data already; name an empty one");
                Err(Error::new(ErrorKind::Conflict, message))
            }
        }
    }
}

/// Has new threads numbered after the copied ones, commits, and returns how many threads there are.
async fn finish_copy(mut transaction: Transaction) -> sqlx::Result<u64> {
    let set_sequence = "SELECT setval(pg_get_serial_sequence('served', 'number'), max(number)) FROM served";
    sql!(set_sequence).run(&mut transaction).await?;
    let count = "SELECT count(*) FROM (SELECT id FROM threads UNION SELECT id FROM served) AS ids";
    let threads: i64 = sql!(count).one(&mut transaction).await?;
    transaction.commit().await?;
    Ok(threads as u64)
}

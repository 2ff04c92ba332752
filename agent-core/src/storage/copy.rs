//! Moving a SQLite file's contents to Postgres.

use berth_database::{CopyError, Transaction, copy_tables, escape_nul, sql};

use super::Database;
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
];

impl Database {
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

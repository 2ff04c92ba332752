//! Copying a service's tables from SQLite to Postgres.

use futures_util::TryStreamExt;
use sqlx::{AssertSqlSafe, SqliteConnection, SqlitePool};

use crate::{Query, Row, Transaction, Value, sql};

/// One `INSERT` has at most this many rows, which keeps it within Postgres's limit on parameters.
const BATCH_ROWS: usize = 500;
/// An `INSERT` is also sent once its values have this many bytes, because a row can hold megabytes.
const BATCH_BYTES: usize = 4 << 20;

/// Why a copy failed.
#[derive(Debug, thiserror::Error)]
pub enum CopyError {
    /// SQLite could not be read.
    #[error(transparent)]
    Source(sqlx::Error),
    /// Postgres could not be written.
    #[error(transparent)]
    Target(sqlx::Error),
    /// One of the tables in Postgres has rows.
    #[error("the Postgres database has data already")]
    TargetNotEmpty,
}

/// Copies `tables` from one snapshot of `source` into a transaction on Postgres, and returns how many
/// rows each has. The caller then sets its sequences and commits.
///
/// Each table must come after those that it refers to, and must be empty in Postgres. Columns are
/// matched by name. Every text goes through `encode_text`, which must leave no NUL in it.
pub async fn copy_tables(
    source: &SqlitePool,
    target: &mut Transaction,
    tables: &[&'static str],
    encode_text: fn(&str) -> String,
) -> Result<Vec<(&'static str, usize)>, CopyError> {
    // Reading a large file may leave the transaction idle for longer than the server usually allows.
    let no_timeout = sql!("SET LOCAL idle_in_transaction_session_timeout = 0");
    no_timeout.run(&mut *target).await.map_err(CopyError::Target)?;
    for table in tables {
        if !lock_if_empty(target, table).await.map_err(CopyError::Target)? {
            return Err(CopyError::TargetNotEmpty);
        }
    }
    let mut snapshot = source.begin().await.map_err(CopyError::Source)?;
    let mut counts = Vec::new();
    for &table in tables {
        let count = copy_table(&mut snapshot, target, table, encode_text).await?;
        counts.push((table, count));
    }
    Ok(counts)
}

/// Returns whether the table is empty. If it is, nobody else can write to it until the transaction ends.
async fn lock_if_empty(target: &mut Transaction, table: &str) -> sqlx::Result<bool> {
    let is_empty = || sql!(AssertSqlSafe(format!("SELECT NOT EXISTS (SELECT FROM {table})")));
    // It is checked before the lock too, so that a mistaken copy does not hold up a running service.
    if !is_empty().one::<bool>(&mut *target).await? {
        return Ok(false);
    }
    sql!(AssertSqlSafe(format!("LOCK TABLE {table} IN EXCLUSIVE MODE"))).run(&mut *target).await?;
    is_empty().one(target).await
}

async fn copy_table(
    source: &mut SqliteConnection,
    target: &mut Transaction,
    table: &str,
    encode_text: fn(&str) -> String,
) -> Result<usize, CopyError> {
    let select_columns = "SELECT column_name::text, data_type::text FROM information_schema.columns \
        WHERE table_schema = current_schema() AND table_name = $1 ORDER BY ordinal_position";
    let columns: Vec<(String, String)> =
        sql!(select_columns, table).all(&mut *target).await.map_err(CopyError::Target)?;

    let mut rows = sqlx::query(AssertSqlSafe(format!("SELECT * FROM {table}"))).fetch(source);
    let mut batch = Batch::default();
    let mut count = 0;
    while let Some(row) = rows.try_next().await.map_err(CopyError::Source)? {
        let values = read_values(&row.into(), &columns, encode_text).map_err(CopyError::Source)?;
        batch.add_row(values);
        count += 1;
        if batch.is_full() {
            std::mem::take(&mut batch).insert(target, table).await.map_err(CopyError::Target)?;
        }
    }
    batch.insert(target, table).await.map_err(CopyError::Target)?;
    Ok(count)
}

/// Reads a row of SQLite as the types that its `columns` have in Postgres.
fn read_values(
    row: &Row,
    columns: &[(String, String)],
    encode_text: fn(&str) -> String,
) -> sqlx::Result<Vec<Value>> {
    let mut values = Vec::new();
    for (name, postgres_type) in columns {
        let name = name.as_str();
        values.push(match postgres_type.as_str() {
            "bigint" | "integer" => Value::Integer(row.get(name)?),
            "boolean" => Value::Boolean(row.get(name)?),
            "bytea" => Value::Bytes(row.get(name)?),
            _ => Value::Text(row.get::<Option<String>>(name)?.as_deref().map(encode_text)),
        });
    }
    Ok(values)
}

/// The rows of one `INSERT`.
#[derive(Default)]
struct Batch {
    /// The parameters of each row, such as `($1,$2)`.
    tuples: Vec<String>,
    values: Vec<Value>,
    bytes: usize,
}

impl Batch {
    fn add_row(&mut self, values: Vec<Value>) {
        let mut parameters = Vec::new();
        for value in values {
            self.bytes += match &value {
                Value::Text(Some(text)) => text.len(),
                Value::Bytes(bytes) => bytes.len(),
                _ => 0,
            };
            self.values.push(value);
            parameters.push(format!("${}", self.values.len()));
        }
        self.tuples.push(format!("({})", parameters.join(",")));
    }

    fn is_full(&self) -> bool {
        self.tuples.len() >= BATCH_ROWS || self.bytes >= BATCH_BYTES
    }

    async fn insert(self, target: &mut Transaction, table: &str) -> sqlx::Result<()> {
        if !self.tuples.is_empty() {
            let insert = format!("INSERT INTO {table} VALUES {}", self.tuples.join(","));
            Query::new(AssertSqlSafe(insert), self.values).run(target).await?;
        }
        Ok(())
    }
}

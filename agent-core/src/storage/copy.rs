//! Moving a SQLite file's contents to Postgres.

use futures_util::TryStreamExt;
use sqlx::{AssertSqlSafe, Executor, PgConnection, QueryBuilder, Row, SqliteConnection, query, query_scalar};

use self::Kind::*;
use super::{Database, Pool};
use crate::{Error, ErrorKind, Result};

const ROWS_AT_ONCE: usize = 64;

#[derive(Clone, Copy)]
enum Kind {
    Text,
    Number,
    Blob,
    Flag,
}

/// Both databases have the columns in this order.
const TABLES: [(&str, &[Kind]); 9] = [
    ("threads", &[Text, Text, Text, Number, Number]),
    ("checkpoints", &[Text, Number, Text]),
    ("store", &[Text, Text, Blob, Number]),
    ("served", &[Number, Text, Text, Text, Text, Number, Flag, Text, Number, Flag]),
    ("events", &[Text, Number, Text, Text]),
    ("sizes", &[Text, Text, Text, Number, Number]),
    ("erasure_cursors", &[Text, Number, Number]),
    ("cleanups", &[Text, Text, Text, Number, Number, Text]),
    ("tenant_names", &[Text, Number]),
];

impl Database {
    /// Copies all of this SQLite file into an empty Postgres, in one transaction, and returns how
    /// many threads that was. It is refused while an agent service uses the file.
    pub async fn copy_to(&self, target: &Self) -> Result<u64> {
        let (Pool::Sqlite(from), Pool::Postgres(to)) = (&self.pool, &target.pool) else {
            return Err(Error::config(
                "a copy goes from SQLite to Postgres; `open` the one and `connect` the other",
            ));
        };
        let _alone = self.hold_file()?;
        let (mut from, mut to) = (self.checked(from.begin()).await?, target.checked(to.begin()).await?);
        if target.checked(lock_and_find_data(&mut to)).await? {
            let message =
                format!("the database {} has an agent's data already; name an empty one", target.name);
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        for (table, kinds) in TABLES {
            self.copy_table(&mut from, (target, &mut to), table, kinds).await?;
        }
        target
            .checked(async {
                to.execute(
                    "SELECT setval(pg_get_serial_sequence('served', 'number'), max(number)) FROM served",
                )
                .await?;
                let threads: i64 = query_scalar(
                    "SELECT count(*) FROM (SELECT id FROM threads UNION SELECT id FROM served) AS ids",
                )
                .fetch_one(&mut *to)
                .await?;
                to.commit().await.map(|()| threads as u64)
            })
            .await
    }

    async fn copy_table(
        &self,
        from: &mut SqliteConnection,
        (target, to): (&Self, &mut PgConnection),
        table: &str,
        kinds: &[Kind],
    ) -> Result<()> {
        let select = query(AssertSqlSafe(format!("SELECT * FROM {table}")));
        let mut batches = select.fetch(from).try_chunks(ROWS_AT_ONCE);
        while let Some(rows) = batches.try_next().await.map_err(|cause| self.failure(cause.1))? {
            let mut insert = QueryBuilder::<sqlx::Postgres>::new(format!("INSERT INTO {table} "));
            let mut read = Ok(());
            insert.push_values(&rows, |mut values, row| {
                for (at, kind) in kinds.iter().enumerate() {
                    let bound = match kind {
                        Text => row.try_get(at).map(|text| _ = values.push_bind(target.escape(text))),
                        Number => row.try_get(at).map(|number: i64| _ = values.push_bind(number)),
                        Blob => row.try_get(at).map(|bytes: Vec<u8>| _ = values.push_bind(bytes)),
                        Flag => row.try_get(at).map(|flag: bool| _ = values.push_bind(flag)),
                    };
                    if bound.is_err() {
                        read = bound;
                    }
                }
            });
            read.map_err(|cause| self.failure(cause))?;
            target.checked(insert.build().execute(&mut *to)).await?;
        }
        Ok(())
    }
}

async fn lock_and_find_data(connection: &mut PgConnection) -> sqlx::Result<bool> {
    connection.execute("SET LOCAL idle_in_transaction_session_timeout = 0").await?;
    for (table, _) in TABLES {
        let any = || query_scalar(AssertSqlSafe(format!("SELECT EXISTS (SELECT FROM {table})")));
        // Also before the lock, so that a mistaken copy does not hold up a service.
        if any().fetch_one(&mut *connection).await? {
            return Ok(true);
        }
        query(AssertSqlSafe(format!("LOCK TABLE {table} IN EXCLUSIVE MODE")))
            .execute(&mut *connection)
            .await?;
        if any().fetch_one(&mut *connection).await? {
            return Ok(true);
        }
    }
    Ok(false)
}

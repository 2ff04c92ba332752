//! A database's rows as a stream of JSON lines, which either database can write and SQLite can load.
//!
//! The first line has the format of the SQLite database that the rows fit. Each table that has rows follows as a
//! line with its name and columns, and then a line for each row. The last line marks the end.

use std::path::Path;

use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::{Stream, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use sqlx::{AssertSqlSafe, Column, Row, TypeInfo, ValueRef};
use tokio::{
    io::{AsyncBufRead, AsyncBufReadExt},
    sync::mpsc,
};

use crate::{Migrations, Pool, Query, SqliteSettings, Transaction, Value, sql, with_pool};

/// Lines are sent once they add up to this much.
const BATCH_BYTES: usize = 256 << 10;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Line {
    Format(usize),
    Table { name: String, columns: Vec<String> },
    Row(Vec<Cell>),
    End,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Cell {
    Null,
    Integer(i64),
    Text(String),
    Bytes { base64: String },
}

/// Why rows could not be loaded.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// The rows come from a later release.
    #[error("it has format {found}, and this Berth reads up to {known}; upgrade Berth")]
    NewerFormat {
        /// The format of the rows.
        found: usize,
        /// The newest format that this program has.
        known: usize,
    },
    /// The rows could not be read, or the file could not be written.
    #[error("{0}")]
    Failed(String),
}

fn failed(cause: impl std::fmt::Display) -> LoadError {
    LoadError::Failed(cause.to_string())
}

fn add_line(batch: &mut Vec<u8>, line: &Line) -> sqlx::Result<()> {
    serde_json::to_writer(&mut *batch, line).map_err(sqlx::Error::decode)?;
    batch.push(b'\n');
    Ok(())
}

impl Pool {
    /// Streams the rows of `tables` as they are at one instant. Each table must come after those that it refers to.
    /// `sqlite` says how the same tables are made in SQLite, and every text from Postgres goes through `decode_text`.
    pub fn dump(
        &self,
        tables: Vec<&'static str>,
        sqlite: &SqliteSettings,
        decode_text: fn(String) -> String,
    ) -> impl Stream<Item = sqlx::Result<Vec<u8>>> + Send + use<> {
        // The reader may be slow, so it gets a connection that nothing else waits for.
        let pool = self.for_reading(1);
        let format = sqlite.migrations.scripts.len();
        let (sender, mut receiver) = mpsc::channel(1);
        tokio::spawn(async move {
            if let Err(cause) = pool.send_rows(&tables, format, decode_text, &sender).await {
                let _ = sender.send(Err(cause)).await;
            }
        });
        stream::poll_fn(move |context| receiver.poll_recv(context))
    }

    async fn send_rows(
        &self,
        tables: &[&str],
        format: usize,
        decode_text: fn(String) -> String,
        sender: &mpsc::Sender<sqlx::Result<Vec<u8>>>,
    ) -> sqlx::Result<()> {
        let (begin, decode_text) = if self.is_postgres() {
            let begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; \
                SET LOCAL idle_in_transaction_session_timeout = 0; SET LOCAL statement_timeout = 0";
            (begin, decode_text)
        } else {
            ("BEGIN", std::convert::identity as fn(String) -> String)
        };
        let mut batch = Vec::new();
        add_line(&mut batch, &Line::Format(format))?;
        with_pool!(self, |pool| {
            let mut instant = pool.begin_with(begin).await?;
            for table in tables {
                // The same order each time lets a backup share the rows that have not changed.
                let select = AssertSqlSafe(format!("SELECT * FROM {table} ORDER BY 1, 2"));
                let mut rows = sqlx::query(select).fetch(&mut *instant);
                let mut is_first = true;
                while let Some(row) = rows.try_next().await? {
                    if std::mem::take(&mut is_first) {
                        let columns = row.columns().iter().map(|column| column.name().into()).collect();
                        add_line(&mut batch, &Line::Table { name: (*table).into(), columns })?;
                    }
                    let mut cells = Vec::new();
                    for index in 0..row.len() {
                        let value = row.try_get_raw(index)?;
                        cells.push(match value.type_info().name() {
                            _ if value.is_null() => Cell::Null,
                            "INTEGER" | "INT8" => Cell::Integer(row.try_get(index)?),
                            "INT4" => Cell::Integer(row.try_get::<i32, _>(index)?.into()),
                            "BOOL" => Cell::Integer(row.try_get::<bool, _>(index)?.into()),
                            "BLOB" | "BYTEA" => Cell::Bytes {
                                base64: BASE64_STANDARD.encode(row.try_get::<Vec<u8>, _>(index)?),
                            },
                            _ => Cell::Text(decode_text(row.try_get(index)?)),
                        });
                    }
                    add_line(&mut batch, &Line::Row(cells))?;
                    if batch.len() >= BATCH_BYTES
                        && sender.send(Ok(std::mem::take(&mut batch))).await.is_err()
                    {
                        return Ok(());
                    }
                }
            }
        });
        add_line(&mut batch, &Line::End)?;
        let _ = sender.send(Ok(batch)).await;
        Ok(())
    }

    /// Makes a new SQLite file with the rows that [`Self::dump`] wrote, of the tables that `is_wanted` accepts. The
    /// file has the format of those rows, and is migrated when it is next opened.
    pub async fn load(
        path: &Path,
        settings: &SqliteSettings,
        rows: impl AsyncBufRead + Unpin,
        is_wanted: fn(&str) -> bool,
    ) -> Result<(), LoadError> {
        let mut lines = rows.lines();
        let mut next_line = async || {
            let line =
                lines.next_line().await.map_err(failed)?.ok_or_else(|| failed("its rows are cut short"))?;
            serde_json::from_str::<Line>(&line).map_err(failed)
        };
        let Line::Format(found) = next_line().await? else { return Err(failed("its rows name no format")) };
        let known = settings.migrations.scripts.len();
        let scripts =
            settings.migrations.scripts.get(..found).ok_or(LoadError::NewerFormat { found, known })?;
        let migrations = Migrations { scripts, ..settings.migrations };
        let pool = Self::open(path, &SqliteSettings { migrations, ..*settings }).await.map_err(failed)?;

        let mut transaction = pool.begin().await.map_err(failed)?;
        let mut insert = None;
        loop {
            match (next_line().await?, &insert) {
                (Line::Table { name, .. }, _) if !is_wanted(&name) => insert = None,
                (Line::Table { name, columns }, _) => {
                    insert = Some(begin_table(&mut transaction, &name, &columns).await.map_err(failed)?);
                }
                (Line::Row(cells), Some(insert)) => {
                    let values = cells.into_iter().map(Value::try_from).collect::<Result<_, _>>()?;
                    Query::new(AssertSqlSafe(insert.clone()), values)
                        .run(&mut transaction)
                        .await
                        .map_err(failed)?;
                }
                (Line::Row(_) | Line::Format(_), _) => {}
                (Line::End, _) => break,
            }
        }
        transaction.commit().await.map_err(failed)?;
        pool.close().await;
        Ok(())
    }

    /// Closes the connections. A SQLite database is then whole in its one file.
    pub async fn close(&self) {
        with_pool!(self, |pool| pool.close().await);
    }
}

/// Empties a table of any row that its migration made, and returns the statement that adds one.
async fn begin_table(transaction: &mut Transaction, name: &str, columns: &[String]) -> sqlx::Result<String> {
    let quote = |name: &str| format!("\"{}\"", name.replace('"', "\"\""));
    sql!(AssertSqlSafe(format!("DELETE FROM {}", quote(name)))).run(transaction).await?;
    let names: Vec<String> = columns.iter().map(|name| quote(name)).collect();
    Ok(format!(
        "INSERT INTO {} ({}) VALUES ({})",
        quote(name),
        names.join(","),
        vec!["?"; names.len()].join(",")
    ))
}

impl TryFrom<Cell> for Value {
    type Error = LoadError;

    fn try_from(cell: Cell) -> Result<Self, LoadError> {
        Ok(match cell {
            Cell::Null => Self::Integer(None),
            Cell::Integer(number) => number.into(),
            Cell::Text(text) => text.into(),
            Cell::Bytes { base64 } => Self::Bytes(BASE64_STANDARD.decode(base64).map_err(failed)?),
        })
    }
}

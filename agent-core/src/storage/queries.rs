//! Checkpoints and the store, in SQL.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use async_trait::async_trait;
use bytes::Bytes;
use serde_json::json;
use sqlx::{AssertSqlSafe, query, query_as, query_scalar};

use super::{Database, Embedder, SearchResults, Store, StoreItem, conflict, in_transaction, on_pool};
use crate::{Checkpoints, Result, Standing, ThreadInfo};

/// Adds `$2` bytes to the size of the served thread `$1`. It changes no row once that thread is deleted.
pub(crate) const GROW: &str = "UPDATE sizes SET history_bytes = history_bytes + $2 WHERE thread = $1 \
    RETURNING history_bytes + record_bytes";

#[async_trait]
impl Checkpoints for Database {
    async fn append(&self, info: &ThreadInfo, records: Vec<String>) -> Result<()> {
        let known =
            info.checkpoints.checked_sub(records.len() as u64).ok_or_else(|| conflict(&info.id))? as i64;
        // One statement checks the count and locks the row, so of two rivals one changes nothing.
        let advance = if known == 0 {
            "INSERT INTO threads (id, title, standing, checkpoints, updated_at) VALUES ($1, $2, $3, $4, $5) \
             ON CONFLICT (id) DO UPDATE SET title = $2, standing = $3, checkpoints = $4, updated_at = $5 \
             WHERE threads.checkpoints = $6"
        } else {
            "UPDATE threads SET title = $2, standing = $3, checkpoints = $4, updated_at = $5 \
             WHERE id = $1 AND checkpoints = $6"
        };
        let id = self.escape(&info.id);
        let bytes = records.iter().map(String::len).sum::<usize>() as i64;
        let is_next = in_transaction!(self, None, |transaction| {
            // A run that was stopped by an erasure may still have a checkpoint on its way.
            if self.replica.is_some()
                && query(GROW).bind(&id).bind(bytes).fetch_all(&mut *transaction).await?.is_empty()
            {
                return Ok(false);
            }
            let advanced = query(advance)
                .bind(&id)
                .bind(self.escape(&info.title))
                .bind(json!(info.standing).as_str())
                .bind(info.checkpoints as i64)
                .bind(micros(info.updated))
                .bind(known)
                .execute(&mut *transaction)
                .await?;
            let is_next = advanced.rows_affected() > 0;
            if is_next {
                for (number, record) in (known + 1..).zip(&records) {
                    let insert =
                        query("INSERT INTO checkpoints (thread, number, record) VALUES ($1, $2, $3)");
                    insert
                        .bind(&id)
                        .bind(number)
                        .bind(self.escape(record))
                        .execute(&mut *transaction)
                        .await?;
                }
            }
            is_next
        })?;
        is_next.then_some(()).ok_or_else(|| conflict(&info.id))
    }

    async fn records(&self, id: &str) -> Result<Vec<String>> {
        self.records_from(id, 1).await
    }

    async fn records_from(&self, id: &str, first: u64) -> Result<Vec<String>> {
        let select = "SELECT record FROM checkpoints WHERE thread = $1 AND number >= $2 ORDER BY number";
        let first = first.max(1) as i64;
        let records: Vec<String> = on_pool!(self, |pool| {
            query_scalar(select).bind(self.escape(id)).bind(first).fetch_all(pool).await
        })?;
        Ok(records.into_iter().map(|record| self.unescape(record)).collect())
    }

    /// The copy is the checkpoint with the number 0, so whatever deletes or migrates a thread takes it along.
    async fn cache_state(&self, id: &str, state: String) -> Result<()> {
        if !self.has_room().await? {
            return Ok(());
        }
        let upsert = "INSERT INTO checkpoints (thread, number, record) VALUES ($1, 0, $2) \
            ON CONFLICT (thread, number) DO UPDATE SET record = excluded.record";
        let (id, state) = (self.escape(id), self.escape(&state));
        in_transaction!(self, None, |transaction| {
            // The lock on the thread's row keeps the copy from outliving a deletion.
            let lock = query("UPDATE threads SET checkpoints = checkpoints WHERE id = $1");
            if lock.bind(&id).execute(&mut *transaction).await?.rows_affected() > 0 {
                query(upsert).bind(&id).bind(&state).execute(&mut *transaction).await?;
            }
        })
    }

    async fn cached_state(&self, id: &str) -> Result<Option<String>> {
        let select = "SELECT record FROM checkpoints WHERE thread = $1 AND number = 0";
        let state: Option<String> =
            on_pool!(self, |pool| query_scalar(select).bind(self.escape(id)).fetch_optional(pool).await)?;
        Ok(state.map(|state| self.unescape(state)))
    }

    async fn threads(&self) -> Result<Vec<ThreadInfo>> {
        let select =
            "SELECT id, title, standing, checkpoints, updated_at FROM threads ORDER BY updated_at DESC";
        let rows: Vec<(String, String, String, i64, i64)> =
            on_pool!(self, |pool| query_as(select).fetch_all(pool).await)?;
        let info = |(id, title, standing, checkpoints, updated): (String, String, String, i64, i64)| {
            let standing = serde_json::from_value(standing.into()).unwrap_or(Standing::Unfinished);
            ThreadInfo::new(
                &self.unescape(id),
                &self.unescape(title),
                standing,
                checkpoints as u64,
                time(updated),
            )
        };
        Ok(rows.into_iter().map(info).collect())
    }

    async fn delete_thread(&self, id: &str) -> Result<bool> {
        let id = self.escape(id);
        let existed = in_transaction!(self, None, |transaction| {
            // First, since its lock keeps out new checkpoints.
            let deleted =
                query("DELETE FROM threads WHERE id = $1").bind(&id).execute(&mut *transaction).await?;
            let existed = deleted.rows_affected() > 0;
            if existed {
                query("DELETE FROM checkpoints WHERE thread = $1")
                    .bind(&id)
                    .execute(&mut *transaction)
                    .await?;
            }
            existed
        })?;
        self.scrub().await?;
        Ok(existed)
    }
}

impl Database {
    /// `start`, for the row of the namespace `$1` and the key `$2`.
    pub(super) fn at_key(&self, start: &str) -> AssertSqlSafe<String> {
        let key = if self.is_postgres() { "hashed(key) = hashed($2)" } else { "key = $2" };
        AssertSqlSafe(format!("{start} namespace = $1 AND {key}"))
    }
}

#[async_trait]
impl Store for Database {
    async fn get(&self, namespace: &[String], key: &str) -> Result<Option<Bytes>> {
        let value: Option<Vec<u8>> = on_pool!(self, |pool| {
            let select = query_scalar(self.at_key("SELECT value FROM store WHERE"));
            select.bind(name(namespace)).bind(self.escape(key)).fetch_optional(pool).await
        })?;
        Ok(value.map(Bytes::from))
    }

    async fn put(&self, namespace: &[String], key: &str, value: Bytes) -> Result<()> {
        let unique = if self.is_postgres() { "hashed(key)" } else { "key" };
        let upsert = format!(
            "INSERT INTO store (namespace, key, value, updated_at) VALUES ($1, $2, $3, $4) \
             ON CONFLICT (namespace, {unique}) DO UPDATE SET value = $3, updated_at = $4"
        );
        on_pool!(self, |pool| {
            let upsert = query(AssertSqlSafe(upsert)).bind(name(namespace)).bind(self.escape(key));
            upsert.bind(&value[..]).bind(micros(SystemTime::now())).execute(pool).await.map(drop)
        })
    }

    async fn swap(&self, namespace: &[String], key: &str, old: &[u8], new: Bytes) -> Result<bool> {
        on_pool!(self, |pool| {
            let update =
                query(self.at_key("UPDATE store SET value = $3, updated_at = $4 WHERE value = $5 AND"));
            let update = update.bind(name(namespace)).bind(self.escape(key)).bind(&new[..]);
            Ok(update.bind(micros(SystemTime::now())).bind(old).execute(pool).await?.rows_affected() > 0)
        })
    }

    async fn remove(&self, namespace: &[String], key: &str) -> Result<()> {
        on_pool!(self, |pool| {
            let delete = query(self.at_key("DELETE FROM store WHERE"));
            delete.bind(name(namespace)).bind(self.escape(key)).execute(pool).await.map(drop)
        })
    }

    async fn list(&self, namespace: &[String], prefix: &str) -> Result<Vec<StoreItem>> {
        let select = if self.is_postgres() {
            "SELECT key, length(value)::BIGINT, updated_at FROM store \
             WHERE namespace = $1 AND starts_with(key, $2) ORDER BY key"
        } else {
            // No UTF-8 has the byte FF, so this range is exactly the keys with the prefix.
            "SELECT key, length(value), updated_at FROM store \
             WHERE namespace = $1 AND key >= $2 AND key < $2 || CAST(x'ff' AS TEXT) ORDER BY key"
        };
        let rows: Vec<(String, i64, i64)> = on_pool!(self, |pool| {
            query_as(select).bind(name(namespace)).bind(self.escape(prefix)).fetch_all(pool).await
        })?;
        let item = |(key, size, at)| StoreItem::new(self.unescape(key), size as u64, Some(time(at)));
        Ok(rows.into_iter().map(item).collect())
    }

    async fn search(
        &self,
        namespace: &[String],
        query: &str,
        limit: usize,
        embedder: &dyn Embedder,
    ) -> Result<SearchResults> {
        self.search_index(&name(namespace), query, limit, embedder).await
    }
}

/// As JSON, so that no part can pose as two.
fn name(namespace: &[String]) -> String {
    json!(namespace).to_string()
}

pub(crate) fn micros(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64
}

pub(crate) fn time(micros: i64) -> SystemTime {
    UNIX_EPOCH + Duration::from_micros(micros.max(0) as u64)
}

//! Checkpoints and a store in one SQLite file, which several processes may use at once.

use std::{
    fmt::Display,
    fs::{File, OpenOptions},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use async_trait::async_trait;
use bytes::Bytes;
use serde_json::json;
use sqlx::{
    AssertSqlSafe, SqlitePool, query, query_as, query_scalar,
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};

use super::{Store, StoreItem, conflict};
use crate::{Checkpoints, Error, ErrorKind, Result, Standing, ThreadInfo};

/// A released migration never changes; their count is the database's format.
const MIGRATIONS: [&str; 2] = [
    include_str!("../../migrations/sqlite/0001_tables.sql"),
    include_str!("../../migrations/sqlite/0002_service.sql"),
];
const BUSY_WAIT: Duration = Duration::from_secs(30);

/// [`Checkpoints`] and a [`Store`] in a SQLite file. A checkpoint is synced to disk before the run goes on.
#[derive(Clone, Debug)]
pub struct Sqlite {
    pool: SqlitePool,
    name: Arc<str>,
}

impl Sqlite {
    /// Opens the file, or makes it readable by its owner alone. A newer format is refused.
    pub async fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let name: Arc<str> = path.display().to_string().into();
        let _turn = wait_for_turn(path).await.map_err(|cause| failure(&name, cause))?;
        let options = SqliteConnectOptions::new()
            .filename(path)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full)
            .busy_timeout(BUSY_WAIT);
        let pool =
            SqlitePoolOptions::new().max_connections(1).test_before_acquire(false).connect_with(options);
        let this = Self { pool: pool.await.map_err(|cause| failure(&name, cause))?, name };
        match this.checked(this.migrate()).await? {
            format if format > MIGRATIONS.len() => {
                let (name, known) = (&this.name, MIGRATIONS.len());
                let message = format!(
                    "the database {name} has format {format}, and this Berth reads up to {known}; upgrade Berth"
                );
                Err(Error::new(ErrorKind::Storage, message))
            }
            _ => Ok(this),
        }
    }

    /// Returns the format that it found.
    async fn migrate(&self) -> sqlx::Result<usize> {
        let found = query_scalar::<_, u32>("PRAGMA user_version").fetch_one(&self.pool).await? as usize;
        for (format, sql) in (1..).zip(MIGRATIONS).skip(found) {
            let script = format!("BEGIN IMMEDIATE; {sql} PRAGMA user_version = {format}; COMMIT;");
            sqlx::raw_sql(AssertSqlSafe(script)).execute(&self.pool).await?;
        }
        Ok(found)
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn pool(&self) -> &SqlitePool {
        &self.pool
    }

    pub(crate) async fn checked<T>(&self, work: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
        work.await.map_err(|cause| failure(&self.name, cause))
    }

    async fn try_append(&self, info: &ThreadInfo, records: Vec<String>) -> sqlx::Result<bool> {
        let mut transaction = self.pool.begin_with("BEGIN IMMEDIATE").await?;
        let count = query_scalar("SELECT checkpoints FROM threads WHERE id = ?").bind(&info.id);
        let known: i64 = count.fetch_optional(&mut *transaction).await?.unwrap_or(0);
        if known as u64 + records.len() as u64 != info.checkpoints {
            return Ok(false);
        }
        query("REPLACE INTO threads (id, title, standing, checkpoints, updated_at) VALUES (?, ?, ?, ?, ?)")
            .bind(&info.id)
            .bind(&info.title)
            .bind(json!(info.standing).as_str())
            .bind(info.checkpoints as i64)
            .bind(micros(info.updated))
            .execute(&mut *transaction)
            .await?;
        for (number, record) in (known + 1..).zip(records) {
            let insert = query("INSERT INTO checkpoints (thread, number, record) VALUES (?, ?, ?)");
            insert.bind(&info.id).bind(number).bind(record).execute(&mut *transaction).await?;
        }
        transaction.commit().await.map(|()| true)
    }
}

/// Makes the file if need be, and holds back other openers: SQLite does not wait when two change
/// the journal mode at once. The lock is on the folder, since closing any descriptor of the file
/// itself would drop the locks that SQLite holds on it in this process.
async fn wait_for_turn(path: &Path) -> std::io::Result<File> {
    let path = std::path::absolute(path)?;
    tokio::task::spawn_blocking(move || {
        let folder = File::open(path.parent().unwrap_or(&path))?;
        folder.lock()?;
        if !path.exists() {
            OpenOptions::new().append(true).create(true).mode(0o600).open(&path)?;
        }
        Ok(folder)
    })
    .await?
}

#[async_trait]
impl Checkpoints for Sqlite {
    async fn append(&self, info: &ThreadInfo, records: Vec<String>) -> Result<()> {
        self.checked(self.try_append(info, records)).await?.then_some(()).ok_or_else(|| conflict(&info.id))
    }

    async fn records(&self, id: &str) -> Result<Vec<String>> {
        let select = query_scalar("SELECT record FROM checkpoints WHERE thread = ? ORDER BY number");
        self.checked(select.bind(id).fetch_all(&self.pool)).await
    }

    async fn threads(&self) -> Result<Vec<ThreadInfo>> {
        let select = query_as(
            "SELECT id, title, standing, checkpoints, updated_at FROM threads ORDER BY updated_at DESC",
        );
        let rows: Vec<(String, String, String, i64, i64)> =
            self.checked(select.fetch_all(&self.pool)).await?;
        let info = |(id, title, standing, checkpoints, updated): (String, String, String, i64, i64)| {
            let standing = serde_json::from_value(standing.into()).unwrap_or(Standing::Unfinished);
            ThreadInfo::new(&id, &title, standing, checkpoints as u64, time(updated))
        };
        Ok(rows.into_iter().map(info).collect())
    }

    async fn delete_thread(&self, id: &str) -> Result<bool> {
        self.checked(async {
            let mut transaction = self.pool.begin_with("BEGIN IMMEDIATE").await?;
            query("DELETE FROM checkpoints WHERE thread = ?").bind(id).execute(&mut *transaction).await?;
            let deleted =
                query("DELETE FROM threads WHERE id = ?").bind(id).execute(&mut *transaction).await?;
            transaction.commit().await.map(|()| deleted.rows_affected() > 0)
        })
        .await
    }
}

#[async_trait]
impl Store for Sqlite {
    async fn get(&self, namespace: &[String], key: &str) -> Result<Option<Bytes>> {
        let select = query_scalar("SELECT value FROM store WHERE namespace = ? AND key = ?");
        let value: Option<Vec<u8>> =
            self.checked(select.bind(name(namespace)).bind(key).fetch_optional(&self.pool)).await?;
        Ok(value.map(Bytes::from))
    }

    async fn put(&self, namespace: &[String], key: &str, value: Bytes) -> Result<()> {
        let replace = query("REPLACE INTO store (namespace, key, value, updated_at) VALUES (?, ?, ?, ?)");
        let replace =
            replace.bind(name(namespace)).bind(key).bind(&value[..]).bind(micros(SystemTime::now()));
        self.checked(replace.execute(&self.pool)).await.map(drop)
    }

    async fn swap(&self, namespace: &[String], key: &str, old: &[u8], new: Bytes) -> Result<bool> {
        let update =
            query("UPDATE store SET value = ?, updated_at = ? WHERE namespace = ? AND key = ? AND value = ?");
        let update =
            update.bind(&new[..]).bind(micros(SystemTime::now())).bind(name(namespace)).bind(key).bind(old);
        Ok(self.checked(update.execute(&self.pool)).await?.rows_affected() > 0)
    }

    async fn remove(&self, namespace: &[String], key: &str) -> Result<()> {
        let delete = query("DELETE FROM store WHERE namespace = ? AND key = ?");
        self.checked(delete.bind(name(namespace)).bind(key).execute(&self.pool)).await.map(drop)
    }

    async fn list(&self, namespace: &[String], prefix: &str) -> Result<Vec<StoreItem>> {
        // No UTF-8 has the byte FF, so this range is exactly the keys with the prefix.
        let select = query_as(
            "SELECT key, length(value), updated_at FROM store \
             WHERE namespace = ?1 AND key >= ?2 AND key < ?2 || CAST(x'ff' AS TEXT) ORDER BY key",
        );
        let rows: Vec<(String, i64, i64)> =
            self.checked(select.bind(name(namespace)).bind(prefix).fetch_all(&self.pool)).await?;
        Ok(rows.into_iter().map(|(key, size, at)| StoreItem::new(key, size as u64, Some(time(at)))).collect())
    }
}

/// As JSON, so that no part can pose as two.
fn name(namespace: &[String]) -> String {
    json!(namespace).to_string()
}

fn micros(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64
}

fn time(micros: i64) -> SystemTime {
    UNIX_EPOCH + Duration::from_micros(micros.max(0) as u64)
}

fn failure(name: &str, cause: impl Display) -> Error {
    let message = format!("the database {name} failed: {cause}; check its folder's rights and free space");
    Error::new(ErrorKind::Storage, message)
}

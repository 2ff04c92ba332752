//! Opening a SQLite file, which several processes may use at once.

use std::{
    fs::{File, OpenOptions},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    sync::Arc,
    time::Duration,
};

use sqlx::{
    AssertSqlSafe, Executor, SqlitePool, query_scalar,
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};

use super::{Database, Pool, reserve::Reserve};
use crate::{Error, ErrorKind, Result};

/// A released migration never changes; their count is the database's format.
const MIGRATIONS: [&str; 4] = [
    include_str!("../../migrations/sqlite/0001_tables.sql"),
    include_str!("../../migrations/sqlite/0002_service.sql"),
    include_str!("../../migrations/sqlite/0003_replicas.sql"),
    include_str!("../../migrations/sqlite/0004_owners.sql"),
];
const BUSY_WAIT: Duration = Duration::from_secs(30);
/// With less free room than this, the log is not left to grow to its usual 4 MiB or so.
const ROOM_FOR_LOG: u64 = 16 << 20;

impl Database {
    /// Opens a SQLite file, or makes it readable by its owner alone. A newer format is refused.
    pub async fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let options = SqliteConnectOptions::new()
            .filename(path)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full)
            .pragma("secure_delete", "ON")
            .busy_timeout(BUSY_WAIT);
        let pool =
            SqlitePoolOptions::new().max_connections(1).test_before_acquire(false).connect_lazy_with(options);
        let mut this = Self::new(Pool::Sqlite(pool.clone()), path.display().to_string());
        this.reserve = Some(Arc::new(Reserve::beside(path)));
        this.make_room(0);
        let _turn = wait_for_turn(path).await.map_err(|cause| this.failure(cause))?;
        this.check_format(this.checked(migrate(&pool)).await?, MIGRATIONS.len())?;
        if let Err(error) = this.checked(rewrite_once(&pool, path)).await {
            tracing::warn!("the file does not shrink until it has been rewritten: {error}");
        }
        Ok(this)
    }

    /// Gives the pages of deleted rows back to the disk, and empties the log, which still has their
    /// text. Postgres does the like by its own vacuum.
    pub(crate) async fn scrub(&self) -> Result<()> {
        let Pool::Sqlite(pool) = &self.pool else { return Ok(()) };
        let mut before = i64::MAX;
        loop {
            let unused: i64 = self.checked(query_scalar("PRAGMA freelist_count").fetch_one(pool)).await?;
            // The count stays as it is in a file that could not be rewritten.
            if unused == 0 || unused >= before {
                break;
            }
            before = unused;
            self.make_room(0);
            self.checked(pool.execute("PRAGMA incremental_vacuum(64)")).await?;
            self.fold_log_if_short_of_room().await?;
        }
        self.checked(pool.execute("PRAGMA wal_checkpoint(TRUNCATE)")).await.map(drop)
    }

    /// Lets the next transaction write over the log's blocks, and not add to them.
    pub(crate) async fn fold_log_if_short_of_room(&self) -> Result<()> {
        if let (Pool::Sqlite(pool), Some(reserve)) = (&self.pool, &self.reserve)
            && reserve.free_bytes() < ROOM_FOR_LOG
        {
            self.checked(pool.execute("PRAGMA wal_checkpoint(PASSIVE)")).await?;
        }
        Ok(())
    }

    /// Keeps agent services off a SQLite file: a second one would take the first one's runs.
    pub(crate) fn hold_file(&self) -> Result<File> {
        let name = &self.name;
        let file = File::create(format!("{name}.lock")).map_err(|cause| self.failure(cause))?;
        file.try_lock().map(|()| file).map_err(|_| {
            Error::new(ErrorKind::Conflict, format!("another agent service uses {name}; stop it first"))
        })
    }
}

/// Returns the format that it found.
async fn migrate(pool: &SqlitePool) -> sqlx::Result<usize> {
    let found = query_scalar::<_, u32>("PRAGMA user_version").fetch_one(pool).await? as usize;
    for (format, sql) in (1..).zip(MIGRATIONS).skip(found) {
        let script = format!("BEGIN IMMEDIATE; {sql} PRAGMA user_version = {format}; COMMIT;");
        sqlx::raw_sql(AssertSqlSafe(script)).execute(pool).await?;
    }
    Ok(found)
}

/// Only a rewrite lets a file shrink from then on. It also drops the text of rows that were deleted
/// without being zeroed, as they were before format 4.
async fn rewrite_once(pool: &SqlitePool, path: &Path) -> sqlx::Result<()> {
    let can_shrink = query_scalar::<_, i64>("PRAGMA auto_vacuum").fetch_one(pool).await? != 0;
    if !can_shrink && Reserve::beside(path).free_bytes() / 3 > path.metadata()?.len() {
        pool.execute("PRAGMA auto_vacuum = INCREMENTAL; VACUUM; PRAGMA wal_checkpoint(TRUNCATE)").await?;
    }
    Ok(())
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

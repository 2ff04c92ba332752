//! Opening a SQLite file, which several processes may use at once.

use std::{
    fs::{File, OpenOptions},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    time::Duration,
};

use sqlx::{
    AssertSqlSafe, SqlitePool, query_scalar,
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};

use super::{Database, Pool};
use crate::{Error, ErrorKind, Result};

/// A released migration never changes; their count is the database's format.
const MIGRATIONS: [&str; 3] = [
    include_str!("../../migrations/sqlite/0001_tables.sql"),
    include_str!("../../migrations/sqlite/0002_service.sql"),
    include_str!("../../migrations/sqlite/0003_replicas.sql"),
];
const BUSY_WAIT: Duration = Duration::from_secs(30);

impl Database {
    /// Opens a SQLite file, or makes it readable by its owner alone. A newer format is refused.
    pub async fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let options = SqliteConnectOptions::new()
            .filename(path)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full)
            .busy_timeout(BUSY_WAIT);
        let pool =
            SqlitePoolOptions::new().max_connections(1).test_before_acquire(false).connect_lazy_with(options);
        let this = Self::new(Pool::Sqlite(pool.clone()), path.display().to_string());
        let _turn = wait_for_turn(path).await.map_err(|cause| this.failure(cause))?;
        this.check_format(this.checked(migrate(&pool)).await?, MIGRATIONS.len())?;
        Ok(this)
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

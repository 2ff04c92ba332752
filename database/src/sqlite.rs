//! Opening a SQLite database.

use std::{
    fs::{File, OpenOptions},
    io,
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use sqlx::{
    AssertSqlSafe, SqlitePool,
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};

use crate::{FormatRecord, Migrations, OpenError, Pool, SqliteSettings};

impl Pool {
    /// Opens a SQLite file and migrates it. A new file is readable by its owner alone.
    ///
    /// If another task or process may open the file at the same moment, hold an [`OpeningLock`].
    pub async fn open(path: &Path, settings: &SqliteSettings) -> Result<Self, OpenError> {
        let name = path.display().to_string();
        create_private_file(path).map_err(|cause| OpenError::failed(&name, cause))?;
        let options = SqliteConnectOptions::new()
            .filename(path)
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full)
            // Deleted text must not stay behind in free pages.
            .pragma("secure_delete", "ON")
            .busy_timeout(settings.busy_timeout);
        open_and_migrate(&name, options, settings.migrations).await
    }

    /// Makes a SQLite database that lasts as long as the pool and its clones.
    pub async fn in_memory(migrations: Migrations) -> Result<Self, OpenError> {
        let options = SqliteConnectOptions::new().in_memory(true);
        open_and_migrate("in memory", options, migrations).await
    }
}

/// Holds back others who open a SQLite file in the same folder, until it is dropped.
///
/// SQLite fails, and does not wait, when two connections change the journal mode at once. The lock is
/// on the folder, because closing any descriptor of the file itself would release the locks that
/// SQLite holds on it in this process.
#[derive(Debug)]
pub struct OpeningLock {
    _folder: File,
}

impl OpeningLock {
    /// Waits until nobody else is opening a file in the folder of `path`.
    pub async fn acquire(path: &Path) -> Result<Self, OpenError> {
        match lock_folder_of(path).await {
            Ok(folder) => Ok(Self { _folder: folder }),
            Err(cause) => Err(OpenError::failed(&path.display().to_string(), cause)),
        }
    }
}

async fn lock_folder_of(path: &Path) -> io::Result<File> {
    let path = std::path::absolute(path)?;
    let locking = tokio::task::spawn_blocking(move || {
        let folder = File::open(path.parent().unwrap_or(&path))?;
        folder.lock()?;
        Ok(folder)
    });
    locking.await?
}

/// Makes the file if it is missing. A file that exists is not opened, so SQLite keeps its locks on it.
fn create_private_file(path: &Path) -> io::Result<()> {
    match OpenOptions::new().write(true).create_new(true).mode(0o600).open(path) {
        Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => Err(cause),
        _ => Ok(()),
    }
}

async fn open_and_migrate(
    name: &str,
    options: SqliteConnectOptions,
    migrations: Migrations,
) -> Result<Pool, OpenError> {
    // SQLite has one writer at a time, so one connection is enough. It is never replaced, because
    // a database in memory and the pragmas that a service has set would go with it.
    let pool_options = SqlitePoolOptions::new()
        .max_connections(1)
        .idle_timeout(None)
        .max_lifetime(None)
        .test_before_acquire(false);
    let pool = pool_options.connect_with(options).await.map_err(|cause| OpenError::failed(name, cause))?;
    match migrations.record {
        FormatRecord::Checksums => migrations.run_with_checksums(name, &pool).await?,
        FormatRecord::Counter => {
            let migrated = migrate_with_counter(&pool, migrations).await;
            let found = migrated.map_err(|cause| OpenError::failed(name, cause))?;
            migrations.refuse_newer(name, found)?;
        }
    }
    Ok(Pool::Sqlite(pool))
}

/// Runs the scripts that the database lacks, and returns the format that it had before.
async fn migrate_with_counter(pool: &SqlitePool, migrations: Migrations) -> sqlx::Result<i64> {
    let found = sqlx::query_scalar("PRAGMA user_version").fetch_one(pool).await?;
    for (format, script) in migrations.after(found) {
        let transaction = format!("BEGIN IMMEDIATE; {script} PRAGMA user_version = {format}; COMMIT;");
        sqlx::raw_sql(AssertSqlSafe(transaction)).execute(pool).await?;
    }
    Ok(found)
}

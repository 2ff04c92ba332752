//! Opening a SQLite file, which several processes may use at once, and keeping it small.

use std::{fs::File, path::Path, time::Duration};

use berth_database::{FormatRecord, Migrations, OpeningLock, Pool, SqliteSettings};
use sqlx::{Executor, query_scalar};

use super::{
    Database,
    database::{SQLITE_REMEDY, open_failure},
    reserve::Reserve,
};
use crate::{Error, ErrorKind, Result};

/// A released migration never changes. Their count is the database's format.
const MIGRATIONS: &[&str] = &[
    include_str!("../../migrations/sqlite/0001_tables.sql"),
    include_str!("../../migrations/sqlite/0002_service.sql"),
    include_str!("../../migrations/sqlite/0003_replicas.sql"),
    include_str!("../../migrations/sqlite/0004_owners.sql"),
    include_str!("../../migrations/sqlite/0005_products.sql"),
];

pub(super) const SETTINGS: SqliteSettings = SqliteSettings {
    migrations: Migrations { scripts: MIGRATIONS, record: FormatRecord::Counter },
    busy_timeout: Duration::from_secs(30),
};

/// With less free room than this, the log is not left to grow to its usual 4 MiB or so.
const ROOM_FOR_LOG: u64 = 16 << 20;

impl Database {
    /// Opens a SQLite file, or makes one that only its owner can read. A newer format is refused.
    pub async fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let failed = |error| open_failure(error, SQLITE_REMEDY);
        let reserve = Reserve::beside(path);
        // Opening writes to the log, and must work on a full disk too.
        reserve.release(0);

        let _opening = OpeningLock::acquire(path).await.map_err(failed)?;
        let pool = Pool::open(path, &SETTINGS).await.map_err(failed)?;
        let database = Self::new(pool, Some(reserve));
        if let Err(error) = database.checked(database.rewrite_once(path)).await {
            tracing::warn!("the file does not shrink until it has been rewritten: {error}");
        }
        Ok(database)
    }

    /// Rewrites a file that cannot shrink yet, if the disk has room for that. The rewrite also drops
    /// the text of rows that were deleted without being zeroed, as they were before format 4.
    async fn rewrite_once(&self, path: &Path) -> sqlx::Result<()> {
        let (Some(pool), Some(reserve)) = (self.pool.as_sqlite(), &self.reserve) else { return Ok(()) };
        let can_shrink = query_scalar::<_, i64>("PRAGMA auto_vacuum").fetch_one(pool).await? != 0;
        if !can_shrink && reserve.free_bytes() / 3 > path.metadata()?.len() {
            pool.execute("PRAGMA auto_vacuum = INCREMENTAL; VACUUM; PRAGMA wal_checkpoint(TRUNCATE)").await?;
        }
        Ok(())
    }

    /// Gives the pages of deleted rows back to the disk, and empties the log, which still has their
    /// text. On Postgres it does nothing, because the server's own vacuum does that work.
    pub(crate) async fn scrub(&self) -> Result<()> {
        let Some(pool) = self.pool.as_sqlite() else { return Ok(()) };
        let mut free_pages_before = i64::MAX;
        loop {
            let free_pages: i64 = self.checked(query_scalar("PRAGMA freelist_count").fetch_one(pool)).await?;
            // The count stays as it is in a file that could not be rewritten.
            if free_pages == 0 || free_pages >= free_pages_before {
                break;
            }
            free_pages_before = free_pages;
            self.make_room(0);
            self.checked(pool.execute("PRAGMA incremental_vacuum(64)")).await?;
            self.fold_log_if_short_of_room().await?;
        }
        self.checked(pool.execute("PRAGMA wal_checkpoint(TRUNCATE)")).await.map(drop)
    }

    /// On a disk that is nearly full, moves the log into the database. The next transaction then
    /// writes over the log's blocks, and needs no new ones.
    pub(crate) async fn fold_log_if_short_of_room(&self) -> Result<()> {
        if let (Some(pool), Some(reserve)) = (self.pool.as_sqlite(), &self.reserve)
            && reserve.free_bytes() < ROOM_FOR_LOG
        {
            self.checked(pool.execute("PRAGMA wal_checkpoint(PASSIVE)")).await?;
        }
        Ok(())
    }

    /// Keeps other agent services off the SQLite file until the result is dropped. A second service
    /// would take over the runs of the first.
    pub(crate) fn hold_file(&self) -> Result<File> {
        let name = &self.name;
        let file = File::create(format!("{name}.lock")).map_err(|cause| self.failure(cause))?;
        if file.try_lock().is_err() {
            let message = format!("another agent service uses {name}; stop it first");
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        Ok(file)
    }
}

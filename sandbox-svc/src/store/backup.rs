//! The database's side of a backup and of its restore.

use std::path::Path;

use berth_database::{Pool, sql};
use futures_util::{Stream, TryStreamExt};
use tokio::io::AsyncBufRead;

use super::{Record, Result, Store, StoreError, copy::TABLES, json, open::SQLITE};
use crate::Error;

/// These are about what is stored on one host or in one bucket, and a restore makes them anew.
const NOT_BACKED_UP: [&str; 3] = ["spare_units", "chunks", "chunk_uses"];

impl Store {
    pub(crate) fn dump(&self) -> impl Stream<Item = Result<Vec<u8>>> + Send + use<> {
        let tables = TABLES.iter().copied().filter(|table| !NOT_BACKED_UP.contains(table)).collect();
        self.pool.dump(tables, &SQLITE, std::convert::identity).map_err(StoreError)
    }

    /// Makes a new SQLite file with what [`Self::dump`] wrote, and opens it.
    pub(crate) async fn load(
        path: &Path,
        rows: impl AsyncBufRead + Unpin,
        is_wanted: fn(&str) -> bool,
    ) -> Result<Self, Error> {
        let loaded = Pool::load(path, &SQLITE, rows, is_wanted).await;
        loaded.map_err(|cause| Error(format!("cannot load the service's database: {cause}")))?;
        Self::open(Some(path)).await
    }

    pub(crate) async fn close(&self) {
        self.readers.close().await;
        self.pool.close().await;
    }

    pub(crate) async fn tenant_name(&self, id: &str) -> Result<String> {
        Ok(sql!("SELECT name FROM tenants WHERE id = $1", id).one(&self.pool).await?)
    }

    pub(crate) async fn count_secrets(&self) -> Result<u64> {
        Ok(sql!("SELECT count(*) FROM secrets").one::<i64>(&self.pool).await? as u64)
    }

    pub(crate) async fn forget_all_snapshots(&self) -> Result<()> {
        sql!("DELETE FROM snapshots").run(&self.pool).await?;
        Ok(())
    }

    /// Writes a stopped sandbox's record as it is. Its old unit is not retired, since that may still exist, with
    /// newer files than the backup has.
    pub(crate) async fn overwrite_stopped(&self, record: &Record) -> Result<()> {
        let update = "UPDATE sandboxes SET version = version + 1, unit = $2, state = 'stopped', cause = $3, \
            awake = FALSE, details = $4 WHERE id = $1";
        sql!(update, &record.id, &record.unit, record.cause as i64, json(&record.details))
            .run(&self.pool)
            .await?;
        Ok(())
    }

    pub(crate) async fn forget_sandbox(&self, id: &str) -> Result<()> {
        sql!("DELETE FROM sandboxes WHERE id = $1", id).run(&self.pool).await?;
        Ok(())
    }

    /// Turns a token into an ordinary one, so that it goes on working when another takes its id.
    pub(crate) async fn rename_token(&self, id: &str, new_id: &str, name: &str) -> Result<()> {
        let mut transaction = self.begin().await?;
        sql!("UPDATE tokens SET id = $2, name = $3 WHERE id = $1", id, new_id, name)
            .run(&mut transaction)
            .await?;
        sql!("UPDATE previews SET token = $2 WHERE token = $1", id, new_id).run(&mut transaction).await?;
        Ok(transaction.commit().await?)
    }
}

//! The table of snapshots. A row comes before its file and goes after it.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use sqlx::{FromRow, Row, sqlite::SqliteRow};

use super::{Result, Store, epoch_millis, time};

/// Also the file beside each tar, from which a lost database is rebuilt.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub(crate) id: String,
    pub(crate) tenant: String,
    pub(crate) key: String,
    pub(crate) name: String,
    pub(crate) size: u64,
    pub(crate) sha256: String,
    /// Its tar is not an export, and stands for `/workspace`.
    pub(crate) plain: bool,
    pub(crate) created_at: SystemTime,
}

impl Snapshot {
    /// Its place in a listing.
    pub(crate) fn position(&self) -> String {
        format!("{:016}{}", epoch_millis(self.created_at), self.id)
    }
}

impl FromRow<'_, SqliteRow> for Snapshot {
    fn from_row(row: &SqliteRow) -> sqlx::Result<Self> {
        Ok(Self {
            id: row.try_get("id")?,
            tenant: row.try_get("tenant")?,
            key: row.try_get("key")?,
            name: row.try_get("name")?,
            size: row.try_get("size")?,
            sha256: row.try_get("sha256")?,
            plain: row.try_get("plain")?,
            created_at: time(row.try_get("created_at")?),
        })
    }
}

impl Store {
    pub(crate) async fn save_snapshot(&self, snapshot: &Snapshot, ready: bool) -> Result<()> {
        sqlx::query("INSERT OR REPLACE INTO snapshots VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)")
            .bind(&snapshot.id)
            .bind(&snapshot.tenant)
            .bind(&snapshot.key)
            .bind(&snapshot.name)
            .bind(ready)
            .bind(snapshot.size as i64)
            .bind(&snapshot.sha256)
            .bind(snapshot.plain)
            .bind(epoch_millis(snapshot.created_at))
            .execute(&self.pool)
            .await?;
        Ok(())
    }

    /// Sets the size of one being written. False if that takes its tenant over `quota`.
    pub(crate) async fn grow_snapshot(&self, snapshot: &Snapshot, quota: Option<u64>) -> Result<bool> {
        let update = "UPDATE snapshots SET size = ?2 WHERE id = ?1 AND (?4 IS NULL OR \
            ?2 + (SELECT coalesce(sum(size), 0) FROM snapshots WHERE tenant = ?3 AND id != ?1) <= ?4)";
        let update = sqlx::query(update).bind(&snapshot.id).bind(snapshot.size as i64).bind(&snapshot.tenant);
        Ok(update.bind(quota.map(|bytes| bytes as i64)).execute(&self.pool).await?.rows_affected() == 1)
    }

    /// With whether it is ready.
    pub(crate) async fn snapshot(&self, id: &str) -> Result<Option<(Snapshot, bool)>> {
        let row =
            sqlx::query("SELECT * FROM snapshots WHERE id = ?").bind(id).fetch_optional(&self.pool).await?;
        let Some(row) = row else { return Ok(None) };
        Ok(Some((Snapshot::from_row(&row)?, row.try_get("ready")?)))
    }

    /// Those that follow the [`Snapshot::position`] in `after`. An empty `key` matches all.
    pub(crate) async fn snapshots(
        &self,
        tenant: &str,
        key: &str,
        after: &str,
        count: u32,
    ) -> Result<Vec<Snapshot>> {
        let (time, id) = after.split_at_checked(16).unwrap_or_default();
        let query = "SELECT * FROM snapshots WHERE ready AND tenant = ? AND ? IN ('', key) \
                     AND (created_at, id) > (?, ?) ORDER BY created_at, id LIMIT ?";
        let query =
            sqlx::query_as(query).bind(tenant).bind(key).bind(time.parse().unwrap_or(-1_i64)).bind(id);
        Ok(query.bind(count).fetch_all(&self.readers).await?)
    }

    pub(crate) async fn unready_snapshots(&self) -> Result<Vec<String>> {
        Ok(sqlx::query_scalar("SELECT id FROM snapshots WHERE NOT ready").fetch_all(&self.pool).await?)
    }

    pub(crate) async fn remove_snapshot(&self, id: &str) -> Result<()> {
        sqlx::query("DELETE FROM snapshots WHERE id = ?").bind(id).execute(&self.pool).await?;
        Ok(())
    }
}

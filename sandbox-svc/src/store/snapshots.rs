//! The table of snapshots. A row is written before its file, and deleted after it.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use berth_database::{FromRow, Row, sql};

use super::{Owner, Result, Store, epoch_millis, erasures, from_json, json, time};
use crate::domain::KeptImage;

/// A snapshot's row. It is also in the file beside each tar, from which a lost database is rebuilt.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub(crate) id: String,
    /// The tenant's id.
    pub(crate) tenant: String,
    pub(crate) key: String,
    pub(crate) name: String,
    pub(crate) size: u64,
    pub(crate) sha256: String,
    /// Whether the tar is a plain one and not an export. A plain tar holds the content of `/workspace`.
    pub(crate) plain: bool,
    /// The image whose changes the tar holds.
    #[serde(default)]
    pub(crate) image: Option<KeptImage>,
    pub(crate) created_at: SystemTime,
}

impl Snapshot {
    pub(crate) fn owner(&self) -> Owner {
        Owner { tenant: self.tenant.clone(), key: self.key.clone() }
    }

    /// The snapshot's position in a listing.
    pub(crate) fn position(&self) -> String {
        format!("{:016}{}", epoch_millis(self.created_at), self.id)
    }
}

impl FromRow for Snapshot {
    fn from_row(row: &Row) -> sqlx::Result<Self> {
        let image: String = row.get("image")?;
        Ok(Self {
            id: row.get("id")?,
            tenant: row.get("tenant")?,
            key: row.get("key")?,
            name: row.get("name")?,
            size: row.get::<i64>("size")? as u64,
            sha256: row.get("sha256")?,
            plain: row.get("plain")?,
            image: (!image.is_empty()).then(|| from_json(&image)).transpose()?,
            created_at: time(row.get("created_at")?),
        })
    }
}

/// A snapshot, and whether it is ready.
struct Stored(Snapshot, bool);

impl FromRow for Stored {
    fn from_row(row: &Row) -> sqlx::Result<Self> {
        Ok(Self(Snapshot::from_row(row)?, row.get("ready")?))
    }
}

impl Store {
    /// Saves a snapshot's row. Returns false, and saves nothing, if it is to be ready and its owner was
    /// erased after it was begun.
    pub(crate) async fn save_snapshot(&self, snapshot: &Snapshot, ready: bool) -> Result<bool> {
        let mut transaction = self.begin().await?;
        if ready
            && erasures::is_erased((&mut transaction).into(), &snapshot.owner(), snapshot.created_at).await?
        {
            return Ok(false);
        }
        let Snapshot { id, tenant, key, name, size, sha256, plain, image, created_at } = snapshot;
        let upsert = "INSERT INTO snapshots VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10) \
            ON CONFLICT (id) DO UPDATE SET name = $4, ready = $5, size = $6, sha256 = $7, plain = $8, created_at = $9, image = $10";
        let upsert = sql!(
            upsert,
            id,
            tenant,
            key,
            name,
            ready,
            *size as i64,
            sha256,
            *plain,
            epoch_millis(*created_at),
            image.as_ref().map(json).unwrap_or_default()
        );
        upsert.run(&mut transaction).await?;
        transaction.commit().await?;
        Ok(true)
    }

    /// Sets the size of a snapshot that is being written. Returns false if that takes its tenant over
    /// `quota`.
    pub(crate) async fn grow_snapshot(&self, snapshot: &Snapshot, quota: Option<u64>) -> Result<bool> {
        let mut transaction = self.begin().await?;
        let update = "UPDATE snapshots SET size = $2 WHERE id = $1 AND ($4 IS NULL OR \
            $2 + (SELECT coalesce(sum(size), 0) FROM snapshots WHERE tenant = $3 AND id != $1) <= $4)";
        let update = sql!(
            update,
            &snapshot.id,
            snapshot.size as i64,
            &snapshot.tenant,
            quota.map(|bytes| bytes as i64)
        );
        let fits = update.run(&mut transaction).await? == 1;
        transaction.commit().await?;
        Ok(fits)
    }

    /// Finds a snapshot, and says whether it is ready.
    pub(crate) async fn snapshot(&self, id: &str) -> Result<Option<(Snapshot, bool)>> {
        let row = sql!("SELECT * FROM snapshots WHERE id = $1", id).first(&self.pool).await?;
        Ok(row.map(|Stored(snapshot, ready)| (snapshot, ready)))
    }

    /// Lists the snapshots that follow the [`Snapshot::position`] in `after`. An empty `key` matches all.
    pub(crate) async fn snapshots(
        &self,
        tenant: &str,
        key: &str,
        after: &str,
        count: u32,
    ) -> Result<Vec<Snapshot>> {
        let (time, id) = after.split_at_checked(16).unwrap_or_default();
        let query = "SELECT * FROM snapshots WHERE ready AND tenant = $1 AND $2 IN ('', key) \
                     AND (created_at, id) > ($3, $4) ORDER BY created_at, id LIMIT $5";
        Ok(sql!(query, tenant, key, time.parse().unwrap_or(-1_i64), id, count).all(&self.readers).await?)
    }

    /// Lists the images that sandboxes and snapshots stay on.
    pub(crate) async fn kept_images(&self) -> Result<Vec<KeptImage>> {
        let query = self.either(
            "SELECT image FROM snapshots WHERE image != '' UNION \
             SELECT details ->> 'image' FROM sandboxes WHERE details ->> 'image' IS NOT NULL",
            "SELECT image FROM snapshots WHERE image != '' UNION \
             SELECT details::json ->> 'image' FROM sandboxes WHERE details::json ->> 'image' IS NOT NULL",
        );
        let texts: Vec<String> = sql!(query).all(&self.readers).await?;
        Ok(texts.iter().map(|text| from_json(text)).collect::<sqlx::Result<_>>()?)
    }

    pub(crate) async fn snapshot_ids(&self, ready: bool) -> Result<Vec<String>> {
        Ok(sql!("SELECT id FROM snapshots WHERE ready = $1", ready).all(&self.pool).await?)
    }

    pub(crate) async fn remove_snapshot(&self, id: &str) -> Result<()> {
        sql!("DELETE FROM snapshots WHERE id = $1", id).run(&self.pool).await?;
        Ok(())
    }
}

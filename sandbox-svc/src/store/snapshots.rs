//! The table of snapshots. A row is written before its file, and deleted after it.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use berth_database::{FromRow, Row, Transaction, sql};

use super::{Owner, Result, Store, epoch_millis, erasures, from_json, json, time};
use crate::domain::KeptImage;

/// How a snapshot is stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Form {
    /// One whole tar, as Berth 0.1 wrote it.
    #[default]
    Tar,
    Chunks,
    /// A copy of the sandbox's disk, on the same host.
    Disk,
}

impl Form {
    fn name(self) -> &'static str {
        match self {
            Self::Tar => "tar",
            Self::Chunks => "chunks",
            Self::Disk => "disk",
        }
    }
}

/// A snapshot's row. It is also in the snapshot's description, from which a lost database is rebuilt.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub(crate) id: String,
    /// The tenant's id.
    pub(crate) tenant: String,
    pub(crate) key: String,
    pub(crate) name: String,
    /// The size of its tar. Until that has been measured, it is the room that the files take.
    pub(crate) size: u64,
    /// The hash of its tar, or empty until that has been measured.
    pub(crate) sha256: String,
    #[serde(default)]
    pub(crate) form: Form,
    /// What quotas count for it. Once the row exists, only the calls that charge it change this.
    #[serde(default)]
    pub(crate) stored_bytes: u64,
    /// Whether it is the workspace of a sandbox that has not run since it came from a backup. A lost database
    /// forgets that sandbox, so a description leaves this out.
    #[serde(skip)]
    pub(crate) hidden: bool,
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
            form: serde_json::from_value(row.get::<String>("form")?.into()).map_err(sqlx::Error::decode)?,
            stored_bytes: row.get::<i64>("stored_bytes")? as u64,
            hidden: row.get("hidden")?,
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
        let Snapshot {
            id,
            tenant,
            key,
            name,
            size,
            sha256,
            form,
            stored_bytes,
            hidden,
            plain,
            image,
            created_at,
        } = snapshot;
        let upsert = "INSERT INTO snapshots VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13) \
            ON CONFLICT (id) DO UPDATE SET name = $4, ready = $5, size = $6, sha256 = $7, plain = $8, created_at = $9, image = $10, form = $11";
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
            image.as_ref().map(json).unwrap_or_default(),
            form.name(),
            *stored_bytes as i64,
            *hidden,
        );
        upsert.run(&mut transaction).await?;
        transaction.commit().await?;
        Ok(true)
    }

    /// Charges a snapshot that is being written for `added` more bytes. Returns false if that takes its tenant
    /// over `quota`.
    pub(crate) async fn grow_snapshot(
        &self,
        snapshot: &Snapshot,
        added: u64,
        quota: Option<u64>,
    ) -> Result<bool> {
        let mut transaction = self.begin().await?;
        let update = "UPDATE snapshots SET stored_bytes = stored_bytes + $2 WHERE id = $1 AND ($4 IS NULL OR \
            $2 + (SELECT coalesce(sum(stored_bytes), 0) FROM snapshots WHERE tenant = $3 AND NOT hidden) <= $4)";
        let update =
            sql!(update, &snapshot.id, added as i64, &snapshot.tenant, quota.map(|bytes| bytes as i64));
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
        let query = "SELECT * FROM snapshots WHERE ready AND NOT hidden AND tenant = $1 AND $2 IN ('', key) \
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

    pub(crate) async fn every_snapshot_id(&self) -> Result<Vec<String>> {
        Ok(sql!("SELECT id FROM snapshots").all(&self.readers).await?)
    }

    /// Lists every tenant's ready snapshots, oldest first.
    pub(crate) async fn all_snapshots(&self) -> Result<Vec<Snapshot>> {
        Ok(sql!("SELECT * FROM snapshots WHERE ready ORDER BY created_at, id").all(&self.readers).await?)
    }

    /// Finds the key's last snapshot before this one that is a disk.
    pub(crate) async fn disk_before(&self, snapshot: &Snapshot) -> Result<Option<Snapshot>> {
        let query = "SELECT * FROM snapshots WHERE tenant = $1 AND key = $2 AND (created_at, id) < ($3, $4) \
            AND ready AND form = 'disk' ORDER BY created_at DESC, id DESC LIMIT 1";
        self.neighbour(query, snapshot).await
    }

    /// Finds the key's first snapshot after this one that is a disk.
    pub(crate) async fn disk_after(&self, snapshot: &Snapshot) -> Result<Option<Snapshot>> {
        let query = "SELECT * FROM snapshots WHERE tenant = $1 AND key = $2 AND (created_at, id) > ($3, $4) \
            AND ready AND form = 'disk' ORDER BY created_at, id LIMIT 1";
        self.neighbour(query, snapshot).await
    }

    async fn neighbour(&self, query: &'static str, snapshot: &Snapshot) -> Result<Option<Snapshot>> {
        let Snapshot { tenant, key, created_at, id, .. } = snapshot;
        Ok(sql!(query, tenant, key, epoch_millis(*created_at), id).first(&self.pool).await?)
    }

    pub(crate) async fn set_snapshot_charge(&self, id: &str, bytes: u64) -> Result<()> {
        sql!("UPDATE snapshots SET stored_bytes = $2 WHERE id = $1", id, bytes as i64)
            .run(&self.pool)
            .await?;
        Ok(())
    }

    pub(crate) async fn set_snapshot_tar(&self, id: &str, size: u64, sha256: &str) -> Result<()> {
        sql!("UPDATE snapshots SET size = $2, sha256 = $3 WHERE id = $1", id, size as i64, sha256)
            .run(&self.pool)
            .await?;
        Ok(())
    }
}

/// Marks a snapshot for removal.
pub(super) async fn condemn(transaction: &mut Transaction, id: &str) -> Result<()> {
    sql!("UPDATE snapshots SET ready = FALSE WHERE id = $1", id).run(transaction).await?;
    Ok(())
}

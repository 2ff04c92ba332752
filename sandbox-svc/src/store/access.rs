//! The tables of tenants and tokens.

use std::{collections::BTreeMap, time::SystemTime};

use berth_database::{FromRow, Row, sql};
use berth_proto::v1::Role;

use super::{Result, Store, epoch_millis, from_json, json, stored_now, time};

#[derive(Clone, Debug)]
pub(crate) struct StoredTenant {
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) removed: bool,
    /// The sequence number of the latest erasure of one of its users.
    pub(crate) last_erasure: u64,
    /// The tenant's own quota, by the field names of `berth.v1.Quota`. `None` is no limit; a field left
    /// out follows the config.
    pub(crate) quota: BTreeMap<String, Option<f64>>,
    pub(crate) created_at: SystemTime,
}

#[derive(Clone, Debug)]
pub(crate) struct Token {
    pub(crate) id: String,
    pub(crate) hash: Vec<u8>,
    /// The tenant's id.
    pub(crate) tenant: String,
    pub(crate) role: Role,
    pub(crate) key: String,
    pub(crate) template: String,
    pub(crate) name: String,
    pub(crate) created_at: SystemTime,
    pub(crate) created_by: String,
    pub(crate) expires_at: Option<SystemTime>,
    pub(crate) revoked: bool,
}

impl StoredTenant {
    pub(crate) fn new(id: String, name: String) -> Self {
        Self { id, name, removed: false, last_erasure: 0, quota: BTreeMap::new(), created_at: stored_now() }
    }
}

impl FromRow for StoredTenant {
    fn from_row(row: &Row) -> sqlx::Result<Self> {
        Ok(Self {
            id: row.get("id")?,
            name: row.get("name")?,
            removed: row.get("removed")?,
            last_erasure: row.get::<i64>("last_erasure")? as u64,
            quota: from_json(&row.get::<String>("quota")?)?,
            created_at: time(row.get("created_at")?),
        })
    }
}

impl FromRow for Token {
    fn from_row(row: &Row) -> sqlx::Result<Self> {
        Ok(Self {
            id: row.get("id")?,
            hash: row.get("hash")?,
            tenant: row.get("tenant")?,
            role: (row.get::<i64>("role")? as i32).try_into().map_err(sqlx::Error::decode)?,
            key: row.get("key")?,
            template: row.get("template")?,
            name: row.get("name")?,
            created_at: time(row.get("created_at")?),
            created_by: row.get("created_by")?,
            expires_at: row.get::<Option<i64>>("expires_at")?.map(time),
            revoked: row.get("revoked")?,
        })
    }
}

impl Store {
    /// Lists all tenants, including the removed ones.
    pub(crate) async fn tenants(&self) -> Result<Vec<StoredTenant>> {
        Ok(sql!("SELECT * FROM tenants").all(&self.pool).await?)
    }

    pub(crate) async fn tenant(&self, id: &str) -> Result<Option<StoredTenant>> {
        Ok(sql!("SELECT * FROM tenants WHERE id = $1", id).first(&self.pool).await?)
    }

    pub(crate) async fn save_tenant(&self, tenant: &StoredTenant) -> Result<()> {
        let upsert = "INSERT INTO tenants (id, name, quota, created_at) VALUES ($1, $2, $3, $4) \
            ON CONFLICT (id) DO UPDATE SET quota = $3";
        sql!(upsert, &tenant.id, &tenant.name, json(&tenant.quota), epoch_millis(tenant.created_at))
            .run(&self.pool)
            .await?;
        Ok(())
    }

    /// Hands the name, quota and tokens of the tenant `from` to a new one with the id `to`. Returns false
    /// if `from` has made use of its id.
    pub(crate) async fn change_tenant_id(&self, from: &str, to: &str) -> Result<bool> {
        let mut transaction = self.begin().await?;
        let retire = "UPDATE tenants SET removed = TRUE WHERE id = $1 \
            AND NOT EXISTS (SELECT 1 FROM events WHERE tenant = $1) \
            AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE tenant = $1) \
            AND NOT EXISTS (SELECT 1 FROM snapshots WHERE tenant = $1) \
            AND NOT EXISTS (SELECT 1 FROM secrets WHERE tenant = $1) \
            AND NOT EXISTS (SELECT 1 FROM erasures WHERE tenant = $1)";
        if sql!(retire, from).run(&mut transaction).await? == 0 {
            return Ok(false);
        }
        let insert = "INSERT INTO tenants (id, name, quota, created_at) \
            SELECT $2, name, quota, created_at FROM tenants WHERE id = $1";
        sql!(insert, from, to).run(&mut transaction).await?;
        sql!("UPDATE tokens SET tenant = $2 WHERE tenant = $1", from, to).run(&mut transaction).await?;
        transaction.commit().await?;
        Ok(true)
    }

    pub(crate) async fn tokens(&self) -> Result<Vec<Token>> {
        Ok(sql!("SELECT * FROM tokens").all(&self.pool).await?)
    }

    pub(crate) async fn token(&self, id: &str) -> Result<Option<Token>> {
        Ok(sql!("SELECT * FROM tokens WHERE id = $1", id).first(&self.pool).await?)
    }

    pub(crate) async fn save_token(&self, token: &Token) -> Result<()> {
        let upsert = sql!(
            "INSERT INTO tokens VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11) \
             ON CONFLICT (id) DO UPDATE SET hash = $2, created_at = $8, expires_at = $10, revoked = $11",
            &token.id,
            &token.hash[..],
            &token.tenant,
            token.role as i64,
            &token.key,
            &token.template,
            &token.name,
            epoch_millis(token.created_at),
            &token.created_by,
            token.expires_at.map(epoch_millis),
            token.revoked,
        );
        upsert.run(&self.pool).await?;
        Ok(())
    }

    /// Deletes the tokens that ended before the given time, other than `except`, and returns their ids.
    pub(crate) async fn forget_tokens(&self, ended_before: SystemTime, except: &str) -> Result<Vec<String>> {
        let delete = "DELETE FROM tokens WHERE expires_at < $1 AND id != $2 RETURNING id";
        Ok(sql!(delete, epoch_millis(ended_before), except).all(&self.pool).await?)
    }
}

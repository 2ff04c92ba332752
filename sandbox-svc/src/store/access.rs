//! The tables of tenants and tokens.

use std::{collections::BTreeMap, time::SystemTime};

use berth_proto::v1::Role;
use sqlx::{FromRow, Row, sqlite::SqliteRow};

use super::{Result, Store, epoch_millis, from_json, json, time};

#[derive(Clone, Debug)]
pub(crate) struct StoredTenant {
    pub(crate) name: String,
    /// By the field names of `berth.v1.Quota`. `None` is no limit; a field left out follows the config.
    pub(crate) quota: BTreeMap<String, Option<f64>>,
    pub(crate) created_at: SystemTime,
}

#[derive(Clone, Debug)]
pub(crate) struct Token {
    pub(crate) id: String,
    pub(crate) hash: Vec<u8>,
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

impl FromRow<'_, SqliteRow> for StoredTenant {
    fn from_row(row: &SqliteRow) -> sqlx::Result<Self> {
        let (quota, created_at) = (from_json(row.try_get("quota")?)?, time(row.try_get("created_at")?));
        Ok(Self { name: row.try_get("name")?, quota, created_at })
    }
}

impl FromRow<'_, SqliteRow> for Token {
    fn from_row(row: &SqliteRow) -> sqlx::Result<Self> {
        Ok(Self {
            id: row.try_get("id")?,
            hash: row.try_get("hash")?,
            tenant: row.try_get("tenant")?,
            role: row.try_get::<i32, _>("role")?.try_into().map_err(sqlx::Error::decode)?,
            key: row.try_get("key")?,
            template: row.try_get("template")?,
            name: row.try_get("name")?,
            created_at: time(row.try_get("created_at")?),
            created_by: row.try_get("created_by")?,
            expires_at: row.try_get::<Option<i64>, _>("expires_at")?.map(time),
            revoked: row.try_get("revoked")?,
        })
    }
}

impl Store {
    pub(crate) async fn tenants(&self) -> Result<Vec<StoredTenant>> {
        Ok(sqlx::query_as("SELECT * FROM tenants").fetch_all(&self.pool).await?)
    }

    pub(crate) async fn save_tenant(&self, tenant: &StoredTenant) -> Result<()> {
        let upsert = "INSERT INTO tenants (name, quota, created_at) VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET quota = ?2";
        let upsert = sqlx::query(upsert).bind(&tenant.name).bind(json(&tenant.quota));
        upsert.bind(epoch_millis(tenant.created_at)).execute(&self.pool).await?;
        Ok(())
    }

    /// Also removes its tokens. False if it has sandboxes or snapshots.
    pub(crate) async fn remove_tenant(&self, name: &str) -> Result<bool> {
        let mut work = self.begin().await?;
        match sqlx::query("DELETE FROM tenants WHERE name = ?").bind(name).execute(&mut *work).await {
            Err(sqlx::Error::Database(cause)) if cause.is_foreign_key_violation() => return Ok(false),
            deleted => deleted?,
        };
        sqlx::query("DELETE FROM tokens WHERE tenant = ?").bind(name).execute(&mut *work).await?;
        work.commit().await?;
        Ok(true)
    }

    pub(crate) async fn tokens(&self) -> Result<Vec<Token>> {
        Ok(sqlx::query_as("SELECT * FROM tokens").fetch_all(&self.pool).await?)
    }

    pub(crate) async fn save_token(&self, token: &Token) -> Result<()> {
        sqlx::query("INSERT OR REPLACE INTO tokens VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")
            .bind(&token.id)
            .bind(&token.hash)
            .bind(&token.tenant)
            .bind(token.role as i32)
            .bind(&token.key)
            .bind(&token.template)
            .bind(&token.name)
            .bind(epoch_millis(token.created_at))
            .bind(&token.created_by)
            .bind(token.expires_at.map(epoch_millis))
            .bind(token.revoked)
            .execute(&self.pool)
            .await?;
        Ok(())
    }

    /// Returns the ids of those removed.
    pub(crate) async fn forget_tokens(&self, ended_before: SystemTime, except: &str) -> Result<Vec<String>> {
        let delete = sqlx::query_scalar("DELETE FROM tokens WHERE expires_at < ? AND id != ? RETURNING id");
        Ok(delete.bind(epoch_millis(ended_before)).bind(except).fetch_all(&self.pool).await?)
    }
}

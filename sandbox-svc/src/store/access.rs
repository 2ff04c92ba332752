//! The tables of tenants and tokens.

use std::{collections::BTreeMap, time::SystemTime};

use berth_proto::v1::Role;

use super::{
    Result, Store, epoch_millis, from_json, json,
    sql::{FromRow, Row, sql},
    time,
};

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

impl FromRow for StoredTenant {
    fn from_row(row: &Row) -> sqlx::Result<Self> {
        let (quota, created_at) = (from_json(&row.get::<String>("quota")?)?, time(row.get("created_at")?));
        Ok(Self { name: row.get("name")?, quota, created_at })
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
    /// With a name, only that one.
    pub(crate) async fn tenants(&self, name: Option<&str>) -> Result<Vec<StoredTenant>> {
        let select = match name {
            Some(name) => sql!("SELECT * FROM tenants WHERE name = $1", name),
            None => sql!("SELECT * FROM tenants"),
        };
        Ok(select.all(&self.pool).await?)
    }

    pub(crate) async fn save_tenant(&self, tenant: &StoredTenant) -> Result<()> {
        let upsert = "INSERT INTO tenants (name, quota, created_at) VALUES ($1, $2, $3) ON CONFLICT (name) DO UPDATE SET quota = $2";
        sql!(upsert, &tenant.name, json(&tenant.quota), epoch_millis(tenant.created_at))
            .run(&self.pool)
            .await?;
        Ok(())
    }

    /// Also removes its tokens. False if it has sandboxes or snapshots.
    pub(crate) async fn remove_tenant(&self, name: &str) -> Result<bool> {
        let mut work = self.begin().await?;
        match sql!("DELETE FROM tenants WHERE name = $1", name).run(&mut work).await {
            Err(sqlx::Error::Database(cause)) if cause.is_foreign_key_violation() => return Ok(false),
            deleted => deleted?,
        };
        sql!("DELETE FROM tokens WHERE tenant = $1", name).run(&mut work).await?;
        work.commit().await?;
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

    /// Returns the ids of those removed.
    pub(crate) async fn forget_tokens(&self, ended_before: SystemTime, except: &str) -> Result<Vec<String>> {
        let delete = "DELETE FROM tokens WHERE expires_at < $1 AND id != $2 RETURNING id";
        Ok(sql!(delete, epoch_millis(ended_before), except).all(&self.pool).await?)
    }
}

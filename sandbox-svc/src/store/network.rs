//! The tables of secrets and preview URLs.

use std::time::SystemTime;

use sqlx::{FromRow, Row, sqlite::SqliteRow};

use super::{Owner, Result, Store, epoch_millis, now, time};

#[derive(Clone, Debug)]
pub(crate) struct StoredSecret {
    pub(crate) tenant: String,
    pub(crate) name: String,
    pub(crate) key: String,
    pub(crate) host: String,
    pub(crate) header: String,
    pub(crate) sealed: Vec<u8>,
    pub(crate) updated_at: SystemTime,
}

impl FromRow<'_, SqliteRow> for StoredSecret {
    fn from_row(row: &SqliteRow) -> sqlx::Result<Self> {
        Ok(Self {
            tenant: row.try_get("tenant")?,
            name: row.try_get("name")?,
            key: row.try_get("key")?,
            host: row.try_get("host")?,
            header: row.try_get("header")?,
            sealed: row.try_get("sealed")?,
            updated_at: time(row.try_get("updated_at")?),
        })
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Preview {
    pub(crate) id: String,
    pub(crate) owner: Owner,
    pub(crate) sandbox: String,
    pub(crate) port: u16,
    pub(crate) token: String,
    pub(crate) expires_at: SystemTime,
}

impl FromRow<'_, SqliteRow> for Preview {
    fn from_row(row: &SqliteRow) -> sqlx::Result<Self> {
        Ok(Self {
            id: row.try_get("id")?,
            owner: Owner { tenant: row.try_get("tenant")?, key: row.try_get("key")? },
            sandbox: row.try_get("sandbox")?,
            port: row.try_get::<i64, _>("port")? as u16,
            token: row.try_get("token")?,
            expires_at: time(row.try_get("expires_at")?),
        })
    }
}

impl Store {
    pub(crate) async fn secrets(&self) -> Result<Vec<StoredSecret>> {
        Ok(sqlx::query_as("SELECT * FROM secrets").fetch_all(&self.pool).await?)
    }

    pub(crate) async fn save_secret(&self, secret: &StoredSecret) -> Result<()> {
        sqlx::query("INSERT OR REPLACE INTO secrets VALUES (?, ?, ?, ?, ?, ?, ?)")
            .bind(&secret.tenant)
            .bind(&secret.name)
            .bind(&secret.key)
            .bind(&secret.host)
            .bind(&secret.header)
            .bind(&secret.sealed)
            .bind(epoch_millis(secret.updated_at))
            .execute(&self.pool)
            .await?;
        Ok(())
    }

    pub(crate) async fn remove_secret(&self, tenant: &str, name: &str, key: &str) -> Result<bool> {
        let delete = sqlx::query("DELETE FROM secrets WHERE tenant = ? AND name = ? AND key = ?");
        Ok(delete.bind(tenant).bind(name).bind(key).execute(&self.pool).await?.rows_affected() > 0)
    }

    /// False if the sandbox has `most` that still work, or has gone.
    pub(crate) async fn add_preview(&self, hash: &[u8], preview: &Preview, most: u32) -> Result<bool> {
        let mut work = self.begin().await?;
        let expired = sqlx::query("DELETE FROM previews WHERE sandbox = ? AND expires_at <= ?");
        expired.bind(&preview.sandbox).bind(now()).execute(&mut *work).await?;
        let insert = "INSERT INTO previews SELECT ?1, ?2, id, ?4, ?5, ?6 FROM sandboxes \
            WHERE id = ?3 AND (SELECT count(*) FROM previews WHERE sandbox = ?3) < ?7";
        let insert = sqlx::query(insert)
            .bind(hash)
            .bind(&preview.id)
            .bind(&preview.sandbox)
            .bind(i64::from(preview.port));
        let insert = insert.bind(&preview.token).bind(epoch_millis(preview.expires_at)).bind(i64::from(most));
        let added = insert.execute(&mut *work).await?.rows_affected() > 0;
        work.commit().await?;
        Ok(added)
    }

    /// Unless it has expired.
    pub(crate) async fn preview(&self, hash: &[u8]) -> Result<Option<Preview>> {
        let select = "SELECT previews.*, tenant, key FROM previews JOIN sandboxes ON sandboxes.id = sandbox \
            WHERE hash = ? AND expires_at > ?";
        Ok(sqlx::query_as(select).bind(hash).bind(now()).fetch_optional(&self.readers).await?)
    }

    /// An empty id stands for all.
    pub(crate) async fn remove_previews(&self, sandbox: &str, id: &str) -> Result<u64> {
        let delete =
            sqlx::query("DELETE FROM previews WHERE sandbox = ?1 AND ?2 IN ('', id) AND expires_at > ?3");
        Ok(delete.bind(sandbox).bind(id).bind(now()).execute(&self.pool).await?.rows_affected())
    }
}

//! The tables of secrets and preview URLs.

use std::time::SystemTime;

use berth_database::{FromRow, Row, sql};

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

impl FromRow for StoredSecret {
    fn from_row(row: &Row) -> sqlx::Result<Self> {
        Ok(Self {
            tenant: row.get("tenant")?,
            name: row.get("name")?,
            key: row.get("key")?,
            host: row.get("host")?,
            header: row.get("header")?,
            sealed: row.get("sealed")?,
            updated_at: time(row.get("updated_at")?),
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

impl FromRow for Preview {
    fn from_row(row: &Row) -> sqlx::Result<Self> {
        Ok(Self {
            id: row.get("id")?,
            owner: Owner { tenant: row.get("tenant")?, key: row.get("key")? },
            sandbox: row.get("sandbox")?,
            port: row.get::<i64>("port")? as u16,
            token: row.get("token")?,
            expires_at: time(row.get("expires_at")?),
        })
    }
}

impl Store {
    pub(crate) async fn secrets(&self) -> Result<Vec<StoredSecret>> {
        Ok(sql!("SELECT * FROM secrets").all(&self.pool).await?)
    }

    pub(crate) async fn secret(&self, tenant: &str, name: &str, key: &str) -> Result<Option<StoredSecret>> {
        let select = "SELECT * FROM secrets WHERE tenant = $1 AND name = $2 AND key = $3";
        Ok(sql!(select, tenant, name, key).first(&self.pool).await?)
    }

    pub(crate) async fn save_secret(&self, secret: &StoredSecret) -> Result<()> {
        let StoredSecret { tenant, name, key, host, header, sealed, updated_at } = secret;
        let upsert = "INSERT INTO secrets VALUES ($1, $2, $3, $4, $5, $6, $7) \
            ON CONFLICT (tenant, name, key) DO UPDATE SET host = $4, header = $5, sealed = $6, updated_at = $7";
        sql!(upsert, tenant, name, key, host, header, &sealed[..], epoch_millis(*updated_at))
            .run(&self.pool)
            .await?;
        Ok(())
    }

    pub(crate) async fn remove_secret(&self, tenant: &str, name: &str, key: &str) -> Result<bool> {
        let delete = "DELETE FROM secrets WHERE tenant = $1 AND name = $2 AND key = $3";
        Ok(sql!(delete, tenant, name, key).run(&self.pool).await? > 0)
    }

    /// Adds a preview. Returns false if the sandbox has `most` previews that still work, or has gone.
    pub(crate) async fn add_preview(&self, hash: &[u8], preview: &Preview, most: u32) -> Result<bool> {
        let (mut transaction, Preview { id, sandbox, port, token, expires_at, .. }) =
            (self.begin().await?, preview);
        sql!("DELETE FROM previews WHERE sandbox = $1 AND expires_at <= $2", sandbox, now())
            .run(&mut transaction)
            .await?;
        let insert = "INSERT INTO previews SELECT $1, $2, id, $4, $5, $6 FROM sandboxes \
            WHERE id = $3 AND (SELECT count(*) FROM previews WHERE sandbox = $3) < $7";
        let insert =
            sql!(insert, hash, id, sandbox, i64::from(*port), token, epoch_millis(*expires_at), most);
        let added = insert.run(&mut transaction).await? > 0;
        transaction.commit().await?;
        Ok(added)
    }

    /// Finds the preview with this hash, unless it has expired.
    pub(crate) async fn preview(&self, hash: &[u8]) -> Result<Option<Preview>> {
        let select = "SELECT previews.*, tenant, key FROM previews JOIN sandboxes ON sandboxes.id = sandbox \
            WHERE hash = $1 AND expires_at > $2";
        Ok(sql!(select, hash, now()).first(&self.readers).await?)
    }

    /// Removes one of a sandbox's previews, or all of them if `id` is empty. Returns how many it removed.
    pub(crate) async fn remove_previews(&self, sandbox: &str, id: &str) -> Result<u64> {
        let delete = "DELETE FROM previews WHERE sandbox = $1 AND $2 IN ('', id) AND expires_at > $3";
        Ok(sql!(delete, sandbox, id, now()).run(&self.pool).await?)
    }
}

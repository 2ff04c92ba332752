//! Erasing a tenant or a user. One transaction records the erasure and condemns all that it covers,
//! so after a crash the usual recovery of sandboxes and snapshots finishes the work.

use std::time::SystemTime;

use berth_database::{FromRow, Row, Target, Transaction, sql};
use berth_proto::{
    user_digest,
    v1::{Cause, Erasure},
};

use super::{AuditEntry, Owner, Result, Store, now};

/// How many audit records one statement changes. The limit keeps other writers from waiting long.
const BATCH: u32 = 5000;

/// What is condemned, and has yet to be removed from the runtime and the snapshots' storage.
#[derive(Default)]
pub(crate) struct Erased {
    pub(crate) keys: Vec<String>,
    pub(crate) snapshots: Vec<String>,
}

/// Selects the erasures for a listing.
pub(crate) enum ErasureFilter<'a> {
    All,
    /// The erasures of the tenant's users, and of the earlier tenants that had its name.
    Tenant {
        id: &'a str,
        name: &'a str,
    },
    User(&'a Owner),
}

struct ErasureRow(Erasure);

impl FromRow for ErasureRow {
    fn from_row(row: &Row) -> sqlx::Result<Self> {
        Ok(Self(Erasure {
            sequence: row.get::<i64>("sequence")? as u64,
            tenant_id: row.get("tenant")?,
            user_digest: row.get("user_digest")?,
        }))
    }
}

impl Store {
    /// Erases a user. A repeat of `request_id` condemns nothing new.
    pub(crate) async fn erase_user(&self, owner: &Owner, request_id: &str) -> Result<Erased> {
        let Owner { tenant, key } = owner;
        let (mut transaction, digest) = (self.begin().await?, user_digest(tenant, key));
        let repeat = "SELECT EXISTS (SELECT 1 FROM erasures WHERE tenant = $1 AND user_digest = $2 AND request_id = $3)";
        let is_repeat: bool = sql!(repeat, tenant, &digest, request_id).one(&mut transaction).await?;
        if !is_repeat {
            let sequence = record(&mut transaction, tenant, &digest, request_id).await?;
            sql!("UPDATE tenants SET last_erasure = $2 WHERE id = $1", tenant, sequence)
                .run(&mut transaction)
                .await?;
            sql!("DELETE FROM tokens WHERE tenant = $1 AND key = $2", tenant, key)
                .run(&mut transaction)
                .await?;
            condemn(&mut transaction, tenant, Some(key)).await?;
            blank_user(&mut transaction, owner).await?;
        }
        let erased = condemned(&mut transaction, tenant, Some(key)).await?;
        transaction.commit().await?;
        Ok(erased)
    }

    /// Erases a tenant. Returns `None`, and erases nothing, if it has sandboxes and `force` is not set.
    pub(crate) async fn erase_tenant(&self, tenant: &str, force: bool) -> Result<Option<Erased>> {
        let mut transaction = self.begin().await?;
        let in_use = "SELECT EXISTS (SELECT 1 FROM sandboxes WHERE tenant = $1 AND state != 'destroying')";
        if !force && sql!(in_use, tenant).one(&mut transaction).await? {
            return Ok(None);
        }
        record(&mut transaction, tenant, "", "").await?;
        sql!("UPDATE tenants SET removed = TRUE WHERE id = $1", tenant).run(&mut transaction).await?;
        // The tokens are kept for a while, so that an agent service which holds one learns why it has
        // ended.
        let end = "UPDATE tokens SET revoked = TRUE, expires_at = $2, key = '', name = '' WHERE tenant = $1";
        sql!(end, tenant, now()).run(&mut transaction).await?;
        condemn(&mut transaction, tenant, None).await?;
        let erased = condemned(&mut transaction, tenant, None).await?;
        transaction.commit().await?;
        Ok(Some(erased))
    }

    /// Takes the key and the details out of the user's audit records and events.
    pub(crate) async fn blank_user_history(&self, owner: &Owner) -> Result<()> {
        let mut transaction = self.begin().await?;
        blank_user(&mut transaction, owner).await?;
        Ok(transaction.commit().await?)
    }

    /// Takes the keys and the details out of the audit records and events of every removed tenant.
    pub(crate) async fn blank_removed_history(&self) -> Result<()> {
        let audit = "UPDATE audit SET key = '', detail = '' WHERE at IN \
            (SELECT at FROM audit WHERE tenant IN (SELECT id FROM tenants WHERE removed) AND key > '' LIMIT $1)";
        while sql!(audit, BATCH).run(&self.pool).await? == u64::from(BATCH) {}
        let events =
            "UPDATE events SET key = '' WHERE key != '' AND tenant IN (SELECT id FROM tenants WHERE removed)";
        sql!(events).run(&self.pool).await?;
        Ok(())
    }

    /// Clears erased data out of SQLite's log, which holds the old pages until it is written over.
    pub(crate) async fn drop_old_pages(&self) -> Result<()> {
        if !self.pool.is_postgres() {
            sql!("PRAGMA wal_checkpoint(TRUNCATE)").run(&self.pool).await?;
        }
        Ok(())
    }

    /// Whether an erasure covers what the owner made at that time.
    pub(crate) async fn is_erased(&self, owner: &Owner, made_at: SystemTime) -> Result<bool> {
        is_erased((&self.pool).into(), owner, made_at).await
    }

    /// Lists the erasures that follow `after`. They are written under the write lock, so none can appear
    /// below `after` later.
    pub(crate) async fn erasures(
        &self,
        filter: ErasureFilter<'_>,
        after: u64,
        count: u32,
    ) -> Result<Vec<Erasure>> {
        let after = i64::try_from(after).unwrap_or(i64::MAX);
        let query = match filter {
            ErasureFilter::All => {
                sql!("SELECT * FROM erasures WHERE sequence > $1 ORDER BY sequence LIMIT $2", after, count)
            }
            ErasureFilter::Tenant { id, name } => {
                let select = "SELECT * FROM erasures WHERE sequence > $1 AND (tenant = $3 OR \
                    (user_digest = '' AND tenant IN (SELECT id FROM tenants WHERE name = $4))) ORDER BY sequence LIMIT $2";
                sql!(select, after, count, id, name)
            }
            ErasureFilter::User(Owner { tenant, key }) => {
                let select = "SELECT * FROM erasures WHERE sequence > $1 AND tenant = $3 AND user_digest = $4 \
                    ORDER BY sequence LIMIT $2";
                sql!(select, after, count, tenant, user_digest(tenant, key))
            }
        };
        let rows = query.all(&self.readers).await?;
        Ok(rows.into_iter().map(|ErasureRow(erasure)| erasure).collect())
    }
}

pub(super) async fn is_erased(on: Target<'_>, owner: &Owner, made_at: SystemTime) -> Result<bool> {
    let select = "SELECT EXISTS (SELECT 1 FROM erasures WHERE tenant = $1 \
        AND (user_digest = '' OR (user_digest = $2 AND sequence >= $3)))";
    let digest = user_digest(&owner.tenant, &owner.key);
    Ok(sql!(select, &owner.tenant, digest, AuditEntry::micros(made_at)).one(on).await?)
}

/// Records an erasure, and returns its sequence number.
async fn record(transaction: &mut Transaction, tenant: &str, digest: &str, request_id: &str) -> Result<i64> {
    let latest: i64 = sql!("SELECT coalesce(max(sequence), 0) FROM erasures").one(&mut *transaction).await?;
    let sequence = AuditEntry::micros(SystemTime::now()).max(latest + 1);
    sql!("INSERT INTO erasures VALUES ($1, $2, $3, $4)", sequence, tenant, digest, request_id)
        .run(transaction)
        .await?;
    Ok(sequence)
}

/// Condemns what one key has, or with no key what every key of the tenant has.
async fn condemn(transaction: &mut Transaction, tenant: &str, key: Option<&str>) -> Result<()> {
    let destroy = "UPDATE sandboxes SET state = 'destroying', cause = $3, version = version + 1 \
        WHERE tenant = $1 AND ($2 IS NULL OR key = $2)";
    sql!(destroy, tenant, key, Cause::Requested as i64).run(&mut *transaction).await?;
    for statement in [
        "UPDATE snapshots SET ready = FALSE WHERE tenant = $1 AND ($2 IS NULL OR key = $2)",
        "DELETE FROM secrets WHERE tenant = $1 AND ($2 IS NULL OR key = $2)",
        "DELETE FROM narrowings WHERE tenant = $1 AND ($2 IS NULL OR key = $2)",
    ] {
        sql!(statement, tenant, key).run(&mut *transaction).await?;
    }
    Ok(())
}

async fn condemned(transaction: &mut Transaction, tenant: &str, key: Option<&str>) -> Result<Erased> {
    let keys =
        "SELECT key FROM sandboxes WHERE tenant = $1 AND ($2 IS NULL OR key = $2) AND state = 'destroying'";
    let snapshots = "SELECT id FROM snapshots WHERE tenant = $1 AND ($2 IS NULL OR key = $2) AND NOT ready";
    Ok(Erased {
        keys: sql!(keys, tenant, key).all(&mut *transaction).await?,
        snapshots: sql!(snapshots, tenant, key).all(transaction).await?,
    })
}

/// What the key has done since its latest erasure is left as it is, but for the end of the erased sandbox.
async fn blank_user(transaction: &mut Transaction, Owner { tenant, key }: &Owner) -> Result<()> {
    let latest = "SELECT max(sequence) FROM erasures WHERE tenant = $1 AND user_digest = $2";
    let erased_at: i64 = sql!(latest, tenant, user_digest(tenant, key)).one(&mut *transaction).await?;
    let audit = "UPDATE audit SET key = '', detail = '' WHERE tenant = $1 AND key = $2 AND at <= $3";
    sql!(audit, tenant, key, erased_at).run(&mut *transaction).await?;
    let events = "UPDATE events SET key = '' WHERE tenant = $1 AND key = $2 \
        AND sandbox NOT IN (SELECT id FROM sandboxes WHERE tenant = $1 AND key = $2 AND state != 'destroying')";
    sql!(events, tenant, key).run(transaction).await?;
    Ok(())
}

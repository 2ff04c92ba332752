//! The queries about tenants and users: what they have stored, and how far their erasures have got.

use std::{collections::BTreeSet, time::SystemTime};

use berth_database::sql;
use sqlx::{AssertSqlSafe, query, query_as, query_scalar};

use super::{Table, decode};
use crate::{
    Result,
    service::Record,
    storage::{in_transaction, on_pool, time},
};

/// The sequence numbers of the last erasure that was begun and of the last that was finished.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cursor {
    pub(crate) begun: u64,
    pub(crate) finished: u64,
}

/// What a user or a tenant has in the database.
#[derive(Clone, Copy)]
pub(crate) struct Stored {
    pub(crate) threads: u64,
    pub(crate) files: u64,
    pub(crate) bytes: u64,
}

/// The rows of the tenant `$1`, and of the user `$2` if there is one. Each form can use an index.
fn owned_by(user: Option<&str>) -> &'static str {
    if user.is_some() { "tenant = $1 AND \"user\" = $2" } else { "tenant = $1 AND $2 = ''" }
}

impl Table {
    pub(crate) async fn cursor(&self, scope: &str) -> Result<Cursor> {
        let select = "SELECT begun, finished FROM erasure_cursors WHERE scope = $1";
        let row: Option<(i64, i64)> =
            on_pool!(self.0, |pool| query_as(select).bind(scope).fetch_optional(pool).await)?;
        let (begun, finished) = row.unwrap_or_default();
        Ok(Cursor { begun: begun as u64, finished: finished as u64 })
    }

    /// A cursor never moves back.
    pub(crate) async fn set_cursor(&self, scope: &str, cursor: Cursor) -> Result<()> {
        let upsert = "INSERT INTO erasure_cursors (scope, begun, finished) VALUES ($1, $2, $3) \
                      ON CONFLICT (scope) DO UPDATE SET begun = $2, finished = $3 WHERE erasure_cursors.begun <= $2";
        in_transaction!(self.0, None, |transaction| {
            let upsert = query(upsert).bind(scope).bind(cursor.begun as i64).bind(cursor.finished as i64);
            upsert.execute(&mut *transaction).await?;
        })
    }

    pub(crate) async fn stored(&self, tenant: &str, user: Option<&str>) -> Result<Stored> {
        let select = format!(
            "SELECT count(*), CAST(coalesce(sum(history_bytes + record_bytes), 0) AS BIGINT) FROM sizes WHERE {}",
            owned_by(user)
        );
        let (threads, bytes): (i64, i64) = on_pool!(self.0, |pool| {
            let select = query_as(AssertSqlSafe(select)).bind(tenant);
            select.bind(self.0.escape(user.unwrap_or_default())).fetch_one(pool).await
        })?;
        let owner: Vec<_> = [tenant].into_iter().chain(user).collect();
        let (files, file_bytes) = self.0.measure_namespaces(&owner).await?;
        Ok(Stored { threads: threads as u64, files, bytes: bytes as u64 + file_bytes })
    }

    /// Every user of the tenant who has anything in the database.
    pub(crate) async fn users(&self, tenant: &str) -> Result<BTreeSet<String>> {
        let select = "SELECT \"user\" FROM served WHERE tenant = $1 \
                      UNION SELECT \"user\" FROM cleanups WHERE tenant = $1 AND \"user\" <> '' \
                      UNION SELECT \"user\" FROM audit WHERE tenant = $1 \
                      UNION SELECT \"user\" FROM spending WHERE tenant = $1 AND \"user\" <> '' \
                      UNION SELECT \"user\" FROM budgets WHERE tenant = $1 AND \"user\" <> ''";
        let users: Vec<String> =
            on_pool!(self.0, |pool| query_scalar(select).bind(tenant).fetch_all(pool).await)?;
        let namespaces = self.0.namespaces(&[tenant]).await?;
        let with_memory = namespaces.into_iter().filter_map(|namespace| namespace.into_iter().nth(1));
        Ok(users.into_iter().map(|user| self.0.unescape(user)).chain(with_memory).collect())
    }

    /// Deletes the audit records, spending and budgets of a user, or of the whole tenant. What a user has spent
    /// stays in the tenant's total.
    pub(crate) async fn erase_accounts(&self, tenant: &str, user: Option<&str>) -> Result<()> {
        let name = self.0.escape(user.unwrap_or_default());
        self.delete_audit(owned_by(user), &[tenant, &name]).await?;
        let delete = |table| {
            sql!(AssertSqlSafe(format!("DELETE FROM {table} WHERE {}", owned_by(user))), tenant, &name)
        };
        self.commit_all(vec![delete("spending"), delete("budgets")]).await
    }

    /// The ids of a few of the owner's threads, those with work first. It is empty only if there are none.
    pub(crate) async fn some_threads(&self, tenant: &str, user: Option<&str>) -> Result<Vec<String>> {
        for filter in ["has_work AND", ""] {
            let select = format!("SELECT id FROM served WHERE {filter} {} LIMIT 16", owned_by(user));
            let ids: Vec<String> = on_pool!(self.0, |pool| {
                let select = query_scalar(AssertSqlSafe(select)).bind(tenant);
                select.bind(self.0.escape(user.unwrap_or_default())).fetch_all(pool).await
            })?;
            if !ids.is_empty() {
                return Ok(ids);
            }
        }
        Ok(Vec::new())
    }

    /// The keys of the sandboxes that the user's threads have.
    pub(crate) async fn sandbox_keys(&self, tenant: &str, user: &str) -> Result<BTreeSet<String>> {
        let select = "SELECT DISTINCT sandbox_key FROM served WHERE tenant = $1 AND \"user\" = $2 AND sandbox_key <> ''";
        let keys: Vec<String> = on_pool!(self.0, |pool| {
            query_scalar(select).bind(tenant).bind(self.0.escape(user)).fetch_all(pool).await
        })?;
        Ok(keys.into_iter().map(|key| self.0.unescape(key)).collect())
    }

    /// The sandbox key of each of the user's threads that refers to what `thread` offloaded. A thread
    /// with no sandbox gives an empty key.
    pub(crate) async fn sandboxes_that_use_text(
        &self,
        tenant: &str,
        user: &str,
        thread: &str,
    ) -> Result<BTreeSet<String>> {
        let select = "SELECT record FROM served WHERE tenant = $1 AND \"user\" = $2 AND record LIKE $3";
        let records: Vec<Record> = on_pool!(self.0, |pool| {
            let select = query_scalar(select).bind(tenant).bind(self.0.escape(user));
            select.bind(format!("%{thread}%")).fetch_all(pool).await?.into_iter().map(decode).collect()
        })?;
        let using = records.into_iter().filter(|record| record.offloaded.iter().any(|id| id == thread));
        Ok(using.map(|record| record.sandbox_key.unwrap_or_default()).collect())
    }

    /// Each name that an earlier format stored data under, with the time of the database's upgrade.
    pub(crate) async fn tenant_names(&self) -> Result<Vec<(String, SystemTime)>> {
        let select = "SELECT name, upgraded_at FROM tenant_names";
        let rows: Vec<(String, i64)> = on_pool!(self.0, |pool| query_as(select).fetch_all(pool).await)?;
        Ok(rows.into_iter().map(|(name, at)| (name, time(at))).collect())
    }

    pub(crate) async fn forget_tenant_name(&self, name: &str) -> Result<()> {
        in_transaction!(self.0, None, |transaction| {
            query("DELETE FROM tenant_names WHERE name = $1").bind(name).execute(&mut *transaction).await?;
        })
    }
}

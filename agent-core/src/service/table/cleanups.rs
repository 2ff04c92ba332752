//! The queries of the queue of cleanups.

use std::time::SystemTime;

use sqlx::{query, query_scalar};

use super::{Table, decode, encode};
use crate::{
    Result,
    service::cleanup::Cleanup,
    storage::{in_transaction, micros, on_pool},
};

/// The `due_at` of a cleanup that waits for a restore.
const SHELVED: i64 = i64::MAX;

pub(super) const INSERT: &str = "INSERT INTO cleanups (id, tenant, \"user\", due_at, newest_thread, cleanup) \
    VALUES ($1, $2, $3, $4, (SELECT coalesce(max(number), 0) FROM served), $5)";

/// Only a thread from before a cleanup can have a snapshot that holds its text.
pub(super) const EXPIRE: &str = "DELETE FROM cleanups WHERE tenant = $1 AND \"user\" = $2 \
    AND due_at = 9223372036854775807 \
    AND NOT EXISTS (SELECT 1 FROM served WHERE tenant = $1 AND \"user\" = $2 AND number <= newest_thread)";

/// Whoever adds a cleanup tries it or drops it at once, so the queue leaves it alone for a moment.
pub(super) fn first_due_at() -> i64 {
    micros(SystemTime::now()) + 1_000_000
}

impl Table {
    pub(crate) async fn add_cleanups(&self, cleanups: &[Cleanup]) -> Result<()> {
        for cleanup in cleanups {
            let json = encode(cleanup)?;
            in_transaction!(self.0, None, |transaction| {
                let insert = query(INSERT).bind(&cleanup.id).bind(&cleanup.tenant);
                let insert = insert.bind(self.0.escape(&cleanup.user)).bind(first_due_at()).bind(&json);
                insert.execute(&mut *transaction).await?;
            })?;
        }
        Ok(())
    }

    pub(crate) async fn due_cleanups(&self) -> Result<Vec<Cleanup>> {
        let select = "SELECT cleanup FROM cleanups WHERE due_at <= $1 ORDER BY due_at LIMIT 256";
        on_pool!(self.0, |pool| {
            let rows = query_scalar(select).bind(micros(SystemTime::now())).fetch_all(pool).await?;
            rows.into_iter().map(decode).collect()
        })
    }

    pub(crate) async fn cleanups_of(&self, tenant: &str, user: &str) -> Result<Vec<Cleanup>> {
        let select = "SELECT cleanup FROM cleanups WHERE tenant = $1 AND \"user\" = $2";
        on_pool!(self.0, |pool| {
            let rows = query_scalar(select).bind(tenant).bind(self.0.escape(user)).fetch_all(pool).await?;
            rows.into_iter().map(decode).collect()
        })
    }

    pub(crate) async fn finish_cleanup(&self, id: &str) -> Result<()> {
        in_transaction!(self.0, None, |transaction| {
            query("DELETE FROM cleanups WHERE id = $1").bind(id).execute(&mut *transaction).await?;
        })
    }

    pub(crate) async fn postpone_cleanup(&self, id: &str, until: SystemTime) -> Result<()> {
        in_transaction!(self.0, None, |transaction| {
            let update = query("UPDATE cleanups SET due_at = $2 WHERE id = $1");
            update.bind(id).bind(micros(until)).execute(&mut *transaction).await?;
        })
    }

    pub(crate) async fn shelve_cleanup(&self, cleanup: &Cleanup) -> Result<()> {
        in_transaction!(self.0, None, |transaction| {
            let update = query("UPDATE cleanups SET due_at = $2 WHERE id = $1");
            update.bind(&cleanup.id).bind(SHELVED).execute(&mut *transaction).await?;
            let expire = query(EXPIRE).bind(&cleanup.tenant).bind(self.0.escape(&cleanup.user));
            expire.execute(&mut *transaction).await?;
        })
    }

    pub(crate) async fn unshelve_cleanups(&self, tenant: &str, user: &str) -> Result<()> {
        let update = "UPDATE cleanups SET due_at = 0 WHERE tenant = $1 AND \"user\" = $2 AND due_at = $3";
        in_transaction!(self.0, None, |transaction| {
            query(update)
                .bind(tenant)
                .bind(self.0.escape(user))
                .bind(SHELVED)
                .execute(&mut *transaction)
                .await?;
        })
    }

    /// Drops those of one user, or with `None` those of the whole tenant.
    pub(crate) async fn drop_cleanups(&self, tenant: &str, user: Option<&str>) -> Result<()> {
        let delete = "DELETE FROM cleanups WHERE tenant = $1 AND \"user\" = coalesce($2, \"user\")";
        in_transaction!(self.0, None, |transaction| {
            let user = user.map(|user| self.0.escape(user));
            query(delete).bind(tenant).bind(user).execute(&mut *transaction).await?;
        })
    }
}

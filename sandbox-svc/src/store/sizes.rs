//! How much of the database and of the snapshots each tenant and key holds.

use berth_database::sql;

use super::{Result, Snapshot, Store, now};

/// About what an audit record takes besides its key and its detail.
const AUDIT_RECORD_BYTES: i64 = 160;
/// SQLite's pages are this large, and it moves its log into the database after this many by default.
const PAGE_BYTES: u64 = 4096;
const CHECKPOINT_PAGES: u64 = 1000;

/// The snapshots that count together with one, itself and unfinished ones included.
pub(crate) struct SnapshotTotals {
    pub(crate) count_of_key: u64,
    pub(crate) count_of_tenant: u64,
    pub(crate) count: u64,
    pub(crate) bytes_of_key: u64,
    pub(crate) bytes: u64,
}

impl Store {
    pub(crate) async fn snapshot_totals(&self, snapshot: &Snapshot) -> Result<SnapshotTotals> {
        let query = "SELECT count(*) FILTER (WHERE tenant = $1 AND key = $2), count(*) FILTER (WHERE tenant = $1), \
            count(*), CAST(coalesce(sum(stored_bytes) FILTER (WHERE tenant = $1 AND key = $2), 0) AS BIGINT), \
            CAST(coalesce(sum(stored_bytes), 0) AS BIGINT) FROM snapshots WHERE NOT hidden";
        let totals: [i64; 5] = sql!(query, &snapshot.tenant, &snapshot.key).one(&self.readers).await?;
        let [count_of_key, count_of_tenant, count, bytes_of_key, bytes] = totals.map(|total| total as u64);
        Ok(SnapshotTotals { count_of_key, count_of_tenant, count, bytes_of_key, bytes })
    }

    /// How many tokens the tenant has, and how many of those have not ended.
    pub(crate) async fn count_tokens(&self, tenant: &str) -> Result<(u64, u64)> {
        let query = "SELECT count(*), count(*) FILTER (WHERE expires_at IS NULL OR expires_at > $2) \
            FROM tokens WHERE tenant = $1";
        let [all, live]: [i64; 2] = sql!(query, tenant, now()).one(&self.readers).await?;
        Ok((all as u64, live as u64))
    }

    /// Deletes the `count` tokens of the tenant that ended first, and returns their ids.
    pub(crate) async fn forget_ended_tokens(
        &self,
        tenant: &str,
        count: u64,
        except: &str,
    ) -> Result<Vec<String>> {
        let delete = "DELETE FROM tokens WHERE id IN (SELECT id FROM tokens \
            WHERE tenant = $1 AND expires_at <= $2 AND id != $3 ORDER BY expires_at LIMIT $4) RETURNING id";
        Ok(sql!(delete, tenant, now(), except, signed(count)).all(&self.pool).await?)
    }

    /// An upper bound on the audit log's size, which costs no scan.
    pub(crate) async fn audit_bytes_at_most(&self) -> Result<u64> {
        let query = self.either(
            "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size",
            "SELECT pg_total_relation_size('audit')",
        );
        Ok(sql!(query).one::<i64>(&self.readers).await? as u64)
    }

    /// The tenants whose audit records take at least `least` bytes, each with how many they take.
    pub(crate) async fn audit_bytes_by_tenant(&self, least: u64) -> Result<Vec<(String, i64)>> {
        let query = "SELECT * FROM (SELECT tenant, CAST(sum(octet_length(key) + octet_length(detail) + $1) AS BIGINT) AS bytes \
            FROM audit GROUP BY tenant) AS sizes WHERE bytes >= $2";
        Ok(sql!(query, AUDIT_RECORD_BYTES, signed(least)).all(&self.readers).await?)
    }

    /// The tenant's keys whose audit records take at least `least` bytes.
    pub(crate) async fn keys_with_audit_bytes(&self, tenant: &str, least: u64) -> Result<Vec<String>> {
        let query = "SELECT key FROM audit WHERE tenant = $1 AND key != '' GROUP BY key \
            HAVING sum(octet_length(key) + octet_length(detail) + $2) >= $3";
        Ok(sql!(query, tenant, AUDIT_RECORD_BYTES, signed(least)).all(&self.readers).await?)
    }

    /// Has SQLite reuse its write-ahead log long before that outgrows the `bytes` reserved for it.
    pub(crate) async fn fit_log_in(&self, bytes: u64) -> Result<()> {
        if !self.pool.is_postgres() {
            let pages = (bytes / PAGE_BYTES / 4).clamp(1, CHECKPOINT_PAGES);
            sql!(sqlx::AssertSqlSafe(format!("PRAGMA wal_autocheckpoint = {pages}"))).run(&self.pool).await?;
        }
        Ok(())
    }
}

fn signed(bytes: u64) -> i64 {
    bytes.try_into().unwrap_or(i64::MAX)
}

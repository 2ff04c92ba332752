//! The audit log's table.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use sqlx::{FromRow, Row, sqlite::SqliteRow};

use super::{Result, Store};

/// Rows deleted in one statement, so that other writers get their turns.
const DELETE_BATCH: u32 = 5000;

/// Also a line of the journal. Times are microseconds since the Unix epoch.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct AuditEntry {
    /// Unique.
    pub(crate) at: i64,
    pub(crate) tenant: String,
    pub(crate) token: String,
    pub(crate) peer: String,
    pub(crate) action: String,
    pub(crate) key: String,
    pub(crate) sandbox: String,
    pub(crate) id: String,
    pub(crate) detail: String,
    pub(crate) outcome: Option<String>,
    pub(crate) ended_at: Option<i64>,
    /// It is a command that ran.
    pub(crate) ran: bool,
}

impl AuditEntry {
    pub(crate) fn micros(time: SystemTime) -> i64 {
        let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        since.as_micros().try_into().unwrap_or(i64::MAX)
    }
}

impl FromRow<'_, SqliteRow> for AuditEntry {
    fn from_row(row: &SqliteRow) -> sqlx::Result<Self> {
        Ok(Self {
            at: row.try_get("at")?,
            tenant: row.try_get("tenant")?,
            token: row.try_get("token")?,
            peer: row.try_get("peer")?,
            action: row.try_get("action")?,
            key: row.try_get("key")?,
            sandbox: row.try_get("sandbox")?,
            id: row.try_get("id")?,
            detail: row.try_get("detail")?,
            outcome: row.try_get("outcome")?,
            ended_at: row.try_get("ended_at")?,
            ran: row.try_get("ran")?,
        })
    }
}

/// An empty text matches everything.
pub(crate) struct AuditFilter {
    pub(crate) tenant: Option<String>,
    pub(crate) key: String,
    pub(crate) action: String,
    pub(crate) token: String,
    pub(crate) contains: String,
    pub(crate) at: std::ops::Range<i64>,
}

macro_rules! search {
    ($tenant:literal) => {
        concat!(
            "SELECT * FROM audit WHERE ", $tenant,
            " AND at >= ?2 AND at < ?3 AND ?4 IN ('', key) AND ?5 IN ('', token) \
              AND (?6 = '' OR instr(action || '.', ?6 || '.') = 1) AND instr(detail, ?7) ORDER BY at DESC LIMIT ?8"
        )
    };
}

impl Store {
    /// Takes a JSON array of entries. One that has an outcome ends the record begun before it.
    pub(crate) async fn add_audit(&self, entries: &str) -> Result<()> {
        let upsert = "INSERT INTO audit SELECT value ->> 'at', value ->> 'tenant', value ->> 'token', value ->> 'peer', \
            value ->> 'action', value ->> 'key', value ->> 'sandbox', value ->> 'id', value ->> 'detail', \
            value ->> 'outcome', value ->> 'ended_at', value ->> 'ran' FROM json_each(?) WHERE true \
            ON CONFLICT DO UPDATE SET id = excluded.id, outcome = excluded.outcome, ended_at = excluded.ended_at, \
            ran = excluded.ran WHERE outcome IS NULL";
        sqlx::query(upsert).bind(entries).execute(&self.pool).await?;
        Ok(())
    }

    pub(crate) async fn latest_audit(&self) -> Result<i64> {
        Ok(sqlx::query_scalar("SELECT coalesce(max(at), 0) FROM audit").fetch_one(&self.pool).await?)
    }

    pub(crate) async fn open_audit(&self) -> Result<Vec<AuditEntry>> {
        Ok(sqlx::query_as("SELECT * FROM audit WHERE outcome IS NULL").fetch_all(&self.pool).await?)
    }

    /// Newest first.
    pub(crate) async fn search_audit(&self, filter: &AuditFilter, count: u32) -> Result<Vec<AuditEntry>> {
        let query = if filter.tenant.is_some() { search!("tenant = ?1") } else { search!("?1 IS NULL") };
        let query = sqlx::query_as(query).bind(&filter.tenant).bind(filter.at.start).bind(filter.at.end);
        let query = query.bind(&filter.key).bind(&filter.token).bind(&filter.action).bind(&filter.contains);
        Ok(query.bind(count).fetch_all(&self.readers).await?)
    }

    /// The record of a command that ended later stays.
    pub(crate) async fn forget_audit(&self, before: SystemTime) -> Result<()> {
        let delete =
            "DELETE FROM audit WHERE at IN (SELECT at FROM audit WHERE at < ?1 AND ended_at < ?1 LIMIT ?2)";
        loop {
            let batch = sqlx::query(delete).bind(AuditEntry::micros(before)).bind(DELETE_BATCH);
            if batch.execute(&self.pool).await?.rows_affected() < DELETE_BATCH.into() {
                return Ok(());
            }
        }
    }
}

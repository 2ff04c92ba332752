//! The audit log's table.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use berth_database::{FromRow, Row, sql};

use super::{Record, Result, Store};

/// How many rows one statement deletes. The limit keeps other writers from waiting long.
const DELETE_BATCH: u32 = 5000;

/// One record of the audit log, which is also a line of the journal. Times are microseconds since the
/// Unix epoch.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct AuditEntry {
    /// When the action began. No two records have the same time, so it is also the record's key.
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
    /// Whether the action is a command that ran.
    pub(crate) ran: bool,
    /// The replica that is to end the record.
    pub(crate) replica: i64,
}

impl AuditEntry {
    pub(crate) fn micros(time: SystemTime) -> i64 {
        let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        since.as_micros().try_into().unwrap_or(i64::MAX)
    }
}

impl FromRow for AuditEntry {
    fn from_row(row: &Row) -> sqlx::Result<Self> {
        Ok(Self {
            at: row.get("at")?,
            tenant: row.get("tenant")?,
            token: row.get("token")?,
            peer: row.get("peer")?,
            action: row.get("action")?,
            key: row.get("key")?,
            sandbox: row.get("sandbox")?,
            id: row.get("id")?,
            detail: row.get("detail")?,
            outcome: row.get("outcome")?,
            ended_at: row.get("ended_at")?,
            ran: row.get("ran")?,
            replica: row.get("replica")?,
        })
    }
}

/// Selects audit records. An empty text matches everything.
pub(crate) struct AuditFilter {
    pub(crate) tenant: Option<String>,
    pub(crate) key: String,
    pub(crate) action: String,
    pub(crate) token: String,
    pub(crate) contains: String,
    pub(crate) at: std::ops::Range<i64>,
}

macro_rules! search {
    ($tenant:literal, $find:literal) => {
        concat!(
            "SELECT * FROM audit WHERE ",
            $tenant,
            " AND at >= $2 AND at < $3 AND $4 IN ('', key) AND $5 IN ('', token) \
             AND ($6 = '' OR ",
            $find,
            "(action || '.', $6 || '.') = 1) AND ",
            $find,
            "(detail, $7) > 0 ORDER BY at DESC LIMIT $8"
        )
    };
}

/// A trigger counts the commands.
const ADD_TO_SQLITE: &str = "INSERT INTO audit SELECT value ->> 'at', value ->> 'tenant', value ->> 'token', value ->> 'peer', \
    value ->> 'action', value ->> 'key', value ->> 'sandbox', value ->> 'id', value ->> 'detail', \
    value ->> 'outcome', value ->> 'ended_at', value ->> 'ran', value ->> 'replica' FROM json_each($1) WHERE true \
    ON CONFLICT DO UPDATE SET id = excluded.id, outcome = excluded.outcome, ended_at = excluded.ended_at, \
    ran = excluded.ran WHERE outcome IS NULL";
/// One statement may write a row only once, so of a record's beginning and its end it takes the end.
const ADD_TO_POSTGRES: &str = "WITH written AS (INSERT INTO audit \
        SELECT DISTINCT ON (at) * FROM json_populate_recordset(NULL::audit, $1::json) ORDER BY at, outcome IS NULL \
        ON CONFLICT (at) DO UPDATE SET id = excluded.id, outcome = excluded.outcome, ended_at = excluded.ended_at, \
        ran = excluded.ran WHERE audit.outcome IS NULL RETURNING tenant, sandbox, ran), \
    by_tenant AS (UPDATE tenants SET commands = commands + ended.count \
        FROM (SELECT tenant, count(*) FROM written WHERE ran GROUP BY tenant) AS ended WHERE id = ended.tenant) \
    UPDATE sandboxes SET commands = commands + ended.count \
        FROM (SELECT sandbox, count(*) FROM written WHERE ran GROUP BY sandbox) AS ended WHERE id = ended.sandbox";

impl Store {
    /// Takes a JSON array of entries. One that has an outcome ends the record begun before it.
    pub(crate) async fn add_audit(&self, entries: String) -> Result<()> {
        let mut transaction = self.begin().await?;
        sql!(self.either(ADD_TO_SQLITE, ADD_TO_POSTGRES), entries).run(&mut transaction).await?;
        Ok(transaction.commit().await?)
    }

    pub(crate) async fn latest_audit(&self) -> Result<i64> {
        Ok(sql!("SELECT coalesce(max(at), 0) FROM audit").one(&self.pool).await?)
    }

    /// The replicas that have open records or spare units, whether or not they still run.
    pub(crate) async fn replicas_with_duties(&self) -> Result<Vec<i64>> {
        let select = "SELECT replica FROM audit WHERE outcome IS NULL UNION SELECT replica FROM spare_units WHERE retired_at IS NULL";
        Ok(sql!(select).all(&self.pool).await?)
    }

    /// Gives the open records of one replica to another.
    pub(crate) async fn inherit_audit(&self, from: i64, to: i64) -> Result<Vec<AuditEntry>> {
        let mut transaction = self.begin().await?;
        let update = "UPDATE audit SET replica = $2 WHERE outcome IS NULL AND replica = $1 RETURNING *";
        let open = sql!(update, from, to).all(&mut transaction).await?;
        transaction.commit().await?;
        Ok(open)
    }

    /// Finds up to `count` records that match the filter, newest first.
    pub(crate) async fn search_audit(&self, filter: &AuditFilter, count: u32) -> Result<Vec<AuditEntry>> {
        let AuditFilter { tenant, key, action, token, contains, at } = filter;
        let query = match tenant {
            Some(_) => self.either(search!("tenant = $1", "instr"), search!("tenant = $1", "strpos")),
            None => self.either(search!("$1 IS NULL", "instr"), search!("$1 IS NULL", "strpos")),
        };
        Ok(sql!(query, tenant.as_deref(), at.start, at.end, key, token, action, contains, count)
            .all(&self.readers)
            .await?)
    }

    /// The latest commands and changes to files that may have run in the sandbox, newest first, as
    /// their actions and ids.
    pub(crate) async fn used_ids(&self, record: &Record, count: u32) -> Result<Vec<(String, String)>> {
        let select = "SELECT action, id FROM audit WHERE tenant = $1 AND key = $2 AND at >= $3 \
            AND (action = 'command' AND sandbox = $4 OR action IN ('file.write', 'file.edit', 'file.delete', \
            'file.mkdir', 'file.move')) \
            AND id != '' AND (outcome IS NULL OR outcome NOT LIKE 'failed:%' OR outcome = 'failed: unavailable') \
            ORDER BY at DESC LIMIT $5";
        let since = record.details.created_at.map_or(0, AuditEntry::micros);
        let owner = &record.owner;
        Ok(sql!(select, &owner.tenant, &owner.key, since, &record.id, count).all(&self.readers).await?)
    }

    /// Deletes the records from before the given time. The record of a command that ended later stays.
    pub(crate) async fn forget_audit(&self, before: SystemTime) -> Result<()> {
        let delete =
            "DELETE FROM audit WHERE at IN (SELECT at FROM audit WHERE at < $1 AND ended_at < $1 LIMIT $2)";
        while sql!(delete, AuditEntry::micros(before), DELETE_BATCH).run(&self.pool).await?
            == u64::from(DELETE_BATCH)
        {}
        Ok(())
    }
}

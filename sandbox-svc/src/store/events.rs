//! Each change of a sandbox's state, written in the transaction that makes it.

use std::time::SystemTime;

use berth_proto::v1::{SandboxEvent, SandboxState};
use sqlx::SqliteConnection;
use tokio::sync::watch;

use super::{Record, Result, Store, epoch_millis, now, time};

const BATCH: u32 = 500;

#[derive(Clone)]
pub(crate) struct EventFilter {
    pub(crate) tenant: Option<String>,
    pub(crate) key: Option<String>,
    pub(crate) since: SystemTime,
}

pub(super) async fn add(work: &mut SqliteConnection, record: &Record, state: SandboxState) -> Result<()> {
    let insert =
        sqlx::query("INSERT INTO events (at, tenant, key, sandbox, state, cause) VALUES (?, ?, ?, ?, ?, ?)");
    let insert = insert.bind(now()).bind(&record.owner.tenant).bind(&record.owner.key).bind(&record.id);
    insert.bind(state as i32).bind(record.cause as i32).execute(work).await?;
    Ok(())
}

impl Store {
    pub(crate) fn subscribe(&self) -> watch::Receiver<()> {
        self.new_events.subscribe()
    }

    pub(crate) async fn latest_event(&self) -> Result<i64> {
        let query = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'events'";
        Ok(sqlx::query_scalar(query).fetch_one(&self.readers).await?)
    }

    /// A batch of the events that follow `after`, and where to go on from.
    pub(crate) async fn events(&self, filter: &EventFilter, after: i64) -> Result<(Vec<SandboxEvent>, i64)> {
        let latest = self.latest_event().await?;
        let query = "SELECT sequence, at, tenant, key, sandbox, state, cause FROM events \
                     WHERE sequence > ?1 AND sequence <= ?2 AND +at >= ?3 \
                     AND (?4 IS NULL OR tenant = ?4) AND (?5 IS NULL OR key = ?5) ORDER BY sequence LIMIT ?6";
        let query = sqlx::query_as(query).bind(after).bind(latest).bind(epoch_millis(filter.since));
        let rows: Vec<(i64, i64, String, String, String, i32, i32)> =
            query.bind(&filter.tenant).bind(&filter.key).bind(BATCH).fetch_all(&self.readers).await?;
        let next = rows.get(BATCH as usize - 1).map_or(latest, |row| row.0);
        let events = rows.into_iter().map(|(_, at, tenant, key, sandbox_id, state, cause)| SandboxEvent {
            at: Some(time(at).into()),
            tenant,
            key,
            sandbox_id,
            state,
            cause,
        });
        Ok((events.collect(), next))
    }

    pub(crate) async fn forget_events(&self, before: SystemTime) -> Result<()> {
        sqlx::query("DELETE FROM events WHERE at < ?").bind(epoch_millis(before)).execute(&self.pool).await?;
        Ok(())
    }
}

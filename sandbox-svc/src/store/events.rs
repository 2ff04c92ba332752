//! Each change of a sandbox's state, written in the transaction that makes it.

use std::time::SystemTime;

use berth_database::{FromRow, Row, Transaction, sql};
use berth_proto::v1::{SandboxEvent, SandboxState};
use tokio::sync::watch;

use super::{Record, Result, Store, epoch_millis, now, time};

const BATCH: u32 = 500;

#[derive(Clone)]
pub(crate) struct EventFilter {
    pub(crate) tenant: Option<String>,
    pub(crate) key: Option<String>,
    pub(crate) since: SystemTime,
}

pub(super) async fn add(transaction: &mut Transaction, record: &Record, state: SandboxState) -> Result<()> {
    let insert =
        "INSERT INTO events (at, tenant, key, sandbox, state, cause) VALUES ($1, $2, $3, $4, $5, $6)";
    let Record { owner, id, cause, .. } = record;
    sql!(insert, now(), &owner.tenant, &owner.key, id, state as i64, *cause as i64).run(transaction).await?;
    Ok(())
}

struct Numbered(i64, SandboxEvent);

impl FromRow for Numbered {
    fn from_row(row: &Row) -> sqlx::Result<Self> {
        let event = SandboxEvent {
            at: Some(time(row.get("at")?).into()),
            tenant: row.get("tenant")?,
            key: row.get("key")?,
            sandbox_id: row.get("sandbox")?,
            state: row.get::<i64>("state")? as i32,
            cause: row.get::<i64>("cause")? as i32,
        };
        Ok(Self(row.get("sequence")?, event))
    }
}

impl Store {
    pub(crate) fn subscribe(&self) -> watch::Receiver<()> {
        self.new_events.subscribe()
    }

    pub(crate) fn wake_watchers(&self) {
        self.new_events.send_replace(());
    }

    /// The latest event's sequence number. Events are written under the write lock, so none can appear
    /// below it later.
    pub(crate) async fn latest_event(&self) -> Result<i64> {
        let query = self.either(
            "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'events'",
            "SELECT sequence FROM events ORDER BY sequence DESC LIMIT 1",
        );
        if let Some(latest) = sql!(query).first(&self.readers).await? {
            return Ok(latest);
        }
        // All events have been forgotten, so the counter is read. Without the lock, the counter could
        // show one that is not yet committed.
        let counter =
            "SELECT CASE WHEN is_called THEN last_value ELSE last_value - 1 END FROM events_sequence_seq";
        Ok(sql!(counter).one(&mut self.begin().await?).await?)
    }

    /// A batch of the events that follow `after`, and where to go on from.
    pub(crate) async fn events(&self, filter: &EventFilter, after: i64) -> Result<(Vec<SandboxEvent>, i64)> {
        let (latest, EventFilter { tenant, key, since }) = (self.latest_event().await?, filter);
        // The sum keeps the planner from choosing the index by time.
        let query = "SELECT * FROM events WHERE sequence > $1 AND sequence <= $2 AND at + 0 >= $3 \
                     AND ($4 IS NULL OR tenant = $4) AND ($5 IS NULL OR key = $5) ORDER BY sequence LIMIT $6";
        let query =
            sql!(query, after, latest, epoch_millis(*since), tenant.as_deref(), key.as_deref(), BATCH);
        let rows: Vec<Numbered> = query.all(&self.readers).await?;
        let next = rows.get(BATCH as usize - 1).map_or(latest, |row| row.0);
        Ok((rows.into_iter().map(|row| row.1).collect(), next))
    }

    pub(crate) async fn forget_events(&self, before: SystemTime) -> Result<()> {
        sql!("DELETE FROM events WHERE at < $1", epoch_millis(before)).run(&self.pool).await?;
        Ok(())
    }
}

//! The service's queries.

mod audit;
mod cleanups;
mod owners;
mod runs;
mod spending;

use berth_database::{Query, with_transaction};
use berth_proto::v1::{self, ThreadStatus, WatchThreadResponse};
use futures_util::TryStreamExt;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use sqlx::{AssertSqlSafe, QueryBuilder, query, query_as, query_scalar};

pub(super) use self::owners::{Cursor, Stored};
use super::{Record, cleanup::Cleanup, json::Object};
use crate::{
    Database, Error, ErrorKind, Result,
    storage::{GROW, in_transaction, on_pool, session::News},
};

const EVENTS_AT_ONCE: i64 = 64;
/// A stream whose caller does not read holds this much, and one more event.
const EVENT_BYTES_AT_ONCE: i64 = 256 << 10;
/// A page of a list ends early once the calls that wait for approval have this much.
const PAGE_BYTES: usize = 1 << 20;
const NEXT_POSITION: &str = "SELECT coalesce(max(position) + 1, 0) FROM events WHERE thread = $1";

/// What a thread takes up.
#[derive(Clone, Copy, Default)]
pub(super) struct Size {
    pub(super) events: u64,
    pub(super) bytes: u64,
}

/// An event's type and data.
pub(super) type Entry = (String, Value);

pub(super) struct Table(pub(super) Database);

pub(super) struct Filter<'a> {
    pub(super) tenant: &'a str,
    pub(super) user: Option<String>,
    pub(super) status: i32,
    pub(super) agent: String,
    pub(super) metadata: Object,
    pub(super) before: i64,
    pub(super) count: u32,
}

impl Filter<'_> {
    /// Applies the conditions that have no column.
    fn takes(&self, record: &Record) -> bool {
        !record.lifecycle.is_hidden()
            && (self.agent.is_empty() || self.agent == record.agent)
            && self.metadata.iter().all(|(name, value)| record.metadata.get(name) == Some(value))
    }
}

impl Table {
    /// Runs statements in one transaction.
    async fn commit_all(&self, statements: Vec<Query>) -> Result<()> {
        let committing = async {
            let mut transaction = self.0.begin(None).await?;
            for statement in statements {
                statement.run(&mut transaction).await?;
            }
            transaction.commit().await
        };
        self.0.checked(committing).await
    }

    pub(super) async fn record(&self, id: &str) -> Result<Option<Record>> {
        on_pool!(self.0, |pool| {
            let select = query_scalar("SELECT record FROM served WHERE id = $1").bind(self.0.escape(id));
            select.fetch_optional(pool).await?.map(decode).transpose()
        })
    }

    /// Stores all of these or none.
    pub(super) async fn save(&self, record: &Record, events: &[Entry], cleanups: &[Cleanup]) -> Result<()> {
        self.write(&record.id, Some(record), events, cleanups).await.map(drop)
    }

    /// Returns the thread's new size. The events of a thread that has been deleted are dropped.
    pub(super) async fn append(&self, id: &str, events: &[Entry]) -> Result<Size> {
        self.write(id, None, events, &[]).await
    }

    async fn write(
        &self,
        id: &str,
        record: Option<&Record>,
        events: &[Entry],
        cleanups: &[Cleanup],
    ) -> Result<Size> {
        let json = record.map(encode).transpose()?.unwrap_or_default();
        let cleanups_json = cleanups.iter().map(encode).collect::<Result<Vec<_>>>()?;
        let events: Vec<_> = events.iter().map(|(kind, data)| (kind, data.to_string())).collect();
        let event_bytes = events.iter().map(|(_, data)| data.len()).sum::<usize>() as i64;
        let news = News {
            thread: id.into(),
            cancels: record.is_some_and(|record| record.lifecycle.is_cancelling()),
        };
        // The old record is zeroed as the new one is written.
        self.0.make_room(2 * json.len() as u64);
        let changes = record.map(|record| self.changes_of(record)).transpose()?.unwrap_or_default();
        let input_bytes: u64 =
            record.iter().flat_map(|record| record.inputs()).map(|inputs| inputs.bytes).sum();
        let writing = async {
            let mut whole = self.0.begin(Some(news)).await?;
            let size = with_transaction!(&mut whole, |transaction| {
                if let Some(record) = record {
                    let user = self.0.escape(&record.user);
                    query(
                    "INSERT INTO served (id, tenant, \"user\", sandbox_key, status, has_work, record, replica, restores) \
                     VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) ON CONFLICT (id) DO UPDATE \
                     SET tenant = $2, sandbox_key = $4, status = $5, has_work = $6, record = $7, replica = $8, \
                     restores = $9",
                )
                .bind(id)
                .bind(&record.tenant)
                .bind(&user)
                .bind(self.0.escape(record.sandbox_key.as_deref().unwrap_or_default()))
                .bind(i32::from(record.lifecycle.status().to_wire()))
                .bind(record.has_work())
                .bind(&json)
                .bind(record.worker())
                .bind(record.rewinding.as_ref().is_some_and(|point| point.snapshot.is_some()))
                .execute(&mut *transaction)
                .await?;
                    let upsert = query(
                        "INSERT INTO sizes (thread, tenant, \"user\", history_bytes, record_bytes) VALUES ($1, $2, $3, 0, $4) \
                     ON CONFLICT (thread) DO UPDATE SET tenant = $2, record_bytes = $4",
                    );
                    let upsert = upsert.bind(id).bind(&record.tenant).bind(&user);
                    let upsert = upsert.bind(json.len() as i64 + input_bytes as i64);
                    upsert.execute(&mut *transaction).await?;
                }
                for (cleanup, json) in cleanups.iter().zip(&cleanups_json) {
                    let insert = query(cleanups::INSERT).bind(&cleanup.id).bind(&cleanup.tenant);
                    let insert =
                        insert.bind(self.0.escape(&cleanup.user)).bind(cleanups::first_due_at()).bind(json);
                    insert.execute(&mut *transaction).await?;
                }
                let mut size = Size::default();
                if !events.is_empty() {
                    let grow = query_scalar(GROW).bind(id).bind(event_bytes);
                    let Some(bytes): Option<i64> = grow.fetch_all(&mut *transaction).await?.pop() else {
                        return Ok(size);
                    };
                    let next: i64 = query_scalar(NEXT_POSITION).bind(id).fetch_one(&mut *transaction).await?;
                    for (position, (kind, data)) in (next..).zip(&events) {
                        let insert = query(
                            "INSERT INTO events (thread, position, type, data) VALUES ($1, $2, $3, $4)",
                        );
                        insert
                            .bind(id)
                            .bind(position)
                            .bind(kind)
                            .bind(data)
                            .execute(&mut *transaction)
                            .await?;
                    }
                    size = Size { events: next as u64 + events.len() as u64, bytes: bytes as u64 };
                }
                size
            });
            for statement in changes {
                statement.run(&mut whole).await?;
            }
            whole.commit().await.map(|()| size)
        };
        self.0.checked(writing).await
    }

    pub(super) async fn size(&self, id: &str) -> Result<Size> {
        let select = "SELECT history_bytes + record_bytes FROM sizes WHERE thread = $1";
        let bytes: Option<i64> =
            on_pool!(self.0, |pool| query_scalar(select).bind(id).fetch_optional(pool).await)?;
        Ok(Size { events: self.next_offset(id).await?, bytes: bytes.unwrap_or(0) as u64 })
    }

    pub(super) async fn next_offset(&self, id: &str) -> Result<u64> {
        let next: i64 = on_pool!(self.0, |pool| query_scalar(NEXT_POSITION).bind(id).fetch_one(pool).await)?;
        Ok(next as u64)
    }

    pub(super) async fn events(&self, id: &str, offset: u64) -> Result<Vec<WatchThreadResponse>> {
        let select = "WITH ahead AS (SELECT position, octet_length(data) AS size FROM events \
                          WHERE thread = $1 AND position >= $2 ORDER BY position LIMIT $3), \
                      summed AS (SELECT position, sum(size) OVER (ORDER BY position) - size AS earlier FROM ahead) \
                      SELECT position, type, data FROM events WHERE thread = $1 AND position >= $2 \
                      AND position <= (SELECT max(position) FROM summed WHERE earlier < $4) ORDER BY position";
        let rows: Vec<(i64, String, String)> = on_pool!(self.0, |pool| {
            let select = query_as(select).bind(id).bind(offset as i64);
            select.bind(EVENTS_AT_ONCE).bind(EVENT_BYTES_AT_ONCE).fetch_all(pool).await
        })?;
        Ok(rows
            .into_iter()
            .map(|(at, kind, data)| WatchThreadResponse { offset: at as u64, r#type: kind, data })
            .collect())
    }

    /// Describes a page of threads briefly, newest first. If more follow, it also returns the next `before`.
    pub(super) async fn list(&self, filter: Filter<'_>) -> Result<(Vec<v1::Thread>, Option<i64>)> {
        on_pool!(self.0, |pool| {
            let mut select = QueryBuilder::new("SELECT number, record FROM served WHERE tenant = ");
            select.push_bind(filter.tenant).push(" AND number < ").push_bind(filter.before);
            if let Some(user) = &filter.user {
                select.push(" AND \"user\" = ").push_bind(self.0.escape(user));
            }
            if filter.status != 0 {
                select.push(" AND status = ").push_bind(filter.status);
            }
            select.push(" ORDER BY number DESC LIMIT ").push_bind(i64::from(filter.count) + 1);
            // A record can hold megabytes of prompts, so they are read one at a time.
            let mut rows = select.build_query_as::<(i64, String)>().fetch(pool);
            let mut threads = Vec::new();
            let (mut seen, mut last, mut bytes) = (0, 0, 0);
            while let Some((number, json)) = rows.try_next().await? {
                if seen == filter.count || bytes >= PAGE_BYTES {
                    return Ok((threads, Some(last)));
                }
                seen += 1;
                last = number;
                let record: Record = decode(json)?;
                if filter.takes(&record) {
                    let thread = Record { answer: String::new(), points: Vec::new(), ..record }.describe();
                    bytes += thread.approvals.iter().map(|approval| approval.arguments.len()).sum::<usize>();
                    threads.push(thread);
                }
            }
            Ok((threads, None))
        })
    }

    /// Each with the replica whose work it is.
    pub(super) async fn with_work(&self) -> Result<Vec<(String, i32)>> {
        let select = "SELECT id, replica FROM served WHERE has_work ORDER BY number";
        on_pool!(self.0, |pool| query_as(select).fetch_all(pool).await)
    }

    /// The sandbox key of each other thread of the user that runs or restores files, and whether it restores.
    pub(super) async fn others_at_work(&self, record: &Record) -> Result<Vec<(String, bool)>> {
        let select = "SELECT sandbox_key, restores FROM served \
                      WHERE has_work AND tenant = $1 AND \"user\" = $2 AND id <> $3 AND (status = $4 OR restores)";
        let rows: Vec<(String, bool)> = on_pool!(self.0, |pool| {
            let select = query_as(select).bind(&record.tenant).bind(self.0.escape(&record.user));
            select.bind(&record.id).bind(i32::from(ThreadStatus::Running)).fetch_all(pool).await
        })?;
        Ok(rows.into_iter().map(|(key, restores)| (self.0.unescape(key), restores)).collect())
    }

    pub(super) async fn other_runs_of_tenant(&self, record: &Record) -> Result<u64> {
        let select = "SELECT count(*) FROM served WHERE tenant = $1 AND status = $2 AND id <> $3";
        let running = i32::from(ThreadStatus::Running);
        let runs: i64 = on_pool!(self.0, |pool| query_scalar(select)
            .bind(&record.tenant)
            .bind(running)
            .bind(&record.id)
            .fetch_one(pool)
            .await)?;
        Ok(runs as u64)
    }

    /// The record goes last, so that after a crash it shows what is left to delete.
    pub(super) async fn delete(&self, record: &Record) -> Result<()> {
        let id = &record.id;
        self.delete_most(id, ("events", "position", "data")).await?;
        self.delete_most(id, ("checkpoints", "number", "record")).await?;
        self.delete_most(id, ("inputs", "number", "content")).await?;
        self.delete_most(id, ("runs", "number", "run")).await?;
        self.0.make_room(encode(record)?.len() as u64);
        in_transaction!(self.0, Some(News { thread: id.into(), cancels: false }), |transaction| {
            // Without its row in `sizes`, nothing more can be added to the thread.
            for statement in [
                "DELETE FROM served WHERE id = $1",
                "DELETE FROM sizes WHERE thread = $1",
                "DELETE FROM events WHERE thread = $1",
                "DELETE FROM inputs WHERE thread = $1",
                "DELETE FROM runs WHERE thread = $1",
                audit::CLOSE_CALLS,
                "DELETE FROM threads WHERE id = $1",
                "DELETE FROM checkpoints WHERE thread = $1",
            ] {
                query(statement).bind(id).execute(&mut *transaction).await?;
            }
            let expire = query(cleanups::EXPIRE).bind(&record.tenant).bind(self.0.escape(&record.user));
            expire.execute(&mut *transaction).await?;
        })?;
        self.0.fold_log_if_short_of_room().await
    }

    /// Deletes a thread's rows of one table in small transactions, until one more would delete the rest.
    async fn delete_most(&self, id: &str, (table, order, content): (&str, &str, &str)) -> Result<()> {
        const ROWS_AT_ONCE: usize = 1024;
        let select = format!(
            "SELECT {order}, CAST(octet_length({content}) AS BIGINT) FROM {table} WHERE thread = $1 \
             ORDER BY {order} LIMIT {ROWS_AT_ONCE}"
        );
        let delete = format!("DELETE FROM {table} WHERE thread = $1 AND {order} <= $2");
        loop {
            let rows: Vec<(i64, i64)> =
                on_pool!(self.0, |pool| query_as(AssertSqlSafe(&*select)).bind(id).fetch_all(pool).await)?;
            let count = self.0.plan_deletion(rows.iter().map(|row| row.1));
            if count == rows.len() && count < ROWS_AT_ONCE {
                return Ok(());
            }
            in_transaction!(self.0, None, |transaction| {
                query(AssertSqlSafe(&*delete))
                    .bind(id)
                    .bind(rows[count - 1].0)
                    .execute(&mut *transaction)
                    .await?;
            })?;
            self.0.fold_log_if_short_of_room().await?;
        }
    }

    pub(super) async fn checkpoints(&self, id: &str) -> Result<u64> {
        let select = "SELECT checkpoints FROM threads WHERE id = $1";
        let count: Option<i64> =
            on_pool!(self.0, |pool| query_scalar(select).bind(id).fetch_optional(pool).await)?;
        Ok(count.unwrap_or(0) as u64)
    }
}

fn encode(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|cause| Error::new(ErrorKind::Storage, cause.to_string()))
}

fn decode<T: DeserializeOwned>(json: String) -> sqlx::Result<T> {
    serde_json::from_str(&json).map_err(|cause| sqlx::Error::Decode(cause.into()))
}

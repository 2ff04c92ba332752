//! The service's queries.

use berth_proto::v1::{ThreadStatus, WatchThreadResponse};
use serde_json::Value;
use sqlx::{QueryBuilder, query, query_as, query_scalar};

use super::Record;
use crate::{
    Database, Error, ErrorKind, Result,
    storage::{in_transaction, on_pool, session::News},
};

const EVENTS_AT_ONCE: i64 = 64;
const NEXT_POSITION: &str = "SELECT coalesce(max(position) + 1, 0) FROM events WHERE thread = $1";

/// An event's type and data.
pub(super) type Entry = (String, Value);

pub(super) struct Table(pub(super) Database);

pub(super) struct Filter<'a> {
    pub(super) tenant: &'a str,
    pub(super) user: Option<String>,
    pub(super) status: i32,
    pub(super) before: i64,
    pub(super) count: u32,
}

impl Table {
    pub(super) async fn record(&self, id: &str) -> Result<Option<Record>> {
        on_pool!(self.0, |pool| {
            let select = query_scalar("SELECT record FROM served WHERE id = $1").bind(self.0.escape(id));
            select.fetch_optional(pool).await?.map(decode).transpose()
        })
    }

    /// Both or neither.
    pub(super) async fn save(&self, record: &Record, events: &[Entry]) -> Result<()> {
        self.write(&record.id, Some(record), events).await
    }

    pub(super) async fn append(&self, id: &str, events: &[Entry]) -> Result<()> {
        self.write(id, None, events).await
    }

    async fn write(&self, id: &str, record: Option<&Record>, events: &[Entry]) -> Result<()> {
        let json = record.map(serde_json::to_string).transpose();
        let json = json.map_err(|cause| Error::new(ErrorKind::Storage, cause.to_string()))?;
        let news = News { thread: id.into(), cancels: record.is_some_and(|record| record.cancelling) };
        in_transaction!(self.0, Some(news), |transaction| {
            if let Some(record) = record {
                query(
                    "INSERT INTO served (id, tenant, \"user\", sandbox_key, status, has_work, record, replica, restores) \
                     VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) \
                     ON CONFLICT (id) DO UPDATE SET status = $5, has_work = $6, record = $7, replica = $8, restores = $9",
                )
                .bind(id)
                .bind(&record.tenant)
                .bind(self.0.escape(&record.user))
                .bind(self.0.escape(record.sandbox_key.as_deref().unwrap_or_default()))
                .bind(i32::from(record.status.wire()))
                .bind(record.has_work())
                .bind(&json)
                // A rewind is finished by whoever gets the thread's lock.
                .bind(if record.rewinding.is_some() { 0 } else { record.replica })
                .bind(record.rewinding.as_ref().is_some_and(|point| point.snapshot.is_some()))
                .execute(&mut *transaction)
                .await?;
            }
            if !events.is_empty() {
                let next: i64 = query_scalar(NEXT_POSITION).bind(id).fetch_one(&mut *transaction).await?;
                for (position, (kind, data)) in (next..).zip(events) {
                    let insert =
                        query("INSERT INTO events (thread, position, type, data) VALUES ($1, $2, $3, $4)");
                    insert
                        .bind(id)
                        .bind(position)
                        .bind(kind)
                        .bind(data.to_string())
                        .execute(&mut *transaction)
                        .await?;
                }
            }
        })
    }

    pub(super) async fn next_offset(&self, id: &str) -> Result<u64> {
        let next: i64 = on_pool!(self.0, |pool| query_scalar(NEXT_POSITION).bind(id).fetch_one(pool).await)?;
        Ok(next as u64)
    }

    pub(super) async fn events(&self, id: &str, offset: u64) -> Result<Vec<WatchThreadResponse>> {
        let select = "SELECT position, type, data FROM events WHERE thread = $1 AND position >= $2 ORDER BY position LIMIT $3";
        let rows: Vec<(i64, String, String)> = on_pool!(self.0, |pool| {
            query_as(select).bind(id).bind(offset as i64).bind(EVENTS_AT_ONCE).fetch_all(pool).await
        })?;
        Ok(rows
            .into_iter()
            .map(|(at, kind, data)| WatchThreadResponse { offset: at as u64, r#type: kind, data })
            .collect())
    }

    /// Newest first, each with its number.
    pub(super) async fn list(&self, filter: Filter<'_>) -> Result<Vec<(i64, Record)>> {
        on_pool!(self.0, |pool| {
            let mut select = QueryBuilder::new("SELECT number, record FROM served WHERE tenant = ");
            select.push_bind(filter.tenant).push(" AND number < ").push_bind(filter.before);
            if let Some(user) = &filter.user {
                select.push(" AND \"user\" = ").push_bind(self.0.escape(user));
            }
            if filter.status != 0 {
                select.push(" AND status = ").push_bind(filter.status);
            }
            select.push(" ORDER BY number DESC LIMIT ").push_bind(i64::from(filter.count));
            let rows: Vec<(i64, String)> = select.build_query_as().fetch_all(pool).await?;
            rows.into_iter().map(|(number, json)| Ok((number, decode(json)?))).collect()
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

    /// How many of the user's threads have each sandbox key.
    pub(super) async fn sandbox_keys(&self, tenant: &str, user: &str) -> Result<Vec<(String, u32)>> {
        let select = "SELECT sandbox_key, count(*) FROM served WHERE tenant = $1 AND \"user\" = $2 GROUP BY sandbox_key";
        let rows: Vec<(String, i64)> = on_pool!(self.0, |pool| query_as(select)
            .bind(tenant)
            .bind(self.0.escape(user))
            .fetch_all(pool)
            .await)?;
        Ok(rows.into_iter().map(|(key, threads)| (self.0.unescape(key), threads as u32)).collect())
    }

    pub(super) async fn delete(&self, id: &str) -> Result<()> {
        in_transaction!(self.0, Some(News { thread: id.into(), cancels: false }), |transaction| {
            for statement in [
                "DELETE FROM events WHERE thread = $1",
                "DELETE FROM checkpoints WHERE thread = $1",
                "DELETE FROM threads WHERE id = $1",
                "DELETE FROM served WHERE id = $1",
            ] {
                query(statement).bind(id).execute(&mut *transaction).await?;
            }
        })
    }

    pub(super) async fn checkpoints(&self, id: &str) -> Result<u64> {
        let select = "SELECT checkpoints FROM threads WHERE id = $1";
        let count: Option<i64> =
            on_pool!(self.0, |pool| query_scalar(select).bind(id).fetch_optional(pool).await)?;
        Ok(count.unwrap_or(0) as u64)
    }
}

fn decode(json: String) -> sqlx::Result<Record> {
    serde_json::from_str(&json).map_err(|cause| sqlx::Error::Decode(cause.into()))
}

//! The service's queries.

use berth_proto::v1::WatchThreadResponse;
use serde_json::Value;
use sqlx::{QueryBuilder, SqliteConnection, query, query_as, query_scalar};

use super::Record;
use crate::{Result, Sqlite};

const EVENTS_AT_ONCE: u32 = 64;

/// An event's type and data.
pub(super) type Entry = (String, Value);

pub(super) struct Table(pub(super) Sqlite);

pub(super) struct Filter<'a> {
    pub(super) tenant: &'a str,
    pub(super) user: Option<String>,
    pub(super) status: i32,
    pub(super) before: i64,
    pub(super) count: u32,
}

impl Table {
    pub(super) async fn record(&self, id: &str) -> Result<Option<Record>> {
        let select = query_scalar("SELECT record FROM served WHERE id = ?").bind(id);
        self.0.checked(async { select.fetch_optional(self.0.pool()).await?.map(decode).transpose() }).await
    }

    /// Both or neither.
    pub(super) async fn save(&self, record: &Record, events: &[Entry]) -> Result<()> {
        self.0
            .checked(async {
                let json = serde_json::to_string(record).map_err(|cause| sqlx::Error::Encode(cause.into()))?;
                let mut transaction = self.0.pool().begin_with("BEGIN IMMEDIATE").await?;
                query(
                    "INSERT INTO served (id, tenant, user, sandbox_key, status, has_work, record) VALUES (?, ?, ?, ?, ?5, ?6, ?7) \
                     ON CONFLICT (id) DO UPDATE SET status = ?5, has_work = ?6, record = ?7",
                )
                .bind(&record.id)
                .bind(&record.tenant)
                .bind(&record.user)
                .bind(record.sandbox_key.as_deref().unwrap_or_default())
                .bind(i32::from(record.status.wire()))
                .bind(record.has_work())
                .bind(json)
                .execute(&mut *transaction)
                .await?;
                insert_events(&mut transaction, &record.id, events).await?;
                transaction.commit().await
            })
            .await
    }

    pub(super) async fn append(&self, id: &str, events: &[Entry]) -> Result<()> {
        self.0
            .checked(async {
                let mut transaction = self.0.pool().begin_with("BEGIN IMMEDIATE").await?;
                insert_events(&mut transaction, id, events).await?;
                transaction.commit().await
            })
            .await
    }

    pub(super) async fn next_offset(&self, id: &str) -> Result<u64> {
        self.0
            .checked(async { Ok(next_position(&mut *self.0.pool().acquire().await?, id).await? as u64) })
            .await
    }

    pub(super) async fn events(&self, id: &str, offset: u64) -> Result<Vec<WatchThreadResponse>> {
        let select = query_as(
            "SELECT position, type, data FROM events WHERE thread = ? AND position >= ? ORDER BY position LIMIT ?",
        );
        let select = select.bind(id).bind(offset as i64).bind(EVENTS_AT_ONCE);
        let rows: Vec<(i64, String, String)> = self.0.checked(select.fetch_all(self.0.pool())).await?;
        Ok(rows
            .into_iter()
            .map(|(at, kind, data)| WatchThreadResponse { offset: at as u64, r#type: kind, data })
            .collect())
    }

    /// Newest first, each with its number.
    pub(super) async fn list(&self, filter: Filter<'_>) -> Result<Vec<(i64, Record)>> {
        let mut select = QueryBuilder::new("SELECT number, record FROM served WHERE tenant = ");
        select.push_bind(filter.tenant).push(" AND number < ").push_bind(filter.before);
        if let Some(user) = filter.user {
            select.push(" AND user = ").push_bind(user);
        }
        if filter.status != 0 {
            select.push(" AND status = ").push_bind(filter.status);
        }
        select.push(" ORDER BY number DESC LIMIT ").push_bind(filter.count);
        self.0
            .checked(async {
                let rows: Vec<(i64, String)> = select.build_query_as().fetch_all(self.0.pool()).await?;
                rows.into_iter().map(|(number, json)| Ok((number, decode(json)?))).collect()
            })
            .await
    }

    pub(super) async fn with_work(&self) -> Result<Vec<String>> {
        let select = query_scalar("SELECT id FROM served WHERE has_work ORDER BY number");
        self.0.checked(select.fetch_all(self.0.pool())).await
    }

    /// How many of the user's threads have each sandbox key.
    pub(super) async fn sandbox_keys(&self, tenant: &str, user: &str) -> Result<Vec<(String, u32)>> {
        let select = query_as(
            "SELECT sandbox_key, count(*) FROM served WHERE tenant = ? AND user = ? GROUP BY sandbox_key",
        );
        self.0.checked(select.bind(tenant).bind(user).fetch_all(self.0.pool())).await
    }

    pub(super) async fn delete(&self, id: &str) -> Result<()> {
        self.0
            .checked(async {
                let mut transaction = self.0.pool().begin_with("BEGIN IMMEDIATE").await?;
                for statement in [
                    "DELETE FROM events WHERE thread = ?",
                    "DELETE FROM checkpoints WHERE thread = ?",
                    "DELETE FROM threads WHERE id = ?",
                    "DELETE FROM served WHERE id = ?",
                ] {
                    query(statement).bind(id).execute(&mut *transaction).await?;
                }
                transaction.commit().await
            })
            .await
    }

    pub(super) async fn checkpoints(&self, id: &str) -> Result<u64> {
        let select = query_scalar::<_, i64>("SELECT checkpoints FROM threads WHERE id = ?").bind(id);
        Ok(self.0.checked(select.fetch_optional(self.0.pool())).await?.unwrap_or(0) as u64)
    }
}

fn decode(json: String) -> sqlx::Result<Record> {
    serde_json::from_str(&json).map_err(|cause| sqlx::Error::Decode(cause.into()))
}

async fn next_position(connection: &mut SqliteConnection, id: &str) -> sqlx::Result<i64> {
    let select = query_scalar("SELECT coalesce(max(position) + 1, 0) FROM events WHERE thread = ?");
    select.bind(id).fetch_one(connection).await
}

async fn insert_events(connection: &mut SqliteConnection, id: &str, events: &[Entry]) -> sqlx::Result<()> {
    for (position, (kind, data)) in (next_position(connection, id).await?..).zip(events) {
        let insert = query("INSERT INTO events (thread, position, type, data) VALUES (?, ?, ?, ?)");
        insert.bind(id).bind(position).bind(kind).bind(data.to_string()).execute(&mut *connection).await?;
    }
    Ok(())
}

//! The table of sandboxes. Every change is a compare-and-swap, so two writers cannot both win.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use sqlx::{FromRow, Row, sqlite::SqliteRow};

use super::{Result, Store, duration, epoch_millis, millis, time};

/// A sandbox's identity.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Owner {
    pub(crate) tenant: String,
    pub(crate) key: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Creating,
    Running,
    Stopping,
    Stopped,
    Starting,
    Destroying,
}

impl State {
    const ALL: [Self; 6] =
        [Self::Creating, Self::Running, Self::Stopping, Self::Stopped, Self::Starting, Self::Destroying];

    fn name(self) -> &'static str {
        match self {
            Self::Creating => "creating",
            Self::Running => "running",
            Self::Stopping => "stopping",
            Self::Stopped => "stopped",
            Self::Starting => "starting",
            Self::Destroying => "destroying",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Record {
    pub(crate) id: String,
    pub(crate) owner: Owner,
    pub(crate) template: String,
    pub(crate) state: State,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) abandon_after: Option<Duration>,
    pub(crate) created_at: SystemTime,
}

impl FromRow<'_, SqliteRow> for Record {
    fn from_row(row: &SqliteRow) -> sqlx::Result<Self> {
        let name: &str = row.try_get("state")?;
        let state = State::ALL.into_iter().find(|state| state.name() == name);
        Ok(Self {
            id: row.try_get("id")?,
            owner: Owner { tenant: row.try_get("tenant")?, key: row.try_get("key")? },
            template: row.try_get("template")?,
            state: state.ok_or_else(|| sqlx::Error::Decode(format!("unknown state {name:?}").into()))?,
            env: serde_json::from_str(row.try_get("env")?).map_err(sqlx::Error::decode)?,
            abandon_after: row.try_get::<Option<i64>, _>("abandon_after")?.map(duration),
            created_at: time(row.try_get("created_at")?),
        })
    }
}

impl Store {
    /// False if the owner has a sandbox already.
    pub(crate) async fn insert(&self, record: &Record) -> Result<bool> {
        let insert = "INSERT INTO sandboxes (id, tenant, key, template, state, env, abandon_after, created_at) \
                      VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING";
        let done = sqlx::query(insert)
            .bind(&record.id)
            .bind(&record.owner.tenant)
            .bind(&record.owner.key)
            .bind(&record.template)
            .bind(record.state.name())
            .bind(serde_json::json!(record.env).to_string())
            .bind(record.abandon_after.map(millis))
            .bind(epoch_millis(record.created_at))
            .execute(&self.pool);
        Ok(done.await?.rows_affected() == 1)
    }

    pub(crate) async fn find(&self, owner: &Owner) -> Result<Option<Record>> {
        let query = sqlx::query_as("SELECT * FROM sandboxes WHERE tenant = ? AND key = ?");
        Ok(query.bind(&owner.tenant).bind(&owner.key).fetch_optional(&self.pool).await?)
    }

    /// The tenant's sandboxes whose keys follow `after`, in order.
    pub(crate) async fn list(&self, tenant: &str, after: &str, count: u32) -> Result<Vec<Record>> {
        let query =
            sqlx::query_as("SELECT * FROM sandboxes WHERE tenant = ? AND key > ? ORDER BY key LIMIT ?");
        Ok(query.bind(tenant).bind(after).bind(count).fetch_all(&self.pool).await?)
    }

    /// Those that need something done though nobody asks: half changed, or due to be abandoned.
    pub(crate) async fn needing_attention(&self) -> Result<Vec<Record>> {
        let query =
            "SELECT * FROM sandboxes WHERE state NOT IN ('running', 'stopped') OR abandon_after IS NOT NULL";
        Ok(sqlx::query_as(query).fetch_all(&self.pool).await?)
    }

    /// False if the sandbox was not in `from`.
    pub(crate) async fn transition(&self, id: &str, from: State, to: State) -> Result<bool> {
        let query = sqlx::query("UPDATE sandboxes SET state = ? WHERE id = ? AND state = ?");
        Ok(query.bind(to.name()).bind(id).bind(from.name()).execute(&self.pool).await?.rows_affected() == 1)
    }

    /// Removes the row of a sandbox whose destroy was recorded and is done.
    pub(crate) async fn remove(&self, id: &str) -> Result<()> {
        sqlx::query("DELETE FROM sandboxes WHERE id = ? AND state = 'destroying'")
            .bind(id)
            .execute(&self.pool)
            .await?;
        Ok(())
    }
}

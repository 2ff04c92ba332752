//! The table of sandboxes. Every change is a compare-and-swap, so two writers cannot both win.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use berth_proto::v1::{Cause, SandboxState};
use serde::{Deserialize, Serialize};
use sqlx::{FromRow, Row, sqlite::SqliteRow};

use super::{Result, Room, Shortage, Store, events, from_json, json, now, room::millicpus, units, usage};
use crate::{config::Limits, network::Rule};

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
    Paused,
    Stopping,
    Stopped,
    Starting,
    Restoring,
    Destroying,
}

impl State {
    /// In the order of the variants, with the stored name and the API's.
    pub(crate) const ALL: [(Self, &str, SandboxState); 8] = [
        (Self::Creating, "creating", SandboxState::Creating),
        (Self::Running, "running", SandboxState::Running),
        (Self::Paused, "paused", SandboxState::Paused),
        (Self::Stopping, "stopping", SandboxState::Stopping),
        (Self::Stopped, "stopped", SandboxState::Stopped),
        (Self::Starting, "starting", SandboxState::Starting),
        (Self::Restoring, "restoring", SandboxState::Restoring),
        (Self::Destroying, "destroying", SandboxState::Destroying),
    ];

    pub(crate) fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }

    pub(crate) fn public(self) -> SandboxState {
        Self::ALL[self as usize].2
    }

    /// Whether nothing is half done.
    pub(crate) fn is_settled(self) -> bool {
        matches!(self, Self::Running | Self::Paused | Self::Stopped)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Record {
    pub(crate) id: String,
    /// 0 until it is first saved.
    pub(crate) version: i64,
    /// The runtime's name for its container and storage. A restore changes it.
    pub(crate) unit: String,
    pub(crate) owner: Owner,
    pub(crate) state: State,
    /// Of the latest change of state.
    pub(crate) cause: Cause,
    /// Whether its limits count toward quotas: from before it starts until it has stopped.
    pub(crate) awake: bool,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) details: Details,
}

/// What no query selects by.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Details {
    pub(crate) template: String,
    pub(crate) env: BTreeMap<String, String>,
    /// The hosts that it has been narrowed to.
    pub(crate) allow: Option<Vec<Rule>>,
    /// What the client asked for.
    pub(crate) lowered: Limits,
    /// What it was last started with.
    pub(crate) limits: Limits,
    pub(crate) hard_disk: bool,
    pub(crate) abandon_after: Option<Duration>,
    pub(crate) created_at: Option<SystemTime>,
    pub(crate) expires_at: Option<SystemTime>,
    pub(crate) awake_until: Option<SystemTime>,
    /// The guest's idle clock, for while the guest cannot be asked.
    pub(crate) idle_since: Option<SystemTime>,
    pub(crate) starts: u64,
    pub(crate) stopped_at: Option<SystemTime>,
    /// A `berth.v1.Cause`.
    pub(crate) stop_cause: i32,
    /// The key in its storage, if it was recovered under another.
    pub(crate) claimed_key: Option<String>,
    /// Of the fork that made it, or its latest restore.
    pub(crate) request_id: String,
}

impl FromRow<'_, SqliteRow> for Record {
    fn from_row(row: &SqliteRow) -> sqlx::Result<Self> {
        let name: &str = row.try_get("state")?;
        let state = State::ALL.into_iter().find(|state| state.1 == name);
        Ok(Self {
            id: row.try_get("id")?,
            version: row.try_get("version")?,
            unit: row.try_get("unit")?,
            owner: Owner { tenant: row.try_get("tenant")?, key: row.try_get("key")? },
            state: state.ok_or_else(|| sqlx::Error::Decode(format!("unknown state {name:?}").into()))?.0,
            cause: row.try_get::<i32, _>("cause")?.try_into().unwrap_or_default(),
            awake: row.try_get("awake")?,
            labels: from_json(row.try_get("labels")?)?,
            details: from_json(row.try_get("details")?)?,
        })
    }
}

pub(crate) enum Saved {
    Done(Box<Record>),
    /// The row is not as it was read, or a new one's key is taken.
    Raced,
    Short(Shortage),
}

const INSERT: &str = "INSERT INTO sandboxes \
    (id, version, unit, state, cause, changed_at, awake, memory, millicpus, labels, details, tenant, key) \
    SELECT ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, name, ?13 FROM tenants WHERE name = ?12 ON CONFLICT DO NOTHING";
const UPDATE: &str = "UPDATE sandboxes SET version = ?2, unit = ?3, state = ?4, cause = ?5, changed_at = ?6, \
    awake = ?7, memory = ?8, millicpus = ?9, labels = ?10, details = ?11 \
    WHERE id = ?1 AND version = ?2 - 1 AND tenant = ?12 AND key = ?13";

impl Store {
    /// Replaces `old`, or inserts if there is none. With a `room`, only if the result fits in it.
    pub(crate) async fn save(
        &self,
        old: Option<&Record>,
        new: &Record,
        room: Option<&Room<'_>>,
    ) -> Result<Saved> {
        let (mut work, now) = (self.begin().await?, now());
        let new = Record { version: old.map_or(0, |old| old.version) + 1, ..new.clone() };
        if old.is_some_and(|old| old.state == State::Running) {
            usage::add_running_time(&mut work, &new, now).await?;
        }
        let write = sqlx::query(if old.is_some() { UPDATE } else { INSERT })
            .bind(&new.id)
            .bind(new.version)
            .bind(&new.unit)
            .bind(new.state.name())
            .bind(new.cause as i32)
            .bind(now)
            .bind(new.awake)
            .bind(new.details.limits.memory as i64)
            .bind(millicpus(new.details.limits.cpus))
            .bind(json(&new.labels))
            .bind(json(&new.details))
            .bind(&new.owner.tenant)
            .bind(&new.owner.key);
        if write.execute(&mut *work).await?.rows_affected() == 0 {
            return Ok(Saved::Raced);
        }
        if old.is_none_or(|old| old.unit != new.unit) {
            units::hand_over(&mut work, &new.unit, old.map(|old| old.unit.as_str())).await?;
        }
        if let Some(room) = room
            && let Some(shortage) = room.check(&mut work, &new.owner.tenant, old.is_none()).await?
        {
            return Ok(Saved::Short(shortage));
        }
        if old.is_none_or(|old| old.state != new.state) {
            events::add(&mut work, &new, new.state.public()).await?;
        }
        work.commit().await?;
        self.new_events.send_replace(());
        Ok(Saved::Done(Box::new(new)))
    }

    pub(crate) async fn find(&self, owner: &Owner) -> Result<Option<Record>> {
        let query = sqlx::query_as("SELECT * FROM sandboxes WHERE tenant = ? AND key = ?");
        Ok(query.bind(&owner.tenant).bind(&owner.key).fetch_optional(&self.pool).await?)
    }

    /// The tenant's sandboxes whose keys follow `after` and that have all of `labels`, in order.
    pub(crate) async fn list(
        &self,
        tenant: &str,
        after: &str,
        labels: &BTreeMap<String, String>,
        count: u32,
    ) -> Result<Vec<Record>> {
        let query = sqlx::query_as(
            "SELECT * FROM sandboxes WHERE tenant = ? AND key > ? AND NOT EXISTS \
             (SELECT key, value FROM json_each(?) EXCEPT SELECT key, value FROM json_each(sandboxes.labels)) \
             ORDER BY key LIMIT ?",
        );
        Ok(query.bind(tenant).bind(after).bind(json(labels)).bind(count).fetch_all(&self.readers).await?)
    }

    /// Those whose state is half changed come first, then the other awake ones.
    pub(crate) async fn all_sandboxes(&self) -> Result<Vec<Record>> {
        let query = "SELECT * FROM sandboxes ORDER BY state IN ('running', 'paused', 'stopped'), NOT awake";
        Ok(sqlx::query_as(query).fetch_all(&self.readers).await?)
    }

    /// Removes the row of a sandbox whose destroy was recorded and is done.
    pub(crate) async fn remove(&self, record: &Record) -> Result<()> {
        let mut work = self.begin().await?;
        let delete =
            sqlx::query("DELETE FROM sandboxes WHERE id = ? AND state = 'destroying'").bind(&record.id);
        if delete.execute(&mut *work).await?.rows_affected() == 1 {
            units::retire(&mut work, &record.unit).await?;
            events::add(&mut work, record, SandboxState::Destroyed).await?;
        }
        work.commit().await?;
        self.new_events.send_replace(());
        Ok(())
    }
}

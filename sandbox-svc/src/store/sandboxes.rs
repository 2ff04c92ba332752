//! The table of sandboxes. Every change is a compare-and-swap, so two writers cannot both win.

use std::collections::BTreeMap;

use berth_database::{FromRow, Row, sql};
use berth_proto::v1::SandboxState;

use super::{
    Result, Room, Shortage, Store, capacity::millicpus, events, from_json, json, narrowings, now, snapshots,
    units, usage,
};
use crate::domain::{Owner, Record, State};

/// Reads the column `state`.
pub(super) fn state_named(name: &str) -> sqlx::Result<State> {
    State::from_name(name).ok_or_else(|| sqlx::Error::Decode(format!("unknown state {name:?}").into()))
}

impl FromRow for Record {
    fn from_row(row: &Row) -> sqlx::Result<Self> {
        let name: String = row.get("state")?;
        Ok(Self {
            id: row.get("id")?,
            version: row.get("version")?,
            unit: row.get("unit")?,
            owner: Owner { tenant: row.get("tenant")?, key: row.get("key")? },
            state: state_named(&name)?,
            cause: (row.get::<i64>("cause")? as i32).try_into().unwrap_or_default(),
            awake: row.get("awake")?,
            labels: from_json(&row.get::<String>("labels")?)?,
            details: from_json(&row.get::<String>("details")?)?,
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
    SELECT $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, id, $13 FROM tenants WHERE id = $12 AND NOT removed ON CONFLICT DO NOTHING";
const UPDATE: &str = "UPDATE sandboxes SET version = $2, unit = $3, state = $4, cause = $5, changed_at = $6, \
    awake = $7, memory = $8, millicpus = $9, labels = $10, details = $11 \
    WHERE id = $1 AND version = $2 - 1 AND tenant = $12 AND key = $13";

impl Store {
    /// Replaces `old`, or inserts if there is none. With a `room`, it saves only if the result fits in
    /// it.
    pub(crate) async fn save(
        &self,
        old: Option<&Record>,
        new: &Record,
        room: Option<&Room<'_>>,
    ) -> Result<Saved> {
        let (mut transaction, now) = (self.begin().await?, now());
        let new = Record { version: old.map_or(0, |old| old.version) + 1, ..new.clone() };
        if old.is_some_and(|old| old.state == State::Running) {
            usage::add_running_time(&mut transaction, &new, now).await?;
        }
        let write = sql!(
            if old.is_some() { UPDATE } else { INSERT },
            &new.id,
            new.version,
            &new.unit,
            new.state.name(),
            new.cause as i64,
            now,
            new.awake,
            new.details.limits.memory as i64,
            millicpus(new.details.limits.cpus),
            json(&new.labels),
            json(&new.details),
            &new.owner.tenant,
            &new.owner.key,
        );
        if write.run(&mut transaction).await? == 0 {
            return Ok(Saved::Raced);
        }
        if old.is_none_or(|old| old.unit != new.unit)
            && !units::hand_over(&mut transaction, &new.unit, old.map(|old| old.unit.as_str())).await?
        {
            return Ok(Saved::Raced);
        }
        if let Some(room) = room
            && let Some(shortage) = room.check(&mut transaction, &new.owner.tenant, old.is_none()).await?
        {
            return Ok(Saved::Short(shortage));
        }
        if let Some(id) = old.and_then(|old| old.details.files_from_backup.as_ref())
            && new.details.files_from_backup.is_none()
        {
            snapshots::condemn(&mut transaction, id).await?;
        }
        let is_newly_lost = |old: &Record| new.details.storage_lost && !old.details.storage_lost;
        if old.is_none_or(|old| old.state != new.state || is_newly_lost(old)) {
            events::add(&mut transaction, &new, new.state.public()).await?;
        }
        transaction.commit().await?;
        self.wake_watchers();
        Ok(Saved::Done(Box::new(new)))
    }

    pub(crate) async fn find(&self, owner: &Owner) -> Result<Option<Record>> {
        let select = "SELECT * FROM sandboxes WHERE tenant = $1 AND key = $2";
        Ok(sql!(select, &owner.tenant, &owner.key).first(&self.pool).await?)
    }

    pub(crate) async fn find_by_id(&self, id: &str) -> Result<Option<Record>> {
        Ok(sql!("SELECT * FROM sandboxes WHERE id = $1", id).first(&self.pool).await?)
    }

    /// The tenant's sandboxes whose keys follow `after` and that have all of `labels`, in order.
    pub(crate) async fn list(
        &self,
        tenant: &str,
        after: &str,
        labels: &BTreeMap<String, String>,
        count: u32,
    ) -> Result<Vec<Record>> {
        let query = self.either(
            "SELECT * FROM sandboxes WHERE tenant = $1 AND key > $2 AND NOT EXISTS \
             (SELECT key, value FROM json_each($3) EXCEPT SELECT key, value FROM json_each(sandboxes.labels)) \
             ORDER BY key LIMIT $4",
            "SELECT * FROM sandboxes WHERE tenant = $1 AND key > $2 AND labels::jsonb @> $3::jsonb ORDER BY key LIMIT $4",
        );
        Ok(sql!(query, tenant, after, json(labels), count).all(&self.readers).await?)
    }

    /// Returns the id of each sandbox that has this label, with the label's value.
    pub(crate) async fn label_values(&self, label: &str) -> Result<Vec<(String, String)>> {
        let query = self.either(
            "SELECT sandboxes.id, label.value FROM sandboxes, json_each(sandboxes.labels) AS label WHERE label.key = $1",
            "SELECT id, labels::jsonb ->> $1 FROM sandboxes WHERE labels::jsonb ->> $1 IS NOT NULL",
        );
        Ok(sql!(query, label).all(&self.readers).await?)
    }

    /// Lists every sandbox. Those whose state is half changed come first, then the other awake ones.
    pub(crate) async fn all_sandboxes(&self) -> Result<Vec<Record>> {
        let query = "SELECT * FROM sandboxes ORDER BY state IN ('running', 'paused', 'stopped'), NOT awake";
        Ok(sql!(query).all(&self.readers).await?)
    }

    /// Removes the row of a sandbox whose destroy was recorded and is done.
    pub(crate) async fn remove(&self, record: &Record) -> Result<()> {
        let mut transaction = self.begin().await?;
        let delete = "DELETE FROM sandboxes WHERE id = $1 AND state = 'destroying'";
        if sql!(delete, &record.id).run(&mut transaction).await? == 1 {
            units::retire(&mut transaction, &record.unit).await?;
            if let Some(id) = &record.details.files_from_backup {
                snapshots::condemn(&mut transaction, id).await?;
            }
            narrowings::keep(&mut transaction, record).await?;
            events::add(&mut transaction, record, SandboxState::Destroyed).await?;
        }
        transaction.commit().await?;
        self.wake_watchers();
        Ok(())
    }
}

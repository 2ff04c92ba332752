//! Units that belong to no sandbox. Each is recorded before the runtime is asked to make it, so a
//! unit that the store does not know was never this store's, and is never deleted unseen.

use std::{collections::HashMap, time::Duration};

use sqlx::SqliteConnection;

use super::{
    Owner, Result, Store, millis, now,
    room::{check_host, millicpus},
};
use crate::config::{Capacity, Limits};

/// What the store knows a unit to be.
pub(crate) enum Holder {
    /// With the name of its state.
    Sandbox(Owner, String),
    /// Pooled or being filled.
    Spare,
    Retired {
        holds_room: bool,
    },
}

/// A sandbox takes `unit`, and gives up `old`.
pub(super) async fn hand_over(work: &mut SqliteConnection, unit: &str, old: Option<&str>) -> Result<()> {
    sqlx::query("DELETE FROM spare_units WHERE unit = ?").bind(unit).execute(&mut *work).await?;
    match old {
        Some(old) => retire(work, old).await,
        None => Ok(()),
    }
}

/// Never a sandbox's: a save that was reported as failed may have been committed all the same.
pub(super) async fn retire(work: &mut SqliteConnection, unit: &str) -> Result<()> {
    let upsert = "INSERT INTO spare_units (unit, retired_at) SELECT ?1, ?2 \
        WHERE NOT EXISTS (SELECT 1 FROM sandboxes WHERE unit = ?1) ON CONFLICT DO UPDATE SET retired_at = ?2";
    sqlx::query(upsert).bind(unit).bind(now()).execute(work).await?;
    Ok(())
}

impl Store {
    /// With `room`, the unit holds those limits of that capacity. False if they do not fit.
    pub(crate) async fn add_spare(&self, unit: &str, room: Option<(Limits, &Capacity)>) -> Result<bool> {
        let mut work = self.begin().await?;
        let limits = room.map(|(limits, _)| limits).unwrap_or_default();
        let insert =
            sqlx::query("INSERT INTO spare_units (unit, awake, memory, millicpus) VALUES (?, ?, ?, ?)");
        let insert =
            insert.bind(unit).bind(room.is_some()).bind(limits.memory as i64).bind(millicpus(limits.cpus));
        insert.execute(&mut *work).await?;
        if let Some((_, capacity)) = room
            && check_host(&mut work, capacity).await?.is_some()
        {
            return Ok(false);
        }
        work.commit().await?;
        Ok(true)
    }

    /// Records that the unit is to be destroyed. False if it is a sandbox's, and so must not be.
    pub(crate) async fn retire(&self, unit: &str) -> Result<bool> {
        let mut connection = self.pool.acquire().await?;
        retire(&mut connection, unit).await?;
        let query = sqlx::query_scalar("SELECT EXISTS (SELECT 1 FROM spare_units WHERE unit = ?)");
        Ok(query.bind(unit).fetch_one(&mut *connection).await?)
    }

    /// Retires the units that the last service was filling, and returns those of its pool.
    pub(crate) async fn inherit_spares(&self) -> Result<Vec<String>> {
        let update =
            sqlx::query("UPDATE spare_units SET retired_at = ? WHERE retired_at IS NULL AND NOT awake");
        update.bind(now()).execute(&self.pool).await?;
        Ok(sqlx::query_scalar("SELECT unit FROM spare_units WHERE retired_at IS NULL")
            .fetch_all(&self.pool)
            .await?)
    }

    /// Makes it a unit that the store does not know.
    pub(crate) async fn forget_spare(&self, unit: &str) -> Result<()> {
        sqlx::query("DELETE FROM spare_units WHERE unit = ?").bind(unit).execute(&self.pool).await?;
        Ok(())
    }

    /// A retired unit has been destroyed.
    pub(crate) async fn release(&self, unit: &str) -> Result<()> {
        sqlx::query("UPDATE spare_units SET awake = 0 WHERE unit = ? AND awake")
            .bind(unit)
            .execute(&self.pool)
            .await?;
        Ok(())
    }

    pub(crate) async fn forget_retired(&self, age: Duration) -> Result<()> {
        let delete = sqlx::query("DELETE FROM spare_units WHERE NOT awake AND retired_at < ?");
        delete.bind(now() - millis(age)).execute(&self.pool).await?;
        Ok(())
    }

    /// One query, so that a unit on its way from one table to the other is not missed.
    pub(crate) async fn holders(&self) -> Result<HashMap<String, Holder>> {
        let query = "SELECT unit, tenant, key, state, awake FROM sandboxes UNION ALL \
            SELECT unit, '', '', iif(retired_at IS NULL, 'spare', 'retired'), awake FROM spare_units";
        let rows: Vec<(String, String, String, String, bool)> =
            sqlx::query_as(query).fetch_all(&self.readers).await?;
        let holders = rows.into_iter().map(|(unit, tenant, key, state, holds_room)| match state.as_str() {
            "spare" => (unit, Holder::Spare),
            "retired" => (unit, Holder::Retired { holds_room }),
            _ => (unit, Holder::Sandbox(Owner { tenant, key }, state)),
        });
        Ok(holders.collect())
    }
}

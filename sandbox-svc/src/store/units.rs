//! Units that belong to no sandbox. Each is recorded before the runtime is asked to make it, so a
//! unit that the store does not know was never this store's, and is never deleted unseen.

use std::{collections::HashMap, time::Duration};

use berth_database::{FromRow, Row, Transaction, sql};

use super::{
    Owner, Result, State, Store,
    capacity::{check_host, millicpus},
    millis, now,
};
use crate::{config::Capacity, domain::Limits};

/// What the store knows a unit to be.
pub(crate) enum UnitUse {
    Sandbox(Owner, State),
    /// The unit is in the warm pool, or is being started for it.
    Spare,
    Retired {
        holds_room: bool,
    },
}

struct UnitRow(String, UnitUse);

impl FromRow for UnitRow {
    fn from_row(row: &Row) -> sqlx::Result<Self> {
        let holder = match row.get::<String>("state")?.as_str() {
            "spare" => UnitUse::Spare,
            "retired" => UnitUse::Retired { holds_room: row.get("awake")? },
            state => UnitUse::Sandbox(
                Owner { tenant: row.get("tenant")?, key: row.get("key")? },
                super::sandboxes::state_named(state)?,
            ),
        };
        Ok(Self(row.get("unit")?, holder))
    }
}

/// A sandbox takes `unit`, and gives up `old`. Returns false if the unit is being destroyed.
pub(super) async fn hand_over(transaction: &mut Transaction, unit: &str, old: Option<&str>) -> Result<bool> {
    let delete = "DELETE FROM spare_units WHERE unit = $1 RETURNING retired_at IS NOT NULL";
    let is_retired = sql!(delete, unit).first(&mut *transaction).await?.unwrap_or(false);
    if let Some(old) = old {
        retire(transaction, old).await?;
    }
    Ok(!is_retired)
}

/// Retires a unit unless a sandbox has it. That is checked here because a save that was reported as
/// failed may have been committed all the same.
pub(super) async fn retire(transaction: &mut Transaction, unit: &str) -> Result<bool> {
    let upsert = "INSERT INTO spare_units (unit, retired_at) SELECT $1, $2 \
        WHERE NOT EXISTS (SELECT 1 FROM sandboxes WHERE unit = $1) ON CONFLICT (unit) DO UPDATE SET retired_at = $2";
    Ok(sql!(upsert, unit, now()).run(transaction).await? == 1)
}

impl Store {
    /// Records a spare unit. With `room`, its limits count toward that capacity, and this returns false
    /// if they do not fit.
    pub(crate) async fn add_spare(
        &self,
        unit: &str,
        replica: i64,
        room: Option<(Limits, &Capacity)>,
    ) -> Result<bool> {
        let mut transaction = self.begin().await?;
        let limits = room.map(|(limits, _)| limits).unwrap_or_default();
        let insert =
            "INSERT INTO spare_units (unit, replica, awake, memory, millicpus) VALUES ($1, $2, $3, $4, $5)";
        sql!(insert, unit, replica, room.is_some(), limits.memory as i64, millicpus(limits.cpus))
            .run(&mut transaction)
            .await?;
        if let Some((_, capacity)) = room
            && check_host(&mut transaction, capacity).await?.is_some()
        {
            return Ok(false);
        }
        transaction.commit().await?;
        Ok(true)
    }

    /// Records that the unit is to be destroyed. Returns false if it is a sandbox's, and so must not be.
    pub(crate) async fn retire(&self, unit: &str) -> Result<bool> {
        let mut transaction = self.begin().await?;
        let is_retired = retire(&mut transaction, unit).await?;
        transaction.commit().await?;
        Ok(is_retired)
    }

    /// Retires the units that one replica was filling, and gives those of its pool to another.
    pub(crate) async fn inherit_spares(&self, from: i64, to: i64) -> Result<Vec<String>> {
        let mut transaction = self.begin().await?;
        let retire =
            "UPDATE spare_units SET retired_at = $2 WHERE replica = $1 AND retired_at IS NULL AND NOT awake";
        sql!(retire, from, now()).run(&mut transaction).await?;
        let take =
            "UPDATE spare_units SET replica = $2 WHERE replica = $1 AND retired_at IS NULL RETURNING unit";
        let units = sql!(take, from, to).all(&mut transaction).await?;
        transaction.commit().await?;
        Ok(units)
    }

    /// Deletes a spare unit's row, after which the store does not know the unit.
    pub(crate) async fn forget_spare(&self, unit: &str) -> Result<()> {
        sql!("DELETE FROM spare_units WHERE unit = $1", unit).run(&self.pool).await?;
        Ok(())
    }

    /// Gives back the capacity of a retired unit that has been destroyed.
    pub(crate) async fn release(&self, unit: &str) -> Result<()> {
        sql!("UPDATE spare_units SET awake = FALSE WHERE unit = $1 AND awake", unit).run(&self.pool).await?;
        Ok(())
    }

    pub(crate) async fn forget_retired(&self, age: Duration) -> Result<()> {
        sql!("DELETE FROM spare_units WHERE NOT awake AND retired_at < $1", now() - millis(age))
            .run(&self.pool)
            .await?;
        Ok(())
    }

    /// Says what each known unit is. This is one query, so that a unit on its way from one table to the
    /// other is not missed.
    pub(crate) async fn holders(&self) -> Result<HashMap<String, UnitUse>> {
        let query = "SELECT unit, tenant, key, state, awake FROM sandboxes UNION ALL \
            SELECT unit, '', '', CASE WHEN retired_at IS NULL THEN 'spare' ELSE 'retired' END, awake FROM spare_units";
        Ok(sql!(query)
            .all(&self.readers)
            .await?
            .into_iter()
            .map(|UnitRow(unit, holder)| (unit, holder))
            .collect())
    }
}

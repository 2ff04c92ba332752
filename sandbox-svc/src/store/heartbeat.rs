//! A database that no service has written for long may be a backup, whose rows are out of date.

use std::time::{Duration, SystemTime};

use super::{Result, Store, millis, now, time};

/// Enough for owners to renew, and for daily users to come back.
const LONGEST_HOLD: Duration = Duration::from_hours(24);

impl Store {
    pub(crate) async fn beat(&self) -> Result<()> {
        sqlx::query("UPDATE heartbeat SET at = ?").bind(now()).execute(&self.pool).await?;
        Ok(())
    }

    /// Returns the time before which no timer may destroy a sandbox. After a silence of more than
    /// `usual`, that is as far ahead as the silence was long, and what was half made is forgotten
    /// rather than undone, since it may have been finished and used.
    pub(crate) async fn allow_for_silence(&self, usual: Duration) -> Result<SystemTime> {
        let mut work = self.begin().await?;
        let hold = sqlx::query(
            "UPDATE heartbeat SET hold_until = max(hold_until, ?1 + min(?1 - at, ?3)) WHERE ?1 - at > ?2",
        );
        if hold
            .bind(now())
            .bind(millis(usual))
            .bind(millis(LONGEST_HOLD))
            .execute(&mut *work)
            .await?
            .rows_affected()
            > 0
        {
            sqlx::query("DELETE FROM sandboxes WHERE state = 'creating'").execute(&mut *work).await?;
            sqlx::query("DELETE FROM spare_units WHERE retired_at IS NULL AND NOT awake")
                .execute(&mut *work)
                .await?;
        }
        let until = sqlx::query_scalar("UPDATE heartbeat SET at = ? RETURNING hold_until")
            .bind(now())
            .fetch_one(&mut *work)
            .await?;
        work.commit().await?;
        Ok(time(until))
    }
}

//! A database that no service has written for long may be a backup, whose rows are out of date.
//! The same row keeps the result of the last test of isolation.

use std::time::{Duration, SystemTime};

use super::{Result, Store, millis, now, sql::sql, time};

/// Enough for owners to renew, and for daily users to come back.
const LONGEST_HOLD: Duration = Duration::from_hours(24);

impl Store {
    pub(crate) async fn beat(&self) -> Result<()> {
        sql!("UPDATE heartbeat SET at = $1", now()).run(&self.pool).await?;
        Ok(())
    }

    /// Whether the last test of the sandboxes' isolation passed.
    pub(crate) async fn was_isolated(&self) -> Result<bool> {
        Ok(sql!("SELECT isolated FROM heartbeat").one(&self.pool).await?)
    }

    pub(crate) async fn note_isolation(&self, passed: bool) -> Result<()> {
        sql!("UPDATE heartbeat SET isolated = $1", passed).run(&self.pool).await?;
        Ok(())
    }

    /// Returns the time before which no timer may destroy a sandbox. After a silence of more than
    /// `usual`, that is as far ahead as the silence was long, and what was half made is forgotten
    /// rather than undone, since it may have been finished and used.
    pub(crate) async fn allow_for_silence(&self, usual: Duration) -> Result<SystemTime> {
        let (mut work, now) = (self.begin().await?, now());
        let [at, mut until]: [i64; 2] = sql!("SELECT at, hold_until FROM heartbeat").one(&mut work).await?;
        if now - at > millis(usual) {
            until = until.max(now + (now - at).min(millis(LONGEST_HOLD)));
            sql!("DELETE FROM sandboxes WHERE state = 'creating'").run(&mut work).await?;
            sql!("DELETE FROM spare_units WHERE retired_at IS NULL AND NOT awake").run(&mut work).await?;
        }
        sql!("UPDATE heartbeat SET at = $1, hold_until = $2", now, until).run(&mut work).await?;
        work.commit().await?;
        Ok(time(until))
    }
}

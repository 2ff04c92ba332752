//! A database that no service has written for long may be a backup, whose rows are out of date.
//! The same row keeps the result of the last test of isolation.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    time::{Duration, SystemTime},
};

use berth_database::sql;

use super::{Result, Store, millis, now, time};

/// The longest that deletion is postponed. It is enough for owners to renew, and for daily users to come
/// back.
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

    /// Returns the time before which no timer may destroy a sandbox. If no service has written for longer
    /// than `usual`, deletion is postponed by the length of that downtime. Half-made sandboxes are then
    /// forgotten rather than undone, since they may have been finished and used. A copy of a database may
    /// be out of date however young it is, so it gets the longest postponement.
    pub(crate) async fn postpone_deletion_after_downtime(&self, usual: Duration) -> Result<SystemTime> {
        let medium = self.storage_id().await?;
        let (mut transaction, now) = (self.begin().await?, now());
        let [at, mut until]: [i64; 2] =
            sql!("SELECT at, hold_until FROM heartbeat").one(&mut transaction).await?;
        let is_copy =
            sql!("SELECT medium NOT IN ('', $1) FROM heartbeat", &medium).one(&mut transaction).await?;
        let silence = if is_copy { i64::MAX } else { now - at };
        if silence > millis(usual) {
            until = until.max(now + silence.min(millis(LONGEST_HOLD)));
            sql!("DELETE FROM sandboxes WHERE state = 'creating'").run(&mut transaction).await?;
            sql!("DELETE FROM spare_units WHERE retired_at IS NULL AND NOT awake")
                .run(&mut transaction)
                .await?;
        }
        sql!("UPDATE heartbeat SET at = $1, hold_until = $2, medium = $3", now, until, medium)
            .run(&mut transaction)
            .await?;
        transaction.commit().await?;
        Ok(time(until))
    }

    /// A text that a copy of the database does not share with the original.
    pub(crate) async fn storage_id(&self) -> Result<String> {
        match self.pool.as_sqlite() {
            Some(pool) => {
                // A database in memory has no file.
                let file = fs::metadata(pool.connect_options().get_filename());
                Ok(file.map(|file| format!("inode {}", file.ino())).unwrap_or_default())
            }
            None => {
                let select = "SELECT 'tables ' || oid || ' ' || 'heartbeat'::regclass::oid FROM pg_database \
                    WHERE datname = current_database()";
                Ok(sql!(select).one(&self.pool).await?)
            }
        }
    }

    /// A text that is the same for the replicas that use this very database now, and for no service that
    /// uses a copy.
    pub(crate) async fn fingerprint(&self) -> Result<String> {
        match self.pool.as_sqlite() {
            Some(pool) => {
                // Two machines made from one disk image have the same devices and inodes.
                let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
                // Whoever holds the data folder's lock knows that its last holder has ended.
                let lock = pool.connect_options().get_filename().with_file_name("lock");
                let lock = fs::metadata(lock).map_err(sqlx::Error::Io)?;
                Ok(format!("{} {} {}", boot.trim(), lock.dev(), lock.ino()))
            }
            None => {
                let select = "SELECT extract(epoch FROM pg_postmaster_start_time()) || ' ' || oid FROM pg_database \
                    WHERE datname = current_database()";
                Ok(sql!(select).one(&self.pool).await?)
            }
        }
    }
}

//! What sandboxes and tenants use.

use berth_database::{Transaction, sql};
use berth_proto::{
    guest::LookResponse,
    v1::{GetSandboxUsageResponse, GetTenantUsageResponse, Totals},
};

use super::{
    Record, Result, Store,
    capacity::{HELD_BY_TENANT, HELD_ON_HOST, Held},
    duration, now,
};

/// The cap on a guest's readings. It is far above any true one, and low enough that a lying guest
/// overflows no sum.
const LARGEST_READING: u64 = 1 << 45;

pub(crate) struct HostUsage {
    pub(crate) by_state: Vec<(String, i64)>,
    pub(crate) memory: i64,
    pub(crate) cpus: f64,
    pub(crate) snapshot_bytes: i64,
}

/// Counts the time since the row of a running sandbox last changed.
pub(super) async fn add_running_time(transaction: &mut Transaction, record: &Record, now: i64) -> Result<()> {
    for update in [
        "UPDATE tenants SET running = running + $2 - own.changed_at \
         FROM (SELECT tenant, changed_at FROM sandboxes WHERE id = $1 AND changed_at < $2) AS own WHERE id = own.tenant",
        "UPDATE sandboxes SET running = running + $2 - changed_at WHERE id = $1 AND changed_at < $2",
    ] {
        sql!(update, &record.id, now).run(&mut *transaction).await?;
    }
    Ok(())
}

fn totals(running: i64, cpu: i64, commands: i64) -> Option<Totals> {
    let wire = |millis| duration(millis).try_into().ok();
    Some(Totals { running_time: wire(running), cpu_time: wire(cpu), commands: commands as u64 })
}

impl Store {
    /// Records a guest's readings. This is safe to repeat, and in any order, because the guest's
    /// processor clock only rises within one start.
    pub(crate) async fn note_usage(&self, record: &Record, look: &LookResponse) -> Result<()> {
        let mut transaction = self.begin().await?;
        let bounded = |reading: u64| reading.min(LARGEST_READING) as i64;
        let start = record.details.starts as i64;
        let seen = "SELECT CASE WHEN seen_start = $2 THEN seen_cpu ELSE 0 END FROM sandboxes WHERE id = $1 AND seen_start <= $2";
        let Some::<i64>(seen) = sql!(seen, &record.id, start).first(&mut transaction).await? else {
            return Ok(());
        };
        let added = (bounded(look.cpu_millis) - seen).max(0);
        let update = "UPDATE sandboxes SET cpu = cpu + $2, seen_start = $3, seen_cpu = $4, seen_memory = $5, \
                      seen_pids = $6, seen_disk = $7 WHERE id = $1";
        let (memory, disk) = (bounded(look.memory_bytes), bounded(look.disk_bytes));
        sql!(update, &record.id, added, start, seen + added, memory, look.pids, disk)
            .run(&mut transaction)
            .await?;
        sql!("UPDATE tenants SET cpu = cpu + $1 WHERE id = $2", added, &record.owner.tenant)
            .run(&mut transaction)
            .await?;
        Ok(transaction.commit().await?)
    }

    pub(crate) async fn sandbox_usage(&self, id: &str) -> Result<GetSandboxUsageResponse> {
        let query = "SELECT running + CASE WHEN state = 'running' AND changed_at < $2 THEN $2 - changed_at ELSE 0 END, \
            cpu, commands, CASE WHEN awake THEN seen_memory ELSE 0 END, CASE WHEN awake THEN seen_pids ELSE 0 END, \
            seen_disk FROM sandboxes WHERE id = $1";
        let row = sql!(query, id, now()).first(&self.readers).await?;
        let [running, cpu, commands, memory, pids, disk]: [i64; 6] = row.unwrap_or_default();
        Ok(GetSandboxUsageResponse {
            memory_bytes: memory as u64,
            pids: pids as u32,
            disk_bytes: disk as u64,
            totals: totals(running, cpu, commands),
            ..Default::default()
        })
    }

    pub(crate) async fn tenant_usage(&self, tenant: &str) -> Result<GetTenantUsageResponse> {
        let [sandboxes, memory, millicpus]: Held = sql!(HELD_BY_TENANT, tenant).one(&self.readers).await?;
        let query = "SELECT running + (SELECT CAST(coalesce(sum($2 - changed_at), 0) AS BIGINT) FROM sandboxes \
                WHERE tenant = $1 AND state = 'running' AND changed_at < $2), cpu, commands, \
            (SELECT CAST(coalesce(sum(seen_disk), 0) AS BIGINT) FROM sandboxes WHERE tenant = $1), \
            (SELECT CAST(coalesce(sum(stored_bytes), 0) AS BIGINT) FROM snapshots WHERE tenant = $1 AND NOT hidden) FROM tenants WHERE id = $1";
        let row = sql!(query, tenant, now()).first(&self.readers).await?;
        let [running, cpu, commands, disk, snapshots]: [i64; 5] = row.unwrap_or_default();
        Ok(GetTenantUsageResponse {
            sandboxes: sandboxes as u64,
            memory_bytes: memory as u64,
            cpus: millicpus as f64 / 1000.0,
            snapshot_bytes: snapshots as u64,
            disk_bytes: disk as u64,
            totals: totals(running, cpu, commands),
            ..Default::default()
        })
    }

    pub(crate) async fn host_usage(&self) -> Result<HostUsage> {
        let by_state =
            sql!("SELECT state, count(*) FROM sandboxes GROUP BY state").all(&self.readers).await?;
        let [_, memory, millicpus]: Held = sql!(HELD_ON_HOST).one(&self.readers).await?;
        let snapshots = "SELECT CAST(coalesce(sum(stored_bytes), 0) AS BIGINT) FROM snapshots";
        let snapshot_bytes = sql!(snapshots).one(&self.readers).await?;
        Ok(HostUsage { by_state, memory, cpus: millicpus as f64 / 1000.0, snapshot_bytes })
    }
}

//! What sandboxes and tenants use.

use berth_proto::{
    guest::LookResponse,
    v1::{GetSandboxUsageResponse, GetTenantUsageResponse, Totals},
};
use sqlx::SqliteConnection;

use super::{
    Record, Result, Store, duration, now,
    room::{HELD_BY_TENANT, HELD_ON_HOST, Held},
};

/// Far above any true reading, and low enough that a lying guest overflows no sum.
const LARGEST_READING: u64 = 1 << 45;

pub(crate) struct HostUsage {
    pub(crate) by_state: Vec<(String, i64)>,
    pub(crate) memory: i64,
    pub(crate) cpus: f64,
    pub(crate) snapshot_bytes: i64,
}

/// Counts the time since the row of a running sandbox last changed.
pub(super) async fn add_running_time(work: &mut SqliteConnection, record: &Record, now: i64) -> Result<()> {
    for update in [
        "UPDATE tenants SET running = running + max(0, ?2 - sandboxes_now.changed_at) \
         FROM (SELECT tenant, changed_at FROM sandboxes WHERE id = ?1) AS sandboxes_now WHERE name = sandboxes_now.tenant",
        "UPDATE sandboxes SET running = running + max(0, ?2 - changed_at) WHERE id = ?1",
    ] {
        sqlx::query(update).bind(&record.id).bind(now).execute(&mut *work).await?;
    }
    Ok(())
}

fn totals(running: i64, cpu: i64, commands: i64) -> Option<Totals> {
    let wire = |millis| duration(millis).try_into().ok();
    Some(Totals { running_time: wire(running), cpu_time: wire(cpu), commands: commands as u64 })
}

impl Store {
    /// Safe to repeat, and in any order: the guest's processor clock only rises within one start.
    pub(crate) async fn note_usage(&self, record: &Record, look: &LookResponse) -> Result<()> {
        let mut work = self.begin().await?;
        let bounded = |reading: u64| reading.min(LARGEST_READING) as i64;
        let start = record.details.starts as i64;
        let seen =
            "SELECT iif(seen_start = ?2, seen_cpu, 0) FROM sandboxes WHERE id = ?1 AND seen_start <= ?2";
        let seen = sqlx::query_scalar(seen).bind(&record.id).bind(start).fetch_optional(&mut *work).await?;
        let Some::<i64>(seen) = seen else { return Ok(()) };
        let added = (bounded(look.cpu_millis) - seen).max(0);
        let update = "UPDATE sandboxes SET cpu = cpu + ?, seen_start = ?, seen_cpu = ?, seen_memory = ?, \
                      seen_pids = ?, seen_disk = ? WHERE id = ?";
        let update =
            sqlx::query(update).bind(added).bind(start).bind(seen + added).bind(bounded(look.memory_bytes));
        update.bind(look.pids).bind(bounded(look.disk_bytes)).bind(&record.id).execute(&mut *work).await?;
        let update = sqlx::query("UPDATE tenants SET cpu = cpu + ? WHERE name = ?");
        update.bind(added).bind(&record.owner.tenant).execute(&mut *work).await?;
        Ok(work.commit().await?)
    }

    pub(crate) async fn sandbox_usage(&self, id: &str) -> Result<GetSandboxUsageResponse> {
        let query = "SELECT running + iif(state = 'running', max(0, ?2 - changed_at), 0), cpu, commands, \
                     awake * seen_memory, awake * seen_pids, seen_disk FROM sandboxes WHERE id = ?1";
        let row = sqlx::query_as(query).bind(id).bind(now()).fetch_optional(&self.readers).await?;
        let (running, cpu, commands, memory_bytes, pids, disk_bytes) = row.unwrap_or_default();
        Ok(GetSandboxUsageResponse {
            memory_bytes,
            pids,
            disk_bytes,
            totals: totals(running, cpu, commands),
            ..Default::default()
        })
    }

    pub(crate) async fn tenant_usage(&self, tenant: &str) -> Result<GetTenantUsageResponse> {
        let held: Held = sqlx::query_as(HELD_BY_TENANT).bind(tenant).fetch_one(&self.readers).await?;
        let query = "SELECT running + (SELECT coalesce(sum(max(0, ?2 - changed_at)), 0) FROM sandboxes \
                         WHERE tenant = ?1 AND state = 'running'), cpu, commands, \
                     (SELECT coalesce(sum(seen_disk), 0) FROM sandboxes WHERE tenant = ?1), \
                     (SELECT coalesce(sum(size), 0) FROM snapshots WHERE tenant = ?1) FROM tenants WHERE name = ?1";
        let row = sqlx::query_as(query).bind(tenant).bind(now()).fetch_optional(&self.readers).await?;
        let (running, cpu, commands, disk_bytes, snapshot_bytes) = row.unwrap_or_default();
        Ok(GetTenantUsageResponse {
            sandboxes: held.0 as u64,
            memory_bytes: held.1 as u64,
            cpus: held.2 as f64 / 1000.0,
            snapshot_bytes,
            disk_bytes,
            totals: totals(running, cpu, commands),
            ..Default::default()
        })
    }

    pub(crate) async fn host_usage(&self) -> Result<HostUsage> {
        let by_state = sqlx::query_as("SELECT state, count(*) FROM sandboxes GROUP BY state")
            .fetch_all(&self.readers)
            .await?;
        let held: Held = sqlx::query_as(HELD_ON_HOST).fetch_one(&self.readers).await?;
        let snapshot_bytes = sqlx::query_scalar("SELECT coalesce(sum(size), 0) FROM snapshots")
            .fetch_one(&self.readers)
            .await?;
        Ok(HostUsage { by_state, memory: held.1, cpus: held.2 as f64 / 1000.0, snapshot_bytes })
    }
}

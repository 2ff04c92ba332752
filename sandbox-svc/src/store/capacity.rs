//! Quotas and the host's capacity. They are checked inside the transaction that would exceed them.

use berth_database::{Transaction, sql};
use berth_proto::v1::Quota;

use super::Result;
use crate::config::Capacity;

pub(crate) struct Room<'a> {
    pub(crate) quota: Quota,
    pub(crate) capacity: &'a Capacity,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Shortage {
    /// Whether the limit is the host's capacity. Otherwise it is the tenant's quota.
    pub(crate) of_host: bool,
    pub(crate) resource: Resource,
}

/// The resource that is short, with the limit that was met.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Resource {
    Sandboxes(u64),
    Memory(u64),
    Cpus(f64),
}

/// A count of sandboxes, bytes of memory and thousandths of a core.
pub(super) type Held = [i64; 3];

pub(super) const HELD_BY_TENANT: &str = "SELECT (SELECT count(*) FROM sandboxes WHERE tenant = $1), \
    CAST(coalesce(sum(memory), 0) AS BIGINT), CAST(coalesce(sum(millicpus), 0) AS BIGINT) \
    FROM sandboxes WHERE awake AND tenant = $1";
pub(super) const HELD_ON_HOST: &str = "SELECT count(*), \
    CAST(coalesce(sum(memory), 0) AS BIGINT), CAST(coalesce(sum(millicpus), 0) AS BIGINT) FROM \
    (SELECT memory, millicpus FROM sandboxes WHERE awake UNION ALL SELECT memory, millicpus FROM spare_units WHERE awake) AS held";

/// Cores are counted in whole thousandths, so that ten sandboxes of 0.1 cores are exactly one core.
pub(super) fn millicpus(cpus: f64) -> i64 {
    (cpus * 1000.0).round() as i64
}

impl Room<'_> {
    /// Checks the tenant's quota, and then the host's capacity. A tenant that is over a lowered quota of
    /// sandboxes may still wake those that it has.
    pub(super) async fn check(
        &self,
        transaction: &mut Transaction,
        tenant: &str,
        is_new: bool,
    ) -> Result<Option<Shortage>> {
        let Quota { sandboxes, memory_bytes, cpus, .. } = self.quota;
        if sandboxes.is_some() || memory_bytes.is_some() || cpus.is_some() {
            let held = sql!(HELD_BY_TENANT, tenant).one(&mut *transaction).await?;
            if let Some(resource) = passed(held, sandboxes.filter(|_| is_new), memory_bytes, cpus) {
                return Ok(Some(Shortage { of_host: false, resource }));
            }
        }
        check_host(transaction, self.capacity).await
    }
}

pub(super) async fn check_host(
    transaction: &mut Transaction,
    capacity: &Capacity,
) -> Result<Option<Shortage>> {
    if (capacity.sandboxes, capacity.memory, capacity.cpus) == (None, None, None) {
        return Ok(None);
    }
    let held = sql!(HELD_ON_HOST).one(transaction).await?;
    let resource = passed(held, capacity.sandboxes, capacity.memory, capacity.cpus);
    Ok(resource.map(|resource| Shortage { of_host: true, resource }))
}

fn passed(held: Held, sandboxes: Option<u64>, memory: Option<u64>, cpus: Option<f64>) -> Option<Resource> {
    (sandboxes.filter(|&most| held[0] as u64 > most).map(Resource::Sandboxes))
        .or(memory.filter(|&most| held[1] as u64 > most).map(Resource::Memory))
        .or(cpus.filter(|&most| held[2] > millicpus(most)).map(Resource::Cpus))
}

//! The limits on snapshots: their number and size for each key, each tenant and in all, and the
//! room that must stay free on their disk.

use berth_proto::v1::Reason;
use bytesize::ByteSize;

use super::Snapshots;
use crate::{Config, access::Tenant, domain::CallError, host::Pressure, reserve, store::Snapshot};

const SMALLEST_STEP: u64 = 1 << 20;
/// Each count is a commit, so a snapshot that fills its quota is counted only this many times.
const STEPS: u64 = 256;

pub(crate) struct SnapshotLimits {
    count_per_key: u64,
    count_per_tenant: u64,
    count: u64,
    bytes_per_key: u64,
    bytes: u64,
}

impl SnapshotLimits {
    pub(crate) fn of(Config { quota, capacity, .. }: &Config) -> Self {
        Self {
            count_per_key: quota.snapshot_count_per_key,
            count_per_tenant: quota.snapshot_count,
            count: capacity.snapshot_count,
            bytes_per_key: quota.snapshots_per_key.unwrap_or(u64::MAX),
            bytes: capacity.snapshots.unwrap_or(u64::MAX),
        }
    }
}

impl Snapshots {
    /// Checks the limits on the number of snapshots before any data is read. The new snapshot's row
    /// exists already, and counts.
    pub(super) async fn admit(&self, draft: &Snapshot, tenant: &Tenant) -> Result<(), CallError> {
        let totals = self.store.snapshot_totals(draft).await?;
        let limits = &self.limits;
        let refuse = |scope: &str, most: u64, setting| {
            Err(quota_exceeded(scope, &format!("{most} snapshots"), setting))
        };
        if !draft.key.is_empty() && totals.count_of_key > limits.count_per_key {
            refuse("this key", limits.count_per_key, "quota.snapshot_count_per_key")
        } else if totals.count_of_tenant > limits.count_per_tenant {
            refuse(&format!("tenant {}", tenant.name), limits.count_per_tenant, "quota.snapshot_count")
        } else if totals.count > limits.count {
            refuse("the service", limits.count, "capacity.snapshot_count")
        } else {
            Ok(())
        }
    }

    pub(super) fn check_disk(&self) -> Result<(), CallError> {
        let Some(folder) = self.storage()?.local_folder() else { return Ok(()) };
        reserve::check(
            folder,
            Pressure::NoGrowth,
            "the service's snapshots (`snapshots`, or the data folder)",
        )
    }

    /// How much may be written between two calls of [`Self::count_bytes`].
    pub(super) fn count_interval(&self, tenant: &Tenant) -> u64 {
        let of_tenant = tenant.quota().snapshot_bytes.unwrap_or(u64::MAX);
        (of_tenant.min(self.limits.bytes_per_key).min(self.limits.bytes) / STEPS).max(SMALLEST_STEP)
    }

    /// Charges the snapshot for `added` more bytes. Each writer stores its charge before it reads the others',
    /// so racing ones cannot all pass a limit.
    pub(super) async fn count_bytes(
        &self,
        draft: &mut Snapshot,
        tenant: &Tenant,
        added: u64,
    ) -> Result<(), CallError> {
        draft.stored_bytes += added;
        let refuse = |scope: &str, most, setting| {
            Err(quota_exceeded(scope, &format!("{} of snapshots", ByteSize(most)), setting))
        };
        let quota = tenant.quota().snapshot_bytes;
        if !self.store.grow_snapshot(draft, added, quota).await? {
            return refuse(&format!("tenant {}", tenant.name), quota.unwrap_or_default(), "quota.snapshots");
        }
        let totals = self.store.snapshot_totals(draft).await?;
        let limits = &self.limits;
        if !draft.key.is_empty() && totals.bytes_of_key > limits.bytes_per_key {
            refuse("this key", limits.bytes_per_key, "quota.snapshots_per_key")
        } else if totals.bytes > limits.bytes {
            refuse("the service", limits.bytes, "capacity.snapshots")
        } else {
            Ok(())
        }
    }
}

fn quota_exceeded(scope: &str, limit: &str, setting: &str) -> CallError {
    let remedy = "delete some, or ask the operator for more";
    CallError::new(
        Reason::QuotaExceeded,
        format!("{scope} would pass its quota of {limit} (`{setting}`); {remedy}"),
    )
}

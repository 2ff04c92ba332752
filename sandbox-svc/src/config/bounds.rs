//! The limits on what callers can grow, and their defaults, most of which follow the host.

use std::{num::NonZeroU32, path::Path, time::Duration};

use serde::Deserialize;

use super::{Config, SnapshotLocation, values};
use crate::{
    DataDir,
    budget::Limits,
    domain::snapshot_bytes,
    host::{self, Disk},
};

const GIB: u64 = 1 << 30;
const TIB: u64 = 1 << 40;
/// By default the host holds as many awake sandboxes as this goes into its memory.
const MEMORY_PER_SANDBOX: u64 = 32 << 20;
/// By default the service allows as many open calls as this goes into its memory for data in flight.
const MEMORY_PER_CALL: u64 = 128 << 10;
const FEWEST_CALLS: u64 = 1024;
/// A key's default limits stop at these values, since one sandbox cannot use more, however large the host
/// is.
const MOST_MEMORY_PER_KEY: u64 = 256 << 20;
const MOST_CALLS_PER_KEY: u64 = 2048;
/// A bucket and a Postgres server do not tell their sizes, so these stand in for them.
const ASSUMED_BUCKET: u64 = 100 * TIB;
const ASSUMED_DATABASE: u64 = TIB;

/// What all tenants may hold together.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Capacity {
    pub(crate) sandboxes: Option<u64>,
    #[serde(deserialize_with = "values::some_size")]
    pub(crate) memory: Option<u64>,
    /// The memory quota of a tenant that has none, once there are other tenants to leave room for.
    #[serde(skip)]
    pub(crate) memory_share: Option<u64>,
    #[serde(deserialize_with = "values::some_amount")]
    pub(crate) cpus: Option<f64>,
    #[serde(deserialize_with = "values::some_size")]
    pub(crate) snapshots: Option<u64>,
    pub(crate) snapshot_count: u64,
    /// What the images that Berth has pulled may take before unused ones are removed.
    #[serde(deserialize_with = "values::some_size")]
    pub(crate) images: Option<u64>,
    #[serde(deserialize_with = "values::period_or_never")]
    pub(crate) evict_after: Option<Duration>,
}

/// What each tenant may hold. `berth tenant set` can replace the first six for one tenant.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Quota {
    pub(crate) sandboxes: Option<u64>,
    #[serde(deserialize_with = "values::some_size")]
    pub(crate) memory: Option<u64>,
    #[serde(deserialize_with = "values::some_amount")]
    pub(crate) cpus: Option<f64>,
    pub(crate) commands: Option<u64>,
    #[serde(deserialize_with = "values::some_size")]
    pub(crate) snapshots: Option<u64>,
    #[serde(deserialize_with = "values::some_amount")]
    pub(crate) requests_per_second: Option<f64>,
    #[serde(deserialize_with = "values::some_size")]
    pub(crate) snapshots_per_key: Option<u64>,
    pub(crate) snapshot_count: u64,
    pub(crate) snapshot_count_per_key: u64,
    pub(crate) tokens: u64,
    #[serde(deserialize_with = "values::some_size")]
    pub(crate) audit: Option<u64>,
    #[serde(deserialize_with = "values::some_size")]
    pub(crate) audit_per_key: Option<u64>,
}

/// What open calls may hold in one replica.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct InFlight {
    #[serde(deserialize_with = "values::some_buffer")]
    memory: Option<u64>,
    #[serde(deserialize_with = "values::some_buffer")]
    memory_per_tenant: Option<u64>,
    #[serde(deserialize_with = "values::some_buffer")]
    memory_per_key: Option<u64>,
    calls: Option<NonZeroU32>,
    calls_per_tenant: Option<NonZeroU32>,
    calls_per_key: Option<NonZeroU32>,
}

impl Default for Capacity {
    fn default() -> Self {
        Self {
            sandboxes: None,
            memory: None,
            memory_share: None,
            cpus: None,
            snapshots: None,
            snapshot_count: 1_000_000,
            images: None,
            evict_after: Some(Duration::from_secs(30)),
        }
    }
}

impl Default for Quota {
    fn default() -> Self {
        Self {
            sandboxes: Some(100_000),
            memory: None,
            cpus: None,
            commands: None,
            snapshots: None,
            requests_per_second: None,
            snapshots_per_key: None,
            snapshot_count: 250_000,
            snapshot_count_per_key: 10_000,
            tokens: 100_000,
            audit: None,
            audit_per_key: None,
        }
    }
}

impl InFlight {
    pub(crate) fn memory(&self) -> Limits {
        let service = self.memory.unwrap_or_else(host::memory_for_data_in_flight);
        let tenant = self.memory_per_tenant.unwrap_or(service / 2);
        let key = self.memory_per_key.unwrap_or((tenant / 2).min(MOST_MEMORY_PER_KEY));
        Limits { key, tenant, service }
    }

    pub(crate) fn calls(&self) -> Limits {
        let given = |count: Option<NonZeroU32>| count.map(|count| u64::from(count.get()));
        let service =
            given(self.calls).unwrap_or((self.memory().service / MEMORY_PER_CALL).max(FEWEST_CALLS));
        let tenant = given(self.calls_per_tenant).unwrap_or(service.div_ceil(2));
        let key = given(self.calls_per_key).unwrap_or(tenant.div_ceil(2).min(MOST_CALLS_PER_KEY));
        Limits { key, tenant, service }
    }
}

impl Config {
    /// Fills in the limits that the file leaves out. `host_memory` is that of the machine where
    /// sandboxes run, and is `None` on Kubernetes, whose scheduler decides what fits.
    pub(crate) fn derive_limits(&mut self, host_memory: Option<u64>, data: Option<&DataDir>) {
        if let Some(host_memory) = host_memory {
            self.derive_capacity(host_memory);
        }
        let size_of = |path: &Path| Disk::of(path).map(|disk| disk.size);
        let data_disk = data.and_then(|data| size_of(data.path()));
        let snapshot_disk = match &self.snapshots {
            None => data_disk,
            Some(SnapshotLocation::Folder(folder)) => size_of(folder),
            Some(SnapshotLocation::Bucket { .. }) => None,
        };
        let database_disk = data_disk.filter(|_| self.database.is_none());
        self.derive_storage(
            snapshot_disk.unwrap_or(ASSUMED_BUCKET),
            database_disk.unwrap_or(ASSUMED_DATABASE),
        );
    }

    fn derive_capacity(&mut self, host_memory: u64) {
        let capacity = &mut self.capacity;
        capacity.sandboxes.get_or_insert(host_memory / MEMORY_PER_SANDBOX);
        if capacity.memory.is_none() {
            // One sandbox of each template must be able to start, even on a host that is smaller.
            let largest = self.templates.values().map(|template| template.memory).max().unwrap_or(0);
            capacity.memory = Some(host_memory.max(largest));
            capacity.memory_share = Some((host_memory - host_memory / 8).max(largest));
        }
    }

    /// Derives the limits on snapshots and on the audit log. On a small disk their minimums are out of
    /// reach, and the disk's reserve is what stops growth.
    fn derive_storage(&mut self, snapshot_disk: u64, database_disk: u64) {
        let largest_disk = self.templates.values().map(|template| template.disk).max().unwrap_or(0);
        let one_snapshot = snapshot_bytes(largest_disk);
        let in_all = *self.capacity.snapshots.get_or_insert(snapshot_disk.max(one_snapshot));
        self.quota.snapshots.get_or_insert((in_all / 2).max(one_snapshot));
        self.quota.snapshots_per_key.get_or_insert((in_all / 8).max(one_snapshot));
        let audit = *self.quota.audit.get_or_insert((database_disk / 4).max(GIB));
        self.quota.audit_per_key.get_or_insert(audit / 4);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_follow_the_host_and_give_way_to_the_file() {
        let mut config = Config::default();
        config.derive_capacity(24 * GIB);
        config.derive_storage(400 * GIB, 400 * GIB);
        assert_eq!((config.capacity.memory, config.capacity.memory_share), (Some(24 * GIB), Some(21 * GIB)));
        assert_eq!(
            (config.quota.snapshots, config.quota.snapshots_per_key),
            (Some(200 * GIB), Some(50 * GIB))
        );
        assert_eq!((config.quota.audit, config.quota.audit_per_key), (Some(100 * GIB), Some(25 * GIB)));

        let text = "capacity.memory = '96GiB'\nin_flight.memory = '256MiB'\nin_flight.calls_per_key = 7";
        let mut config: Config = toml::from_str(text).unwrap();
        config.derive_capacity(24 * GIB);
        assert_eq!((config.capacity.memory, config.capacity.memory_share), (Some(96 * GIB), None));
        assert_eq!(
            config.in_flight.memory(),
            Limits { key: 64 << 20, tenant: 128 << 20, service: 256 << 20 }
        );
        assert_eq!(config.in_flight.calls(), Limits { key: 7, tenant: 1024, service: 2048 });
    }
}

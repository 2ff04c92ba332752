//! Brings the gauges up to date when the metrics are read.

use super::Service;
use crate::domain::{CallError, State};

impl Service {
    /// All the metrics, in the OpenMetrics text format.
    pub(crate) async fn metrics_text(&self) -> Result<String, CallError> {
        let Self { metrics, store, sandboxes, .. } = self;
        let usage = store.host_usage().await?;
        for name in State::ALL.map(State::name) {
            let count = usage.by_state.iter().find(|(state, _)| state == name).map_or(0, |(_, count)| *count);
            metrics.sandboxes.get_or_create(&[("state", name.into())]).set(count);
        }
        for name in sandboxes.templates().keys() {
            metrics
                .pool_ready
                .get_or_create(&[("template", name.clone())])
                .set(sandboxes.warm_count(name) as i64);
        }
        metrics.commands_running.set(self.commands.count() as i64);
        metrics.held_memory.set(usage.memory);
        metrics.held_cpus.set(usage.cpus);
        metrics.snapshot_bytes.set(usage.snapshot_bytes);
        for (role, disk) in self.disks.measure() {
            let label = [("disk", role.name().into())];
            metrics.disk_free.get_or_create(&label).set(disk.free as i64);
            metrics.disk_size.get_or_create(&label).set(disk.size as i64);
        }
        Ok(metrics.text())
    }
}

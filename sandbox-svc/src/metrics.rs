//! Prometheus metrics. No label holds a tenant's name or a user's key.

use std::{sync::atomic::AtomicU64, time::Duration};

use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

type Labels<const N: usize> = [(&'static str, String); N];
type Histograms = Family<Labels<1>, Histogram, fn() -> Histogram>;

pub(crate) struct Metrics {
    registry: Registry,
    calls: Family<Labels<2>, Counter>,
    call_seconds: Histograms,
    commands: Family<Labels<1>, Counter>,
    transitions: Family<Labels<2>, Counter>,
    start_seconds: Histograms,
    pub(crate) engine_up: Gauge,
    pub(crate) unknown_workspaces: Gauge,
    // The gauges below are set when the metrics are read.
    pub(crate) sandboxes: Family<Labels<1>, Gauge>,
    pub(crate) pool_ready: Family<Labels<1>, Gauge>,
    pub(crate) commands_running: Gauge,
    pub(crate) held_memory: Gauge,
    pub(crate) held_cpus: Gauge<f64, AtomicU64>,
    pub(crate) snapshot_bytes: Gauge,
    pub(crate) disk_free: Family<Labels<1>, Gauge>,
    pub(crate) disk_size: Family<Labels<1>, Gauge>,
}

impl Metrics {
    pub(crate) fn new() -> Self {
        let mut registry = Registry::with_prefix("berth");
        macro_rules! add {
            ($name:literal, $help:literal) => {
                add!($name, $help, Default::default())
            };
            ($name:literal, $help:literal, $metric:expr) => {
                register(&mut registry, $name, $help, $metric)
            };
        }
        let histograms =
            || Histograms::new_with_constructor(|| Histogram::new(exponential_buckets(0.00025, 4.0, 10)));
        Self {
            calls: add!("calls", "Calls that ended, by method and result"),
            call_seconds: add!("call_seconds", "How long calls were open", histograms()),
            commands: add!("commands", "Commands that ended, by how"),
            transitions: add!("transitions", "Changes of a sandbox's state, by new state and cause"),
            start_seconds: add!(
                "start_seconds",
                "Time to a running sandbox, by where it came from",
                histograms()
            ),
            engine_up: add!("engine_up", "Whether the container engine answered when last surveyed"),
            unknown_workspaces: add!("unknown_workspaces", "Workspaces that wait for `berth recover`"),
            sandboxes: add!("sandboxes", "Sandboxes, by state"),
            pool_ready: add!("pool_ready", "Warm sandboxes, by template"),
            commands_running: add!("commands_running", "Commands running now"),
            held_memory: add!("held_memory_bytes", "The memory limits that count toward the host's capacity"),
            held_cpus: add!("held_cpus", "The CPU limits that count toward the host's capacity"),
            snapshot_bytes: add!("snapshot_bytes", "All snapshots together"),
            disk_free: add!("disk_free_bytes", "The free room on the disks that the service fills, by role"),
            disk_size: add!("disk_size_bytes", "The size of those disks"),
            registry,
        }
    }

    pub(crate) fn call(&self, method: &str, result: String, took: Duration) {
        self.calls.get_or_create(&[("method", method.into()), ("result", result)]).inc();
        self.call_seconds.get_or_create(&[("method", method.into())]).observe(took.as_secs_f64());
    }

    pub(crate) fn command(&self, end: String) {
        self.commands.get_or_create(&[("end", end)]).inc();
    }

    pub(crate) fn transition(&self, state: &str, cause: String) {
        self.transitions.get_or_create(&[("state", state.into()), ("cause", cause)]).inc();
    }

    pub(crate) fn start(&self, from: &str, took: Duration) {
        self.start_seconds.get_or_create(&[("from", from.into())]).observe(took.as_secs_f64());
    }

    pub(crate) fn text(&self) -> String {
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = encode(&mut text, &self.registry);
        text
    }
}

fn register<M: prometheus_client::registry::Metric + Clone>(
    registry: &mut Registry,
    name: &str,
    help: &str,
    metric: M,
) -> M {
    registry.register(name, help, metric.clone());
    metric
}

//! What the engine under test is, and so what its sandboxes should be. None of this is asked of Berth.

use std::{env, sync::LazyLock};

use berth_client::{DiskLimit, Isolation};
use serde_json::Value;

use super::{cluster, engine::docker};

static INFO: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(&docker(&["info", "--format", "{{json .}}"])).unwrap());

/// The runtime that every template gets unless it names its own.
pub(crate) fn runtime() -> Option<String> {
    env::var("BERTH_TEST_RUNTIME").ok().filter(|name| !name.is_empty())
}

/// Whether the processor is emulated. The default image is then a small one, which is there already.
pub(crate) fn is_emulated() -> bool {
    env::var_os("BERTH_TEST_EMULATED").is_some()
}

pub(crate) fn is_podman() -> bool {
    static IS_PODMAN: LazyLock<bool> =
        LazyLock::new(|| docker(&["version", "--format", "{{json .Server.Components}}"]).contains("Podman"));
    *IS_PODMAN
}

pub(crate) fn is_gvisor() -> bool {
    let is_default = || !cluster::is_in_use() && !is_podman() && INFO["Runtimes"]["runsc"].is_object();
    runtime().map_or_else(is_default, |name| name.contains("runsc"))
}

pub(crate) fn isolation() -> Isolation {
    if is_gvisor() { Isolation::Gvisor } else { Isolation::Container }
}

/// The kind of disk limit that a sandbox gets by default.
pub(crate) fn disk_limit() -> DiskLimit {
    let options = INFO["SecurityOptions"].to_string();
    let maps_users = options.contains("userns") || options.contains("rootless");
    if is_podman() || maps_users { DiskLimit::Watched } else { DiskLimit::Hard }
}

/// The limits on memory and processes that the engine should have for a template with one CPU or less.
pub(crate) fn engine_limits(memory: u64, pids: u64) -> [u64; 2] {
    if is_gvisor() { [memory + ((384 + 6 * pids) << 20), 512 + 8 * pids] } else { [memory, pids] }
}

/// Puts the runtime under test into each template of a config that names none.
pub(crate) fn with_runtime(config: &str) -> String {
    let Some(runtime) = runtime() else { return config.into() };
    let default = if config.contains("[templates.") { "" } else { "\n[templates.default]" };
    let config = format!("\n{config}{default}\n");
    let tables = config.split("\n[").map(|table| match table.split_once("]\n") {
        _ if !table.starts_with("templates.") || table.contains("\nruntime") => table.to_owned(),
        Some((name, keys)) => format!("{name}]\nruntime = {runtime:?}\n{keys}"),
        None => format!("{table}\nruntime = {runtime:?}"),
    });
    tables.collect::<Vec<_>>().join("\n[")
}

/// Scales down a count that is large only to show that memory stays flat. gVisor moves bytes several times
/// as slowly.
pub(crate) fn bulk(count: usize) -> usize {
    if is_gvisor() { count / 5 } else { count }
}

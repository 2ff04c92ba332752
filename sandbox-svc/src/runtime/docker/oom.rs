//! Ends a gVisor sandbox of which the host has killed a part for lack of memory. What is left of it may hang,
//! or may report an exit code that no program gave.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
    time::Duration,
};

use bollard::{Docker, query_parameters::EventsOptions};
use futures_util::StreamExt;
use tokio_util::task::AbortOnDropHandle;
use tracing::warn;

use super::container::{self, GVISOR_LABEL};
use crate::{
    lock,
    runtime::{INSTANCE_LABEL, UNIT_LABEL},
};

const RECONNECT_AFTER: Duration = Duration::from_secs(1);

pub(super) struct OomWatch {
    /// The units that have run out of memory since they last started.
    units: Arc<Mutex<HashSet<String>>>,
    _task: AbortOnDropHandle<()>,
}

impl OomWatch {
    pub(super) fn start(api: Docker, instance: &str) -> Self {
        let units = Arc::default();
        let labels = vec![format!("{INSTANCE_LABEL}={instance}"), GVISOR_LABEL.into()];
        let filters = HashMap::from([("event".into(), vec!["oom".into()]), ("label".into(), labels)]);
        let options = EventsOptions { filters: Some(filters), ..Default::default() };
        let task = tokio::spawn(watch(api, options, Arc::clone(&units)));
        Self { units, _task: AbortOnDropHandle::new(task) }
    }

    pub(super) fn has_ended(&self, unit: &str) -> bool {
        lock(&self.units).contains(unit)
    }

    pub(super) fn forget(&self, unit: &str) {
        lock(&self.units).remove(unit);
    }
}

async fn watch(api: Docker, options: EventsOptions, units: Arc<Mutex<HashSet<String>>>) {
    loop {
        let mut events = api.events(Some(options.clone()));
        while let Some(Ok(event)) = events.next().await {
            let unit = event.actor.and_then(|actor| actor.attributes?.remove(UNIT_LABEL));
            let Some(unit) = unit.filter(|unit| lock(&units).insert(unit.clone())) else { continue };
            warn!(unit, "the host has killed a part of a gVisor sandbox for lack of memory; ending the rest");
            let api = api.clone();
            // The engine takes ten seconds to kill a sandbox that hangs, and other events must not wait.
            tokio::spawn(async move { api.kill_container(&container::name(&unit), None).await });
        }
        tokio::time::sleep(RECONNECT_AFTER).await;
    }
}

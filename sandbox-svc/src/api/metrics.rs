//! The metrics as text, and the endpoint from which Prometheus reads them.

use std::sync::Arc;

use axum::{Router, http::StatusCode, routing::get};
use tokio::net::TcpListener;
use tonic::Status;
use tracing::warn;

use super::Api;
use crate::{domain::State, lifecycle::Sandboxes};

impl Api {
    pub(super) async fn metrics(&self) -> Result<String, Status> {
        let Sandboxes { metrics, store, config, pool, .. } = &*self.sandboxes;
        let usage = store.host_usage().await?;
        for (_, name, _) in State::ALL {
            let count = usage.by_state.iter().find(|(state, _)| state == name).map_or(0, |(_, count)| *count);
            metrics.sandboxes.get_or_create(&[("state", name.into())]).set(count);
        }
        for name in config.templates.keys() {
            metrics.pool_ready.get_or_create(&[("template", name.clone())]).set(pool.ready(name) as i64);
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

pub(crate) async fn serve_metrics(listener: TcpListener, api: Arc<Api>) {
    let metrics = get(async move || match api.metrics().await {
        Ok(text) => {
            Ok(([("content-type", "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
        }
        Err(status) => Err((StatusCode::INTERNAL_SERVER_ERROR, status.message().to_owned())),
    });
    if let Err(cause) = axum::serve(listener, Router::new().route("/metrics", metrics)).await {
        warn!("the metrics endpoint failed: {cause}");
    }
}

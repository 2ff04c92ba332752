//! The endpoint from which Prometheus reads the metrics.

use std::sync::Arc;

use axum::{Router, http::StatusCode, routing::get};
use tokio::net::TcpListener;
use tracing::warn;

use crate::service::Service;

pub(crate) async fn serve_metrics(listener: TcpListener, service: Arc<Service>) {
    let metrics = get(async move || match service.metrics_text().await {
        Ok(text) => {
            Ok(([("content-type", "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
        }
        Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, error.message().to_owned())),
    });
    if let Err(cause) = axum::serve(listener, Router::new().route("/metrics", metrics)).await {
        warn!("the metrics endpoint failed: {cause}");
    }
}

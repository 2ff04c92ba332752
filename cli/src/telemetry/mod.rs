//! The log on stderr, and traces if a collector is configured.

#[cfg(feature = "otlp")]
mod otlp;

use std::io::{self, IsTerminal};

use anyhow::Result;
use tracing_subscriber::{EnvFilter, Layer, layer::SubscriberExt, util::SubscriberInitExt};

pub(crate) struct Telemetry {
    #[cfg(feature = "otlp")]
    exporter: Option<otlp::Exporter>,
}

impl Telemetry {
    #[cfg(feature = "otlp")]
    pub(crate) fn start(service: &'static str) -> Result<Self> {
        let exporter = otlp::Exporter::from_environment(service)?;
        let traces = exporter.as_ref().map(otlp::Exporter::layer);
        tracing_subscriber::registry().with(log_layer()).with(traces).init();
        Ok(Self { exporter })
    }

    #[cfg(not(feature = "otlp"))]
    pub(crate) fn start(_service: &'static str) -> Result<Self> {
        tracing_subscriber::registry().with(log_layer()).init();
        if otlp_setting("ENDPOINT").is_some() {
            tracing::warn!("no traces are sent, since this `berth` was built without the feature `otlp`");
        }
        Ok(Self {})
    }

    /// Sends the spans that are still waiting.
    pub(crate) async fn finish(self) {
        #[cfg(feature = "otlp")]
        if let Some(exporter) = self.exporter {
            exporter.flush().await;
        }
    }
}

fn log_layer() -> impl Layer<tracing_subscriber::Registry> {
    let filter = EnvFilter::try_from_env("BERTH_LOG")
        .unwrap_or_else(|_| EnvFilter::new("warn,sandbox_svc=info,rmcp=off"));
    let log = tracing_subscriber::fmt::layer().with_target(false).with_writer(io::stderr);
    log.with_ansi(io::stderr().is_terminal()).with_filter(filter)
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// A setting for traces alone takes precedence over the one for all signals.
fn otlp_setting(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

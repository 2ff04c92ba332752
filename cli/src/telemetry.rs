//! The log on stderr, and traces over OTLP if the standard `OTEL_*` variables name a collector.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result, bail};
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::{Resource, trace::SdkTracerProvider};
use sandbox_svc::TRACE_TARGET;
use tracing::Level;
use tracing_subscriber::{EnvFilter, Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

pub(crate) struct Telemetry(Option<SdkTracerProvider>);

impl Telemetry {
    pub(crate) fn start(service: &'static str) -> Result<Self> {
        let filter = EnvFilter::try_from_env("BERTH_LOG")
            .unwrap_or_else(|_| EnvFilter::new("warn,sandbox_svc=info,rmcp=off"));
        let log = tracing_subscriber::fmt::layer().with_target(false).with_writer(io::stderr);
        let log = log.with_ansi(io::stderr().is_terminal()).with_filter(filter);
        let provider = exporter()?.map(|exporter| {
            let resource =
                Resource::builder().with_service_name(setting("OTEL_SERVICE_NAME").unwrap_or(service.into()));
            SdkTracerProvider::builder().with_resource(resource.build()).with_batch_exporter(exporter).build()
        });
        let traces = provider.as_ref().map(|provider| {
            let exported = Targets::new().with_targets(
                [TRACE_TARGET, "sandbox_svc", "agent_core"].map(|target| (target, Level::INFO)),
            );
            tracing_opentelemetry::layer().with_tracer(provider.tracer("berth")).with_filter(exported)
        });
        tracing_subscriber::registry().with(log).with(traces).init();
        Ok(Self(provider))
    }

    /// Sends the spans that are still waiting.
    pub(crate) async fn finish(self) {
        if let Some(provider) = self.0 {
            let _ = tokio::task::spawn_blocking(move || provider.shutdown()).await;
        }
    }
}

fn setting(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn exporter() -> Result<Option<SpanExporter>> {
    let otlp = |name| {
        setting(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
            .or_else(|| setting(&format!("OTEL_EXPORTER_OTLP_{name}")))
    };
    if otlp("ENDPOINT").is_none()
        || setting("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"))
    {
        return Ok(None);
    }
    let built = match otlp("PROTOCOL").as_deref() {
        None | Some("http/protobuf") => SpanExporter::builder().with_http().build(),
        Some("grpc") => SpanExporter::builder().with_tonic().build(),
        Some(other) => bail!(
            "traces cannot be sent as {other:?}; set OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf or grpc"
        ),
    };
    built.map(Some).context("cannot set up traces; check OTEL_EXPORTER_OTLP_ENDPOINT")
}

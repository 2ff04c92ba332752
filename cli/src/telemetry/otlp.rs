//! Traces over OTLP, set up from the standard `OTEL_*` variables.

use anyhow::{Context, Result, bail};
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::{Resource, trace::SdkTracerProvider};
use sandbox_svc::TRACE_TARGET;
use tracing::{Level, Subscriber};
use tracing_subscriber::{Layer, filter::Targets, registry::LookupSpan};

use super::{otlp_setting, variable};

pub(super) struct Exporter(SdkTracerProvider);

impl Exporter {
    /// Returns `None` unless the variables name a collector.
    pub(super) fn from_environment(service: &'static str) -> Result<Option<Self>> {
        let is_disabled =
            variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"));
        if is_disabled || otlp_setting("ENDPOINT").is_none() {
            return Ok(None);
        }
        let spans = match otlp_setting("PROTOCOL").as_deref() {
            None | Some("http/protobuf") => SpanExporter::builder().with_http().build(),
            Some("grpc") => SpanExporter::builder().with_tonic().build(),
            Some(other) => bail!(
                "traces cannot be sent as {other:?}; set OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf or grpc"
            ),
        };
        let spans = spans.context("cannot set up traces; check OTEL_EXPORTER_OTLP_ENDPOINT")?;
        let name = variable("OTEL_SERVICE_NAME").unwrap_or(service.into());
        let resource = Resource::builder().with_service_name(name).build();
        let provider =
            SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(spans).build();
        Ok(Some(Self(provider)))
    }

    /// The layer that exports Berth's own spans, and none of its libraries'.
    pub(super) fn layer<S: Subscriber + for<'a> LookupSpan<'a>>(&self) -> impl Layer<S> + use<S> {
        let targets = [TRACE_TARGET, "sandbox_svc", "agent_core"].map(|target| (target, Level::INFO));
        let filter = Targets::new().with_targets(targets);
        tracing_opentelemetry::layer().with_tracer(self.0.tracer("berth")).with_filter(filter)
    }

    pub(super) async fn flush(self) {
        let _ = tokio::task::spawn_blocking(move || self.0.shutdown()).await;
    }
}

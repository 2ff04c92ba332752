//! Traces, as a collector on loopback receives them.

use std::sync::{Arc, Mutex};

use axum::{Router, body::Bytes, routing::post};
use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    trace::v1::Span,
};
use prost::Message;
use tokio::net::TcpListener;
use tonic::{Request, Response, Status, transport::server::TcpIncoming};

use crate::support::*;

#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<Span>>>);

impl Collector {
    fn keep(&self, request: ExportTraceServiceRequest) {
        let spans = request
            .resource_spans
            .into_iter()
            .flat_map(|resource| resource.scope_spans)
            .flat_map(|scope| scope.spans);
        self.0.lock().unwrap().extend(spans);
    }

    fn serve_http(&self, listener: TcpListener) {
        let receiver = self.clone();
        let keep =
            post(async move |body: Bytes| receiver.keep(ExportTraceServiceRequest::decode(body).unwrap()));
        tokio::spawn(axum::serve(listener, Router::new().route("/v1/traces", keep)).into_future());
    }

    fn named(&self, name: &str) -> Option<Span> {
        self.0.lock().unwrap().iter().find(|span| span.name == name && span.trace_id == [0xab; 16]).cloned()
    }
}

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        self.keep(request.into_inner());
        Ok(Response::new(Default::default()))
    }
}

#[tokio::test]
async fn spans_continue_the_callers_trace() {
    for protocol in ["http/protobuf", "grpc"] {
        let (collector, listener) = (Collector::default(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let mut service = Service::prepare("");
        service.env = vec![
            ("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{}", listener.local_addr().unwrap())),
            ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol.into()),
        ];
        let receiver = collector.clone();
        if protocol == "grpc" {
            tokio::spawn(
                tonic::transport::Server::builder()
                    .serve_with_incoming(TraceServiceServer::new(receiver), TcpIncoming::from(listener)),
            );
        } else {
            receiver.serve_http(listener);
        }
        service.launch().await;
        let parent = format!("00-{}-{}-01", "ab".repeat(16), "cd".repeat(8));
        cli::finish(service.command(&["exec", "ada", "--", "true"]).env("TRACEPARENT", parent)).await.ok();
        assert!(service.terminate().await.success());

        let acquire = collector.named("berth.v1.SandboxService/Acquire").expect(protocol);
        assert_eq!(acquire.parent_span_id, [0xcd; 8]);
        assert_eq!(collector.named("sandbox").unwrap().parent_span_id, acquire.span_id);
        assert!(collector.named("berth.v1.ProcessService/Start").is_some());
    }
}

#[tokio::test]
async fn an_agents_spans_follow_the_genai_conventions() {
    let (collector, listener) = (Collector::default(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let (folder, model) = (tempfile::tempdir().unwrap(), model::ScriptedModel::start("127.0.0.1").await);
    let script = r#"[["task", {"subagent_type": "general-purpose", "description": "quince"}]]"#;
    let mut agent =
        cli::berth_in(folder.path(), &["agent", "run", "--model=openai-chat:m", "--thread=t", script]);
    agent
        .env("OPENAI_BASE_URL", model.url())
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{}", listener.local_addr().unwrap()));
    collector.serve_http(listener);
    cli::finish(&mut agent).await.ok();

    let spans = collector.0.lock().unwrap().clone();
    let name_of = |id: &[u8]| spans.iter().find(|span| span.span_id == id).map_or("", |span| &span.name);
    let tree: Vec<_> =
        spans.iter().map(|span| format!("{} < {}", span.name, name_of(&span.parent_span_id))).collect();
    let expected = [
        "chat m < invoke_agent agent",
        "chat m < invoke_agent general-purpose",
        "invoke_agent general-purpose < execute_tool task",
        "execute_tool task < invoke_agent agent",
        "chat m < invoke_agent agent",
        "invoke_agent agent < ",
    ];
    assert_eq!(tree, expected);
    let value = |span: usize, key| {
        format!("{:?}", spans[span].attributes.iter().find(|each| each.key == key).expect(key).value)
    };
    assert_has(&value(0, "gen_ai.provider.name"), "\"openai\"");
    assert_has(&value(3, "gen_ai.tool.name"), "task");
    assert_has(&value(5, "gen_ai.usage.input_tokens"), "IntValue(30)");
    assert_has(&value(5, "gen_ai.conversation.id"), "\"t\"");
    assert!(!format!("{spans:?}").contains("quince"));
}

//! The gate that every authenticated call passes through. It identifies the caller from the headers, before
//! any of the request's body is read, and it ends the call as soon as its token expires or is revoked.

use std::{
    collections::HashSet,
    convert::Infallible,
    pin::Pin,
    sync::{Arc, LazyLock},
    task::{Context, Poll, ready},
    time::Instant,
};

use berth_proto::{
    reason_of,
    v1::{Role, admin_service_server},
};
use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use prost::Message;
use tonic::{Code, Status, body::Body, codegen::Service, server::NamedService};
use tracing::{Instrument, Span, field::Empty, info_span};

use super::status::code_label;
use crate::{
    TRACE_TARGET,
    domain::{CallError, Label},
    service::{Caller, Service as Core, unauthenticated},
};

/// The paths of all methods. Only these become labels of metrics, so a caller cannot add labels by making
/// up paths.
static PATHS: LazyLock<HashSet<String>> = LazyLock::new(|| {
    let files = prost_types::FileDescriptorSet::decode(berth_proto::DESCRIPTOR_SET).unwrap_or_default().file;
    let services = files.iter().flat_map(|file| &file.service);
    let mut paths = HashSet::new();
    for service in services {
        for method in &service.method {
            paths.insert(format!("/berth.v1.{}/{}", service.name(), method.name()));
        }
    }
    paths
});

#[derive(Clone)]
pub(super) struct Gate<S> {
    pub(super) service: S,
    pub(super) core: Arc<Core>,
}

impl<S: NamedService> NamedService for Gate<S> {
    const NAME: &'static str = S::NAME;
}

impl<S> Service<Request<Body>> for Gate<S>
where
    S: NamedService
        + Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future: Send + 'static>,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.service.poll_ready(context)
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        let mut telemetry = CallTelemetry::begin(&request, self.core.clone());
        // Calls to the admin service outlive their token, and an admin's are exempt from the request rate.
        // An admin must be able to revoke its own token, and to undo a rate that it has set.
        let is_admin_call = S::NAME == admin_service_server::SERVICE_NAME;
        let caller = match identify(&self.core, request.headers()).map_err(Status::from) {
            Ok(caller) => caller,
            Err(refusal) => {
                telemetry.record_status(&refusal);
                return std::future::ready(Ok(refusal.into_http())).boxed();
            }
        };
        telemetry.span.record("berth.tenant", &caller.tenant.name);
        // Acknowledgements are exempt from the request rate too, since a command's output sets their pace.
        let is_exempt =
            telemetry.method == "Acknowledge" || (is_admin_call && caller.grant.token().role == Role::Admin);
        let grant = caller.grant.clone();
        let rate_limited_tenant = (!is_exempt).then(|| caller.tenant.clone());
        let mut token_ended = async move {
            if is_admin_call { std::future::pending().await } else { Status::from(grant.ended().await) }
        }
        .boxed();
        request.extensions_mut().insert(caller);
        let responding = self.service.call(request).instrument(telemetry.span.clone());
        Box::pin(async move {
            if let Some(tenant) = rate_limited_tenant
                && let Err(refusal) = telemetry.core.admit_call(&tenant).await.map_err(Status::from)
            {
                telemetry.record_status(&refusal);
                return Ok(refusal.into_http());
            }
            let response = tokio::select! {
                biased;
                refusal = &mut token_ended => refusal.into_http(),
                Ok(response) = responding => response,
            };
            if let Some(status) = Status::from_header_map(response.headers()) {
                telemetry.record_status(&status);
                return Ok(response);
            }
            Ok(response.map(|body| Body::new(TokenBoundBody { body: Some(body), token_ended, telemetry })))
        })
    }
}

fn identify(core: &Core, headers: &HeaderMap) -> Result<Caller, CallError> {
    let authorization = headers.get("authorization").and_then(|value| value.to_str().ok());
    let (_, secret) = authorization
        .and_then(|header| header.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .ok_or_else(|| unauthenticated("the call has no `authorization: Bearer TOKEN` metadata"))?;
    let header = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
    core.authenticate(secret.trim(), header("berth-tenant").as_deref(), header("berth-tenant-id").as_deref())
}

/// A reply's body, which is cut short with an error when the caller's token ends.
struct TokenBoundBody {
    body: Option<Body>,
    token_ended: BoxFuture<'static, Status>,
    telemetry: CallTelemetry,
}

impl http_body::Body for TokenBoundBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let this = &mut *self;
        let Some(body) = &mut this.body else { return Poll::Ready(None) };
        if let Poll::Ready(refusal) = this.token_ended.poll_unpin(context) {
            this.body = None;
            this.telemetry.record_status(&refusal);
            let mut trailers = HeaderMap::new();
            return Poll::Ready(Some(refusal.add_header(&mut trailers).map(|()| Frame::trailers(trailers))));
        }
        let frame = ready!(Pin::new(body).poll_frame(context));
        if let Some(Ok(frame)) = &frame
            && let Some(trailers) = frame.trailers_ref()
            && let Some(status) = Status::from_header_map(trailers)
        {
            this.telemetry.record_status(&status);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }
}

/// The span and the metrics of one call. The call is counted when this is dropped.
struct CallTelemetry {
    core: Arc<Core>,
    method: &'static str,
    began: Instant,
    span: Span,
    result: Option<String>,
}

impl CallTelemetry {
    fn begin(request: &Request<Body>, core: Arc<Core>) -> Self {
        let name = PATHS.get(request.uri().path()).map_or("unknown/unknown", |path| &path[1..]);
        let (service, method) = name.split_once('/').unwrap_or_default();
        let span = info_span!(
            target: TRACE_TARGET,
            "call",
            otel.name = name,
            otel.kind = "server",
            otel.status_code = Empty,
            rpc.system = "grpc",
            rpc.service = service,
            rpc.method = method,
            rpc.grpc.status_code = Empty,
            berth.tenant = Empty,
            berth.result = Empty,
        );
        #[cfg(feature = "otlp")]
        continue_trace(&span, request.headers());
        Self { core, method, began: Instant::now(), span, result: None }
    }

    fn record_status(&mut self, status: &Status) {
        let result = reason_of(status).map_or_else(|| code_label(status.code()).into(), Label::label);
        self.span.record("rpc.grpc.status_code", status.code() as i32).record("berth.result", &result);
        // The caller's own mistakes are not the server's errors.
        if matches!(status.code(), Code::Unknown | Code::Internal | Code::Unavailable | Code::DataLoss) {
            self.span.record("otel.status_code", "ERROR");
        }
        self.result = Some(result);
    }
}

impl Drop for CallTelemetry {
    fn drop(&mut self) {
        let result = self.result.take().unwrap_or_else(|| code_label(Code::Cancelled).into());
        self.core.metrics().call(self.method, result, self.began.elapsed());
    }
}

/// Makes the call's span a child of the caller's, if the headers name one.
#[cfg(feature = "otlp")]
fn continue_trace(span: &Span, headers: &HeaderMap) {
    use opentelemetry::propagation::TextMapPropagator;
    use opentelemetry_sdk::propagation::TraceContextPropagator;
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    if span.is_disabled() {
        return;
    }
    let header = |name: &str| Some((name.to_owned(), headers.get(name)?.to_str().ok()?.to_owned()));
    let context: std::collections::HashMap<_, _> =
        ["traceparent", "tracestate"].into_iter().filter_map(header).collect();
    let _ = span.set_parent(TraceContextPropagator::new().extract(&context));
}

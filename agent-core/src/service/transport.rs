//! Accepts connections, and gives each request to the gRPC API or to the HTTP one.

use std::{convert::Infallible, io, sync::Arc, time::Duration};

use berth_common::drain_on_drop;
use berth_proto::v1::agent_service_server::{AgentServiceServer, SERVICE_NAME};
use futures_util::{StreamExt, future};
use tokio::net::TcpListener;
use tokio_rustls::{TlsAcceptor, rustls::ServerConfig};
use tonic::{
    body::Body,
    codegen::{Service, http},
    service::Routes,
    transport::{Server, server::TcpIncoming},
};
use tower_http::cors::CorsLayer;

use super::{Core, admission::AdmissionControl, api::Api, failed, inputs::INPUT_BYTES};
use crate::Result;

const PING_AFTER: Duration = Duration::from_secs(30);
const HANDSHAKE_WAIT: Duration = Duration::from_secs(10);
const HANDSHAKES_AT_ONCE: usize = 4096;
/// A request has room for its prompt besides its attachments.
const REQUEST_BYTES: usize = INPUT_BYTES + (2 << 20);

pub(super) async fn serve(
    core: Arc<Core>,
    listener: TcpListener,
    tls: Option<ServerConfig>,
    cors: CorsLayer,
) -> Result<()> {
    let doors = Doors { grpc: grpc_routes(core.clone()).await?, http: super::http::router(core).layer(cors) };
    let server = Server::builder().accept_http1(true).http2_keepalive_interval(Some(PING_AFTER));
    let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
    let Some(tls) = tls else { return server.serve_with_incoming(doors, incoming).await.map_err(failed) };
    // The gRPC library's own TLS offers only HTTP/2, which most HTTP clients would be refused for.
    let acceptor = TlsAcceptor::from(Arc::new(tls));
    let handshake = move |socket: io::Result<_>| {
        let acceptor = acceptor.clone();
        async move { tokio::time::timeout(HANDSHAKE_WAIT, acceptor.accept(socket?)).await? }
    };
    let secure = incoming.map(handshake).buffer_unordered(HANDSHAKES_AT_ONCE);
    server.serve_with_incoming(doors, secure.filter(|done| future::ready(done.is_ok()))).await.map_err(failed)
}

async fn grpc_routes(core: Arc<Core>) -> Result<axum::Router> {
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_service_status(SERVICE_NAME, tonic_health::ServingStatus::Serving).await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(berth_proto::AGENT_DESCRIPTOR_SET)
    };
    let service = AgentServiceServer::new(Api(core.clone())).max_decoding_message_size(REQUEST_BYTES);
    let routes = Routes::new(health_service)
        .add_service(reflection().build_v1().map_err(failed)?)
        .add_service(reflection().build_v1alpha().map_err(failed)?)
        .add_service(AdmissionControl { service, core });
    Ok(routes.prepare().into_axum_router())
}

#[derive(Clone)]
struct Doors {
    grpc: axum::Router,
    http: axum::Router,
}

impl Service<http::Request<Body>> for Doors {
    type Response = axum::response::Response;
    type Error = Infallible;
    type Future = <axum::Router as Service<http::Request<Body>>>::Future;

    fn poll_ready(&mut self, _: &mut std::task::Context<'_>) -> std::task::Poll<Result<(), Infallible>> {
        std::task::Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let kind = request.headers().get(http::header::CONTENT_TYPE);
        let is_grpc = kind.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"));
        if is_grpc { self.grpc.call(request) } else { self.http.call(drain_on_drop(request)) }
    }
}

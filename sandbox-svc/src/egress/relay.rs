//! Passes HTTP/1 requests on, for the proxy and for previews.

use std::convert::Infallible;

use berth_common::drain_on_drop;
use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, Request, Response, StatusCode,
    header::{CONNECTION, CONTENT_TYPE, UPGRADE, X_CONTENT_TYPE_OPTIONS},
    uri::PathAndQuery,
};
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use hyper::{
    client::conn::http1::{self as client, SendRequest},
    ext::ReasonPhrase,
    server::conn::http1 as server,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio_util::sync::CancellationToken;

use super::splice::splice;
use crate::{RequestBody, runtime::Stream};

pub(crate) type Body = UnsyncBoxBody<Bytes, hyper::Error>;

const BUFFER_BYTES: usize = 128 << 10;
const HOP_HEADERS: [&str; 7] = [
    "connection",
    "keep-alive",
    "proxy-connection",
    "proxy-authorization",
    "proxy-authenticate",
    "te",
    "upgrade",
];

/// Runs `work` until it ends or `scope` does.
pub(crate) fn spawn_in(scope: &CancellationToken, work: impl Future<Output: Send> + Send + 'static) {
    tokio::spawn(scope.clone().run_until_cancelled_owned(work));
}

/// Serves one connection. A client that sends no request for 30 seconds is dropped.
pub(crate) async fn serve<F>(stream: impl Stream + 'static, answer: impl Fn(Request<RequestBody>) -> F + Send)
where
    F: Future<Output = Response<Body>> + Send,
{
    let service = hyper::service::service_fn(move |request| {
        let answering = answer(drain_on_drop(request));
        async { Ok::<_, Infallible>(answering.await) }
    });
    let mut builder = server::Builder::new();
    builder
        .timer(TokioTimer::new())
        .max_buf_size(BUFFER_BYTES)
        .preserve_header_case(true)
        .auto_date_header(false);
    let _ = builder.serve_connection(TokioIo::new(stream), service).with_upgrades().await;
}

/// A connection to a server, which lasts no longer than `scope`.
pub(crate) struct Peer {
    sender: SendRequest<RequestBody>,
    scope: CancellationToken,
}

impl Peer {
    pub(crate) async fn new(stream: impl Stream + 'static, scope: CancellationToken) -> hyper::Result<Self> {
        let mut builder = client::Builder::new();
        let (sender, connection) = builder
            .max_buf_size(BUFFER_BYTES)
            .preserve_header_case(true)
            .handshake(TokioIo::new(stream))
            .await?;
        spawn_in(&scope, connection.with_upgrades());
        Ok(Self { sender, scope })
    }

    pub(crate) async fn is_usable(&mut self) -> bool {
        self.sender.ready().await.is_ok()
    }

    /// Passes a request on to the server. After an upgrade, such as to a WebSocket, the two connections
    /// are joined.
    pub(crate) async fn send(&mut self, mut request: Request<RequestBody>) -> hyper::Result<Response<Body>> {
        let client_side = hyper::upgrade::on(&mut request);
        strip_hop_headers(request.headers_mut());
        *request.uri_mut() =
            request.uri().path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/")).into();
        let mut response = self.sender.send_request(request).await?;
        strip_hop_headers(response.headers_mut());
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let server_side = hyper::upgrade::on(&mut response);
            spawn_in(&self.scope, async {
                let (client, server) = tokio::try_join!(client_side, server_side).ok()?;
                splice(TokioIo::new(client), TokioIo::new(server), None).await.ok()
            });
        }
        Ok(response.map(BodyExt::boxed_unsync))
    }
}

/// Removes the headers that concern only one hop. hyper frames each body itself, by the headers that are
/// left.
fn strip_hop_headers(headers: &mut HeaderMap) {
    let named = headers
        .get_all(CONNECTION)
        .iter()
        .filter_map(|value| value.to_str().ok())
        .flat_map(|value| value.split(','));
    let named: Vec<_> = named.map(|name| name.trim().to_ascii_lowercase()).collect();
    // Any other upgrade, such as to HTTP/2, would carry requests that nobody has looked at.
    let upgrade = headers
        .get(UPGRADE)
        .filter(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))
        .cloned();
    let is_framing = |name: &&str| matches!(*name, "host" | "content-length" | "transfer-encoding");
    let removable = named.iter().map(String::as_str).filter(|name| !is_framing(name));
    for name in removable.chain(HOP_HEADERS) {
        headers.remove(name);
    }
    if let Some(protocol) = upgrade {
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(UPGRADE, protocol);
    }
}

/// A plain-text response. The text is in the status line too, which is all that some clients show.
pub(crate) fn text(status: StatusCode, message: &str) -> Response<Body> {
    let body: Body = Full::from(format!("{message}\n")).map_err(|never| match never {}).boxed_unsync();
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    if let Ok(phrase) = ReasonPhrase::try_from(message.to_owned()) {
        response.extensions_mut().insert(phrase);
    }
    response
}

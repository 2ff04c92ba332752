//! The server of both front doors, for HTTP/2 and HTTP/1.1. tonic's own has no limit on connections, and no way to
//! end a call whose caller has stopped reading.

mod connections;

use std::{
    pin::{Pin, pin},
    sync::Arc,
    time::Duration,
};

use berth_common::drain_on_drop;
use berth_proto::limits;
use futures_util::{FutureExt, future::BoxFuture};
use http::{Request, Response, header::CONTENT_TYPE};
use http_body_util::BodyExt;
use hyper::{
    body::Incoming,
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::{TcpListener, TcpStream},
    time::timeout,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{either::Either, sync::CancellationToken, task::TaskTracker};
use tonic::{
    body::Body,
    service::Routes,
    transport::server::{Connected, TcpConnectInfo},
};
use tower::ServiceExt;
use tracing::debug;

pub(crate) use self::connections::Connection;
use self::connections::Connections;
use crate::{RequestBody, budget::Budget, runtime::Stream};

const PING_AFTER: Duration = Duration::from_secs(30);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause after a failure to accept. Such a failure, as for want of descriptors, would otherwise
/// repeat at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// Each connection buffers a frame, so a service with less than this for data in flight uses small ones.
const ROOM_FOR_LARGE_FRAMES: u64 = 1 << 30;
const SMALL_FRAME_BYTES: u32 = 64 << 10;
/// Every HTTP/2 connection begins with these bytes, and no method of HTTP/1.1 does.
const HTTP2_START: &[u8] = b"PRI ";
/// Reads that are at least this large pass the buffer by that shows a connection's first bytes.
const FIRST_BYTES: usize = 32;
const HTTP1_BUFFER_BYTES: usize = 128 << 10;
/// An HTTP/1.1 connection is closed after this long with no request. Clients drop an idle one sooner.
const HTTP1_IDLE: Duration = Duration::from_mins(6);

/// Answers the requests that are not gRPC calls.
pub(crate) type HttpHandler =
    Arc<dyn Fn(Request<RequestBody>) -> BoxFuture<'static, Response<Body>> + Send + Sync>;

/// A connection that is being served.
type Serving = BoxFuture<'static, hyper::Result<()>>;

tokio::task_local! {
    static CALL_CANCELLER: CancellationToken;
}

/// A token that ends the call which this task serves, and resets its stream.
pub(crate) fn call_canceller() -> CancellationToken {
    CALL_CANCELLER.try_with(CancellationToken::clone).unwrap_or_default()
}

pub(crate) struct Transport {
    pub(crate) tls: Option<TlsAcceptor>,
    pub(crate) routes: Routes,
    pub(crate) http: HttpHandler,
    pub(crate) budget: Arc<Budget>,
    /// Cancelling this refuses new connections and calls, and lets the open calls finish.
    pub(crate) go_away: CancellationToken,
}

impl Transport {
    /// Returns once `go_away` is cancelled and every connection has closed.
    pub(crate) async fn serve(self, listener: TcpListener) {
        let connections = Connections::new(self.budget.calls.service as usize);
        let transport = Arc::new(self);
        let tasks = TaskTracker::new();
        let accepting = async {
            loop {
                let Ok((socket, peer)) = listener.accept().await else {
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                    continue;
                };
                let connection = connections.admit(peer).await;
                let transport = transport.clone();
                tasks.spawn(async move {
                    let serving = transport.serve_one(socket, &connection);
                    if let Some(Err(cause)) = connection.closing.run_until_cancelled(serving).await {
                        debug!(%peer, "a connection failed: {cause}");
                    }
                    connection.closing.cancel();
                });
            }
        };
        transport.go_away.run_until_cancelled(accepting).await;
        drop(listener);
        tasks.close();
        tasks.wait().await;
    }

    async fn serve_one(
        &self,
        socket: TcpStream,
        connection: &Arc<Connection>,
    ) -> Result<(), tower::BoxError> {
        socket.set_nodelay(true)?;
        let addresses = socket.connect_info();
        let stream = match &self.tls {
            Some(tls) => Either::Left(timeout(HANDSHAKE_TIMEOUT, tls.accept(socket)).await??),
            None => Either::Right(socket),
        };
        let mut stream = BufReader::with_capacity(FIRST_BYTES, stream);
        let Some(first) = self.go_away.run_until_cancelled(stream.fill_buf()).await else { return Ok(()) };
        if !first?.iter().zip(HTTP2_START).all(|(byte, wanted)| byte == wanted) {
            return Ok(self.serve_http1(stream, connection).await?);
        }
        Ok(self.serve_http2(stream, addresses, connection).await?)
    }

    fn serve_http2(
        &self,
        stream: impl Stream + 'static,
        addresses: TcpConnectInfo,
        connection: &Arc<Connection>,
    ) -> Serving {
        let (routes, http, shared) = (self.routes.clone(), self.http.clone(), connection.clone());
        let service = service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(addresses.clone());
            request.extensions_mut().insert(shared.clone());
            let is_grpc = request
                .headers()
                .get(CONTENT_TYPE)
                .is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"));
            if is_grpc {
                routes.clone().oneshot(request).left_future()
            } else {
                http(drain_on_drop(request)).map(Ok).right_future()
            }
        });
        let serving = self.settings(connection).serve_connection(TokioIo::new(stream), service);
        self.until_go_away(serving, |serving| serving.graceful_shutdown())
    }

    fn serve_http1(&self, stream: impl Stream + 'static, connection: &Arc<Connection>) -> Serving {
        let (http, shared) = (self.http.clone(), connection.clone());
        let service = service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(shared.clone());
            let open = shared.begin_call();
            // A connection has one call at a time, so ending that call means closing the connection.
            CALL_CANCELLER
                .scope(shared.closing.clone(), http(drain_on_drop(request)))
                .map(|response| {
                    let keep_open = move |cause: tonic::Status| {
                        let _held = &open;
                        cause
                    };
                    Ok::<_, std::convert::Infallible>(response.map(|body| Body::new(body.map_err(keep_open))))
                })
                .boxed()
        });
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(HTTP1_IDLE).max_buf_size(HTTP1_BUFFER_BYTES);
        let serving = builder.serve_connection(TokioIo::new(stream), service).with_upgrades();
        self.until_go_away(serving, |serving| serving.graceful_shutdown())
    }

    /// Serves a connection, and has it finish its open calls once `go_away` is cancelled.
    fn until_go_away<F>(&self, serving: F, shut_down: fn(Pin<&mut F>)) -> Serving
    where
        F: Future<Output = hyper::Result<()>> + Send + 'static,
    {
        let go_away = self.go_away.clone();
        Box::pin(async move {
            let mut serving = pin!(serving);
            if let Some(served) = go_away.run_until_cancelled(serving.as_mut()).await {
                return served;
            }
            shut_down(serving.as_mut());
            serving.await
        })
    }

    fn settings(&self, connection: &Arc<Connection>) -> http2::Builder<CallExecutor> {
        let memory = self.budget.memory.service;
        // This is above the budget's limit, so a caller gets a refusal that names the setting.
        let streams = u32::try_from(2 * self.budget.calls.service).unwrap_or(u32::MAX);
        let frame_bytes =
            if memory < ROOM_FOR_LARGE_FRAMES { SMALL_FRAME_BYTES } else { limits::FRAME_BYTES };
        let mut builder = http2::Builder::new(CallExecutor(connection.clone()));
        builder
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_AFTER)
            .initial_stream_window_size(limits::STREAM_WINDOW)
            .initial_connection_window_size(memory.min(limits::CONNECTION_WINDOW.into()) as u32)
            .max_frame_size(frame_bytes)
            .max_concurrent_streams(streams)
            .max_pending_accept_reset_streams(streams as usize)
            // Data that was on its way to a refused call counts as an error, and must not end the other calls.
            .max_local_error_reset_streams(None);
        builder
    }
}

/// Runs each call of a connection as a task that can be cancelled.
#[derive(Clone)]
struct CallExecutor(Arc<Connection>);

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for CallExecutor {
    fn execute(&self, call: F) {
        let canceller = CancellationToken::new();
        let call = canceller.clone().run_until_cancelled_owned(call);
        self.0.spawn_call(CALL_CANCELLER.scope(canceller, call));
    }
}

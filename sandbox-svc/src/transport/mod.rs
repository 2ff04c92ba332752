//! The API's HTTP/2 server. tonic's own has no limit on connections, and no way to end a call whose
//! caller has stopped reading.

mod connections;

use std::{pin::pin, sync::Arc, time::Duration};

use berth_proto::limits;
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    net::{TcpListener, TcpStream},
    time::timeout,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{either::Either, sync::CancellationToken, task::TaskTracker};
use tonic::{service::Routes, transport::server::Connected};
use tower::ServiceExt;
use tracing::debug;

pub(crate) use self::connections::Connection;
use self::connections::Connections;
use crate::budget::Budget;

const PING_AFTER: Duration = Duration::from_secs(30);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause after a failure to accept. Such a failure, as for want of descriptors, would otherwise
/// repeat at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// Each connection buffers a frame, so a service with less than this for data in flight uses small ones.
const ROOM_FOR_LARGE_FRAMES: u64 = 1 << 30;
const SMALL_FRAME_BYTES: u32 = 64 << 10;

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
        let routes = self.routes.clone();
        let shared = connection.clone();
        let service = service_fn(move |mut request: http::Request<Incoming>| {
            request.extensions_mut().insert(addresses.clone());
            request.extensions_mut().insert(shared.clone());
            routes.clone().oneshot(request)
        });
        let mut serving = pin!(self.settings(connection).serve_connection(TokioIo::new(stream), service));
        if let Some(served) = self.go_away.run_until_cancelled(serving.as_mut()).await {
            return Ok(served?);
        }
        serving.as_mut().graceful_shutdown();
        Ok(serving.await?)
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

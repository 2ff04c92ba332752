//! One channel to the service: its settings, and the token on every call.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use berth_proto::{
    limits, reason_of,
    v1::{
        admin_service_client::AdminServiceClient, agent_service_client::AgentServiceClient,
        file_service_client::FileServiceClient, monitor_service_client::MonitorServiceClient,
        network_service_client::NetworkServiceClient, process_service_client::ProcessServiceClient,
        sandbox_service_client::SandboxServiceClient, snapshot_service_client::SnapshotServiceClient,
    },
};
use tonic::{
    Request, Response, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Channel, ClientTlsConfig, Endpoint},
};

use crate::{Error, ErrorKind, Result, retry::Retry};

pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
pub(crate) const PING_AFTER: Duration = Duration::from_secs(15);
/// Replies have no size limit here. The service bounds what it stores and what a guest sends, so a limit
/// would only make stored data unreadable.
const REPLY_BYTES: usize = usize::MAX;

type Transport = InterceptedService<Channel, Headers>;

pub(crate) struct Connection {
    pub(crate) url: String,
    channel: Channel,
    pub(crate) headers: Headers,
    transport: Transport,
    pub(crate) retry_for: Duration,
    /// Whether the service has ever answered. If not, a failure is more likely a wrong address than a
    /// restart, and is not retried.
    answered: AtomicBool,
}

impl std::fmt::Debug for Connection {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Connection").field("url", &self.url).finish_non_exhaustive()
    }
}

pub(crate) type TraceSource = Arc<dyn Fn() -> Option<String> + Send + Sync>;

/// The metadata that is sent with every call.
#[derive(Clone)]
pub(crate) struct Headers {
    pub(crate) bearer: AsciiMetadataValue,
    pub(crate) tenant: Option<AsciiMetadataValue>,
    pub(crate) tenant_id: Option<AsciiMetadataValue>,
    pub(crate) traceparent: Option<TraceSource>,
}

impl Interceptor for Headers {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let traceparent = self.traceparent.as_ref().and_then(|source| source()?.parse().ok());
        let all = [
            ("authorization", Some(self.bearer.clone())),
            ("berth-tenant", self.tenant.clone()),
            ("berth-tenant-id", self.tenant_id.clone()),
            ("traceparent", traceparent),
        ];
        for (name, value) in all.into_iter().filter_map(|(name, value)| Some((name, value?))) {
            request.metadata_mut().insert(name, value);
        }
        Ok(request)
    }
}

impl Connection {
    pub(crate) fn new(
        url: &str,
        headers: Headers,
        tls: ClientTlsConfig,
        retry_for: Duration,
    ) -> Result<Self> {
        Ok(Self::on(endpoint(url, tls)?.connect_lazy(), url, headers, retry_for))
    }

    fn on(channel: Channel, url: &str, headers: Headers, retry_for: Duration) -> Self {
        let transport = InterceptedService::new(channel.clone(), headers.clone());
        Self { url: url.into(), channel, headers, transport, retry_for, answered: AtomicBool::new(false) }
    }

    /// Returns a connection that shares this one's channel but sends other headers.
    pub(crate) fn with_headers(&self, headers: Headers) -> Self {
        Self::on(self.channel.clone(), &self.url, headers, self.retry_for)
    }

    pub(crate) fn untyped(&self) -> tonic::client::Grpc<Transport> {
        tonic::client::Grpc::new(self.transport.clone()).max_decoding_message_size(REPLY_BYTES)
    }

    pub(crate) fn agents(&self) -> AgentServiceClient<Transport> {
        AgentServiceClient::new(self.transport.clone()).max_decoding_message_size(REPLY_BYTES)
    }

    pub(crate) fn admin(&self) -> AdminServiceClient<Transport> {
        AdminServiceClient::new(self.transport.clone()).max_decoding_message_size(REPLY_BYTES)
    }

    pub(crate) fn monitor(&self) -> MonitorServiceClient<Transport> {
        MonitorServiceClient::new(self.transport.clone()).max_decoding_message_size(REPLY_BYTES)
    }

    pub(crate) fn network(&self) -> NetworkServiceClient<Transport> {
        NetworkServiceClient::new(self.transport.clone()).max_decoding_message_size(REPLY_BYTES)
    }

    pub(crate) fn snapshots(&self) -> SnapshotServiceClient<Transport> {
        SnapshotServiceClient::new(self.transport.clone()).max_decoding_message_size(REPLY_BYTES)
    }

    pub(crate) fn sandboxes(&self) -> SandboxServiceClient<Transport> {
        SandboxServiceClient::new(self.transport.clone()).max_decoding_message_size(REPLY_BYTES)
    }

    pub(crate) fn processes(&self) -> ProcessServiceClient<Transport> {
        ProcessServiceClient::new(self.transport.clone()).max_decoding_message_size(REPLY_BYTES)
    }

    pub(crate) fn files(&self) -> FileServiceClient<Transport> {
        FileServiceClient::new(self.transport.clone()).max_decoding_message_size(REPLY_BYTES)
    }

    /// Makes a call that is safe to repeat, and retries it after transient failures.
    pub(crate) async fn call<T, F>(&self, mut attempt: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let mut retry = Retry::default();
        loop {
            match self.once(attempt()).await {
                Ok(reply) => return Ok(reply),
                Err(error) => retry.pause(self, error).await?,
            }
        }
    }

    /// Makes a call that is not safe to repeat. It retries only after a rate limit, since a refused call
    /// has done nothing.
    pub(crate) async fn at_most_once<T, F>(&self, mut attempt: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let mut retry = Retry::default();
        loop {
            match self.once(attempt()).await {
                Err(error) if error.kind() == ErrorKind::RateLimited => retry.pause(self, error).await?,
                reply => return reply,
            }
        }
    }

    pub(crate) async fn once<T>(&self, call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T> {
        let reply = call.await.map_err(|status| self.error(&status))?;
        self.answered.store(true, Ordering::Relaxed);
        Ok(reply.into_inner())
    }

    pub(crate) fn has_answered(&self) -> bool {
        self.answered.load(Ordering::Relaxed)
    }

    pub(crate) fn error(&self, status: &Status) -> Error {
        if reason_of(status).is_some() {
            self.answered.store(true, Ordering::Relaxed);
        }
        Error::from_status(status, &self.url)
    }
}

fn endpoint(url: &str, tls: ClientTlsConfig) -> Result<Endpoint> {
    let invalid = || {
        let message = format!("{url:?} is not a service address; write it as http://127.0.0.1:7420");
        Error::new(ErrorKind::Config, message)
    };
    let endpoint = Endpoint::from_shared(url.to_owned())
        .map_err(|_| invalid())?
        .connect_timeout(CONNECT_TIMEOUT)
        .http2_keep_alive_interval(PING_AFTER)
        .keep_alive_timeout(PING_AFTER)
        .initial_stream_window_size(limits::STREAM_WINDOW)
        .initial_connection_window_size(limits::CONNECTION_WINDOW)
        .max_frame_size(limits::FRAME_BYTES);
    match endpoint.uri().scheme_str() {
        Some("http") => Ok(endpoint),
        Some("https") => endpoint.tls_config(tls).map_err(|error| {
            let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
            let remedy = "check the client's certificate files, or install the system's CA certificates";
            Error::new(ErrorKind::Config, format!("cannot set up TLS for {url} ({cause}); {remedy}"))
        }),
        _ => Err(invalid()),
    }
}

/// Sends a request that is safe to repeat: `call!(connection, files.ls(request))`.
macro_rules! call {
    ($connection:expr, $service:ident.$method:ident($request:expr)) => {{
        let connection = &$connection;
        let request = $request;
        connection
            .call(|| {
                let mut service = connection.$service();
                let request = request.clone();
                async move { service.$method(request).await }
            })
            .await
    }};
}
pub(crate) use call;

pub(crate) fn new_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

/// Lists every item of a listing: `list_all!(connection, admin.list_tokens(request).tokens)`.
macro_rules! list_all {
    ($connection:expr, $service:ident.$method:ident($request:expr).$items:ident) => {{
        let mut request = $request;
        let mut all = Vec::new();
        request.page_size = 1000;
        loop {
            let page = $crate::connection::call!($connection, $service.$method(&request))?;
            all.extend(page.$items);
            if page.next_page_token.is_empty() {
                break all.into_iter();
            }
            request.page_token = page.next_page_token;
        }
    }};
}
pub(crate) use list_all;

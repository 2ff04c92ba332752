//! Starting the service, serving, and draining.

use std::{
    fs::File,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use berth_proto::{
    limits,
    v1::{
        file_service_server::{self, FileServiceServer},
        process_service_server::{self, ProcessServiceServer},
        sandbox_service_server::{self, SandboxServiceServer},
    },
};
use tokio::{net::TcpListener, time::timeout};
use tonic::{service::interceptor::InterceptedService, transport::server::TcpIncoming};
use tonic_health::{ServingStatus, server::HealthReporter};
use tracing::{info, warn};

use crate::{
    Config, DataDir, Error, Verdict,
    api::{Api, auth::Authenticator},
    data_dir::new_token,
    lifecycle::Sandboxes,
    runtime::docker::DockerRuntime,
    store::Store,
};

const MIN_TOKEN_BYTES: usize = 16;
const PING_AFTER: Duration = Duration::from_secs(30);
/// After the drain, the time for last replies to leave.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

/// A service that is listening, and answers once [`Server::run`] is awaited.
pub struct Server {
    listener: TcpListener,
    url: String,
    token: String,
    sandboxes: Arc<Sandboxes>,
    /// The folder and its lock. A throwaway service has neither.
    data: Option<(DataDir, File)>,
}

impl Server {
    /// Opens the data folder and listens on the first of `addresses` that is free.
    pub async fn bind(config: Config, data: DataDir, addresses: &[&str]) -> Result<Self, Error> {
        let lock = data.hold().await?;
        let token = data.token()?;
        if token.len() < MIN_TOKEN_BYTES {
            let file = data.path().join("token");
            return Err(Error(format!(
                "the token in {} is under {MIN_TOKEN_BYTES} characters; delete the file to get a new one",
                file.display()
            )));
        }
        let store = Store::open(Some(&data.database())).await?;
        Self::assemble(config, store, token, addresses, Some((data, lock))).await
    }

    /// A service for one job, on loopback, that stores nothing. If this process dies, its
    /// sandboxes end and remove themselves.
    pub async fn throwaway(config: Config) -> Result<Self, Error> {
        Self::assemble(config, Store::open(None).await?, new_token(), &["127.0.0.1:0"], None).await
    }

    async fn assemble(
        config: Config,
        store: Store,
        token: String,
        addresses: &[&str],
        data: Option<(DataDir, File)>,
    ) -> Result<Self, Error> {
        let instance = match &config.instance {
            Some(name) => name.as_str().to_owned(),
            None => store.instance().await.map_err(|error| Error(error.to_string()))?,
        };
        let runtime = DockerRuntime::connect(&instance, data.is_none())
            .await
            .map_err(|error| Error(error.to_string()))?;
        for finding in runtime.findings() {
            match finding.verdict {
                Verdict::Fine => info!("{}", finding.text),
                Verdict::Warning => warn!("{}", finding.text),
                Verdict::Broken => return Err(Error(finding.text)),
            }
        }
        let (listener, address) = listen(addresses).await?;
        let sandboxes = Sandboxes::start(config, store, Box::new(runtime))
            .await
            .map_err(|error| Error(error.to_string()))?;
        info!(%address, instance, "listening");
        Ok(Self { listener, url: local_url(address), token, sandboxes, data })
    }

    /// Where a client on this machine reaches it.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The administrator's token.
    pub fn token(&self) -> &str {
        &self.token
    }

    /// Serves until `shutdown` resolves. Then it refuses new work, lets open calls finish for up to
    /// the drain timeout, and returns. Sandboxes and their commands run on.
    pub async fn run(self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let api = Api::new(self.sandboxes.clone());
        let auth = Authenticator::new(&self.token);
        let (health, health_service) = tonic_health::server::health_reporter();
        report(&health, ServingStatus::Serving).await;
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(berth_proto::DESCRIPTOR_SET)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let broken =
            |cause: tonic_reflection::server::Error| Error(format!("cannot set up reflection: {cause}"));
        let processes =
            ProcessServiceServer::new(api.clone()).max_decoding_message_size(limits::MESSAGE_BYTES);
        let files = FileServiceServer::new(api.clone()).max_decoding_message_size(limits::MESSAGE_BYTES);
        let (drained, on_drained) = tokio::sync::oneshot::channel();
        let serving = tonic::transport::Server::builder()
            .initial_stream_window_size(limits::STREAM_WINDOW)
            .initial_connection_window_size(limits::CONNECTION_WINDOW)
            .max_frame_size(limits::FRAME_BYTES)
            .http2_keepalive_interval(Some(PING_AFTER))
            .add_service(health_service)
            .add_service(reflection().build_v1().map_err(broken)?)
            .add_service(reflection().build_v1alpha().map_err(broken)?)
            .add_service(InterceptedService::new(SandboxServiceServer::new(api.clone()), auth.clone()))
            .add_service(InterceptedService::new(processes, auth.clone()))
            .add_service(InterceptedService::new(files, auth))
            .serve_with_incoming_shutdown(TcpIncoming::from(self.listener).with_nodelay(Some(true)), async {
                let _ = on_drained.await;
            });
        if let Some((data, _)) = &self.data {
            data.publish_url(&self.url)?;
        }

        let draining = async {
            shutdown.await;
            info!("draining");
            if let Some((data, _)) = &self.data {
                data.withdraw_url();
            }
            report(&health, ServingStatus::NotServing).await;
            let drain = async {
                api.drain().await;
                self.sandboxes.shut_down().await;
            };
            if timeout(self.sandboxes.config().drain_timeout, drain).await.is_err() {
                warn!("some calls were still open; their commands run on, and clients can attach again");
            }
            let _ = drained.send(());
            tokio::time::sleep(FLUSH_TIMEOUT).await;
        };
        tokio::select! {
            served = serving => served.map_err(|cause| Error(format!("the server failed: {cause}")))?,
            () = draining => {}
        }
        info!("stopped");
        Ok(())
    }
}

async fn report(health: &HealthReporter, status: ServingStatus) {
    let names = [
        sandbox_service_server::SERVICE_NAME,
        process_service_server::SERVICE_NAME,
        file_service_server::SERVICE_NAME,
    ];
    for name in names.into_iter().chain([""]) {
        health.set_service_status(name, status).await;
    }
}

async fn listen(addresses: &[&str]) -> Result<(TcpListener, SocketAddr), Error> {
    let mut failure = Error("no address to listen on".into());
    for address in addresses {
        match TcpListener::bind(address).await.and_then(|listener| Ok((listener.local_addr()?, listener))) {
            Ok((bound, listener)) => return Ok((listener, bound)),
            Err(cause) => {
                failure = Error(format!(
                    "cannot listen on {address}: {cause}; choose another with --listen HOST:PORT"
                ))
            }
        }
    }
    Err(failure)
}

fn local_url(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    format!("http://{address}")
}

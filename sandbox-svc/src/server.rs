//! Starting the service, serving, and draining.

use std::{fs::File, sync::Arc, time::Duration};

use berth_proto::{
    limits,
    v1::{
        admin_service_server::{self, AdminServiceServer},
        file_service_server::{self, FileServiceServer},
        monitor_service_server::{self, MonitorServiceServer},
        network_service_server::{self, NetworkServiceServer},
        process_service_server::{self, ProcessServiceServer},
        sandbox_service_server::{self, SandboxServiceServer},
        snapshot_service_server::{self, SnapshotServiceServer},
    },
};
use tokio::{net::TcpListener, time::timeout};
use tonic::transport::server::TcpIncoming;
use tonic_health::{ServingStatus, server::HealthReporter};
use tracing::{info, warn};

use crate::{
    Config, DataDir, Error, Verdict,
    access::Access,
    api::{Api, Gate},
    audit::Audit,
    commands::Commands,
    config::PreviewUrl,
    data_dir::new_token,
    lifecycle::Sandboxes,
    listener,
    network::{Keys, Network, Previews},
    runtime::docker::DockerRuntime,
    snapshots::Snapshots,
    store::Store,
};

/// With no capacity in the config, the host holds one awake sandbox for each this much of its memory.
const MEMORY_PER_SANDBOX: u64 = 32 << 20;
const MIN_TOKEN_BYTES: usize = 16;
const PING_AFTER: Duration = Duration::from_secs(30);
/// After the drain, the time for drivers to finish their steps and for the pool to go.
const TIDY_TIMEOUT: Duration = Duration::from_secs(15);
/// After that, the time for last replies to leave.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

/// A service that is listening, and answers once [`Server::run`] is awaited.
pub struct Server {
    listener: TcpListener,
    builder: tonic::transport::Server,
    url: String,
    token: String,
    api: Arc<Api>,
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
        mut config: Config,
        store: Store,
        token: String,
        addresses: &[&str],
        data: Option<(DataDir, File)>,
    ) -> Result<Self, Error> {
        let builder = listener::tls(&config)?;
        let folder = data.as_ref().map(|(data, _)| data);
        let instance = match (&config.instance, folder) {
            (Some(name), _) => name.as_str().to_owned(),
            (None, Some(folder)) => folder.instance()?.as_str().to_owned(),
            (None, None) => format!("{:.12}", crate::new_id()),
        };
        let runtime = DockerRuntime::connect(&instance, data.is_none(), config.disk_limit).await;
        let runtime = runtime.map_err(|error| Error(error.to_string()))?;
        for finding in runtime.findings() {
            match finding.verdict {
                Verdict::Fine => info!("{}", finding.text),
                Verdict::Warning => warn!("{}", finding.text),
                Verdict::Broken => return Err(Error(finding.text)),
            }
        }
        config.capacity.sandboxes =
            config.capacity.sandboxes.or(runtime.host_memory().map(|bytes| bytes / MEMORY_PER_SANDBOX));
        let has_tls = config.tls.is_some();
        let (listener, address) =
            listener::listen(addresses, has_tls || config.allow_plaintext, "--listen HOST:PORT").await?;
        let metrics = match &config.metrics_listen {
            Some(address) => {
                Some(listener::listen(&[address], config.allow_plaintext, "`metrics_listen`").await?)
            }
            None => None,
        };

        let preview_address = config.preview.listen.as_deref().unwrap_or("127.0.0.1:0");
        let (preview_listener, preview_address) =
            listener::listen(&[preview_address], config.allow_plaintext, "`preview.listen`").await?;
        // Browsers and curl take every name below localhost for this machine.
        let local =
            || PreviewUrl { scheme: "http".into(), domain: format!("localhost:{}", preview_address.port()) };
        let preview_url = config.preview.url.clone().unwrap_or_else(local);

        let access = Access::load(store.clone(), config.quota.clone(), &token).await?;
        let (audit, running) = Audit::open(store.clone(), folder.map(DataDir::path)).await?;
        let snapshots =
            Snapshots::open(store.clone(), folder.map(|folder| folder.path().join("snapshots"))).await?;
        let keys = Keys::load(folder.map(|folder| folder.path().join("keys.json")).as_deref())?;
        let network = Network::new(&config.egress, keys, store.clone(), audit.clone()).await?;
        let sandboxes = Sandboxes::new(config, store, Box::new(runtime), access, network).await?;
        // A throwaway service may share its instance with a real one, and must touch nothing of that.
        if data.is_some() {
            sandboxes.resume().await?;
        }
        let commands = Commands::start(sandboxes.clone(), audit.clone(), running);
        let previews = Arc::new(Previews { sandboxes: sandboxes.clone(), url: preview_url });
        sandboxes.spawn(previews.clone().serve(preview_listener));
        let api = Arc::new(Api {
            sandboxes,
            snapshots,
            commands,
            audit: audit.clone(),
            previews,
            calls: Default::default(),
        });
        api.sandboxes.spawn(async move { audit.keep_flushing().await });
        if let Some((listener, address)) = metrics {
            info!(%address, "serving metrics");
            api.sandboxes.spawn(listener::serve_metrics(listener, api.clone()));
        }
        info!(%address, instance, "listening");
        Ok(Self { listener, builder, url: listener::local_url(address, has_tls), token, api, data })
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
        let api = self.api;
        macro_rules! gated {
            ($server:ident, $message_bytes:expr) => {
                Gate {
                    service: $server::from_arc(api.clone()).max_decoding_message_size($message_bytes),
                    sandboxes: api.sandboxes.clone(),
                }
            };
        }
        let (health, health_service) = tonic_health::server::health_reporter();
        report(&health, ServingStatus::Serving).await;
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(berth_proto::DESCRIPTOR_SET)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let broken =
            |cause: tonic_reflection::server::Error| Error(format!("cannot set up reflection: {cause}"));
        let (drained, on_drained) = tokio::sync::oneshot::channel();
        let serving = self
            .builder
            .initial_stream_window_size(limits::STREAM_WINDOW)
            .initial_connection_window_size(limits::CONNECTION_WINDOW)
            .max_frame_size(limits::FRAME_BYTES)
            .http2_keepalive_interval(Some(PING_AFTER))
            .add_service(health_service)
            .add_service(reflection().build_v1().map_err(broken)?)
            .add_service(reflection().build_v1alpha().map_err(broken)?)
            .add_service(gated!(SandboxServiceServer, limits::DATA_BYTES))
            .add_service(gated!(ProcessServiceServer, limits::MESSAGE_BYTES))
            .add_service(gated!(FileServiceServer, limits::MESSAGE_BYTES))
            .add_service(gated!(SnapshotServiceServer, 2 * limits::DATA_BYTES))
            .add_service(gated!(NetworkServiceServer, limits::CHUNK_BYTES + 1024))
            .add_service(gated!(AdminServiceServer, limits::DATA_BYTES))
            .add_service(gated!(MonitorServiceServer, limits::DATA_BYTES))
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
            if timeout(api.sandboxes.config.drain_timeout, api.drain()).await.is_err() {
                warn!("some calls were still open; their commands run on, and clients can attach again");
            }
            if timeout(TIDY_TIMEOUT, api.sandboxes.shut_down()).await.is_err() {
                warn!("some work was left half done; the next start finishes it");
            }
            // What fails here is still in the journal.
            let _ = api.audit.flush().await;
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
        snapshot_service_server::SERVICE_NAME,
        network_service_server::SERVICE_NAME,
        admin_service_server::SERVICE_NAME,
        monitor_service_server::SERVICE_NAME,
    ];
    for name in names.into_iter().chain([""]) {
        health.set_service_status(name, status).await;
    }
}

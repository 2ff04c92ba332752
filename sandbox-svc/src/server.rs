//! Starting the service, serving, and draining.

use std::{fs::File, path::Path, pin::pin, sync::Arc, time::Duration};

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
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tonic::{Status, service::Routes};
use tonic_health::{ServingStatus, server::HealthReporter};
use tracing::{info, warn};

use crate::{
    Config, DataDir, Error, Finding, Identity, Verdict,
    access::Access,
    api::{Api, Gate, Metered, serve_metrics},
    audit::{Admission, Audit},
    budget::Budget,
    commands::Commands,
    config::{DEFAULT_TEMPLATE, PreviewUrl},
    data_dir, host,
    identity::new_token,
    instance_lock::InstanceLock,
    lifecycle::Sandboxes,
    listener,
    network::{Keys, Network, Previews},
    replicas::Replicas,
    reserve::{Disks, Reserve},
    runtime::{self, OwnUnits, Runtime},
    snapshots::{Shelf, SnapshotLimits, Snapshots},
    store::Store,
    transport::Transport,
};

/// Health checks and reflection need no token, and their requests are only names.
const ANONYMOUS_MESSAGE_BYTES: usize = 4 << 10;
/// After the drain, the time for drivers to finish their steps and for the pool to go.
const TIDY_TIMEOUT: Duration = Duration::from_secs(15);
/// After that, the time for last replies to leave.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

/// A service that is listening, and answers once [`Server::run`] is awaited.
pub struct Server {
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    budget: Arc<Budget>,
    snapshot_buffer_bytes: usize,
    url: String,
    token: String,
    api: Arc<Api>,
    /// The folder and its lock. A throwaway service has neither.
    data: Option<(DataDir, File)>,
}

/// What outlives the process, unless the service is a throwaway one.
struct Kept {
    store: Store,
    token: String,
    keys: Keys,
    instance: String,
    shelf: Option<Shelf>,
    reserve: Option<Arc<Reserve>>,
}

impl Server {
    /// Opens the data folder and listens on the first of `addresses` that is free.
    pub async fn bind(config: Config, data: DataDir, addresses: &[&str]) -> Result<Self, Error> {
        config.check_sharing()?;
        let lock = data.hold().await?;
        let reserve = Reserve::open(&data);
        if config.identity_dir.is_none() {
            data.take_back_token()?;
        }
        let identity = config.identity_dir.as_ref().map_or_else(|| data.identity(), Identity::new);
        identity.complete()?;
        data.point_to_token(&identity)?;
        let store = match &config.database {
            Some(url) => Store::connect(&url.0).await?,
            None => Store::open(Some(&data.database())).await?,
        };
        store.fit_log_in(reserve.bytes).await.map_err(Status::from)?;
        reserve.fill();
        let shelf = config.snapshots.as_ref().map_or_else(|| Shelf::folder(data.snapshots()), Shelf::at)?;
        shelf.check().await?;
        let instance = config.instance.clone().map_or_else(|| identity.instance(), Ok)?.as_str().into();
        let kept = Kept {
            store,
            token: identity.token()?,
            keys: identity.keys()?,
            instance,
            shelf: Some(shelf),
            reserve: Some(reserve),
        };
        Self::assemble(config, kept, addresses, Some((data, lock))).await
    }

    /// A service for one job, on loopback, that stores nothing. If this process dies, its
    /// sandboxes end and remove themselves.
    pub async fn throwaway(config: Config) -> Result<Self, Error> {
        let instance =
            config.instance.as_ref().map_or(format!("{:.12}", crate::new_id()), |name| name.as_str().into());
        let (store, keys) = (Store::open(None).await?, Keys::load(None)?);
        Self::assemble(
            config,
            Kept { store, token: new_token(), keys, instance, shelf: None, reserve: None },
            &["127.0.0.1:0"],
            None,
        )
        .await
    }

    async fn assemble(
        mut config: Config,
        kept: Kept,
        addresses: &[&str],
        data: Option<(DataDir, File)>,
    ) -> Result<Self, Error> {
        let Kept { store, token, keys, instance, shelf, reserve } = kept;
        let tls = listener::tls(&config)?;
        let replicas = Replicas::connect(store.clone()).await?;
        let runtime = runtime::connect(&config, &instance, data.is_none(), Some(replicas.clone())).await;
        let mut runtime = runtime.map_err(|error| Error(error.to_string()))?;
        check_runtime(&*runtime, &config, &store).await?;
        let folder = data.as_ref().map(|(data, _)| data);
        config.derive_limits(runtime.host_memory(), folder);
        let disks = Arc::new(Disks::new(&config, folder, Some(&*runtime)));
        host::tame_allocator();
        let budget = Budget::new(config.in_flight.calls(), config.in_flight.memory());
        let has_tls = config.tls.is_some();
        let (listener, address) =
            listener::listen(addresses, has_tls || config.allow_plaintext, "--listen HOST:PORT").await?;
        let metrics = match &config.metrics_listen {
            Some(address) => {
                Some(listener::listen(&[address], config.allow_plaintext, "`metrics_listen`").await?)
            }
            None => None,
        };

        let (preview_listener, preview_address) = listener::listen_for_previews(&config, folder).await?;
        // Browsers and curl take every name below localhost for this machine.
        let local =
            || PreviewUrl { scheme: "http".into(), domain: format!("localhost:{}", preview_address.port()) };
        let preview_url = config.preview.url.clone().unwrap_or_else(local);

        let setting = vec![
            ("other keys", keys.digest.clone()),
            ("another instance name", instance.clone()),
            ("another runtime", runtime.place()),
        ];
        let instance_lock = match &data {
            Some(_) => {
                let database = store.fingerprint().await.map_err(Status::from)?;
                let instance_lock = InstanceLock::take(&*runtime, &instance, &database).await?;
                runtime = Box::new(OwnUnits::of(runtime).await.map_err(Status::from)?);
                Some(instance_lock)
            }
            None => None,
        };
        let questions = replicas.join(setting).await?;
        if let Some(shelf) = shelf.as_ref().filter(|_| config.snapshots.is_some()) {
            // The data folder's own snapshots need no claim, since a copy of the folder has copies of them.
            shelf.claim(&instance).await?;
        }
        let access =
            Access::load(store.clone(), replicas.clone(), config.quota.clone(), runtime.starts_at_once())
                .await?;
        let admission = Admission::new(&config, reserve.clone());
        let audit =
            Audit::open(store.clone(), replicas.clone(), folder.map(DataDir::path), admission).await?;
        let snapshot_buffer_bytes = shelf.as_ref().map_or(0, Shelf::buffer_bytes);
        let snapshots = Snapshots::new(store.clone(), replicas.clone(), shelf, SnapshotLimits::of(&config));
        let network = Network::new(
            &config.egress,
            keys,
            store.clone(),
            replicas.clone(),
            audit.clone(),
            budget.clone(),
        )
        .await?;
        let sandboxes = Sandboxes::new(
            config,
            store,
            replicas.clone(),
            runtime,
            instance_lock,
            access,
            network,
            audit.clone(),
        )
        .await?;
        let commands = Commands::new(sandboxes.clone(), audit.clone());
        let previews = Arc::new(Previews { sandboxes: sandboxes.clone(), url: preview_url });
        let (calls, roll) = (Default::default(), replicas.roll());
        let api = Arc::new(Api {
            sandboxes,
            snapshots,
            commands,
            audit: audit.clone(),
            previews: previews.clone(),
            disks,
            reserve: reserve.clone(),
            calls,
        });
        tokio::spawn(api.clone().keep_answering(questions));
        api.sandboxes.access.accept_initial(&token).await?;
        // A throwaway service may share its instance with a real one, and must touch nothing of that.
        if data.is_some() {
            api.take_over().await?;
            api.sandboxes.start_background_work();
        }
        if let Some(roll) = roll {
            api.sandboxes.spawn(api.clone().keep_taking_over(roll));
            api.sandboxes.spawn(api.clone().keep_reading_outbox());
        }
        api.sandboxes.spawn(previews.serve(preview_listener));
        if let Some(reserve) = reserve {
            api.sandboxes.spawn(reserve.keep_filled());
        }
        api.sandboxes.spawn(audit.clone().keep_measuring());
        api.sandboxes.spawn(async move { audit.keep_flushing().await });
        if let Some((listener, address)) = metrics {
            info!(%address, "serving metrics");
            api.sandboxes.spawn(serve_metrics(listener, api.clone()));
        }
        info!(%address, instance, "listening");
        let url = listener::local_url(address, has_tls);
        Ok(Self { listener, tls, budget, snapshot_buffer_bytes, url, token, api, data })
    }

    /// Where a client on this machine reaches it.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The administrator's token.
    pub fn token(&self) -> &str {
        &self.token
    }

    /// Copies the token to a file that anyone who can reach `path` may read.
    pub fn share_token(&self, path: &Path) -> Result<(), Error> {
        data_dir::replace(path, &format!("{}\n", self.token), 0o644).map_err(|cause| {
            let path = path.display();
            Error(format!(
                "cannot write the token to {path}: {cause}; check that its folder exists and is writable"
            ))
        })
    }

    /// Serves until `shutdown` resolves. Then it refuses new work, lets open calls finish for up to
    /// the drain timeout, and returns. Sandboxes and their commands run on.
    pub async fn run(self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let api = self.api;
        macro_rules! metered {
            ($service:expr, $message_bytes:expr) => {
                Metered {
                    service: $service.max_decoding_message_size($message_bytes),
                    budget: self.budget.clone(),
                    message_bytes: $message_bytes,
                    snapshot_bytes: self.snapshot_buffer_bytes,
                }
            };
        }
        macro_rules! gated {
            ($server:ident, $message_bytes:expr) => {
                Gate {
                    service: metered!($server::from_arc(api.clone()), $message_bytes),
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
        let (replicas, go_away) = (&api.sandboxes.replicas, CancellationToken::new());
        let routes = Routes::new(metered!(health_service, ANONYMOUS_MESSAGE_BYTES))
            .add_service(metered!(reflection().build_v1().map_err(broken)?, ANONYMOUS_MESSAGE_BYTES))
            .add_service(metered!(reflection().build_v1alpha().map_err(broken)?, ANONYMOUS_MESSAGE_BYTES))
            .add_service(gated!(SandboxServiceServer, limits::DATA_BYTES))
            .add_service(gated!(ProcessServiceServer, limits::MESSAGE_BYTES))
            .add_service(gated!(FileServiceServer, limits::MESSAGE_BYTES))
            .add_service(gated!(SnapshotServiceServer, 2 * limits::DATA_BYTES))
            .add_service(gated!(NetworkServiceServer, limits::CHUNK_BYTES + 1024))
            .add_service(gated!(AdminServiceServer, limits::DATA_BYTES))
            .add_service(gated!(MonitorServiceServer, limits::DATA_BYTES))
            .prepare();
        let transport = Transport { tls: self.tls, routes, budget: self.budget, go_away: go_away.clone() };
        let serving = transport.serve(self.listener);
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
            // Its clients can go to another replica at once, for the calls that follow.
            if replicas.has_others() {
                go_away.cancel();
            }
            if timeout(api.sandboxes.config.drain_timeout, api.drain()).await.is_err() {
                warn!("some calls were still open; their commands run on, and clients can attach again");
            }
            if timeout(TIDY_TIMEOUT, api.sandboxes.shut_down()).await.is_err() {
                warn!("some work was left half done; the next start finishes it");
            }
            // What fails here is still in the journal.
            let _ = api.audit.flush().await;
        };
        let (mut serving, mut is_served) = (pin!(serving), false);
        let mut draining = pin!(draining);
        loop {
            tokio::select! {
                () = &mut serving, if !is_served => is_served = true,
                () = &mut draining => break,
                conflict = api.sandboxes.displaced() => return Err(conflict),
                // Others take over its work, so it must do no more, not even tidy up.
                () = replicas.lost() => {
                    return Err(Error("this replica has lost its session with the database; start it again".into()));
                }
            }
        }
        replicas.leave();
        go_away.cancel();
        if !is_served {
            let _ = timeout(FLUSH_TIMEOUT, serving).await;
        }
        info!("stopped");
        Ok(())
    }
}

async fn check_runtime(runtime: &dyn Runtime, config: &Config, store: &Store) -> Result<(), Error> {
    let template = config.templates.get(DEFAULT_TEMPLATE).or(config.templates.values().next()).cloned();
    let isolation = match runtime.test_isolation(&template.unwrap_or_default()).await {
        Ok(None) => None,
        Ok(Some(finding)) => {
            store.note_isolation(finding.verdict != Verdict::Broken).await.map_err(Status::from)?;
            Some(finding)
        }
        // A cluster that is full of sandboxes must not lock out the only program that can stop them.
        Err(cause) if store.was_isolated().await.map_err(Status::from)? => Some(Finding::new(
            Verdict::Warning,
            format!("the NetworkPolicy passed its last test, and cannot be tested now: {cause}"),
        )),
        Err(cause) => Some(Finding::new(Verdict::Broken, format!("cannot test the NetworkPolicy: {cause}"))),
    };
    for finding in runtime.findings().into_iter().chain(isolation) {
        match finding.verdict {
            Verdict::Fine => info!("{}", finding.text),
            Verdict::Warning => warn!("{}", finding.text),
            Verdict::Broken => return Err(Error(finding.text)),
        }
    }
    Ok(())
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

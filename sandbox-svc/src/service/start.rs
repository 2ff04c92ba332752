//! Opens what the service stores, checks its runtime, and puts its parts together.

use std::{collections::BTreeSet, sync::Arc};

use tokio::{net::TcpListener, sync::watch};
use tokio_util::task::TaskTracker;
use tracing::{info, warn};

use super::Service;
use crate::{
    Config, DataDir, Error, Finding, Identity, Verdict,
    access::Access,
    audit::{Admission, Audit},
    budget::Budget,
    commands::{self, Commands},
    config::{DEFAULT_TEMPLATE, PreviewUrl},
    domain::CallError,
    egress::Egress,
    host,
    identity::{Keys, new_token},
    instance_lock::InstanceLock,
    lifecycle::{self, Sandboxes},
    listener,
    metrics::Metrics,
    new_id,
    previews::Previews,
    replicas::Replicas,
    reserve::{Disks, Reserve},
    runtime::{self, OwnUnits, Runtime},
    snapshots::{self, SnapshotLimits, Snapshots, place},
    storage::Storage,
    store::Store,
    tasks::Tasks,
};

/// The state that outlives the process. A throwaway service has it only in memory.
pub(crate) struct Persistent {
    /// The administrator's token.
    pub(crate) token: String,
    pub(crate) instance: String,
    store: Store,
    keys: Keys,
    /// This and the fields below are `None` for a throwaway service.
    data: Option<DataDir>,
    storage: Option<Storage>,
    reserve: Option<Arc<Reserve>>,
}

impl Persistent {
    /// Opens the identity, the database and the snapshot storage. The caller must hold the data folder's
    /// lock.
    pub(crate) async fn open(config: &Config, data: &DataDir) -> Result<Self, Error> {
        data.check_not_restoring()?;
        let reserve = Reserve::open(data);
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
        store.fit_log_in(reserve.bytes).await.map_err(CallError::from)?;
        reserve.fill();

        let storage = place::open(config, data).await?;
        let instance = config.instance_in(&identity)?;
        Ok(Self {
            token: identity.token()?,
            instance: instance.as_str().into(),
            store,
            keys: identity.keys()?,
            data: Some(data.clone()),
            storage: Some(storage),
            reserve: Some(reserve),
        })
    }

    pub(crate) async fn throwaway(config: &Config) -> Result<Self, Error> {
        let instance = match &config.instance {
            Some(name) => name.as_str().into(),
            None => format!("{:.12}", new_id()),
        };
        Ok(Self {
            token: new_token(),
            instance,
            store: Store::open(None).await?,
            keys: Keys::load(None)?,
            data: None,
            storage: None,
            reserve: None,
        })
    }
}

/// A service whose runtime has passed its checks, and that has changed no sandbox yet.
pub(crate) struct Startup {
    config: Config,
    persistent: Persistent,
    replicas: Arc<Replicas>,
    runtime: Box<dyn Runtime>,
}

impl Startup {
    pub(crate) async fn check(mut config: Config, persistent: Persistent) -> Result<Self, Error> {
        let Persistent { store, instance, data, .. } = &persistent;
        let replicas = Replicas::connect(store.clone()).await?;
        let runtime = runtime::connect(&config, instance, data.is_none(), Some(replicas.clone())).await;
        let runtime = runtime.map_err(|error| Error(error.to_string()))?;
        check_runtime(&*runtime, &config, store).await?;
        config.derive_limits(runtime.host_memory(), data.as_ref());
        Ok(Self { config, persistent, replicas, runtime })
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    /// Takes the instance lock, joins the other replicas, and starts the background work.
    pub(crate) async fn finish(self) -> Result<Arc<Service>, Error> {
        let Self { config, persistent, replicas, mut runtime } = self;
        let Persistent { token, instance, store, keys, data, storage, reserve } = persistent;
        let (preview_listener, preview_url) = listen_for_previews(&config, data.as_ref()).await?;

        let mut instance_lock = None;
        if data.is_some() {
            let database = store.fingerprint().await.map_err(CallError::from)?;
            instance_lock = Some(InstanceLock::take(&*runtime, &instance, &database).await?);
            runtime = Box::new(OwnUnits::of(runtime).await.map_err(CallError::from)?);
        }
        // Each name completes the message "another replica on this database runs with".
        let shared_settings = vec![
            ("other keys", keys.digest.clone()),
            ("another instance name", instance.clone()),
            ("another runtime", runtime.location()),
        ];
        let questions = replicas.join(shared_settings).await?;
        // The data folder's own snapshots need no claim, since a copy of the folder has copies of them.
        if let Some(storage) = storage.as_ref().filter(|_| config.snapshots.is_some()) {
            place::claim(storage, &instance).await?;
        }
        if let Some((storage, data)) = storage.as_ref().zip(data.as_ref()) {
            place::take_restored(storage, data, &store).await?;
        }

        host::limit_allocator_cache();
        let config = Arc::new(config);
        let runtime: Arc<dyn Runtime> = runtime.into();
        let metrics = Arc::new(Metrics::new());
        let tasks = Tasks::default();
        let budget = Budget::new(config.in_flight.calls(), config.in_flight.memory());
        let access =
            Access::load(store.clone(), replicas.clone(), config.quota.clone(), runtime.starts_at_once());
        let access = Arc::new(access.await?);
        let admission = Admission::new(&config, reserve.clone());
        let audit =
            Audit::open(store.clone(), replicas.clone(), data.as_ref().map(DataDir::path), admission).await?;
        let snapshots = Snapshots::new(snapshots::Dependencies {
            store: store.clone(),
            replicas: replicas.clone(),
            runtime: Some(runtime.clone()),
            storage,
            may_stay_on_host: config.snapshots.is_none(),
            limits: SnapshotLimits::of(&config),
        });
        let identity = (instance, keys.digest.clone());
        let egress =
            Egress::new(&config.egress, keys, store.clone(), replicas.clone(), audit.clone(), budget.clone())
                .await?;
        let sandboxes = Sandboxes::new(lifecycle::Dependencies {
            config: config.clone(),
            store: store.clone(),
            replicas: replicas.clone(),
            runtime: runtime.clone(),
            snapshots: snapshots.clone(),
            access: access.clone(),
            egress: egress.clone(),
            audit: audit.clone(),
            metrics: metrics.clone(),
            tasks: tasks.clone(),
            instance_lock,
        })
        .await?;
        let for_commands = commands::Dependencies {
            audit: audit.clone(),
            access: access.clone(),
            replicas: replicas.clone(),
            metrics: metrics.clone(),
            tasks: tasks.clone(),
        };
        // A running command is followed by a call to its guest, so it costs what an open call does.
        let commands = Commands::new(sandboxes.clone(), for_commands, budget.calls.tenant);
        let previews = Arc::new(Previews {
            sandboxes: sandboxes.clone(),
            store: store.clone(),
            access: access.clone(),
            budget: budget.clone(),
            tasks: tasks.clone(),
            url: preview_url,
        });
        let service = Arc::new(Service {
            disks: Disks::new(&config, data.as_ref(), Some(&*runtime)),
            calls: TaskTracker::new(),
            config,
            identity,
            store,
            replicas,
            runtime,
            access,
            egress,
            audit,
            sandboxes,
            snapshots,
            commands,
            previews,
            budget,
            metrics,
            reserve,
            tasks,
        });

        // The watch on membership begins before the first takeover, so that no replica can leave unnoticed.
        let membership = service.replicas.membership();
        tokio::spawn(service.clone().keep_answering(questions));
        service.access.accept_initial(&token).await?;
        // A throwaway service may share its instance with a real one, and must touch nothing of that.
        if data.is_some() {
            service.take_over().await?;
            service.sandboxes.start_background_work();
        }
        service.start_background_work(membership, preview_listener);
        Ok(service)
    }
}

impl Service {
    fn start_background_work(
        self: &Arc<Self>,
        membership: Option<watch::Receiver<BTreeSet<i64>>>,
        preview_listener: TcpListener,
    ) {
        if let Some(membership) = membership {
            self.tasks.spawn(self.clone().keep_taking_over(membership));
            self.tasks.spawn(self.clone().keep_reading_outbox());
        }
        self.tasks.spawn(self.previews.clone().serve(preview_listener));
        if let Some(reserve) = &self.reserve {
            self.tasks.spawn(reserve.clone().keep_filled());
        }
        self.tasks.spawn(self.audit.clone().keep_measuring());
        let audit = self.audit.clone();
        self.tasks.spawn(async move { audit.keep_flushing().await });
    }
}

async fn listen_for_previews(
    config: &Config,
    data: Option<&DataDir>,
) -> Result<(TcpListener, PreviewUrl), Error> {
    let (listener, address) = listener::listen_for_previews(config, data).await?;
    // Browsers and curl take every name below localhost for this machine.
    let local = PreviewUrl { scheme: "http".into(), domain: format!("localhost:{}", address.port()) };
    Ok((listener, config.preview.url.clone().unwrap_or(local)))
}

async fn check_runtime(runtime: &dyn Runtime, config: &Config, store: &Store) -> Result<(), Error> {
    let template = config.templates.get(DEFAULT_TEMPLATE).or(config.templates.values().next()).cloned();
    let isolation = match runtime.test_isolation(&template.unwrap_or_default()).await {
        Ok(None) => None,
        Ok(Some(finding)) => {
            store.note_isolation(finding.verdict != Verdict::Broken).await.map_err(CallError::from)?;
            Some(finding)
        }
        // A cluster that is full of sandboxes must not lock out the only program that can stop them.
        Err(cause) if store.was_isolated().await.map_err(CallError::from)? => Some(Finding::new(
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

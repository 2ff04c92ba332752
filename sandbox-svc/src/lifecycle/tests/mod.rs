//! The lifecycle against a fake runtime and a paused clock, where days of timers and every kind of
//! failure take milliseconds. The tests in `tests/e2e` show that real containers behave like the fake.

mod admission;
mod failures;
mod fake_guest;
mod fake_runtime;
mod timers;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use berth_proto::v1::{Cause, Reason};
use futures_util::{FutureExt, StreamExt, stream};

use self::fake_runtime::FakeRuntime;
use super::{Change, Dependencies, FileSource, Purpose, SandboxSpec, Sandboxes, Target, driver::Request};
use crate::{
    Config,
    access::{Access, DEFAULT_TENANT},
    audit::{Admission, Audit},
    budget::Budget,
    clock::paused::PausedClock,
    domain::{CallError, Owner, Record, State},
    egress::Egress,
    identity::Keys,
    metrics::Metrics,
    replicas::Replicas,
    runtime::GuestState,
    snapshots::Files,
    snapshots::{self, SnapshotLimits, Snapshots},
    store::Store,
    tasks::Tasks,
};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_mins(1);
const HOUR: Duration = Duration::from_hours(1);

/// The lifecycle of one service, with a database in memory.
struct Fixture {
    sandboxes: Arc<Sandboxes>,
    runtime: Arc<FakeRuntime>,
    _clock: PausedClock,
}

impl Fixture {
    /// `config` is the text of a `berth.toml`.
    async fn new(config: &str) -> Self {
        let clock = PausedClock::start();
        let config: Config = toml::from_str(config).unwrap();
        let runtime = Arc::new(FakeRuntime::default());
        let sandboxes = start(Arc::new(config), Store::open(None).await.unwrap(), runtime.clone()).await;
        Self { sandboxes, runtime, _clock: clock }
    }

    /// Starts a new service on the same database and runtime, as after a crash.
    async fn restart(&mut self) {
        self.sandboxes.tasks.closing().cancel();
        self.sandboxes =
            start(self.sandboxes.config.clone(), self.sandboxes.store.clone(), self.runtime.clone()).await;
        self.sandboxes.adopt_orphaned().await.unwrap();
    }

    async fn try_acquire(&self, key: &str) -> Result<Record, CallError> {
        let (record, _) = self.sandboxes.acquire(target(key).owner, default_spec()).await?;
        Ok(record)
    }

    async fn acquire(&self, key: &str) -> Record {
        self.try_acquire(key).await.unwrap()
    }

    async fn record(&self, key: &str) -> Option<Record> {
        self.sandboxes.store.find(&target(key).owner).await.unwrap()
    }

    /// The state once the driver has done all that is due, which shows that a timer has not fired early.
    async fn settled_state(&self, key: &str) -> Option<State> {
        self.sandboxes.ask(&target(key).owner, Request::Check).await.unwrap();
        self.record(key).await.map(|record| record.state)
    }

    /// Waits, without prompting the driver, until the sandbox is in this state.
    async fn await_state(&self, key: &str, state: State) -> Record {
        until(async || self.record(key).await.is_some_and(|record| record.state == state)).await;
        assert_eq!(self.settled_state(key).await, Some(state));
        self.record(key).await.unwrap()
    }

    async fn await_removal(&self, key: &str) {
        until(async || self.record(key).await.is_none()).await;
    }
}

async fn start(config: Arc<Config>, store: Store, runtime: Arc<FakeRuntime>) -> Arc<Sandboxes> {
    let replicas = Replicas::connect(store.clone()).await.unwrap();
    let access = Access::load(store.clone(), replicas.clone(), config.quota.clone(), 4).await.unwrap();
    access.ensure_tenant(DEFAULT_TENANT).await.unwrap();
    let audit =
        Audit::open(store.clone(), replicas.clone(), None, Admission::new(&config, None)).await.unwrap();
    let budget = Budget::new(config.in_flight.calls(), config.in_flight.memory());
    let keys = Keys::load(None).unwrap();
    let egress = Egress::new(&config.egress, keys, store.clone(), replicas.clone(), audit.clone(), budget);
    let dependencies = Dependencies {
        egress: egress.await.unwrap(),
        access: Arc::new(access),
        metrics: Arc::new(Metrics::new()),
        tasks: Tasks::default(),
        instance_lock: None,
        snapshots: Snapshots::new(snapshots::Dependencies {
            store: store.clone(),
            replicas: replicas.clone(),
            runtime: None,
            storage: None,
            may_stay_on_host: false,
            limits: SnapshotLimits::of(&config),
        }),
        config,
        store,
        replicas,
        runtime,
        audit,
    };
    Sandboxes::new(dependencies).await.unwrap()
}

fn target(key: &str) -> Target {
    Target { owner: Owner { tenant: DEFAULT_TENANT.into(), key: key.into() }, id: None }
}

fn default_spec() -> SandboxSpec {
    SandboxSpec { template: "default".into(), ..Default::default() }
}

/// A snapshot. The fake guest takes any content.
fn some_files() -> FileSource {
    async {
        Ok(Files {
            content: snapshots::Content::Tar { tar: stream::iter([Ok("tar".into())]).boxed(), plain: true },
            image: None,
        })
    }
    .boxed()
}

async fn advance(time: Duration) {
    tokio::time::advance(time).await;
}

/// Lets other tasks run until `condition` holds. The paused clock does not move meanwhile.
async fn until(condition: impl AsyncFn() -> bool) {
    let began = Instant::now();
    while !condition().await {
        assert!(began.elapsed() < 20 * SECOND, "the condition never held");
        tokio::task::yield_now().await;
    }
}

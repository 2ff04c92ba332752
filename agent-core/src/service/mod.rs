//! The agent service: many users' threads behind one address, which speaks gRPC and LangGraph's HTTP API.
//!
//! A request only changes a thread's [`Record`], under the thread's lock. What is to happen is
//! written there before it happens, and a task of the service does it. So no client needs to stay,
//! and a restart is no special case: any replica goes on with work whose own replica is gone.

mod admission;
mod api;
mod audit;
mod caller;
mod claims;
mod cleanup;
mod driver;
mod erasure;
mod events;
mod files;
mod guards;
mod hosted;
mod http;
mod inputs;
mod json;
mod lifecycle;
mod limits;
mod locks;
mod memory;
mod points;
mod prepare;
mod record;
mod removal;
mod replicas;
mod run_record;
mod runs;
mod spending;
mod table;
mod thread_host;
mod threads;
mod transport;
mod upgrade;
mod waking;

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use berth_client::Client;
use berth_common::Pems;
use berth_proto::v1::Reason;
use tokio::{net::TcpListener, sync::OnceCell};
use tokio_util::sync::CancellationToken;

use self::{
    admission::Allowance,
    caller::{Caller, OwnToken},
    locks::LiveThread,
    record::Record,
    spending::Tariff,
    table::{Stored, Table},
};
pub use self::{hosted::HostedAgent, limits::ServiceLimits};
use crate::{
    Budget, Database, Embedder, Error, ErrorKind, McpSessions, Price, Result, User,
    storage::session::{Locks, Session},
};

const DEFAULT_RUNS_PER_USER: usize = 8;
const DEFAULT_AUDIT_PERIOD: Duration = Duration::from_hours(365 * 24);

/// Serves agents to many users, each with threads, a sandbox and memory of their own.
///
/// ```no_run
/// use agent_core::{Agent, AgentService, ApiModel, HostedAgent, Database};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let agent = Agent::builder(ApiModel::new("ollama:qwen3")?).todos();
/// AgentService::new(Database::open("agents.db").await?, berth_client::Client::from_env()?)
///     .agent("default", HostedAgent::new(agent).snapshots(20))
///     .serve(tokio::net::TcpListener::bind("127.0.0.1:7422").await?, std::future::pending())
///     .await?;
/// # Ok(())
/// # }
/// ```
#[must_use]
pub struct AgentService {
    core: Core,
    /// The certificate chain and its key.
    identity: Option<(Vec<u8>, Vec<u8>)>,
    client_ca: Option<Vec<u8>>,
    cors_origins: Vec<String>,
}

/// What all of the service's requests and tasks share. Each module of the service adds the methods for its job.
pub(crate) struct Core {
    store: Database,
    table: Table,
    sandboxes: Client,
    own: OnceCell<OwnToken>,
    agents: BTreeMap<String, HostedAgent>,
    /// The agents that a user's token may choose, if not all.
    user_agents: Option<Vec<String>>,
    /// The address at which tools reach the service.
    url: String,
    /// The prefixes of the routes that hold users' memory, with no slash at the end.
    memory_routes: Vec<String>,
    embedder: Option<Arc<dyn Embedder>>,
    tariff: Tariff,
    audit_period: Duration,
    runs_per_user: usize,
    limits: ServiceLimits,
    bytes_in_flight: Arc<Allowance>,
    streams: Arc<Allowance>,
    /// What each tenant with many rows had stored when it was last counted, and the time until which that
    /// count is used.
    large_tenants: Mutex<HashMap<String, (Stored, Instant)>>,
    mcp_sessions: McpSessions,
    /// For each tenant, the last erasure for which this process has ended its MCP sessions.
    sessions_ended: Mutex<HashMap<String, u64>>,
    /// The id of this process among the replicas. It is never 0, which stands for no replica.
    replica: i32,
    /// The locks that hold across replicas. With SQLite there is one process, and so none.
    locks: Option<Locks>,
    live: Mutex<HashMap<String, Weak<LiveThread>>>,
    closing: CancellationToken,
}

impl AgentService {
    /// `sandboxes` checks callers' tokens and makes their sandboxes. With an admin's token it
    /// serves every tenant, and with a tenant's token that one. Services that share a
    /// Postgres `store` are replicas of each other.
    pub fn new(mut store: Database, sandboxes: Client) -> Self {
        let replica = ((uuid::Uuid::new_v4().as_fields().0 >> 1) as i32).max(1);
        store.replica = Some(replica);
        let limits = ServiceLimits::default();
        let core = Core {
            table: Table(store.clone()),
            store,
            sandboxes,
            own: OnceCell::new(),
            agents: BTreeMap::new(),
            user_agents: None,
            url: String::new(),
            memory_routes: Vec::new(),
            embedder: None,
            tariff: Tariff::default(),
            audit_period: DEFAULT_AUDIT_PERIOD,
            runs_per_user: DEFAULT_RUNS_PER_USER,
            bytes_in_flight: Allowance::of_bytes(&limits),
            streams: Allowance::of_streams(&limits),
            limits,
            large_tenants: Mutex::default(),
            mcp_sessions: McpSessions::new(),
            sessions_ended: Mutex::default(),
            replica,
            locks: None,
            live: Mutex::default(),
            closing: CancellationToken::new(),
        };
        Self { core, identity: None, client_ca: None, cors_origins: Vec::new() }
    }

    /// Offers an agent. A thread that names none gets `default`.
    pub fn agent(mut self, name: impl Into<String>, agent: HostedAgent) -> Self {
        self.core.agents.insert(name.into(), agent);
        self
    }

    /// Lets a user's own token choose only these agents. The application can still give a user a thread of any.
    pub fn user_agents(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.core.user_agents = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Lets pages of this origin, such as `https://chat.example.com`, call the HTTP API.
    pub fn cors_origin(mut self, origin: impl Into<String>) -> Self {
        self.cors_origins.push(origin.into());
        self
    }

    /// The address at which MCP servers reach the service to fetch files. By default it is the listener's, as this
    /// machine sees it.
    pub fn url(mut self, url: impl Into<String>) -> Self {
        self.core.url = url.into().trim_end_matches('/').into();
        self
    }

    /// Lets the application manage each user's files at `prefix`. They are in the service's database, in the
    /// namespace of the tenant's id, the user's name and `prefix` with no slash at its end.
    pub fn memory_route(mut self, prefix: &str) -> Self {
        self.core.memory_routes.push(prefix.trim_end_matches('/').into());
        self.core.memory_routes.sort();
        self.core.memory_routes.dedup();
        self
    }

    /// Keeps the store indexed with this model, and lets the application search memory by meaning.
    pub fn embedder(mut self, embedder: Arc<dyn Embedder>) -> Self {
        self.core.embedder = Some(embedder);
        self
    }

    /// What the tokens of the model `PROVIDER:NAME` cost.
    pub fn price(mut self, model: impl Into<String>, price: Price) -> Self {
        self.core.tariff.prices.insert(model.into(), price);
        self
    }

    /// What each user may spend, unless the application has set another budget for them.
    pub fn budget_per_user(mut self, budget: Budget) -> Self {
        self.core.tariff.per_user = Some(budget);
        self
    }

    /// What each tenant may spend, unless an admin has set another budget for it.
    pub fn budget_per_tenant(mut self, budget: Budget) -> Self {
        self.core.tariff.per_tenant = Some(budget);
        self
    }

    /// How long audit records are kept. The default is a year.
    pub fn delete_audit_after(mut self, period: Duration) -> Self {
        self.core.audit_period = period;
        self
    }

    /// How many threads of one user may run at once, background tasks included. The default is 8.
    pub fn runs_per_user(mut self, count: usize) -> Self {
        self.core.runs_per_user = count;
        self
    }

    /// How much one user and one tenant may store and run, if not the defaults.
    pub fn limits(mut self, limits: ServiceLimits) -> Self {
        self.core.bytes_in_flight = Allowance::of_bytes(&limits);
        self.core.streams = Allowance::of_streams(&limits);
        self.core.limits = limits;
        self
    }

    /// Speaks TLS with this certificate chain and key, as PEM. Without it, listen only on loopback.
    pub fn tls(self, cert: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Self {
        Self { identity: Some((cert.as_ref().into(), key.as_ref().into())), ..self }
    }

    /// Requires of every client a certificate that this CA signed.
    pub fn client_ca(self, pem: impl AsRef<[u8]>) -> Self {
        Self { client_ca: Some(pem.as_ref().into()), ..self }
    }

    /// Finds the mistakes in its settings that [`Self::serve`] would fail with.
    pub async fn check(&self) -> Result<()> {
        http::cors(&self.cors_origins).map(drop)?;
        self.core.check_settings().await
    }

    /// Goes on with the runs that were cut short, and serves until `shutdown` resolves. Runs then
    /// stop where they are, with their commands left running, and go on in another replica or at
    /// the next start. It fails if it loses its session with Postgres; make a new service then.
    pub async fn serve(mut self, listener: TcpListener, shutdown: impl Future<Output = ()>) -> Result<()> {
        let tls = self.pems()?.map(|pems| pems.server_config()).transpose();
        let tls = tls.map_err(|error| Error::config(error.to_string()))?;
        let cors = http::cors(&self.cors_origins)?;
        if self.core.url.is_empty() {
            self.core.url = berth_common::local_url(listener.local_addr().map_err(failed)?, tls.is_some());
        }
        self.core.check_settings().await?;
        let store = &self.core.store;
        let _file_lock = (!store.is_postgres()).then(|| store.hold_file()).transpose()?;
        // A crash can have come between deleting some rows and clearing their text.
        if let Err(error) = store.scrub().await {
            tracing::warn!("cannot clear the text of deleted rows yet: {error}");
        }
        if !store.has_room().await? {
            tracing::warn!(
                "the data folder's disk is nearly full, so no thread can grow until there is room"
            );
        }
        let session = Session::open(store).await?;
        self.core.locks = session.as_ref().map(Session::locks);
        let core = Arc::new(self.core);
        let _close_on_exit = core.closing.clone().drop_guard();
        let session_lost = async {
            match session {
                Some(session) => session.keep(|news| core.handle_notification(news)).await,
                None => std::future::pending().await,
            }
        };

        let serving = transport::serve(core.clone(), listener, tls, cors);
        tokio::select! {
            served = serving => served,
            error = session_lost => Err(error),
            never = core.adopt_orphans() => match never {},
            never = core.sweep_erasures() => match never {},
            never = core.work_through_cleanups() => match never {},
            never = core.keep_index() => match never {},
            never = core.expire_audit() => match never {},
            () = shutdown => Ok(()),
        }
    }

    fn pems(&self) -> Result<Option<Pems>> {
        match (self.identity.clone(), self.client_ca.clone()) {
            (None, None) => Ok(None),
            (None, Some(_)) => Err(Error::config("a CA for clients needs TLS; give a certificate too")),
            (Some((cert, key)), client_ca) => Ok(Some(Pems { cert, key, client_ca })),
        }
    }
}

impl Core {
    async fn check_settings(&self) -> Result<()> {
        for (name, agent) in &self.agents {
            agent.guards().map_err(|error| Error::config(format!("in the agent {name}: {error}")))?;
        }
        for name in self.user_agents.iter().flatten() {
            self.hosted(name)
                .map_err(|error| Error::config(format!("in `user_agents`: {}", error.message())))?;
        }
        self.tariff.check()?;
        if self.embedder.is_some() {
            self.store.check_vectors().await?;
        }
        Ok(())
    }

    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.closing.clone().run_until_cancelled_owned(work));
    }

    fn sandboxes_of(&self, record: &Record) -> berth_client::Result<Client> {
        self.sandboxes.in_tenant_with_id(&record.tenant)
    }
}

impl fmt::Debug for AgentService {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("AgentService")
            .field("agents", &self.core.agents.keys())
            .finish_non_exhaustive()
    }
}

fn failed(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Other, format!("the agent service failed: {cause}"))
}

/// No critical section here leaves its data half changed, so a panic elsewhere need not spread.
fn lock<T>(mutex: &Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// A failure of the service, as its caller gets it.
#[derive(Debug)]
pub(crate) struct ServiceError(pub(crate) tonic::Status);

pub(crate) type ServiceResult<T> = Result<T, ServiceError>;

impl ServiceError {
    fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self(berth_proto::error(reason, message))
    }

    fn invalid(message: impl Into<String>) -> Self {
        Self::new(Reason::InvalidArgument, message)
    }

    pub(crate) fn message(&self) -> &str {
        self.0.message()
    }

    fn has_reason(&self, reason: Reason) -> bool {
        berth_proto::reason_of(&self.0) == Some(reason)
    }

    /// Whether the sandbox service is out of reach for now.
    fn is_outage(&self) -> bool {
        self.has_reason(Reason::Unavailable)
    }
}

impl From<berth_client::Error> for ServiceError {
    fn from(error: berth_client::Error) -> Self {
        Self(error.to_status())
    }
}

impl From<Error> for ServiceError {
    fn from(error: Error) -> Self {
        let reason = match error.kind() {
            ErrorKind::InvalidDecision | ErrorKind::Blocked => Reason::InvalidArgument,
            ErrorKind::StorageFull => Reason::DataFolderFull,
            _ => Reason::Internal,
        };
        Self::new(reason, error.to_string())
    }
}

/// Each request checks the thread's status first, so this is a fault of the service and not of its caller.
impl From<lifecycle::IllegalTransition> for ServiceError {
    fn from(error: lifecycle::IllegalTransition) -> Self {
        Self::new(Reason::Internal, format!("the agent service failed: {error}"))
    }
}

impl From<ServiceError> for tonic::Status {
    fn from(error: ServiceError) -> Self {
        error.0
    }
}

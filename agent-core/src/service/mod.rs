//! The agent service: many users' threads behind one gRPC address.
//!
//! A request only changes a thread's [`Record`], under the thread's lock. What is to happen is
//! written there before it happens, and a task of the service does it. So no client needs to stay,
//! and a restart is no special case: any replica goes on with work whose own replica is gone.

mod admission;
mod api;
mod caller;
mod claims;
mod cleanup;
mod driver;
mod erasure;
mod events;
mod guards;
mod hosted;
mod lifecycle;
mod limits;
mod locks;
mod points;
mod prepare;
mod record;
mod removal;
mod replicas;
mod runs;
mod table;
mod thread_host;
mod threads;
mod upgrade;
mod waking;

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use berth_client::Client;
use berth_proto::{
    limits::CONTENT_BYTES,
    v1::{
        Reason,
        agent_service_server::{AgentServiceServer, SERVICE_NAME},
    },
};
use tokio::{net::TcpListener, sync::OnceCell};
use tokio_util::sync::CancellationToken;
use tonic::transport::{Certificate, Identity, Server, ServerTlsConfig, server::TcpIncoming};

use self::{
    admission::{AdmissionControl, Budget},
    caller::{Caller, OwnToken},
    locks::LiveThread,
    record::Record,
    table::{Stored, Table},
};
pub use self::{hosted::HostedAgent, limits::ServiceLimits};
use crate::{
    Database, Error, ErrorKind, McpSessions, Result, User,
    storage::session::{Locks, Session},
};

const DEFAULT_RUNS_PER_USER: usize = 8;
const PING_AFTER: Duration = Duration::from_secs(30);
const HANDSHAKE_WAIT: Duration = Duration::from_secs(10);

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
    identity: Option<Identity>,
    client_ca: Option<Certificate>,
}

/// What all of the service's requests and tasks share. Each module of the service adds the methods for its job.
pub(crate) struct Core {
    store: Database,
    table: Table,
    sandboxes: Client,
    own: OnceCell<OwnToken>,
    agents: BTreeMap<String, HostedAgent>,
    runs_per_user: usize,
    limits: ServiceLimits,
    bytes_in_flight: Arc<Budget>,
    streams: Arc<Budget>,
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
            runs_per_user: DEFAULT_RUNS_PER_USER,
            bytes_in_flight: Budget::of_bytes(&limits),
            streams: Budget::of_streams(&limits),
            limits,
            large_tenants: Mutex::default(),
            mcp_sessions: McpSessions::new(),
            sessions_ended: Mutex::default(),
            replica,
            locks: None,
            live: Mutex::default(),
            closing: CancellationToken::new(),
        };
        Self { core, identity: None, client_ca: None }
    }

    /// Offers an agent. A thread that names none gets `default`.
    pub fn agent(mut self, name: impl Into<String>, agent: HostedAgent) -> Self {
        self.core.agents.insert(name.into(), agent);
        self
    }

    /// How many threads of one user may run at once, background tasks included. The default is 8.
    pub fn runs_per_user(mut self, count: usize) -> Self {
        self.core.runs_per_user = count;
        self
    }

    /// How much one user and one tenant may store and run, if not the defaults.
    pub fn limits(mut self, limits: ServiceLimits) -> Self {
        self.core.bytes_in_flight = Budget::of_bytes(&limits);
        self.core.streams = Budget::of_streams(&limits);
        self.core.limits = limits;
        self
    }

    /// Speaks TLS with this certificate chain and key, as PEM. Without it, listen only on loopback.
    pub fn tls(self, cert: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Self {
        Self { identity: Some(Identity::from_pem(cert, key)), ..self }
    }

    /// Requires of every client a certificate that this CA signed.
    pub fn client_ca(self, pem: impl AsRef<[u8]>) -> Self {
        Self { client_ca: Some(Certificate::from_pem(pem)), ..self }
    }

    /// Goes on with the runs that were cut short, and serves until `shutdown` resolves. Runs then
    /// stop where they are, with their commands left running, and go on in another replica or at
    /// the next start. It fails if it loses its session with Postgres; make a new service then.
    pub async fn serve(mut self, listener: TcpListener, shutdown: impl Future<Output = ()>) -> Result<()> {
        let server = self.server()?;
        let store = &self.core.store;
        let _file_lock = (!store.is_postgres()).then(|| store.hold_file()).transpose()?;
        for (name, agent) in &self.core.agents {
            agent.guards().map_err(|error| Error::config(format!("in the agent {name}: {error}")))?;
        }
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

        let (health, health_service) = tonic_health::server::health_reporter();
        health.set_service_status(SERVICE_NAME, tonic_health::ServingStatus::Serving).await;
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(berth_proto::AGENT_DESCRIPTOR_SET)
        };
        let serving = server
            .http2_keepalive_interval(Some(PING_AFTER))
            .add_service(health_service)
            .add_service(reflection().build_v1().map_err(failed)?)
            .add_service(reflection().build_v1alpha().map_err(failed)?)
            .add_service(AdmissionControl {
                service: AgentServiceServer::new(api::Api(core.clone()))
                    .max_decoding_message_size(CONTENT_BYTES),
                core: core.clone(),
            })
            .serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true)));
        tokio::select! {
            served = serving => served.map_err(failed),
            error = session_lost => Err(error),
            never = core.adopt_orphans() => match never {},
            never = core.sweep_erasures() => match never {},
            never = core.work_through_cleanups() => match never {},
            () = shutdown => Ok(()),
        }
    }

    fn server(&self) -> Result<Server> {
        let tls = match (self.identity.clone(), self.client_ca.clone()) {
            (None, None) => return Ok(Server::builder()),
            (None, Some(_)) => {
                return Err(Error::config("a CA for clients needs TLS; give a certificate too"));
            }
            (Some(identity), ca) => ca
                .into_iter()
                .fold(ServerTlsConfig::new().identity(identity), ServerTlsConfig::client_ca_root),
        };
        Server::builder().tls_config(tls.timeout(HANDSHAKE_WAIT)).map_err(|cause| {
            Error::config(format!("cannot set up TLS ({cause}); give the certificate's unencrypted key"))
        })
    }
}

impl Core {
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

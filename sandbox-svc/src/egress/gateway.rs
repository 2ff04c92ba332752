//! One running sandbox's way out: it takes connections from the guest, and decides and records each destination.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use berth_proto::v1::Reason;
use futures_util::FutureExt;
use http::StatusCode;
use tokio::{
    sync::{Semaphore, watch},
    time::Instant,
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    Egress, Policy, Traffic,
    audited::AuditedStream,
    dial::DialError,
    proxy::{self, ConnectionPermit},
    relay::spawn_in,
};
use crate::{
    domain::{Destination, Host, Owner, Record},
    link::{Link, Tunnel},
    lock,
    runtime::Stream,
    store::AuditEntry,
};

/// How many connections over the sandbox's cap are accepted at once, only to be told of the cap. Further
/// ones wait in the sandbox.
const REFUSING_AT_ONCE: usize = 8;
const LOOKUPS_AT_ONCE: usize = 4;

/// Keeps a sandbox's gateway running. Dropping the handle cuts the sandbox's connections, and leaves no
/// call open on a guest that is about to be frozen.
pub(crate) struct EgressHandle {
    policy: watch::Sender<Policy>,
    _closes: DropGuard,
}

impl EgressHandle {
    pub(crate) fn open(
        egress: Arc<Egress>,
        record: &Record,
        link: Link,
        policy: Policy,
        connections: u32,
    ) -> Self {
        let policy = watch::Sender::new(policy);
        let scope = CancellationToken::new();
        let gateway = Gateway {
            egress,
            owner: record.owner.clone(),
            sandbox: record.id.clone(),
            link,
            policy: policy.subscribe(),
            connections,
            lookups: Arc::new(Semaphore::new(LOOKUPS_AT_ONCE)),
            allowed: RateLimiter::new(500, Duration::from_millis(20)),
            blocked: RateLimiter::new(100, Duration::from_millis(500)),
        };
        spawn_in(&scope, Arc::new(gateway).accept_connections(scope.clone()));
        Self { policy, _closes: scope.drop_guard() }
    }

    pub(crate) fn set_policy(&self, policy: Policy) {
        self.policy.send_replace(policy);
    }
}

/// Why a request is not passed on, in words for whoever runs in the sandbox.
pub(super) struct ProxyError {
    pub(super) status: StatusCode,
    pub(super) message: String,
}

impl ProxyError {
    pub(super) fn unreachable(destination: &Destination, cause: impl std::fmt::Display) -> Self {
        let message = format!("Berth could not reach {destination}: {cause}.");
        Self { status: StatusCode::BAD_GATEWAY, message }
    }
}

pub(super) struct Gateway {
    pub(super) egress: Arc<Egress>,
    pub(super) owner: Owner,
    sandbox: String,
    link: Link,
    policy: watch::Receiver<Policy>,
    pub(super) connections: u32,
    lookups: Arc<Semaphore>,
    /// Every attempt is recorded, so a sandbox is slowed before it can flood the log.
    allowed: RateLimiter,
    blocked: RateLimiter,
}

impl Gateway {
    async fn accept_connections(self: Arc<Self>, scope: CancellationToken) {
        let under_cap = Arc::new(Semaphore::new(self.connections as usize));
        let over_cap = Arc::new(Semaphore::new(REFUSING_AT_ONCE));
        while let Ok(over_cap_permit) = over_cap.clone().acquire_owned().await {
            match self.link.accept().await {
                Ok((tunnel, destination)) => {
                    let permit = match under_cap.clone().try_acquire_owned() {
                        Ok(permit) => {
                            drop(over_cap_permit);
                            ConnectionPermit::UnderCap { _permit: permit }
                        }
                        Err(_) => ConnectionPermit::OverCap { _permit: over_cap_permit },
                    };
                    let scope = scope.child_token();
                    match self.egress.budget.open_connection(&self.owner, &scope) {
                        Ok(meter) => {
                            proxy::spawn(self.clone(), tunnel.metered(&meter), destination, permit, scope)
                        }
                        Err(refusal) => {
                            let why = refusal.into_rate_limited();
                            self.block(StatusCode::SERVICE_UNAVAILABLE, "the proxy", why.message()).await;
                        }
                    }
                }
                Err(error) if !self.link.is_open() || error.reason() == Reason::Unsupported => {
                    return;
                }
                Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
            }
        }
    }

    pub(super) fn admits(&self, destination: &Destination) -> bool {
        self.policy.borrow().admits(destination)
    }

    /// Tells the guest whether a name is allowed. The name goes to no resolver until a program connects to it.
    pub(super) async fn answer_lookup(&self, name: &str, tunnel: Tunnel) {
        let Some(Host::Name(name)) = Host::parse(name) else { return tunnel.answer_lookup(false).await };
        let policy = self.policy.borrow().clone();
        let is_allowed = policy.admits_name(&name);
        if !is_allowed {
            self.block(StatusCode::FORBIDDEN, &name, &policy.explain()).await;
        }
        tunnel.answer_lookup(is_allowed).await;
    }

    /// Connects to a destination. With `may_turn_back`, a loopback one can be the sandbox's own server.
    pub(super) async fn open(
        &self,
        destination: &Destination,
        may_turn_back: bool,
        scope: &CancellationToken,
    ) -> Result<Box<dyn Stream>, ProxyError> {
        let policy = self.policy.borrow().clone();
        let mut why = policy.explain();
        if policy.admits(destination) {
            self.allowed.wait().await;
            let record = self.egress.audit.begin(self.entry("egress.connect", destination.to_string()));
            let record = record.map_err(|error| ProxyError::unreachable(destination, error.message()))?;
            let mut traffic = Traffic::new(record);
            match self.egress.dialler.dial(destination, &policy, &self.lookups).await {
                Ok(socket) => {
                    return Ok(Box::new(AuditedStream {
                        socket,
                        traffic,
                        forbidden: Some(self.until_forbidden(destination).boxed()),
                    }));
                }
                Err(DialError::Failed(cause)) => {
                    traffic.record.end("failed: unreachable".into(), false);
                    return Err(ProxyError::unreachable(destination, cause));
                }
                Err(DialError::Private) => traffic.record.end("failed: blocked".into(), false),
            }
            why = "its address is a private or reserved one, which the operator has not listed".into();
        }
        // Some tools send requests for the sandbox's own servers to the proxy too.
        if may_turn_back
            && destination.is_loopback()
            && let Ok(tunnel) = self.link.connect(destination.port).await
        {
            let meter = self.egress.budget.open_connection(&self.owner, scope);
            let meter = meter.map_err(|refusal| {
                ProxyError::unreachable(destination, refusal.into_rate_limited().message())
            })?;
            return Ok(Box::new(tunnel.metered(&meter).into_stream(scope.clone(), ())));
        }
        Err(self.block(StatusCode::FORBIDDEN, &destination.to_string(), &why).await)
    }

    fn until_forbidden(&self, destination: &Destination) -> impl Future<Output = ()> + use<> {
        let mut policy = self.policy.clone();
        let destination = destination.clone();
        async move { drop(policy.wait_for(|policy| !policy.admits(&destination)).await) }
    }

    /// Records a refusal, and has the guest add it to the end of the commands that are running.
    pub(super) async fn block(&self, status: StatusCode, what: &str, why: &str) -> ProxyError {
        self.blocked.wait().await;
        if let Ok(mut record) = self.egress.audit.begin(self.entry("egress.blocked", what.into())) {
            record.end(format!("blocked: {why:.300}"), false);
        }
        let message = format!("Berth blocked the connection to {what}: {why}.");
        let error = ProxyError { status, message };
        self.tell_guest(&error).await;
        error
    }

    pub(super) async fn tell_guest(&self, error: &ProxyError) {
        let _ = self.link.tell_blocked(error.message.clone()).await;
    }

    fn entry(&self, action: &str, detail: String) -> AuditEntry {
        let Owner { tenant, key } = self.owner.clone();
        AuditEntry {
            tenant,
            key,
            sandbox: self.sandbox.clone(),
            action: action.into(),
            detail,
            ..AuditEntry::default()
        }
    }
}

/// Lets a burst through at once, and then one for each interval.
struct RateLimiter {
    burst: Duration,
    interval: Duration,
    paid_until: Mutex<Instant>,
}

impl RateLimiter {
    fn new(burst: u32, interval: Duration) -> Self {
        Self { burst: interval * burst, interval, paid_until: Mutex::new(Instant::now()) }
    }

    /// Waits until the rate allows one more. A caller that is cancelled while it waits is not counted.
    async fn wait(&self) {
        loop {
            let excess = {
                let mut paid_until = lock(&self.paid_until);
                let now = Instant::now();
                let excess = paid_until.saturating_duration_since(now + self.burst);
                if excess.is_zero() {
                    *paid_until = now.max(*paid_until) + self.interval;
                    return;
                }
                excess
            };
            tokio::time::sleep(excess).await;
        }
    }
}

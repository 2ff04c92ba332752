//! The audit log, lifecycle events, usage and metrics.

use std::{
    collections::VecDeque,
    time::{Duration, SystemTime},
};

use berth_proto::v1;

use crate::{
    Cause, Client, Result, Sandbox, SandboxInfo, SandboxState, Tenant,
    connection::call,
    retry::Resuming,
    wire::{required_time, system_time, unless_empty},
};

impl Client {
    /// Returns up to `size` audit records, newest first, following the page whose [`AuditPage::next`] is
    /// `token`.
    pub async fn audit(&self, query: &AuditQuery, size: u32, token: Option<&str>) -> Result<AuditPage> {
        let request = v1::ListAuditRequest {
            page_size: size,
            page_token: token.unwrap_or_default().into(),
            ..query.0.clone()
        };
        let reply = call!(self.connection, monitor.list_audit(request))?;
        let records = reply.records.into_iter().map(|record| {
            let v1::AuditRecord { at, tenant, token_id, peer, action, key, id, detail, outcome, ended_at } =
                record;
            let at = required_time(at);
            let ended_at = system_time(ended_at);
            let outcome = unless_empty(outcome);
            AuditRecord { at, tenant, token_id, peer, action, key, id, detail, outcome, ended_at }
        });
        Ok(AuditPage { records: records.collect(), next: unless_empty(reply.next_page_token) })
    }

    /// Follows the changes of sandboxes' states. None that happens after this returns is missed.
    pub async fn events(&self, query: EventQuery) -> Result<SandboxEvents> {
        let replies = Resuming::new();
        let received = VecDeque::new();
        let mut events = SandboxEvents { client: self.clone(), request: query.0, replies, received };
        events.fetch().await?;
        Ok(events)
    }

    /// Returns what the tenant uses, beside its quota.
    pub async fn usage(&self) -> Result<TenantUsage> {
        let reply = call!(self.connection, monitor.get_tenant_usage(v1::GetTenantUsageRequest {}))?;
        let v1::GetTenantUsageResponse {
            tenant,
            sandboxes,
            memory_bytes,
            cpus,
            commands,
            snapshot_bytes,
            disk_bytes,
            totals,
        } = reply;
        let tenant = Tenant::of(tenant)?;
        let totals = Totals::from_wire(totals);
        Ok(TenantUsage {
            tenant,
            sandboxes,
            memory_bytes,
            cpus,
            commands,
            snapshot_bytes,
            disk_bytes,
            totals,
        })
    }

    /// Returns the service's metrics, in the OpenMetrics text format. It needs an admin's token.
    pub async fn metrics(&self) -> Result<String> {
        Ok(call!(self.connection, monitor.get_metrics(v1::GetMetricsRequest {}))?.text)
    }
}

impl Sandbox {
    /// Returns what it uses, without waking it.
    pub async fn usage(&self) -> Result<SandboxUsage> {
        let reply = call!(
            self.connection,
            monitor.get_sandbox_usage(v1::GetSandboxUsageRequest { sandbox: self.reference() })
        )?;
        let v1::GetSandboxUsageResponse { sandbox, memory_bytes, pids, disk_bytes, commands, totals } = reply;
        Ok(SandboxUsage {
            sandbox: SandboxInfo::of(sandbox)?,
            memory_bytes,
            pids,
            disk_bytes,
            commands,
            totals: Totals::from_wire(totals),
        })
    }
}

/// Selects the audit records to list. By default it selects all of the tenant's.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AuditQuery(v1::ListAuditRequest);

impl AuditQuery {
    /// Makes a query that selects all of the tenant's records.
    pub fn new() -> Self {
        Self::default()
    }

    /// Selects the records of every tenant. It needs an admin's token.
    pub fn all_tenants(mut self) -> Self {
        self.0.all_tenants = true;
        self
    }

    /// Selects only one key's.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.0.key = key.into();
        self
    }

    /// Selects only one action, such as "command", or one family, such as "file".
    pub fn action(mut self, action: impl Into<String>) -> Self {
        self.0.action = action.into();
        self
    }

    /// Selects only one token's.
    pub fn token_id(mut self, id: impl Into<String>) -> Self {
        self.0.token_id = id.into();
        self
    }

    /// Selects only those whose detail holds this text.
    pub fn contains(mut self, text: impl Into<String>) -> Self {
        self.0.contains = text.into();
        self
    }

    /// Selects only those begun at or after this.
    pub fn since(mut self, time: SystemTime) -> Self {
        self.0.since = Some(time.into());
        self
    }

    /// Selects only those begun before this.
    pub fn until(mut self, time: SystemTime) -> Self {
        self.0.until = Some(time.into());
        self
    }
}

/// One page of the audit log.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AuditPage {
    /// The records, newest first.
    pub records: Vec<AuditRecord>,
    /// The token for the next page, if there is one.
    pub next: Option<String>,
}

/// Something that a caller did or tried.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AuditRecord {
    /// When it began.
    pub at: SystemTime,
    /// The tenant in which the caller acted.
    pub tenant: String,
    /// The caller's token.
    pub token_id: String,
    /// The caller's address and port.
    pub peer: String,
    /// The kind of action, such as "command" or "file.write".
    pub action: String,
    /// The sandbox's key, or empty.
    pub key: String,
    /// The id of the process, snapshot or token, or empty.
    pub id: String,
    /// The command's text, the path or the like, with secrets masked.
    pub detail: String,
    /// How it ended, such as "ok" or "exited 0". It is `None` while the action runs.
    pub outcome: Option<String>,
    /// When it ended.
    pub ended_at: Option<SystemTime>,
}

/// Selects the events to follow. By default it selects the tenant's, from now on.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct EventQuery(v1::WatchEventsRequest);

impl EventQuery {
    /// Makes a query that selects the tenant's events from now on.
    pub fn new() -> Self {
        Self::default()
    }

    /// Selects the events of every tenant. It needs an admin's token.
    pub fn all_tenants(mut self) -> Self {
        self.0.all_tenants = true;
        self
    }

    /// Selects only one key's.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.0.key = key.into();
        self
    }

    /// Begins with the stored events from this time on.
    pub fn since(mut self, time: SystemTime) -> Self {
        self.0.since = Some(time.into());
        self
    }

    /// Gives the stored events, and waits for no new ones.
    pub fn stored_only(mut self) -> Self {
        self.0.stored_only = true;
        self
    }
}

/// A sandbox entered a state.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SandboxEvent {
    /// When the state changed.
    pub at: SystemTime,
    /// The sandbox's tenant.
    pub tenant: String,
    /// Its key.
    pub key: String,
    /// Its id.
    pub sandbox_id: String,
    /// The new state.
    pub state: SandboxState,
    /// Why the state changed.
    pub cause: Cause,
}

/// A stream of events in order. None is missed or repeated after a dropped connection or a restart.
#[derive(Debug)]
pub struct SandboxEvents {
    client: Client,
    /// This request asks for whatever has not arrived yet.
    request: v1::WatchEventsRequest,
    replies: Resuming<v1::WatchEventsResponse>,
    received: VecDeque<v1::SandboxEvent>,
}

impl SandboxEvents {
    /// Returns the next event. `None` comes only after the last of [`EventQuery::stored_only`].
    pub async fn next(&mut self) -> Result<Option<SandboxEvent>> {
        while self.received.is_empty() && self.fetch().await? {}
        Ok(self.received.pop_front().map(|event| {
            let state = SandboxState::from_wire(event.state());
            let cause = Cause::from_wire(event.cause());
            SandboxEvent {
                at: required_time(event.at),
                tenant: event.tenant,
                key: event.key,
                sandbox_id: event.sandbox_id,
                state,
                cause,
            }
        }))
    }

    /// Receives one more reply, and returns false at the end of the stream.
    async fn fetch(&mut self) -> Result<bool> {
        let connection = &self.client.connection;
        let request = &self.request;
        let open = || async { connection.once(connection.monitor().watch_events(request.clone())).await };
        let Some(reply) = self.replies.next(connection, request.stored_only, open).await? else {
            return Ok(false);
        };
        self.request.cursor = reply.cursor;
        self.received.extend(reply.events);
        Ok(true)
    }
}

/// What has been used so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// Time spent running, without pauses.
    pub running_time: Duration,
    /// Processor time.
    pub cpu_time: Duration,
    /// Commands that ran and have ended.
    pub commands: u64,
}

impl Totals {
    fn from_wire(totals: Option<v1::Totals>) -> Self {
        let v1::Totals { running_time, cpu_time, commands } = totals.unwrap_or_default();
        let duration = |time: Option<prost_types::Duration>| {
            time.and_then(|time| time.try_into().ok()).unwrap_or_default()
        };
        Self { running_time: duration(running_time), cpu_time: duration(cpu_time), commands }
    }
}

/// What a sandbox uses: live if it is running, and otherwise from when it last was.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SandboxUsage {
    /// The sandbox, with its limits.
    pub sandbox: SandboxInfo,
    /// Memory, without the file cache that the kernel can take back.
    pub memory_bytes: u64,
    /// The number of processes and threads.
    pub pids: u32,
    /// What counts toward the disk limit.
    pub disk_bytes: u64,
    /// Commands running now.
    pub commands: u32,
    /// What the sandbox has used since it was made.
    pub totals: Totals,
}

/// What a tenant uses.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TenantUsage {
    /// The tenant, with its quota.
    pub tenant: Tenant,
    /// Sandboxes in any state.
    pub sandboxes: u64,
    /// The memory limits of its running and paused sandboxes.
    pub memory_bytes: u64,
    /// The processor limits of its running and paused sandboxes.
    pub cpus: f64,
    /// Commands running now.
    pub commands: u64,
    /// The total size of its snapshots.
    pub snapshot_bytes: u64,
    /// The total size of its sandboxes' files, as last measured.
    pub disk_bytes: u64,
    /// What the tenant has used since it was made, including destroyed sandboxes.
    pub totals: Totals,
}

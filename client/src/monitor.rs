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
    wire::{certain_time, system_time, unless_empty},
};

impl Client {
    /// Up to `size` audit records, newest first, following the page whose [`AuditPage::next`] is `token`.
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
            let (at, ended_at, outcome) = (certain_time(at), system_time(ended_at), unless_empty(outcome));
            AuditRecord { at, tenant, token_id, peer, action, key, id, detail, outcome, ended_at }
        });
        Ok(AuditPage { records: records.collect(), next: unless_empty(reply.next_page_token) })
    }

    /// Follows the changes of sandboxes' states. None that happens after this returns is missed.
    pub async fn events(&self, query: EventQuery) -> Result<SandboxEvents> {
        let (replies, received) = (Resuming::new(), VecDeque::new());
        let mut events = SandboxEvents { client: self.clone(), request: query.0, replies, received };
        events.fetch().await?;
        Ok(events)
    }

    /// What the tenant uses, beside its quota.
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
        let (tenant, totals) = (Tenant::of(tenant)?, Totals::from_wire(totals));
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

    /// For an admin: the service's metrics, in the OpenMetrics text format.
    pub async fn metrics(&self) -> Result<String> {
        Ok(call!(self.connection, monitor.get_metrics(v1::GetMetricsRequest {}))?.text)
    }
}

impl Sandbox {
    /// What it uses, without waking it.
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

/// Which audit records to list. By default, all of the tenant's.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AuditQuery(v1::ListAuditRequest);

impl AuditQuery {
    /// Starts from the default.
    pub fn new() -> Self {
        Self::default()
    }

    /// For an admin: every tenant's.
    pub fn all_tenants(mut self) -> Self {
        self.0.all_tenants = true;
        self
    }

    /// Only one key's.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.0.key = key.into();
        self
    }

    /// Only one action, such as "command", or one family, such as "file".
    pub fn action(mut self, action: impl Into<String>) -> Self {
        self.0.action = action.into();
        self
    }

    /// Only one token's.
    pub fn token_id(mut self, id: impl Into<String>) -> Self {
        self.0.token_id = id.into();
        self
    }

    /// Only those whose detail holds this text.
    pub fn contains(mut self, text: impl Into<String>) -> Self {
        self.0.contains = text.into();
        self
    }

    /// Only those begun at or after this.
    pub fn since(mut self, time: SystemTime) -> Self {
        self.0.since = Some(time.into());
        self
    }

    /// Only those begun before this.
    pub fn until(mut self, time: SystemTime) -> Self {
        self.0.until = Some(time.into());
        self
    }
}

/// One page of the audit log.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AuditPage {
    /// Newest first.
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
    /// The tenant acted in.
    pub tenant: String,
    /// The caller's token.
    pub token_id: String,
    /// The caller's address and port.
    pub peer: String,
    /// Such as "command" or "file.write".
    pub action: String,
    /// The sandbox's key, or empty.
    pub key: String,
    /// The id of the process, snapshot or token, or empty.
    pub id: String,
    /// The command's text, the path or the like, with secrets masked.
    pub detail: String,
    /// Such as "ok" or "exited 0". `None` while it runs.
    pub outcome: Option<String>,
    /// When it ended.
    pub ended_at: Option<SystemTime>,
}

/// Which events to follow. By default, the tenant's from now on.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct EventQuery(v1::WatchEventsRequest);

impl EventQuery {
    /// Starts from the default.
    pub fn new() -> Self {
        Self::default()
    }

    /// For an admin: every tenant's.
    pub fn all_tenants(mut self) -> Self {
        self.0.all_tenants = true;
        self
    }

    /// Only one key's.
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
    /// When.
    pub at: SystemTime,
    /// The sandbox's tenant.
    pub tenant: String,
    /// Its key.
    pub key: String,
    /// Its id.
    pub sandbox_id: String,
    /// The new state.
    pub state: SandboxState,
    /// Why.
    pub cause: Cause,
}

/// Events in order, with none missed or repeated across a cut or a restart.
#[derive(Debug)]
pub struct SandboxEvents {
    client: Client,
    /// Asks for whatever has not arrived yet.
    request: v1::WatchEventsRequest,
    replies: Resuming<v1::WatchEventsResponse>,
    received: VecDeque<v1::SandboxEvent>,
}

impl SandboxEvents {
    /// The next event. `None` comes only after the last of [`EventQuery::stored_only`].
    pub async fn next(&mut self) -> Result<Option<SandboxEvent>> {
        while self.received.is_empty() && self.fetch().await? {}
        Ok(self.received.pop_front().map(|event| {
            let (state, cause) = (SandboxState::from_wire(event.state()), Cause::from_wire(event.cause()));
            SandboxEvent {
                at: certain_time(event.at),
                tenant: event.tenant,
                key: event.key,
                sandbox_id: event.sandbox_id,
                state,
                cause,
            }
        }))
    }

    /// False at the end.
    async fn fetch(&mut self) -> Result<bool> {
        let (connection, request) = (&self.client.connection, &self.request);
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
    /// With its limits.
    pub sandbox: SandboxInfo,
    /// Memory, without the file cache that the kernel can take back.
    pub memory_bytes: u64,
    /// Processes and threads.
    pub pids: u32,
    /// What counts toward the disk limit.
    pub disk_bytes: u64,
    /// Commands running now.
    pub commands: u32,
    /// Since it was made.
    pub totals: Totals,
}

/// What a tenant uses.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TenantUsage {
    /// With its quota.
    pub tenant: Tenant,
    /// Sandboxes in any state.
    pub sandboxes: u64,
    /// The memory limits of its running and paused sandboxes.
    pub memory_bytes: u64,
    /// Their processor limits.
    pub cpus: f64,
    /// Commands running now.
    pub commands: u64,
    /// Its snapshots together.
    pub snapshot_bytes: u64,
    /// Its sandboxes' files together, as last measured.
    pub disk_bytes: u64,
    /// Since it was made, destroyed sandboxes included.
    pub totals: Totals,
}

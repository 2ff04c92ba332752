//! `berth.v1.MonitorService`.

use std::time::{Duration, SystemTime};

use berth_proto::v1::{*, monitor_service_server::MonitorService};
use futures_util::{StreamExt, stream};
use tokio::sync::watch;
use tonic::{Request, Response, Status};

use super::{Api, Reply, call::Call, page::{Page, bad_token}};
use crate::{domain::{State, validate}, lifecycle::Sandboxes, link::{GUEST_PATIENCE, Replies}, store::{AuditEntry, AuditFilter, EventFilter}};

#[tonic::async_trait]
impl MonitorService for Api {
    async fn list_audit(&self, request: Request<ListAuditRequest>) -> Reply<ListAuditResponse> {
        let (call, request) = self.begin(request)?;
        call.need(Role::Tenant, "read the audit log")?;
        let page = Page::new(request.page_size, &request.page_token)?;
        let before =
            if page.after.is_empty() { i64::MAX } else { page.after.parse().map_err(|_| bad_token())? };
        let (tenant, since) = call.history(request.all_tenants, validate::time("since", request.since)?)?;
        let until = validate::time("until", request.until)?.map_or(i64::MAX, AuditEntry::micros);
        validate::pattern(&request.contains)?;
        let filter = AuditFilter {
            tenant,
            key: request.key,
            action: request.action,
            token: request.token_id,
            contains: request.contains,
            at: AuditEntry::micros(since)..until.min(before),
        };
        self.audit.flush_all().await?;
        let found = call.sandboxes.store.search_audit(&filter, page.to_fetch()).await?;
        let describe =
            |entry: &AuditEntry| describe_audit(entry, call.sandboxes.access.name_of(&entry.tenant));
        let (records, next_page_token) = page.cut(&found, |entry| entry.at.to_string(), describe);
        Ok(Response::new(ListAuditResponse { records, next_page_token }))
    }

    type WatchEventsStream = Replies<WatchEventsResponse>;

    async fn watch_events(&self, request: Request<WatchEventsRequest>) -> Reply<Self::WatchEventsStream> {
        let (call, request) = self.begin(request)?;
        let since = validate::time("since", request.since)?;
        let (sandboxes, changes) = (call.sandboxes.clone(), call.sandboxes.store.subscribe());
        let latest = sandboxes.store.latest_event().await?;
        let cursor = match (request.cursor.as_str(), since) {
            ("", None) if !request.stored_only => latest,
            ("", _) => 0,
            (cursor, _) => cursor.parse().ok().filter(|&cursor| cursor <= latest).ok_or_else(|| {
                validate::invalid(
                    "`cursor` is not one that this service's database gave; leave it empty, and set `since`",
                )
            })?,
        };
        let (tenant, since) = call.history(request.all_tenants, since)?;
        let filter = EventFilter {
            tenant,
            key: Some(call.key_filter(request.key)?).filter(|key| !key.is_empty()),
            since,
        };
        // The call is let go of here, so that a watcher does not hold up a drain.
        let watcher =
            Watcher { sandboxes, changes, filter, cursor, stored_only: request.stored_only, is_first: true };
        Ok(Response::new(stream::try_unfold(watcher, Watcher::next).boxed()))
    }

    async fn get_sandbox_usage(
        &self,
        request: Request<GetSandboxUsageRequest>,
    ) -> Reply<GetSandboxUsageResponse> {
        let (call, request) = self.begin(request)?;
        let (target, store) = (call.target(request.sandbox)?, &call.sandboxes.store);
        let record = call.sandboxes.get(&target).await?;
        let mut commands = 0;
        if record.state == State::Running
            && let Some(link) = call.sandboxes.link_to_running(&target).await
            && let Ok(look) = link.look(true, GUEST_PATIENCE / 6).await
        {
            store.note_usage(&record, &look).await?;
            commands = look.commands;
        }
        self.audit.flush_all().await?;
        let usage = store.sandbox_usage(&record.id).await?;
        Ok(Response::new(GetSandboxUsageResponse {
            sandbox: Some(call.describe(&record)),
            commands,
            ..usage
        }))
    }

    async fn get_tenant_usage(
        &self,
        request: Request<GetTenantUsageRequest>,
    ) -> Reply<GetTenantUsageResponse> {
        let (call, _) = self.begin(request)?;
        call.need(Role::Tenant, "read its tenant's usage")?;
        self.audit.flush_all().await?;
        let usage = call.sandboxes.store.tenant_usage(&call.tenant.id).await?;
        let (tenant, commands) = (
            Some(call.tenant.describe()),
            call.tenant.commands() + self.commands.elsewhere(&call.tenant, None).await?.0,
        );
        Ok(Response::new(GetTenantUsageResponse { tenant, commands, ..usage }))
    }

    async fn get_metrics(&self, request: Request<GetMetricsRequest>) -> Reply<GetMetricsResponse> {
        let (call, _) = self.begin(request)?;
        call.need(Role::Admin, "read the metrics")?;
        Ok(Response::new(GetMetricsResponse { text: self.metrics().await? }))
    }
}

impl Call {
    /// Whose past the call reads, and from when. Where the id is a name, an earlier tenant may have had it.
    fn history(
        &self,
        all_tenants: bool,
        since: Option<SystemTime>,
    ) -> Result<(Option<String>, SystemTime), Status> {
        let since = since.unwrap_or(SystemTime::UNIX_EPOCH);
        if all_tenants {
            return self.need(Role::Admin, "read about other tenants").map(|()| (None, since));
        }
        Ok((Some(self.tenant.id.clone()), since.max(self.tenant.created_at)))
    }
}

struct Watcher {
    sandboxes: std::sync::Arc<Sandboxes>,
    changes: watch::Receiver<()>,
    filter: EventFilter,
    cursor: i64,
    stored_only: bool,
    is_first: bool,
}

impl Watcher {
    async fn next(mut self) -> Result<Option<(WatchEventsResponse, Self)>, Status> {
        loop {
            self.changes.mark_unchanged();
            let mut events;
            (events, self.cursor) = self.sandboxes.store.events(&self.filter, self.cursor).await?;
            for event in &mut events {
                event.tenant = self.sandboxes.access.name_of(&event.tenant);
            }
            if std::mem::take(&mut self.is_first) || !events.is_empty() {
                return Ok(Some((WatchEventsResponse { events, cursor: self.cursor.to_string() }, self)));
            }
            if self.stored_only {
                return Ok(None);
            }
            let changed = self.sandboxes.closing.run_until_cancelled(self.changes.changed()).await;
            changed.ok_or_else(super::shutting_down)?.map_err(|_| super::shutting_down())?;
        }
    }
}

fn describe_audit(entry: &AuditEntry, tenant: String) -> AuditRecord {
    let time = |micros: i64| (SystemTime::UNIX_EPOCH + Duration::from_micros(micros.max(0) as u64)).into();
    let AuditEntry { at, token, peer, action, key, id, detail, outcome, ended_at, .. } = entry.clone();
    let (at, ended_at, outcome) = (Some(time(at)), ended_at.map(time), outcome.unwrap_or_default());
    AuditRecord { at, tenant, token_id: token, peer, action, key, id, detail, outcome, ended_at }
}

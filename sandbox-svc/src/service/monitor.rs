//! Calls that read the audit log, events, usage and metrics.

use std::time::{Duration, SystemTime};

use berth_proto::v1::*;
use futures_util::{StreamExt, stream};
use tokio::sync::watch;

use super::{
    CallResult, Service,
    call::Call,
    page::{Page, bad_token},
};
use crate::{
    domain::{CallError, State, validate},
    link::{GUEST_TIMEOUT, Replies},
    store::{AuditEntry, AuditFilter, EventFilter},
};

impl Call {
    pub(crate) async fn list_audit(self, request: ListAuditRequest) -> CallResult<ListAuditResponse> {
        self.require_role(Role::Tenant, "read the audit log")?;
        let page = Page::new(request.page_size, &request.page_token)?;
        let before =
            if page.after.is_empty() { i64::MAX } else { page.after.parse().map_err(|_| bad_token())? };
        let (tenant, since) =
            self.history_scope(request.all_tenants, validate::time("since", request.since)?)?;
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
        self.service.audit.flush_all().await?;
        let found = self.service.store.search_audit(&filter, page.to_fetch()).await?;
        let describe = |entry: &AuditEntry| describe_audit(entry, self.service.access.name_of(&entry.tenant));
        let (records, next_page_token) = page.cut(&found, |entry| entry.at.to_string(), describe);
        Ok(ListAuditResponse { records, next_page_token })
    }

    pub(crate) async fn watch_events(
        self,
        request: WatchEventsRequest,
    ) -> CallResult<Replies<WatchEventsResponse>> {
        let since = validate::time("since", request.since)?;
        let service = self.service.clone();
        let changes = self.service.store.subscribe();
        let latest = service.store.latest_event().await?;
        let cursor = match (request.cursor.as_str(), since) {
            ("", None) if !request.stored_only => latest,
            ("", _) => 0,
            (cursor, _) => cursor.parse().ok().filter(|&cursor| cursor <= latest).ok_or_else(|| {
                validate::invalid(
                    "`cursor` is not one that this service's database gave; leave it empty, and set `since`",
                )
            })?,
        };
        let (tenant, since) = self.history_scope(request.all_tenants, since)?;
        let filter = EventFilter {
            tenant,
            key: Some(self.key_filter(request.key)?).filter(|key| !key.is_empty()),
            since,
        };
        // The watcher does not hold the call, so that it does not delay a drain.
        let watcher =
            Watcher { service, changes, filter, cursor, stored_only: request.stored_only, is_first: true };
        Ok(stream::try_unfold(watcher, Watcher::next).boxed())
    }

    pub(crate) async fn get_sandbox_usage(
        self,
        request: GetSandboxUsageRequest,
    ) -> CallResult<GetSandboxUsageResponse> {
        let target = self.target(request.sandbox)?;
        let store = &self.service.store;
        let record = self.service.sandboxes.get(&target).await?;
        let mut commands = 0;
        if record.state == State::Running
            && let Some(link) = self.service.sandboxes.link_to_running(&target).await
            && let Ok(reading) = link.read_usage(true, GUEST_TIMEOUT / 6).await
        {
            store.note_usage(&record, &reading).await?;
            commands = reading.commands;
        }
        self.service.audit.flush_all().await?;
        let usage = store.sandbox_usage(&record.id).await?;
        Ok(GetSandboxUsageResponse { sandbox: Some(self.describe(&record)), commands, ..usage })
    }

    pub(crate) async fn get_tenant_usage(self) -> CallResult<GetTenantUsageResponse> {
        self.require_role(Role::Tenant, "read its tenant's usage")?;
        self.service.audit.flush_all().await?;
        let usage = self.service.store.tenant_usage(&self.tenant.id).await?;
        let tenant = Some(self.tenant.describe());
        let here = self.tenant.commands();
        let (elsewhere, _) = self.service.commands.elsewhere(&self.tenant, None).await?;
        let commands = here + elsewhere;
        Ok(GetTenantUsageResponse { tenant, commands, ..usage })
    }

    pub(crate) async fn get_metrics(self) -> CallResult<GetMetricsResponse> {
        self.require_role(Role::Admin, "read the metrics")?;
        Ok(GetMetricsResponse { text: self.service.metrics_text().await? })
    }
}

impl Call {
    /// Returns the tenant whose history the call may read, or `None` for all, and the time from which it
    /// may. A tenant reads nothing from before its creation, since an id that is a name may have belonged
    /// to an earlier tenant.
    fn history_scope(
        &self,
        all_tenants: bool,
        since: Option<SystemTime>,
    ) -> Result<(Option<String>, SystemTime), CallError> {
        let since = since.unwrap_or(SystemTime::UNIX_EPOCH);
        if all_tenants {
            self.require_role(Role::Admin, "read about other tenants")?;
            return Ok((None, since));
        }
        Ok((Some(self.tenant.id.clone()), since.max(self.tenant.created_at)))
    }
}

/// The state of one stream of events.
struct Watcher {
    service: std::sync::Arc<Service>,
    changes: watch::Receiver<()>,
    filter: EventFilter,
    cursor: i64,
    stored_only: bool,
    is_first: bool,
}

impl Watcher {
    async fn next(mut self) -> Result<Option<(WatchEventsResponse, Self)>, CallError> {
        loop {
            self.changes.mark_unchanged();
            let (mut events, cursor) = self.service.store.events(&self.filter, self.cursor).await?;
            self.cursor = cursor;
            for event in &mut events {
                event.tenant = self.service.access.name_of(&event.tenant);
            }
            if std::mem::take(&mut self.is_first) || !events.is_empty() {
                return Ok(Some((WatchEventsResponse { events, cursor: self.cursor.to_string() }, self)));
            }
            if self.stored_only {
                return Ok(None);
            }
            let changed = self.service.tasks.closing().run_until_cancelled(self.changes.changed()).await;
            if !matches!(changed, Some(Ok(()))) {
                return Err(CallError::shutting_down());
            }
        }
    }
}

fn describe_audit(entry: &AuditEntry, tenant: String) -> AuditRecord {
    let time = |micros: i64| (SystemTime::UNIX_EPOCH + Duration::from_micros(micros.max(0) as u64)).into();
    let AuditEntry { at, token, peer, action, key, id, detail, outcome, ended_at, .. } = entry.clone();
    let at = Some(time(at));
    let ended_at = ended_at.map(time);
    let outcome = outcome.unwrap_or_default();
    AuditRecord { at, tenant, token_id: token, peer, action, key, id, detail, outcome, ended_at }
}

//! Erasing the tenants and users that the sandbox service has erased.
//!
//! That service keeps a list of erasures for good, and this one keeps its place in the list for each
//! tenant. A tenant's calls wait until its erasures are finished, so whatever is found under an erased
//! user's name is from before the erasure. Nothing is ever erased because it is merely unknown there.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use berth_client::Erasure;
use futures_util::future::join_all;
use serde_json::json;
use tracing::{info, warn};

use super::{
    Core, ServiceResult, User,
    cleanup::{Cleanup, Job},
    lifecycle::Transition,
    lock,
    points::BRANCH_PREFIX,
    table::Cursor,
};

const SWEEP_EVERY: Duration = Duration::from_secs(2);
/// A run on a replica that dies reports no end, so the wait for it looks again this often.
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(1);

impl Core {
    /// Finishes the tenant's erasures up to `latest`, and returns the sequence number that it has reached.
    pub(super) async fn catch_up(self: &Arc<Self>, tenant: &str, latest: u64) -> ServiceResult<u64> {
        let cursor = self.table.cursor(tenant).await?;
        let is_finished = cursor.finished >= latest.max(cursor.begun);
        // A tenant that this process has not met before has no sessions here.
        let ended = *lock(&self.sessions_ended).entry(tenant.into()).or_insert(cursor.finished);
        if is_finished && ended >= cursor.finished {
            return Ok(cursor.finished);
        }
        let core = self.clone();
        let tenant = tenant.to_owned();
        self.detached(async move {
            let _guard = core.lock_named(&json!(["erasures", tenant]).to_string()).await?;
            let finished = core.apply_erasures(&tenant, latest).await?;
            core.end_sessions(&tenant, finished).await?;
            Ok(finished)
        })
        .await
    }

    /// Ends the MCP sessions of erased users. Only one replica erases their data, but every replica must end
    /// its own sessions.
    async fn end_sessions(&self, tenant: &str, finished: u64) -> ServiceResult<()> {
        let ended = lock(&self.sessions_ended).get(tenant).copied().unwrap_or(finished);
        if ended < finished {
            let mut erasures = self.erasures_of(tenant, ended).await?;
            erasures.retain(|erasure| erasure.sequence <= finished);
            let is_erased = |user: &User| {
                user.tenant_id == tenant && erasures.iter().any(|erasure| erasure.covers(&user.name))
            };
            self.mcp_sessions.end(is_erased).await;
            lock(&self.sessions_ended).insert(tenant.into(), finished);
        }
        Ok(())
    }

    /// Like [`Self::catch_up`], for work that has no caller whose token tells of the latest erasure. It fails
    /// while the sandbox service is out of reach.
    pub(super) async fn catch_up_in_background(self: &Arc<Self>, tenant: &str) -> ServiceResult<()> {
        let erasures = self.erasures_of(tenant, self.erased_up_to(tenant).await?).await?;
        self.catch_up(tenant, erasures.last().map_or(0, |last| last.sequence)).await.map(drop)
    }

    /// Returns the sequence number up to which all of the tenant's erasures are finished.
    pub(super) async fn erased_up_to(&self, tenant: &str) -> ServiceResult<u64> {
        let swept = self.table.cursor(&self.sweep_scope().await?).await?.finished;
        Ok(self.table.cursor(tenant).await?.finished.max(swept))
    }

    /// Names the cursor of the sweep. A tenant's token lists fewer erasures than an admin's, so each has its
    /// own place in the list.
    async fn sweep_scope(&self) -> ServiceResult<String> {
        Ok(json!(["sweep", self.own_token().await?.only_tenant]).to_string())
    }

    pub(super) async fn erasures_of(
        &self,
        tenant: &str,
        mut after: u64,
    ) -> berth_client::Result<Vec<Erasure>> {
        let mut found = Vec::new();
        loop {
            let page = self.sandboxes.erasures(after).await?;
            let Some(last) = page.last() else { return Ok(found) };
            after = last.sequence;
            found.extend(page.into_iter().filter(|erasure| erasure.tenant_id == tenant));
        }
    }

    async fn apply_erasures(self: &Arc<Self>, tenant: &str, latest: u64) -> ServiceResult<u64> {
        let cursor = self.table.cursor(tenant).await?;
        let latest = latest.max(cursor.begun);
        if cursor.finished >= latest {
            return Ok(cursor.finished);
        }
        let erasures = self.erasures_of(tenant, self.erased_up_to(tenant).await?).await?;
        let latest = latest.max(erasures.last().map_or(0, |last| last.sequence));

        let no_new_threads = self.lock_new_threads(tenant).await?;
        self.table.set_cursor(tenant, Cursor { begun: latest, ..cursor }).await?;
        drop(no_new_threads);

        if erasures.iter().any(Erasure::is_whole_tenant) {
            self.erase(tenant, None).await?;
        } else {
            for user in self.table.users(tenant).await? {
                if erasures.iter().any(|erasure| erasure.covers(&user)) {
                    self.erase(tenant, Some(&user)).await?;
                }
            }
        }
        self.store.scrub().await?;
        self.table.set_cursor(tenant, Cursor { begun: latest, finished: latest }).await?;
        info!(tenant, "finished the erasures up to number {latest}");
        Ok(latest)
    }

    /// Erases one user, or with `None` the whole tenant. It is safe to repeat.
    async fn erase(self: &Arc<Self>, tenant: &str, user: Option<&str>) -> ServiceResult<()> {
        // A run can start a task until it has stopped, so the threads are listed until there are none.
        loop {
            let threads = self.table.some_threads(tenant, user).await?;
            if threads.is_empty() {
                break;
            }
            let erasing = threads.iter().map(|id| self.erase_thread(id, user.is_some()));
            join_all(erasing).await.into_iter().collect::<ServiceResult<()>>()?;
        }
        if let Some(user) = user {
            for cleanup in self.table.cleanups_of(tenant, user).await? {
                let erasing = cleanup.job.sandbox_key().and_then(|key| erase_branch(tenant, key));
                self.table.add_cleanups(erasing.as_slice()).await?;
            }
        }
        self.table.drop_cleanups(tenant, user).await?;
        self.table.erase_accounts(tenant, user).await?;
        let owner: Vec<_> = [tenant].into_iter().chain(user).collect();
        self.store.remove_namespaces(&owner).await?;
        lock(&self.large_tenants).remove(tenant);
        Ok(())
    }

    /// Stops a thread and deletes it. Set `erases_branch` when one user is erased: the sandbox service knows
    /// which sandboxes are a tenant's, but not which branches are a user's.
    async fn erase_thread(self: &Arc<Self>, id: &str, erases_branch: bool) -> ServiceResult<()> {
        loop {
            let mut locked = self.lock_thread_after_removal(id).await?;
            if !locked.exists() {
                return Ok(());
            }
            if !locked.record.lifecycle.is_hidden() {
                let key = locked.record.sandbox_key.as_deref().filter(|_| erases_branch);
                let erasing = key.and_then(|key| erase_branch(&locked.record.tenant, key));
                locked.record.apply(Transition::Erase)?;
                locked.commit_with(&[], erasing.as_slice()).await?;
                lock(&locked.live.abort).cancel();
                continue;
            }
            let live = locked.live.clone();
            let mut changes = live.changed.subscribe();
            drop(locked);
            let _ = tokio::time::timeout(LOOK_AGAIN_AFTER, changes.changed()).await;
        }
    }

    /// Looks for erasures of tenants that make no calls.
    pub(super) async fn sweep_erasures(self: &Arc<Self>) -> Infallible {
        let mut after = None;
        let mut has_warned = false;
        loop {
            let mut swept = self.sweep(&mut after).await;
            if swept.is_err() {
                swept = self.erase_own_tenant_if_removed().await.and(swept);
            }
            if let Err(error) = &swept
                && !has_warned
            {
                warn!("cannot look for erased tenants and users: {}", error.message());
            }
            has_warned = swept.is_err();
            tokio::time::sleep(SWEEP_EVERY).await;
        }
    }

    /// Finishes the erasures that are new in the list. `after` is this replica's place in the list, which
    /// starts from the stored one.
    async fn sweep(self: &Arc<Self>, after: &mut Option<u64>) -> ServiceResult<()> {
        let scope = self.sweep_scope().await?;
        let stored = self.table.cursor(&scope).await?.finished;
        loop {
            let page = self.sandboxes.erasures(*after.get_or_insert(stored)).await?;
            let Some(last) = page.last().map(|last| last.sequence) else { return Ok(()) };
            let latest: BTreeMap<_, _> = page.iter().map(|each| (&each.tenant_id, each.sequence)).collect();
            for (tenant, sequence) in latest {
                self.catch_up(tenant, sequence).await?;
            }
            self.table.set_cursor(&scope, Cursor { begun: last, finished: last }).await?;
            *after = Some(last);
        }
    }

    /// If the service has a tenant's token, the removal of that tenant also ends its right to read the list.
    async fn erase_own_tenant_if_removed(self: &Arc<Self>) -> ServiceResult<()> {
        if let Err(error) = self.sandboxes.identify().await
            && let Some(tenant) = error.removed_tenant_id()
        {
            self.erase(tenant, None).await?;
            self.mcp_sessions.end(|user| user.tenant_id == tenant).await;
            self.store.scrub().await?;
        }
        Ok(())
    }
}

/// Makes the cleanup for `key`, if that is a branch's. The cleanup belongs to no user, so that the user's
/// name is not kept while it waits.
fn erase_branch(tenant: &str, key: &str) -> Option<Cleanup> {
    key.starts_with(BRANCH_PREFIX).then(|| Cleanup::of_tenant(tenant, Job::EraseBranch { key: key.into() }))
}

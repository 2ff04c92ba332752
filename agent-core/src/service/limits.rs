//! How much one user and one tenant may store and run.

use std::time::{Duration, Instant};

use berth_proto::v1::Reason;
use serde_json::json;

use super::{
    Caller, Core, Record, ServiceError, ServiceResult, lock,
    locks::NamedLock,
    table::{Size, Stored},
};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
/// A tenant's total is counted again at each call up to this many rows. A larger one is kept for a
/// second for each such number, so that counting it does not hold up other tenants.
const ROWS_COUNTED_AT_ONCE: u64 = 10_000;

/// The limits of an [`AgentService`](crate::AgentService). A refusal names the field that caused it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServiceLimits {
    /// The threads of one user, background tasks included.
    pub threads_per_user: u64,
    /// The threads of one tenant.
    pub threads_per_tenant: u64,
    /// The threads of one tenant that run at once.
    pub runs_per_tenant: u64,
    /// The events of one thread.
    pub events_per_thread: u64,
    /// The checkpoints, events and queued prompts of one thread.
    pub bytes_per_thread: u64,
    /// One user's threads and memory. By default it is a tenth of the SQLite file's disk, from 1 to 10 GiB.
    pub bytes_per_user: Option<u64>,
    /// One tenant's threads and memory. By default it is half of that disk, from 2 GiB to 1 TiB.
    pub bytes_per_tenant: Option<u64>,
    /// One namespace of the store, such as one user's `store` route.
    pub bytes_per_store: u64,
    /// The open event streams of one user's tokens, on each replica.
    pub streams_per_user: u64,
    /// The open event streams of one tenant, on each replica.
    pub streams_per_tenant: u64,
    /// The requests and replies of one user's tokens that each replica holds at once.
    pub bytes_in_flight_per_user: u64,
    /// The requests and replies of one tenant that each replica holds at once.
    pub bytes_in_flight_per_tenant: u64,
}

impl Default for ServiceLimits {
    fn default() -> Self {
        Self {
            threads_per_user: 10_000,
            threads_per_tenant: 1_000_000,
            runs_per_tenant: 1000,
            events_per_thread: 5_000_000,
            bytes_per_thread: 512 * MIB,
            bytes_per_user: None,
            bytes_per_tenant: None,
            bytes_per_store: 256 * MIB,
            streams_per_user: 128,
            streams_per_tenant: 2048,
            bytes_in_flight_per_user: 128 * MIB,
            bytes_in_flight_per_tenant: 512 * MIB,
        }
    }
}

/// Words a refusal. It says what happened, what the caller can do, and which setting the operator can raise.
pub(super) fn over_limit(problem: &str, remedy: &str, setting: &str) -> String {
    format!("{problem}; {remedy}, or have the operator raise `{setting}` in [serve.limits]")
}

/// Refuses once `used` has reached `most`.
fn check(used: u64, most: u64, owner: &str, unit: &str, remedy: &str, setting: &str) -> ServiceResult<()> {
    if used < most {
        return Ok(());
    }
    let problem = format!("the {owner} has reached its limit of {most} {unit}");
    Err(ServiceError::new(Reason::QuotaExceeded, over_limit(&problem, remedy, setting)))
}

impl Core {
    /// Checks the limits that also stop a run that is under way.
    pub(super) async fn check_size(&self, size: Size) -> ServiceResult<()> {
        if !self.store.has_room().await? {
            let message = "the disk of the agent service's data folder is nearly full; delete threads, or have \
                the operator free some room";
            return Err(ServiceError::new(Reason::DataFolderFull, message));
        }
        let remedy = "go on in a branch of it or in a new thread";
        check(size.events, self.limits.events_per_thread, "thread", "events", remedy, "events_per_thread")?;
        check(size.bytes, self.limits.bytes_per_thread, "thread", "bytes", remedy, "bytes_per_thread")
    }

    /// Checks the limits for a call that adds to a thread.
    pub(super) async fn check_growth(&self, record: &Record) -> ServiceResult<()> {
        self.check_size(self.table.size(&record.id).await?).await?;
        self.check_bytes(&record.tenant, &record.user).await.map(drop)
    }

    /// Checks the limits on bytes, and returns what the user and the tenant have stored.
    pub(super) async fn check_bytes(&self, tenant: &str, user: &str) -> ServiceResult<(Stored, Stored)> {
        let disk = self.store.disk_bytes().unwrap_or(u64::MAX);
        let user_bytes = self.limits.bytes_per_user.unwrap_or((disk / 10).clamp(GIB, 10 * GIB));
        let tenant_bytes = self.limits.bytes_per_tenant.unwrap_or((disk / 2).clamp(2 * GIB, 1024 * GIB));
        let remedy = "delete some threads";
        let user = self.table.stored(tenant, Some(user)).await?;
        check(user.bytes, user_bytes, "user", "bytes", remedy, "bytes_per_user")?;
        let tenant = self.tenant_total(tenant).await?;
        check(tenant.bytes, tenant_bytes, "tenant", "bytes", remedy, "bytes_per_tenant")?;
        Ok((user, tenant))
    }

    async fn tenant_total(&self, tenant: &str) -> ServiceResult<Stored> {
        if let Some((total, until)) = lock(&self.large_tenants).get(tenant)
            && *until > Instant::now()
        {
            return Ok(*total);
        }
        let total = self.table.stored(tenant, None).await?;
        let seconds = (total.threads + total.files) / ROWS_COUNTED_AT_ONCE;
        if seconds > 0 {
            let until = Instant::now() + Duration::from_secs(seconds);
            lock(&self.large_tenants).insert(tenant.into(), (total, until));
        }
        Ok(total)
    }

    /// Whoever has this lock is the only one who adds a thread to the tenant.
    pub(super) async fn lock_new_threads(&self, tenant: &str) -> ServiceResult<NamedLock> {
        self.lock_named(&json!(["room", tenant]).to_string()).await
    }

    /// Checks the limits for a new thread. Keep the returned lock until its record is stored.
    pub(super) async fn check_room(&self, caller: &Caller, record: &Record) -> ServiceResult<NamedLock> {
        self.check_size(Size::default()).await?;
        let guard = self.lock_new_threads(&record.tenant).await?;
        // An erasure that began after the caller's token was checked might miss this thread.
        if self.table.cursor(&record.tenant).await?.begun > caller.last_erasure {
            return Err(ServiceError::new(
                Reason::Unavailable,
                "some of the tenant's data is being erased; try again",
            ));
        }
        let (user, tenant) = self.check_bytes(&record.tenant, &record.user).await?;
        let limits = &self.limits;
        let remedy = "delete some";
        check(user.threads, limits.threads_per_user, "user", "threads", remedy, "threads_per_user")?;
        check(tenant.threads, limits.threads_per_tenant, "tenant", "threads", remedy, "threads_per_tenant")?;
        Ok(guard)
    }
}

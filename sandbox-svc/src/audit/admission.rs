//! Decides whether the audit log has room for another action. Records are never dropped to make
//! room, since a caller could then push its own past out of the log.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use berth_proto::v1::Reason;
use bytesize::ByteSize;

use crate::{
    Config,
    domain::CallError,
    host::Pressure,
    lock,
    reserve::Reserve,
    store::{AuditEntry, Store, StoreError},
};

/// When the log has no room, a token may still do essential actions, but only one in each such interval,
/// so that their records take little.
const THROTTLED_INTERVAL: Duration = Duration::from_millis(100);
/// A throttled token may get this far ahead of its rate, which is 500 calls.
const THROTTLED_BURST: Duration = Duration::from_secs(50);
/// Measuring a large log is slow, so the pause after a measurement is at least this many times as long as
/// the measurement.
const REST_FACTOR: u32 = 50;

/// What a quota applies to: a tenant's id, and one of its keys or `None` for the whole tenant.
type QuotaScope = (String, Option<String>);

pub(crate) struct Admission {
    /// The reserve on the data folder's disk. A throwaway service has none.
    reserve: Option<Arc<Reserve>>,
    per_tenant: u64,
    per_key: u64,
    measure_every: Duration,
    /// The tenants and keys that were over their quota when the log was last measured.
    over_quota: Mutex<HashSet<QuotaScope>>,
    /// For each throttled token, the time by which its calls so far would have been made at the allowed
    /// rate.
    paid_until: Mutex<HashMap<String, Instant>>,
}

/// Whether the action must work on a full disk: it saves data, frees room, ends something or takes away a right.
pub(super) fn is_essential(action: &str) -> bool {
    matches!(
        action,
        "backup.database"
            | "backup.files"
            | "context.delete"
            | "context.restart"
            | "file.delete"
            | "preview.revoke"
            | "process.cancel"
            | "process.signal"
            | "sandbox.allow"
            | "sandbox.destroy"
            | "sandbox.pause"
            | "sandbox.stop"
            | "secret.delete"
            | "snapshot.delete"
            | "snapshot.export"
            | "tenant.delete"
            | "tenant.quota"
            | "token.expire"
            | "token.revoke"
            | "user.erase"
    )
}

impl Admission {
    pub(crate) fn new(config: &Config, reserve: Option<Arc<Reserve>>) -> Self {
        Self {
            reserve,
            per_tenant: config.quota.audit.unwrap_or(u64::MAX),
            per_key: config.quota.audit_per_key.unwrap_or(u64::MAX),
            measure_every: config.reconcile_every,
            over_quota: Mutex::default(),
            paid_until: Mutex::default(),
        }
    }

    pub(super) fn admit(&self, entry: &AuditEntry) -> Result<(), CallError> {
        let action = entry.action.as_str();
        let level = match action {
            "sandbox.create" | "sandbox.fork" => Pressure::NoGrowth,
            _ => Pressure::Full,
        };
        let has_room = self.reserve.as_ref().map_or(Ok(()), |reserve| reserve.check(level));
        match has_room.and_then(|()| self.check_quota(entry)) {
            Err(shortage) if is_essential(action) => self.throttle(&entry.token, &shortage)?,
            verdict => return verdict,
        }
        if let Some(reserve) = &self.reserve {
            reserve.make_room(matches!(action, "tenant.delete" | "user.erase"));
        }
        Ok(())
    }

    fn check_quota(&self, entry: &AuditEntry) -> Result<(), CallError> {
        let over_quota = lock(&self.over_quota);
        let is_over = |key| over_quota.contains(&(entry.tenant.clone(), key));
        let (scope, limit, setting) = if is_over(Some(entry.key.clone())) {
            ("this key", self.per_key, "quota.audit_per_key")
        } else if is_over(None) {
            ("this tenant", self.per_tenant, "quota.audit")
        } else {
            return Ok(());
        };
        let remedy = "ask the operator to raise it, or to shorten `audit.delete_after`";
        let cause = format!("{scope} is at its quota of {} of audit records (`{setting}`)", ByteSize(limit));
        Err(CallError::new(Reason::QuotaExceeded, format!("{cause}; {remedy}")))
    }

    fn throttle(&self, token: &str, shortage: &CallError) -> Result<(), CallError> {
        let now = Instant::now();
        let mut paid_until = lock(&self.paid_until);
        let paid_until = paid_until.entry(token.into()).or_insert(now);
        if *paid_until > now + THROTTLED_BURST {
            let message =
                format!("this token's calls are slowed to ten a second, because {}", shortage.message());
            return Err(CallError::with_retry(Reason::RateLimited, message, Some(THROTTLED_INTERVAL)));
        }
        *paid_until = now.max(*paid_until) + THROTTLED_INTERVAL;
        Ok(())
    }

    /// Measures the log at intervals, to find who is over quota. It never returns.
    pub(super) async fn keep_measuring(&self, store: &Store) {
        loop {
            let began = Instant::now();
            lock(&self.paid_until).retain(|_, until| *until > began);
            match self.find_over_quota(store).await {
                Ok(found) => *lock(&self.over_quota) = found.into_iter().collect(),
                Err(cause) => tracing::warn!("cannot measure the audit log: {cause}"),
            }
            tokio::time::sleep(self.measure_every.max(began.elapsed() * REST_FACTOR)).await;
        }
    }

    async fn find_over_quota(&self, store: &Store) -> Result<Vec<QuotaScope>, StoreError> {
        let mut found = Vec::new();
        let lowest = self.per_key.min(self.per_tenant);
        // The log's total size is cheap to learn, and usually rules out every tenant.
        if store.audit_bytes_at_most().await? < lowest {
            return Ok(found);
        }
        for (tenant, bytes) in store.audit_bytes_by_tenant(lowest).await? {
            if bytes as u64 >= self.per_tenant {
                found.push((tenant.clone(), None));
            }
            let keys = store.keys_with_audit_bytes(&tenant, self.per_key).await?;
            found.extend(keys.into_iter().map(|key| (tenant.clone(), Some(key))));
        }
        Ok(found)
    }
}

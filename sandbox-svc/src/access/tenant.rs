//! One tenant's quota, and the parts of it that are counted in memory: commands and calls.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

use berth_proto::v1::{self, Quota, Reason};
use tokio::sync::Semaphore;

use crate::{config, domain::CallError, lock, store::StoredTenant};

const FIELDS: [&str; 6] =
    ["sandboxes", "memory_bytes", "cpus", "commands", "snapshot_bytes", "requests_per_second"];
/// The largest amount in a quota. Whole numbers up to this one are exact as `f64`.
const LARGEST: f64 = (1_u64 << 53) as f64;

pub(crate) struct Tenant {
    /// The id under which all of the tenant's data is stored. It is never reused.
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) created_at: SystemTime,
    /// Limits how many of the tenant's starts may be in the host's queue at once.
    pub(crate) starts: Semaphore,
    state: Mutex<State>,
}

struct State {
    stored: StoredTenant,
    quota: Quota,
    commands: u64,
    bucket: LeakyBucket,
}

/// One running command's share of the quota.
pub(crate) struct CommandPermit(Arc<Tenant>);

impl Drop for CommandPermit {
    fn drop(&mut self) {
        lock(&self.0.state).commands -= 1;
    }
}

impl Tenant {
    pub(super) fn new(stored: StoredTenant, defaults: &config::Quota, starts_at_once: usize) -> Self {
        let StoredTenant { id, name, created_at, .. } = stored.clone();
        let quota = effective_quota(&stored, defaults);
        let bucket = LeakyBucket { spent: 0.0, at: Instant::now() };
        let state = State { stored, quota, commands: 0, bucket };
        Self { id, name, created_at, starts: Semaphore::new(starts_at_once), state: Mutex::new(state) }
    }

    pub(super) fn list_storage(&self) -> StoredTenant {
        lock(&self.state).stored.clone()
    }

    pub(super) fn replace(&self, stored: StoredTenant, defaults: &config::Quota) {
        let mut state = lock(&self.state);
        state.quota = effective_quota(&stored, defaults);
        state.stored = stored;
    }

    pub(crate) fn last_erasure(&self) -> u64 {
        lock(&self.state).stored.last_erasure
    }

    pub(crate) fn quota(&self) -> Quota {
        lock(&self.state).quota
    }

    pub(crate) fn describe(&self) -> v1::Tenant {
        v1::Tenant {
            id: self.id.clone(),
            name: self.name.clone(),
            quota: Some(self.quota()),
            created_at: Some(self.created_at.into()),
        }
    }

    pub(crate) fn commands(&self) -> u64 {
        lock(&self.state).commands
    }

    /// Counts a new command against the quota. `elsewhere` is how many run through other replicas.
    /// `fallback` is the limit of a tenant with no quota.
    pub(crate) fn admit_command(
        self: &Arc<Self>,
        elsewhere: u64,
        fallback: u64,
    ) -> Result<CommandPermit, CallError> {
        let mut state = lock(&self.state);
        let most = state.quota.commands.unwrap_or(fallback);
        if state.commands + elsewhere >= most {
            let message = format!(
                "tenant {} is at its quota of {most} commands at once (`quota.commands`); wait for one to end, or cancel one",
                self.name
            );
            return Err(CallError::with_retry(Reason::QuotaExceeded, message, Some(Duration::from_secs(1))));
        }
        state.commands += 1;
        Ok(CommandPermit(self.clone()))
    }

    /// Counts a command that was running before the service started. It is admitted even over the quota.
    pub(crate) fn readmit_command(self: &Arc<Self>) -> CommandPermit {
        lock(&self.state).commands += 1;
        CommandPermit(self.clone())
    }

    pub(super) fn admit_call(&self) -> Result<(), CallError> {
        let mut state = lock(&self.state);
        let Some(rate) = state.quota.requests_per_second else { return Ok(()) };
        if rate == 0.0 {
            let message =
                format!("tenant {} may make no calls; ask the operator to raise its request rate", self.name);
            return Err(CallError::new(Reason::QuotaExceeded, message));
        }
        state.bucket.take(rate, Instant::now()).map_err(|wait| self.too_fast(rate, wait))
    }

    pub(super) fn too_fast(&self, rate: f64, wait: Duration) -> CallError {
        let message = format!(
            "tenant {} is over its {rate} calls a second (`quota.requests_per_second`); try again in {} ms",
            self.name,
            wait.as_millis() + 1
        );
        CallError::with_retry(Reason::RateLimited, message, Some(wait))
    }
}

/// A rate limiter that has room for one second's calls, and drains at the allowed rate.
struct LeakyBucket {
    spent: f64,
    at: Instant,
}

impl LeakyBucket {
    /// Counts one call. If there is no room, the error says how long it is until there will be.
    fn take(&mut self, rate: f64, now: Instant) -> Result<(), Duration> {
        let size = rate.max(1.0);
        let drained = (now - self.at).as_secs_f64() * rate;
        self.spent = (self.spent.min(size) - drained).max(0.0);
        self.at = now;
        let excess = self.spent + 1.0 - size;
        if excess > 0.0 {
            return Err(Duration::from_secs_f64((excess / rate).min(3600.0)));
        }
        self.spent += 1.0;
        Ok(())
    }
}

/// The tenant's own quota, with the config's defaults for the fields that it does not set.
fn effective_quota(stored: &StoredTenant, defaults: &config::Quota) -> Quota {
    let amount = |index: usize, default| stored.quota.get(FIELDS[index]).copied().unwrap_or(default);
    let count =
        |index, default: Option<u64>| amount(index, default.map(|n| n as f64)).map(|n| n.min(LARGEST) as u64);
    Quota {
        sandboxes: count(0, defaults.sandboxes),
        memory_bytes: count(1, defaults.memory),
        cpus: amount(2, defaults.cpus),
        commands: count(3, defaults.commands),
        snapshot_bytes: count(4, defaults.snapshots),
        requests_per_second: amount(5, defaults.requests_per_second),
    }
}

#[derive(Debug)]
pub(crate) struct QuotaChange {
    set: Vec<(String, Option<f64>)>,
    reset: Vec<String>,
}

impl QuotaChange {
    pub(crate) fn new(quota: Quota, unlimited: Vec<String>, reset: Vec<String>) -> Result<Self, CallError> {
        if let Some(name) = unlimited.iter().chain(&reset).find(|name| !FIELDS.contains(&name.as_str())) {
            let message = format!("a quota has no field {name:?}; choose from: {}", FIELDS.join(", "));
            return Err(CallError::new(Reason::InvalidArgument, message));
        }
        let count = |count: Option<u64>| count.map(|count| count as f64);
        let Quota { sandboxes, memory_bytes, cpus, commands, snapshot_bytes, requests_per_second } = quota;
        let amounts = [
            count(sandboxes),
            count(memory_bytes),
            cpus,
            count(commands),
            count(snapshot_bytes),
            requests_per_second,
        ];
        let mut set: Vec<_> = unlimited.into_iter().map(|name| (name, None)).collect();
        for (name, amount) in FIELDS.into_iter().zip(amounts) {
            let Some(amount) = amount else { continue };
            if !(0.0..=LARGEST).contains(&amount) {
                return Err(CallError::new(
                    Reason::InvalidArgument,
                    format!("`{name}` cannot be {amount}; use 0 or more, or name it as unlimited"),
                ));
            }
            set.push((name.into(), Some(amount)));
        }
        Ok(Self { set, reset })
    }

    pub(super) fn applied_to(self, mut stored: StoredTenant) -> StoredTenant {
        stored.quota.retain(|name, _| !self.reset.contains(name));
        stored.quota.extend(self.set);
        stored
    }
}

impl std::fmt::Display for QuotaChange {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let set = self.set.iter().map(|(name, amount)| match amount {
            Some(amount) => format!("{name}={amount}"),
            None => format!("{name}=unlimited"),
        });
        let all: Vec<_> = self.reset.iter().map(|name| format!("{name}=default")).chain(set).collect();
        out.write_str(&all.join(" "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_admits_one_second_at_once_and_then_the_rate() {
        let start = Instant::now();
        let mut bucket = LeakyBucket { spent: 0.0, at: start };
        let mut admitted = |millis| {
            (0..100).filter(|_| bucket.take(8.0, start + Duration::from_millis(millis)).is_ok()).count()
        };
        assert_eq!([0, 100, 125, 625, 60_000].map(&mut admitted), [8, 0, 1, 4, 8]);
        assert_eq!(bucket.take(8.0, start + Duration::from_secs(60)), Err(Duration::from_millis(125)));
    }
}

//! Making room for a sandbox, and taking fair turns at the engine.

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, SystemTime},
};

use berth_proto::v1::{Quota, Reason};
use bytesize::ByteSize;
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use super::{
    Sandboxes,
    driver::{Driver, Request, raced},
    slot::Slot,
};
use crate::clock;
use crate::{
    access::Tenant,
    domain::{CallError, Limits, Owner, Record},
    host::{Disk, Pressure},
    lock,
    replicas::Message,
    store::{Resource, Room, Saved, Shortage},
};

/// How idle a sandbox must be to make way for a tenant that has fewer.
const FAIR_SHARE_IDLE: Duration = Duration::from_secs(1);
const EVICT_TIMEOUT: Duration = Duration::from_mins(1);
/// Their fingerprints must fit in one message between replicas, which Postgres keeps under 8,000 bytes.
const MOST_ASKED_ELSEWHERE: usize = 500;
const RETRY_HINT: Duration = Duration::from_secs(5);

pub(super) struct Queue {
    starts: Semaphore,
    /// How many sandboxes are making room, which the pool must then leave to them.
    wanting: AtomicUsize,
}

impl Queue {
    pub(super) fn new(starts_at_once: usize) -> Self {
        Self { starts: Semaphore::new(starts_at_once), wanting: AtomicUsize::new(0) }
    }

    /// A tenant has only so many places in the queue, so another's start waits behind those alone.
    pub(super) async fn start_permit<'a>(&'a self, tenant: Option<&'a Tenant>) -> impl Send + use<'a> {
        let place = match tenant {
            Some(tenant) => tenant.starts.acquire().await.ok(),
            None => None,
        };
        (place, self.starts.acquire().await.ok())
    }

    pub(super) fn is_wanting(&self) -> bool {
        self.wanting.load(Ordering::Relaxed) > 0
    }
}

struct Wanting<'a>(&'a Queue);

impl<'a> Wanting<'a> {
    fn new(queue: &'a Queue) -> Self {
        queue.wanting.fetch_add(1, Ordering::Relaxed);
        Self(queue)
    }
}

impl Drop for Wanting<'_> {
    fn drop(&mut self) {
        self.0.wanting.fetch_sub(1, Ordering::Relaxed);
    }
}

/// The fingerprints of the sandboxes that have been asked to make way.
#[derive(Default)]
struct Asked {
    here: HashSet<u32>,
    elsewhere: HashSet<u32>,
}

impl Driver {
    /// Saves a record that holds more room than before, if that fits or can be made to.
    pub(super) async fn admit(&mut self, record: Record) -> Result<Record, CallError> {
        let (shared, record) = (self.shared.clone(), self.signed(record));
        let tenant = shared.access.tenant(&self.owner.tenant)?;
        if self.record.is_none() {
            shared.check_storage()?;
        }
        // So that no two drivers can be waiting for each other to stop.
        self.slot.set_evictable(None);
        let (mut asked, mut wanting) = (Asked::default(), None);
        loop {
            let room = Room { quota: shared.quota_of(&tenant), capacity: &shared.config.capacity };
            let shortage = match shared.store.save(self.record.as_ref(), &record, Some(&room)).await? {
                Saved::Done(saved) => return Ok(self.note_saved(*saved).await),
                Saved::Raced => return Err(raced()),
                Saved::Short(shortage) => shortage,
            };
            wanting.get_or_insert_with(|| Wanting::new(&shared.queue));
            let may_pass = may_pass(shortage, record.details.limits);
            if !may_pass || !shared.make_room(&tenant.id, shortage.of_host, &mut asked).await {
                return Err(refusal(&tenant.name, shortage, may_pass));
            }
        }
    }
}

impl Sandboxes {
    /// While there are other tenants, one with no quota of memory must leave part of the host to them.
    fn quota_of(&self, tenant: &Tenant) -> Quota {
        let quota = tenant.quota();
        let share = self.config.capacity.memory_share.filter(|_| self.access.tenants("", 2).len() > 1);
        Quota { memory_bytes: quota.memory_bytes.or(share), ..quota }
    }

    /// Disk limits are not reservations, so the last of the engine's disk is left to the sandboxes
    /// that exist.
    fn check_storage(&self) -> Result<(), CallError> {
        let disk = self.runtime.storage_folder().and_then(|folder| Disk::of(&folder));
        let Some(disk) = disk.filter(|disk| disk.pressure() >= Pressure::NoGrowth) else { return Ok(()) };
        let message = format!(
            "the disk of the sandboxes' files (Docker's `data-root`) has {} free, and the service keeps {} in reserve; remove sandboxes, or ask the operator for more room",
            ByteSize(disk.free),
            ByteSize(disk.threshold(Pressure::NoGrowth)),
        );
        Err(CallError::new(Reason::HostFull, message))
    }

    /// False if nothing is left to try.
    async fn make_room(self: &Arc<Self>, tenant: &str, on_host: bool, asked: &mut Asked) -> bool {
        if on_host && self.shrink_pool().await {
            return true;
        }
        let mut victim = self.reserve_victim(tenant, on_host, &asked.here);
        let asked = if victim.is_some() { &mut asked.here } else { &mut asked.elsewhere };
        if victim.is_none() && asked.len() < MOST_ASKED_ELSEWHERE {
            let question = Message::Victim { tenant: tenant.into(), on_host, asked: asked.clone() };
            victim = self.replicas.ask::<(Owner, Duration)>(question).await.into_iter().flatten().next();
        }
        let Some((victim, idle)) = victim else { return false };
        // Its driver may be waiting for a replica that is itself waiting to evict.
        let _ =
            tokio::time::timeout(EVICT_TIMEOUT, self.ask(&victim, |reply| Request::Evict(idle, reply))).await;
        asked.insert(fingerprint(&victim))
    }

    fn reserve_victim(&self, tenant: &str, on_host: bool, asked: &HashSet<u32>) -> Option<(Owner, Duration)> {
        let slots = lock(&self.slots);
        let (victim, idle) = self.victim_among(&slots, tenant, on_host, asked)?;
        // So that others who want room choose another. Its driver's next step undoes this.
        slots[&victim].set_evictable(None);
        Some((victim, idle))
    }

    /// For another replica, which may not take the offer.
    pub(crate) fn victim(
        &self,
        tenant: &str,
        on_host: bool,
        asked: &HashSet<u32>,
    ) -> Option<(Owner, Duration)> {
        self.victim_among(&lock(&self.slots), tenant, on_host, asked)
    }

    /// One of those that this replica keeps, and how long it must have been idle.
    fn victim_among(
        &self,
        slots: &HashMap<Owner, Arc<Slot>>,
        tenant: &str,
        on_host: bool,
        asked: &HashSet<u32>,
    ) -> Option<(Owner, Duration)> {
        let awake = slots.iter().filter_map(|(owner, slot)| Some((owner, slot.evictable()?)));
        let awake: Vec<_> = awake.filter(|(owner, _)| on_host || owner.tenant == tenant).collect();
        let (victim, idle) = choose(&awake, tenant, self.config.capacity.evict_after?, asked)?;
        Some((victim.clone(), idle))
    }
}

/// Short, since a message between replicas is. A clash only spares a sandbox.
fn fingerprint(owner: &Owner) -> u32 {
    let digest = Sha256::digest(format!("{} {}", owner.tenant, owner.key));
    u32::from_le_bytes([digest[0], digest[1], digest[2], digest[3]])
}

/// The longest idle of those that may go, and how long it must have been idle.
fn choose<'a>(
    awake: &[(&'a Owner, SystemTime)],
    tenant: &str,
    evict_after: Duration,
    asked: &HashSet<u32>,
) -> Option<(&'a Owner, Duration)> {
    let mut counts = HashMap::from([(tenant, 0)]);
    awake.iter().for_each(|(owner, _)| *counts.entry(owner.tenant.as_str()).or_default() += 1);
    let candidates = awake.iter().filter(|(owner, _)| !asked.contains(&fingerprint(owner))).filter_map(
        |&(owner, since)| {
            let has_more = counts[owner.tenant.as_str()] > counts[tenant] + 1;
            let needed = if has_more { evict_after.min(FAIR_SHARE_IDLE) } else { evict_after };
            (since + needed <= clock::now()).then_some((since, owner, needed))
        },
    );
    candidates.min_by_key(|&(since, ..)| since).map(|(_, owner, needed)| (owner, needed))
}

/// Whether stopping other sandboxes could help.
fn may_pass(shortage: Shortage, wanted: Limits) -> bool {
    match shortage.resource {
        Resource::Sandboxes(most) => shortage.of_host && most > 0,
        Resource::Memory(most) => wanted.memory <= most,
        Resource::Cpus(most) => wanted.cpus <= most,
    }
}

fn refusal(tenant: &str, shortage: Shortage, may_pass: bool) -> CallError {
    let (limit, setting) = match shortage.resource {
        Resource::Sandboxes(most) => (format!("{most} sandboxes"), "sandboxes"),
        Resource::Memory(most) => (format!("{} of memory", ByteSize(most)), "memory"),
        Resource::Cpus(most) => (format!("{most} cores"), "cpus"),
    };
    let remedy = match (may_pass, shortage.resource) {
        (true, _) => format!("stop a sandbox, or try again in {} s", RETRY_HINT.as_secs()),
        (false, Resource::Sandboxes(_)) => "remove a sandbox, or ask the operator for more".into(),
        (false, _) => {
            "this sandbox alone needs more, so lower its limits, or ask the operator for more".into()
        }
    };
    let (reason, cause) = if shortage.of_host {
        (Reason::HostFull, format!("the host is full, at its capacity of {limit} (`capacity.{setting}`)"))
    } else {
        (
            Reason::QuotaExceeded,
            format!("tenant {tenant} would pass its quota of {limit} (`quota.{setting}`)"),
        )
    };
    CallError::with_retry(reason, format!("{cause}; {remedy}"), may_pass.then_some(RETRY_HINT))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_idle_goes_and_a_crowding_tenant_goes_sooner() {
        let owner = |tenant: &str, key: &str| Owner { tenant: tenant.into(), key: key.into() };
        let owners = [owner("big", "a"), owner("big", "b"), owner("big", "c"), owner("small", "d")];
        let chosen = |idle: [u64; 4], tenant| {
            let awake: Vec<_> =
                owners.iter().zip(idle.map(|secs| SystemTime::now() - Duration::from_secs(secs))).collect();
            choose(&awake, tenant, Duration::from_secs(600), &HashSet::new())
                .map(|(owner, _)| owner.key.as_str())
        };
        assert_eq!(chosen([700, 900, 0, 800], "big"), Some("b"));
        assert_eq!(chosen([5, 9, 0, 50], "big"), None);
        assert_eq!(chosen([5, 9, 0, 50], "small"), Some("b"));
        assert_eq!(chosen([5, 9, 0, 50], "new"), Some("b"));

        let awake = [(&owners[0], SystemTime::UNIX_EPOCH), (&owners[1], SystemTime::now())];
        let second = choose(&awake, "big", Duration::ZERO, &HashSet::from([fingerprint(&owners[0])]));
        assert_eq!(second.unwrap().0.key, "b");
    }
}

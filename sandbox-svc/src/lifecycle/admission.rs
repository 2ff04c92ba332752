//! Admission: finding room for a sandbox, and queueing fairly for starts.
//!
//! Room is a share of the tenant's quota and of the host's capacity. When there is too little, the driver
//! that needs it first shrinks the warm pool, and then evicts idle sandboxes by asking their drivers to
//! stop them. The sandbox that is chosen for eviction is called the victim.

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
    lock,
    replicas::Message,
    store::{Resource, Room, Saved, Shortage},
};

/// How long a sandbox must have been idle to be evicted for a tenant that has fewer sandboxes awake.
const FAIR_SHARE_IDLE: Duration = Duration::from_secs(1);
const EVICT_TIMEOUT: Duration = Duration::from_mins(1);
/// How many victims are tried on other replicas. Their fingerprints must fit in one message between
/// replicas, which Postgres keeps under 8,000 bytes.
const MOST_TRIED_ELSEWHERE: usize = 500;
const RETRY_HINT: Duration = Duration::from_secs(5);

/// Limits how many units the runtime starts at once.
pub(super) struct StartQueue {
    starts: Semaphore,
    /// How many sandboxes are waiting for room. While any is, the pool must not take room that comes free.
    waiting_for_room: AtomicUsize,
}

impl StartQueue {
    pub(super) fn new(starts_at_once: usize) -> Self {
        Self { starts: Semaphore::new(starts_at_once), waiting_for_room: AtomicUsize::new(0) }
    }

    /// Waits for permission to start a unit. Each tenant may have only a few starts in the shared queue, so
    /// a burst from one tenant delays another's start by no more than those few.
    pub(super) async fn start_permit<'a>(&'a self, tenant: Option<&'a Tenant>) -> impl Send + use<'a> {
        let tenant_permit = match tenant {
            Some(tenant) => tenant.starts.acquire().await.ok(),
            None => None,
        };
        (tenant_permit, self.starts.acquire().await.ok())
    }

    pub(super) fn is_room_awaited(&self) -> bool {
        self.waiting_for_room.load(Ordering::Relaxed) > 0
    }
}

/// Counts one sandbox as waiting for room, until it is dropped.
struct WaitingForRoom<'a>(&'a StartQueue);

impl<'a> WaitingForRoom<'a> {
    fn new(queue: &'a StartQueue) -> Self {
        queue.waiting_for_room.fetch_add(1, Ordering::Relaxed);
        Self(queue)
    }
}

impl Drop for WaitingForRoom<'_> {
    fn drop(&mut self) {
        self.0.waiting_for_room.fetch_sub(1, Ordering::Relaxed);
    }
}

/// The fingerprints of the victims that one admission has tried, on this replica and on the others.
#[derive(Default)]
struct TriedVictims {
    here: HashSet<u32>,
    elsewhere: HashSet<u32>,
}

impl Driver {
    /// Saves a record that holds more room than before. If it does not fit, this tries to free room first.
    pub(super) async fn admit(&mut self, record: Record) -> Result<Record, CallError> {
        let sandboxes = self.sandboxes.clone();
        let record = self.prepare_to_save(record);
        let tenant = sandboxes.access.tenant(&self.owner.tenant)?;
        if self.record.is_none() {
            sandboxes.check_room_for_copies()?;
        }
        // A sandbox that waits for room is never a victim, so no two drivers can wait for each other to
        // stop.
        self.slot.set_evictable(None);
        let mut tried = TriedVictims::default();
        let mut waiting = None;
        loop {
            let room = Room { quota: sandboxes.quota_of(&tenant), capacity: &sandboxes.config.capacity };
            let shortage = match sandboxes.store.save(self.record.as_ref(), &record, Some(&room)).await? {
                Saved::Done(saved) => return Ok(self.note_saved(*saved).await),
                Saved::Raced => return Err(raced()),
                Saved::Short(shortage) => shortage,
            };
            waiting.get_or_insert_with(|| WaitingForRoom::new(&sandboxes.start_queue));
            let is_temporary = is_temporary(shortage, record.details.limits);
            if !is_temporary || !sandboxes.try_free_room(&tenant.id, shortage.of_host, &mut tried).await {
                return Err(refusal(&tenant.name, shortage, is_temporary));
            }
        }
    }
}

impl Sandboxes {
    /// Returns the quota that applies to the tenant. While there are other tenants, one with no quota of
    /// memory must leave part of the host to them.
    fn quota_of(&self, tenant: &Tenant) -> Quota {
        let quota = tenant.quota();
        let share = self.config.capacity.memory_share.filter(|_| self.access.tenants("", 2).len() > 1);
        Quota { memory_bytes: quota.memory_bytes.or(share), ..quota }
    }

    /// Makes one attempt to free room, by removing a warm sandbox or by evicting an idle one. Returns false
    /// if nothing is left to try.
    async fn try_free_room(self: &Arc<Self>, tenant: &str, on_host: bool, tried: &mut TriedVictims) -> bool {
        if on_host && self.shrink_pool().await {
            return true;
        }
        let mut victim = self.reserve_victim(tenant, on_host, &tried.here);
        let tried = if victim.is_some() { &mut tried.here } else { &mut tried.elsewhere };
        if victim.is_none() && tried.len() < MOST_TRIED_ELSEWHERE {
            let question = Message::Victim { tenant: tenant.into(), on_host, asked: tried.clone() };
            let offers = self.replicas.ask::<(Owner, Duration)>(question).await.unwrap_or_default();
            victim = offers.into_iter().next();
        }
        let Some((victim, idle)) = victim else { return false };
        // The wait is limited, because the victim's driver may be waiting for a replica that is itself
        // waiting to evict.
        let eviction = self.ask(&victim, |reply| Request::Evict(idle, reply));
        let _ = tokio::time::timeout(EVICT_TIMEOUT, eviction).await;
        tried.insert(fingerprint(&victim))
    }

    fn reserve_victim(&self, tenant: &str, on_host: bool, tried: &HashSet<u32>) -> Option<(Owner, Duration)> {
        let slots = lock(&self.slots);
        let (victim, idle) = self.victim_among(&slots, tenant, on_host, tried)?;
        // This makes other admissions choose another victim. The next step of the victim's driver undoes
        // it.
        slots[&victim].set_evictable(None);
        Some((victim, idle))
    }

    /// Offers a victim to another replica. The victim is not reserved, since that replica may not take the
    /// offer.
    pub(crate) fn offer_victim(
        &self,
        tenant: &str,
        on_host: bool,
        tried: &HashSet<u32>,
    ) -> Option<(Owner, Duration)> {
        self.victim_among(&lock(&self.slots), tenant, on_host, tried)
    }

    /// Chooses a victim among the sandboxes that this replica keeps, and says how long it must have been
    /// idle.
    fn victim_among(
        &self,
        slots: &HashMap<Owner, Arc<Slot>>,
        tenant: &str,
        on_host: bool,
        tried: &HashSet<u32>,
    ) -> Option<(Owner, Duration)> {
        let awake = slots.iter().filter_map(|(owner, slot)| Some((owner, slot.evictable()?)));
        let awake: Vec<_> = awake.filter(|(owner, _)| on_host || owner.tenant == tenant).collect();
        let (victim, idle) = choose(&awake, tenant, self.config.capacity.evict_after?, tried)?;
        Some((victim.clone(), idle))
    }
}

/// A short hash of an owner, since a message between replicas has little space. A collision only spares a
/// sandbox from eviction.
fn fingerprint(owner: &Owner) -> u32 {
    let digest = Sha256::digest(format!("{} {}", owner.tenant, owner.key));
    u32::from_le_bytes([digest[0], digest[1], digest[2], digest[3]])
}

/// Chooses the longest idle of the sandboxes that may be evicted, and says how long it must have been idle.
fn choose<'a>(
    awake: &[(&'a Owner, SystemTime)],
    tenant: &str,
    evict_after: Duration,
    tried: &HashSet<u32>,
) -> Option<(&'a Owner, Duration)> {
    let mut counts = HashMap::from([(tenant, 0)]);
    for (owner, _) in awake {
        *counts.entry(owner.tenant.as_str()).or_default() += 1;
    }
    let untried = awake.iter().filter(|(owner, _)| !tried.contains(&fingerprint(owner)));
    let candidates = untried.filter_map(|&(owner, since)| {
        let has_more = counts[owner.tenant.as_str()] > counts[tenant] + 1;
        let needed = if has_more { evict_after.min(FAIR_SHARE_IDLE) } else { evict_after };
        (since + needed <= clock::now()).then_some((since, owner, needed))
    });
    candidates.min_by_key(|&(since, ..)| since).map(|(_, owner, needed)| (owner, needed))
}

/// Whether stopping other sandboxes could help.
fn is_temporary(shortage: Shortage, wanted: Limits) -> bool {
    match shortage.resource {
        Resource::Sandboxes(most) => shortage.of_host && most > 0,
        Resource::Memory(most) => wanted.memory <= most,
        Resource::Cpus(most) => wanted.cpus <= most,
    }
}

fn refusal(tenant: &str, shortage: Shortage, is_temporary: bool) -> CallError {
    let (limit, setting) = match shortage.resource {
        Resource::Sandboxes(most) => (format!("{most} sandboxes"), "sandboxes"),
        Resource::Memory(most) => (format!("{} of memory", ByteSize(most)), "memory"),
        Resource::Cpus(most) => (format!("{most} cores"), "cpus"),
    };
    let remedy = match (is_temporary, shortage.resource) {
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
    CallError::with_retry(reason, format!("{cause}; {remedy}"), is_temporary.then_some(RETRY_HINT))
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

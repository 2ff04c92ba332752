//! The accounts of one pool of the budget: who holds how much, who waits, and who must give way.
//! It does no I/O and reads no clock.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet, VecDeque},
    sync::Arc,
    time::Instant,
};

use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

/// The tenant and key to which a share is charged.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Account {
    /// The tenant's id.
    pub(crate) tenant: String,
    /// The key is empty for a call that names none. Only the tenant's and the service's limits bind such
    /// a call.
    pub(crate) key: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Level {
    Key,
    Tenant,
    Service,
}

/// The most that may be held at each level.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Limits {
    pub(crate) key: u64,
    pub(crate) tenant: u64,
    pub(crate) service: u64,
}

/// What happens to a waiter whose own key has let its shares stall.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OwnStallPolicy {
    RefuseWaiter,
    CancelStalled,
}

/// A request for part of a pool. Once it is granted, it is called a share.
pub(super) struct Claim {
    pub(super) account: Arc<Account>,
    pub(super) amount: u64,
    /// Cancelling this ends the call or connection, which then returns its shares.
    pub(super) cut: CancellationToken,
    /// The share counts as stalled from this time on, unless it is renewed first.
    pub(super) stalls_at: Option<Instant>,
}

struct Waiter {
    id: u64,
    claim: Claim,
    answer: oneshot::Sender<Result<(), Level>>,
}

pub(super) struct Accounts {
    limits: Limits,
    own_stall_policy: OwnStallPolicy,
    held: u64,
    held_by_tenant: HashMap<String, u64>,
    held_by_key: HashMap<Arc<Account>, u64>,
    shares: HashMap<u64, Claim>,
    waiting: VecDeque<Waiter>,
    next_id: u64,
}

impl Accounts {
    pub(super) fn new(limits: Limits, own_stall_policy: OwnStallPolicy) -> Self {
        Self {
            limits,
            own_stall_policy,
            held: 0,
            held_by_tenant: HashMap::new(),
            held_by_key: HashMap::new(),
            shares: HashMap::new(),
            waiting: VecDeque::new(),
            next_id: 0,
        }
    }

    /// Grants the claim now, or gives it back with the level that has no room. A claim never
    /// overtakes a waiter of its own key, so small claims cannot starve a large one.
    pub(super) fn take(&mut self, claim: Claim) -> Result<u64, (Claim, Level)> {
        let ahead = self.waiting.iter().find(|waiter| waiter.claim.account == claim.account);
        let shortage = ahead.and_then(|waiter| self.shortage(&waiter.claim)).or(self.shortage(&claim));
        if let Some((level, _)) = shortage {
            return Err((claim, level));
        }
        self.next_id += 1;
        self.grant(self.next_id, claim);
        Ok(self.next_id)
    }

    /// Queues a claim that [`Self::take`] gave back.
    pub(super) fn enqueue(&mut self, claim: Claim) -> (u64, oneshot::Receiver<Result<(), Level>>) {
        let (answer, answered) = oneshot::channel();
        self.next_id += 1;
        self.waiting.push_back(Waiter { id: self.next_id, claim, answer });
        (self.next_id, answered)
    }

    pub(super) fn renew(&mut self, id: u64, stalls_at: Option<Instant>) {
        if let Some(share) = self.shares.get_mut(&id) {
            share.stalls_at = stalls_at;
        }
    }

    /// Returns a share, or takes a claim out of the queue.
    pub(super) fn release(&mut self, id: u64) {
        match self.shares.remove(&id) {
            Some(Claim { account, amount, .. }) => {
                self.held -= amount;
                subtract(&mut self.held_by_tenant, &account.tenant, amount);
                subtract(&mut self.held_by_key, &account, amount);
            }
            None => self.waiting.retain(|waiter| waiter.id != id),
        }
        self.serve_waiters();
    }

    /// Cuts the stalled shares that keep others waiting, and refuses the waiters that only their
    /// own key's stalled shares hold up.
    pub(super) fn sweep(&mut self, now: Instant) {
        let is_stalled = |share: &&Claim| share.stalls_at.is_some_and(|at| at <= now);
        let mut stalled: Vec<&Claim> = self.shares.values().filter(is_stalled).collect();
        // The largest holders give way first, and of their shares the longest stalled.
        stalled.sort_by_key(|share| {
            let account = &share.account;
            (Reverse(self.tenant_total(account)), Reverse(self.key_total(account)), share.stalls_at)
        });
        let mut stalled_by_key = HashMap::<&Account, u64>::new();
        for share in &stalled {
            *stalled_by_key.entry(&share.account).or_default() += share.amount;
        }

        let mut seen = HashSet::new();
        let mut refused = HashMap::new();
        for Waiter { claim, .. } in &self.waiting {
            // Only the first waiter of each key counts, since the others cannot overtake it.
            if !seen.insert(&claim.account) {
                continue;
            }
            let Some((level, missing)) = self.shortage(claim) else { continue };
            let own_stalled = stalled_by_key.get(&*claim.account).copied().unwrap_or(0);
            let is_mostly_stalled = 2 * own_stalled > self.key_total(&claim.account);
            if is_mostly_stalled && self.own_stall_policy == OwnStallPolicy::RefuseWaiter {
                refused.insert(claim.account.clone(), level);
                continue;
            }
            let victims = stalled.iter().filter(|share| self.gives_way(share, &claim.account, level));
            let mut freed = 0;
            for share in victims {
                if freed >= missing {
                    break;
                }
                share.cut.cancel();
                freed += share.amount;
            }
        }
        for waiter in std::mem::take(&mut self.waiting) {
            match refused.get(&waiter.claim.account) {
                Some(&level) => drop(waiter.answer.send(Err(level))),
                None => self.waiting.push_back(waiter),
            }
        }
    }

    /// Whether a stalled share may be cut for a waiter that is short of room at `level`.
    fn gives_way(&self, share: &Claim, waiter: &Arc<Account>, level: Level) -> bool {
        let holder = &share.account;
        if share.cut.is_cancelled() {
            false
        } else if holder == waiter {
            self.own_stall_policy == OwnStallPolicy::CancelStalled
        } else if holder.tenant == waiter.tenant {
            level != Level::Key && self.key_total(holder) > self.key_total(waiter)
        } else {
            level == Level::Service && self.tenant_total(holder) > self.tenant_total(waiter)
        }
    }

    fn serve_waiters(&mut self) {
        let mut blocked = HashSet::new();
        for waiter in std::mem::take(&mut self.waiting) {
            if blocked.contains(&waiter.claim.account) || self.shortage(&waiter.claim).is_some() {
                blocked.insert(waiter.claim.account.clone());
                self.waiting.push_back(waiter);
            } else {
                self.grant(waiter.id, waiter.claim);
                // If the waiter has given up, dropping its `Share` returns what was just granted.
                let _ = waiter.answer.send(Ok(()));
            }
        }
    }

    fn grant(&mut self, id: u64, claim: Claim) {
        self.held += claim.amount;
        *self.held_by_tenant.entry(claim.account.tenant.clone()).or_default() += claim.amount;
        *self.held_by_key.entry(claim.account.clone()).or_default() += claim.amount;
        self.shares.insert(id, claim);
    }

    /// The narrowest level that lacks room for the claim, and how much it lacks.
    fn shortage(&self, Claim { account, amount, .. }: &Claim) -> Option<(Level, u64)> {
        let key_total = self.key_total(account);
        let tenant_total = self.tenant_total(account);
        // The last eighth of a shared limit is kept for those that hold little, so they never wait.
        let usable = |limit: u64, own: u64| {
            let holds_little = own == 0 || own + amount <= limit / 64;
            if holds_little { limit } else { limit - limit / 8 }
        };
        let levels = [
            (Level::Key, key_total, if account.key.is_empty() { u64::MAX } else { self.limits.key }),
            (Level::Tenant, tenant_total, usable(self.limits.tenant, key_total)),
            (Level::Service, self.held, usable(self.limits.service, tenant_total)),
        ];
        // A claim that is larger than a limit is granted alone, so every valid request can succeed.
        let lacking = levels.into_iter().find(|&(_, held, limit)| held > 0 && held + amount > limit);
        lacking.map(|(level, held, limit)| (level, held + amount - limit))
    }

    fn tenant_total(&self, account: &Account) -> u64 {
        self.held_by_tenant.get(&account.tenant).copied().unwrap_or(0)
    }

    fn key_total(&self, account: &Account) -> u64 {
        self.held_by_key.get(account).copied().unwrap_or(0)
    }
}

fn subtract<K: Eq + std::hash::Hash>(sums: &mut HashMap<K, u64>, name: &K, amount: u64) {
    if let Some(sum) = sums.get_mut(name) {
        *sum -= amount;
        if *sum == 0 {
            sums.remove(name);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const LIMITS: Limits = Limits { key: 32, tenant: 64, service: 128 };

    fn claim(tenant: &str, key: &str, amount: u64) -> Claim {
        let account = Arc::new(Account { tenant: tenant.into(), key: key.into() });
        Claim { account, amount, cut: CancellationToken::new(), stalls_at: None }
    }

    /// Takes shares of 4 until one is refused, and returns their ids and tokens.
    fn fill(accounts: &mut Accounts, tenant: &str, key: &str) -> (Vec<(u64, CancellationToken)>, Level) {
        let mut taken = Vec::new();
        loop {
            let claim = claim(tenant, key, 4);
            let cut = claim.cut.clone();
            match accounts.take(claim) {
                Ok(id) => taken.push((id, cut)),
                Err((_, level)) => return (taken, level),
            }
        }
    }

    #[test]
    fn each_level_has_a_limit_whose_last_part_is_kept_for_newcomers() {
        let mut accounts = Accounts::new(LIMITS, OwnStallPolicy::RefuseWaiter);
        let mut filled = |tenant, key| {
            let (taken, level) = fill(&mut accounts, tenant, key);
            (4 * taken.len(), level)
        };
        assert_eq!(filled("a", "1"), (32, Level::Key));
        assert_eq!(filled("a", "2"), (24, Level::Tenant));
        assert_eq!(filled("a", "3"), (4, Level::Tenant));
        assert_eq!(filled("b", ""), (52, Level::Service));
        assert_eq!(filled("c", "1"), (4, Level::Service));
    }

    #[test]
    fn a_claim_over_the_limit_goes_alone_and_is_not_overtaken() {
        let mut accounts = Accounts::new(LIMITS, OwnStallPolicy::RefuseWaiter);
        let small = accounts.take(claim("a", "1", 1)).ok().unwrap();
        let (large, mut answer) = accounts.enqueue(claim("a", "1", 40));
        assert!(accounts.take(claim("a", "1", 1)).is_err());
        accounts.release(small);
        assert_eq!(answer.try_recv(), Ok(Ok(())));
        accounts.release(large);
        assert!(accounts.held == 0 && accounts.held_by_key.is_empty() && accounts.held_by_tenant.is_empty());
    }

    #[test]
    fn stalled_shares_give_way_to_a_smaller_holder_and_not_to_their_own_key() {
        let mut accounts = Accounts::new(LIMITS, OwnStallPolicy::RefuseWaiter);
        let now = Instant::now();
        let later = now + Duration::from_secs(2);
        let (hog, _) = fill(&mut accounts, "a", "");
        let (moving, _) = fill(&mut accounts, "b", "");
        for (id, _) in &hog {
            accounts.renew(*id, Some(later));
        }
        let (_, mut own) = accounts.enqueue(claim("a", "", 4));
        let (_, mut other) = accounts.enqueue(claim("c", "1", 24));
        let cut = |shares: &[(u64, CancellationToken)]| -> Vec<u64> {
            shares.iter().filter(|(_, cut)| cut.is_cancelled()).map(|(id, _)| *id).collect()
        };

        accounts.sweep(now);
        assert!(cut(&hog).is_empty() && own.try_recv().is_err());
        accounts.sweep(later);
        assert_eq!(own.try_recv(), Ok(Err(Level::Tenant)));
        assert_eq!((cut(&hog).len(), cut(&moving).len()), (2, 0));
        cut(&hog).into_iter().for_each(|id| accounts.release(id));
        assert_eq!(other.try_recv(), Ok(Ok(())));
    }
}

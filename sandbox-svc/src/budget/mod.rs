//! The budget for calls and bytes in flight. A call takes its share before it buffers anything, and
//! each key, each tenant and the whole service may hold only so much.
//!
//! The bytes are split into pools, so that one kind of work cannot starve or deadlock another. A
//! claim that does not fit waits in its key's queue. A share that has moved no data for a while is
//! stalled, and its call is cut if a smaller holder needs the room.

mod accounts;
mod framing;
mod meter;

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use berth_proto::v1::Reason;
use bytesize::ByteSize;
use tokio_util::sync::CancellationToken;

use self::accounts::{Accounts, Claim, Level, OwnStallPolicy};
pub(crate) use self::{
    accounts::{Account, Limits},
    framing::{Framing, PREFIX_BYTES},
    meter::Meter,
};
use crate::{
    domain::{CallError, Owner},
    lock,
};

/// A message of up to this size needs no share besides its call's.
pub(crate) const SMALL_BYTES: usize = 16 << 10;
/// How much the other end of a stream can send while the service reads none of it.
pub(crate) const WINDOW_BYTES: usize = berth_proto::limits::STREAM_WINDOW as usize;
/// A share is stalled once it has waited this long for its peer to send or take a piece.
pub(crate) const PEER_TIMEOUT: Duration = Duration::from_secs(2);
/// A share is stalled once it has waited this long for the sandbox to do its work.
pub(crate) const WORK_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a claim may wait. Berth's clients keep repeating a call that was held this long, so a queue
/// that moves never fails them.
const LONGEST_WAIT: Duration = Duration::from_secs(15);
const SWEEP_EVERY: Duration = Duration::from_millis(250);
const RETRY_HINT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pool {
    /// Open calls and connections. This pool counts them, and the other pools count bytes.
    Calls,
    /// Uploads, downloads, snapshots and the largest requests.
    Transfers,
    /// Other requests and replies, and the backlog of output streams and tunnels.
    Messages,
    /// What a claim has in memory already while it waits for one of the two pools above.
    Queue,
}

pub(crate) struct Budget {
    /// The limits on calls.
    pub(crate) calls: Limits,
    /// The limits on the bytes of the three other pools together.
    pub(crate) memory: Limits,
    pools: [Mutex<Accounts>; 4],
    swept_at: Mutex<Instant>,
}

/// A part of the budget, which is returned when this is dropped.
pub(crate) struct Share {
    budget: Arc<Budget>,
    pool: Pool,
    id: u64,
}

/// The limit that a claim met.
#[derive(Debug)]
pub(crate) struct LimitReached(String);

impl Budget {
    pub(crate) fn new(calls: Limits, memory: Limits) -> Arc<Self> {
        let eighths = |count: u64| Limits {
            key: memory.key / 8 * count,
            tenant: memory.tenant / 8 * count,
            service: memory.service / 8 * count,
        };
        // The pools are in the order of the variants of `Pool`.
        let pools = [
            Accounts::new(calls, OwnStallPolicy::RefuseWaiter),
            Accounts::new(eighths(3), OwnStallPolicy::RefuseWaiter),
            // A caller may read its commands' output in any order, and a cut output stream resumes.
            Accounts::new(eighths(2), OwnStallPolicy::CancelStalled),
            Accounts::new(eighths(3), OwnStallPolicy::RefuseWaiter),
        ];
        let swept_at = Mutex::new(Instant::now());
        Arc::new(Self { calls, memory, pools: pools.map(Mutex::new), swept_at })
    }

    /// Counts one more open call. It never waits.
    pub(crate) fn open_call(self: &Arc<Self>, account: &Arc<Account>) -> Result<Share, LimitReached> {
        self.take_now(Pool::Calls, account, 1).map_err(|level| self.refusal(Pool::Calls, level))
    }

    /// The meter of a connection into or out of a sandbox, which cancelling `cut` ends.
    pub(crate) fn open_connection(
        self: &Arc<Self>,
        owner: &Owner,
        cut: &CancellationToken,
    ) -> Result<Arc<Meter>, LimitReached> {
        let account = Arc::new(Account { tenant: owner.tenant.clone(), key: owner.key.clone() });
        Ok(Meter::new(self.open_call(&account)?, account, cut.clone()))
    }

    fn take_now(self: &Arc<Self>, pool: Pool, account: &Arc<Account>, amount: u64) -> Result<Share, Level> {
        let claim =
            Claim { account: account.clone(), amount, cut: CancellationToken::new(), stalls_at: None };
        let id = self.accounts(pool).take(claim).map_err(|(_, level)| level)?;
        Ok(Share { budget: self.clone(), pool, id })
    }

    /// Waits until the claim is granted. `buffered` is what the claim holds in memory while it waits.
    /// Dropping the future is safe.
    async fn take(self: &Arc<Self>, pool: Pool, claim: Claim, buffered: u64) -> Result<Share, LimitReached> {
        let account = claim.account.clone();
        let (id, mut answer, level) = {
            let mut accounts = self.accounts(pool);
            match accounts.take(claim) {
                Ok(id) => return Ok(Share { budget: self.clone(), pool, id }),
                Err((claim, level)) => {
                    let (id, answer) = accounts.enqueue(claim);
                    (id, answer, level)
                }
            }
        };
        let share = Share { budget: self.clone(), pool, id };
        let queued = (buffered > 0).then(|| self.take_now(Pool::Queue, &account, buffered)).transpose();
        let _queued = queued.map_err(|level| self.refusal(Pool::Queue, level))?;
        let began = Instant::now();
        while began.elapsed() < LONGEST_WAIT {
            self.sweep();
            match tokio::time::timeout(SWEEP_EVERY, &mut answer).await {
                Ok(Ok(Ok(()))) => return Ok(share),
                Ok(Ok(Err(level))) => return Err(self.refusal(pool, level)),
                Ok(Err(_)) => break,
                Err(_) => {}
            }
        }
        Err(self.refusal(pool, level))
    }

    /// Cuts the stalled shares that keep others waiting. Every waiter calls this, and one of them does
    /// the work for all.
    fn sweep(&self) {
        let now = Instant::now();
        {
            let mut swept_at = lock(&self.swept_at);
            if now < *swept_at + SWEEP_EVERY {
                return;
            }
            *swept_at = now;
        }
        self.accounts(Pool::Transfers).sweep(now);
        self.accounts(Pool::Messages).sweep(now);
    }

    fn accounts(&self, pool: Pool) -> std::sync::MutexGuard<'_, Accounts> {
        lock(&self.pools[pool as usize])
    }

    fn refusal(&self, pool: Pool, level: Level) -> LimitReached {
        let limits = if pool == Pool::Calls { self.calls } else { self.memory };
        let (scope, limit, suffix) = match level {
            Level::Key => ("this key", limits.key, "_per_key"),
            Level::Tenant => ("this tenant", limits.tenant, "_per_tenant"),
            Level::Service => ("the service", limits.service, ""),
        };
        LimitReached(if pool == Pool::Calls {
            format!(
                "{scope} is at its limit of {limit} open calls (`in_flight.calls{suffix}`); close some, or try again"
            )
        } else {
            format!(
                "{scope} is at its limit of {} for data in flight (`in_flight.memory{suffix}`); read or close its open transfers, or try again",
                ByteSize(limit)
            )
        })
    }
}

impl Share {
    /// The share stalls unless this is called again within `time_limit`.
    pub(crate) fn renew(&self, time_limit: Duration) {
        self.budget.accounts(self.pool).renew(self.id, Some(Instant::now() + time_limit));
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.accounts(self.pool).release(self.id);
    }
}

impl LimitReached {
    /// The answer to a call that has done nothing yet.
    pub(crate) fn into_rate_limited(self) -> CallError {
        CallError::with_retry(Reason::RateLimited, self.0, Some(RETRY_HINT))
    }

    /// The answer to a call that may have had an effect. `RATE_LIMITED` would promise that it had none.
    pub(crate) fn into_unavailable(self) -> CallError {
        CallError::with_retry(Reason::Unavailable, self.0, Some(RETRY_HINT))
    }
}

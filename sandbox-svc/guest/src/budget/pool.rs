//! A pool is a fixed amount of memory, of which callers get shares in the order in which they ask.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use berth_proto::{error, v1::Reason};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout_at},
};
use tonic::Status;

use crate::lock;

/// This is less than the service waits for an answer, so that the caller learns of the limit.
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(50);

pub(crate) struct Pool {
    /// A refusal uses these words to say what the pool is for.
    purpose: &'static str,
    bytes: usize,
    free: Arc<Semaphore>,
    /// Waiting callers are refused once no holder of a share has made progress for this long.
    stall_patience: Duration,
    progress_at: Mutex<Instant>,
}

/// Memory that goes back to its pool when this is dropped.
pub(crate) struct Share {
    pool: Arc<Pool>,
    permit: OwnedSemaphorePermit,
}

impl Pool {
    pub(super) fn new(purpose: &'static str, bytes: usize, stall_patience: Duration) -> Arc<Self> {
        let free = Arc::new(Semaphore::new(bytes));
        Arc::new(Self { purpose, bytes, free, stall_patience, progress_at: Mutex::new(Instant::now()) })
    }

    pub(crate) fn is_half_free(&self) -> bool {
        self.free.available_permits() > self.bytes / 2
    }

    pub(crate) fn try_take(self: &Arc<Self>, bytes: usize) -> Result<Share, Status> {
        let permit = self.free.clone().try_acquire_many_owned(self.clamp(bytes));
        self.share(permit.ok())
    }

    /// Waits for a share while the holders make progress, and fails at once if they have stalled.
    pub(crate) async fn take(self: &Arc<Self>, bytes: usize) -> Result<Share, Status> {
        if let Ok(share) = self.try_take(bytes) {
            return Ok(share);
        }
        let latest = Instant::now() + LONGEST_WAIT;
        let mut share = std::pin::pin!(self.wait_for(bytes));
        loop {
            let deadline = latest.min(*lock(&self.progress_at) + self.stall_patience);
            if deadline <= Instant::now() {
                return Err(self.refusal());
            }
            if let Ok(share) = timeout_at(deadline, &mut share).await {
                return share;
            }
        }
    }

    /// Waits for a share with no time limit. This is for work that has gone too far to be refused.
    pub(crate) async fn wait_for(self: &Arc<Self>, bytes: usize) -> Result<Share, Status> {
        let permit = self.free.clone().acquire_many_owned(self.clamp(bytes)).await;
        self.share(permit.ok())
    }

    /// Caps a request at the size of the pool, so that a larger one can still run on its own.
    fn clamp(&self, bytes: usize) -> u32 {
        u32::try_from(bytes.min(self.bytes)).unwrap_or(u32::MAX)
    }

    fn share(self: &Arc<Self>, permit: Option<OwnedSemaphorePermit>) -> Result<Share, Status> {
        let share = Share { pool: self.clone(), permit: permit.ok_or_else(|| self.refusal())? };
        share.note_progress();
        Ok(share)
    }

    fn refusal(&self) -> Status {
        let message = format!(
            "the sandbox's {} for {} are in use; finish or close some, or use a template with more `memory`",
            crate::size(self.bytes as u64),
            self.purpose,
        );
        error(Reason::SandboxBusy, message)
    }
}

impl Share {
    pub(super) fn note_progress(&self) {
        *lock(&self.pool.progress_at) = Instant::now();
    }

    pub(super) fn try_grow(&mut self, bytes: usize) -> Result<(), Status> {
        self.permit.merge(self.pool.try_take(bytes)?.permit);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_caller_waits_for_a_share_unless_its_holders_have_stalled() {
        let moving = Pool::new("tests", 10, LONGEST_WAIT);
        let larger_than_all = moving.take(99).await.unwrap();
        let mut next = std::pin::pin!(moving.take(1));
        assert!(next.as_mut().now_or_never().is_none());
        drop(larger_than_all);
        assert!(next.await.is_ok());

        let stalled = Pool::new("tests", 10, Duration::ZERO);
        let _all = stalled.take(10).await.unwrap();
        let refused = stalled.take(1).now_or_never().unwrap();
        assert!(refused.is_err_and(|refusal| refusal.message().contains("`memory`")));
    }
}

//! One call's or one connection's part of the budget.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{Stream, StreamExt, stream, stream::BoxStream};
use tokio::sync::mpsc;
use tokio_util::{
    sync::CancellationToken,
    task::{AbortOnDropHandle, TaskTracker},
};

use super::{
    Account, Budget, Claim, LimitReached, PEER_TIMEOUT, Pool, SMALL_BYTES, Share, WINDOW_BYTES, WORK_TIMEOUT,
};
use crate::{domain::CallError, lock};

/// What an item in a backlog takes besides its data.
const ITEM_BYTES: usize = 128;

tokio::task_local! {
    static CURRENT: Arc<Meter>;
}

pub(crate) struct Meter {
    budget: Arc<Budget>,
    account: Arc<Account>,
    cut: CancellationToken,
    /// The shares that last as long as the call.
    held: Mutex<Vec<Share>>,
    _call: Share,
}

impl Meter {
    /// Makes the meter of one call. `call` is from [`Budget::open_call`]. Cancelling `cut` must end the
    /// call.
    pub(crate) fn new(call: Share, account: Arc<Account>, cut: CancellationToken) -> Arc<Self> {
        Arc::new(Self { budget: call.budget.clone(), account, cut, held: Mutex::default(), _call: call })
    }

    /// Runs a call's handler, so that the replies which it fetches from a guest are charged here.
    pub(crate) async fn scope<T>(self: &Arc<Self>, handler: impl Future<Output = T>) -> T {
        CURRENT.scope(self.clone(), handler).await
    }

    /// The meter of the call that this task handles, if it handles one.
    pub(crate) fn current() -> Option<Arc<Self>> {
        CURRENT.try_with(Arc::clone).ok()
    }

    /// Waits for a share of `bytes`. `buffered` is how much the call holds in memory while it waits.
    pub(crate) async fn take(
        &self,
        pool: Pool,
        bytes: usize,
        buffered: usize,
    ) -> Result<Share, LimitReached> {
        let account = self.account.clone();
        let cut = self.cut.clone();
        let claim = Claim { account, amount: bytes as u64, cut, stalls_at: None };
        self.budget.take(pool, claim, buffered as u64).await
    }

    /// Waits for a share as [`Self::take`] does, and keeps it until the call ends.
    pub(crate) async fn hold(&self, pool: Pool, bytes: usize, buffered: usize) -> Result<(), LimitReached> {
        let share = self.take(pool, bytes, buffered).await?;
        lock(&self.held).push(share);
        Ok(())
    }

    /// Makes room for a reply, which is in memory once as it arrived and once as it leaves.
    pub(crate) async fn hold_reply(&self, bytes: usize, buffered: usize) -> Result<(), CallError> {
        // The request's share is returned first. Calls that kept theirs while they waited here could
        // deadlock.
        self.release();
        self.hold(Pool::Messages, 2 * bytes, buffered).await.map_err(LimitReached::into_unavailable)?;
        self.renew(WORK_TIMEOUT);
        Ok(())
    }

    /// Returns the shares that the call has been holding.
    pub(crate) fn release(&self) {
        lock(&self.held).clear();
    }

    /// Ends the call, and resets its stream.
    pub(crate) fn cut(&self) {
        self.cut.cancel();
    }

    /// Whether the call holds any share of bytes.
    pub(crate) fn holds_bytes(&self) -> bool {
        !lock(&self.held).is_empty()
    }

    /// The call's shares stall unless this is called again within `time_limit`.
    pub(crate) fn renew(&self, time_limit: Duration) {
        for share in lock(&self.held).iter() {
            share.renew(time_limit);
        }
    }

    /// Passes on a stream that may be idle for hours, and charges for it only while it is backed up.
    ///
    /// Data that the service leaves unread fills the stream's window unseen. So a task reads ahead,
    /// and takes a share for the window before it stops reading. An item counts as consumed once the
    /// next is asked for.
    pub(crate) fn read_ahead<T: Send + 'static, E: From<CallError> + Send + 'static>(
        self: &Arc<Self>,
        mut source: impl Stream<Item = Result<T, E>> + Send + Unpin + 'static,
        size_of: fn(&T) -> usize,
    ) -> BoxStream<'static, Result<T, E>> {
        let (sender, receiver) = mpsc::unbounded_channel();
        let meter = self.clone();
        let reader = AbortOnDropHandle::new(tokio::spawn(async move {
            let unconsumed = TaskTracker::new();
            unconsumed.close();
            let mut backlog = 0;
            while let Some(item) = source.next().await {
                let size = ITEM_BYTES + item.as_ref().map_or(0, size_of);
                backlog = if unconsumed.is_empty() { size } else { backlog + size };
                if backlog <= SMALL_BYTES {
                    let _ = sender.send((item, unconsumed.token()));
                    continue;
                }
                match meter.take(Pool::Messages, WINDOW_BYTES + 3 * size, WINDOW_BYTES + size).await {
                    Ok(share) => {
                        share.renew(PEER_TIMEOUT);
                        let _ = sender.send((item, unconsumed.token()));
                        unconsumed.wait().await;
                    }
                    Err(refusal) => {
                        let _ = sender.send((Err(refusal.into_unavailable().into()), unconsumed.token()));
                        return;
                    }
                }
            }
        }));
        let kept = (reader, self.clone());
        let items = stream::unfold((receiver, None, kept), async |(mut receiver, previous, kept)| {
            drop(previous);
            let (item, token) = receiver.recv().await?;
            Some((item, (receiver, Some(token), kept)))
        });
        items.fuse().boxed()
    }
}

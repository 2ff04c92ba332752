//! What a sandbox's driver shares with the handlers.

use std::sync::{Arc, Mutex};

use tokio::{sync::mpsc, time::Instant};

use super::driver::Request;
use crate::{link::Link, lock, store::Record};

pub(super) struct Slot {
    pub(super) requests: mpsc::UnboundedSender<Request>,
    inner: Mutex<Inner>,
}

struct Inner {
    live: Option<Arc<Live>>,
    leases: usize,
    last_used: Instant,
}

struct Live {
    record: Record,
    link: Link,
}

/// One call's use of a running sandbox.
pub(crate) struct Lease {
    slot: Arc<Slot>,
    live: Arc<Live>,
}

impl Slot {
    pub(super) fn new(requests: mpsc::UnboundedSender<Request>) -> Self {
        Self { requests, inner: Mutex::new(Inner { live: None, leases: 0, last_used: Instant::now() }) }
    }

    pub(super) fn lease(self: &Arc<Self>) -> Option<Lease> {
        let mut inner = lock(&self.inner);
        let live = inner.live.clone().filter(|live| live.link.is_open())?;
        inner.leases += 1;
        Some(Lease { slot: self.clone(), live })
    }

    pub(super) fn publish(self: &Arc<Self>, record: Record, link: Link) -> Lease {
        let live = Arc::new(Live { record, link });
        let mut inner = lock(&self.inner);
        inner.live = Some(live.clone());
        inner.leases += 1;
        Lease { slot: self.clone(), live }
    }

    pub(super) fn link(&self) -> Option<Link> {
        lock(&self.inner).live.as_ref().map(|live| live.link.clone())
    }

    /// Sends new calls to the driver from now on.
    pub(super) fn withdraw(&self) -> Option<Link> {
        lock(&self.inner).live.take().map(|live| live.link.clone())
    }

    /// When the last call ended, or now if one is open.
    pub(super) fn last_used(&self) -> Instant {
        let inner = lock(&self.inner);
        if inner.leases > 0 { Instant::now() } else { inner.last_used }
    }
}

impl Lease {
    pub(crate) fn record(&self) -> &Record {
        &self.live.record
    }

    pub(crate) fn link(&self) -> &Link {
        &self.live.link
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut inner = lock(&self.slot.inner);
        inner.leases -= 1;
        inner.last_used = Instant::now();
    }
}

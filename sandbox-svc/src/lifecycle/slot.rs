//! What a sandbox's driver shares with the handlers.

use std::{
    sync::{Arc, Mutex},
    time::SystemTime,
};

use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tracing::Span;

use super::driver::Request;
use crate::clock;
use crate::{
    domain::Record,
    egress::{EgressHandle, Policy},
    link::Link,
    lock,
};

/// What a lease is for, which decides what it holds off.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// A call that does something. The sandbox is neither idle nor abandoned.
    Work,
    /// A call that only reads a process's output or the like. The sandbox may be idle.
    Watch,
    /// The service waits for a command's end. The sandbox may be abandoned.
    Follow,
    /// A snapshot or a fork reads the files. The sandbox stays awake meanwhile, but its idle clock runs on.
    Copy,
}

/// When the last call of each kind ended, or now if one is open.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Activity {
    pub(crate) last_call: SystemTime,
    pub(crate) last_work: SystemTime,
    /// Its files are being copied.
    #[serde(default)]
    pub(crate) copying: bool,
}

pub(super) struct Slot {
    pub(super) requests: mpsc::UnboundedSender<(Request, Span)>,
    inner: Mutex<Inner>,
}

struct Inner {
    live: Option<Arc<Live>>,
    /// Open for as long as it is live, in the replica that keeps it.
    egress: Option<EgressHandle>,
    calls: Tally,
    work: Tally,
    watchers: usize,
    copies: usize,
    /// Since when the driver knows it to be idle, while it may be evicted.
    evictable: Option<SystemTime>,
}

impl Inner {
    fn withdraw(&mut self) -> Option<Link> {
        self.egress = None;
        self.live.take().map(|live| live.link.clone())
    }
}

struct Tally {
    open: usize,
    last_closed: SystemTime,
}

impl Tally {
    fn last_used(&self) -> SystemTime {
        if self.open > 0 { clock::now() } else { self.last_closed }
    }

    fn close(&mut self) {
        (self.open, self.last_closed) = (self.open - 1, clock::now());
    }
}

struct Live {
    record: Record,
    link: Link,
}

/// One use of a running sandbox.
pub(crate) struct Lease {
    slot: Arc<Slot>,
    live: Arc<Live>,
    purpose: Purpose,
}

impl Slot {
    pub(super) fn new(requests: mpsc::UnboundedSender<(Request, Span)>) -> Self {
        let (calls, work) = (
            Tally { open: 0, last_closed: clock::now() },
            Tally { open: 0, last_closed: SystemTime::UNIX_EPOCH },
        );
        Self {
            requests,
            inner: Mutex::new(Inner {
                live: None,
                egress: None,
                calls,
                work,
                watchers: 0,
                copies: 0,
                evictable: None,
            }),
        }
    }

    pub(super) fn lease(
        self: &Arc<Self>,
        purpose: Purpose,
        accepts: impl FnOnce(&Record) -> bool,
    ) -> Option<Lease> {
        let mut inner = lock(&self.inner);
        let live = inner.live.clone().filter(|live| live.link.is_open() && accepts(&live.record))?;
        inner.calls.open += usize::from(purpose != Purpose::Follow);
        inner.work.open += usize::from(matches!(purpose, Purpose::Work | Purpose::Follow));
        inner.copies += usize::from(purpose == Purpose::Copy);
        inner.watchers += usize::from(purpose == Purpose::Watch);
        Some(Lease { slot: self.clone(), live, purpose })
    }

    /// Lets calls reach the sandbox without the driver.
    pub(super) fn publish(&self, record: Record, link: Link, egress: Option<EgressHandle>) {
        let mut inner = lock(&self.inner);
        (inner.live, inner.egress) = (Some(Arc::new(Live { record, link })), egress);
    }

    /// Puts a changed record in force.
    pub(super) fn update(&self, record: Record, policy: Policy) {
        let mut inner = lock(&self.inner);
        if inner.live.as_ref().is_some_and(|live| live.record.version > record.version) {
            return;
        }
        inner.egress.as_ref().inspect(|egress| egress.set_policy(policy));
        inner.live = inner.live.take().map(|live| Arc::new(Live { record, link: live.link.clone() }));
    }

    pub(super) fn record(&self) -> Option<Record> {
        lock(&self.inner).live.as_ref().map(|live| live.record.clone())
    }

    pub(super) fn has_egress(&self) -> bool {
        lock(&self.inner).egress.is_some()
    }

    pub(super) fn link(&self) -> Option<Link> {
        lock(&self.inner).live.as_ref().map(|live| live.link.clone())
    }

    /// Sends new calls to the driver from now on.
    pub(super) fn withdraw(&self) -> Option<Link> {
        lock(&self.inner).withdraw()
    }

    /// Withdraws unless there has been work after `since`. A watcher's stream would hang on a frozen
    /// guest, so the link is closed if there is one, and its client then wakes the sandbox.
    pub(super) fn withdraw_if_idle(&self, since: SystemTime) -> bool {
        let mut inner = lock(&self.inner);
        let idle = inner.work.open == 0 && inner.copies == 0 && inner.work.last_closed <= since;
        if idle
            && let Some(link) = inner.withdraw()
            && inner.watchers > 0
        {
            link.close();
        }
        idle
    }

    pub(super) fn used(&self) -> Activity {
        let inner = lock(&self.inner);
        Activity {
            last_call: inner.calls.last_used(),
            last_work: inner.work.last_used(),
            copying: inner.copies > 0,
        }
    }

    /// Counts calls that went through another replica.
    pub(super) fn note(&self, used: Activity) {
        let mut inner = lock(&self.inner);
        inner.calls.last_closed = inner.calls.last_closed.max(used.last_call);
        inner.work.last_closed = inner.work.last_closed.max(used.last_work);
    }

    /// A call that fails to wake it is use all the same.
    pub(super) fn note_work(&self) {
        lock(&self.inner).work.last_closed = clock::now();
    }

    pub(super) fn set_evictable(&self, idle_since: Option<SystemTime>) {
        lock(&self.inner).evictable = idle_since;
    }

    /// Since when it has been idle, if it holds room that it could give up.
    pub(super) fn evictable(&self) -> Option<SystemTime> {
        let inner = lock(&self.inner);
        Some(inner.evictable.filter(|_| inner.copies == 0)?.max(inner.work.last_used()))
    }
}

impl Lease {
    pub(crate) fn record(&self) -> &Record {
        &self.live.record
    }

    pub(crate) fn purpose(&self) -> Purpose {
        self.purpose
    }

    pub(crate) fn link(&self) -> &Link {
        &self.live.link
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut inner = lock(&self.slot.inner);
        if self.purpose != Purpose::Follow {
            inner.calls.close();
        }
        match self.purpose {
            Purpose::Watch => inner.watchers -= 1,
            Purpose::Copy => inner.copies -= 1,
            Purpose::Work | Purpose::Follow => inner.work.close(),
        }
    }
}

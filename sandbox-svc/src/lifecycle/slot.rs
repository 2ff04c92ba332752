//! A slot is the state that a sandbox's driver shares with the calls to that sandbox.
//!
//! While the sandbox runs, the driver publishes its record and link in the slot. Each call takes a lease on
//! them, and the slot counts the leases so that the driver knows when the sandbox is idle.

use std::{
    sync::{Arc, Mutex},
    time::SystemTime,
};

use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};
use tracing::Span;

use super::driver::Request;
use crate::clock;
use crate::{
    domain::Record,
    egress::{EgressHandle, Policy},
    link::Link,
    lock,
};

/// What a lease is for, which decides the timers that it holds off. A sandbox is *idle* while no work is
/// done in it, and *abandoned* once no client has called it for its `abandon_after`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// A call does work in the sandbox, which is then neither idle nor abandoned.
    Work,
    /// A call only observes, for example by reading a process's output. The sandbox may still become idle.
    Watch,
    /// The service itself waits for a command's end. The sandbox may still become abandoned.
    Follow,
    /// A snapshot or a fork reads the files. The sandbox stays awake meanwhile, but its idle clock runs on.
    Copy,
    /// A backup reads the files. This is like a copy, except that the sandbox may become abandoned.
    Backup,
}

impl Purpose {
    fn is_call(self) -> bool {
        !matches!(self, Self::Follow | Self::Backup)
    }
}

/// When a sandbox was last called and last worked in. Each time is the present while such a call is open.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Activity {
    pub(crate) last_call: SystemTime,
    pub(crate) last_work: SystemTime,
    /// Whether the sandbox's files are being copied.
    #[serde(default)]
    pub(crate) copying: bool,
}

pub(super) struct Slot {
    pub(super) requests: mpsc::UnboundedSender<(Request, Span)>,
    /// How many of the requests in the queue have a caller who is waiting.
    callers: watch::Sender<usize>,
    inner: Mutex<Inner>,
}

struct Inner {
    published: Option<Arc<Published>>,
    /// The egress handle, which only the keeper has, and only while the sandbox is published.
    egress: Option<EgressHandle>,
    calls: LeaseCount,
    work: LeaseCount,
    watchers: usize,
    copies: usize,
    /// Since when the driver knows the sandbox to be idle. It is `None` while the sandbox may not be
    /// evicted.
    evictable: Option<SystemTime>,
}

impl Inner {
    fn withdraw(&mut self) -> Option<Link> {
        self.egress = None;
        self.published.take().map(|published| published.link.clone())
    }
}

/// Counts the open leases of one kind, and remembers when the last one ended.
struct LeaseCount {
    open: usize,
    last_closed: SystemTime,
}

impl LeaseCount {
    fn last_used(&self) -> SystemTime {
        if self.open > 0 { clock::now() } else { self.last_closed }
    }

    fn close(&mut self) {
        self.open -= 1;
        self.last_closed = clock::now();
    }
}

/// The record and the link of a running sandbox, as the driver has published them for calls to use.
struct Published {
    record: Record,
    link: Link,
}

/// One call's use of a running sandbox. The slot counts it until it is dropped.
pub(crate) struct Lease {
    slot: Arc<Slot>,
    published: Arc<Published>,
    purpose: Purpose,
}

impl Slot {
    pub(super) fn new(requests: mpsc::UnboundedSender<(Request, Span)>) -> Self {
        let calls = LeaseCount { open: 0, last_closed: clock::now() };
        let work = LeaseCount { open: 0, last_closed: SystemTime::UNIX_EPOCH };
        Self {
            requests,
            callers: watch::Sender::new(0),
            inner: Mutex::new(Inner {
                published: None,
                egress: None,
                calls,
                work,
                watchers: 0,
                copies: 0,
                evictable: None,
            }),
        }
    }

    pub(super) fn send(&self, request: Request) {
        self.callers.send_modify(|count| *count += usize::from(request.has_caller()));
        let _ = self.requests.send((request, Span::current()));
    }

    /// Notes that the driver has taken a request from the queue.
    pub(super) fn note_taken(&self, request: &Request) {
        self.callers.send_modify(|count| *count -= usize::from(request.has_caller()));
    }

    /// Resolves when a caller is waiting for the driver.
    pub(super) async fn until_wanted(&self) {
        let _ = self.callers.subscribe().wait_for(|count| *count > 0).await;
    }

    pub(super) fn lease(
        self: &Arc<Self>,
        purpose: Purpose,
        accepts: impl FnOnce(&Record) -> bool,
    ) -> Option<Lease> {
        let mut inner = lock(&self.inner);
        let published = inner.published.clone()?;
        if !published.link.is_open() || !accepts(&published.record) {
            return None;
        }
        inner.calls.open += usize::from(purpose.is_call());
        inner.work.open += usize::from(matches!(purpose, Purpose::Work | Purpose::Follow));
        inner.copies += usize::from(matches!(purpose, Purpose::Copy | Purpose::Backup));
        inner.watchers += usize::from(purpose == Purpose::Watch);
        Some(Lease { slot: self.clone(), published, purpose })
    }

    /// Lets calls reach the sandbox without the driver.
    pub(super) fn publish(&self, record: Record, link: Link, egress: Option<EgressHandle>) {
        let mut inner = lock(&self.inner);
        inner.published = Some(Arc::new(Published { record, link }));
        inner.egress = egress;
    }

    /// Makes calls and the egress proxy use a changed record, unless the slot has a newer one already.
    pub(super) fn update(&self, record: Record, policy: Policy) {
        let mut inner = lock(&self.inner);
        if inner.published.as_ref().is_some_and(|published| published.record.version > record.version) {
            return;
        }
        if let Some(egress) = &inner.egress {
            egress.set_policy(policy);
        }
        if let Some(old) = inner.published.take() {
            inner.published = Some(Arc::new(Published { record, link: old.link.clone() }));
        }
    }

    pub(super) fn record(&self) -> Option<Record> {
        lock(&self.inner).published.as_ref().map(|published| published.record.clone())
    }

    pub(super) fn has_egress(&self) -> bool {
        lock(&self.inner).egress.is_some()
    }

    pub(super) fn link(&self) -> Option<Link> {
        lock(&self.inner).published.as_ref().map(|published| published.link.clone())
    }

    pub(super) fn unit_and_link(&self) -> Option<(String, Link)> {
        let inner = lock(&self.inner);
        inner.published.as_ref().map(|published| (published.record.unit.clone(), published.link.clone()))
    }

    /// Takes the link out of the slot, so that new calls go to the driver.
    pub(super) fn withdraw(&self) -> Option<Link> {
        lock(&self.inner).withdraw()
    }

    /// Withdraws the link unless there has been work after `since` or a copy is under way, and says whether
    /// the sandbox was idle. A watcher's stream would hang on a paused guest, so if there is a watcher the
    /// link is also closed. The watcher's client then reconnects, which wakes the sandbox.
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

    pub(super) fn activity(&self) -> Activity {
        let inner = lock(&self.inner);
        Activity {
            last_call: inner.calls.last_used(),
            last_work: inner.work.last_used(),
            copying: inner.copies > 0,
        }
    }

    /// Counts calls that went through another replica.
    pub(super) fn merge_activity(&self, activity: Activity) {
        let mut inner = lock(&self.inner);
        inner.calls.last_closed = inner.calls.last_closed.max(activity.last_call);
        inner.work.last_closed = inner.work.last_closed.max(activity.last_work);
    }

    /// Restarts the idle clock. A call counts as work even if it then fails to wake the sandbox.
    pub(super) fn note_work(&self) {
        lock(&self.inner).work.last_closed = clock::now();
    }

    pub(super) fn set_evictable(&self, idle_since: Option<SystemTime>) {
        lock(&self.inner).evictable = idle_since;
    }

    /// Returns since when the sandbox has been idle, if it holds room that it could give up.
    pub(super) fn evictable(&self) -> Option<SystemTime> {
        let inner = lock(&self.inner);
        if inner.copies > 0 {
            return None;
        }
        let idle_since = inner.evictable?;
        Some(idle_since.max(inner.work.last_used()))
    }
}

impl Lease {
    pub(crate) fn record(&self) -> &Record {
        &self.published.record
    }

    pub(crate) fn purpose(&self) -> Purpose {
        self.purpose
    }

    pub(crate) fn link(&self) -> &Link {
        &self.published.link
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut inner = lock(&self.slot.inner);
        if self.purpose.is_call() {
            inner.calls.close();
        }
        match self.purpose {
            Purpose::Watch => inner.watchers -= 1,
            Purpose::Copy | Purpose::Backup => inner.copies -= 1,
            Purpose::Work | Purpose::Follow => inner.work.close(),
        }
    }
}

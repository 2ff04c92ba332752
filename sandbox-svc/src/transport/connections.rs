//! Limits the API's connections. At the limit, a new one replaces one that is idle or has shown no token,
//! so nobody can lock others out by opening many.

use std::{
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::lock;

/// A connection has this long for its handshake and its first call before it can be closed to make room.
const GRACE: Duration = Duration::from_secs(1);
const RECHECK_EVERY: Duration = Duration::from_millis(20);
/// There may always be this many connections that have shown no token.
const FEWEST_ANONYMOUS: usize = 64;

pub(crate) struct Connection {
    pub(crate) peer: SocketAddr,
    /// Cancelling this closes the connection. It is also cancelled once the connection has closed.
    pub(super) closing: CancellationToken,
    opened_at: Instant,
    last_call: Mutex<Instant>,
    calls: TaskTracker,
    is_authenticated: AtomicBool,
}

impl Connection {
    /// Records that one of the connection's calls has shown a valid token.
    pub(crate) fn note_authenticated(&self) {
        self.is_authenticated.store(true, Ordering::Relaxed);
    }

    pub(super) fn spawn_call(&self, call: impl Future<Output: Send> + Send + 'static) {
        *lock(&self.last_call) = Instant::now();
        self.calls.spawn(call);
    }

    /// Counts a call that has no task of its own, until the result is dropped.
    pub(super) fn begin_call(&self) -> impl Send + use<> {
        *lock(&self.last_call) = Instant::now();
        self.calls.token()
    }

    fn is_anonymous(&self) -> bool {
        !self.is_authenticated.load(Ordering::Relaxed)
    }
}

pub(super) struct Connections {
    /// The open connections, oldest first.
    open: Mutex<Vec<Arc<Connection>>>,
    most: usize,
    most_anonymous: usize,
}

impl Connections {
    /// The limit is higher than the service's limit on open calls, so at the limit some connection is
    /// always idle.
    pub(super) fn new(most_calls: usize) -> Self {
        let most_anonymous = (most_calls / 8).max(FEWEST_ANONYMOUS);
        Self { open: Mutex::default(), most: most_calls + most_anonymous, most_anonymous }
    }

    pub(super) async fn admit(&self, peer: SocketAddr) -> Arc<Connection> {
        while !self.make_room() {
            tokio::time::sleep(RECHECK_EVERY).await;
        }
        let connection = Arc::new(Connection {
            peer,
            closing: CancellationToken::new(),
            opened_at: Instant::now(),
            last_call: Mutex::new(Instant::now()),
            calls: TaskTracker::new(),
            is_authenticated: AtomicBool::new(false),
        });
        lock(&self.open).push(connection.clone());
        connection
    }

    /// Closes a connection if a limit has been reached. Returns false if one must be closed and none can
    /// be closed yet.
    fn make_room(&self) -> bool {
        let mut open = lock(&self.open);
        open.retain(|connection| !connection.closing.is_cancelled());
        let anonymous = open.iter().filter(|connection| connection.is_anonymous()).count();
        let mut candidates = open.iter().filter(|connection| connection.opened_at.elapsed() >= GRACE);
        let victim = if anonymous >= self.most_anonymous {
            candidates.find(|connection| connection.is_anonymous())
        } else if open.len() >= self.most {
            let idle = candidates.filter(|connection| connection.calls.is_empty());
            idle.min_by_key(|connection| *lock(&connection.last_call))
        } else {
            return true;
        };
        let Some(victim) = victim else { return false };
        victim.closing.cancel();
        true
    }
}

//! The handle of a replica's session. The task that owns the connection is in `postgres/session.rs`.

use std::{
    collections::BTreeSet,
    sync::{Arc, OnceLock},
    time::Duration,
};

use sha2::{Digest, Sha256};
use tokio::sync::{mpsc, oneshot, watch};

use crate::SessionEnded;

const FIRST_LOCK_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_LOCK_PAUSE: Duration = Duration::from_millis(100);

/// A replica's one lasting connection to Postgres.
///
/// The server releases a session's locks when the session ends, so a replica that crashes, freezes or
/// is cut off leaves none behind. A session never reconnects, because its locks may be another's by
/// then and it may have missed notifications. The replica must stop once [`Session::ended`] resolves.
///
/// Clones share the session, and their requests are carried out in the order they were made. The
/// session lasts until it fails, until [`Session::end`], or until every clone and lock is dropped.
#[derive(Clone)]
pub struct Session {
    pub(crate) requests: mpsc::UnboundedSender<Request>,
    /// The task sets this before it stops taking requests.
    pub(crate) end: Arc<OnceLock<SessionEnded>>,
}

pub(crate) enum Request {
    Join(i32),
    Heartbeat(oneshot::Sender<()>),
    WatchReplicas(oneshot::Sender<watch::Receiver<BTreeSet<i64>>>),
    Listen(Vec<String>, oneshot::Sender<mpsc::UnboundedReceiver<String>>),
    /// The task makes the lock from the session given here. If the caller has gone by then, the lock
    /// is dropped with the reply, and so released.
    TryLock(LockKey, Session, oneshot::Sender<Option<SessionLock>>),
    Unlock(LockKey),
    End,
}

/// The key of an advisory lock. Postgres keeps the two kinds apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockKey {
    /// One 64-bit number.
    Single(i64),
    /// Two 32-bit numbers. The first says what kind of thing is locked, and the second says which.
    Pair(i32, i32),
}

impl LockKey {
    /// Makes a key from the first eight bytes of the name's SHA-256 digest.
    pub fn from_name(name: &str) -> Self {
        let digest = Sha256::digest(name);
        Self::Single(i64::from_be_bytes(std::array::from_fn(|index| digest[index])))
    }
}

/// An advisory lock, which is held until it is dropped or its session ends.
pub struct SessionLock {
    pub(crate) key: LockKey,
    pub(crate) session: Session,
}

impl Drop for SessionLock {
    fn drop(&mut self) {
        self.session.send(Request::Unlock(self.key));
    }
}

impl Session {
    /// Makes `replica` one of the live replicas for as long as the session lasts. No other session
    /// may ever use the same id. Await [`Session::heartbeat`] to know that it has taken effect.
    pub fn join(&self, replica: i32) {
        self.send(Request::Join(replica));
    }

    /// Makes a round trip to the server after all earlier requests, and brings
    /// [`Session::watch_replicas`] up to date. The session also does this by itself once a second.
    pub async fn heartbeat(&self) -> Result<(), SessionEnded> {
        self.ask(Request::Heartbeat).await
    }

    /// Returns the ids of the live replicas as of the latest heartbeat. The channel closes when the
    /// session ends.
    pub async fn watch_replicas(&self) -> Result<watch::Receiver<BTreeSet<i64>>, SessionEnded> {
        self.ask(Request::WatchReplicas).await
    }

    /// Returns the payloads of the notifications that are sent on `channels` from now on. None is
    /// missed before the receiver closes, which it does when the session ends. Call it once.
    pub async fn listen(
        &self,
        channels: Vec<String>,
    ) -> Result<mpsc::UnboundedReceiver<String>, SessionEnded> {
        self.ask(|reply| Request::Listen(channels, reply)).await
    }

    /// Takes a lock, or returns `None` if another session holds it. Dropping the future leaves no lock.
    ///
    /// A session can take a lock that it holds, so the tasks of one replica must also exclude each
    /// other by some other means.
    pub async fn try_lock(&self, key: LockKey) -> Result<Option<SessionLock>, SessionEnded> {
        self.ask(|reply| Request::TryLock(key, self.clone(), reply)).await
    }

    /// Repeats [`Session::try_lock`] until it succeeds. Waiting inside the server would hold up the
    /// session's other requests.
    pub async fn lock(&self, key: LockKey) -> Result<SessionLock, SessionEnded> {
        let mut pause = FIRST_LOCK_PAUSE;
        loop {
            if let Some(lock) = self.try_lock(key).await? {
                return Ok(lock);
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_LOCK_PAUSE.min(pause * 2);
        }
    }

    /// Ends the session, which releases all of its locks.
    pub fn end(&self) {
        self.send(Request::End);
    }

    /// Waits until the session has ended, and returns why it did.
    pub async fn ended(&self) -> SessionEnded {
        self.requests.closed().await;
        // The task leaves no cause if its runtime shuts down.
        self.end.get().cloned().unwrap_or(SessionEnded::Requested)
    }

    /// Queues a request. There is nothing left to do for it if the session has ended.
    fn send(&self, request: Request) {
        let _ = self.requests.send(request);
    }

    async fn ask<T>(&self, request: impl FnOnce(oneshot::Sender<T>) -> Request) -> Result<T, SessionEnded> {
        let (reply, answer) = oneshot::channel();
        self.send(request(reply));
        // A request that is queued just as the session ends may never be dropped, so the end is awaited too.
        tokio::select! {
            biased;
            Ok(answer) = answer => Ok(answer),
            ended = self.ended() => Err(ended),
        }
    }
}

//! What replicas share through Postgres: their ids, locks, notifications and request rates.

use std::{collections::BTreeSet, io, time::Duration};

pub(crate) use berth_database::SessionLock;
use berth_database::{LockKey, Pool, SessionEnded, sql};
use tokio::sync::{mpsc, watch};

use super::{Result, Store, StoreError};

/// How many replicas can run at once. A replica's seat is the remainder of its id by this number, and
/// no two that run at once have the same seat.
pub(crate) const MAX_REPLICAS: i64 = 64;
/// The first half of the advisory lock whose second half is a seat.
const SEAT_LOCK: i32 = 0x4245_0002;
/// Every replica listens on this channel, and on one of its own.
const BROADCAST_CHANNEL: &str = "berth_svc";

/// A replica's session with Postgres. Its locks end when it does, which is at the latest when it is dropped.
pub(crate) struct Session {
    /// The replica's id, which is never used again.
    pub(crate) replica: i64,
    /// The ids of the live replicas. The channel closes when the session ends.
    pub(crate) live: watch::Receiver<BTreeSet<i64>>,
    session: berth_database::Session,
    pool: Pool,
    _seat: SessionLock,
}

impl Store {
    /// Opens this replica's session, which a store does once. It returns `None` on SQLite, which one
    /// process has to itself.
    pub(crate) async fn session(&self) -> Result<Option<Session>> {
        let Some(session) = self.pool.open_session().await? else { return Ok(None) };
        let (replica, seat) = self.take_seat(&session).await?;
        let live = session.watch_replicas().await?;
        tokio::spawn(log_if_lost(session.clone()));
        self.session.get_or_init(|| session.clone());
        Ok(Some(Session { replica, live, session, pool: self.pool.clone(), _seat: seat }))
    }

    /// Draws ids until one has a free seat, and returns that id with the lock on its seat.
    async fn take_seat(&self, session: &berth_database::Session) -> Result<(i64, SessionLock)> {
        // It goes round twice, because replicas that start at the same time draw some of the ids.
        for _ in 0..MAX_REPLICAS * 2 {
            let replica: i64 = sql!("SELECT nextval('replicas')").one(&self.pool).await?;
            let seat = LockKey::Pair(SEAT_LOCK, (replica % MAX_REPLICAS) as i32);
            if let Some(lock) = session.try_lock(seat).await? {
                return Ok((replica, lock));
            }
        }
        let message = format!("{MAX_REPLICAS} replicas use it already, which is the most");
        Err(sqlx::Error::Configuration(message.into()).into())
    }

    /// Returns what is sent to every replica or to `replica`. The channel closes when the session
    /// ends, and is closed from the start if there is no session.
    pub(crate) async fn listen(&self, replica: i64) -> Result<mpsc::UnboundedReceiver<String>> {
        let Some(session) = self.session.get() else { return Ok(mpsc::unbounded_channel().1) };
        Ok(session.listen(vec![channel(None), channel(Some(replica))]).await?)
    }

    /// Sends `text` to one replica, or to all if `replica` is `None`.
    pub(crate) async fn notify(&self, replica: Option<i64>, text: String) -> Result<()> {
        sql!("SELECT pg_notify($1, $2)", channel(replica), text).run(&self.pool).await?;
        Ok(())
    }

    /// Counts a call against a rate that all replicas share, and returns whether the call is allowed.
    /// Each call costs the time `step`, and a tenant may spend up to `burst` ahead of the clock.
    pub(crate) async fn pace(&self, tenant: &str, step: Duration, burst: Duration) -> Result<bool> {
        let upsert = "WITH clock AS (SELECT (extract(epoch FROM now()) * 1e6)::bigint AS at) \
            INSERT INTO paces SELECT $1, $2, at + $2 FROM clock ON CONFLICT (tenant) DO UPDATE SET step = $2, \
            paid_until = greatest(excluded.paid_until, CASE WHEN paces.step = $2 THEN paces.paid_until + $2 END) \
            WHERE paces.step != $2 OR paces.paid_until + $2 <= excluded.paid_until - $2 + $3";
        let upsert = sql!(upsert, tenant, step.as_micros() as i64, burst.as_micros() as i64);
        // This runs for every call, and a call counts whichever replica has taken it.
        let changed = upsert.unfenced().run(&self.pool).await?;
        Ok(changed == 1)
    }
}

async fn log_if_lost(session: berth_database::Session) {
    if let SessionEnded::Lost(cause) = session.ended().await {
        tracing::error!("the session with the database failed: {cause}");
    }
}

fn channel(replica: Option<i64>) -> String {
    match replica {
        Some(replica) => format!("{BROADCAST_CHANNEL}_{replica}"),
        None => BROADCAST_CHANNEL.into(),
    }
}

impl Session {
    /// Waits for the lock with this name. The wait ends at once if this session holds it already.
    pub(crate) async fn lock(&self, name: &str) -> Result<SessionLock, SessionEnded> {
        self.session.lock(LockKey::from_name(name)).await
    }

    /// Takes the lock with this name, or returns `None` if another replica holds it.
    pub(crate) async fn try_lock(&self, name: &str) -> Result<Option<SessionLock>, SessionEnded> {
        self.session.try_lock(LockKey::from_name(name)).await
    }

    /// Makes this replica one of the live ones, and fences its store: from now on, a write commits only
    /// while the session lasts. Await [`Self::refresh_membership`] before the next write.
    pub(crate) fn join(&self) {
        // The sequence `replicas` gives 32-bit numbers.
        let replica = self.replica as i32;
        self.session.join(replica);
        self.pool.fence(replica);
    }

    /// Brings `live` up to date, unless the session has ended.
    pub(crate) async fn refresh_membership(&self) {
        let _ = self.session.heartbeat().await;
    }

    /// Waits until the session has ended.
    pub(crate) async fn ended(&self) {
        self.session.ended().await;
    }

    /// Ends the session, so that the other replicas take over this one's work.
    pub(crate) fn end(&self) {
        self.session.end();
    }
}

impl Drop for Session {
    /// The replica must not count as alive once its seat is free.
    fn drop(&mut self) {
        self.end();
    }
}

impl From<SessionEnded> for StoreError {
    fn from(cause: SessionEnded) -> Self {
        Self(sqlx::Error::Io(io::Error::other(cause)))
    }
}

//! A replica's own connections to Postgres. Its locks belong to one session, so they end when it does.

use std::{collections::BTreeSet, time::Duration};

use sqlx::{
    Connection, Executor, PgConnection,
    postgres::{PgListener, PgPoolOptions},
};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, timeout, timeout_at},
};

use super::{
    Result, Store,
    open::configure,
    sql::{Pool, sql},
};

/// The first halves of advisory locks.
pub(super) const WRITE_LOCK: i32 = 0x4245_0000;
const LIVE_LOCKS: i32 = 0x4245_0001;
const SEAT_LOCKS: i32 = 0x4245_0002;

/// No two replicas that run at once have ids with the same remainder by this.
pub(crate) const SEATS: i64 = 64;
/// How soon a replica learns that another has gone.
const ROLL_CALL_EVERY: Duration = Duration::from_secs(1);
/// Shorter than the server's time_limit, so that a replica which is cut off gives up before it is replaced.
const TIMEOUT: Duration = Duration::from_secs(10);
const EVERYONE: &str = "berth_svc";

pub(crate) struct Session {
    pub(crate) replica: i64,
    orders: mpsc::UnboundedSender<Order>,
    /// Closed when the session has ended.
    pub(crate) live: watch::Receiver<BTreeSet<i64>>,
}

enum Order {
    Lock(i64, oneshot::Sender<Option<SessionLock>>),
    Unlock(i64),
    Join,
    RollCall(oneshot::Sender<()>),
    End,
}

/// Held until it is dropped.
pub(crate) struct SessionLock(i64, mpsc::UnboundedSender<Order>);

impl Drop for SessionLock {
    fn drop(&mut self) {
        let _ = self.1.send(Order::Unlock(self.0));
    }
}

impl Store {
    /// `None` for SQLite, which one process has to itself.
    pub(crate) async fn session(&self) -> Result<Option<Session>> {
        let Pool::Postgres(pool) = &self.pool else { return Ok(None) };
        let mut connection = PgConnection::connect_with(&pool.connect_options()).await?;
        configure(&mut connection).await?;
        connection.execute("SET idle_session_timeout = '15s'").await?;
        let seat = "SELECT id FROM (SELECT nextval('replicas') AS id) AS next WHERE pg_try_advisory_lock($1, (id % $2)::int)";
        for _ in 0..SEATS * 2 {
            let seat = sqlx::query_scalar(seat).bind(SEAT_LOCKS).bind(SEATS);
            if let Some(replica) = seat.fetch_optional(&mut connection).await? {
                let ((orders, queue), (roll, live)) =
                    (mpsc::unbounded_channel(), watch::channel(BTreeSet::new()));
                tokio::spawn(Holder { connection, replica, roll, orders: orders.clone() }.run(queue));
                return Ok(Some(Session { replica, orders, live }));
            }
        }
        Err(sqlx::Error::Configuration(format!("{SEATS} replicas use it already, which is the most").into())
            .into())
    }

    /// Passes on what is sent to every replica or to this one, until the connection ends.
    pub(crate) async fn listen(&self, replica: i64) -> Result<mpsc::UnboundedReceiver<String>> {
        let (sender, received) = mpsc::unbounded_channel();
        let Pool::Postgres(pool) = &self.pool else { return Ok(received) };
        let options = (*pool.connect_options()).clone();
        let own = PgPoolOptions::new().max_connections(1).max_lifetime(None).idle_timeout(None);
        let mut listener = PgListener::connect_with(&own.connect_lazy_with(options)).await?;
        // What was sent between two connections would be lost.
        listener.eager_reconnect(false);
        (&mut listener).execute("SET idle_session_timeout = 0").await?;
        listener.listen_all([EVERYONE, &channel(Some(replica))]).await?;
        tokio::spawn(async move {
            loop {
                let is_well = match timeout(TIMEOUT, listener.try_recv()).await {
                    Ok(Ok(Some(notice))) => sender.send(notice.payload().into()).is_ok(),
                    Ok(_) => false,
                    // A connection that a firewall has forgotten is silent too.
                    Err(_) => matches!(
                        timeout(TIMEOUT, sqlx::query("SELECT").execute(&mut listener)).await,
                        Ok(Ok(_))
                    ),
                };
                if !is_well {
                    break;
                }
            }
        });
        Ok(received)
    }

    /// To one replica, or to all.
    pub(crate) async fn notify(&self, replica: Option<i64>, text: String) -> Result<()> {
        sql!("SELECT pg_notify($1, $2)", channel(replica), text).run(&self.pool).await?;
        Ok(())
    }

    /// Counts a call against a rate that all replicas share. False if there is no room for it.
    pub(crate) async fn pace(&self, tenant: &str, step: Duration, burst: Duration) -> Result<bool> {
        let upsert = "WITH clock AS (SELECT (extract(epoch FROM now()) * 1e6)::bigint AS at) \
            INSERT INTO paces SELECT $1, $2, at + $2 FROM clock ON CONFLICT (tenant) DO UPDATE SET step = $2, \
            paid_until = greatest(excluded.paid_until, CASE WHEN paces.step = $2 THEN paces.paid_until + $2 END) \
            WHERE paces.step != $2 OR paces.paid_until + $2 <= excluded.paid_until - $2 + $3";
        let micros = |time: Duration| time.as_micros() as i64;
        Ok(sql!(upsert, tenant, micros(step), micros(burst)).run(&self.pool).await? == 1)
    }
}

fn channel(replica: Option<i64>) -> String {
    replica.map_or(EVERYONE.into(), |replica| format!("{EVERYONE}_{replica}"))
}

impl Session {
    /// The outer `None` means that the session has ended. A session can take a lock that it holds.
    pub(crate) async fn try_lock(&self, key: i64) -> Option<Option<SessionLock>> {
        let (reply, replied) = oneshot::channel();
        self.orders.send(Order::Lock(key, reply)).ok()?;
        replied.await.ok()
    }

    /// Makes this replica one of the live ones, from the next roll call.
    pub(crate) fn join(&self) {
        let _ = self.orders.send(Order::Join);
    }

    /// Brings `live` up to date.
    pub(crate) async fn call_roll(&self) {
        let (reply, replied) = oneshot::channel();
        let _ = self.orders.send(Order::RollCall(reply));
        let _ = replied.await;
    }

    pub(crate) async fn ended(&self) {
        self.orders.closed().await;
    }

    pub(crate) fn end(&self) {
        let _ = self.orders.send(Order::End);
    }
}

/// The task that owns the connection, so that no caller who gives up can leave a lock behind.
struct Holder {
    connection: PgConnection,
    replica: i64,
    roll: watch::Sender<BTreeSet<i64>>,
    orders: mpsc::UnboundedSender<Order>,
}

impl Holder {
    async fn run(mut self, mut queue: mpsc::UnboundedReceiver<Order>) {
        let mut roll_call_at = Instant::now();
        loop {
            let order = if roll_call_at <= Instant::now() {
                roll_call_at = Instant::now() + ROLL_CALL_EVERY;
                Order::RollCall(oneshot::channel().0)
            } else {
                match timeout_at(roll_call_at, queue.recv()).await {
                    Ok(Some(Order::End) | None) => {
                        return drop(timeout(TIMEOUT, self.connection.close()).await);
                    }
                    Ok(Some(order)) => order,
                    Err(_) => continue,
                }
            };
            match timeout(TIMEOUT, self.obey(order)).await {
                Ok(Ok(())) => {}
                Ok(Err(cause)) => return tracing::error!("the session with the database failed: {cause}"),
                Err(_) => return tracing::error!("the database does not answer"),
            }
        }
    }

    async fn obey(&mut self, order: Order) -> sqlx::Result<()> {
        let connection = &mut self.connection;
        match order {
            Order::Lock(key, reply) => {
                let lock = sqlx::query_scalar::<_, bool>("SELECT pg_try_advisory_lock($1)").bind(key);
                let _ = reply
                    .send(lock.fetch_one(connection).await?.then(|| SessionLock(key, self.orders.clone())));
            }
            Order::Unlock(key) => {
                _ = sqlx::query("SELECT pg_advisory_unlock($1)").bind(key).execute(connection).await?
            }
            Order::Join => {
                let lock =
                    sqlx::query("SELECT pg_advisory_lock($1, $2::int)").bind(LIVE_LOCKS).bind(self.replica);
                lock.execute(connection).await?;
            }
            Order::RollCall(reply) => {
                let select = "SELECT objid::bigint FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 2 AND granted \
                    AND classid = $1::oid AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
                let live = BTreeSet::from_iter(
                    sqlx::query_scalar::<_, i64>(select).bind(LIVE_LOCKS).fetch_all(connection).await?,
                );
                self.roll.send_if_modified(|old| std::mem::replace(old, live) != *old);
                let _ = reply.send(());
            }
            Order::End => {}
        }
        Ok(())
    }
}

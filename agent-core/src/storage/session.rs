//! A replica's one lasting connection to Postgres. It shows that the replica lives, holds its
//! locks, so that they end with it, and hears the others' news.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use sqlx::{
    Executor, PgPool,
    postgres::{PgListener, PgPoolOptions},
    query, query_scalar,
};
use tokio::{
    sync::{mpsc, oneshot},
    time::{sleep, timeout},
};

use super::{Database, Pool};
use crate::{Error, ErrorKind, Result};

/// The first half of the advisory lock whose second is a living replica's id.
pub(super) const LIFE_LOCK: i32 = 0x4246_0001;
pub(super) const CHANNEL: &str = "berth_agent";
const PING_EVERY: Duration = Duration::from_secs(1);
/// Less than the server waits, so a replica that is cut off stops before its runs are taken.
const ANSWER_WAIT: Duration = Duration::from_secs(8);
const SETTINGS: &str = "SET idle_session_timeout = '10s'";
const FIRST_LOCK_RETRY: Duration = Duration::from_millis(2);
const LAST_LOCK_RETRY: Duration = Duration::from_millis(100);

/// A thread has changed.
#[derive(Serialize, Deserialize)]
pub(crate) struct News {
    pub(crate) thread: String,
    pub(crate) cancels: bool,
}

enum Request {
    Lock(i64, oneshot::Sender<Option<Lock>>),
    Unlock(i64),
}

pub(crate) struct Session {
    database: Database,
    listener: PgListener,
    locks: Locks,
    requests: mpsc::UnboundedReceiver<Request>,
}

/// Locks between replicas. Tasks of one replica must take turns by other means.
#[derive(Clone)]
pub(crate) struct Locks(mpsc::UnboundedSender<Request>);

/// It is held until it is dropped.
pub(crate) struct Lock(i64, Locks);

impl Session {
    /// `None` with SQLite, which has one replica.
    pub(crate) async fn open(database: &Database) -> Result<Option<Self>> {
        let (Pool::Postgres(pool), Some(replica)) = (&database.pool, database.replica) else {
            return Ok(None);
        };
        let (listener, (sender, requests)) =
            (database.checked(join(pool, replica)).await?, mpsc::unbounded_channel());
        Ok(Some(Self { database: database.clone(), listener, locks: Locks(sender), requests }))
    }

    pub(crate) fn locks(&self) -> Locks {
        self.locks.clone()
    }

    /// Returns when the session is lost, after which the replica must do no more.
    pub(crate) async fn keep(mut self, hear: impl Fn(News)) -> Error {
        let mut pings = tokio::time::interval(PING_EVERY);
        let cause = loop {
            let request = tokio::select! {
                _ = pings.tick() => None,
                Some(request) = self.requests.recv() => Some(request),
                heard = self.listener.try_recv() => match heard {
                    Ok(Some(notice)) => {
                        if let Ok((sender, news)) = serde_json::from_str::<(i32, News)>(notice.payload())
                            && Some(sender) != self.database.replica
                        {
                            hear(news);
                        }
                        continue;
                    }
                    Ok(None) => break "it was closed".into(),
                    Err(cause) => break cause.to_string(),
                },
            };
            match timeout(ANSWER_WAIT, self.answer(request)).await {
                Ok(Ok(())) => {}
                Ok(Err(cause)) => break cause.to_string(),
                Err(_) => break "it does not answer".into(),
            }
        };
        let message = format!(
            "this replica lost its session with the database {} ({cause}), so others take over its runs; start it again",
            self.database.name
        );
        Error::new(ErrorKind::Storage, message)
    }

    async fn answer(&mut self, request: Option<Request>) -> sqlx::Result<()> {
        match request {
            None => _ = query("SELECT 1").execute(&mut self.listener).await?,
            Some(Request::Lock(key, reply)) => {
                let select = query_scalar("SELECT pg_try_advisory_lock($1)").bind(key);
                let is_taken: bool = select.fetch_one(&mut self.listener).await?;
                drop(reply.send(is_taken.then(|| Lock(key, self.locks.clone()))));
            }
            Some(Request::Unlock(key)) => {
                query("SELECT pg_advisory_unlock($1)").bind(key).execute(&mut self.listener).await?;
            }
        }
        Ok(())
    }
}

async fn join(pool: &PgPool, replica: i32) -> sqlx::Result<PgListener> {
    // A pool of its own, so that the connection and its locks go when the listener does.
    let own = PgPoolOptions::new().max_connections(1).max_lifetime(None).idle_timeout(None);
    let own = own.after_release(|_, _| Box::pin(async { Ok(false) }));
    let mut listener =
        PgListener::connect_with(&own.connect_lazy_with((*pool.connect_options()).clone())).await?;
    listener.eager_reconnect(false);
    listener.listen(CHANNEL).await?;
    (&mut listener).execute(SETTINGS).await?;
    query("SELECT pg_advisory_lock($1, $2)").bind(LIFE_LOCK).bind(replica).execute(&mut listener).await?;
    Ok(listener)
}

impl Locks {
    /// It asks again and again, since to wait in the server would hold up the session.
    pub(crate) async fn take(&self, name: &str) -> Option<Lock> {
        let hash = Sha256::digest(format!("{CHANNEL} {name}"));
        let key = i64::from_be_bytes(std::array::from_fn(|at| hash[at]));
        let mut pause = FIRST_LOCK_RETRY;
        loop {
            let (reply, answer) = oneshot::channel();
            self.0.send(Request::Lock(key, reply)).ok()?;
            if let Some(lock) = answer.await.ok()? {
                return Some(lock);
            }
            sleep(pause).await;
            pause = LAST_LOCK_RETRY.min(pause * 2);
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = self.1.0.send(Request::Unlock(self.0));
    }
}

impl Database {
    /// The replicas that live now.
    pub(crate) async fn replicas(&self) -> Result<Vec<i32>> {
        let Pool::Postgres(pool) = &self.pool else { return Ok(Vec::from_iter(self.replica)) };
        let select = query_scalar(
            "SELECT objid::INTEGER FROM pg_locks \
             WHERE locktype = 'advisory' AND classid = $1::OID AND objsubid = 2 AND mode = 'ExclusiveLock' AND granted \
             AND database = (SELECT oid FROM pg_database WHERE datname = current_database())",
        );
        self.checked(select.bind(LIFE_LOCK).fetch_all(pool)).await
    }
}

//! The agent service's use of its session with Postgres: named locks, and news of changed threads.

use berth_database::{LockKey, SessionEnded, Transaction};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::Database;
use crate::{Error, ErrorKind, Result};

/// A lock between replicas, which is held until it is dropped.
pub(crate) type Lock = berth_database::SessionLock;

const NEWS_CHANNEL: &str = "berth_agent";
/// It keeps the names of locks apart from those of a sandbox service on the same database.
const LOCK_PREFIX: &str = "berth_agent";

/// Tells the other replicas that a thread has changed.
#[derive(Serialize, Deserialize)]
pub(crate) struct News {
    pub(crate) thread: String,
    /// Whether the thread's run is being cancelled.
    pub(crate) cancels: bool,
}

impl News {
    pub(super) fn send_on_commit(self, transaction: &mut Transaction, sender: i32) {
        transaction.notify_on_commit(NEWS_CHANNEL, serde_json::json!([sender, self]).to_string());
    }
}

/// A replica's session. The replica counts as alive until this is dropped or the session is lost.
pub(crate) struct Session {
    database: Database,
    session: berth_database::Session,
    notifications: mpsc::UnboundedReceiver<String>,
}

impl Session {
    /// Makes the database's replica a live one. It returns `None` on SQLite, which has no other replicas.
    pub(crate) async fn open(database: &Database) -> Result<Option<Self>> {
        let Some(replica) = database.replica else { return Ok(None) };
        let Some(session) = database.checked(database.pool.open_session()).await? else { return Ok(None) };
        let failed = |cause: SessionEnded| database.failure(cause);
        let notifications = session.listen(vec![NEWS_CHANNEL.into()]).await.map_err(failed)?;
        session.join(replica);
        session.heartbeat().await.map_err(failed)?;
        Ok(Some(Self { database: database.clone(), session, notifications }))
    }

    pub(crate) fn locks(&self) -> Locks {
        Locks(self.session.clone())
    }

    /// Passes the other replicas' news to `hear`. It returns when the session is lost, and the replica
    /// must then stop.
    pub(crate) async fn keep(mut self, hear: impl Fn(News)) -> Error {
        while let Some(payload) = self.notifications.recv().await {
            if let Ok((sender, news)) = serde_json::from_str::<(i32, News)>(&payload)
                && Some(sender) != self.database.replica
            {
                hear(news);
            }
        }
        let cause = self.session.ended().await;
        let name = &self.database.name;
        let message = format!(
            "this replica lost its session with the database {name} ({cause}), so others take over its runs; start it again"
        );
        Error::new(ErrorKind::Storage, message)
    }
}

impl Drop for Session {
    /// Tasks that are still winding down may hold locks, and those must not keep the replica alive.
    fn drop(&mut self) {
        self.session.end();
    }
}

/// Takes locks that exclude other replicas. They do not exclude other tasks of this replica.
#[derive(Clone)]
pub(crate) struct Locks(berth_database::Session);

impl Locks {
    /// Waits for the lock `name`. It returns `None` if the session has ended.
    pub(crate) async fn take(&self, name: &str) -> Option<Lock> {
        self.0.lock(LockKey::from_name(&format!("{LOCK_PREFIX} {name}"))).await.ok()
    }
}

impl Database {
    /// Returns the ids of the replicas that are alive. On SQLite, only this handle's replica is.
    pub(crate) async fn replicas(&self) -> Result<Vec<i32>> {
        if !self.is_postgres() {
            return Ok(Vec::from_iter(self.replica));
        }
        self.checked(self.pool.live_replicas()).await
    }
}

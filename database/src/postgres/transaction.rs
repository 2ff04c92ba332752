//! Transactions on Postgres, and the fencing of their commits.

use std::{io, time::Duration};

use sqlx::{PgConnection, PgPool, PgTransaction, query, query_as, query_scalar};
use tokio::time::{sleep, timeout};

use super::PostgresPool;
use crate::error::Fenced;

const ASK_OUTCOME_EVERY: Duration = Duration::from_millis(100);
/// After this long, the server has ended an open transaction, or the replica has lost its session.
const OUTCOME_TIMEOUT: Duration = Duration::from_secs(15);

/// The Postgres side of a [`Transaction`](crate::Transaction).
pub struct PostgresTransaction {
    transaction: PgTransaction<'static>,
    pool: PostgresPool,
    /// The replica that must be alive for the commit to succeed.
    replica: Option<i32>,
    /// The channel and the payload.
    notification: Option<(&'static str, String)>,
}

impl PostgresPool {
    pub(crate) async fn begin(&self) -> sqlx::Result<PostgresTransaction> {
        // A statement must see what the last holder of a lock wrote, whatever the server's default level is.
        let transaction = self.connections.begin_with("BEGIN ISOLATION LEVEL READ COMMITTED").await?;
        let replica = self.replica.get().copied();
        Ok(PostgresTransaction { transaction, pool: self.clone(), replica, notification: None })
    }

    pub(crate) async fn begin_exclusive(&self) -> sqlx::Result<PostgresTransaction> {
        let mut transaction = self.begin().await?;
        let lock = query("SELECT pg_advisory_xact_lock($1, 0)").bind(self.settings.schema_lock);
        lock.execute(transaction.connection()).await?;
        Ok(transaction)
    }
}

impl PostgresTransaction {
    /// Returns sqlx's connection.
    pub fn connection(&mut self) -> &mut PgConnection {
        &mut self.transaction
    }

    pub(crate) fn fence(&mut self, replica: i32) {
        self.replica = Some(replica);
    }

    pub(crate) fn notify_on_commit(&mut self, channel: &'static str, payload: String) {
        self.notification = Some((channel, payload));
    }

    pub(crate) async fn commit(mut self) -> sqlx::Result<()> {
        if self.replica.is_none() && self.notification.is_none() {
            return self.transaction.commit().await;
        }
        let id = self.prepare_commit().await?;
        let Err(cause) = self.transaction.commit().await else { return Ok(()) };

        // Perhaps only the reply was lost. A caller that took that for a failure would abandon work
        // that is stored as under way, or would store the same change twice.
        match timeout(OUTCOME_TIMEOUT, has_committed(&self.pool.connections, &id)).await {
            Ok(true) => Ok(()),
            Ok(false) | Err(_) => Err(cause),
        }
    }

    /// Checks the fence, queues the notification and returns the transaction's id, in one round trip.
    async fn prepare_commit(&mut self) -> sqlx::Result<String> {
        // A live replica's session holds its liveness lock, so the lock can be had only if it is dead.
        let select = "SELECT coalesce(pg_try_advisory_xact_lock_shared($1, $2), FALSE), \
            pg_current_xact_id()::text, CASE WHEN $3 IS NOT NULL THEN pg_notify($3, $4)::text END";
        let (channel, payload) = self.notification.take().unzip();
        let select = query_as(select)
            .bind(self.pool.settings.liveness_lock)
            .bind(self.replica)
            .bind(channel)
            .bind(payload);
        let (is_dead, id): (bool, String) = select.fetch_one(self.connection()).await?;
        if is_dead {
            return Err(sqlx::Error::Io(io::Error::other(Fenced)));
        }
        Ok(id)
    }
}

/// Asks the server what became of the transaction `id`, until it knows.
async fn has_committed(pool: &PgPool, id: &str) -> bool {
    loop {
        let select = query_scalar::<_, Option<String>>("SELECT pg_xact_status($1::xid8)").bind(id);
        match select.fetch_one(pool).await.as_ref().map(Option::as_deref) {
            Ok(Some("in progress")) | Err(_) => sleep(ASK_OUTCOME_EVERY).await,
            Ok(status) => return status == Some("committed"),
        }
    }
}

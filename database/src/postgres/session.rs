//! The task that owns a session's connection.
//!
//! Callers only send it requests. So no caller that gives up can interrupt a statement, or leave a
//! lock behind.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use sqlx::{
    AssertSqlSafe, Executor,
    postgres::{PgListener, PgPoolOptions},
    query, query_scalar,
};
use tokio::{
    sync::{mpsc, watch},
    time::{MissedTickBehavior, interval, timeout},
};

use super::{PostgresPool, live_replicas};
use crate::{LockKey, PostgresSettings, Session, SessionEnded, SessionLock, session::Request};

/// This is also how soon a replica learns that another has gone.
const HEARTBEAT_EVERY: Duration = Duration::from_secs(1);

impl PostgresPool {
    pub(crate) async fn open_session(&self) -> sqlx::Result<Session> {
        // A listener needs a pool. This one closes the connection, and so releases its locks, as soon
        // as the listener is dropped.
        let own_pool = PgPoolOptions::new()
            .max_connections(1)
            .max_lifetime(None)
            .idle_timeout(None)
            .after_release(|_, _| Box::pin(async { Ok(false) }))
            .connect_lazy_with(self.options());
        let mut connection = PgListener::connect_with(&own_pool).await?;
        connection.eager_reconnect(false);
        let timeout_millis = self.settings.session_timeout.as_millis();
        let set_timeout = format!("SET idle_session_timeout = {timeout_millis}");
        (&mut connection).execute(AssertSqlSafe(set_timeout)).await?;

        let (requests, mut queue) = mpsc::unbounded_channel();
        let session = Session { requests, end: Arc::default() };
        let end = session.end.clone();
        let mut task = SessionTask {
            connection,
            settings: self.settings,
            live_replicas: watch::Sender::default(),
            notifications: None,
        };
        tokio::spawn(async move {
            let cause = task.run(&mut queue).await;
            end.get_or_init(|| cause);
        });
        Ok(session)
    }
}

struct SessionTask {
    connection: PgListener,
    settings: &'static PostgresSettings,
    live_replicas: watch::Sender<BTreeSet<i64>>,
    notifications: Option<mpsc::UnboundedSender<String>>,
}

impl SessionTask {
    /// Serves the session, and returns why it ended.
    async fn run(&mut self, queue: &mut mpsc::UnboundedReceiver<Request>) -> SessionEnded {
        let answer_timeout = self.settings.answer_timeout;
        let mut heartbeats = interval(HEARTBEAT_EVERY);
        heartbeats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let answered = tokio::select! {
                _ = heartbeats.tick() => timeout(answer_timeout, self.heartbeat()).await,
                request = queue.recv() => match request {
                    Some(Request::End) | None => return SessionEnded::Requested,
                    Some(request) => timeout(answer_timeout, self.carry_out(request)).await,
                },
                received = self.connection.try_recv() => match received {
                    Ok(Some(notification)) => {
                        self.pass_on(notification.payload());
                        continue;
                    }
                    Ok(None) => return SessionEnded::Lost("it was closed".into()),
                    Err(cause) => return SessionEnded::Lost(cause.to_string()),
                },
            };
            match answered {
                Ok(Ok(())) => {}
                Ok(Err(cause)) => return SessionEnded::Lost(cause.to_string()),
                Err(_) => return SessionEnded::Lost("it does not answer".into()),
            }
        }
    }

    /// Carries out one request. A reply that cannot be sent is dropped, because its caller has gone.
    async fn carry_out(&mut self, request: Request) -> sqlx::Result<()> {
        match request {
            Request::Join(replica) => {
                let lock = query("SELECT pg_advisory_lock($1, $2)").bind(self.settings.liveness_lock);
                lock.bind(replica).execute(&mut self.connection).await?;
            }
            Request::Heartbeat(reply) => {
                self.heartbeat().await?;
                let _ = reply.send(());
            }
            Request::WatchReplicas(reply) => {
                let mut receiver = self.live_replicas.subscribe();
                self.heartbeat().await?;
                receiver.mark_unchanged();
                let _ = reply.send(receiver);
            }
            Request::Listen(channels, reply) => {
                self.connection.listen_all(channels.iter().map(String::as_str)).await?;
                let (sender, receiver) = mpsc::unbounded_channel();
                self.notifications = Some(sender);
                let _ = reply.send(receiver);
            }
            Request::TryLock(key, session, reply) => {
                let is_taken = self.call_lock_function("pg_try_advisory_lock", key).await?;
                let _ = reply.send(is_taken.then(|| SessionLock { key, session }));
            }
            Request::Unlock(key) => {
                self.call_lock_function("pg_advisory_unlock", key).await?;
            }
            Request::End => unreachable!("`run` returns on this request"),
        }
        Ok(())
    }

    /// Keeps the server from ending the session. If anyone watches the live replicas, it reads those.
    async fn heartbeat(&mut self) -> sqlx::Result<()> {
        if self.live_replicas.is_closed() {
            query("SELECT 1").execute(&mut self.connection).await?;
            return Ok(());
        }
        let live = live_replicas(&mut self.connection, self.settings).await?;
        let live: BTreeSet<i64> = live.into_iter().map(i64::from).collect();
        if *self.live_replicas.borrow() != live {
            self.live_replicas.send_replace(live);
        }
        Ok(())
    }

    async fn call_lock_function(&mut self, function: &str, key: LockKey) -> sqlx::Result<bool> {
        let call = |parameters| query_scalar(AssertSqlSafe(format!("SELECT {function}({parameters})")));
        let select = match key {
            LockKey::Single(number) => call("$1").bind(number),
            LockKey::Pair(first, second) => call("$1, $2").bind(first).bind(second),
        };
        select.fetch_one(&mut self.connection).await
    }

    fn pass_on(&self, payload: &str) {
        if let Some(notifications) = &self.notifications {
            let _ = notifications.send(payload.into());
        }
    }
}

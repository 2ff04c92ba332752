//! The services that share one database: which of them run, taking locks, and asking each other.
//!
//! They talk through Postgres alone, so they need no address of each other. On SQLite there is only one
//! replica, which waits for nobody.

mod locks;
mod message;

use std::{
    collections::{BTreeSet, HashMap},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

use berth_proto::v1::Reason;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::{
    sync::{mpsc, watch},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use self::message::Envelope;
pub(crate) use self::{locks::NamedLock, message::Message};
use crate::{
    Error,
    domain::CallError,
    lock,
    store::{AuditEntry, Session, Store},
};

/// How long a replica waits for answers. This is longer than Postgres takes to end the session of a
/// replica that is frozen or cut off.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(25);

/// This lock is held while tenants, tokens or secrets change in the store and in every replica's memory.
/// Callers must not cancel such a change.
pub(crate) const ACCESS_LOCK: &str = "access";

pub(crate) struct Replicas {
    /// This replica's id. It is never used again, not even by the same program after a restart.
    pub(crate) id: i64,
    store: Store,
    session: Option<Session>,
    deaf: CancellationToken,
    locks: locks::Local,
    next_number: AtomicU64,
    /// Where the answers to each open question go, by the question's number.
    waiting: Mutex<HashMap<u64, mpsc::UnboundedSender<(i64, Value)>>>,
}

/// A message from another replica, which waits for [`Replicas::answer`].
pub(crate) struct Question {
    pub(crate) message: Message,
    from: i64,
    number: u64,
}

impl Replicas {
    pub(crate) async fn connect(store: Store) -> Result<Arc<Self>, CallError> {
        let session = store.session().await?;
        let id =
            session.as_ref().map_or_else(|| AuditEntry::micros(SystemTime::now()), |session| session.replica);
        let (deaf, locks, next_number, waiting) = Default::default();
        Ok(Arc::new(Self { id, store, session, deaf, locks, next_number, waiting }))
    }

    /// Joins the other replicas. From here on they wait for this one's answers, so it misses no change
    /// that it does not then load. `setting` is what all replicas must agree on.
    pub(crate) async fn join(
        self: &Arc<Self>,
        setting: Vec<(&'static str, String)>,
    ) -> Result<mpsc::UnboundedReceiver<Question>, Error> {
        let (questions, asked) = mpsc::unbounded_channel();
        let Some(session) = &self.session else { return Ok(asked) };
        let heard = self.store.listen(self.id).await.map_err(CallError::from)?;
        let own = json!(setting.iter().cloned().collect::<HashMap<_, _>>());
        tokio::spawn(self.clone().hear(heard, questions, own));
        session.join();
        session.refresh_membership().await;
        for theirs in self.ask::<HashMap<String, String>>(Message::Joined).await? {
            if let Some((what, _)) =
                setting.iter().find(|(what, own)| theirs.get(*what).is_some_and(|theirs| theirs != own))
            {
                self.leave();
                return Err(Error(format!(
                    "another replica on this database runs with {what}; give every replica the same `identity_dir` and runtime"
                )));
            }
        }
        Ok(asked)
    }

    async fn hear(
        self: Arc<Self>,
        mut heard: mpsc::UnboundedReceiver<String>,
        questions: mpsc::UnboundedSender<Question>,
        setting: Value,
    ) {
        let _deaf = self.deaf.clone().drop_guard();
        while let Some(text) = heard.recv().await {
            match serde_json::from_str(&text) {
                Ok(Envelope::Question { from, number, message }) if from != self.id => {
                    let question = Question { message, from, number };
                    if let (Message::Joined, Some(session)) = (&question.message, &self.session) {
                        session.refresh_membership().await;
                        self.answer(&question, setting.clone()).await;
                    } else {
                        let _ = questions.send(question);
                    }
                }
                Ok(Envelope::Answer { from, number, answer }) => {
                    lock(&self.waiting).get(&number).map(|asker| asker.send((from, answer)));
                }
                _ => {}
            }
        }
    }

    /// Makes a change that no replica may miss, and tells them. The message is stored first, so they
    /// find it even if the notification fails or this replica dies.
    pub(crate) async fn publish<T>(
        &self,
        message: Message,
        change: impl Future<Output = Result<T, CallError>>,
    ) -> Result<T, CallError> {
        if !self.is_shared() {
            return change.await;
        }
        let stored = self.store.add_to_outbox(json!(message).to_string()).await?;
        let changed = change.await;
        // A change that was reported as failed may have been committed all the same.
        self.tell(message).await?;
        // If this fails, the message is only acted on again until it expires.
        let _ = self.store.remove_from_outbox(stored).await;
        changed
    }

    /// The messages of [`Self::publish`] that not every replica has confirmed.
    pub(crate) async fn unconfirmed(&self) -> Result<Vec<Message>, CallError> {
        let stored = self.store.outbox().await?;
        Ok(stored.iter().filter_map(|text| serde_json::from_str(text).ok()).collect())
    }

    /// Returns once every other replica has acted on the message, or has gone.
    pub(crate) async fn tell(&self, message: Message) -> Result<(), CallError> {
        self.ask::<()>(message).await.map(drop)
    }

    /// Sends a message to every other replica, and collects the answers. A replica that is too old to
    /// know the message gives no answer.
    pub(crate) async fn ask<T: DeserializeOwned>(&self, message: Message) -> Result<Vec<T>, CallError> {
        let Some(mut live) = self.membership().filter(|_| self.has_others()) else { return Ok(Vec::new()) };
        let mut silent = live.borrow_and_update().clone();
        silent.remove(&self.id);
        let number = self.next_number.fetch_add(1, Ordering::Relaxed);
        let (sender, mut received) = mpsc::unbounded_channel();
        {
            let mut waiting = lock(&self.waiting);
            waiting.retain(|_, asker| !asker.is_closed());
            waiting.insert(number, sender);
        }
        let question = json!(Envelope::Question { from: self.id, number, message }).to_string();
        let mut answers = Vec::new();
        let gathered = async {
            self.send(None, question).await;
            while !silent.is_empty() {
                tokio::select! {
                    Some((from, answer)) = received.recv() => if silent.remove(&from) {
                        answers.extend(serde_json::from_value(answer).ok());
                    },
                    changed = live.changed() => {
                        changed.ok()?;
                        silent = &silent & &live.borrow_and_update();
                    }
                }
            }
            Some(())
        };
        match timeout(ANSWER_TIMEOUT, gathered).await {
            Ok(Some(())) => Ok(answers),
            _ => Err(CallError::new(
                Reason::Unavailable,
                "another replica of the service does not answer; try again",
            )),
        }
    }

    pub(crate) async fn answer(&self, question: &Question, answer: Value) {
        let answer = Envelope::Answer { from: self.id, number: question.number, answer };
        let _ = timeout(ANSWER_TIMEOUT, self.send(Some(question.from), json!(answer).to_string())).await;
    }

    /// Sends a notification, and retries until that succeeds, because the change that it tells of has
    /// been stored.
    async fn send(&self, to: Option<i64>, text: String) {
        while let Err(cause) = self.store.notify(to, text.clone()).await {
            tracing::warn!("cannot reach the other replicas: {cause}");
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }

    /// Whether the database is one that other replicas can share.
    pub(crate) fn is_shared(&self) -> bool {
        self.session.is_some()
    }

    pub(crate) fn has_others(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.live.borrow().len() > 1)
    }

    /// The ids of the replicas that are running, including this one.
    pub(crate) fn live(&self) -> BTreeSet<i64> {
        let mut live = self.membership().map(|roll| roll.borrow().clone()).unwrap_or_default();
        live.insert(self.id);
        live
    }

    /// Whether this is the oldest replica, which does the work that only one needs to do.
    pub(crate) fn is_oldest(&self) -> bool {
        self.live().first() == Some(&self.id)
    }

    /// The ids of the running replicas, which change when a replica comes or goes.
    pub(crate) fn membership(&self) -> Option<watch::Receiver<BTreeSet<i64>>> {
        self.session.as_ref().map(|session| session.live.clone())
    }

    /// Resolves if this replica has lost its locks or missed a message, after which it must not go on.
    pub(crate) async fn lost(&self) {
        let Some(session) = &self.session else { return std::future::pending().await };
        self.deaf.run_until_cancelled(session.ended()).await;
    }

    pub(crate) fn leave(&self) {
        self.session.as_ref().inspect(|session| session.end());
    }
}

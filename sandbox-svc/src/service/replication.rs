//! What one replica does for the others: it answers them, and takes over from those that have gone.
//! A service that is alone takes over from its own last run.

use std::{sync::Arc, time::Duration};

use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedReceiver;
use tracing::{info, warn};

use super::Service;
use crate::{
    domain::CallError,
    lifecycle::Activity,
    replicas::{ACCESS_LOCK, Message, Question},
};

const RETRY_AFTER: Duration = Duration::from_secs(2);
const READ_OUTBOX_EVERY: Duration = Duration::from_secs(1);
/// A replica that fails to read the outbox this many times in a row leaves the service.
const OUTBOX_ATTEMPTS: u32 = 30;

impl Service {
    /// Answers the other replicas' questions. It goes on while the service drains, since the others wait
    /// for this replica's answers until it has gone.
    pub(super) async fn keep_answering(self: Arc<Self>, mut questions: UnboundedReceiver<Question>) {
        while let Some(question) = questions.recv().await {
            let service = self.clone();
            tokio::spawn(async move {
                let replicas = &service.replicas;
                let mut acted = service.act_on(&question.message).await;
                if acted.is_err() {
                    tokio::time::sleep(RETRY_AFTER).await;
                    acted = service.act_on(&question.message).await;
                }
                match acted {
                    Ok(answer) => replicas.answer(&question, answer).await,
                    // The replica leaves, because it would otherwise go on with a token or a rule that no
                    // longer holds.
                    Err(_) => replicas.leave(),
                }
            });
        }
    }

    /// Acts on the messages in the store's outbox, which are the changes that have not reached every
    /// replica.
    pub(super) async fn keep_reading_outbox(self: Arc<Self>) {
        let mut failures = 0;
        while failures < OUTBOX_ATTEMPTS {
            tokio::time::sleep(READ_OUTBOX_EVERY).await;
            failures = if self.read_outbox().await.is_ok() { 0 } else { failures + 1 };
        }
        // The replica leaves, because it might otherwise go on with a token or a secret that no longer
        // holds.
        self.replicas.leave();
    }

    async fn read_outbox(&self) -> Result<(), CallError> {
        let replicas = &self.replicas;
        let messages = replicas.unconfirmed().await?;
        if messages.is_empty() {
            return Ok(());
        }
        // Without the lock, what is read here could undo a later change in memory.
        let _access_lock = replicas.lock(ACCESS_LOCK).await?;
        for message in &messages {
            self.act_on(message).await?;
        }
        Ok(self.store.expire_outbox().await?)
    }

    async fn act_on(&self, message: &Message) -> Result<Value, CallError> {
        let sandboxes = &self.sandboxes;
        Ok(match message {
            Message::Sandbox { owner } => json!(sandboxes.note_change(owner).await?),
            Message::Token { id } => json!(self.access.reload_token(id).await?),
            Message::Tenant { id } => json!(self.access.reload_tenant(id).await?),
            Message::Erased { tenant, key } => json!(self.note_erasure(tenant, key.as_deref()).await?),
            Message::Secret { tenant, name, key } => {
                json!(self.egress.secrets.reload(tenant, name, key).await?)
            }
            Message::Use { owner, idle_since } => json!(sandboxes.report_use(owner, *idle_since)),
            &Message::Left { ref owner, last_call, last_work } => {
                json!(sandboxes.note_use(owner, Activity { last_call, last_work, copying: false }))
            }
            Message::Victim { tenant, on_host, asked } => {
                json!(sandboxes.offer_victim(tenant, *on_host, asked))
            }
            Message::ShrinkPool => json!(sandboxes.remove_warm_sandbox().await),
            Message::Commands { tenant, digest } => json!(self.commands.report(tenant, digest)),
            Message::FlushAudit => json!(self.audit.flush().await.is_ok()),
            Message::Joined | Message::Unknown => Value::Null,
        })
    }

    /// Takes over the warm sandboxes, commands and sandboxes of the replicas that have gone.
    pub(super) async fn take_over(&self) -> Result<(), CallError> {
        let store = &self.store;
        let replicas = &self.replicas;
        // The store is read before the live replicas. A replica is known to all before it writes anything,
        // so one that has just joined cannot be taken for gone.
        let with_duties = store.replicas_with_duties().await?;
        let live = replicas.live();
        for gone in with_duties.into_iter().filter(|replica| !live.contains(replica)) {
            self.sandboxes.inherit_pool(gone).await?;
            self.commands.inherit(self.audit.inherit(gone).await?);
        }
        self.sandboxes.adopt_orphaned().await?;
        // The store logs a failure here, and the work is done at the next removal or start.
        let _ = store.blank_removed_history().await;
        if let Err(error) = self.snapshots.remove_abandoned().await {
            warn!("some unfinished snapshots are left until the next start: {}", error.message());
        }
        Ok(())
    }

    /// Takes over again whenever a replica comes or goes. `membership` must date from before the first
    /// takeover, so that no change is missed.
    pub(super) async fn keep_taking_over(
        self: Arc<Self>,
        mut membership: tokio::sync::watch::Receiver<std::collections::BTreeSet<i64>>,
    ) {
        while membership.changed().await.is_ok() {
            info!(replicas = membership.borrow_and_update().len(), "a replica has come or gone");
            self.sandboxes.reset_abandonment_clocks();
            while self.take_over().await.is_err() {
                tokio::time::sleep(RETRY_AFTER).await;
            }
        }
    }
}

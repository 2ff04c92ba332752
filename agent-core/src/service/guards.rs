//! The guards of a thread: those of its own agent, and of each thread that it is a background task of.

use std::sync::Arc;

use async_trait::async_trait;
use berth_client::Sandbox;
use serde::{Deserialize, Serialize};

use super::{Core, Record, ServiceError, ServiceResult, locks::LockedThread, record::Prompt};
use crate::{
    Agent, CallLimit, Context, Error, ErrorKind, Result, Thread,
    call_limit::Counts,
    redaction::Redactor,
    run::guards::{Counter, CountsChange, GuardChain, SharedCounts},
};

/// A thread above a background task.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Ancestor {
    id: String,
    agent: String,
}

/// The calls of a thread and of its tasks, under the limits of the thread's agent.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ThreadCounts {
    /// The user's prompt at which the limits for each prompt last started over.
    prompt_id: String,
    counts: Counts,
}

impl Core {
    /// Lists the threads above `record`, outermost first.
    pub(super) async fn ancestors(&self, record: &Record) -> ServiceResult<Vec<Ancestor>> {
        let mut ancestors = Vec::new();
        let mut parent = record.parent.clone();
        // A task that 0.1.0 made names only the thread that started it.
        while let Some(link) = parent.take() {
            if !link.ancestors.is_empty() {
                ancestors.splice(..0, link.ancestors);
            } else if let Some(above) = self.table.record(&link.id).await? {
                ancestors.insert(0, Ancestor { id: above.id, agent: above.agent });
                parent = above.parent;
            }
        }
        Ok(ancestors)
    }

    /// Lists the threads that will be above a new task of `parent`.
    pub(super) async fn ancestors_of_task(&self, parent: &Record) -> ServiceResult<Vec<Ancestor>> {
        let mut ancestors = self.ancestors(parent).await?;
        ancestors.push(Ancestor { id: parent.id.clone(), agent: parent.agent.clone() });
        Ok(ancestors)
    }

    /// Returns the redactor that cleans a request's text before any of it is stored for this thread.
    pub(super) async fn redactor(&self, record: &Record) -> ServiceResult<Redactor> {
        let mut guards = vec![self.hosted(&record.agent)?.guards()?];
        for ancestor in self.ancestors(record).await? {
            guards.push(self.hosted(&ancestor.agent)?.guards()?);
        }
        Ok(Redactor::of(guards.iter().map(|each| &**each)))
    }

    /// Returns a context that is bound by the guards above the thread. It counts calls in the thread's
    /// record, where the thread's tasks count theirs.
    pub(super) async fn guarded(
        self: &Arc<Self>,
        record: &Record,
        sandbox: Option<&Sandbox>,
        context: &Context,
    ) -> ServiceResult<Context> {
        let counter = |id: &str| Counter::Shared(Arc::new(InRecord { core: self.clone(), id: id.into() }));
        let mut above = GuardChain::default();
        for Ancestor { id, agent } in self.ancestors(record).await? {
            let hosted = self.hosted(&agent)?;
            let agent = hosted.build(sandbox.filter(|_| hosted.has_sandbox).cloned())?;
            above = above.with(agent.0.guards.clone(), counter(&id));
        }
        Ok(context.below(above, counter(&record.id)))
    }

    /// Starts the limits for each prompt over, once for each prompt of a user. The news of a task
    /// must not do so, or a model could renew its limits by having a task wake it.
    pub(super) async fn renew_counts(
        self: &Arc<Self>,
        id: &str,
        agent: &Agent,
        prompt: &Prompt,
    ) -> ServiceResult<()> {
        if !agent.0.guards.has_limits() {
            return Ok(());
        }
        let mut locked = self.lock_thread(id).await?;
        let kept = locked.counts().await?;
        if kept.prompt_id != prompt.id {
            kept.prompt_id.clone_from(&prompt.id);
            kept.counts.begin_prompt();
        }
        locked.commit(&[]).await
    }

    async fn change_counts(
        self: Arc<Self>,
        id: String,
        change: CountsChange,
    ) -> ServiceResult<Option<CallLimit>> {
        let mut locked = self.lock_thread(&id).await?;
        let reached = change(&mut locked.counts().await?.counts);
        if reached.is_none() {
            locked.commit(&[]).await?;
        }
        Ok(reached)
    }
}

impl LockedThread {
    async fn counts(&mut self) -> ServiceResult<&mut ThreadCounts> {
        if !self.exists() {
            let message = "the thread whose call limits bind this task was deleted; start a new thread";
            return Err(Error::new(ErrorKind::Other, message).into());
        }
        let kept = match self.record.counts.take() {
            Some(kept) => kept,
            // Version 0.1.0 counted in the thread's state.
            None => {
                let thread = Thread::open(self.core.store.clone(), &self.record.id).await?;
                let counts = Counts::read(&thread.state().slots.lock())?;
                ThreadCounts { prompt_id: String::new(), counts }
            }
        };
        Ok(self.record.counts.insert(kept))
    }
}

/// Counts in a thread's record, whose lock orders the changes of all its tasks on all replicas.
struct InRecord {
    core: Arc<Core>,
    id: String,
}

#[async_trait]
impl SharedCounts for InRecord {
    async fn change(&self, change: CountsChange) -> Result<Option<CallLimit>> {
        let changed = self.core.detached(self.core.clone().change_counts(self.id.clone(), change)).await;
        changed.map_err(|error: ServiceError| Error::new(ErrorKind::Storage, error.message()))
    }
}

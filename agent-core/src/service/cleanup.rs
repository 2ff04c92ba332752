//! A durable queue of what must be removed from the sandbox service.
//!
//! A cleanup is stored with the change that makes it necessary, or before a call whose result a crash
//! could leave without an owner. Each one checks the records before it removes anything, so it is safe
//! to run twice, on any replica, or when it has turned out not to be needed.

use std::{
    collections::BTreeSet,
    convert::Infallible,
    sync::Arc,
    time::{Duration, SystemTime},
};

use berth_client::{Client, ErrorKind, Sandbox};
use berth_proto::v1::Reason;
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::{Core, Record, ServiceResult, User, points::snapshot_name};
use crate::{Context, Offloaded};

const LOOK_EVERY: Duration = Duration::from_secs(1);
const AT_ONCE: usize = 8;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// The sandbox service can still be working on a call for this long after its caller has died.
const LONGEST_CALL: Duration = Duration::from_secs(3600);

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Cleanup {
    pub(super) id: String,
    pub(super) tenant: String,
    /// The user's name, which is empty if the user has been erased.
    pub(super) user: String,
    created_at: SystemTime,
    /// Whether it was stored ahead of a call, and so must look more than once for that call's result.
    is_precaution: bool,
    pub(super) job: Job,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Job {
    /// Deletes the snapshots that were made for a thread and that none of its points holds.
    Snapshots { thread: String, key: String },
    /// Destroys a branch's sandbox, unless a thread uses it.
    Branch { thread: String, key: String },
    /// Removes offloaded text from the user's sandboxes, unless a thread there refers to it.
    Text { thread: String, agent: String, key: Option<String>, text: Offloaded },
    /// Erases all that the sandbox service has under the key of an erased user's branch.
    EraseBranch { key: String },
}

impl Job {
    pub(super) fn sandbox_key(&self) -> Option<&str> {
        match self {
            Self::Snapshots { key, .. } | Self::Branch { key, .. } | Self::EraseBranch { key } => Some(key),
            Self::Text { key, .. } => key.as_deref(),
        }
    }
}

impl Cleanup {
    pub(super) fn of_tenant(tenant: &str, job: Job) -> Self {
        Self {
            id: uuid::Uuid::new_v4().simple().to_string(),
            tenant: tenant.into(),
            user: String::new(),
            created_at: SystemTime::now(),
            is_precaution: false,
            job,
        }
    }

    pub(super) fn new(record: &Record, job: Job) -> Self {
        Self { user: record.user.clone(), ..Self::of_tenant(&record.tenant, job) }
    }

    /// Makes a cleanup to store ahead of a call. Drop it from the queue once the call's result is in the
    /// record.
    pub(super) fn precaution(record: &Record, job: Job) -> Self {
        Self { is_precaution: true, ..Self::new(record, job) }
    }
}

enum Progress {
    Done,
    Later,
    /// An older thread's snapshot can bring the text back, so the cleanup is kept for the next restore.
    UntilRestore,
}

impl Core {
    pub(super) async fn work_through_cleanups(self: &Arc<Self>) -> Infallible {
        loop {
            match self.table.due_cleanups().await {
                Ok(due) => self.clean_up(due).await,
                Err(error) => warn!("cannot look for what is left to remove: {error}"),
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    /// Tries each of these cleanups once. Those that fail stay in the queue.
    pub(super) async fn clean_up(self: &Arc<Self>, cleanups: Vec<Cleanup>) {
        let attempt = |cleanup: Cleanup| {
            let core = self.clone();
            async move {
                if let Err(error) = core.attempt(&cleanup).await {
                    warn!(
                        tenant = cleanup.tenant,
                        "cannot update the queue of what is left to remove: {error}"
                    );
                }
            }
        };
        stream::iter(cleanups).for_each_concurrent(AT_ONCE, attempt).await;
    }

    async fn attempt(self: &Arc<Self>, cleanup: &Cleanup) -> crate::Result<()> {
        let age = cleanup.created_at.elapsed().unwrap_or_default();
        let progress = match self.carry_out(cleanup).await {
            Ok(Progress::Done) if cleanup.is_precaution && age < LONGEST_CALL => Progress::Later,
            Ok(progress) => progress,
            Err(error) if error.has_reason(Reason::TenantNotFound) => Progress::Done,
            Err(error) => {
                warn!(tenant = cleanup.tenant, "cannot yet remove what a thread left: {}", error.message());
                Progress::Later
            }
        };
        match progress {
            Progress::Done => self.table.finish_cleanup(&cleanup.id).await,
            Progress::Later => {
                let pause = (age / 4).clamp(LOOK_EVERY, LONGEST_PAUSE);
                self.table.postpone_cleanup(&cleanup.id, SystemTime::now() + pause).await
            }
            Progress::UntilRestore => self.table.shelve_cleanup(cleanup).await,
        }
    }

    async fn carry_out(self: &Arc<Self>, cleanup: &Cleanup) -> ServiceResult<Progress> {
        let client = self.sandboxes.in_tenant_with_id(&cleanup.tenant)?;
        match &cleanup.job {
            Job::Snapshots { thread, key } => {
                let locked = self.lock_thread_after_removal(thread).await?;
                // A run makes its snapshot without the lock, and records it afterwards.
                if locked.record.lifecycle.is_running() {
                    return Ok(Progress::Later);
                }
                for snapshot in client.snapshots(Some(key)).await? {
                    let has_point = locked
                        .record
                        .points
                        .iter()
                        .any(|point| point.snapshot.as_ref() == Some(&snapshot.id));
                    if snapshot.name == snapshot_name(thread) && !has_point {
                        none_if(ErrorKind::SnapshotNotFound, client.delete_snapshot(&snapshot.id).await)?;
                    }
                }
            }
            Job::Branch { thread, key } => {
                let _held = self.lock_thread_after_removal(thread).await?;
                if !self.table.sandbox_keys(&cleanup.tenant, &cleanup.user).await?.contains(key)
                    && let Some(sandbox) = none_if(ErrorKind::SandboxNotFound, client.get(key).await)?
                {
                    sandbox.destroy().await?;
                }
            }
            Job::Text { thread, agent, key, text } => {
                let _held = self.lock_thread_after_removal(thread).await?;
                let Some(key) = key else {
                    self.remove_text(cleanup, agent, None, text).await?;
                    return Ok(Progress::Done);
                };
                // A branch's sandbox starts as a copy, so it has the text of every thread of its source.
                let mut keys = self.table.sandbox_keys(&cleanup.tenant, &cleanup.user).await?;
                keys.insert(cleanup.user.clone());
                for each in keys {
                    let untagged = if each == *key { text.untagged.clone() } else { BTreeSet::new() };
                    let text = Offloaded { threads: text.threads.clone(), untagged };
                    self.remove_text(cleanup, agent, usable(&client, &each).await?, &text).await?;
                }
                return Ok(Progress::UntilRestore);
            }
            Job::EraseBranch { key } => client.erase_user(key).await?,
        }
        Ok(Progress::Done)
    }

    /// Removes text from the backend that the agent has with this sandbox.
    async fn remove_text(
        &self,
        cleanup: &Cleanup,
        agent: &str,
        sandbox: Option<Sandbox>,
        text: &Offloaded,
    ) -> ServiceResult<()> {
        let mut unused = Offloaded { threads: Vec::new(), untagged: text.untagged.clone() };
        let mut used_elsewhere = Offloaded::default();
        for thread in &text.threads {
            let keys = self.table.sandboxes_that_use_text(&cleanup.tenant, &cleanup.user, thread).await?;
            if keys.is_empty() {
                unused.threads.push(thread.clone());
            } else if sandbox.as_ref().is_some_and(|sandbox| !keys.contains(sandbox.key())) {
                used_elsewhere.threads.push(thread.clone());
            }
        }
        // An agent that has left the config is taken to have had the sandbox as its backend.
        let agent = self.agents.get(agent).map(|hosted| hosted.build(sandbox.clone())).transpose()?;
        let backend = agent.as_ref().map(|agent| &agent.0.backend);
        let root = backend.map_or("/", |backend| &backend.artifacts_root);
        let context = Context::new().with(User::new(&cleanup.tenant, &cleanup.user));
        match (backend, &sandbox) {
            (Some(backend), _) => unused.remove(&*backend.files, root, &context).await?,
            (None, Some(sandbox)) => unused.remove(sandbox, root, &context).await?,
            (None, None) => {}
        }
        // A route of the backend is shared with the other sandboxes, so only this one's own copy goes.
        if let Some(sandbox) = &sandbox {
            used_elsewhere.remove(sandbox, root, &context).await?;
        }
        Ok(())
    }
}

/// Returns the key's sandbox, unless there is none or its storage is lost.
async fn usable(client: &Client, key: &str) -> berth_client::Result<Option<Sandbox>> {
    let Some(sandbox) = none_if(ErrorKind::SandboxNotFound, client.get(key).await)? else { return Ok(None) };
    Ok((!sandbox.info().await?.storage_lost).then_some(sandbox))
}

/// Turns one kind of failure into `None`.
pub(super) fn none_if<T>(
    kind: ErrorKind,
    result: berth_client::Result<T>,
) -> berth_client::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == kind => Ok(None),
        result => result.map(Some),
    }
}

//! Restore points, and going back to one or branching from it.

use std::{sync::Arc, time::SystemTime};

use berth_client::{ErrorKind, Sandbox};
use berth_proto::v1::{self, Reason};
use serde_json::json;

use super::{
    Caller, Core, Record, ServiceError, ServiceResult,
    claims::Claim,
    cleanup::{Cleanup, Job, none_if},
    driver::RETRY_AFTER,
    lifecycle::Lifecycle,
    locks::{LockedThread, NamedLock},
    record::{Point, Prompt},
    threads::thread_id,
};
use crate::{State, Thread, ToolResult, subagents::background};

/// No user may have such a name, which would give them a branch's sandbox.
pub(super) const BRANCH_PREFIX: &str = "berth-branch-";
const MOST_POINTS: usize = 200;
const MOST_BRANCHES: usize = 10;

pub(super) fn snapshot_name(thread: &str) -> String {
    format!("thread {thread}")
}

/// A snapshot, and the cleanup that deletes it unless it gets a point.
struct SavedFiles {
    snapshot: String,
    cleanup: Cleanup,
}

impl Core {
    /// Makes the point before a prompt. Returns why the files could not be saved, if they could not.
    pub(super) async fn add_point_before_prompt(
        self: &Arc<Self>,
        record: &Record,
        prompt: &Prompt,
        state: &State,
        sandbox: Option<&Sandbox>,
    ) -> ServiceResult<Option<String>> {
        let last = record.points.last().and_then(|point| point.prompt.as_ref());
        if last.is_some_and(|(id, _)| *id == prompt.id) {
            return Ok(None);
        }
        let saved = self.save_files(record, sandbox).await;
        let problem = saved.as_ref().err().map(|error| error.message().to_owned());
        let saved = saved.unwrap_or_default();
        let mut locked = self.lock_thread(&record.id).await?;
        locked.commit_point(Some(prompt), state.messages().len() as u64, saved).await?;
        locked.prune().await?;
        Ok(problem)
    }

    async fn save_files(
        &self,
        record: &Record,
        sandbox: Option<&Sandbox>,
    ) -> ServiceResult<Option<SavedFiles>> {
        let Some(sandbox) = sandbox else { return Ok(None) };
        let job = Job::Snapshots { thread: record.id.clone(), key: sandbox.key().into() };
        let cleanup = Cleanup::precaution(record, job);
        self.table.add_cleanups(std::slice::from_ref(&cleanup)).await?;
        let snapshot = sandbox.snapshot(&snapshot_name(&record.id)).await?.id;
        Ok(Some(SavedFiles { snapshot, cleanup }))
    }

    pub(super) async fn rewind(
        self: &Arc<Self>,
        caller: &Caller,
        request: v1::RewindThreadRequest,
    ) -> ServiceResult<v1::Thread> {
        let mut locked = self.lock_thread_for(caller, &request.thread_id).await?;
        // A failed restore forgets the newest request id, so a request without one is given one.
        let request_id =
            if request.request_id.is_empty() { uuid::Uuid::new_v4().to_string() } else { request.request_id };
        if locked.record.is_repeated_request(&request_id)? {
            return Ok(locked.record.describe());
        }
        locked.record.check_not_running()?;
        let point = find_point(&locked.record, request.point, request.keep_files)?;
        self.check_growth(&locked.record).await?;
        let mut claim = None;
        let mut sandbox = None;
        if point.snapshot.is_some() {
            claim = Some(self.claim(&locked.record, Claim::Sandbox).await?);
            sandbox = self.sandbox(&locked.record).await?;
        }
        let replaced = match self.save_files(&locked.record, sandbox.as_ref()).await {
            // There are no files to replace, and the rewind is what brings some back.
            Err(error) if error.has_reason(Reason::StorageLost) => None,
            saved => saved?,
        };
        locked.record.rewinding = Some(Point { keeps_files: request.keep_files, ..point });
        locked.commit_point(None, locked.record.messages, replaced).await?;
        drop(claim);
        locked.finish_rewind().await?;
        Ok(locked.record.describe())
    }

    pub(super) async fn branch(
        self: &Arc<Self>,
        caller: &Caller,
        request: v1::BranchThreadRequest,
    ) -> ServiceResult<v1::Thread> {
        let locked = self.lock_thread_for(caller, &request.thread_id).await?;
        let source = locked.record.clone();
        self.check_task_choice(caller, &source)?;
        let id = thread_id(&source.tenant, &source.user, &request.request_id)?;
        if let Some(made) = self.table.record(&id).await?.filter(|made| !made.lifecycle.is_hidden()) {
            return Ok(made.describe());
        }
        let (checkpoint, snapshot) = if request.point == 0 {
            source.check_not_running()?;
            (self.table.checkpoints(&source.id).await?, None)
        } else {
            let point = find_point(&source, request.point, request.keep_files)?;
            (point.checkpoint, point.snapshot)
        };
        let thread = Thread::open(self.store.clone(), &source.id).await?;
        let mut state = state_at(&thread, checkpoint, request.keep_files).await?;
        background::forget(&mut state);
        let mut record = Record {
            sandbox_key: source.sandbox_key.as_ref().map(|_| format!("{BRANCH_PREFIX}{id}")),
            id,
            tenant: source.tenant.clone(),
            tenant_name: source.tenant_name.clone(),
            user: source.user.clone(),
            has_own_user: source.has_own_user,
            agent: source.agent.clone(),
            metadata: source.metadata.clone(),
            context: source.context.clone(),
            title: source.title.clone(),
            template: source.template.clone(),
            token_template: source.token_template.clone(),
            offloaded: source.offloaded.clone(),
            tags_all_text: source.tags_all_text,
            created_at: Some(SystemTime::now()),
            counts: source.counts.clone(),
            lifecycle: Lifecycle::unpublished(),
            ..Record::default()
        };
        record.replace_state(&state)?;

        // Whoever holds the lock of a thread that is not yet whole waits for no other thread's.
        let mut branch = self.lock_thread_after_removal(&record.id).await?;
        if branch.exists() {
            return Ok(branch.record.describe());
        }
        let Some(key) = record.sandbox_key.clone() else {
            branch.add(caller, record, &[]).await?;
            branch.complete(state).await?;
            return Ok(branch.record.describe());
        };
        let cleanup =
            Cleanup::precaution(&record, Job::Branch { thread: record.id.clone(), key: key.clone() });
        let counted = self.check_branches(&record).await?;
        branch.add(caller, record, std::slice::from_ref(&cleanup)).await?;
        drop(counted);
        let made = async {
            branch.record.sandbox_id = self.fork(&source, &key, snapshot).await?;
            branch.complete(state).await
        };
        if let Err(error) = made.await {
            drop(branch);
            self.clean_up(vec![cleanup]).await;
            return Err(error);
        }
        self.table.finish_cleanup(&cleanup.id).await?;
        self.table.unshelve_cleanups(&source.tenant, &source.user).await?;
        Ok(branch.record.describe())
    }

    /// Checks the limit on a user's branches. Keep the returned lock until the new branch is stored.
    async fn check_branches(&self, record: &Record) -> ServiceResult<NamedLock> {
        let guard = self.lock_named(&json!(["branches", record.tenant, record.user]).to_string()).await?;
        let keys = self.table.sandbox_keys(&record.tenant, &record.user).await?;
        if keys.iter().filter(|key| **key != record.user).count() >= MOST_BRANCHES {
            let message = format!("a user has at most {MOST_BRANCHES} branches with a sandbox; delete one");
            return Err(ServiceError::new(Reason::QuotaExceeded, message));
        }
        Ok(guard)
    }

    /// Copies the source's sandbox to `key`, restores `snapshot` there, and returns the copy's id.
    async fn fork(
        self: &Arc<Self>,
        source: &Record,
        key: &str,
        snapshot: Option<String>,
    ) -> ServiceResult<Option<String>> {
        let Some(sandbox) = self.sandbox(source).await? else { return Ok(None) };
        let fork = match sandbox.fork(key).await {
            // An attempt that a crash cut short made it.
            Err(error) if error.kind() == ErrorKind::SandboxExists => {
                self.sandboxes_of(source)?.get(key).await?
            }
            forked => forked?,
        };
        if let Some(snapshot) = snapshot {
            fork.restore(&snapshot).await?;
        }
        Ok(Some(fork.id().into()))
    }

    async fn delete_snapshot(&self, record: &Record, id: &str) -> berth_client::Result<()> {
        none_if(ErrorKind::SnapshotNotFound, self.sandboxes_of(record)?.delete_snapshot(id).await).map(drop)
    }
}

impl LockedThread {
    async fn commit_point(
        &mut self,
        prompt: Option<&Prompt>,
        messages: u64,
        saved: Option<SavedFiles>,
    ) -> ServiceResult<()> {
        let point = Point {
            number: self.record.points.last().map_or(0, |last| last.number) + 1,
            prompt: prompt.map(|prompt| (prompt.id.clone(), prompt.title())),
            checkpoint: self.core.table.checkpoints(&self.record.id).await?,
            messages,
            snapshot: saved.as_ref().map(|saved| saved.snapshot.clone()),
            at: SystemTime::now(),
            run_id: prompt.map(|_| self.record.run_id().into()).unwrap_or_default(),
            message_id: prompt.map(|prompt| prompt.message_id().into()).unwrap_or_default(),
            keeps_files: false,
        };
        self.record.points.push(point);
        self.commit(&[]).await?;
        if let Some(saved) = saved {
            self.core.table.finish_cleanup(&saved.cleanup.id).await?;
        }
        Ok(())
    }

    /// Deletes the oldest snapshots and points that are over their limits. A snapshot that cannot be deleted
    /// now keeps its point until the next time.
    async fn prune(&mut self) -> ServiceResult<()> {
        let kept = self.core.hosted(&self.record.agent)?.snapshots_to_keep().clamp(1, MOST_POINTS);
        let with_files =
            (0..self.record.points.len()).rev().filter(|at| self.record.points[*at].snapshot.is_some());
        let old: Vec<_> = with_files.skip(kept).collect();
        let mut excess = self.record.points.len().saturating_sub(MOST_POINTS);
        if old.is_empty() && excess == 0 {
            return Ok(());
        }
        for at in old {
            let id = self.record.points[at].snapshot.clone().unwrap_or_default();
            if self.core.delete_snapshot(&self.record, &id).await.is_ok() {
                self.record.points[at].snapshot = None;
            }
        }
        self.record.points.retain(|point| {
            let goes = excess > 0 && point.snapshot.is_none();
            excess -= usize::from(goes);
            !goes
        });
        self.commit(&[]).await
    }

    /// Carries out the rewind in the record, if there is one. Each step is safe to repeat. An outage is
    /// waited out with the sandbox still claimed: a restore that came later would wipe what other threads had
    /// done meanwhile.
    pub(super) async fn finish_rewind(&mut self) -> ServiceResult<()> {
        let Some(point) = self.record.rewinding.clone() else { return Ok(()) };
        if let Some(snapshot) = &point.snapshot {
            let restored = loop {
                let restoring = async {
                    let Some(sandbox) = self.core.sandbox(&self.record).await? else { return Ok(None) };
                    sandbox.restore(snapshot).await?;
                    Ok::<_, ServiceError>(Some(sandbox.id().to_owned()))
                };
                match restoring.await {
                    Err(error) if error.is_outage() => tokio::time::sleep(RETRY_AFTER).await,
                    restored => break restored,
                }
            };
            self.record.rewinding = restored.is_ok().then(|| Point { snapshot: None, ..point.clone() });
            if let Ok(sandbox_id) = &restored {
                self.record.sandbox_id.clone_from(sandbox_id);
                // The snapshot can hold the text of threads that have been deleted since.
                self.core.table.unshelve_cleanups(&self.record.tenant, &self.record.user).await?;
            } else {
                // The request is forgotten, so that a repeat of it fails again and is not taken as done.
                self.record.requests.pop_front();
            }
            self.commit(&[]).await?;
            restored?;
        }
        let mut thread = Thread::open(self.core.store.clone(), &self.record.id).await?;
        *thread.state_mut() = state_at(&thread, point.checkpoint, point.keeps_files).await?;
        thread.save().await?;
        self.record.replace_state(thread.state())?;
        self.record.rewinding = None;
        self.record.run_offset = self.core.table.next_offset(&self.record.id).await?;
        self.commit(&[("rewound".into(), json!({"point": point.number}))]).await?;
        self.prune().await
    }
}

async fn state_at(thread: &Thread, checkpoint: u64, keeps_files: bool) -> crate::Result<State> {
    let mut state = if checkpoint == 0 { State::default() } else { thread.state_at(checkpoint).await? };
    if keeps_files {
        state.files = thread.state().files.clone();
    }
    // Pending calls are ended and not run again, since the files may hold their effects already. Calls that
    // wait for approval have not run, so they stay.
    if state.approvals().is_empty() && state.pending_calls().next().is_some() {
        state.end_turn("the thread was rewound or branched during this call, so what it did is unknown");
    }
    // An approval is for one call. Without this, each copy of the thread could run it again.
    for pending in state.phase.calls_mut() {
        if pending.progress.result.is_none() && (pending.progress.approved || pending.progress.edited) {
            let cause =
                "the thread was rewound or branched after this call was approved, so it was not run here";
            pending.progress.result = Some(ToolResult::error(&pending.invocation.call, cause));
        }
    }
    Ok(state)
}

/// Finds a restore point. It is returned without its snapshot if the files are to stay.
fn find_point(record: &Record, number: u64, keep_files: bool) -> ServiceResult<Point> {
    let invalid = |message: String| ServiceError::new(Reason::InvalidArgument, message);
    let point = record.points.iter().find(|point| point.number == number).cloned();
    let point = point.ok_or_else(|| {
        invalid(format!("the thread has no point {number}; `berth thread points` lists them"))
    })?;
    if point.snapshot.is_none() && record.sandbox_key.is_some() && !keep_files {
        return Err(invalid(format!(
            "point {number} has no snapshot of the files; ask to keep the files as they are, or set the agent's `snapshots`"
        )));
    }
    Ok(Point { snapshot: point.snapshot.filter(|_| !keep_files), ..point })
}

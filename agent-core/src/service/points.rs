//! Restore points, and going back to one or branching from it.

use std::{sync::Arc, time::SystemTime};

use berth_client::{ErrorKind, Sandbox};
use berth_proto::v1::{self, Reason};
use serde_json::json;

use super::{
    Answer, Caller, Core, Record, Refusal,
    claims::Need,
    driver::RETRY_AFTER,
    held::Held,
    record::{Point, Prompt},
    threads::thread_id,
};
use crate::{State, Thread, subagents::background};

/// No user may have such a name, which would give them a branch's sandbox.
pub(super) const BRANCH_PREFIX: &str = "berth-branch-";
const MOST_POINTS: usize = 200;
const MOST_BRANCHES: usize = 10;

impl Core {
    /// Makes the point before a prompt. Returns why the files could not be saved, if they could not.
    pub(super) async fn mark_turn(
        self: &Arc<Self>,
        record: &Record,
        prompt: &Prompt,
        state: &State,
        sandbox: Option<&Sandbox>,
    ) -> Answer<Option<String>> {
        let last = record.points.last().and_then(|point| point.prompt.as_ref());
        if last.is_some_and(|(id, _)| *id == prompt.id) {
            return Ok(None);
        }
        let snapshot = save_files(record, sandbox).await;
        let problem = snapshot.as_ref().err().map(ToString::to_string);
        let mut held = self.hold(&record.id).await?;
        held.add_point(Some(prompt), state.messages().len() as u64, snapshot.unwrap_or_default()).await?;
        held.commit(&[]).await?;
        held.prune().await?;
        Ok(problem)
    }

    pub(super) async fn rewind(
        self: &Arc<Self>,
        caller: &Caller,
        request: v1::RewindThreadRequest,
    ) -> Answer<v1::Thread> {
        let mut held = self.hold_for(caller, &request.thread_id).await?;
        // A failed restore forgets the newest id, so there must be one.
        let request_id = Some(request.request_id).filter(|id| !id.is_empty());
        if !held.record.repeats(&request_id.unwrap_or_else(|| uuid::Uuid::new_v4().to_string()))? {
            held.record.check_not_running()?;
            let point = point(&held.record, request.point, request.keep_files)?;
            let (mut claim, mut sandbox) = (None, None);
            if point.snapshot.is_some() {
                claim = Some(self.claim(&held.record, Need::Sandbox).await?);
                sandbox = self.sandbox(&held.record).await?;
            }
            let replaced = save_files(&held.record, sandbox.as_ref()).await?;
            held.add_point(None, held.record.messages, replaced).await?;
            held.record.rewinding = Some(point);
            held.commit(&[]).await?;
            drop(claim);
            held.finish_rewind().await?;
        }
        Ok(held.record.describe())
    }

    pub(super) async fn branch(
        self: &Arc<Self>,
        caller: &Caller,
        request: v1::BranchThreadRequest,
    ) -> Answer<v1::Thread> {
        let held = self.hold_for(caller, &request.thread_id).await?;
        let source = held.record.clone();
        let id = thread_id(&source.tenant, &source.user, &request.request_id)?;
        if let Some(made) = self.table.record(&id).await? {
            return Ok(made.describe());
        }
        let (checkpoint, snapshot) = if request.point == 0 {
            source.check_not_running()?;
            (self.table.checkpoints(&source.id).await?, None)
        } else {
            point(&source, request.point, request.keep_files)
                .map(|point| (point.checkpoint, point.snapshot))?
        };
        let (_room, branches) = self.check_room(&source).await?;
        if branches >= MOST_BRANCHES && source.sandbox_key.is_some() {
            let message = format!("a user has at most {MOST_BRANCHES} branches with a sandbox; delete one");
            return Err(Refusal::new(Reason::QuotaExceeded, message));
        }
        let mut state = state_at(&Thread::open(self.store.clone(), &source.id).await?, checkpoint).await?;
        background::forget(&mut state);
        let Record { tenant, user, agent, title, template, token_template, updated_at, .. } = source.clone();
        let mut record = Record {
            tenant,
            user,
            agent,
            title,
            template,
            token_template,
            updated_at,
            sandbox_key: source.sandbox_key.as_ref().map(|_| format!("{BRANCH_PREFIX}{id}")),
            id,
            created_at: Some(SystemTime::now()),
            ..Record::default()
        };
        record.adopt(&state);

        let fork = match self.sandbox(&source).await?.zip(record.sandbox_key.as_ref()) {
            Some((sandbox, key)) => Some(match sandbox.fork(key).await {
                // An attempt that a crash cut short made it.
                Err(error) if error.kind() == ErrorKind::SandboxExists => {
                    self.sandboxes_of(&source)?.get(key).await?
                }
                forked => forked?,
            }),
            None => None,
        };
        let stored = async {
            if let Some((fork, snapshot)) = fork.as_ref().zip(snapshot) {
                fork.restore(&snapshot).await?;
            }
            let mut thread = Thread::open(self.store.clone(), &record.id).await?;
            *thread.state_mut() = state;
            thread.save().await?;
            Ok(self.table.save(&record, &[]).await?)
        };
        let stored: Answer<()> = stored.await;
        if let (Err(_), Some(fork)) = (&stored, fork) {
            let _ = fork.destroy().await;
        }
        stored.map(|()| record.describe())
    }

    pub(super) async fn delete_snapshot(&self, record: &Record, id: &str) -> berth_client::Result<()> {
        match self.sandboxes_of(record)?.delete_snapshot(id).await {
            Err(error) if error.kind() != ErrorKind::SnapshotNotFound => Err(error),
            _ => Ok(()),
        }
    }
}

impl Held {
    async fn add_point(
        &mut self,
        prompt: Option<&Prompt>,
        messages: u64,
        snapshot: Option<String>,
    ) -> Answer<()> {
        let point = Point {
            number: self.record.points.last().map_or(0, |last| last.number) + 1,
            prompt: prompt.map(|prompt| (prompt.id.clone(), prompt.title())),
            checkpoint: self.core.table.checkpoints(&self.record.id).await?,
            messages,
            snapshot,
            at: SystemTime::now(),
        };
        self.record.points.push(point);
        Ok(())
    }

    /// A snapshot that cannot be deleted now keeps its point until the next time.
    async fn prune(&mut self) -> Answer<()> {
        let kept = self.core.hosted(&self.record.agent)?.snapshots.clamp(1, MOST_POINTS);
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

    /// Each step is safe to repeat. An outage is waited out with the sandbox still claimed: a
    /// restore that came later would wipe what other threads had done meanwhile.
    pub(super) async fn finish_rewind(&mut self) -> Answer<()> {
        let Some(point) = self.record.rewinding.clone() else { return Ok(()) };
        if let Some(snapshot) = &point.snapshot {
            let restored = loop {
                let restoring = async {
                    let Some(sandbox) = self.core.sandbox(&self.record).await? else { return Ok(()) };
                    sandbox.restore(snapshot).await
                };
                match restoring.await {
                    Err(error) if matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Unavailable) => {
                        tokio::time::sleep(RETRY_AFTER).await;
                    }
                    restored => break restored,
                }
            };
            self.record.rewinding = restored.is_ok().then(|| Point { snapshot: None, ..point.clone() });
            if restored.is_err() {
                // So that the same request fails again, and does not pass for done.
                self.record.requests.pop_front();
            }
            self.commit(&[]).await?;
            restored?;
        }
        let mut thread = Thread::open(self.core.store.clone(), &self.record.id).await?;
        *thread.state_mut() = state_at(&thread, point.checkpoint).await?;
        thread.save().await?;
        self.record.adopt(thread.state());
        (self.record.rewinding, self.record.run_offset) =
            (None, self.core.table.next_offset(&self.record.id).await?);
        self.commit(&[("rewound".into(), json!({"point": point.number}))]).await?;
        self.prune().await
    }
}

async fn save_files(record: &Record, sandbox: Option<&Sandbox>) -> berth_client::Result<Option<String>> {
    let Some(sandbox) = sandbox else { return Ok(None) };
    Ok(Some(sandbox.snapshot(&format!("thread {}", record.id)).await?.id))
}

async fn state_at(thread: &Thread, checkpoint: u64) -> crate::Result<State> {
    let mut state = if checkpoint == 0 { State::default() } else { thread.state_at(checkpoint).await? };
    // Unless they still wait for approval, the files may hold their effects already.
    if state.approvals().is_empty() && state.pending_calls().next().is_some() {
        state.end_turn("the thread was rewound or branched during this call, so what it did is unknown");
    }
    Ok(state)
}

/// With no snapshot if the files are to stay.
fn point(record: &Record, number: u64, keep_files: bool) -> Answer<Point> {
    let invalid = |message: String| Refusal::new(Reason::InvalidArgument, message);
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

//! The task that carries out a run, and what follows one.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use berth_client::Sandbox;
use berth_proto::v1::Reason;
use futures_util::{FutureExt, future::BoxFuture};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::{
    Core, Record, ServiceError, ServiceResult,
    claims::Claim,
    lock,
    locks::{LiveThread, LockedThread},
    record::{Prompt, ThreadStatus},
    table::Entry,
    thread_host::ThreadHost,
};
use crate::{Context, Event, Message, Slot, State, Status, Thread, host::Host, subagents::background};

pub(super) const RETRY_AFTER: Duration = Duration::from_secs(1);
/// How many times a run asks a sandbox service that is out of reach, as just after a reboot.
const SANDBOX_ATTEMPTS: u32 = 300;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum RunCause {
    Prompt,
    Resume,
    Restart,
    Task,
}

/// What the state has had from the record. It is saved with the state, so nothing is taken twice.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct AppliedInputs {
    prompt_id: String,
    sandbox_id: Option<String>,
}

impl Slot for AppliedInputs {
    const KEY: &'static str = "berth.service";
}

struct Outcome {
    ended: Result<Status, String>,
    state: Option<State>,
}

impl LockedThread {
    /// Stores the thread as running, after the `ending` of the run before, and has a task run it.
    pub(super) async fn begin(
        &mut self,
        claim_kind: Claim,
        cause: RunCause,
        ending: Option<Entry>,
    ) -> ServiceResult<()> {
        // A thread that is stored as running has its place already.
        let is_counted = ending.is_some() || cause == RunCause::Restart;
        let _claim = if is_counted { None } else { Some(self.core.claim(&self.record, claim_kind).await?) };
        let record = &mut self.record;
        record.replica = self.core.replica;
        record.status = ThreadStatus::Running;
        (record.answer, record.error, record.approvals) = Default::default();
        if cause != RunCause::Restart {
            record.has_news = false;
            record.run_offset = self.core.table.next_offset(&record.id).await? + u64::from(ending.is_some());
        }
        let prompt = record.prompt.as_ref().filter(|_| cause == RunCause::Prompt).map(|prompt| &prompt.text);
        let started = ("run_started".into(), json!({"cause": cause, "prompt": prompt}));
        self.commit(&Vec::from_iter(ending.into_iter().chain([started]))).await?;
        let context = Context::new();
        if self.record.cancelling {
            context.cancel();
        }
        *lock(&self.live.context) = context.clone();
        let abort = CancellationToken::new();
        *lock(&self.live.abort) = abort.clone();
        self.core.spawn(self.core.clone().drive(self.live.clone(), self.record.clone(), context, abort));
        Ok(())
    }
}

impl Core {
    fn drive(
        self: Arc<Self>,
        live: Arc<LiveThread>,
        record: Record,
        context: Context,
        abort: CancellationToken,
    ) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let host = Arc::new(ThreadHost::new(self.clone(), &record));
            let context = context
                .with(record.owner())
                .with::<Arc<dyn Host>>(host.clone())
                .with(self.mcp_sessions.clone());
            let running =
                self.record_events(&record.id, &live, context, |context| self.run(&record, context));
            let outcome = match abort.run_until_cancelled(running).await {
                Some((Outcome { ended: Ok(Status::Cancelled), state }, Some(over_limit))) => {
                    Outcome { ended: Err(over_limit.message().into()), state }
                }
                Some((outcome, _)) => outcome,
                None => Outcome { ended: Ok(Status::Cancelled), state: None },
            };
            let watch = host.take_remote_task_watch();
            let has_remote_tasks = watch.is_some();
            retry_until_done(&record.id, || self.store_end_of_run(&record.id, &outcome, has_remote_tasks))
                .await;
            retry_until_done(&record.id, || self.notify_parent(&record.id)).await;
            drop(outcome);
            if let Some(watch) = watch {
                self.watch_remote_tasks(&record, &live, watch).await;
            }
        })
    }

    async fn run(self: &Arc<Self>, record: &Record, context: Context) -> Outcome {
        let mut thread = match Thread::open(self.store.clone(), &record.id).await {
            Ok(thread) => thread,
            Err(error) => return Outcome { ended: Err(error.to_string()), state: None },
        };
        let ended = match AssertUnwindSafe(self.advance(record, &mut thread, &context)).catch_unwind().await {
            Ok(ended) => ended.map_err(|error| error.message().into()),
            Err(_) => Err("a tool or middleware panicked; the service's log has more".into()),
        };
        Outcome { ended, state: Some(std::mem::take(thread.state_mut())) }
    }

    async fn advance(
        self: &Arc<Self>,
        record: &Record,
        thread: &mut Thread,
        context: &Context,
    ) -> ServiceResult<Status> {
        if !context.is_cancelled() {
            self.check_size(self.table.size(&record.id).await?).await?;
        }
        let (hosted, sandbox) = (self.hosted(&record.agent)?, self.await_sandbox(record, context).await?);
        if let Some(sandbox) = &sandbox {
            self.check_storage(record, sandbox, context).await?;
        }
        let (agent, mut applied) = (hosted.build(sandbox.clone())?, thread.state().slot::<AppliedInputs>()?);
        let context = &self.guarded(record, sandbox.as_ref(), context).await?;
        let sandbox_id = sandbox.as_ref().map(|sandbox| sandbox.id().to_owned());
        if std::mem::replace(&mut applied.sandbox_id, sandbox_id) != applied.sandbox_id {
            let state = thread.state_mut();
            state.reload_instructions();
            // A new sandbox does not know their ids, and would run them a second time.
            if state.has_open_commands() && state.approvals().is_empty() {
                state.end_turn("its sandbox is gone, so what this call did is unknown");
            }
        }
        for (id, decision) in &record.decisions {
            // It fails if it was applied before a restart.
            let _ = thread.state_mut().decide(id, decision.clone());
        }
        if let Some(prompt) = record.prompt.as_ref().filter(|prompt| prompt.id != applied.prompt_id) {
            if let Some(text) = &prompt.text {
                if thread.state().pending_calls().next().is_some() {
                    let mut cancelled = context.clone();
                    cancelled.cancellation = Default::default();
                    cancelled.cancel();
                    let _ = thread.run(&agent, &cancelled).await?;
                }
                thread.save().await?;
                let saved = sandbox.as_ref().filter(|_| hosted.snapshots > 0 && record.parent.is_none());
                if let Some(problem) =
                    self.add_point_before_prompt(record, prompt, thread.state(), saved).await?
                {
                    context.emit(Event::Warning(format!(
                        "the files before this prompt were not saved: {problem}"
                    )));
                }
                self.renew_counts(&record.id, &agent, prompt).await?;
                background::set_woken(thread.state_mut(), false)?;
                thread.state_mut().prompt(Message::user(text));
            } else {
                background::set_woken(thread.state_mut(), true)?;
            }
            applied.prompt_id.clone_from(&prompt.id);
        }
        thread.state_mut().set_slot(&applied)?;
        Ok(thread.run(&agent, context).await?)
    }

    async fn await_sandbox(
        self: &Arc<Self>,
        record: &Record,
        context: &Context,
    ) -> ServiceResult<Option<Sandbox>> {
        for _ in 1..SANDBOX_ATTEMPTS {
            match self.sandbox(record).await {
                Err(error) if error.is_outage() || error.has_reason(Reason::RuntimeUnavailable) => {
                    if context.unless_cancelled(tokio::time::sleep(RETRY_AFTER)).await.is_none() {
                        break;
                    }
                }
                acquired => return acquired,
            }
        }
        self.sandbox(record).await
    }

    /// The model's messages speak of files, so the user must hear it if those are gone.
    async fn check_storage(
        self: &Arc<Self>,
        record: &Record,
        sandbox: &Sandbox,
        context: &Context,
    ) -> ServiceResult<()> {
        let key = sandbox.key();
        if !context.is_cancelled() && sandbox.info().await?.storage_lost {
            let message = format!(
                "the sandbox {key:?} has lost its storage; rewind the thread to a point that has files, restore a \
                 snapshot, or start with no files by `berth reset`, and then resume the thread"
            );
            return Err(ServiceError::new(Reason::StorageLost, message));
        }
        if record.sandbox_id.as_deref() != Some(sandbox.id()) {
            if record.sandbox_id.is_some() {
                context.emit(Event::Warning(format!(
                    "the sandbox {key:?} was deleted since this thread's last run, so its files are gone; this run \
                     has a new one"
                )));
            }
            let mut locked = self.lock_thread(&record.id).await?;
            locked.record.sandbox_id = Some(sandbox.id().into());
            locked.commit(&[]).await?;
        }
        Ok(())
    }

    async fn store_end_of_run(
        self: &Arc<Self>,
        id: &str,
        outcome: &Outcome,
        has_remote_tasks: bool,
    ) -> ServiceResult<()> {
        let mut locked = self.lock_thread(id).await?;
        if locked.record.removing {
            locked.record.status = ThreadStatus::Cancelled;
            return locked.commit(&[]).await;
        }
        let record = &mut locked.record;
        record.has_remote_tasks = has_remote_tasks;
        outcome.state.iter().for_each(|state| record.copy_summary(state));
        (record.status, record.error) = match &outcome.ended {
            Ok(Status::Finished) => (ThreadStatus::Finished, String::new()),
            Ok(Status::Paused) => (ThreadStatus::Waiting, String::new()),
            Ok(Status::Cancelled) => (ThreadStatus::Cancelled, String::new()),
            Ok(Status::TimeLimit) => (ThreadStatus::TimedOut, format!("the run {}", Status::TimeLimit)),
            Ok(limit) => (ThreadStatus::Failed, format!("the run {limit}; a new prompt goes on from there")),
            Err(cause) => (ThreadStatus::Failed, cause.clone()),
        };
        if record.status == ThreadStatus::Finished {
            record.answer = outcome.state.as_ref().and_then(State::answer).unwrap_or_default();
        }
        // A run that failed may not have got to its decisions, nor to its prompt.
        if outcome.ended.is_ok() {
            record.decisions.clear();
        }
        let data = json!({"status": record.status, "answer": record.answer, "error": record.error, "usage": record.usage});
        let ending = ("run_ended".to_owned(), data);
        let next = match record.status {
            // The pause came just before the cancel.
            ThreadStatus::Waiting => record.cancelling.then_some(RunCause::Resume),
            _ if outcome.ended.is_err() => {
                record.cancelling = false;
                None
            }
            _ => {
                let looks = record.has_news && record.status == ThreadStatus::Finished && !record.cancelling;
                let next = record.queue.pop_front().map(|prompt| (prompt, RunCause::Prompt));
                record.cancelling = false;
                next.or_else(|| looks.then(|| (Prompt::new(None), RunCause::Task))).map(|(prompt, cause)| {
                    record.prompt = Some(prompt);
                    cause
                })
            }
        };
        if let Some(cause) = next {
            return locked.begin(Claim::ACCEPTED_RUN, cause, Some(ending)).await;
        }
        record.owes_parent = record.parent.as_ref().is_some_and(|parent| parent.is_woken);
        locked.commit(&[ending]).await
    }
}

/// For a step that must happen, however long the disk is full.
pub(super) async fn retry_until_done<F: Future<Output = ServiceResult<()>>>(
    thread: &str,
    attempt: impl Fn() -> F,
) {
    while let Err(error) = attempt().await {
        warn!(thread, "{}; trying again", error.message());
        tokio::time::sleep(RETRY_AFTER).await;
    }
}

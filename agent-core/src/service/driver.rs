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
    Answer, Core, Record, Refusal,
    claims::Need,
    held::{Held, Live},
    lock,
    record::{Prompt, Standing},
    table::Entry,
    thread_host::ThreadHost,
};
use crate::{Context, Event, Message, Slot, State, Status, Thread, host::Host, subagents::background};

pub(super) const RETRY_AFTER: Duration = Duration::from_secs(1);
/// How many times a run asks a sandbox service that is out of reach, as just after a reboot.
const SANDBOX_ATTEMPTS: u32 = 300;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Cause {
    Prompt,
    Resume,
    Restart,
    Task,
}

/// What the state has had from the record. It is saved with the state, so nothing is taken twice.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Taken {
    prompt_id: String,
    sandbox_id: Option<String>,
}

impl Slot for Taken {
    const KEY: &'static str = "berth.service";
}

struct Outcome {
    ended: Result<Status, String>,
    state: Option<State>,
}

impl Held {
    /// Stores the thread as running, after the `ending` of the run before, and has a task run it.
    pub(super) async fn begin(&mut self, need: Need, cause: Cause, ending: Option<Entry>) -> Answer<()> {
        // A thread that is stored as running has its place already.
        let has_place = ending.is_some() || cause == Cause::Restart;
        let _claim = if has_place { None } else { Some(self.core.claim(&self.record, need).await?) };
        let record = &mut self.record;
        record.replica = self.core.replica;
        record.status = Standing::Running;
        (record.answer, record.error, record.approvals) = Default::default();
        if cause != Cause::Restart {
            record.has_news = false;
            record.run_offset = self.core.table.next_offset(&record.id).await? + u64::from(ending.is_some());
        }
        let prompt = record.prompt.as_ref().filter(|_| cause == Cause::Prompt).map(|prompt| &prompt.text);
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
        live: Arc<Live>,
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
            let running = self.recording(&record.id, &live, context, |context| self.run(&record, context));
            let outcome = match abort.run_until_cancelled(running).await {
                Some((Outcome { ended: Ok(Status::Cancelled), state }, Some(over_limit))) => {
                    Outcome { ended: Err(over_limit.message().into()), state }
                }
                Some((outcome, _)) => outcome,
                None => Outcome { ended: Ok(Status::Cancelled), state: None },
            };
            let vigil = host.take_remote_task_watch();
            let has_remote_tasks = vigil.is_some();
            persist(&record.id, || self.conclude(&record.id, &outcome, has_remote_tasks)).await;
            persist(&record.id, || self.tell_parent(&record.id)).await;
            drop(outcome);
            if let Some(vigil) = vigil {
                self.keep_vigil(&record, &live, vigil).await;
            }
        })
    }

    async fn run(self: &Arc<Self>, record: &Record, context: Context) -> Outcome {
        let mut thread = match Thread::open(self.store.clone(), &record.id).await {
            Ok(thread) => thread,
            Err(error) => return Outcome { ended: Err(error.to_string()), state: None },
        };
        let ended = match AssertUnwindSafe(self.advance(record, &mut thread, &context)).catch_unwind().await {
            Ok(ended) => ended.map_err(|refusal| refusal.message().into()),
            Err(_) => Err("a tool or middleware panicked; the service's log has more".into()),
        };
        Outcome { ended, state: Some(std::mem::take(thread.state_mut())) }
    }

    async fn advance(
        self: &Arc<Self>,
        record: &Record,
        thread: &mut Thread,
        context: &Context,
    ) -> Answer<Status> {
        if !context.is_cancelled() {
            self.check_size(self.table.size(&record.id).await?).await?;
        }
        let (hosted, sandbox) = (self.hosted(&record.agent)?, self.await_sandbox(record, context).await?);
        if let Some(sandbox) = &sandbox {
            self.check_storage(record, sandbox, context).await?;
        }
        let (agent, mut taken) = (hosted.build(sandbox.clone())?, thread.state().slot::<Taken>()?);
        let context = &self.guarded(record, sandbox.as_ref(), context).await?;
        let sandbox_id = sandbox.as_ref().map(|sandbox| sandbox.id().to_owned());
        if std::mem::replace(&mut taken.sandbox_id, sandbox_id) != taken.sandbox_id {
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
        if let Some(prompt) = record.prompt.as_ref().filter(|prompt| prompt.id != taken.prompt_id) {
            if let Some(text) = &prompt.text {
                if thread.state().pending_calls().next().is_some() {
                    let mut cancelled = context.clone();
                    cancelled.cancellation = Default::default();
                    cancelled.cancel();
                    let _ = thread.run(&agent, &cancelled).await?;
                }
                thread.save().await?;
                let saved = sandbox.as_ref().filter(|_| hosted.snapshots > 0 && record.parent.is_none());
                if let Some(problem) = self.mark_turn(record, prompt, thread.state(), saved).await? {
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
            taken.prompt_id.clone_from(&prompt.id);
        }
        thread.state_mut().set_slot(&taken)?;
        Ok(thread.run(&agent, context).await?)
    }

    async fn await_sandbox(self: &Arc<Self>, record: &Record, context: &Context) -> Answer<Option<Sandbox>> {
        for _ in 1..SANDBOX_ATTEMPTS {
            match self.sandbox(record).await {
                Err(refusal) if refusal.is_outage() || refusal.has_reason(Reason::RuntimeUnavailable) => {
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
    ) -> Answer<()> {
        let key = sandbox.key();
        if !context.is_cancelled() && sandbox.info().await?.storage_lost {
            let message = format!(
                "the sandbox {key:?} has lost its storage; rewind the thread to a point that has files, restore a \
                 snapshot, or start with no files by `berth reset`, and then resume the thread"
            );
            return Err(Refusal::new(Reason::StorageLost, message));
        }
        if record.sandbox_id.as_deref() != Some(sandbox.id()) {
            if record.sandbox_id.is_some() {
                context.emit(Event::Warning(format!(
                    "the sandbox {key:?} was deleted since this thread's last run, so its files are gone; this run \
                     has a new one"
                )));
            }
            let mut held = self.hold(&record.id).await?;
            held.record.sandbox_id = Some(sandbox.id().into());
            held.commit(&[]).await?;
        }
        Ok(())
    }

    async fn conclude(self: &Arc<Self>, id: &str, outcome: &Outcome, has_remote_tasks: bool) -> Answer<()> {
        let mut held = self.hold(id).await?;
        if held.record.removing {
            held.record.status = Standing::Cancelled;
            return held.commit(&[]).await;
        }
        let record = &mut held.record;
        record.has_remote_tasks = has_remote_tasks;
        outcome.state.iter().for_each(|state| record.note(state));
        (record.status, record.error) = match &outcome.ended {
            Ok(Status::Finished) => (Standing::Finished, String::new()),
            Ok(Status::Paused) => (Standing::Waiting, String::new()),
            Ok(Status::Cancelled) => (Standing::Cancelled, String::new()),
            Ok(Status::TimeLimit) => (Standing::TimedOut, format!("the run {}", Status::TimeLimit)),
            Ok(limit) => (Standing::Failed, format!("the run {limit}; a new prompt goes on from there")),
            Err(cause) => (Standing::Failed, cause.clone()),
        };
        if record.status == Standing::Finished {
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
            Standing::Waiting => record.cancelling.then_some(Cause::Resume),
            _ if outcome.ended.is_err() => {
                record.cancelling = false;
                None
            }
            _ => {
                let looks = record.has_news && record.status == Standing::Finished && !record.cancelling;
                let next = record.queue.pop_front().map(|prompt| (prompt, Cause::Prompt));
                record.cancelling = false;
                next.or_else(|| looks.then(|| (Prompt::new(None), Cause::Task))).map(|(prompt, cause)| {
                    record.prompt = Some(prompt);
                    cause
                })
            }
        };
        if let Some(cause) = next {
            return held.begin(Need::OWED_RUN, cause, Some(ending)).await;
        }
        record.owes_parent = record.parent.as_ref().is_some_and(|parent| parent.is_woken);
        held.commit(&[ending]).await
    }
}

/// For a step that must happen, however long the disk is full.
pub(super) async fn persist<F: Future<Output = Answer<()>>>(thread: &str, attempt: impl Fn() -> F) {
    while let Err(refusal) = attempt().await {
        warn!(thread, "{}; trying again", refusal.message());
        tokio::time::sleep(RETRY_AFTER).await;
    }
}

//! The task that carries out a run, and what follows one.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use serde_json::json;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::{
    Core, Record, ServiceResult,
    claims::Claim,
    events::Reporter,
    lifecycle::{Outcome, RunCause, RunEnd, Transition},
    lock,
    locks::{LiveThread, LockedThread},
    prepare::has_applied,
    table::Entry,
    thread_host::ThreadHost,
};
use crate::{Context, State, Status, Thread, host::Host};

pub(super) const RETRY_AFTER: Duration = Duration::from_secs(1);

/// What a run leaves behind.
struct RunResult {
    /// The status at which the run stopped, or the message of its error.
    status: Result<Status, String>,
    /// It is `None` if the thread could not be opened, or the run was aborted.
    state: Option<State>,
}

impl RunResult {
    fn outcome(&self) -> Outcome {
        match self.status {
            Ok(Status::Finished) => Outcome::Finished,
            Ok(Status::Paused) => Outcome::Paused,
            Ok(Status::Cancelled) => Outcome::Cancelled,
            Ok(Status::TimeLimit) => Outcome::TimedOut,
            Ok(_) => Outcome::ReachedLimit,
            Err(_) => Outcome::Failed,
        }
    }

    /// The error that callers see. It is empty if there is none.
    fn error(&self) -> String {
        match &self.status {
            Ok(Status::Finished | Status::Paused | Status::Cancelled) => String::new(),
            Ok(limit @ Status::TimeLimit) => format!("the run {limit}"),
            Ok(limit) => format!("the run {limit}; a new prompt goes on from there"),
            Err(message) => message.clone(),
        }
    }
}

impl LockedThread {
    /// Applies and stores a transition. If that starts a run, the run must first get `claim`.
    pub(super) async fn transition(&mut self, transition: Transition, claim: Claim) -> ServiceResult<()> {
        let Some(cause) = self.record.apply(transition)? else {
            return self.commit(&[]).await;
        };
        // A run that is restarted is stored as running, so the limits count it already.
        let _guard = match cause {
            RunCause::Restart => None,
            _ => Some(self.core.claim(&self.record, claim).await?),
        };
        self.start_run(cause, None).await
    }

    /// Stores the record, which a transition has made running, and spawns the task that runs the thread.
    /// `previous_end` is the last event of a run that this one follows at once.
    async fn start_run(&mut self, cause: RunCause, previous_end: Option<Entry>) -> ServiceResult<()> {
        let mut events = Vec::from_iter(previous_end);
        let record = &mut self.record;
        record.replica = self.core.replica;
        record.answer.clear();
        record.error.clear();
        record.approvals.clear();
        if cause != RunCause::Restart {
            record.run_offset = self.core.table.next_offset(&record.id).await? + events.len() as u64;
        }
        let run_id = record.begin_run(cause);
        let prompt = record.prompt.as_ref().filter(|_| cause == RunCause::Prompt);
        let text = prompt.map(|prompt| &prompt.text);
        events.push(("run_started".into(), json!({"cause": cause, "prompt": text, "run_id": run_id})));
        self.commit(&events).await?;

        let context = Context::new();
        if self.record.lifecycle.is_cancelling() {
            context.cancel();
        }
        let abort = CancellationToken::new();
        *lock(&self.live.context) = context.clone();
        *lock(&self.live.abort) = abort.clone();
        self.core.spawn(self.core.clone().drive(self.live.clone(), self.record.clone(), context, abort));
        Ok(())
    }
}

impl Core {
    /// Runs the thread, stores how it ended, and does what follows. The future is boxed because the end
    /// of one run can start the next, which would make its type recursive.
    fn drive(
        self: Arc<Self>,
        live: Arc<LiveThread>,
        record: Record,
        context: Context,
        abort: CancellationToken,
    ) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let id = &record.id;
            let (reporter, events) = Reporter::new();
            let host = Arc::new(ThreadHost::new(self.clone(), &record, reporter.clone()));
            let context = context
                .on_event(move |event| reporter.report(event))
                .with(record.owner())
                .with(record.caller_context())
                .with::<Arc<dyn Host>>(host.clone())
                .with(self.mcp_sessions.clone());
            let running = self.record_events(id, &live, events, &context, self.run(&record, &context, &host));
            let result = match abort.run_until_cancelled(running).await {
                Some((RunResult { status: Ok(Status::Cancelled), state }, Some(over_limit))) => {
                    RunResult { status: Err(over_limit.message().into()), state }
                }
                Some((result, _)) => result,
                None => RunResult { status: Ok(Status::Cancelled), state: None },
            };

            let watch = host.take_remote_task_watch();
            let has_remote_tasks = watch.is_some();
            retry_until_done(id, || self.store_end_of_run(id, &result, has_remote_tasks)).await;
            retry_until_done(id, || self.notify_parent(id)).await;
            // The watch can last for days, and must not keep the whole state in memory.
            drop(result);
            if let Some(watch) = watch {
                self.watch_remote_tasks(&record, &live, watch).await;
            }
        })
    }

    async fn run(self: &Arc<Self>, record: &Record, context: &Context, host: &ThreadHost) -> RunResult {
        let mut thread = match Thread::open(self.store.clone(), &record.id).await {
            Ok(thread) => thread,
            Err(error) => return RunResult { status: Err(error.to_string()), state: None },
        };
        thread.state_mut().is_served = true;
        host.reporter.begin_at(thread.state().messages().len());
        // The box keeps the nested futures of a run within the compiler's recursion limit.
        let running = AssertUnwindSafe(self.prepare_and_run(record, &mut thread, context).boxed());
        let status = match running.catch_unwind().await {
            Ok(status) => status.map_err(|error| error.message().into()),
            Err(_) => Err("a tool or middleware panicked; the service's log has more".into()),
        };
        RunResult { status, state: Some(std::mem::take(thread.state_mut())) }
    }

    async fn store_end_of_run(
        self: &Arc<Self>,
        id: &str,
        result: &RunResult,
        has_remote_tasks: bool,
    ) -> ServiceResult<()> {
        let mut locked = self.lock_thread(id).await?;
        let record = &mut locked.record;
        // An earlier attempt was stored although it reported a failure.
        if !record.lifecycle.is_running() {
            return Ok(());
        }
        let outcome = result.outcome();
        // A run that failed may not have saved its prompt, and its inputs must then stay for the next one.
        if let (Some(prompt), Some(state)) = (&mut record.prompt, &result.state)
            && outcome != Outcome::Failed
            && has_applied(state, prompt)
        {
            prompt.inputs = None;
        }
        let next_run = record.apply(Transition::End(RunEnd {
            outcome,
            has_queued_prompt: !record.queue.is_empty(),
            has_remote_tasks,
            wakes_parent: record.parent.as_ref().is_some_and(|parent| parent.is_woken),
        }))?;
        if record.lifecycle.is_hidden() {
            return locked.commit(&[]).await;
        }

        if let Some(state) = &result.state {
            record.copy_summary(state);
            if outcome == Outcome::Finished {
                record.answer = state.answer().unwrap_or_default();
            }
        }
        record.error = result.error();
        // A run that failed may not have applied its decisions, so they stay for the next one.
        if outcome != Outcome::Failed {
            record.decisions.clear();
        }
        record.end_run(
            outcome.status(),
            self.table.next_offset(id).await?,
            self.table.checkpoints(id).await?,
        );
        let data = json!({
            "run_id": record.run_id(),
            "approvals": record.approvals,
            "status": outcome.status(),
            "answer": record.answer,
            "error": record.error,
            "usage": record.usage,
        });
        let event = ("run_ended".to_owned(), data);
        match next_run {
            // The thread is stored as running throughout, so the next run needs no new claim.
            Some(cause) => locked.start_run(cause, Some(event)).await,
            None => locked.commit(&[event]).await,
        }
    }
}

/// Repeats a step that must happen, however long the disk is full or the database is down.
pub(super) async fn retry_until_done<F>(thread: &str, attempt: impl Fn() -> F)
where
    F: Future<Output = ServiceResult<()>>,
{
    while let Err(error) = attempt().await {
        warn!(thread, "{}; trying again", error.message());
        tokio::time::sleep(RETRY_AFTER).await;
    }
}

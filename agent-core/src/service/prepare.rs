//! Getting a thread ready for a run: its sandbox, its agent, and the prompt and decisions in its record.

use std::sync::Arc;

use berth_client::Sandbox;
use berth_proto::v1::Reason;
use serde::{Deserialize, Serialize};

use super::{Core, Record, ServiceError, ServiceResult, driver::RETRY_AFTER, record::Prompt};
use crate::{Agent, Context, Event, Slot, State, Status, Thread, subagents::background};

/// How many times a run asks a sandbox service that is out of reach, as just after a reboot.
const SANDBOX_ATTEMPTS: u32 = 300;

/// What the state has already taken from the record. It is saved with the state, so that a run which is
/// restarted takes nothing twice.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct AppliedInputs {
    prompt_id: String,
    sandbox_id: Option<String>,
}

impl Slot for AppliedInputs {
    const KEY: &'static str = "berth.service";
}

/// Whether the state has taken the prompt.
pub(super) fn has_applied(state: &State, prompt: &Prompt) -> bool {
    state.slot::<AppliedInputs>().is_ok_and(|applied| applied.prompt_id == prompt.id)
}

impl Core {
    pub(super) async fn prepare_and_run(
        self: &Arc<Self>,
        record: &Record,
        thread: &mut Thread,
        context: &Context,
    ) -> ServiceResult<Status> {
        if !context.is_cancelled() {
            self.check_size(self.table.size(&record.id).await?).await?;
        }
        let hosted = self.hosted(&record.agent)?;
        let sandbox = self.await_sandbox(record, context).await?;
        if let Some(sandbox) = &sandbox {
            self.check_storage(record, sandbox, context).await?;
        }
        let agent = hosted.build(sandbox.clone())?;
        let context = &self.guarded(record, sandbox.as_ref(), context).await?;

        let state = thread.state_mut();
        let mut applied = state.slot::<AppliedInputs>()?;
        let sandbox_id = sandbox.as_ref().map(Sandbox::id);
        let can_resume = state.enter_sandbox(applied.sandbox_id.as_deref(), sandbox_id);
        // While a call waits for approval, no call runs, so nothing can be repeated yet.
        if !can_resume && state.approvals().is_empty() {
            state.end_turn("its sandbox is gone, so what this call did is unknown");
        }
        applied.sandbox_id = sandbox_id.map(str::to_owned);

        for (id, decision) in &record.decisions {
            // This fails only if the decision was applied before a restart.
            let _ = state.decide(id, decision.clone());
        }
        if let Some(prompt) = &record.prompt
            && prompt.id != applied.prompt_id
        {
            let to_snapshot = match &sandbox {
                Some(sandbox) if record.parent.is_none() && hosted.takes_snapshots_of(sandbox).await? => {
                    Some(sandbox)
                }
                _ => None,
            };
            self.apply_prompt(record, prompt, thread, &agent, to_snapshot, context).await?;
            applied.prompt_id.clone_from(&prompt.id);
        }
        thread.state_mut().set_slot(&applied)?;
        Ok(thread.run(&agent, context).await?)
    }

    /// Ends the calls that the last run left open, makes a restore point, and adds the prompt to the state.
    async fn apply_prompt(
        self: &Arc<Self>,
        record: &Record,
        prompt: &Prompt,
        thread: &mut Thread,
        agent: &Agent,
        to_snapshot: Option<&Sandbox>,
        context: &Context,
    ) -> ServiceResult<()> {
        if prompt.text.is_none() {
            return Ok(background::set_woken(thread.state_mut(), true)?);
        }
        if thread.state().pending_calls().next().is_some() {
            // The token is a new one, since cancelling the context's own would also cancel this run.
            let mut cancelled = context.clone();
            cancelled.cancellation = Default::default();
            cancelled.cancel();
            let _ = thread.run(agent, &cancelled).await?;
        }
        thread.save().await?;
        let problem = self.add_point_before_prompt(record, prompt, thread.state(), to_snapshot).await?;
        if let Some(problem) = problem {
            context.emit(Event::Warning(format!("the files before this prompt were not saved: {problem}")));
        }
        self.renew_counts(&record.id, agent, prompt).await?;
        background::set_woken(thread.state_mut(), false)?;
        self.give_prompt(record, prompt, thread.state_mut(), agent, context).await
    }

    /// Gets the thread's sandbox, and waits out an outage of the sandbox service unless the run is cancelled.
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

    /// Tells the user if the sandbox's files are gone, because the model's messages still speak of them.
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
        if record.sandbox_id.as_deref() == Some(sandbox.id()) {
            return Ok(());
        }
        if record.sandbox_id.is_some() {
            context.emit(Event::Warning(format!(
                "the sandbox {key:?} was deleted since this thread's last run, so its files are gone; this run \
                 has a new one"
            )));
        }
        let mut locked = self.lock_thread(&record.id).await?;
        locked.record.sandbox_id = Some(sandbox.id().into());
        locked.commit(&[]).await
    }
}

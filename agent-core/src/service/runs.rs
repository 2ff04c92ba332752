//! Starting, resuming and cancelling runs.

use std::sync::Arc;

use berth_proto::v1::{self, Reason, WhenBusy, decision::Choice};

use super::{
    Caller, Core, ServiceError, ServiceResult,
    claims::Claim,
    lifecycle::{ThreadStatus, Transition},
    lock,
    locks::LockedThread,
    record::Prompt,
};
use crate::{Decision, Thread};

const PROMPT_BYTES: usize = 1 << 20;
const MOST_QUEUED: usize = 16;

impl Core {
    pub(super) async fn start(
        self: &Arc<Self>,
        caller: &Caller,
        request: v1::StartRunRequest,
    ) -> ServiceResult<v1::Thread> {
        let mut locked = self.lock_thread_for(caller, &request.thread_id).await?;
        let when_busy = request.when_busy();
        if request.prompt.trim().is_empty() {
            return Err(ServiceError::new(
                Reason::InvalidArgument,
                "the prompt is empty; say what the agent is to do",
            ));
        }
        if request.prompt.len() > PROMPT_BYTES {
            return Err(ServiceError::new(
                Reason::TooLarge,
                "a prompt has at most 1 MiB; put the rest in a file",
            ));
        }
        if locked.record.is_repeated_request(&request.request_id)? {
            return Ok(locked.record.describe());
        }
        self.check_growth(&locked.record).await?;
        let mut text = request.prompt;
        self.redactor(&locked.record).await?.prompt(&mut text)?;
        let prompt = Prompt::new(Some(text));
        if locked.record.title.is_empty() {
            locked.record.title = prompt.title();
        }
        match (locked.record.lifecycle.status(), when_busy) {
            (ThreadStatus::Running, WhenBusy::Interrupt) => {
                locked.enqueue(prompt)?;
                locked.ask_to_cancel().await?;
            }
            (ThreadStatus::Running | ThreadStatus::Waiting, WhenBusy::Enqueue) => {
                locked.enqueue(prompt)?;
                locked.commit(&[]).await?;
            }
            _ => {
                locked.record.check_not_running()?;
                // Prompts that were queued behind a wait run before this one.
                locked.record.queue.push_back(prompt);
                locked.transition(Transition::Prompt, Claim::Run(self.runs_per_user)).await?;
            }
        }
        Ok(locked.record.describe())
    }

    pub(super) async fn resume(
        self: &Arc<Self>,
        caller: &Caller,
        request: v1::ResumeRunRequest,
    ) -> ServiceResult<v1::Thread> {
        let mut locked = self.lock_thread_for(caller, &request.thread_id).await?;
        if locked.record.is_repeated_request(&request.request_id)? {
            return Ok(locked.record.describe());
        }
        locked.record.check_not_running()?;
        self.check_growth(&locked.record).await?;
        // The decisions are checked on a state that is not saved. The run applies them to the real one.
        let mut trial = Thread::open(self.store.clone(), &locked.record.id).await?;
        let redactor = self.redactor(&locked.record).await?;
        for v1::Decision { approval_id, choice } in request.decisions {
            let mut decision = decision(choice)?;
            redactor.decision(&mut decision)?;
            trial.state_mut().decide(&approval_id, decision.clone())?;
            locked.record.decisions.retain(|(earlier, _)| *earlier != approval_id);
            locked.record.decisions.push((approval_id, decision));
        }
        let is_done = trial.state().is_finished()
            && matches!(locked.record.lifecycle.status(), ThreadStatus::Idle | ThreadStatus::Finished);
        if !is_done {
            locked.transition(Transition::Resume, Claim::Run(self.runs_per_user)).await?;
        }
        Ok(locked.record.describe())
    }

    pub(super) async fn cancel(self: &Arc<Self>, caller: &Caller, id: &str) -> ServiceResult<v1::Thread> {
        let mut locked = self.lock_thread_for(caller, id).await?;
        let had_queue = !std::mem::take(&mut locked.record.queue).is_empty();
        if locked.record.lifecycle.is_active() {
            locked.ask_to_cancel().await?;
        } else if had_queue {
            locked.commit(&[]).await?;
        }

        // The reply waits until the run has stopped.
        let live = locked.live.clone();
        let mut record = locked.record.clone();
        let mut changes = live.changed.subscribe();
        drop(locked);
        while record.lifecycle.is_cancelling() {
            let _ = changes.changed().await;
            record = self.find(caller, id).await?;
        }
        Ok(record.describe())
    }
}

impl LockedThread {
    fn enqueue(&mut self, prompt: Prompt) -> ServiceResult<()> {
        if self.record.queue.len() >= MOST_QUEUED {
            let message =
                format!("the thread has {MOST_QUEUED} prompts queued; wait for them, or cancel its run");
            return Err(ServiceError::new(Reason::ThreadBusy, message));
        }
        self.record.queue.push_back(prompt);
        Ok(())
    }

    async fn ask_to_cancel(&mut self) -> ServiceResult<()> {
        self.transition(Transition::Cancel, Claim::ACCEPTED_RUN).await?;
        lock(&self.live.context).cancel();
        Ok(())
    }
}

fn decision(choice: Option<Choice>) -> ServiceResult<Decision> {
    let invalid = |message: String| ServiceError::new(Reason::InvalidArgument, message);
    Ok(match choice {
        Some(Choice::Approve(true)) => Decision::Approve,
        Some(Choice::Edit(json)) => Decision::Edit {
            name: None,
            arguments: serde_json::from_str(&json)
                .map_err(|cause| invalid(format!("the edited arguments are not JSON: {cause}")))?,
        },
        Some(Choice::Reject(message)) => Decision::Reject { message },
        Some(Choice::Respond(message)) => Decision::Respond { message },
        _ => return Err(invalid("a decision must approve, edit, reject or respond".into())),
    })
}

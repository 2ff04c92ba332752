//! Starting, resuming and cancelling runs.

use std::sync::Arc;

use berth_proto::v1::{self, Reason, WhenBusy, decision::Choice};

use super::{
    Answer, Caller, Core, Refusal,
    claims::Need,
    driver::Cause,
    held::Held,
    lock,
    record::{Prompt, Standing},
};
use crate::{Decision, Thread};

const PROMPT_BYTES: usize = 1 << 20;
const MOST_QUEUED: usize = 16;

impl Core {
    pub(super) async fn start(
        self: &Arc<Self>,
        caller: &Caller,
        request: v1::StartRunRequest,
    ) -> Answer<v1::Thread> {
        let (mut held, when_busy) = (self.hold_for(caller, &request.thread_id).await?, request.when_busy());
        if request.prompt.trim().is_empty() {
            return Err(Refusal::new(
                Reason::InvalidArgument,
                "the prompt is empty; say what the agent is to do",
            ));
        } else if request.prompt.len() > PROMPT_BYTES {
            return Err(Refusal::new(Reason::TooLarge, "a prompt has at most 1 MiB; put the rest in a file"));
        } else if held.record.repeats(&request.request_id)? {
            return Ok(held.record.describe());
        }
        self.check_growth(&held.record).await?;
        let mut text = request.prompt;
        self.redactor(&held.record).await?.prompt(&mut text)?;
        let prompt = Prompt::new(Some(text));
        if held.record.title.is_empty() {
            held.record.title = prompt.title();
        }
        match (held.record.status, when_busy) {
            (Standing::Running, WhenBusy::Interrupt) => {
                held.enqueue(prompt)?;
                held.ask_to_cancel().await?;
            }
            (Standing::Running | Standing::Waiting, WhenBusy::Enqueue) => {
                held.enqueue(prompt)?;
                held.commit(&[]).await?;
            }
            _ => {
                held.record.check_not_running()?;
                // Prompts that were queued behind a wait keep their turn.
                held.record.queue.push_back(prompt);
                held.record.prompt = held.record.queue.pop_front();
                held.begin(Need::Run(self.runs_per_user), Cause::Prompt, None).await?;
            }
        }
        Ok(held.record.describe())
    }

    pub(super) async fn resume(
        self: &Arc<Self>,
        caller: &Caller,
        request: v1::ResumeRunRequest,
    ) -> Answer<v1::Thread> {
        let mut held = self.hold_for(caller, &request.thread_id).await?;
        if held.record.repeats(&request.request_id)? {
            return Ok(held.record.describe());
        }
        held.record.check_not_running()?;
        self.check_growth(&held.record).await?;
        // Tried on a state that is not saved: the run applies them.
        let mut trial = Thread::open(self.store.clone(), &held.record.id).await?;
        let redactor = self.redactor(&held.record).await?;
        for v1::Decision { approval_id, choice } in request.decisions {
            let mut decision = decision(choice)?;
            redactor.decision(&mut decision)?;
            trial.state_mut().decide(&approval_id, decision.clone())?;
            held.record.decisions.retain(|(earlier, _)| *earlier != approval_id);
            held.record.decisions.push((approval_id, decision));
        }
        let is_done =
            trial.state().is_finished() && matches!(held.record.status, Standing::Idle | Standing::Finished);
        if !is_done {
            held.begin(Need::Run(self.runs_per_user), Cause::Resume, None).await?;
        }
        Ok(held.record.describe())
    }

    pub(super) async fn cancel(self: &Arc<Self>, caller: &Caller, id: &str) -> Answer<v1::Thread> {
        let mut held = self.hold_for(caller, id).await?;
        let had_queue = !std::mem::take(&mut held.record.queue).is_empty();
        match held.record.status {
            Standing::Running => held.ask_to_cancel().await?,
            Standing::Waiting => {
                held.record.cancelling = true;
                held.begin(Need::OWED_RUN, Cause::Resume, None).await?;
            }
            _ if had_queue => held.commit(&[]).await?,
            _ => {}
        }
        let (live, mut record) = (held.live.clone(), held.record.clone());
        let mut changes = live.changed.subscribe();
        drop(held);
        while record.cancelling {
            let _ = changes.changed().await;
            record = self.find(caller, id).await?;
        }
        Ok(record.describe())
    }
}

impl Held {
    fn enqueue(&mut self, prompt: Prompt) -> Answer<()> {
        if self.record.queue.len() >= MOST_QUEUED {
            let message =
                format!("the thread has {MOST_QUEUED} prompts queued; wait for them, or cancel its run");
            return Err(Refusal::new(Reason::ThreadBusy, message));
        }
        self.record.queue.push_back(prompt);
        Ok(())
    }

    async fn ask_to_cancel(&mut self) -> Answer<()> {
        self.record.cancelling = true;
        self.commit(&[]).await?;
        lock(&self.live.context).cancel();
        Ok(())
    }
}

fn decision(choice: Option<Choice>) -> Answer<Decision> {
    let invalid = |message: String| Refusal::new(Reason::InvalidArgument, message);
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

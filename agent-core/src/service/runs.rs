//! Starting, resuming and cancelling runs.

use std::sync::Arc;

use berth_proto::v1::{self, Reason, WhenBusy, decision::Choice};

use super::{
    Caller, Core, Record, ServiceError, ServiceResult,
    audit::AuditEntry,
    claims::Claim,
    json,
    lifecycle::{ThreadStatus, Transition},
    lock,
    locks::LockedThread,
    record::Prompt,
    run_record::Run,
    threads::page,
};
use crate::{Decision, State, Thread};

const MOST_QUEUED: usize = 16;

impl Core {
    pub(super) async fn start(
        self: &Arc<Self>,
        caller: &Caller,
        request: v1::StartRunRequest,
    ) -> ServiceResult<v1::StartRunResponse> {
        let mut locked = self.lock_thread_for(caller, &request.thread_id).await?;
        let when_busy = request.when_busy();
        if locked.record.is_repeated_request(&request.request_id)? {
            let run = self.run_of_request(&locked.record, &request.request_id).await?;
            return Ok(v1::StartRunResponse { thread: Some(locked.record.describe()), run });
        }
        self.settle_agent(caller, &mut locked.record, &request.agent)?;
        self.check_growth(&locked.record).await?;
        let context = caller.context(&request.context)?;
        let prompt = Prompt { context, ..self.take_prompt(&mut locked.record, request).await? };
        let run_id = prompt.run.as_ref().map(|run| run.id.clone()).unwrap_or_default();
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
        let run = self.find_run(&locked.record, &run_id).await?.describe(&locked.record.id);
        Ok(v1::StartRunResponse { thread: Some(locked.record.describe()), run: Some(run) })
    }

    /// Says whether a prompt would be refused for what it holds or for a limit on runs, for a caller that must change the thread first.
    pub(super) async fn check_start(
        &self,
        caller: &Caller,
        request: v1::StartRunRequest,
    ) -> ServiceResult<()> {
        let mut copy = self.find(caller, &request.thread_id).await?;
        self.settle_agent(caller, &mut copy, &request.agent)?;
        caller.context(&request.context)?;
        self.claim(&copy, Claim::Run(self.runs_per_user)).await?;
        self.take_prompt(&mut copy, request).await.map(drop)
    }

    /// Gives the thread the agent that a prompt names, or checks that it has it.
    fn settle_agent(&self, caller: &Caller, record: &mut Record, named: &str) -> ServiceResult<()> {
        if record.agent.is_empty() {
            return self.choose_agent(caller, record, named);
        }
        if !named.is_empty() && named != record.agent {
            return Err(ServiceError::invalid(format!(
                "the thread talks to the agent {:?}; make a new thread for {named:?}",
                record.agent
            )));
        }
        self.check_task_choice(caller, record)
    }

    /// The agent of a task was chosen by a model. A user who may not choose it must not get to direct it that way.
    pub(super) fn check_task_choice(&self, caller: &Caller, record: &Record) -> ServiceResult<()> {
        if record.parent.is_some() { self.check_choice(caller, &record.agent) } else { Ok(()) }
    }

    pub(super) async fn resume(
        self: &Arc<Self>,
        caller: &Caller,
        request: v1::ResumeRunRequest,
    ) -> ServiceResult<v1::ResumeRunResponse> {
        let mut locked = self.lock_thread_for(caller, &request.thread_id).await?;
        if locked.record.is_repeated_request(&request.request_id)? {
            let run = self.run_of_request(&locked.record, &request.request_id).await?;
            return Ok(v1::ResumeRunResponse { thread: Some(locked.record.describe()), run });
        }
        locked.record.check_not_running()?;
        self.check_growth(&locked.record).await?;
        let context = caller.context(&request.context)?;
        let metadata = json::metadata(&request.metadata)?;
        // The decisions are checked on a state that is not saved. The run applies them to the real one.
        let mut trial = Thread::open(self.store.clone(), &locked.record.id).await?;
        let approvals = trial.state().approvals();
        for v1::Decision { approval_id, choice } in request.decisions {
            let redactor = self.redactor(&locked.record).await?;
            let mut decision = decision(choice)?;
            redactor.decision(&mut decision)?;
            if let Some(approval) = approvals.iter().find(|approval| approval.id == approval_id) {
                if approval.gate.needs_reviewer && !caller.is_application() {
                    let name = &approval.call.name;
                    let message =
                        format!("only a reviewer may decide on {name}; wait for one, or cancel the run");
                    return Err(ServiceError::new(Reason::Forbidden, message));
                }
                let mut call = approval.call.clone();
                call.arguments = redactor.text(call.arguments);
                let entry =
                    AuditEntry::of_decision(caller, &request.reviewer, &approval_id, &call, &decision)?;
                locked.record.changes.audit.push(entry);
            }
            trial.state_mut().decide(&approval_id, decision.clone())?;
            locked.record.decisions.retain(|(earlier, _)| *earlier != approval_id);
            locked.record.decisions.push((approval_id, decision));
        }
        let is_done = trial.state().is_finished()
            && matches!(locked.record.lifecycle.status(), ThreadStatus::Idle | ThreadStatus::Finished);
        let mut run = None;
        if !is_done {
            locked.record.take_context(context);
            locked.record.changes.resume = Some(locked.record.new_run(&request.request_id, metadata));
            locked.transition(Transition::Resume, Claim::Run(self.runs_per_user)).await?;
            run = locked.record.run.clone().map(|run| run.describe(&locked.record.id));
        }
        Ok(v1::ResumeRunResponse { thread: Some(locked.record.describe()), run })
    }

    pub(super) async fn cancel(
        self: &Arc<Self>,
        caller: &Caller,
        v1::CancelRunRequest { thread_id: id, run_id }: v1::CancelRunRequest,
    ) -> ServiceResult<v1::Thread> {
        let mut locked = self.lock_thread_for(caller, &id).await?;
        if !run_id.is_empty() {
            self.find_run(&locked.record, &run_id).await?;
        }
        let is_meant = |id: &str| run_id.is_empty() || id == run_id;
        let was_queued =
            locked.record.drop_queued(|prompt| is_meant(prompt.run.as_ref().map_or("", |run| &run.id)));
        if locked.record.lifecycle.is_active() && is_meant(locked.record.run_id()) {
            locked.ask_to_cancel().await?;
        } else if was_queued {
            locked.commit(&[]).await?;
        }

        // The reply waits until the run has stopped.
        let live = locked.live.clone();
        let mut record = locked.record.clone();
        let mut changes = live.changed.subscribe();
        drop(locked);
        while record.lifecycle.is_cancelling() {
            let _ = changes.changed().await;
            record = self.find(caller, &id).await?;
        }
        Ok(record.describe())
    }

    pub(super) async fn get_run(
        &self,
        caller: &Caller,
        request: v1::GetRunRequest,
    ) -> ServiceResult<v1::AgentRun> {
        let record = self.find(caller, &request.thread_id).await?;
        Ok(self.find_run(&record, &request.run_id).await?.describe(&record.id))
    }

    /// The state that a run has left or, if it is under way, has reached. A rewind may have replaced it since.
    pub(super) async fn state_of_run(&self, caller: &Caller, run: &v1::AgentRun) -> ServiceResult<State> {
        let stored_run = async || self.find_run(&self.find(caller, &run.thread_id).await?, &run.id).await;
        let checkpoint = stored_run().await?.checkpoint;
        let state = match checkpoint {
            Some(0) => State::default(),
            Some(number) => Thread::open(self.store.clone(), &run.thread_id).await?.state_at(number).await?,
            None => self.state(&run.thread_id).await?,
        };
        // The thread may have been deleted meanwhile, and its id given to another user's.
        stored_run().await.map(|_| state)
    }

    pub(super) async fn list_runs(
        &self,
        caller: &Caller,
        request: v1::ListRunsRequest,
    ) -> ServiceResult<v1::ListRunsResponse> {
        let record = self.find(caller, &request.thread_id).await?;
        let (size, before) = page(request.page_size, &request.page_token)?;
        let runs = self.table.runs(&record.id, before.unwrap_or(i64::MAX), size).await?;
        let last = runs.last().filter(|last| runs.len() == size as usize && last.number > 1);
        Ok(v1::ListRunsResponse {
            next_page_token: last.map(|last| last.number.to_string()).unwrap_or_default(),
            runs: runs.into_iter().map(|run| run.describe(&record.id)).collect(),
        })
    }

    pub(super) async fn find_run(&self, record: &Record, id: &str) -> ServiceResult<Run> {
        let missing =
            || ServiceError::new(Reason::ThreadNotFound, "the thread has no such run; list its runs");
        self.table.run(&record.id, id).await?.ok_or_else(missing)
    }

    async fn run_of_request(&self, record: &Record, request_id: &str) -> ServiceResult<Option<v1::AgentRun>> {
        Ok(self.table.run_of_request(&record.id, request_id).await?.map(|run| run.describe(&record.id)))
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
    let invalid = |message: String| ServiceError::invalid(message);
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

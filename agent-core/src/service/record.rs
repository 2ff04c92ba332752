//! What the service stores of a thread besides its checkpoints. The database's format covers it.

use std::{collections::VecDeque, time::SystemTime};

use berth_proto::{
    limits,
    v1::{self, Reason},
};
use serde::{Deserialize, Serialize};

use super::{
    ServiceError, ServiceResult, User,
    guards::{Ancestor, ThreadCounts},
    inputs::Inputs,
    json::{self, GivenContext, Object},
    lifecycle::{Lifecycle, RunCause, ThreadStatus, Transition},
    run_record::{Changes, Run},
};
use crate::{Approval, CallerContext, Decision, State, Usage};

const REMEMBERED_REQUESTS: usize = 64;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Record {
    pub(super) id: String,
    /// The tenant's id.
    pub(super) tenant: String,
    /// The tenant's name. If it is `None`, the name is the same as the id.
    pub(super) tenant_name: Option<String>,
    pub(super) user: String,
    /// The user was made up for this thread, so their memory goes when their last thread does.
    pub(super) has_own_user: bool,
    /// It is empty until the first run, if the choice was left to that.
    pub(super) agent: String,
    pub(super) title: String,
    pub(super) external_id: Option<String>,
    /// A user's token made it, so its external id may be one that the application means to use.
    pub(super) is_made_by_user: bool,
    /// The id of the request that made a thread with an external id.
    pub(super) creation: Option<String>,
    pub(super) metadata: Object,
    /// What the application has given for the thread's tools.
    pub(super) context: Object,
    /// What the user has given for the tools, with the last prompt or since.
    pub(super) user_context: Object,
    pub(super) sandbox_key: Option<String>,
    /// The id of the sandbox that its last run had.
    pub(super) sandbox_id: Option<String>,
    /// The template that the agent asks for.
    pub(super) template: Option<String>,
    /// The template of the key's token that made the thread.
    pub(super) token_template: Option<String>,
    pub(super) parent: Option<Parent>,
    pub(super) created_at: Option<SystemTime>,
    pub(super) updated_at: Option<SystemTime>,

    #[serde(flatten)]
    pub(super) lifecycle: Lifecycle,
    pub(super) answer: String,
    pub(super) error: String,
    pub(super) approvals: Vec<Approval>,
    pub(super) usage: Usage,
    pub(super) messages: u64,
    /// The offset of the last run's first event.
    pub(super) run_offset: u64,
    pub(super) points: Vec<Point>,
    /// The threads whose offloaded text its messages refer to: itself, and those that it was copied from.
    pub(super) offloaded: Vec<String>,
    /// Whether `offloaded` covers all of its offloaded text. It does not for a thread that 0.1.0 began.
    pub(super) tags_all_text: bool,
    pub(super) counts: Option<ThreadCounts>,

    /// The replica that began the last run, and does what follows it.
    pub(super) replica: i32,
    /// The prompt of the last run. The thread's state says whether it has been applied.
    pub(super) prompt: Option<Prompt>,
    pub(super) queue: VecDeque<Prompt>,
    /// The decisions that the next run applies, each with the id of its approval.
    pub(super) decisions: Vec<(String, Decision)>,
    /// The point that a rewind is going back to. It has no snapshot if the files are to stay.
    pub(super) rewinding: Option<Point>,
    /// The ids of the latest requests, newest first.
    pub(super) requests: VecDeque<String>,
    /// The last run that has begun.
    pub(super) run: Option<Run>,
    pub(super) runs_made: u64,
    #[serde(skip)]
    pub(super) changes: Changes,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Parent {
    pub(super) id: String,
    /// Whether the end of this task wakes the parent.
    pub(super) is_woken: bool,
    /// How many threads are above this one.
    pub(super) depth: u32,
    /// The threads above this one, outermost first. Their agents' guards bind this one.
    #[serde(default)]
    pub(super) ancestors: Vec<Ancestor>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Prompt {
    pub(super) id: String,
    /// A prompt with no text only has the agent look at its background tasks.
    pub(super) text: Option<String>,
    /// The id of its message, if that is not `id`.
    pub(super) message_id: Option<String>,
    pub(super) inputs: Option<Inputs>,
    /// These two are taken when its run begins.
    pub(super) run: Option<Run>,
    pub(super) context: Option<GivenContext>,
}

impl Prompt {
    pub(super) fn new(text: Option<String>) -> Self {
        Self { id: uuid::Uuid::new_v4().to_string(), text, ..Self::default() }
    }

    pub(super) fn message_id(&self) -> &str {
        self.message_id.as_ref().unwrap_or(&self.id)
    }

    pub(super) fn title(&self) -> String {
        let text = self.text.as_ref().filter(|text| !text.trim().is_empty());
        let first_file = || self.inputs.as_ref()?.attachments.first();
        crate::checkpoint::title_of(text.or_else(first_file).map_or("(no text)", String::as_str))
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Point {
    pub(super) number: u64,
    /// The id and title of the prompt that followed, unless a rewind did.
    pub(super) prompt: Option<(String, String)>,
    /// The number of the thread's checkpoint, where 0 stands for the empty state.
    pub(super) checkpoint: u64,
    pub(super) messages: u64,
    pub(super) snapshot: Option<String>,
    pub(super) at: SystemTime,
    #[serde(default)]
    pub(super) run_id: String,
    #[serde(default)]
    pub(super) message_id: String,
    /// It is set in a point that is being gone back to, if the thread's own files are to stay as they are.
    #[serde(default)]
    pub(super) keeps_files: bool,
}

impl Record {
    /// Applies a transition. If that starts a run, it picks the run's prompt and returns the run's cause.
    pub(super) fn apply(&mut self, transition: Transition) -> ServiceResult<Option<RunCause>> {
        let step = self.lifecycle.apply(transition)?;
        self.lifecycle = step.next;
        match step.run {
            Some(RunCause::Prompt) => self.prompt = self.queue.pop_front(),
            Some(RunCause::Task) => self.prompt = Some(Prompt::new(None)),
            Some(RunCause::Resume | RunCause::Restart) | None => {}
        }
        Ok(step.run)
    }

    /// Whether another replica would have something to take over if this one died.
    pub(super) fn has_work(&self) -> bool {
        self.lifecycle.has_work() || self.rewinding.is_some()
    }

    /// Returns the replica that does the thread's work, or 0 for work that is finished by whoever gets the
    /// thread's lock.
    pub(super) fn worker(&self) -> i32 {
        let awaits_removal = self.lifecycle.is_hidden() && !self.lifecycle.is_running();
        let is_anyones = self.rewinding.is_some() || awaits_removal;
        if is_anyones { 0 } else { self.replica }
    }

    pub(super) fn owner(&self) -> User {
        let tenant = self.tenant_name.as_ref().unwrap_or(&self.tenant);
        User { tenant_id: self.tenant.clone(), ..User::new(tenant, &self.user) }
    }

    pub(super) fn public_id(&self) -> &str {
        self.external_id.as_ref().unwrap_or(&self.id)
    }

    pub(super) fn caller_context(&self) -> CallerContext {
        CallerContext { application: self.context.clone(), user: self.user_context.clone() }
    }

    /// The inputs that must stay in their table.
    pub(super) fn inputs(&self) -> impl Iterator<Item = &Inputs> {
        self.prompt.iter().chain(&self.queue).filter_map(|prompt| prompt.inputs.as_ref())
    }

    pub(super) fn check_not_running(&self) -> ServiceResult<()> {
        if self.lifecycle.is_running() {
            return Err(ServiceError::new(
                Reason::ThreadBusy,
                "the thread is running; wait for its run, or cancel it",
            ));
        }
        Ok(())
    }

    /// Remembers a request, and says whether it has been seen before.
    pub(super) fn is_repeated_request(&mut self, request_id: &str) -> ServiceResult<bool> {
        check_request_id(request_id)?;
        let is_known = self.requests.iter().any(|known| known == request_id);
        if !is_known && !request_id.is_empty() {
            self.requests.push_front(request_id.into());
            self.requests.truncate(REMEMBERED_REQUESTS);
        }
        Ok(is_known)
    }

    /// Copies what a description of the thread shows, so that describing it need not open its state.
    pub(super) fn copy_summary(&mut self, state: &State) {
        self.usage = state.usage();
        self.messages = state.messages().len() as u64;
        self.approvals = state.approvals();
    }

    /// Describes a state that a rewind or a branch has made, and forgets the last run and the queue.
    pub(super) fn replace_state(&mut self, state: &State) -> ServiceResult<()> {
        self.copy_summary(state);
        self.apply(Transition::ReplaceState { has_approvals: !self.approvals.is_empty() })?;
        self.prompt = None;
        self.answer.clear();
        self.error.clear();
        self.drop_queued(|_| true);
        self.decisions.clear();
        Ok(())
    }

    pub(super) fn describe(self) -> v1::Thread {
        let Usage { input_tokens, cache_read_tokens, output_tokens, .. } = self.usage;
        let approval = |Approval { id, subagents, call, gate }| v1::Approval {
            id,
            tool: call.name,
            arguments: call.arguments,
            description: gate.description,
            allowed: gate.allowed.iter().map(ToString::to_string).collect(),
            subagents,
            needs_reviewer: gate.needs_reviewer,
        };
        let point = |point: Point| v1::RestorePoint {
            number: point.number,
            prompt: point.prompt.unwrap_or_default().1,
            messages: point.messages,
            has_files: point.snapshot.is_some(),
            at: Some(point.at.into()),
            run_id: point.run_id,
            message_id: point.message_id,
        };
        v1::Thread {
            run_id: self.run.map(|run| run.id).unwrap_or_default(),
            external_id: self.external_id.unwrap_or_default(),
            metadata: json::text(&self.metadata),
            id: self.id,
            user: self.user,
            agent: self.agent,
            title: self.title,
            status: self.lifecycle.status().to_wire().into(),
            answer: self.answer,
            error: self.error,
            approvals: self.approvals.into_iter().map(approval).collect(),
            usage: Some(v1::TokenUsage { input_tokens, cache_read_tokens, output_tokens }),
            sandbox_key: self.sandbox_key.unwrap_or_default(),
            parent_id: self.parent.map(|parent| parent.id).unwrap_or_default(),
            messages: self.messages,
            run_offset: self.run_offset,
            points: self.points.into_iter().map(point).collect(),
            created_at: self.created_at.map(Into::into),
            updated_at: self.updated_at.map(Into::into),
        }
    }
}

impl ThreadStatus {
    pub(super) fn to_wire(self) -> v1::ThreadStatus {
        match self {
            Self::Idle => v1::ThreadStatus::Idle,
            Self::Running => v1::ThreadStatus::Running,
            Self::Waiting => v1::ThreadStatus::Waiting,
            Self::Finished => v1::ThreadStatus::Finished,
            Self::Cancelled => v1::ThreadStatus::Cancelled,
            Self::Failed => v1::ThreadStatus::Failed,
            Self::TimedOut => v1::ThreadStatus::TimedOut,
        }
    }
}

pub(super) fn check_request_id(id: &str) -> ServiceResult<()> {
    if id.len() > limits::ID_BYTES {
        return Err(ServiceError::new(
            Reason::TooLarge,
            format!("a request id has at most {} bytes", limits::ID_BYTES),
        ));
    }
    Ok(())
}

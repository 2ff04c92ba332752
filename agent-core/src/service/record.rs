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
};
use crate::{Approval, Decision, State, Usage};

const REMEMBERED_REQUESTS: usize = 64;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Record {
    pub(super) id: String,
    /// The tenant's id.
    pub(super) tenant: String,
    /// With `None`, its name is its id.
    pub(super) tenant_name: Option<String>,
    pub(super) user: String,
    pub(super) agent: String,
    pub(super) title: String,
    pub(super) sandbox_key: Option<String>,
    /// The id of the sandbox that its last run had.
    pub(super) sandbox_id: Option<String>,
    /// The agent's, and that of the key's token which made the thread.
    pub(super) template: Option<String>,
    pub(super) token_template: Option<String>,
    pub(super) parent: Option<Parent>,
    pub(super) created_at: Option<SystemTime>,
    pub(super) updated_at: Option<SystemTime>,

    pub(super) status: ThreadStatus,
    pub(super) answer: String,
    pub(super) error: String,
    pub(super) approvals: Vec<Approval>,
    pub(super) usage: Usage,
    pub(super) messages: u64,
    pub(super) run_offset: u64,
    pub(super) points: Vec<Point>,
    /// The threads whose offloaded text its messages refer to: itself, and those that it was copied from.
    pub(super) offloaded: Vec<String>,
    /// Whether `offloaded` is all of it. It is not for a thread that began in format 3 or earlier.
    pub(super) tags_all_text: bool,
    pub(super) counts: Option<ThreadCounts>,

    /// The one that began the last run, and sees to what follows it.
    pub(super) replica: i32,
    /// That of the last run. The state says whether it has taken it.
    pub(super) prompt: Option<Prompt>,
    pub(super) queue: VecDeque<Prompt>,
    pub(super) decisions: Vec<(String, Decision)>,
    pub(super) cancelling: bool,
    /// A background task has ended since the run began.
    pub(super) has_news: bool,
    /// Open tasks on other services, which are to wake it.
    pub(super) has_remote_tasks: bool,
    /// Its own end is still to be told.
    pub(super) owes_parent: bool,
    /// With no snapshot if the files are to stay.
    pub(super) rewinding: Option<Point>,
    pub(super) requests: VecDeque<String>,
    /// No caller sees it, and whoever gets its lock deletes it once no run is left. A new thread is
    /// also stored this way until it is whole, so that a crash leaves no part of one.
    pub(super) removing: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum ThreadStatus {
    #[default]
    Idle,
    Running,
    Waiting,
    Finished,
    Cancelled,
    Failed,
    TimedOut,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Parent {
    pub(super) id: String,
    pub(super) is_woken: bool,
    /// How many threads are above this one.
    pub(super) depth: u32,
    /// Those threads, outermost first. Their agents' guards bind this one.
    #[serde(default)]
    pub(super) ancestors: Vec<Ancestor>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Prompt {
    pub(super) id: String,
    /// `None` only has the agent look at its background tasks.
    pub(super) text: Option<String>,
}

impl Prompt {
    pub(super) fn new(text: Option<String>) -> Self {
        Self { id: uuid::Uuid::new_v4().simple().to_string(), text }
    }

    pub(super) fn title(&self) -> String {
        crate::checkpoint::title_of(self.text.as_deref().unwrap_or_default())
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Point {
    pub(super) number: u64,
    /// The id and title of the prompt that followed, unless a rewind did.
    pub(super) prompt: Option<(String, String)>,
    /// 0 is the empty state.
    pub(super) checkpoint: u64,
    pub(super) messages: u64,
    pub(super) snapshot: Option<String>,
    pub(super) at: SystemTime,
}

impl Record {
    pub(super) fn has_work(&self) -> bool {
        let is_unfinished = self.owes_parent || self.rewinding.is_some() || self.removing;
        self.status == ThreadStatus::Running || is_unfinished || self.watches_remote_tasks()
    }

    /// The replica that does its work, or 0 for work that is finished by whoever gets the thread's lock.
    pub(super) fn worker(&self) -> i32 {
        let is_anyones = self.rewinding.is_some() || (self.removing && self.status != ThreadStatus::Running);
        if is_anyones { 0 } else { self.replica }
    }

    pub(super) fn owner(&self) -> User {
        let tenant = self.tenant_name.as_ref().unwrap_or(&self.tenant);
        User { tenant_id: self.tenant.clone(), ..User::new(tenant, &self.user) }
    }

    pub(super) fn watches_remote_tasks(&self) -> bool {
        self.status == ThreadStatus::Finished && self.has_remote_tasks
    }

    pub(super) fn check_not_running(&self) -> ServiceResult<()> {
        if self.status == ThreadStatus::Running {
            return Err(ServiceError::new(
                Reason::ThreadBusy,
                "the thread is running; wait for its run, or cancel it",
            ));
        }
        Ok(())
    }

    /// Notes a request, and says whether it was done before.
    pub(super) fn is_repeated_request(&mut self, request_id: &str) -> ServiceResult<bool> {
        check_request_id(request_id)?;
        let is_known = self.requests.iter().any(|known| known == request_id);
        if !is_known && !request_id.is_empty() {
            self.requests.push_front(request_id.into());
            self.requests.truncate(REMEMBERED_REQUESTS);
        }
        Ok(is_known)
    }

    pub(super) fn copy_summary(&mut self, state: &State) {
        (self.usage, self.messages) = (state.usage(), state.messages().len() as u64);
        self.approvals = state.approvals();
    }

    /// For a state that came from elsewhere, and not from a run.
    pub(super) fn replace_state(&mut self, state: &State) {
        self.copy_summary(state);
        self.status = if self.approvals.is_empty() { ThreadStatus::Idle } else { ThreadStatus::Waiting };
        (self.prompt, self.answer, self.error, self.queue, self.decisions) = Default::default();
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
        };
        let point = |point: Point| v1::RestorePoint {
            number: point.number,
            prompt: point.prompt.unwrap_or_default().1,
            messages: point.messages,
            has_files: point.snapshot.is_some(),
            at: Some(point.at.into()),
        };
        v1::Thread {
            id: self.id,
            user: self.user,
            agent: self.agent,
            title: self.title,
            status: self.status.to_wire().into(),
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

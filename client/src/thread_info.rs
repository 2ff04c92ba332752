//! What an agent service says of a thread.

use std::time::SystemTime;

use berth_proto::v1;

use crate::{
    Error, Result,
    wire::{required_time, system_time, unless_empty, wire_enum},
};

wire_enum! {
    /// The status of a thread's last run.
    ThreadStatus {
        /// It is new, or has just been rewound or branched.
        Idle,
        /// A run is going on.
        Running,
        /// Calls wait for a decision.
        Waiting,
        /// The agent has answered.
        Finished,
        /// The run was cancelled.
        Cancelled,
        /// The run met an error, or its limit on steps or tokens.
        Failed,
        /// The run met its limit on time.
        TimedOut,
    }
}

/// A conversation of one user with one agent.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ThreadInfo {
    /// The id that identifies the thread in calls.
    pub id: String,
    /// The user who owns the thread.
    pub user: String,
    /// Which of the service's agents it talks to.
    pub agent: String,
    /// The start of its first prompt.
    pub title: String,
    /// The status of its last run.
    pub status: ThreadStatus,
    /// The agent's answer, once it has finished.
    pub answer: Option<String>,
    /// Why the run failed.
    pub error: Option<String>,
    /// The tool calls that wait for a decision.
    pub approvals: Vec<Approval>,
    /// The model's input tokens, cached or not.
    pub input_tokens: u64,
    /// How many of the input tokens came from a cache.
    pub cache_read_tokens: u64,
    /// The model's output tokens.
    pub output_tokens: u64,
    /// The key of its sandbox, if it has one.
    pub sandbox_key: Option<String>,
    /// For a background task, the thread that started it.
    pub parent_id: Option<String>,
    /// How many messages it had when its last run ended.
    pub messages: u64,
    /// The offset of the first event of its last run.
    pub run_offset: u64,
    /// The points that it can be rewound to, oldest first.
    pub points: Vec<RestorePoint>,
    /// When it was made.
    pub created_at: SystemTime,
    /// When it last changed.
    pub updated_at: SystemTime,
    /// The id that its creator chose, if any.
    pub external_id: Option<String>,
    /// What callers have stored with it, as a JSON object.
    pub metadata: String,
    /// The id of its last run that has begun.
    pub run_id: Option<String>,
}

/// The agent's work on one prompt or one resume.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RunInfo {
    /// The run's id.
    pub id: String,
    /// How it stands. A run that is queued is [`Idle`](ThreadStatus::Idle).
    pub status: ThreadStatus,
    /// Why it failed.
    pub error: Option<String>,
    /// When it was asked for.
    pub created_at: SystemTime,
    /// When it began.
    pub started_at: Option<SystemTime>,
    /// When it ended.
    pub ended_at: Option<SystemTime>,
}

impl RunInfo {
    pub(crate) fn from_wire(run: v1::AgentRun) -> Self {
        Self {
            status: ThreadStatus::from_wire(run.status()),
            id: run.id,
            error: unless_empty(run.error),
            created_at: required_time(run.created_at),
            started_at: system_time(run.started_at),
            ended_at: system_time(run.ended_at),
        }
    }
}

/// A tool call that waits for a [`Decision`](crate::Decision).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Approval {
    /// The id that a decision refers to.
    pub id: String,
    /// The tool.
    pub tool: String,
    /// Its arguments, as a JSON object.
    pub arguments: String,
    /// Why it needs a decision.
    pub description: String,
    /// Which of `approve`, `edit`, `reject` and `respond` are allowed.
    pub allowed: Vec<String>,
    /// The subagents that it comes through, outermost first.
    pub subagents: Vec<String>,
    /// Whether only the application may decide it, and not the thread's user.
    pub needs_reviewer: bool,
}

/// A thread as it was just before a prompt, or just before a rewind.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RestorePoint {
    /// The point's number, counted from 1.
    pub number: u64,
    /// The start of the prompt that followed, unless a rewind did.
    pub prompt: Option<String>,
    /// How many messages there were.
    pub messages: u64,
    /// Whether a snapshot of the files is kept.
    pub has_files: bool,
    /// When it was made.
    pub at: SystemTime,
}

impl ThreadInfo {
    pub(crate) fn of(thread: Option<v1::Thread>) -> Result<Self> {
        thread.map(Self::from_wire).ok_or_else(|| Error::malformed("thread"))
    }

    /// Converts the wire's message. It is only for Berth's own crates.
    #[doc(hidden)]
    pub fn from_wire(thread: v1::Thread) -> Self {
        let status = ThreadStatus::from_wire(thread.status());
        let usage = thread.usage.unwrap_or_default();
        let approval =
            |v1::Approval { id, tool, arguments, description, allowed, subagents, needs_reviewer }| {
                Approval { id, tool, arguments, description, allowed, subagents, needs_reviewer }
            };
        let point = |v1::RestorePoint { number, prompt, messages, has_files, at, .. }| RestorePoint {
            number,
            prompt: unless_empty(prompt),
            messages,
            has_files,
            at: required_time(at),
        };
        Self {
            id: thread.id,
            external_id: unless_empty(thread.external_id),
            metadata: thread.metadata,
            run_id: unless_empty(thread.run_id),
            user: thread.user,
            agent: thread.agent,
            title: thread.title,
            status,
            answer: (status == ThreadStatus::Finished).then_some(thread.answer),
            error: unless_empty(thread.error),
            approvals: thread.approvals.into_iter().map(approval).collect(),
            input_tokens: usage.input_tokens,
            cache_read_tokens: usage.cache_read_tokens,
            output_tokens: usage.output_tokens,
            sandbox_key: unless_empty(thread.sandbox_key),
            parent_id: unless_empty(thread.parent_id),
            messages: thread.messages,
            run_offset: thread.run_offset,
            points: thread.points.into_iter().map(point).collect(),
            created_at: required_time(thread.created_at),
            updated_at: required_time(thread.updated_at),
        }
    }
}

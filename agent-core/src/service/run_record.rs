//! What the service stores of each run, and how a thread's record keeps that up to date.

use std::time::SystemTime;

use berth_proto::v1;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    Record,
    audit::AuditEntry,
    json::{self, GivenContext, Object},
    lifecycle::{RunCause, ThreadStatus},
    record::Prompt,
};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Run {
    /// Its place among the thread's runs, in the order in which they were asked for.
    pub(super) number: u64,
    pub(super) id: String,
    pub(super) request_id: String,
    /// A run that is queued is `Idle`.
    pub(super) status: ThreadStatus,
    pub(super) error: String,
    pub(super) metadata: Object,
    pub(super) when_busy: i32,
    pub(super) messages: u64,
    /// The offset of its first event, once it has begun.
    pub(super) first_offset: Option<u64>,
    /// The offset of its last event, once it has ended.
    pub(super) last_offset: Option<u64>,
    /// The number of the thread's last checkpoint when it ended.
    pub(super) checkpoint: Option<u64>,
    pub(super) created_at: Option<SystemTime>,
    pub(super) started_at: Option<SystemTime>,
    pub(super) ended_at: Option<SystemTime>,
}

/// The rows of other tables that are stored in the same transaction as a thread's record.
#[derive(Clone, Default)]
pub(super) struct Changes {
    pub(super) runs: Vec<Run>,
    /// Each part of a prompt's inputs, with its number.
    pub(super) inputs: Vec<(u64, Bytes)>,
    pub(super) audit: Vec<AuditEntry>,
    /// No call of the thread is under way any more.
    pub(super) closes_calls: bool,
    /// The run that a resume is about to start.
    pub(super) resume: Option<Run>,
}

impl Run {
    pub(super) fn describe(self, thread_id: &str) -> v1::AgentRun {
        v1::AgentRun {
            id: self.id,
            thread_id: thread_id.into(),
            status: self.status.to_wire().into(),
            error: self.error,
            metadata: json::text(&self.metadata),
            when_busy: self.when_busy,
            messages: self.messages,
            created_at: self.created_at.map(Into::into),
            started_at: self.started_at.map(Into::into),
            ended_at: self.ended_at.map(Into::into),
        }
    }
}

impl Record {
    pub(super) fn new_run(&mut self, request_id: &str, metadata: Object) -> Run {
        self.runs_made += 1;
        Run {
            number: self.runs_made,
            id: uuid::Uuid::new_v4().to_string(),
            request_id: request_id.into(),
            metadata,
            created_at: Some(SystemTime::now()),
            ..Run::default()
        }
    }

    /// Marks the run that `cause` stands for as running, and returns its id.
    pub(super) fn begin_run(&mut self, cause: RunCause) -> String {
        let run = match cause {
            RunCause::Restart => self.run.take(),
            RunCause::Resume | RunCause::Task => self.changes.resume.take(),
            RunCause::Prompt => {
                self.user_context.clear();
                let given = self.prompt.as_mut().and_then(|prompt| prompt.context.take());
                self.take_context(given);
                self.prompt.as_mut().and_then(|prompt| prompt.run.take())
            }
        };
        let mut run = run.unwrap_or_else(|| self.new_run("", Object::new()));
        run.status = ThreadStatus::Running;
        run.first_offset.get_or_insert(self.run_offset);
        run.started_at.get_or_insert_with(SystemTime::now);
        self.changes.closes_calls = true;
        self.changes.runs.push(run.clone());
        self.run.insert(run).id.clone()
    }

    pub(super) fn end_run(&mut self, status: ThreadStatus, last_offset: u64, checkpoint: u64) {
        let Some(run) = &mut self.run else { return };
        run.status = status;
        run.error.clone_from(&self.error);
        run.messages = self.messages;
        run.last_offset = Some(last_offset);
        run.checkpoint = Some(checkpoint);
        run.ended_at = Some(SystemTime::now());
        self.changes.closes_calls = true;
        self.changes.runs.push(run.clone());
    }

    pub(super) fn take_context(&mut self, given: Option<GivenContext>) {
        match given {
            Some(GivenContext::Application(context)) => self.context = context,
            Some(GivenContext::User(context)) => self.user_context = context,
            None => {}
        }
    }

    /// Cancels the queued prompts for which `is_dropped` holds, and says whether there were any.
    pub(super) fn drop_queued(&mut self, is_dropped: impl Fn(&Prompt) -> bool) -> bool {
        let (dropped, kept): (Vec<_>, Vec<_>) = self.queue.drain(..).partition(is_dropped);
        self.queue = kept.into();
        let ended_at = Some(SystemTime::now());
        let cancelled =
            |run| Run { status: ThreadStatus::Cancelled, messages: self.messages, ended_at, ..run };
        let cancelled: Vec<_> =
            dropped.iter().filter_map(|prompt| prompt.run.clone()).map(cancelled).collect();
        self.changes.runs.extend(cancelled);
        !dropped.is_empty()
    }

    pub(super) fn run_id(&self) -> &str {
        self.run.as_ref().map_or("", |run| &run.id)
    }
}

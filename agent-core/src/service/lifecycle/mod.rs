//! The states of a served thread, and the legal changes between them. This module does no I/O.
//!
//! ```text
//!          Prompt, Resume            End
//! Idle ───────────────────▶ Running ─────▶ Finished, Waiting, Cancelled, Failed or TimedOut
//!                             ▲                                 │
//!                             └─────────────────────────────────┘
//!                    Prompt or Resume; also Cancel from Waiting, and TaskEnded from Finished
//! ```
//!
//! `End` goes straight back to `Running` if a run is to follow, so no caller sees the gap between the two.
//! `ReplaceState` takes a thread that is not running to `Idle` or `Waiting`.
//!
//! Beside its status, a thread can be hidden. It is hidden while it is being made, until `Publish`, and
//! from `Delete` or `Erase` until its rows are gone. A hidden thread starts no run.

#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

/// What a caller sees of a thread's state.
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

/// The state of a thread. Its fields are stored among those of the thread's record, and only
/// [`Self::apply`] changes them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Lifecycle {
    status: ThreadStatus,
    /// The run has been asked to stop, and has not stopped yet.
    cancelling: bool,
    /// A background task has ended since the run began.
    has_news: bool,
    /// The last run left tasks open on other services, and their end is to wake the thread.
    has_remote_tasks: bool,
    /// The thread is a background task, and its parent has not yet been told that it has ended.
    owes_parent: bool,
    /// No caller sees the thread, and whoever gets its lock deletes it once no run is left. A new thread
    /// is also stored this way until it is complete, so that a crash leaves no part of one.
    #[serde(rename = "removing")]
    hidden: bool,
}

/// Something that happens to a thread.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Transition {
    /// A user starts a run with the prompt at the front of the queue.
    Prompt,
    /// A user continues the last run, perhaps with decisions.
    Resume,
    /// A replica takes over a run whose own replica is gone.
    Restart,
    /// A user asks the run to stop.
    Cancel,
    /// One of the thread's background tasks has ended or has begun to wait.
    TaskEnded,
    /// The run has stopped.
    End(RunEnd),
    /// The parent has been told that this task has ended.
    ParentNotified,
    /// A rewind or a branch gives the thread a state that no run of its own has made.
    ReplaceState { has_approvals: bool },
    /// A new thread is complete, so callers may see it.
    Publish,
    /// A user deletes the thread.
    Delete,
    /// The thread's owner is erased, which also stops its run.
    Erase,
}

/// How a run stopped, and the facts that decide what follows it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct RunEnd {
    pub(super) outcome: Outcome,
    pub(super) has_queued_prompt: bool,
    pub(super) has_remote_tasks: bool,
    pub(super) wakes_parent: bool,
}

/// Why a run stopped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Outcome {
    Finished,
    Paused,
    Cancelled,
    TimedOut,
    /// The run reached its limit on steps or tokens.
    ReachedLimit,
    /// The run ended with an error. The next prompt would probably meet the same one, so the queue waits.
    Failed,
}

/// Why a run starts. The event `run_started` shows it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum RunCause {
    Prompt,
    Resume,
    Restart,
    Task,
}

/// The result of a legal transition.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Step {
    pub(super) next: Lifecycle,
    /// The run that the caller must start once `next` is stored, if there is one.
    pub(super) run: Option<RunCause>,
}

/// A transition that the thread's state does not allow.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("the transition {transition:?} is not legal from {from:?}")]
pub(super) struct IllegalTransition {
    from: Lifecycle,
    transition: Transition,
}

impl Outcome {
    pub(super) fn status(self) -> ThreadStatus {
        match self {
            Self::Finished => ThreadStatus::Finished,
            Self::Paused => ThreadStatus::Waiting,
            Self::Cancelled => ThreadStatus::Cancelled,
            Self::TimedOut => ThreadStatus::TimedOut,
            Self::ReachedLimit | Self::Failed => ThreadStatus::Failed,
        }
    }
}

impl Lifecycle {
    /// The state of a new thread that stays hidden until [`Transition::Publish`].
    pub(super) fn unpublished() -> Self {
        Self { hidden: true, ..Self::default() }
    }

    pub(super) fn status(self) -> ThreadStatus {
        self.status
    }

    pub(super) fn is_running(self) -> bool {
        self.status == ThreadStatus::Running
    }

    /// Whether a run is under way, or waits for a decision.
    pub(super) fn is_active(self) -> bool {
        matches!(self.status, ThreadStatus::Running | ThreadStatus::Waiting)
    }

    pub(super) fn is_cancelling(self) -> bool {
        self.cancelling
    }

    pub(super) fn is_hidden(self) -> bool {
        self.hidden
    }

    pub(super) fn owes_parent(self) -> bool {
        self.owes_parent
    }

    /// Whether a replica must keep asking other services about the thread's tasks.
    pub(super) fn watches_remote_tasks(self) -> bool {
        self.status == ThreadStatus::Finished && self.has_remote_tasks
    }

    /// Whether another replica would have something to take over if this one died.
    pub(super) fn has_work(self) -> bool {
        self.is_running() || self.owes_parent || self.hidden || self.watches_remote_tasks()
    }

    /// Gives the state after `transition`, or refuses it.
    pub(super) fn apply(self, transition: Transition) -> Result<Step, IllegalTransition> {
        let is_visible = !self.hidden;
        let is_running = self.is_running();
        let step = match transition {
            Transition::Prompt if is_visible && !is_running => self.start(RunCause::Prompt),
            Transition::Resume if is_visible && !is_running => self.start(RunCause::Resume),
            // It is still the same run, so a cancel and the news of tasks still apply to it.
            Transition::Restart if is_visible && is_running => {
                Step { next: self, run: Some(RunCause::Restart) }
            }
            Transition::Cancel if is_visible && self.is_active() => self.cancel(),
            Transition::TaskEnded => self.task_ended(),
            Transition::End(end) if is_running => self.end(end),
            Transition::ParentNotified => Self { owes_parent: false, ..self }.without_run(),
            Transition::ReplaceState { has_approvals } if !is_running => {
                let status = if has_approvals { ThreadStatus::Waiting } else { ThreadStatus::Idle };
                Self { status, ..self }.without_run()
            }
            // A thread that is hidden and cancelled has been erased, and must never come back.
            Transition::Publish if self.hidden && !self.cancelling => {
                Self { hidden: false, ..self }.without_run()
            }
            Transition::Delete if is_visible && !is_running => Self { hidden: true, ..self }.without_run(),
            Transition::Erase if is_visible => Self { hidden: true, cancelling: true, ..self }.without_run(),
            _ => return Err(IllegalTransition { from: self, transition }),
        };
        Ok(step)
    }

    fn without_run(self) -> Step {
        Step { next: self, run: None }
    }

    fn start(self, cause: RunCause) -> Step {
        let next = Self { status: ThreadStatus::Running, has_news: false, ..self };
        Step { next, run: Some(cause) }
    }

    fn cancel(self) -> Step {
        let cancelling = Self { cancelling: true, ..self };
        if self.is_running() {
            return cancelling.without_run();
        }
        // The calls that wait still need their results, and only a run can give them those.
        cancelling.start(RunCause::Resume)
    }

    fn task_ended(self) -> Step {
        match self.status {
            _ if self.hidden => self.without_run(),
            ThreadStatus::Running => Self { has_news: true, ..self }.without_run(),
            ThreadStatus::Finished => self.start(RunCause::Task),
            // The thread looks at its tasks when it next runs.
            _ => self.without_run(),
        }
    }

    fn end(self, end: RunEnd) -> Step {
        if self.hidden {
            return Self { status: ThreadStatus::Cancelled, ..self }.without_run();
        }
        let ended = Self {
            status: end.outcome.status(),
            cancelling: false,
            has_remote_tasks: end.has_remote_tasks,
            ..self
        };
        let stopped = Self { owes_parent: end.wakes_parent, ..ended }.without_run();
        match end.outcome {
            // The run paused just before the cancel reached it.
            Outcome::Paused if self.cancelling => ended.cancel(),
            Outcome::Paused | Outcome::Failed => stopped,
            _ if end.has_queued_prompt => ended.start(RunCause::Prompt),
            Outcome::Finished if self.has_news && !self.cancelling => ended.start(RunCause::Task),
            _ => stopped,
        }
    }
}

//! What a thread remembers of its tasks, and what its model has heard of them.

use std::{collections::BTreeMap, time::SystemTime};

use berth_client::{ThreadInfo, ThreadStatus};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Context, Result, Slot, State, run::RESULT_CHARS, state::Phase};

/// Marks a state as woken by a task, or as not. A woken state looks at its tasks, and runs only if there is
/// news.
pub(crate) fn set_woken(state: &mut State, is_woken: bool) -> Result<()> {
    let tasks = state.slot::<Tasks>()?;
    if tasks.all.is_empty() || (is_woken && !state.is_finished()) {
        return Ok(());
    }
    if is_woken {
        state.phase = Phase::Model;
    }
    state.set_slot(&Tasks { is_woken, ..tasks })
}

/// Drops the tasks from a copy of a thread, since they stay the original's.
pub(crate) fn forget(state: &mut State) {
    state.slots.lock().remove::<Tasks>();
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Tasks {
    pub(super) all: BTreeMap<String, Task>,
    pub(super) is_woken: bool,
}

impl Slot for Tasks {
    const KEY: &'static str = "berth.async_tasks";
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Task {
    pub(super) agent_name: String,
    /// The task's status as the model last heard it.
    pub(super) status: String,
    /// The length of the task's thread at that time, which tells one wait from the next.
    pub(super) messages: u64,
    pub(super) created_at: SystemTime,
}

impl Task {
    pub(super) fn is_open(&self) -> bool {
        matches!(&*self.status, "running" | "waiting")
    }
}

pub(super) struct Report {
    pub(super) id: String,
    pub(super) status: &'static str,
    messages: u64,
    pub(super) json: Value,
}

impl Report {
    pub(super) fn new(id: &str, thread: Option<ThreadInfo>) -> Self {
        let messages = thread.as_ref().map_or(0, |thread| thread.messages);
        let (status, mut json) = match thread {
            None => ("error", json!({"error": "its thread was deleted"})),
            Some(thread) => match thread.status {
                ThreadStatus::Running => ("running", json!({})),
                ThreadStatus::Waiting => {
                    let calls: Vec<_> = thread.approvals.iter().map(|approval| &approval.tool).collect();
                    ("waiting", json!({"interrupts": calls, "note": "A person must decide; you cannot."}))
                }
                ThreadStatus::Finished => {
                    let result: String =
                        thread.answer.unwrap_or_default().chars().take(RESULT_CHARS).collect();
                    ("success", json!({"result": result}))
                }
                ThreadStatus::Cancelled | ThreadStatus::Idle => ("cancelled", json!({})),
                ThreadStatus::TimedOut => ("timeout", json!({"error": thread.error})),
                _ => ("error", json!({"error": thread.error})),
            },
        };
        json["status"] = status.into();
        json["thread_id"] = id.into();
        Self { id: id.into(), status, messages, json }
    }

    pub(super) fn is_news(&self, task: &Task) -> bool {
        self.status != "running" && (&*task.status, task.messages) != (self.status, self.messages)
    }

    /// Notes that the model gets it, and says whether it is news.
    pub(super) fn tell(&self, context: &Context) -> Result<bool> {
        context.update_slot(|tasks: &mut Tasks| {
            let Some(task) = tasks.all.get_mut(&self.id) else { return false };
            let is_news = self.is_news(task);
            task.status = self.status.into();
            task.messages = self.messages;
            is_news
        })
    }
}

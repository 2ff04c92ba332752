//! Sending one async subagent's requests to its host, if the guards of the run allow them.

use berth_client::ThreadInfo;
use serde_json::json;

use super::{AsyncSubagent, remote::RemoteHost};
use crate::{
    Context, Event, ToolError,
    host::{NewTask, TaskError, TaskHost, TaskPrompt},
    subagents::task::seen_so_far,
};

pub(super) struct TaskClient<'a> {
    subagent: &'a AsyncSubagent,
    context: &'a Context,
    target: Target<'a>,
}

enum Target<'a> {
    /// The service that runs the parent.
    Own(&'a dyn TaskHost),
    Remote(Box<RemoteHost>),
}

impl<'a> TaskClient<'a> {
    pub(super) fn new(subagent: &'a AsyncSubagent, context: &'a Context) -> Result<Self, TaskError> {
        let target = if let Some(client) = &subagent.remote {
            Target::Remote(Box::new(RemoteHost::new(client.clone(), context.get())))
        } else if let Some(host) = context.host() {
            Target::Own(host)
        } else {
            return Err(TaskError::refused(
                "this subagent runs only under `berth agent serve`; do the task yourself",
            ));
        };
        Ok(Self { subagent, context, target })
    }

    fn host(&self) -> &dyn TaskHost {
        match &self.target {
            Target::Own(host) => *host,
            Target::Remote(host) => &**host,
        }
    }

    /// The call's execution id names each request, so a call that is repeated after a crash makes nothing twice.
    fn request_id(&self) -> String {
        self.context.execution_id().unwrap_or_default().into()
    }

    /// Refuses to hand work to a task that the guards of this run would not bind.
    fn check_guards(&self) -> Result<(), TaskError> {
        let guards = &self.context.scope.guards;
        let name = &self.subagent.name;
        match self.target {
            Target::Own(_) if guards.has_guarded_subagent() => Err(TaskError::refused(
                "a subagent with guards of its own cannot use background tasks; do the task yourself",
            )),
            Target::Remote(_) if guards.restricts_calls() && !self.subagent.has_own_guards => {
                let cause = format!(
                    "{name} runs on another service, where this agent's approvals, permissions and call limits would not hold"
                );
                let remedy = "set `own_guards = true` for it if that service's guards are enough";
                self.context.emit(Event::Warning(format!("{cause}; {remedy}")));
                Err(TaskError::refused(format!("{cause}; do the task yourself")))
            }
            _ => Ok(()),
        }
    }

    /// Makes a task with no prompt yet, and returns its id.
    pub(super) async fn create(&self) -> Result<String, TaskError> {
        self.check_guards()?;
        let mut history = Vec::new();
        if self.subagent.is_fork {
            let messages =
                seen_so_far(self.context).map_err(|error| TaskError::refused(error.to_string()))?;
            history = messages.iter().map(|message| json!(message).to_string()).collect();
        }
        let task = NewTask {
            agent: self.subagent.agent.clone(),
            request_id: self.request_id(),
            history,
            wakes_parent: self.subagent.wakes_parent,
        };
        self.host().create_task(task).await
    }

    pub(super) async fn send(&self, id: &str, text: String) -> Result<(), TaskError> {
        self.check_guards()?;
        let prompt = TaskPrompt {
            text: self.context.redactor().text(text),
            request_id: self.request_id(),
            enqueues: self.subagent.enqueues,
        };
        self.host().prompt_task(id, prompt).await
    }

    /// Describes the task, or returns `None` if its thread has been deleted.
    pub(super) async fn look(&self, id: &str) -> Result<Option<ThreadInfo>, TaskError> {
        self.host().task(id).await
    }

    pub(super) async fn cancel(&self, id: &str) -> Result<ThreadInfo, TaskError> {
        self.host().cancel_task(id).await
    }

    /// Deletes a task that got no prompt. A failure only leaves an empty thread behind, so it is ignored.
    pub(super) async fn discard(&self, id: &str) {
        let _ = self.host().delete_task(id).await;
    }
}

impl From<TaskError> for ToolError {
    fn from(error: TaskError) -> Self {
        Self::new(error.message)
    }
}

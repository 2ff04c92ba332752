//! Where a task runs: on the parent's own service, or on another.

use berth_client::{AgentClient, ErrorKind, NewThread, Prompt, ThreadInfo};
use berth_proto::{
    may_have_run, reason_of,
    v1::{self, Reason, WhenBusy},
};
use serde_json::json;

use super::AsyncSubagent;
use crate::{
    Context, Event, User,
    service::{Hosting, Refusal},
    subagents::task::seen_so_far,
};

pub(super) struct Host<'a> {
    subagent: &'a AsyncSubagent,
    context: &'a Context,
    place: Place<'a>,
}

enum Place<'a> {
    Own(&'a Hosting),
    Other(&'a AgentClient),
}

/// In words for the model.
type Told<T> = Result<T, String>;

/// A prompt that was not confirmed.
pub(super) struct Unsent {
    pub(super) may_have_arrived: bool,
    cause: String,
}

impl Unsent {
    fn new(may_have_arrived: bool, cause: String) -> Self {
        Self { may_have_arrived, cause }
    }

    /// In words for the model, which must not have the task done twice.
    pub(super) fn tell(self, task_id: &str) -> String {
        if !self.may_have_arrived {
            return self.cause;
        }
        format!(
            "{}. The task may have got this all the same, so check it before you repeat it. task_id: {task_id}",
            self.cause
        )
    }
}

impl<'a> Host<'a> {
    pub(super) fn new(subagent: &'a AsyncSubagent, context: &'a Context) -> Told<Self> {
        let place = subagent.remote.as_ref().map(Place::Other).or_else(|| context.get().map(Place::Own));
        let place = place.ok_or("this subagent runs only under `berth agent serve`; do the task yourself")?;
        Ok(Self { subagent, context, place })
    }

    /// The call's execution id names each request, so a call that is repeated after a crash makes nothing twice.
    fn request_id(&self) -> String {
        self.context.execution_id().unwrap_or_default().into()
    }

    /// Refuses to hand work to a task that the guards of this run would not bind.
    fn check_guards(&self) -> Told<()> {
        let (guards, name) = (&self.context.scope.guards, &self.subagent.name);
        match self.place {
            Place::Own(_) if guards.has_guarded_subagent() => {
                Err("a subagent with guards of its own cannot use background tasks; do the task yourself"
                    .into())
            }
            Place::Other(_) if guards.restricts_calls() && !self.subagent.has_own_guards => {
                let cause = format!(
                    "{name} runs on another service, where this agent's approvals, permissions and call limits would not hold"
                );
                let remedy = "set `own_guards = true` for it if that service's guards are enough";
                self.context.emit(Event::Warning(format!("{cause}; {remedy}")));
                Err(format!("{cause}; do the task yourself"))
            }
            _ => Ok(()),
        }
    }

    pub(super) async fn create(&self) -> Told<String> {
        self.check_guards()?;
        let earlier = self.subagent.is_fork.then(|| seen_so_far(self.context)).transpose();
        let earlier = earlier.map_err(|error| error.to_string())?;
        let history: Vec<_> = earlier.iter().flatten().map(|message| json!(message).to_string()).collect();
        let (agent, request_id) = (self.subagent.agent.clone(), self.request_id());
        match self.place {
            Place::Own(Hosting { core, caller, thread_id, .. }) => {
                let request = v1::CreateThreadRequest { user: String::new(), agent, request_id, history };
                let made = core.create(caller, request, Some((thread_id, self.subagent.wakes_parent))).await;
                made.map(|thread| thread.id).map_err(words)
            }
            Place::Other(service) => {
                let user = self.context.get::<User>().map(|user| format!("{}/{}", user.tenant_id, user.name));
                let new = NewThread::new().user(user.unwrap_or_default()).agent(agent).history(history);
                let made = service.create_thread(new.request_id(request_id)).await;
                made.map(|thread| thread.id).map_err(|error| error.to_string())
            }
        }
    }

    pub(super) async fn send(&self, id: &str, prompt: String) -> Result<(), Unsent> {
        self.check_guards().map_err(|cause| Unsent::new(false, cause))?;
        let prompt = self.context.redactor().text(prompt);
        let (request_id, enqueues) = (self.request_id(), self.subagent.enqueues);
        match self.place {
            Place::Own(Hosting { core, caller, .. }) => {
                let when_busy = if enqueues { WhenBusy::Enqueue } else { WhenBusy::Interrupt }.into();
                let request = v1::StartRunRequest { thread_id: id.into(), prompt, request_id, when_busy };
                let (own, caller) = (core.clone(), caller.clone());
                let started = core.detached(async move { own.start(&caller, request).await }).await;
                started.map(drop).map_err(|refusal| Unsent::new(may_have_run(&refusal.0), words(refusal)))
            }
            Place::Other(service) => {
                let prompt = Prompt::new(prompt).request_id(request_id);
                let started =
                    service.start(id, if enqueues { prompt.enqueue() } else { prompt.interrupt() }).await;
                started.map(drop).map_err(|error| Unsent::new(error.may_have_run(), error.to_string()))
            }
        }
    }

    /// `None` if the thread has been deleted.
    pub(super) async fn look(&self, id: &str) -> Told<Option<ThreadInfo>> {
        match self.place {
            Place::Own(Hosting { core, caller, .. }) => {
                match core
                    .get(caller, v1::GetThreadRequest { thread_id: id.into(), first_message: None })
                    .await
                {
                    Err(refusal) if reason_of(&refusal.0) == Some(Reason::ThreadNotFound) => Ok(None),
                    found => Ok(found.map_err(words)?.thread.map(ThreadInfo::from_wire)),
                }
            }
            Place::Other(service) => look_remotely(service, id).await,
        }
    }

    pub(super) async fn cancel(&self, id: &str) -> Told<ThreadInfo> {
        match self.place {
            Place::Own(Hosting { core, caller, .. }) => {
                let (own, caller, id) = (core.clone(), caller.clone(), id.to_owned());
                let cancelled = core.detached(async move { own.cancel(&caller, &id).await }).await;
                cancelled.map(ThreadInfo::from_wire).map_err(words)
            }
            Place::Other(service) => service.cancel(id).await.map_err(|error| error.to_string()),
        }
    }

    /// For a thread that got no prompt.
    pub(super) async fn discard(&self, id: &str) {
        match self.place {
            Place::Own(Hosting { core, caller, .. }) => drop(core.delete(caller, id).await),
            Place::Other(service) => drop(service.delete_thread(id).await),
        }
    }
}

pub(super) async fn look_remotely(service: &AgentClient, id: &str) -> Told<Option<ThreadInfo>> {
    match service.thread(id).await {
        Err(error) if error.kind() == ErrorKind::ThreadNotFound => Ok(None),
        found => found.map(Some).map_err(|error| error.to_string()),
    }
}

fn words(refusal: Refusal) -> String {
    refusal.message().into()
}

//! Async subagents: tasks that are threads of an agent service, and run on while their parent does.

mod client;
mod remote;
mod tasks;
mod tools;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use berth_client::AgentClient;
use futures_util::future::{join_all, select_all};

pub(crate) use self::tasks::{forget, set_woken};
use self::{
    client::TaskClient,
    remote::RemoteHost,
    tasks::{Report, Task, Tasks},
};
use crate::{
    Context, Error, Message, Middleware, Result, State, Tool,
    host::{RemoteTaskWatch, TaskError, TaskHost},
    run::check_name,
    state::{Phase, Structured},
};

const POLL_WAIT: Duration = Duration::from_secs(5);
const REMOTE_POLL_EVERY: Duration = Duration::from_secs(2);

/// An agent of an agent service, to which the model can hand tasks that run in the background.
#[derive(Clone, Debug)]
#[must_use]
pub struct AsyncSubagent {
    name: String,
    description: String,
    agent: String,
    remote: Option<AgentClient>,
    has_own_guards: bool,
    enqueues: bool,
    wakes_parent: bool,
    is_fork: bool,
}

impl AsyncSubagent {
    /// The agent `name` of the service that runs the parent. It works in the parent's sandbox.
    pub fn new(name: impl Into<String>, description: impl Into<String>) -> Self {
        let name = name.into();
        let description = description.into();
        Self {
            agent: name.clone(),
            name,
            description,
            remote: None,
            has_own_guards: false,
            enqueues: false,
            wakes_parent: true,
            is_fork: false,
        }
    }

    /// The service's name for the agent, if it is not the model's.
    pub fn agent(self, name: impl Into<String>) -> Self {
        Self { agent: name.into(), ..self }
    }

    /// Runs tasks on another service, as the user `TENANT_ID/NAME` of the context's [`User`](crate::User).
    pub fn remote(self, service: AgentClient) -> Self {
        Self { remote: Some(service), ..self }
    }

    /// Says that the [remote](Self::remote) agent's own guards are enough. Another service cannot apply
    /// the parent's approvals, permissions or call limits, so a parent that has any starts no task there otherwise.
    pub fn with_own_guards(self) -> Self {
        Self { has_own_guards: true, ..self }
    }

    /// Has an update wait for the task's run, and not interrupt it.
    pub fn enqueue_updates(self) -> Self {
        Self { enqueues: true, ..self }
    }

    /// Lets an idle parent sleep when a task ends. It is told at its next prompt.
    pub fn without_waking(self) -> Self {
        Self { wakes_parent: false, ..self }
    }

    /// Gives each task the conversation so far.
    pub fn fork(self) -> Self {
        Self { is_fork: true, ..self }
    }
}

/// Middleware that adds the five tools for background tasks, and tells the model when one ends.
#[derive(Clone, Debug)]
pub struct AsyncSubagents(Arc<[AsyncSubagent]>);

impl AsyncSubagents {
    /// Offers these subagents. It fails if a name is taken twice, or is not fit for a model.
    pub fn new(subagents: impl IntoIterator<Item = AsyncSubagent>) -> Result<Self> {
        let all: Arc<[_]> = subagents.into_iter().collect();
        for (index, AsyncSubagent { name, .. }) in all.iter().enumerate() {
            check_name(name, "an async subagent")?;
            if all[..index].iter().any(|earlier| earlier.name == *name) {
                return Err(Error::config(format!("two async subagents are named {name:?}; rename one")));
            }
        }
        Ok(Self(all))
    }

    fn client<'a>(&'a self, name: &str, context: &'a Context) -> Result<TaskClient<'a>, TaskError> {
        let Some(subagent) = self.0.iter().find(|subagent| subagent.name == name) else {
            let known: Vec<_> = self.0.iter().map(|subagent| &*subagent.name).collect();
            let message = format!("there is no async subagent {name:?}; choose from: {}", known.join(", "));
            return Err(TaskError::refused(message));
        };
        TaskClient::new(subagent, context)
    }

    async fn look(&self, id: &str, task: &Task, context: &Context) -> Result<Report, TaskError> {
        let client = self.client(&task.agent_name, context)?;
        match tokio::time::timeout(POLL_WAIT, client.look(id)).await {
            Ok(thread) => Ok(Report::new(id, thread?)),
            Err(_) => Err(TaskError::refused("its service does not answer")),
        }
    }

    /// Watches the open tasks on other services that are to wake the parent, if there are any.
    fn watch_remote_tasks(&self, tasks: Tasks) -> Option<RemoteTaskWatch> {
        let mut watches = Vec::new();
        for (id, task) in tasks.all {
            if task.is_open()
                && let Some(subagent) = self.0.iter().find(|each| each.name == task.agent_name)
                && subagent.wakes_parent
                && let Some(client) = &subagent.remote
            {
                watches.push(Box::pin(wait_for_news(RemoteHost::new(client.clone(), None), id, task)));
            }
        }
        if watches.is_empty() {
            return None;
        }
        Some(Box::pin(async {
            select_all(watches).await;
        }))
    }

    /// A message about the tasks that have ended or begun to wait, of which the model has not heard.
    async fn news(&self, context: &Context) -> Result<Option<Message>> {
        let tasks = context.slot::<Tasks>()?;
        // One that had answered can answer again, when a task of its own ends.
        let open = tasks
            .all
            .iter()
            .filter(|(_, task)| task.is_open() || (tasks.is_woken && task.status == "success"));
        let reports = join_all(open.map(|(id, task)| self.look(id, task, context))).await;
        let mut notices = Vec::new();
        // A task whose service is out of reach is asked about again at the next step.
        for report in reports.into_iter().flatten() {
            if report.tell(context)? {
                // As JSON with no `<`, so that a result cannot close the tag and pose as the user.
                let json = report.json.to_string().replace('<', "\\u003c");
                notices.push(format!("<task-notification>\n{json}\n</task-notification>"));
            }
        }
        if let Some(host) = context.host() {
            host.set_remote_task_watch(self.watch_remote_tasks(context.slot()?));
        }
        Ok((!notices.is_empty()).then(|| Message::user(notices.join("\n"))))
    }
}

#[async_trait]
impl Middleware for AsyncSubagents {
    fn name(&self) -> Option<&str> {
        Some("async_subagents")
    }

    fn tools(&self) -> Vec<Arc<dyn Tool>> {
        tools::all(self)
    }

    async fn before_model(&self, state: &mut State, context: &Context) -> Result<()> {
        if context.slot::<Tasks>()?.all.is_empty() {
            return Ok(());
        }
        let news = self.news(context).await?;
        match (news, context.update_slot(|tasks: &mut Tasks| std::mem::take(&mut tasks.is_woken))?) {
            (Some(news), true) => state.prompt(news),
            (Some(news), false) => deliver(news, state),
            (None, true) => state.phase = Phase::Done,
            (None, false) => {}
        }
        Ok(())
    }

    async fn after_model(&self, state: &mut State, context: &Context) -> Result<()> {
        if state.messages().last().is_some_and(Message::is_answer)
            && let Some(news) = self.news(context).await?
        {
            deliver(news, state);
            state.phase = Phase::Model;
        }
        Ok(())
    }
}

async fn wait_for_news(host: RemoteHost, id: String, task: Task) {
    loop {
        tokio::time::sleep(REMOTE_POLL_EVERY).await;
        if let Ok(thread) = host.task(&id).await
            && Report::new(&id, thread).is_news(&task)
        {
            return;
        }
    }
}

/// A structured answer from before the news would end the run with the news unheard.
fn deliver(news: Message, state: &mut State) {
    state.slots.lock().remove::<Structured>();
    state.push(news);
}

//! The five tools for background tasks. All are safe to repeat.

use std::{sync::Arc, time::SystemTime};

use futures_util::future::join_all;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{AsyncSubagents, Report, Task, Tasks};
use crate::{Context, Tool, ToolError, host::TaskError, tool};

type Output<T> = Result<T, ToolError>;

#[derive(Deserialize, JsonSchema)]
struct Start {
    /// The whole task, and what to report.
    description: String,
    subagent_type: String,
}

#[derive(Deserialize, JsonSchema)]
struct One {
    task_id: String,
}

#[derive(Deserialize, JsonSchema)]
struct Update {
    task_id: String,
    message: String,
}

#[derive(Deserialize, JsonSchema)]
struct List {
    /// running, waiting, success, error, timeout, cancelled or all.
    status_filter: Option<String>,
}

pub(super) fn all(subagents: &AsyncSubagents) -> Vec<Arc<dyn Tool>> {
    let kinds: String =
        subagents.0.iter().map(|each| format!("\n- {}: {}", each.name, each.description)).collect();
    let starting = format!(
        "Start a task in the background and get its id at once. A <task-notification> tells you when it ends, so do \
         not poll: go on with other work, or answer. Subagent types:{kinds}"
    );
    vec![
        subagents.tool("start_async_task", &starting, start),
        subagents.tool("check_async_task", "Get a task's status now, and its result if it has one.", check),
        subagents.tool(
            "update_async_task",
            "Send a task further instructions. It keeps its id and history.",
            update,
        ),
        subagents.tool("cancel_async_task", "Stop a task.", cancel),
        subagents.tool("list_async_tasks", "List this conversation's tasks.", list),
    ]
}

impl AsyncSubagents {
    fn tool<A: DeserializeOwned + JsonSchema + 'static, R: Serialize, F>(
        &self,
        name: &str,
        description: &str,
        body: impl Fn(Self, A, Context) -> F + Send + Sync + 'static,
    ) -> Arc<dyn Tool>
    where
        F: Future<Output = Output<R>> + Send + 'static,
    {
        let this = self.clone();
        Arc::new(
            tool(name, description, move |arguments, context| body(this.clone(), arguments, context))
                .repeatable(),
        )
    }
}

fn tracked(id: &str, context: &Context) -> Output<Task> {
    let task = context.slot::<Tasks>()?.all.remove(id);
    task.ok_or_else(|| {
        ToolError::new(format!("No tracked task found for {id:?}; list_async_tasks shows them"))
    })
}

fn track(id: &str, task: Task, context: &Context) -> Output<()> {
    let task = Task { status: "running".into(), ..task };
    Ok(context.update_slot(|tasks: &mut Tasks| drop(tasks.all.insert(id.into(), task)))?)
}

/// Tells the model whether the prompt may have arrived, so that it does not have the task done twice.
fn prompt_failed(error: TaskError, task_id: &str) -> ToolError {
    if !error.may_have_run {
        return error.into();
    }
    ToolError::new(format!(
        "{}. The task may have got this all the same, so check it before you repeat it. task_id: {task_id}",
        error.message
    ))
}

async fn start(
    subagents: AsyncSubagents,
    Start { description, subagent_type }: Start,
    context: Context,
) -> Output<String> {
    let client = subagents.client(&subagent_type, &context)?;
    let id = client.create().await?;
    let task =
        Task { agent_name: subagent_type, status: String::new(), messages: 0, created_at: SystemTime::now() };
    // The task is tracked first, since it may begin even if this call is cancelled.
    track(&id, task, &context)?;
    if let Err(error) = client.send(&id, description).await {
        if !error.may_have_run {
            context.update_slot(|tasks: &mut Tasks| drop(tasks.all.remove(&id)))?;
            client.discard(&id).await;
        }
        return Err(prompt_failed(error, &id));
    }
    Ok(format!("task_id: {id}"))
}

async fn check(subagents: AsyncSubagents, One { task_id }: One, context: Context) -> Output<Value> {
    let report = subagents.look(&task_id, &tracked(&task_id, &context)?, &context).await?;
    report.tell(&context)?;
    Ok(report.json)
}

async fn update(
    subagents: AsyncSubagents,
    Update { task_id, message }: Update,
    context: Context,
) -> Output<String> {
    let task = tracked(&task_id, &context)?;
    let client = subagents.client(&task.agent_name, &context)?;
    let sent = client.send(&task_id, message).await;
    if sent.as_ref().err().is_none_or(|error| error.may_have_run) {
        track(&task_id, task, &context)?;
    }
    sent.map_err(|error| prompt_failed(error, &task_id))?;
    Ok(format!("Sent. task_id: {task_id}"))
}

async fn cancel(subagents: AsyncSubagents, One { task_id }: One, context: Context) -> Output<Value> {
    let task = tracked(&task_id, &context)?;
    let cancelled = subagents.client(&task.agent_name, &context)?.cancel(&task_id).await?;
    let report = Report::new(&task_id, Some(cancelled));
    report.tell(&context)?;
    Ok(report.json)
}

/// A task that has just ended stays open, so that its result still comes as a notification.
async fn list(subagents: AsyncSubagents, List { status_filter }: List, context: Context) -> Output<String> {
    let mut tasks = Vec::from_iter(context.slot::<Tasks>()?.all);
    tasks.sort_by_key(|(_, task)| task.created_at);
    let refreshed = tasks.iter().map(|(id, task)| async {
        let report = if task.is_open() { subagents.look(id, task, &context).await.ok() } else { None };
        report.map_or(task.status.clone(), |report| report.status.into())
    });
    let wanted =
        |status: &str| status_filter.as_deref().is_none_or(|filter| filter == "all" || filter == status);
    let lines = tasks.iter().zip(join_all(refreshed).await).filter(|(_, status)| wanted(status));
    let lines: Vec<_> = lines
        .map(|((id, task), status)| format!("task_id: {id}, agent: {}, status: {status}", task.agent_name))
        .collect();
    Ok(if lines.is_empty() { "No such tasks.".into() } else { lines.join("\n") })
}

//! The routes that start, describe and cancel runs.

use axum::{
    Json,
    extract::Path,
    http::{StatusCode, header::CONTENT_LOCATION},
    response::IntoResponse,
};
use berth_proto::v1::{self, ThreadStatus, WhenBusy, decision::Choice};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    exchange::{Call, HttpError, HttpResult, JsonBody, Query, window},
    history::{Checkpoint, next_point},
    input, objects,
    translator::{MODES_FIELD, Modes},
};
use crate::{
    Role,
    service::json::{self, Object},
};

#[derive(Deserialize)]
pub(super) struct RunCreate {
    assistant_id: String,
    #[serde(default)]
    input: Value,
    command: Option<Command>,
    context: Option<Object>,
    metadata: Option<Object>,
    checkpoint: Option<CheckpointRef>,
    checkpoint_id: Option<String>,
    multitask_strategy: Option<Strategy>,
    if_not_exists: Option<String>,
    webhook: Option<String>,
    after_seconds: Option<f64>,
    #[serde(default)]
    interrupt_before: Value,
    #[serde(default)]
    interrupt_after: Value,
    pub(super) on_disconnect: Option<String>,
    #[serde(default)]
    pub(super) stream_mode: Value,
    pub(super) stream_subgraphs: Option<bool>,
}

#[derive(Deserialize)]
struct Command {
    #[serde(default)]
    resume: Value,
    #[serde(default)]
    goto: Value,
    #[serde(default)]
    update: Value,
}

#[derive(Deserialize)]
struct CheckpointRef {
    checkpoint_id: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Strategy {
    Reject,
    Interrupt,
    Rollback,
    Enqueue,
}

impl RunCreate {
    fn context(&self) -> String {
        self.context.as_ref().map(json::text).unwrap_or_default()
    }

    /// The run keeps its modes there, since a client that joins it later does not name them again.
    fn metadata(&self) -> String {
        let mut metadata = self.metadata.clone().unwrap_or_default();
        if let Ok(modes) = Modes::read(&self.stream_mode, self.stream_subgraphs == Some(true)) {
            metadata.insert(MODES_FIELD.into(), modes.flags().into());
        }
        json::text(&metadata)
    }

    /// Refuses the fields that would make the run do something else than its caller means, if they were ignored.
    fn refuse_unsupported(&self) -> HttpResult<()> {
        if self.webhook.is_some() {
            return Err(HttpError::invalid("Berth calls no webhooks; join the run to learn of its end"));
        }
        if self.after_seconds.is_some_and(|seconds| seconds > 0.0) {
            return Err(HttpError::invalid("Berth does not delay runs; start the run when it is due"));
        }
        let is_set = |nodes: &Value| !nodes.is_null() && *nodes != json!([]);
        if is_set(&self.interrupt_before) || is_set(&self.interrupt_after) {
            return Err(HttpError::invalid(
                "Berth has no breakpoints; use `interrupt_on` in the agent's config",
            ));
        }
        Ok(())
    }
}

/// A run, with its thread as it was when the run was made or found.
pub(super) struct ThreadRun {
    pub(super) thread: v1::Thread,
    pub(super) run: v1::AgentRun,
}

impl ThreadRun {
    pub(super) fn path(&self) -> String {
        format!("/threads/{}/runs/{}", objects::public_id(&self.thread), self.run.id)
    }

    fn of(thread: Option<v1::Thread>, run: Option<v1::AgentRun>) -> HttpResult<Self> {
        let nothing = || HttpError::conflict("the thread has nothing to go on with; send a message");
        Ok(Self { thread: thread.unwrap_or_default(), run: run.ok_or_else(nothing)? })
    }
}

impl Call {
    pub(super) async fn find_run(&self, thread_id: &str, run_id: &str) -> HttpResult<ThreadRun> {
        Ok(ThreadRun { thread: self.thread(thread_id).await?, run: self.run(thread_id, run_id).await? })
    }

    pub(super) async fn create_run(&self, thread_id: String, create: &RunCreate) -> HttpResult<ThreadRun> {
        create.refuse_unsupported()?;
        let may_create = create.if_not_exists.as_deref() == Some("create");
        let metadata = create.metadata.clone().unwrap_or_default();
        let thread = match self.thread(&thread_id).await {
            Err(error) if may_create && error.status == StatusCode::NOT_FOUND => {
                self.create_thread(thread_id, metadata, true).await?
            }
            Ok(found) if may_create => self.check_is_meant(&found, &metadata).await.map(|()| found)?,
            found => found?,
        };
        let agent = self.agent(&create.assistant_id).ok_or_else(|| self.no_such_assistant())?;
        match &create.command {
            Some(command) if !input::is_empty(&command.update) => {
                Err(HttpError::invalid("`command.update` is not supported; send a message"))
            }
            Some(command) if command.goto == "__end__" || command.goto == json!(["__end__"]) => {
                self.dismiss(thread).await
            }
            Some(command) if !command.goto.is_null() => {
                Err(HttpError::invalid("`command.goto` can only be \"__end__\""))
            }
            Some(command) if !command.resume.is_null() => {
                self.resume(thread.id.clone(), decisions(&thread, &command.resume)?, create).await
            }
            _ => self.prompt(thread, agent, create).await,
        }
    }

    async fn prompt(&self, thread: v1::Thread, agent: String, create: &RunCreate) -> HttpResult<ThreadRun> {
        let is_running = thread.status() == ThreadStatus::Running;
        let named = create
            .checkpoint
            .as_ref()
            .and_then(|named| named.checkpoint_id.as_ref())
            .or(create.checkpoint_id.as_ref());
        // Chat UIs name the newest checkpoint that they know with every prompt. During a run, that is from before it.
        let checkpoint = named.map(|id| Checkpoint::parse(id)).transpose()?;
        let earlier = checkpoint.filter(|checkpoint| !is_running && checkpoint.point < next_point(&thread));
        let has_input = !input::is_empty(&create.input);
        if !has_input && earlier.is_none() {
            return self.resume(thread.id, Vec::new(), create).await;
        }

        let strategy = create.multitask_strategy.unwrap_or(Strategy::Enqueue);
        let when_busy = match strategy {
            // In LangGraph, a message to a thread that waits for approval does not wait with it.
            _ if thread.status() == ThreadStatus::Waiting => WhenBusy::Unspecified,
            Strategy::Reject => WhenBusy::Unspecified,
            Strategy::Interrupt | Strategy::Rollback => WhenBusy::Interrupt,
            Strategy::Enqueue => WhenBusy::Enqueue,
        };
        let mut request = v1::StartRunRequest {
            thread_id: thread.id.clone(),
            agent,
            when_busy: when_busy.into(),
            context: create.context(),
            metadata: create.metadata(),
            ..Default::default()
        };
        let state = self.core.state(&thread.id).await?;
        let mut kept = state.messages();
        if let Some(checkpoint) = earlier {
            let point = thread.points.iter().find(|point| point.number == checkpoint.point);
            let gone =
                || HttpError::conflict("the thread no longer has that checkpoint; get its history again");
            let (first, prompt_id) =
                point.map(|point| (point.messages as usize, &point.message_id)).ok_or_else(gone)?;
            kept = kept.get(..checkpoint.messages).ok_or_else(gone)?;
            // The rewind goes to before the point's prompt, so a checkpoint after it has that prompt sent again.
            let repeated = kept.get(first..).ok_or_else(gone)?;
            if repeated
                .last()
                .is_some_and(|last| last.role != Role::User || last.id.as_ref() != Some(prompt_id))
            {
                return Err(gone());
            }
            request.messages = repeated.iter().map(|message| json!(message).to_string()).collect();
        }
        if has_input {
            let known = objects::messages(&thread.id, kept, 0, usize::MAX);
            let known = known.iter().filter_map(|message| message["id"].as_str().map(String::from)).collect();
            let repeated = std::mem::take(&mut request.messages);
            input::read(&create.input, &known, &mut request)?;
            request.messages.splice(..0, repeated);
        } else if request.messages.is_empty() {
            return Err(HttpError::invalid(
                "that checkpoint is from before a prompt; send a message with it",
            ));
        }

        if let Some(checkpoint) = earlier {
            self.core.check_start(&self.caller, request.clone()).await?;
            self.rewind(&thread.id, checkpoint.point).await?;
        } else if is_running && strategy == Strategy::Rollback {
            self.core.check_start(&self.caller, request.clone()).await?;
            // The queued prompts go too, as in LangGraph.
            let cancelled = self.cancel(&thread.id, "").await?;
            self.take_back(&cancelled, &thread.run_id).await?;
        }
        let started = self.change(|core, caller| async move { core.start(&caller, request).await }).await?;
        ThreadRun::of(started.thread, started.run)
    }

    async fn resume(
        &self,
        thread_id: String,
        decisions: Vec<v1::Decision>,
        create: &RunCreate,
    ) -> HttpResult<ThreadRun> {
        let reviewer = create.metadata.as_ref().and_then(|metadata| metadata.get("reviewer")?.as_str());
        let request = v1::ResumeRunRequest {
            thread_id,
            decisions,
            reviewer: reviewer.unwrap_or_default().into(),
            context: create.context(),
            metadata: create.metadata(),
            request_id: String::new(),
        };
        let resumed = self.change(|core, caller| async move { core.resume(&caller, request).await }).await?;
        ThreadRun::of(resumed.thread, resumed.run)
    }

    /// Ends the calls that wait. That takes a run, which gives them their results.
    async fn dismiss(&self, thread: v1::Thread) -> HttpResult<ThreadRun> {
        if thread.status() != ThreadStatus::Waiting {
            return Err(HttpError::conflict("the thread has no interrupt to dismiss"));
        }
        let thread = self.cancel(&thread.id, &thread.run_id).await?;
        self.find_run(&thread.id, &thread.run_id).await
    }

    pub(super) async fn cancel(&self, thread_id: &str, run_id: &str) -> HttpResult<v1::Thread> {
        let request = v1::CancelRunRequest { thread_id: thread_id.into(), run_id: run_id.into() };
        self.change(|core, caller| async move { core.cancel(&caller, request).await }).await
    }

    /// Takes back the prompt of a run that has just been cancelled.
    async fn take_back(&self, thread: &v1::Thread, run_id: &str) -> HttpResult<()> {
        let Some(point) = thread.points.iter().rfind(|point| point.run_id == run_id) else { return Ok(()) };
        if thread.run_id != run_id {
            return Err(HttpError::conflict(
                "the run is cancelled, but its prompt stays, since a later run has begun; cancel queued runs first",
            ));
        }
        self.rewind(&thread.id, point.number).await
    }

    /// The files stay, since the user's other threads share them and a chat UI gives no warning.
    async fn rewind(&self, thread_id: &str, point: u64) -> HttpResult<()> {
        let request = v1::RewindThreadRequest {
            thread_id: thread_id.into(),
            point,
            keep_files: true,
            ..Default::default()
        };
        self.change(|core, caller| async move { core.rewind(&caller, request).await }).await.map(drop)
    }
}

fn decisions(thread: &v1::Thread, resume: &Value) -> HttpResult<Vec<v1::Decision>> {
    let Some(first) = thread.approvals.first() else {
        return Err(HttpError::conflict(
            "the thread has no interrupt to resume; it may have been answered already",
        ));
    };
    let needs_id = thread.approvals.iter().any(|approval| approval.needs_reviewer);
    let answer = match resume.get(&first.id) {
        Some(answer) => answer,
        None if resume.get("decisions").is_none() => {
            return Err(HttpError::conflict(
                "`command.resume` has neither `decisions` nor the id of the interrupt that waits now; get the thread again",
            ));
        }
        // While a reviewer reads one call, the user can have it replaced by another.
        None if needs_id => {
            return Err(HttpError::invalid(
                "a review must say which interrupt it answers; send `command.resume` as {ID: {\"decisions\": [...]}}",
            ));
        }
        None => resume,
    };
    let given = answer["decisions"].as_array().filter(|given| given.len() == thread.approvals.len());
    let given = given.ok_or_else(|| {
        let count = thread.approvals.len();
        HttpError::invalid(format!(
            "`command.resume` must have {count} `decisions`, one for each of the action requests"
        ))
    })?;
    let convert = |(approval, decision): (&v1::Approval, &Value)| {
        let message = decision["message"].as_str();
        let edited = &decision["edited_action"];
        let choice = match (decision["type"].as_str(), message) {
            (Some("approve"), _) => Choice::Approve(true),
            (Some("reject"), _) => Choice::Reject(message.unwrap_or_default().into()),
            (Some("respond"), Some(message)) => Choice::Respond(message.into()),
            (Some("edit"), _) if edited["name"] == approval.tool => Choice::Edit(edited["args"].to_string()),
            _ => {
                return Err(HttpError::invalid(
                    "a decision's `type` is approve, reject, respond with a `message`, or edit with an `edited_action` \
                     of the same `name`",
                ));
            }
        };
        Ok(v1::Decision { approval_id: approval.id.clone(), choice: Some(choice) })
    };
    thread.approvals.iter().zip(given).map(convert).collect()
}

pub(super) async fn create(
    call: Call,
    Path(thread_id): Path<String>,
    JsonBody(create): JsonBody<RunCreate>,
) -> HttpResult<impl IntoResponse> {
    let made = call.create_run(thread_id, &create).await?;
    Ok(([(CONTENT_LOCATION, made.path())], Json(objects::run(&made.thread, &made.run))))
}

pub(super) async fn get(
    call: Call,
    Path((thread_id, run_id)): Path<(String, String)>,
) -> HttpResult<Json<Value>> {
    let ThreadRun { thread, run } = call.find_run(&thread_id, &run_id).await?;
    Ok(Json(objects::run(&thread, &run)))
}

#[derive(Deserialize)]
pub(super) struct List {
    limit: Option<u32>,
    offset: Option<u32>,
    status: Option<String>,
}

pub(super) async fn list(
    call: Call,
    Path(thread_id): Path<String>,
    Query(list): Query<List>,
) -> HttpResult<Json<Value>> {
    let thread = call.thread(&thread_id).await?;
    let (mut to_skip, count) = window(list.offset, list.limit);
    let mut request = v1::ListRunsRequest { thread_id, ..Default::default() };
    let mut found = Vec::new();
    loop {
        let mut page = call.core.list_runs(&call.caller, request.clone()).await?;
        page.runs.retain(|run| list.status.as_ref().is_none_or(|status| status == objects::run_status(run)));
        found.extend(
            page.runs.iter().skip(to_skip).take(count - found.len()).map(|run| objects::run(&thread, run)),
        );
        to_skip = to_skip.saturating_sub(page.runs.len());
        if found.len() == count || page.next_page_token.is_empty() {
            return Ok(Json(found.into()));
        }
        request.page_token = page.next_page_token;
    }
}

#[derive(Deserialize)]
pub(super) struct Cancel {
    action: Option<Strategy>,
}

pub(super) async fn cancel(
    call: Call,
    Path((thread_id, run_id)): Path<(String, String)>,
    Query(Cancel { action }): Query<Cancel>,
) -> HttpResult<StatusCode> {
    // A run that has ended in an interrupt is over, and cancelling it must not dismiss that.
    if call.run(&thread_id, &run_id).await?.ended_at.is_none() {
        let thread = call.cancel(&thread_id, &run_id).await?;
        if action == Some(Strategy::Rollback) {
            call.take_back(&thread, &run_id).await?;
        }
    }
    Ok(StatusCode::NO_CONTENT)
}

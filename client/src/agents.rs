//! The client of an agent service.

use std::sync::Arc;

use berth_proto::v1::{self, WhenBusy, decision::Choice};
use bytes::Bytes;

use crate::{
    Client, Result, RunInfo, ThreadInfo, ThreadStatus,
    connection::{Connection, call, list_all, new_id},
    retry::Resuming,
};

/// A connection to `berth agent serve`. Clones share it.
#[derive(Clone, Debug)]
pub struct AgentClient {
    pub(crate) connection: Arc<Connection>,
}

impl AgentClient {
    /// Makes a client for `BERTH_AGENT_URL` and `BERTH_TOKEN`. For other settings, see
    /// [`ClientBuilder::build_agents`](crate::ClientBuilder::build_agents).
    pub fn from_env() -> Result<Self> {
        Client::builder().build_agents()
    }

    /// Makes an empty thread.
    pub async fn create_thread(&self, thread: NewThread) -> Result<ThreadInfo> {
        ThreadInfo::of(call!(self.connection, agents.create_thread(thread.0))?.thread)
    }

    /// Describes a thread.
    pub async fn thread(&self, id: &str) -> Result<ThreadInfo> {
        let request = v1::GetThreadRequest { thread_id: id.into(), first_message: None };
        ThreadInfo::of(call!(self.connection, agents.get_thread(request))?.thread)
    }

    /// Returns a thread's conversation. Each message is the JSON of an `agent_core::Message`.
    pub async fn messages(&self, id: &str) -> Result<Vec<String>> {
        let mut all = Vec::new();
        loop {
            let request =
                v1::GetThreadRequest { thread_id: id.into(), first_message: Some(all.len() as u64) };
            let page = call!(self.connection, agents.get_thread(request))?;
            all.extend(page.messages);
            if all.len() as u64 >= ThreadInfo::of(page.thread)?.messages {
                return Ok(all);
            }
        }
    }

    /// Returns the threads that the token may see, newest first, without their answers and points.
    pub async fn threads(&self, user: Option<&str>) -> Result<Vec<ThreadInfo>> {
        let request = v1::ListThreadsRequest { user: user.unwrap_or_default().into(), ..Default::default() };
        self.list(request).await
    }

    /// Returns the threads that wait for a decision.
    pub async fn waiting(&self) -> Result<Vec<ThreadInfo>> {
        let request =
            v1::ListThreadsRequest { status: v1::ThreadStatus::Waiting.into(), ..Default::default() };
        self.list(request).await
    }

    async fn list(&self, request: v1::ListThreadsRequest) -> Result<Vec<ThreadInfo>> {
        let threads = list_all!(self.connection, agents.list_threads(request).threads);
        Ok(threads.map(ThreadInfo::from_wire).collect())
    }

    /// Adds the fields of this JSON object to a thread's metadata. A null removes its field.
    pub async fn set_metadata(&self, id: &str, metadata: impl Into<String>) -> Result<ThreadInfo> {
        let request = v1::UpdateThreadRequest {
            thread_id: id.into(),
            metadata: metadata.into(),
            context: String::new(),
        };
        ThreadInfo::of(call!(self.connection, agents.update_thread(request))?.thread)
    }

    /// Replaces the JSON object that the application gives a thread's tools, from its next run on.
    pub async fn set_context(&self, id: &str, context: impl Into<String>) -> Result<ThreadInfo> {
        let request = v1::UpdateThreadRequest {
            thread_id: id.into(),
            metadata: String::new(),
            context: context.into(),
        };
        ThreadInfo::of(call!(self.connection, agents.update_thread(request))?.thread)
    }

    /// Returns a thread's runs, newest first.
    pub async fn runs(&self, id: &str) -> Result<Vec<RunInfo>> {
        let request = v1::ListRunsRequest { thread_id: id.into(), ..Default::default() };
        Ok(list_all!(self.connection, agents.list_runs(request).runs).map(RunInfo::from_wire).collect())
    }

    /// Returns the names of the agents that the token may choose.
    pub async fn agents(&self) -> Result<Vec<String>> {
        Ok(call!(self.connection, agents.list_agents(v1::ListAgentsRequest {}))?.agents)
    }

    /// Removes a thread that is not running, with its snapshots.
    pub async fn delete_thread(&self, id: &str) -> Result<()> {
        let request = v1::DeleteThreadRequest { thread_id: id.into() };
        call!(self.connection, agents.delete_thread(request)).map(drop)
    }

    /// Begins a run, and returns at once.
    pub async fn start(&self, id: &str, prompt: impl Into<Prompt>) -> Result<ThreadInfo> {
        let request = v1::StartRunRequest { thread_id: id.into(), ..prompt.into().0 };
        ThreadInfo::of(call!(self.connection, agents.start_run(request))?.thread)
    }

    /// Answers the tool calls that wait for a decision. With no decisions, it continues a run that failed
    /// or was cancelled.
    pub async fn resume(
        &self,
        id: &str,
        decisions: impl IntoIterator<Item = Decision>,
    ) -> Result<ThreadInfo> {
        self.review(id, "", decisions).await
    }

    /// Works like [`Self::resume`], and names the person for whom the application decides in the audit record.
    pub async fn review(
        &self,
        id: &str,
        reviewer: &str,
        decisions: impl IntoIterator<Item = Decision>,
    ) -> Result<ThreadInfo> {
        let request = v1::ResumeRunRequest {
            thread_id: id.into(),
            decisions: decisions.into_iter().map(|decision| decision.0).collect(),
            reviewer: reviewer.into(),
            request_id: new_id(),
            ..Default::default()
        };
        ThreadInfo::of(call!(self.connection, agents.resume_run(request))?.thread)
    }

    /// Ends the run and its commands.
    pub async fn cancel(&self, id: &str) -> Result<ThreadInfo> {
        let request = v1::CancelRunRequest { thread_id: id.into(), run_id: String::new() };
        let reply = call!(self.connection, agents.cancel_run(request))?;
        ThreadInfo::of(reply.thread)
    }

    /// Returns a thread's events from `offset`, until it is not running.
    pub fn events(&self, id: &str, offset: u64) -> ThreadEvents {
        let request =
            v1::WatchThreadRequest { thread_id: id.into(), offset, until_idle: true, run_id: String::new() };
        ThreadEvents { connection: self.connection.clone(), request, replies: Resuming::new() }
    }

    /// Waits until a thread is not running.
    pub async fn wait(&self, id: &str) -> Result<ThreadInfo> {
        loop {
            let thread = self.thread(id).await?;
            if thread.status != ThreadStatus::Running {
                return Ok(thread);
            }
            let mut events = self.events(id, thread.run_offset);
            while events.next().await?.is_some() {}
        }
    }

    /// Returns a file of up to 16 MiB, from where the thread's agent works.
    pub async fn file(&self, id: &str, path: &str) -> Result<Bytes> {
        let request = v1::GetThreadFileRequest { thread_id: id.into(), path: path.into() };
        Ok(call!(self.connection, agents.get_thread_file(request))?.content)
    }

    /// Takes a thread back to one of its [points](ThreadInfo::points), and its files too unless
    /// `keep_files` is set. The state that this replaces becomes the thread's last point.
    pub async fn rewind(&self, id: &str, point: u64, keep_files: bool) -> Result<ThreadInfo> {
        let request =
            v1::RewindThreadRequest { thread_id: id.into(), point, keep_files, request_id: new_id() };
        ThreadInfo::of(call!(self.connection, agents.rewind_thread(request))?.thread)
    }

    /// Copies a thread and its sandbox, as they are now or were at a point.
    pub async fn branch(&self, id: &str, point: Option<u64>, keep_files: bool) -> Result<ThreadInfo> {
        let thread_id = id.into();
        let point = point.unwrap_or(0);
        let request = v1::BranchThreadRequest { thread_id, point, keep_files, request_id: new_id() };
        ThreadInfo::of(call!(self.connection, agents.branch_thread(request))?.thread)
    }
}

/// Whose thread to make, and with which agent.
#[derive(Clone, Debug)]
#[must_use]
pub struct NewThread(v1::CreateThreadRequest);

impl Default for NewThread {
    fn default() -> Self {
        Self(v1::CreateThreadRequest { request_id: new_id(), ..Default::default() })
    }
}

impl NewThread {
    /// Describes a thread for the token's own user, with the default agent.
    pub fn new() -> Self {
        Self::default()
    }

    /// Names the user. This is required unless the token is narrowed to one key.
    pub fn user(mut self, name: impl Into<String>) -> Self {
        self.0.user = name.into();
        self
    }

    /// Names one of the service's agents.
    pub fn agent(mut self, name: impl Into<String>) -> Self {
        self.0.agent = name.into();
        self
    }

    /// Sets the messages that the thread begins with, in the form that [`AgentClient::messages`] returns.
    pub fn history(mut self, messages: Vec<String>) -> Self {
        self.0.history = messages;
        self
    }

    /// Gives it an id of the caller's choice, which every call then takes in place of its own.
    pub fn external_id(mut self, id: impl Into<String>) -> Self {
        self.0.external_id = id.into();
        self
    }

    /// Keeps this JSON object with it.
    pub fn metadata(mut self, json: impl Into<String>) -> Self {
        self.0.metadata = json.into();
        self
    }

    /// Gives its tools this JSON object. A user's token may not.
    pub fn context(mut self, json: impl Into<String>) -> Self {
        self.0.context = json.into();
        self
    }

    /// Sets the request's id. Repeating a request with the same user and id returns the same thread.
    pub fn request_id(mut self, id: impl Into<String>) -> Self {
        self.0.request_id = id.into();
        self
    }
}

/// A user's message. A thread that is running refuses it, unless it interrupts or is enqueued.
#[derive(Clone, Debug)]
#[must_use]
pub struct Prompt(v1::StartRunRequest);

impl Prompt {
    /// Makes a prompt from up to 1 MiB of text.
    pub fn new(text: impl Into<String>) -> Self {
        Self(v1::StartRunRequest { prompt: text.into(), request_id: new_id(), ..Default::default() })
    }

    /// Sends a file with it.
    pub fn attach(mut self, name: impl Into<String>, content: impl Into<Bytes>) -> Self {
        self.0.attachments.push(v1::Attachment { name: name.into(), content: content.into() });
        self
    }

    /// Gives the run's tools this JSON object.
    pub fn context(self, json: impl Into<String>) -> Self {
        Self(v1::StartRunRequest { context: json.into(), ..self.0 })
    }

    /// Cancels the run that is going on.
    pub fn interrupt(self) -> Self {
        Self(v1::StartRunRequest { when_busy: WhenBusy::Interrupt.into(), ..self.0 })
    }

    /// Waits behind the run that is going on.
    pub fn enqueue(self) -> Self {
        Self(v1::StartRunRequest { when_busy: WhenBusy::Enqueue.into(), ..self.0 })
    }

    /// Sets the request's id. A thread takes no second prompt under any of its last 64 ids.
    pub fn request_id(self, id: impl Into<String>) -> Self {
        Self(v1::StartRunRequest { request_id: id.into(), ..self.0 })
    }
}

impl<T: Into<String>> From<T> for Prompt {
    fn from(text: T) -> Self {
        Self::new(text)
    }
}

/// A person's answer to the [`Approval`](crate::Approval) with some id.
#[derive(Clone, Debug)]
pub struct Decision(v1::Decision);

impl Decision {
    fn new(id: &str, choice: Choice) -> Self {
        Self(v1::Decision { approval_id: id.into(), choice: Some(choice) })
    }

    /// Runs the call.
    pub fn approve(id: &str) -> Self {
        Self::new(id, Choice::Approve(true))
    }

    /// Runs the call with this JSON object as its arguments.
    pub fn edit(id: &str, arguments: impl Into<String>) -> Self {
        Self::new(id, Choice::Edit(arguments.into()))
    }

    /// Refuses the call, for this reason.
    pub fn reject(id: &str, reason: impl Into<String>) -> Self {
        Self::new(id, Choice::Reject(reason.into()))
    }

    /// Skips the call, and gives the model `result` in its place.
    pub fn respond(id: &str, result: impl Into<String>) -> Self {
        Self::new(id, Choice::Respond(result.into()))
    }
}

/// Something that happened in a thread.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ThreadEvent {
    /// The event's position in the thread. Offsets count from 0 and have no gaps.
    pub offset: u64,
    /// The type of the event, such as `text_delta` or `run_ended`.
    pub kind: String,
    /// Its content, as JSON.
    pub data: String,
}

/// A stream of events, which resumes where it was cut.
#[derive(Debug)]
pub struct ThreadEvents {
    connection: Arc<Connection>,
    request: v1::WatchThreadRequest,
    replies: Resuming<v1::WatchThreadResponse>,
}

impl ThreadEvents {
    /// Makes it wait for later runs too, and so never end.
    #[must_use]
    pub fn follow(mut self) -> Self {
        self.request.until_idle = false;
        self.replies = Resuming::new();
        self
    }

    /// Returns the next event, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<ThreadEvent>> {
        let connection = &self.connection;
        let request = &self.request;
        let open = || async { connection.once(connection.agents().watch_thread(request.clone())).await };
        let event = self.replies.next(connection, true, open).await?;
        Ok(event.map(|v1::WatchThreadResponse { offset, r#type: kind, data }| {
            self.request.offset = offset + 1;
            ThreadEvent { offset, kind, data }
        }))
    }
}

//! What a run needs from the service that runs it. The service implements these traits, so the harness
//! does not depend on the service.

use async_trait::async_trait;
use berth_client::ThreadInfo;
use futures_util::future::BoxFuture;

use crate::{Invocation, Result, Usage, conversation::ReviewedFiles};

/// Resolves when a task on another service has news. That service does not know of the task's parent, so
/// the parent's service has to keep asking.
pub(crate) type RemoteTaskWatch = BoxFuture<'static, ()>;

/// The service that runs a thread. A run finds it in its context.
#[async_trait]
pub(crate) trait Host: TaskHost {
    /// The id of the running thread.
    fn thread_id(&self) -> &str;

    /// The id by which callers know the thread, which its creator may have chosen.
    fn public_thread_id(&self) -> &str;

    /// The id under which the pieces of the reply that has just ended were reported, if there were any.
    fn take_reply_id(&self) -> Option<String>;

    /// Reports that the thread's state, with this many messages, is durable.
    fn note_saved(&self, messages: usize);

    /// Refuses a call of `model` if the thread's user or tenant has spent its budget.
    async fn check_budget(&self, model: &str) -> Result<()>;

    /// Adds a call to what the user has spent. That is done even if the future is dropped.
    fn charge(&self, model: &str, usage: Usage) -> BoxFuture<'static, ()>;

    /// Puts the call of a business tool in the audit record, before it is made. `arguments` have been redacted.
    /// A call that was reviewed gets the right to its `files` alone.
    async fn begin_call(
        &self,
        invocation: &Invocation,
        arguments: String,
        files: Option<&ReviewedFiles>,
    ) -> Result<OpenCall>;

    /// Adds a call's outcome to the audit record, which also ends its right to the user's files.
    async fn end_call(&self, call: &OpenCall, outcome: &str);

    /// The most that one namespace of the store may hold.
    fn bytes_per_store(&self) -> u64;

    /// Records that the thread is about to move text into files. Deleting a thread wakes its sandbox to
    /// look for such files only if this has been called.
    async fn note_offloading(&self) -> Result<()>;

    /// Replaces the watch that will wake the thread after its run has finished.
    fn set_remote_task_watch(&self, watch: Option<RemoteTaskWatch>);
}

/// A call of a business tool that is under way. The tool finds it in its context.
#[derive(Clone)]
pub(crate) struct OpenCall {
    pub(crate) audit_id: String,
    /// Where the tool can fetch the user's files, with `files_token`.
    pub(crate) files_url: String,
    pub(crate) files_token: String,
}

/// A service that runs background tasks, each as a thread of its own.
#[async_trait]
pub(crate) trait TaskHost: Send + Sync {
    /// Makes the task's thread, and returns its id.
    async fn create_task(&self, task: NewTask) -> Result<String, TaskError>;

    /// Starts a run of the task.
    async fn prompt_task(&self, id: &str, prompt: TaskPrompt) -> Result<(), TaskError>;

    /// Describes the task, or returns `None` if its thread has been deleted.
    async fn task(&self, id: &str) -> Result<Option<ThreadInfo>, TaskError>;

    /// Stops the task's run, and returns once it has stopped.
    async fn cancel_task(&self, id: &str) -> Result<ThreadInfo, TaskError>;

    /// Deletes the task's thread.
    async fn delete_task(&self, id: &str) -> Result<(), TaskError>;
}

/// The thread that a task is to run in.
pub(crate) struct NewTask {
    pub(crate) agent: String,
    /// A request that is repeated with the same id makes no second thread.
    pub(crate) request_id: String,
    /// The messages that the task starts with, each as JSON.
    pub(crate) history: Vec<String>,
    pub(crate) wakes_parent: bool,
}

/// Instructions for a task.
pub(crate) struct TaskPrompt {
    pub(crate) text: String,
    /// A request that is repeated with the same id starts no second run.
    pub(crate) request_id: String,
    /// Whether it waits for a run that is under way. Otherwise it interrupts that run.
    pub(crate) enqueues: bool,
}

/// A failed request about a task.
pub(crate) struct TaskError {
    /// The cause, in words for the model.
    pub(crate) message: String,
    /// Whether the request may have taken effect all the same.
    pub(crate) may_have_run: bool,
}

impl TaskError {
    /// A request that was refused before it did anything.
    pub(crate) fn refused(message: impl Into<String>) -> Self {
        Self { message: message.into(), may_have_run: false }
    }
}

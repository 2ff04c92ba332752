//! The service as one running thread sees it.

use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use berth_client::ThreadInfo;
use berth_proto::v1::{self, Reason, WhenBusy};
use futures_util::{FutureExt, future::BoxFuture};

use super::{Caller, Core, Record, ServiceError, events::Reporter, lock, spending::Payer};
use crate::{
    Error, ErrorKind, Invocation, Result, Usage,
    conversation::ReviewedFiles,
    host::{Host, NewTask, OpenCall, RemoteTaskWatch, TaskError, TaskHost, TaskPrompt},
};

/// Acts for the owner of a running thread, and makes that thread the parent of each task.
pub(super) struct ThreadHost {
    core: Arc<Core>,
    owner: Caller,
    thread_id: String,
    public_thread_id: String,
    run_id: String,
    payer: Payer,
    pub(super) reporter: Arc<Reporter>,
    remote_task_watch: Mutex<Option<RemoteTaskWatch>>,
}

impl ThreadHost {
    pub(super) fn new(core: Arc<Core>, record: &Record, reporter: Arc<Reporter>) -> Self {
        Self {
            core,
            owner: Caller::owner_of(record),
            thread_id: record.id.clone(),
            public_thread_id: record.public_id().into(),
            run_id: record.run_id().into(),
            payer: Payer { owner: record.owner(), thread: record.id.clone() },
            reporter,
            remote_task_watch: Mutex::default(),
        }
    }

    /// Takes the last watch that the run has set.
    pub(super) fn take_remote_task_watch(&self) -> Option<RemoteTaskWatch> {
        lock(&self.remote_task_watch).take()
    }
}

#[async_trait]
impl Host for ThreadHost {
    fn thread_id(&self) -> &str {
        &self.thread_id
    }

    fn public_thread_id(&self) -> &str {
        &self.public_thread_id
    }

    fn take_reply_id(&self) -> Option<String> {
        self.reporter.take_reply_id()
    }

    fn note_saved(&self, messages: usize) {
        self.reporter.note_saved(messages);
    }

    async fn check_budget(&self, model: &str) -> Result<()> {
        self.core.check_budget(&self.payer.owner, model).await
    }

    fn charge(&self, model: &str, usage: Usage) -> BoxFuture<'static, ()> {
        self.core.charge(self.payer.clone(), model.into(), usage)
    }

    async fn begin_call(
        &self,
        invocation: &Invocation,
        arguments: String,
        files: Option<&ReviewedFiles>,
    ) -> Result<OpenCall> {
        self.core.begin_call(&self.thread_id, &self.run_id, invocation, &arguments, files).await
    }

    async fn end_call(&self, call: &OpenCall, outcome: &str) {
        // The end of the run marks it as unknown. The call's result must not be lost for this.
        if let Err(error) = self.core.table.end_call(&call.audit_id, outcome).await {
            tracing::warn!(thread = self.thread_id, "cannot record the outcome of a call: {error}");
        }
    }

    fn bytes_per_store(&self) -> u64 {
        self.core.limits.bytes_per_store
    }

    async fn note_offloading(&self) -> Result<()> {
        let core = self.core.clone();
        let id = self.thread_id.clone();
        let noting = self.core.detached(async move {
            let mut locked = core.lock_thread(&id).await?;
            if locked.exists() && !locked.record.offloaded.contains(&id) {
                locked.record.offloaded.push(id);
                locked.commit(&[]).await?;
            }
            Ok(())
        });
        noting.await.map_err(|error| Error::new(ErrorKind::Storage, error.message()))
    }

    fn set_remote_task_watch(&self, watch: Option<RemoteTaskWatch>) {
        *lock(&self.remote_task_watch) = watch;
    }
}

#[async_trait]
impl TaskHost for ThreadHost {
    async fn create_task(&self, task: NewTask) -> Result<String, TaskError> {
        let NewTask { agent, request_id, history, wakes_parent } = task;
        let request = v1::CreateThreadRequest { agent, request_id, history, ..Default::default() };
        let thread = self.core.create(&self.owner, request, Some((&self.thread_id, wakes_parent))).await?;
        Ok(thread.id)
    }

    async fn prompt_task(&self, id: &str, prompt: TaskPrompt) -> Result<(), TaskError> {
        let when_busy = if prompt.enqueues { WhenBusy::Enqueue } else { WhenBusy::Interrupt };
        let request = v1::StartRunRequest {
            thread_id: id.into(),
            prompt: prompt.text,
            request_id: prompt.request_id,
            when_busy: when_busy.into(),
            ..Default::default()
        };
        let core = self.core.clone();
        let owner = self.owner.clone();
        self.core.detached(async move { core.start(&owner, request).await }.boxed()).await?;
        Ok(())
    }

    async fn task(&self, id: &str) -> Result<Option<ThreadInfo>, TaskError> {
        let request = v1::GetThreadRequest { thread_id: id.into(), first_message: None };
        match self.core.get(&self.owner, request).await {
            Ok(response) => Ok(response.thread.map(ThreadInfo::from_wire)),
            Err(error) if error.has_reason(Reason::ThreadNotFound) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    async fn cancel_task(&self, id: &str) -> Result<ThreadInfo, TaskError> {
        let core = self.core.clone();
        let owner = self.owner.clone();
        let request = v1::CancelRunRequest { thread_id: id.into(), run_id: String::new() };
        let thread = self.core.detached(Box::pin(async move { core.cancel(&owner, request).await })).await?;
        Ok(ThreadInfo::from_wire(thread))
    }

    async fn delete_task(&self, id: &str) -> Result<(), TaskError> {
        Ok(self.core.delete(&self.owner, id).await?)
    }
}

impl From<ServiceError> for TaskError {
    fn from(error: ServiceError) -> Self {
        Self { message: error.message().into(), may_have_run: berth_proto::may_have_run(&error.0) }
    }
}

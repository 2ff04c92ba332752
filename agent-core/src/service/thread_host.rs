//! The service as one running thread sees it.

use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use berth_client::ThreadInfo;
use berth_proto::v1::{self, Reason, WhenBusy};
use futures_util::FutureExt;

use super::{Caller, Core, Record, ServiceError, lock};
use crate::{
    Error, ErrorKind, Result,
    host::{Host, NewTask, RemoteTaskWatch, TaskError, TaskHost, TaskPrompt},
};

/// Acts for the owner of a running thread, and makes that thread the parent of each task.
pub(super) struct ThreadHost {
    core: Arc<Core>,
    owner: Caller,
    thread_id: String,
    remote_task_watch: Mutex<Option<RemoteTaskWatch>>,
}

impl ThreadHost {
    pub(super) fn new(core: Arc<Core>, record: &Record) -> Self {
        Self {
            core,
            owner: Caller::owner_of(record),
            thread_id: record.id.clone(),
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
        let request = v1::CreateThreadRequest { user: String::new(), agent, request_id, history };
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
        let id = id.to_owned();
        let thread = self.core.detached(Box::pin(async move { core.cancel(&owner, &id).await })).await?;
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

//! Another agent service as the host of tasks.

use async_trait::async_trait;
use berth_client::{AgentClient, ErrorKind, NewThread, Prompt, ThreadInfo};

use crate::{
    User,
    host::{NewTask, TaskError, TaskHost, TaskPrompt},
};

pub(super) struct RemoteHost {
    client: AgentClient,
    /// The owner of new tasks on that service. It is empty if the run has no user.
    user: String,
}

impl RemoteHost {
    pub(super) fn new(client: AgentClient, user: Option<&User>) -> Self {
        let user = user.map(|user| format!("{}/{}", user.tenant_id, user.name)).unwrap_or_default();
        Self { client, user }
    }
}

#[async_trait]
impl TaskHost for RemoteHost {
    async fn create_task(&self, task: NewTask) -> Result<String, TaskError> {
        let thread = NewThread::new()
            .user(&self.user)
            .agent(task.agent)
            .history(task.history)
            .request_id(task.request_id);
        Ok(self.client.create_thread(thread).await?.id)
    }

    async fn prompt_task(&self, id: &str, prompt: TaskPrompt) -> Result<(), TaskError> {
        let request = Prompt::new(prompt.text).request_id(prompt.request_id);
        let request = if prompt.enqueues { request.enqueue() } else { request.interrupt() };
        self.client.start(id, request).await?;
        Ok(())
    }

    async fn task(&self, id: &str) -> Result<Option<ThreadInfo>, TaskError> {
        match self.client.thread(id).await {
            Ok(thread) => Ok(Some(thread)),
            Err(error) if error.kind() == ErrorKind::ThreadNotFound => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    async fn cancel_task(&self, id: &str) -> Result<ThreadInfo, TaskError> {
        Ok(self.client.cancel(id).await?)
    }

    async fn delete_task(&self, id: &str) -> Result<(), TaskError> {
        Ok(self.client.delete_thread(id).await?)
    }
}

impl From<berth_client::Error> for TaskError {
    fn from(error: berth_client::Error) -> Self {
        Self { message: error.to_string(), may_have_run: error.may_have_run() }
    }
}

//! Making, reading, listing and removing threads.

use std::{sync::Arc, time::SystemTime};

use berth_proto::v1::{self, Reason};
use bytes::Bytes;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{
    Caller, Core, Record, ServiceError, ServiceResult,
    cleanup::Cleanup,
    lifecycle::{Lifecycle, Transition},
    locks::LockedThread,
    points::BRANCH_PREFIX,
    record::{Parent, check_request_id},
    table::Filter,
};
use crate::{Context, Message, State, Thread, Todos, backend::Files};

pub(super) const PAGE_BYTES: usize = 4 << 20;
/// Tasks may start tasks, but not without end.
const DEEPEST_TASK: u32 = 3;

/// Makes a thread's id, which is the same for a repeated request and never the same for two users.
pub(super) fn thread_id(tenant: &str, user: &str, request_id: &str) -> ServiceResult<String> {
    check_request_id(request_id)?;
    let request_id = if request_id.is_empty() { &uuid::Uuid::new_v4().to_string() } else { request_id };
    Ok(format!("{:.24}", hex::encode(Sha256::digest(json!([tenant, user, request_id]).to_string()))))
}

impl Core {
    /// Makes a thread. For a background task, `parent` is its parent's id, and whether its end wakes the
    /// parent.
    pub(super) async fn create(
        self: &Arc<Self>,
        caller: &Caller,
        request: v1::CreateThreadRequest,
        parent: Option<(&str, bool)>,
    ) -> ServiceResult<v1::Thread> {
        let invalid = |message: String| ServiceError::new(Reason::InvalidArgument, message);
        let user = caller.user(request.user)?;
        let user =
            user.ok_or_else(|| invalid("this token acts for many users; name the thread's user".into()))?;
        if user.starts_with(BRANCH_PREFIX) {
            return Err(invalid(format!(
                "a user's name cannot start with {BRANCH_PREFIX:?}; choose another"
            )));
        }
        let agent = if request.agent.is_empty() { "default".into() } else { request.agent };
        let hosted = self.hosted(&agent)?;
        let history = request.history.iter().map(|json| serde_json::from_str(json));
        let mut history: Vec<Message> = history
            .collect::<Result<_, _>>()
            .map_err(|cause| invalid(format!("the history has something that is not a message: {cause}")))?;
        let mut record = Record {
            id: thread_id(&caller.tenant, &user, &request.request_id)?,
            tenant: caller.tenant.clone(),
            tenant_name: caller.tenant_name.clone(),
            tags_all_text: true,
            sandbox_key: hosted.has_sandbox.then(|| user.clone()),
            user,
            agent,
            template: hosted.template.clone(),
            token_template: caller.template.clone(),
            created_at: Some(SystemTime::now()),
            ..Record::default()
        };
        if hosted.has_sandbox
            && let Some(needed) = &record.template
            && let Some(allowed) = &caller.template
            && needed != allowed
        {
            let message = format!("the agent needs the template {needed:?}; make a token with that template");
            return Err(ServiceError::new(Reason::Forbidden, message));
        }
        if let Some((id, is_woken)) = parent {
            let above = self.find(caller, id).await?;
            let ancestors = self.ancestors_of_task(&above).await?;
            let depth = above.parent.map_or(0, |parent| parent.depth) + 1;
            if depth > DEEPEST_TASK {
                return Err(invalid(format!("tasks go at most {DEEPEST_TASK} deep; do this one yourself")));
            }
            record.parent = Some(Parent { id: id.into(), is_woken, depth, ancestors });
            if !history.is_empty() {
                record.offloaded = above.offloaded;
            }
            if hosted.has_sandbox && above.sandbox_key.is_some() {
                record.sandbox_key = above.sandbox_key;
                record.template = above.template;
            }
        }
        self.redactor(&record).await?.history(&mut history)?;

        let mut locked = self.lock_thread_after_removal(&record.id).await?;
        if !locked.exists() {
            if !history.is_empty() {
                record.lifecycle = Lifecycle::unpublished();
            }
            locked.add(caller, record, &[]).await?;
            if !history.is_empty() {
                let mut state = State::default();
                *state.messages_mut() = history;
                locked.record.copy_summary(&state);
                locked.complete(state).await?;
            }
        }
        Ok(locked.record.describe())
    }

    pub(super) async fn get(
        &self,
        caller: &Caller,
        request: v1::GetThreadRequest,
    ) -> ServiceResult<v1::GetThreadResponse> {
        let mut record = self.find(caller, &request.thread_id).await?;
        let mut reply = v1::GetThreadResponse::default();
        if let Some(first) = request.first_message {
            let thread = Thread::open(self.store.clone(), &record.id).await?;
            let state = thread.state();
            let mut bytes = 0;
            record.usage = state.usage();
            record.messages = state.messages().len() as u64;
            // The message that crosses the limit is included, so that every page has at least one.
            for message in state.messages().iter().skip(first as usize) {
                if bytes >= PAGE_BYTES {
                    break;
                }
                let json = json!(message).to_string();
                bytes += json.len();
                reply.messages.push(json);
            }
            reply.todos = json!(state.slot::<Todos>()?).to_string();
        }
        Ok(v1::GetThreadResponse { thread: Some(record.describe()), ..reply })
    }

    pub(super) async fn list(
        &self,
        caller: &Caller,
        request: v1::ListThreadsRequest,
    ) -> ServiceResult<v1::ListThreadsResponse> {
        let size = if request.page_size == 0 { 100 } else { request.page_size.min(1000) };
        let before = if request.page_token.is_empty() { Ok(i64::MAX) } else { request.page_token.parse() };
        let before = before.map_err(|_| {
            ServiceError::new(
                Reason::InvalidArgument,
                "the page token is not one of this call's; start with none",
            )
        })?;
        let tenant = &caller.tenant;
        let user = caller.user(request.user)?;
        let (threads, next) =
            self.table.list(Filter { tenant, user, status: request.status, before, count: size }).await?;
        let next_page_token = next.map(|before| before.to_string()).unwrap_or_default();
        Ok(v1::ListThreadsResponse { threads, next_page_token })
    }

    pub(super) async fn file(
        &self,
        caller: &Caller,
        request: v1::GetThreadFileRequest,
    ) -> ServiceResult<Bytes> {
        let record = self.find(caller, &request.thread_id).await?;
        let path = request.path;
        let Some(key) = &record.sandbox_key else {
            let thread = Thread::open(self.store.clone(), &record.id).await?;
            let content = thread.state().file(&format!("/{}", path.trim_start_matches('/')));
            return content.ok_or_else(|| {
                ServiceError::new(Reason::FileNotFound, format!("the thread has no file {path:?}"))
            });
        };
        let sandbox = self.sandboxes_of(&record)?.get(key).await?;
        if sandbox.stat(&path).await?.size > berth_proto::limits::CONTENT_BYTES as u64 {
            return Err(ServiceError::new(
                Reason::TooLarge,
                format!("{path:?} is over 16 MiB; get it from the sandbox"),
            ));
        }
        let content = Files::download(&sandbox, &path, &Context::new()).await;
        content.map_err(|cause| ServiceError::new(Reason::FileIo, cause.to_string()))
    }
}

impl LockedThread {
    /// Stores a new thread's record, if its owner has room for it.
    pub(super) async fn add(
        &mut self,
        caller: &Caller,
        record: Record,
        cleanups: &[Cleanup],
    ) -> ServiceResult<()> {
        let _guard = self.core.check_room(caller, &record).await?;
        self.record = record;
        self.commit_with(&[], cleanups).await
    }

    /// Gives an unpublished thread its first state, and then shows it to callers.
    pub(super) async fn complete(&mut self, state: State) -> ServiceResult<()> {
        let mut thread = Thread::open(self.core.store.clone(), &self.record.id).await?;
        *thread.state_mut() = state;
        thread.save().await?;
        self.record.apply(Transition::Publish)?;
        self.commit(&[]).await
    }
}

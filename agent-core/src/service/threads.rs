//! Making, reading, listing and removing threads.

use std::{sync::Arc, time::SystemTime};

use berth_proto::{
    limits::ID_BYTES,
    v1::{self, Reason},
};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{
    Caller, Core, Record, ServiceError, ServiceResult,
    cleanup::Cleanup,
    inputs::parse_messages,
    json,
    lifecycle::{Lifecycle, Transition},
    locks::LockedThread,
    points::BRANCH_PREFIX,
    record::{Parent, check_request_id},
    table::Filter,
};
use crate::{Message, State, Thread, Todos, middleware::summarization::View};

pub(super) const PAGE_BYTES: usize = 4 << 20;
/// Tasks may start tasks, but not without end.
const DEEPEST_TASK: u32 = 3;

/// Makes a thread's id, which is the same for a repeated request and never the same for two users.
pub(super) fn thread_id(tenant: &str, user: &str, request_id: &str) -> ServiceResult<String> {
    check_request_id(request_id)?;
    let request_id = if request_id.is_empty() { &uuid::Uuid::new_v4().to_string() } else { request_id };
    Ok(format!("{:.24}", hex::encode(Sha256::digest(json!([tenant, user, request_id]).to_string()))))
}

fn is_own_id(id: &str) -> bool {
    id.len() == 24 && id.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Returns the id of the thread that a caller means. An external id stands for another one in each tenant.
pub(super) fn resolve_id(tenant: &str, id: &str) -> String {
    if is_own_id(id) {
        return id.into();
    }
    format!("{:.24}", hex::encode(Sha256::digest(json!([tenant, id]).to_string())))
}

fn check_external_id(id: &str) -> ServiceResult<()> {
    let is_plain = id.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:@".contains(c));
    // The last two would be read as something else in a URL.
    if id.len() <= ID_BYTES && is_plain && !is_own_id(id) && !id.starts_with('.') && id != "search" {
        return Ok(());
    }
    Err(ServiceError::invalid(format!(
        "a thread's id has up to {ID_BYTES} letters, digits and `-_.:@`, and cannot look like one of the service's \
         own; use a UUID"
    )))
}

/// Returns the size of a page, and the number in its token.
pub(super) fn page(size: u32, token: &str) -> ServiceResult<(u32, Option<i64>)> {
    let number = Some(token).filter(|token| !token.is_empty()).map(str::parse::<u64>).transpose();
    let number = number
        .map_err(|_| ServiceError::invalid("the page token is not one of this call's; start with none"))?;
    Ok((
        if size == 0 { 100 } else { size.min(1000) },
        number.map(|number| number.min(i64::MAX as u64) as i64),
    ))
}

/// Returns a message of a thread as callers see it. One from before messages had ids is named by its place.
pub(super) fn with_id(message: &Message, thread: &str, index: usize) -> Message {
    Message { id: message.id.clone().or_else(|| Some(format!("{thread}-{index}"))), ..message.clone() }
}

/// Makes the record of a new thread, which has no agent yet.
fn new_record(caller: &Caller, request: &v1::CreateThreadRequest) -> ServiceResult<Record> {
    let user = caller.user(request.user.clone())?;
    if user.is_none() && !request.own_user {
        return Err(ServiceError::invalid("this token acts for many users; name the thread's user"));
    }
    if user.as_ref().is_some_and(|user| user.starts_with(BRANCH_PREFIX)) {
        return Err(ServiceError::invalid(format!(
            "a user's name cannot start with {BRANCH_PREFIX:?}; choose another"
        )));
    }
    let mut id = thread_id(&caller.tenant, user.as_deref().unwrap_or_default(), &request.request_id)?;
    let external_id = Some(request.external_id.clone()).filter(|id| !id.is_empty());
    if let Some(external) = &external_id {
        check_external_id(external)?;
        id = resolve_id(&caller.tenant, external);
    }
    Ok(Record {
        tenant: caller.tenant.clone(),
        tenant_name: caller.tenant_name.clone(),
        tags_all_text: true,
        has_own_user: user.is_none(),
        user: user.unwrap_or_else(|| format!("thread-{id}")),
        id,
        external_id,
        is_made_by_user: !caller.is_application(),
        metadata: caller.thread_metadata(&request.metadata)?,
        context: caller.lasting_context(&request.context)?.unwrap_or_default(),
        token_template: caller.template.clone(),
        created_at: Some(SystemTime::now()),
        ..Record::default()
    })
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
        let mut record = new_record(caller, &request)?;
        let mut history = parse_messages(&request.history)?;
        let parent = match parent {
            Some((id, is_woken)) => Some((self.find(caller, id).await?, is_woken)),
            None => None,
        };
        // This comes first, since it decides the key of the sandbox.
        record.has_own_user |= parent.as_ref().is_some_and(|(above, _)| above.has_own_user);
        if !request.agent_from_first_run {
            self.choose_agent(caller, &mut record, &request.agent)?;
        } else if !request.agent.is_empty() || !history.is_empty() {
            return Err(ServiceError::invalid(
                "the first run is to choose the agent, so give the agent and the history with it",
            ));
        }
        if let Some((above, is_woken)) = parent {
            let ancestors = self.ancestors_of_task(&above).await?;
            let depth = above.parent.map_or(0, |parent| parent.depth) + 1;
            if depth > DEEPEST_TASK {
                return Err(ServiceError::invalid(format!(
                    "tasks go at most {DEEPEST_TASK} deep; do this one yourself"
                )));
            }
            record.parent = Some(Parent { id: above.id, is_woken, depth, ancestors });
            if !history.is_empty() {
                record.offloaded = above.offloaded;
            }
            record.context = above.context;
            record.user_context = above.user_context;
            if record.sandbox_key.is_some() && above.sandbox_key.is_some() {
                record.sandbox_key = above.sandbox_key;
                record.template = above.template;
            }
        }
        if !history.is_empty() {
            self.redactor(&record).await?.history(&mut history)?;
            history.iter_mut().for_each(Message::stamp);
        }

        let mut locked = self.lock_thread_after_removal(&record.id).await?;
        if record.external_id.is_some() {
            // This request is a repeat only if the same caller has sent it before.
            record.creation = (!request.request_id.is_empty()).then(|| request.request_id.clone());
            let is_repeat = caller.sees(&locked.record)
                && record.creation.is_some()
                && record.creation == locked.record.creation;
            if locked.exists() && !is_repeat {
                return Err(ServiceError::new(
                    Reason::IdReused,
                    "there is a thread with this id already; choose another",
                ));
            }
        }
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

    pub(super) async fn update(
        self: &Arc<Self>,
        caller: &Caller,
        request: v1::UpdateThreadRequest,
    ) -> ServiceResult<v1::Thread> {
        let mut locked = self.lock_thread_for(caller, &request.thread_id).await?;
        let record = &mut locked.record;
        for (name, value) in caller.thread_metadata(&request.metadata)? {
            if value.is_null() {
                record.metadata.shift_remove(&name);
            } else {
                record.metadata.insert(name, value);
            }
        }
        // The limit is on all of the metadata, and not only on what is new.
        json::metadata(&json::text(&record.metadata))?;
        if let Some(context) = caller.lasting_context(&request.context)? {
            record.context = context;
        }
        locked.commit(&[]).await?;
        Ok(locked.record.describe())
    }

    /// The state of a thread as it was last saved.
    pub(super) async fn state(&self, id: &str) -> ServiceResult<State> {
        Ok(std::mem::take(Thread::open(self.store.clone(), id).await?.state_mut()))
    }

    pub(super) async fn get(
        &self,
        caller: &Caller,
        request: v1::GetThreadRequest,
    ) -> ServiceResult<v1::GetThreadResponse> {
        let mut record = self.find(caller, &request.thread_id).await?;
        let mut reply = v1::GetThreadResponse::default();
        if let Some(first) = request.first_message {
            let state = self.state(&record.id).await?;
            let mut bytes = 0;
            record.usage = state.usage();
            record.messages = state.messages().len() as u64;
            // The message that crosses the limit is included, so that every page has at least one.
            for (index, message) in state.messages().iter().enumerate().skip(first as usize) {
                if bytes >= PAGE_BYTES {
                    break;
                }
                let json = json!(with_id(message, &record.id, index)).to_string();
                bytes += json.len();
                reply.messages.push(json);
            }
            reply.todos = json!(state.slot::<Todos>()?).to_string();
            let View { cutoff, summary, .. } = state.slot()?;
            reply.summarized_messages = cutoff as u64;
            reply.summary = summary;
        }
        Ok(v1::GetThreadResponse { thread: Some(record.describe()), ..reply })
    }

    pub(super) async fn list(
        &self,
        caller: &Caller,
        request: v1::ListThreadsRequest,
    ) -> ServiceResult<v1::ListThreadsResponse> {
        let (count, before) = page(request.page_size, &request.page_token)?;
        let filter = Filter {
            tenant: &caller.tenant,
            user: caller.user(request.user)?,
            status: request.status,
            agent: request.agent,
            metadata: json::metadata(&request.metadata)?,
            before: before.unwrap_or(i64::MAX),
            count,
        };
        let (threads, next) = self.table.list(filter).await?;
        let next_page_token = next.map(|before| before.to_string()).unwrap_or_default();
        Ok(v1::ListThreadsResponse { threads, next_page_token })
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

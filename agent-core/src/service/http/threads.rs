//! The routes of threads.

use axum::{Json, extract::Path, http::StatusCode};
use berth_proto::v1;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    exchange::{Call, HttpError, HttpResult, JsonBody, window},
    objects,
};
use crate::{
    Block, Message, State,
    service::json::{self, Object},
    text::first_chars,
};

/// Once a search has this much, the rest of its threads come with only the start of their first message.
const SEARCH_BYTES: usize = 16 << 20;
const TITLE_CHARS: usize = 1000;
/// A search holds the description of each thread that it sorts or skips.
const MOST_SORTED: usize = 50_000;

#[derive(Deserialize)]
pub(super) struct Create {
    thread_id: Option<String>,
    metadata: Option<Object>,
    if_exists: Option<IfExists>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum IfExists {
    Raise,
    DoNothing,
}

impl Call {
    /// Makes a thread. The application names its user in the metadata, as is usual with LangGraph.
    pub(super) async fn create_thread(
        &self,
        id: String,
        metadata: Object,
        may_exist: bool,
    ) -> HttpResult<v1::Thread> {
        let user = self.named_user(&metadata)?;
        let agent = metadata.get("graph_id").and_then(Value::as_str).and_then(|id| self.agent(id));
        let request = v1::CreateThreadRequest {
            user: user.unwrap_or_default(),
            // Threads that name no user must not share a sandbox and a memory.
            own_user: true,
            agent_from_first_run: agent.is_none(),
            agent: agent.unwrap_or_default(),
            external_id: id.clone(),
            metadata: json::text(&metadata),
            ..Default::default()
        };
        let is_taken = |error: &HttpError| may_exist && error.status == StatusCode::CONFLICT;
        match self.change(|core, caller| async move { core.create(&caller, request, None).await }).await {
            Err(error) if is_taken(&error) => {
                let found = self.thread(&id).await.map_err(|_| error)?;
                self.check_is_meant(&found, &metadata).await?;
                Ok(found)
            }
            made => made,
        }
    }

    fn named_user(&self, metadata: &Object) -> HttpResult<Option<String>> {
        let invalid = || HttpError::invalid("metadata.user_id must be the name of the thread's user");
        let given = metadata.get("user_id").filter(|given| !given.is_null() && self.caller.is_application());
        given.map(|given| json::user_name(given).ok_or_else(invalid)).transpose()
    }

    /// Checks a thread that was found where the caller would have made one. A user could have taken its id first, to
    /// get what the application sends for someone else.
    pub(super) async fn check_is_meant(&self, thread: &v1::Thread, metadata: &Object) -> HttpResult<()> {
        let is_meant = match self.named_user(metadata)? {
            Some(user) => user == thread.user,
            None if self.caller.is_application() => {
                !self.core.find(&self.caller, &thread.id).await?.is_made_by_user
            }
            None => true,
        };
        if !is_meant {
            return Err(HttpError::conflict(
                "the thread with this id is another user's; choose another id, or name that user in metadata.user_id",
            ));
        }
        Ok(())
    }

    async fn show(&self, thread: &v1::Thread) -> HttpResult<Json<Value>> {
        Ok(Json(objects::thread(thread, &self.core.state(&thread.id).await?)))
    }
}

pub(super) async fn create(call: Call, JsonBody(create): JsonBody<Create>) -> HttpResult<Json<Value>> {
    let may_exist = create.if_exists == Some(IfExists::DoNothing);
    let id = create.thread_id.unwrap_or_default();
    call.show(&call.create_thread(id, create.metadata.unwrap_or_default(), may_exist).await?).await
}

pub(super) async fn get(call: Call, Path(id): Path<String>) -> HttpResult<Json<Value>> {
    call.show(&call.thread(&id).await?).await
}

#[derive(Deserialize)]
pub(super) struct Update {
    metadata: Option<Object>,
}

pub(super) async fn update(
    call: Call,
    Path(thread_id): Path<String>,
    JsonBody(update): JsonBody<Update>,
) -> HttpResult<Json<Value>> {
    let metadata = json::text(&update.metadata.unwrap_or_default());
    let request = v1::UpdateThreadRequest { thread_id, metadata, context: String::new() };
    call.show(&call.change(|core, caller| async move { core.update(&caller, request).await }).await?).await
}

pub(super) async fn delete(call: Call, Path(id): Path<String>) -> HttpResult<StatusCode> {
    let is_running = call.thread(&id).await?.status() == v1::ThreadStatus::Running;
    call.change(|core, caller| async move {
        // LangGraph deletes a thread that is busy, too.
        if is_running {
            core.cancel(&caller, v1::CancelRunRequest { thread_id: id.clone(), run_id: String::new() })
                .await?;
        }
        core.delete(&caller, &id).await
    })
    .await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
pub(super) struct Search {
    metadata: Option<Object>,
    values: Option<Object>,
    ids: Option<Vec<String>>,
    status: Option<String>,
    limit: Option<u32>,
    offset: Option<u32>,
    sort_by: Option<SortBy>,
    sort_order: Option<SortOrder>,
    select: Option<Vec<String>>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum SortBy {
    ThreadId,
    Status,
    CreatedAt,
    #[serde(alias = "state_updated_at")]
    UpdatedAt,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum SortOrder {
    Asc,
    Desc,
}

pub(super) async fn search(call: Call, JsonBody(search): JsonBody<Search>) -> HttpResult<Json<Value>> {
    let is_selected =
        |field: &str| search.select.as_ref().is_none_or(|fields| fields.iter().any(|each| each == field));
    let mut found = Vec::new();
    let mut bytes = 0;
    for thread in matches(&call, &search).await? {
        let needs_state = is_selected("values") || is_selected("interrupts");
        let mut state = if needs_state { call.core.state(&thread.id).await? } else { State::default() };
        if bytes > SEARCH_BYTES {
            state = only_title(&state);
        }
        let mut object = objects::thread(&thread, &state);
        if let Some(fields) = object.as_object_mut() {
            fields.retain(|name, _| is_selected(name));
        }
        bytes += object.to_string().len();
        found.push(object);
    }
    Ok(Json(json!(found)))
}

/// Chat UIs take a thread's title from its first message.
fn only_title(state: &State) -> State {
    let mut short = State::default();
    if let Some(first) = state.messages().first() {
        let title = Block::text(first_chars(&first.text(), TITLE_CHARS));
        short.messages_mut().push(Message { blocks: vec![title], ..first.clone() });
    }
    short
}

async fn matches(call: &Call, search: &Search) -> HttpResult<Vec<v1::Thread>> {
    if search.values.as_ref().is_some_and(|values| !values.is_empty()) {
        return Err(HttpError::invalid("threads cannot be searched by their values; search by metadata"));
    }
    if search
        .status
        .as_deref()
        .is_some_and(|status| !["idle", "busy", "interrupted", "error"].contains(&status))
    {
        return Err(HttpError::invalid("a thread's status is idle, busy, interrupted or error"));
    }
    let mut request = v1::ListThreadsRequest { page_size: 1000, ..Default::default() };
    let mut metadata = search.metadata.clone().unwrap_or_default();
    // These two are not stored. They follow from the thread's agent.
    for id in ["graph_id", "assistant_id"].into_iter().filter_map(|name| metadata.shift_remove(name)) {
        match id.as_str().and_then(|id| call.agent(id)) {
            Some(agent) if request.agent.is_empty() || request.agent == agent => request.agent = agent,
            _ => return Ok(Vec::new()),
        }
    }
    request.metadata = json::text(&metadata);

    let (skipped, count) = window(search.offset, search.limit);
    let sort_by = search.sort_by.unwrap_or(SortBy::CreatedAt);
    let is_ascending = search.sort_order == Some(SortOrder::Asc);
    let is_in_listed_order = sort_by == SortBy::CreatedAt && !is_ascending;
    let is_wanted = |thread: &v1::Thread| {
        search.status.as_ref().is_none_or(|status| status == objects::thread_status(thread))
            && search.ids.as_ref().is_none_or(|ids| ids.iter().any(|id| id == objects::public_id(thread)))
    };
    let mut threads = Vec::new();
    loop {
        let page = call.core.list(&call.caller, request.clone()).await?;
        let brief = |thread| v1::Thread { approvals: Vec::new(), ..thread };
        threads.extend(page.threads.into_iter().filter(is_wanted).map(brief));
        if threads.len() > MOST_SORTED {
            return Err(HttpError::invalid(format!(
                "over {MOST_SORTED} threads match; narrow the search by metadata"
            )));
        }
        if page.next_page_token.is_empty() || (is_in_listed_order && threads.len() >= skipped + count) {
            break;
        }
        request.page_token = page.next_page_token;
    }
    threads.reverse();
    match sort_by {
        SortBy::CreatedAt => {}
        SortBy::ThreadId => threads.sort_by(|a, b| objects::public_id(a).cmp(objects::public_id(b))),
        SortBy::Status => threads.sort_by_key(objects::thread_status),
        SortBy::UpdatedAt => threads.sort_by_key(|thread| thread.updated_at.map(|at| (at.seconds, at.nanos))),
    }
    if !is_ascending {
        threads.reverse();
    }
    Ok(threads.into_iter().skip(skipped).take(count).collect())
}

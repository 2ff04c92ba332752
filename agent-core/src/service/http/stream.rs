//! The routes that follow a run: as server-sent events, or by waiting for its end.

use std::{convert::Infallible, time::Duration};

use axum::{
    body::Body,
    extract::Path,
    http::{
        StatusCode,
        header::{CONTENT_LOCATION, CONTENT_TYPE, LOCATION},
    },
    response::{
        IntoResponse, Response, Sse,
        sse::{Event, KeepAlive},
    },
};
use berth_proto::v1::{self, ThreadStatus};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tonic::Status;

use super::{
    exchange::{Call, HttpError, HttpResult, JsonBody, Query, is_true},
    objects,
    runs::{RunCreate, ThreadRun},
    translator::{Modes, Position, Translator, failure},
};

/// Proxies close a connection that is silent for long.
const HEARTBEAT: Duration = Duration::from_secs(5);

type Events = stream::BoxStream<'static, Result<v1::WatchThreadResponse, Status>>;

/// Cancels a run if it is dropped before it is disarmed.
struct CancelOnDisconnect(Option<(Call, v1::AgentRun)>);

impl CancelOnDisconnect {
    fn new(call: &Call, run: &v1::AgentRun, is_wanted: bool) -> Self {
        Self(is_wanted.then(|| (call.clone(), run.clone())))
    }

    fn disarm(&mut self) {
        self.0 = None;
    }
}

impl Drop for CancelOnDisconnect {
    fn drop(&mut self) {
        // A service that is stopping runs no more tasks, so its own end cancels nothing.
        if let Some((call, run)) = self.0.take() {
            call.core.clone().spawn(async move {
                if call.run(&run.thread_id, &run.id).await.is_ok_and(|run| run.ended_at.is_none()) {
                    let _ = call.cancel(&run.thread_id, &run.id).await;
                }
            });
        }
    }
}

pub(super) async fn create_and_stream(
    call: Call,
    Path(thread_id): Path<String>,
    JsonBody(create): JsonBody<RunCreate>,
) -> HttpResult<Response> {
    let modes = Modes::read(&create.stream_mode, create.stream_subgraphs == Some(true))?;
    let made = call.create_run(thread_id, &create).await?;
    follow(call.for_stream(), made, modes, None, create.on_disconnect.as_deref() == Some("cancel")).await
}

pub(super) async fn rejoin(
    call: Call,
    Path((thread_id, run_id)): Path<(String, String)>,
    Query(query): Query<Vec<(String, String)>>,
) -> HttpResult<Response> {
    let found = call.find_run(&thread_id, &run_id).await?;
    let values_of = |wanted: &'static str| {
        query
            .iter()
            .filter(move |(name, value)| name == wanted && !value.is_empty())
            .map(|(_, value)| &**value)
    };
    // A list comes as JSON from one SDK, and as a repeated name from the other.
    let names = |text: &str| serde_json::from_str::<Vec<String>>(text).unwrap_or_else(|_| vec![text.into()]);
    let named: Vec<_> = values_of("stream_mode").flat_map(names).collect();
    let last_id = call.headers.get("last-event-id").and_then(|id| id.to_str().ok());
    let last = last_id.filter(|id| !matches!(*id, "" | "-1")).map(Position::parse).transpose()?;
    // An id holds the modes of its stream, since a client that reconnects by itself does not repeat them.
    let earlier = last.map_or_else(|| Modes::of_run(&found.run), |last| last.modes);
    let modes = if named.is_empty() { earlier } else { Modes::read(&json!(named), earlier.subgraphs)? };
    follow(call.for_stream(), found, modes, last, is_true(values_of("cancel_on_disconnect").next())).await
}

async fn follow(
    call: Call,
    found: ThreadRun,
    modes: Modes,
    last: Option<Position>,
    cancels: bool,
) -> HttpResult<Response> {
    let guard = CancelOnDisconnect::new(&call, &found.run, cancels);
    let events = call.events(&found.run).await?;
    let path = found.path();
    let translator = Translator::new(call, found, modes, last);
    let first = stream::iter(translator.metadata().map(Ok));
    let next = async |(mut events, mut translator, mut guard): (Events, Translator, CancelOnDisconnect)| {
        let translated = match events.next().await {
            Some(Ok(event)) => translator.translate(event).await,
            Some(Err(error)) => Err(error.into()),
            None => {
                guard.disarm();
                return Ok(None);
            }
        };
        let translated = translated.or_else(|error| {
            guard.disarm();
            // The connection is cut for a failure that may pass, so that the client rejoins.
            if error.status.is_server_error() || error.status == StatusCode::TOO_MANY_REQUESTS {
                return Err(error.message);
            }
            events = stream::empty().boxed();
            Ok(vec![Event::default().event("error").data(failure("StreamError", &error.message).to_string())])
        })?;
        Ok::<_, String>(Some((stream::iter(translated).map(Ok::<_, String>), (events, translator, guard))))
    };
    let events = first.chain(stream::try_unfold((events, translator, guard), next).try_flatten());
    let headers = [
        (LOCATION.as_str(), format!("{path}/stream")),
        (CONTENT_LOCATION.as_str(), path),
        ("x-accel-buffering", "no".into()),
    ];
    Ok((headers, Sse::new(events).keep_alive(KeepAlive::new().interval(HEARTBEAT))).into_response())
}

pub(super) async fn create_and_wait(
    call: Call,
    Path(thread_id): Path<String>,
    JsonBody(create): JsonBody<RunCreate>,
) -> HttpResult<Response> {
    let made = call.create_run(thread_id, &create).await?;
    wait(call.for_stream(), made, create.on_disconnect.as_deref() == Some("cancel")).await
}

pub(super) async fn join(
    call: Call,
    Path((thread_id, run_id)): Path<(String, String)>,
) -> HttpResult<Response> {
    let found = call.find_run(&thread_id, &run_id).await?;
    wait(call.for_stream(), found, false).await
}

async fn wait(call: Call, found: ThreadRun, cancels: bool) -> HttpResult<Response> {
    let mut guard = CancelOnDisconnect::new(&call, &found.run, cancels);
    let events = call.events(&found.run).await?;
    let path = found.path();
    let ending = Box::pin(async move {
        let values = final_values(&call, &found.run, events).await;
        guard.disarm();
        values.unwrap_or_else(|error| json!({"__error__": failure("StreamError", &error.message)}))
    });
    // JSON may begin with any number of line ends, which serve as heartbeats.
    let body = stream::unfold(Some(ending), async |ending| {
        let mut ending = ending?;
        Some(match tokio::time::timeout(HEARTBEAT, &mut ending).await {
            Ok(values) => (Ok::<_, Infallible>(values.to_string()), None),
            Err(_) => (Ok("\n".into()), Some(ending)),
        })
    });
    let headers = [
        (LOCATION, format!("{path}/join")),
        (CONTENT_LOCATION, path),
        (CONTENT_TYPE, "application/json".into()),
    ];
    Ok((headers, Body::from_stream(body)).into_response())
}

async fn final_values(call: &Call, run: &v1::AgentRun, mut events: Events) -> Result<Value, HttpError> {
    let mut end = Value::Null;
    while let Some(event) = events.try_next().await? {
        if event.r#type == "run_ended" {
            end = serde_json::from_str(&event.data).unwrap_or_default();
        }
    }
    let run = call.run(&run.thread_id, &run.id).await?;
    if matches!(run.status(), ThreadStatus::Failed | ThreadStatus::TimedOut) {
        return Ok(json!({"__error__": failure("RunError", &run.error)}));
    }
    let state = call.core.state_of_run(&call.caller, &run).await?;
    let mut values = objects::values(&run.thread_id, &state, run.messages as usize);
    if let Some(interrupt) = objects::interrupt_of_end(&end) {
        values["__interrupt__"] = json!([interrupt]);
    }
    Ok(values)
}

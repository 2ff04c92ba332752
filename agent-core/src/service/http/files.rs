//! Serves a file from where a thread's agent works: to the thread's user, or to a tool that was called for them.

use std::sync::Arc;

use axum::{
    body::Body,
    extract::{Path, State},
    http::{HeaderMap, header},
    response::IntoResponse,
};
use berth_client::Download;
use futures_util::stream;
use serde::Deserialize;

use super::exchange::{Call, HttpResult, Query};
use crate::service::{Caller, Core, Record, ServiceError, ServiceResult};

/// No browser shows such a reply as a page, so a file cannot run a script at the service's origin.
const PLAIN_BYTES: [(header::HeaderName, &str); 2] =
    [(header::CONTENT_TYPE, "application/octet-stream"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];

#[derive(Deserialize)]
pub(super) struct Wanted {
    path: String,
}

pub(super) async fn for_caller(
    call: Call,
    Path(thread_id): Path<String>,
    wanted: HttpResult<Query<Wanted>>,
) -> HttpResult<impl IntoResponse> {
    let record = call.core.find(&call.caller, &thread_id).await?;
    Ok((PLAIN_BYTES, content(&call.core, &record, &wanted?.0.path).await?))
}

pub(super) async fn for_tool(
    State(core): State<Arc<Core>>,
    headers: HeaderMap,
    wanted: HttpResult<Query<Wanted>>,
) -> HttpResult<impl IntoResponse> {
    let token =
        headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let record = core.thread_of_open_call(token.unwrap_or_default()).await?;
    Ok((PLAIN_BYTES, content(&core, &record, &wanted?.0.path).await?))
}

async fn content(core: &Core, record: &Record, path: &str) -> ServiceResult<Body> {
    let Some(key) = &record.sandbox_key else { return Ok(core.state_file(record, path).await?.into()) };
    let share = core.streams.take(&Caller::owner_of(record), 1).map_err(ServiceError)?;
    let download = core.sandboxes_of(record)?.get(key).await?.download(path).await?;
    let chunks = stream::try_unfold((download, share), async |(mut download, share): (Download, _)| {
        Ok::<_, berth_client::Error>(download.chunk().await?.map(|chunk| (chunk, (download, share))))
    });
    Ok(Body::from_stream(chunks))
}

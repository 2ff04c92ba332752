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
use crate::service::{Caller, Core, Record, ServiceError, ServiceResult, files::ThreadFile};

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
    let file = call.core.file_for(&call.caller, &record, &wanted?.0.path).await?;
    Ok((PLAIN_BYTES, content(&call.core, &record, &file).await?))
}

pub(super) async fn for_tool(
    State(core): State<Arc<Core>>,
    headers: HeaderMap,
    wanted: HttpResult<Query<Wanted>>,
) -> HttpResult<impl IntoResponse> {
    let token =
        headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let (record, review) = core.right_of_open_call(token.unwrap_or_default()).await?;
    let mut file = core.find_file(&record, &wanted?.0.path).await?;
    file.reviews.extend(review);
    Ok((PLAIN_BYTES, content(&core, &record, &file).await?))
}

async fn content(core: &Core, record: &Record, file: &ThreadFile) -> ServiceResult<Body> {
    let share = core.streams.take(&Caller::owner_of(record), 1).map_err(ServiceError)?;
    // No byte of a reviewed file may leave before all of it has been checked.
    let Some(sandbox) = file.sandbox.as_ref().filter(|_| file.reviews.is_empty()) else {
        return Ok(core.whole_content(record, file).await?.into());
    };
    let download = sandbox.download(&file.path).await?;
    let chunks = stream::try_unfold((download, share), async |(mut download, share): (Download, _)| {
        Ok::<_, berth_client::Error>(download.chunk().await?.map(|chunk| (chunk, (download, share))))
    });
    Ok(Body::from_stream(chunks))
}

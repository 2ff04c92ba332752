//! Serves `GET /tool-files?path=PATH`, with which a tool fetches a file of the user for whom it was called.

use std::sync::Arc;

use axum::{
    body::Body,
    extract::State,
    http::{HeaderMap, header},
    response::IntoResponse,
};
use berth_client::Download;
use futures_util::stream;
use serde::Deserialize;

use super::exchange::{HttpResult, Query};
use crate::service::{Caller, Core, Record, ServiceError, ServiceResult};

#[derive(Deserialize)]
pub(super) struct Wanted {
    path: String,
}

pub(super) async fn fetch(
    State(core): State<Arc<Core>>,
    headers: HeaderMap,
    wanted: HttpResult<Query<Wanted>>,
) -> HttpResult<impl IntoResponse> {
    let token =
        headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let record = core.thread_of_open_call(token.unwrap_or_default()).await?;
    let body = content(&core, &record, &wanted?.0.path).await?;
    let headers =
        [(header::CONTENT_TYPE, "application/octet-stream"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((headers, body))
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

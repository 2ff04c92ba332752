//! Serves `GET` and `PUT /file?key=KEY&path=PATH`, which stream a sandbox's file out and in.

use std::io;

use axum::{
    Json,
    body::Body,
    http::{
        Uri,
        header::{CONTENT_DISPOSITION, CONTENT_TYPE},
    },
    response::IntoResponse,
};
use berth_client::Download;
use futures_util::{TryStreamExt, stream};
use serde_json::json;
use tokio_util::io::StreamReader;

use crate::{failure::Failure, session::Session};

fn parameter(uri: &Uri, wanted: &str) -> String {
    let mut pairs = url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    pairs.find(|(name, _)| name == wanted).map(|(_, value)| value.into()).unwrap_or_default()
}

/// Sends the file as an attachment and never with its own type, since a sandbox's page must not run in this
/// origin.
pub(crate) async fn download(session: Session, uri: Uri) -> Result<impl IntoResponse, Failure> {
    let sandbox = session.sandboxes.get(parameter(&uri, "key")).await?;
    let download = sandbox.download(&parameter(&uri, "path")).await?;
    let chunks = stream::try_unfold(download, async |mut download: Download| {
        Ok::<_, berth_client::Error>(download.chunk().await?.map(|chunk| (chunk, download)))
    });
    Ok((
        [(CONTENT_TYPE, "application/octet-stream"), (CONTENT_DISPOSITION, "attachment")],
        Body::from_stream(chunks),
    ))
}

pub(crate) async fn upload(session: Session, uri: Uri, body: Body) -> Result<impl IntoResponse, Failure> {
    let sandbox = session.sandboxes.get(parameter(&uri, "key")).await?;
    let path = parameter(&uri, "path");
    let source = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
    Ok(Json(json!({"size_bytes": sandbox.upload(&path, None, source).await?})))
}

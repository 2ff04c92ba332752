//! The HTTP side of the service: LangGraph's server API, the metrics, and the threads' files.
//!
//! The LangGraph routes only translate. Each calls what the gRPC API calls, so every rule is applied once, there.

mod assistants;
mod exchange;
mod files;
mod history;
mod input;
mod metrics;
mod objects;
mod runs;
mod stream;
mod threads;
mod translator;

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    body::{Body, HttpBody},
    extract::{Request, State},
    http::{HeaderValue, StatusCode, header},
    middleware::{self, Next},
    response::Response,
    routing::{get, post},
};
use serde_json::json;
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};

use self::exchange::{HttpError, HttpResult};
use super::{
    Core,
    admission::{admit, holding},
};
use crate::{Error, Result};

/// A larger reply counts toward its caller's bytes in flight. A smaller one can be that of a change which has been
/// made, and so must not be refused.
const SMALL_REPLY_BYTES: u64 = 1 << 20;
/// No reply counts for more, so that even the longest thread can be read.
const LARGEST_CHARGE_BYTES: u64 = 32 << 20;

pub(super) fn router(core: Arc<Core>) -> Router {
    let not_offered = || async {
        HttpError::new(
            StatusCode::NOT_FOUND,
            "Berth does not offer this route; docs/langgraph.md lists those that it does",
        )
    };
    Router::new()
        .route("/info", get(|| async { Json(json!({"version": env!("CARGO_PKG_VERSION"), "flags": {}})) }))
        .route("/metrics", get(metrics::metrics))
        .route("/assistants/search", post(assistants::search))
        .route("/assistants/{assistant}", get(assistants::get))
        .route("/threads", post(threads::create))
        .route("/threads/search", post(threads::search))
        .route("/threads/{thread}", get(threads::get).patch(threads::update).delete(threads::delete))
        .route("/threads/{thread}/file", get(files::for_caller))
        .route("/threads/{thread}/state", get(history::state))
        .route("/threads/{thread}/history", post(history::history))
        .route("/threads/{thread}/runs", get(runs::list).post(runs::create))
        .route("/threads/{thread}/runs/stream", post(stream::create_and_stream))
        .route("/threads/{thread}/runs/wait", post(stream::create_and_wait))
        .route("/threads/{thread}/runs/{run}", get(runs::get))
        .route("/threads/{thread}/runs/{run}/cancel", post(runs::cancel))
        .route("/threads/{thread}/runs/{run}/stream", get(stream::rejoin))
        .route("/threads/{thread}/runs/{run}/join", get(stream::join))
        .fallback(not_offered)
        .method_not_allowed_fallback(not_offered)
        .layer(middleware::from_fn_with_state(core.clone(), admission))
        .route("/tool-files", get(files::for_tool))
        .with_state(core)
}

async fn admission(State(core): State<Arc<Core>>, mut request: Request, next: Next) -> HttpResult<Response> {
    let headers = request.headers_mut();
    let key = headers.get("x-api-key").filter(|key| !key.is_empty());
    if let Some(Ok(bearer)) = key.map(|key| HeaderValue::from_bytes(&[b"Bearer ", key.as_bytes()].concat())) {
        headers.insert(header::AUTHORIZATION, bearer);
    }
    let (request, reservation) = admit(&core, request.map(tonic::body::Body::new)).await?;
    let response = next.run(request.map(Body::new)).await;
    // A stream has an allowance of its own.
    let Some(bytes) = response.body().size_hint().exact().filter(|bytes| *bytes > SMALL_REPLY_BYTES) else {
        return Ok(response);
    };
    reservation.add(bytes.min(LARGEST_CHARGE_BYTES))?;
    Ok(response.map(|body| Body::new(holding(tonic::body::Body::new(body), reservation))))
}

pub(super) fn cors(origins: &[String]) -> Result<CorsLayer> {
    let parse = |origin: &String| {
        let url = reqwest::Url::parse(origin).ok().filter(|url| url.path() == "/" && url.origin().is_tuple());
        let exact = url.map(|url| url.origin().ascii_serialization()).filter(|exact| !exact.contains('*'));
        exact.and_then(|exact| HeaderValue::try_from(exact).ok()).ok_or_else(|| {
            Error::config(format!(
                "{origin:?} is not an origin; list each in `cors_origins` like https://chat.example.com"
            ))
        })
    };
    Ok(CorsLayer::new()
        .allow_origin(AllowOrigin::list(origins.iter().map(parse).collect::<Result<Vec<_>>>()?))
        .allow_methods(AllowMethods::mirror_request())
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([header::CONTENT_LOCATION, header::LOCATION, header::RETRY_AFTER])
        .max_age(Duration::from_mins(10)))
}

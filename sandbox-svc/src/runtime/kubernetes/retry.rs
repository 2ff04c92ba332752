//! Sends a request to the API server again while its answer says that the failure is transient.
//!
//! kube's own retry policy does not fit: it sees only the status code, and the two meanings of a
//! 409 differ only in the body.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use bytes::Bytes;
use http::{Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Either, Full};
use hyper::body::Incoming;
use kube::{
    client::Body,
    core::{Status, response::reason},
};
use tokio::time::{Instant, sleep};
use tower::{BoxError, Service, ServiceExt};

/// This is shorter than the time limit of a call, so that the caller gets the server's last answer.
const TIMEOUT: Duration = Duration::from_secs(20);
/// An exec into a container that has died also gets a 500, and its caller must soon look at the pod.
const FAILED_EXEC_TIMEOUT: Duration = Duration::from_secs(1);

/// The body of a failure has been read already, and that of a success may be an endless watch.
type Answer = Response<Either<Incoming, Full<Bytes>>>;

pub(super) async fn send<S>(mut server: S, request: Request<Body>) -> Result<Answer, BoxError>
where
    S: Service<Request<Body>, Response = Response<Incoming>, Error = BoxError>,
{
    let (head, body) = request.into_parts();
    let body = body.collect_bytes().await?;
    let is_exec = head.headers.contains_key(header::UPGRADE);
    // The jitter keeps a burst of starts, which all update one ResourceQuota, from colliding again.
    let mut pauses = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(20))
        .with_max_delay(Duration::from_secs(2))
        .with_jitter()
        .without_max_times()
        .build();
    let began = Instant::now();
    loop {
        let request = Request::from_parts(head.clone(), Body::from(body.clone()));
        let response = server.ready().await?.call(request).await?;
        if !response.status().is_client_error() && !response.status().is_server_error() {
            return Ok(response.map(Either::Left));
        }
        let (answer, explanation) = response.into_parts();
        let explanation = explanation.collect().await?.to_bytes();
        let is_failed_exec = is_exec && answer.status == StatusCode::INTERNAL_SERVER_ERROR;
        let time_limit = if is_failed_exec { FAILED_EXEC_TIMEOUT } else { TIMEOUT };
        let pause = retry_after(&answer.headers).saturating_add(pauses.next().unwrap_or_default());
        if !is_transient(answer.status, &explanation) || began.elapsed().saturating_add(pause) > time_limit {
            return Ok(Response::from_parts(answer, Either::Right(Full::new(explanation))));
        }
        sleep(pause).await;
    }
}

/// Berth never updates an object, so a `Conflict` can only be about something that the server
/// updates on its behalf, such as the usage of a ResourceQuota.
fn is_transient(code: StatusCode, explanation: &[u8]) -> bool {
    if code == StatusCode::CONFLICT {
        let status = serde_json::from_slice::<Status>(explanation);
        return !status.is_ok_and(|status| status.reason == reason::ALREADY_EXISTS);
    }
    code == StatusCode::TOO_MANY_REQUESTS || code.is_server_error()
}

/// Reads `Retry-After`, which the API server always gives in seconds.
fn retry_after(headers: &http::HeaderMap) -> Duration {
    let text = headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok());
    Duration::from_secs(text.and_then(|text| text.parse().ok()).unwrap_or(0))
}

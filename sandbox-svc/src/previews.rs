//! Preview URLs, through which a browser reaches a port of a sandbox.
//!
//! The credential is the first label of the host name. So each preview has an origin of its own, and a
//! page's links, scripts and WebSockets work with no cookie and no rewriting of content.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use berth_proto::v1::Reason;
use http::{
    HeaderMap, HeaderValue, Method, Request, Response, StatusCode,
    header::{HOST, LOCATION, ORIGIN, REFERRER_POLICY, SET_COOKIE},
};
use tokio::{net::TcpListener, sync::Semaphore};
use tokio_util::sync::CancellationToken;

use crate::{
    RequestBody,
    access::{Access, hash},
    budget::{Budget, LimitReached},
    config::PreviewUrl,
    domain::CallError,
    egress::relay::{self, Body, Peer, spawn_in},
    lifecycle::{Purpose, Sandboxes, Target},
    new_id,
    store::{Preview, Store},
    tasks::Tasks,
};

const MOST_URLS: u32 = 100;
const MOST_CONNECTIONS: usize = 4096;
/// A client that reads nothing for this long is disconnected.
#[cfg(target_os = "linux")]
const STALL_MILLISECONDS: u32 = 120_000;
/// How often an open connection checks its URL, and so how long it can outlast a revocation.
const RECHECK_EVERY: Duration = Duration::from_secs(1);
const UNKNOWN: &str = "This preview URL has expired, or never worked. Ask for a new one.";

pub(crate) struct Previews {
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) store: Store,
    pub(crate) access: Arc<Access>,
    pub(crate) budget: Arc<Budget>,
    pub(crate) tasks: Tasks,
    pub(crate) url: PreviewUrl,
}

impl Previews {
    pub(crate) async fn create(&self, preview: &Preview) -> Result<String, CallError> {
        let label = format!("{:.12}-{}", preview.sandbox, new_id());
        if !self.store.add_preview(&hash(&label), preview, MOST_URLS).await? {
            return Err(CallError::new(
                Reason::TooLarge,
                format!("a sandbox has at most {MOST_URLS} preview URLs; revoke some"),
            ));
        }
        Ok(self.url.origin(&label) + "/")
    }

    pub(crate) async fn serve(self: Arc<Self>, listener: TcpListener) {
        // Connections are limited in total, because each buffers its request's head before its owner is
        // known.
        let most = MOST_CONNECTIONS.min(self.budget.calls.service.div_ceil(2) as usize);
        let permits = Arc::new(Semaphore::new(most));
        while let Ok(permit) = permits.clone().acquire_owned().await {
            let Ok((socket, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let previews = self.clone();
            let _ = socket.set_nodelay(true);
            #[cfg(target_os = "linux")]
            let _ = rustix::net::sockopt::set_tcp_user_timeout(&socket, STALL_MILLISECONDS);
            spawn_in(self.tasks.closing(), async move {
                relay::serve(socket, move |request| previews.clone().answer(request)).await;
                drop(permit);
            });
        }
    }

    /// Finds the preview with this label. A preview works only for as long as the token that made it does.
    async fn find(&self, label: &str) -> Result<Option<Preview>, CallError> {
        let has_valid_token = |preview: &Preview| {
            self.access.grant_by_id(&preview.token).is_some_and(|grant| grant.check().is_ok())
        };
        Ok(self.store.preview(&hash(label)).await?.filter(has_valid_token))
    }

    async fn answer(self: Arc<Self>, request: Request<RequestBody>) -> Response<Body> {
        // The messages are vague on purpose: whoever has the URL must learn nothing of keys, quotas or the
        // runtime.
        self.forward(request).await.unwrap_or_else(|error| match error.reason() {
            Reason::SandboxNotFound => relay::text(StatusCode::NOT_FOUND, UNKNOWN),
            Reason::PortClosed => relay::text(
                StatusCode::BAD_GATEWAY,
                "No server in the sandbox answers on this preview's port.",
            ),
            _ => {
                relay::text(StatusCode::SERVICE_UNAVAILABLE, "The sandbox cannot be reached now. Try again.")
            }
        })
    }

    async fn forward(self: &Arc<Self>, request: Request<RequestBody>) -> Result<Response<Body>, CallError> {
        let host = request.headers().get(HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
        let label = host.split('.').next().unwrap_or_default().to_ascii_lowercase();
        let preview = self.find(&label).await?.filter(|_| request.method() != Method::CONNECT);
        let Preview { owner, sandbox, port, expires_at, .. } =
            preview.ok_or_else(|| CallError::new(Reason::SandboxNotFound, UNKNOWN))?;
        let origin = self.url.origin(&label);
        let ended = self.clone().until_ended(label, expires_at);
        self.pass_on(request, (Target { owner, id: Some(sandbox) }, port), &origin, ended).await
    }

    /// Passes a request for the origin `public` to a port of a sandbox. The connection is cut when `ended` resolves.
    pub(crate) async fn pass_on(
        &self,
        mut request: Request<RequestBody>,
        (target, port): (Target, u16),
        public: &str,
        ended: impl Future<Output = ()> + Send + 'static,
    ) -> Result<Response<Body>, CallError> {
        let scope = self.tasks.closing().child_token();
        let meter =
            self.budget.open_connection(&target.owner, &scope).map_err(LimitReached::into_rate_limited)?;
        let lease = self.sandboxes.lease(&target, Purpose::Work).await?;
        let tunnel = lease.link().connect(port).await?.metered(&meter);
        let stream_ended = CancellationToken::new();
        let stream = tunnel.into_stream(scope.clone(), (lease, stream_ended.clone().drop_guard()));
        let cut = scope.clone();
        spawn_in(&stream_ended, async move {
            ended.await;
            cut.cancel();
        });

        let local = format!("localhost:{port}");
        present_as_local(request.headers_mut(), public, &local);
        let sent = async { Peer::new(stream, scope).await?.send(request).await };
        let mut response =
            sent.await.map_err(|cause| CallError::new(Reason::PortClosed, cause.to_string()))?;
        keep_to_origin(response.headers_mut(), public, port);
        Ok(response)
    }

    /// Resolves once the URL has expired or been revoked.
    async fn until_ended(self: Arc<Self>, label: String, end: SystemTime) {
        loop {
            let time_left = end.duration_since(SystemTime::now()).unwrap_or_default();
            tokio::time::sleep(RECHECK_EVERY.min(time_left)).await;
            if !matches!(self.find(&label).await, Ok(Some(_))) {
                return;
            }
        }
    }
}

/// Makes a request look as if it were sent to localhost, since development servers refuse a host or an
/// origin that is not their own. An origin other than the preview's is left as it is.
fn present_as_local(headers: &mut HeaderMap, public: &str, local: &str) {
    // Web frameworks would compare the rewritten origin with these headers.
    for name in ["forwarded", "x-forwarded-host", "x-forwarded-port", "x-forwarded-proto"] {
        headers.remove(name);
    }
    let is_own_origin = headers.get(ORIGIN).is_some_and(|origin| origin == public);
    if let Ok(host) = HeaderValue::from_str(local) {
        headers.insert(HOST, host);
    }
    if is_own_origin && let Ok(origin) = HeaderValue::try_from(format!("http://{local}")) {
        headers.insert(ORIGIN, origin);
    }
}

/// Rewrites a response's headers so that its referrers, cookies and redirects stay within the preview's
/// origin.
fn keep_to_origin(headers: &mut HeaderMap, public: &str, port: u16) {
    // A link to another site must not carry the URL there.
    headers.insert(REFERRER_POLICY, HeaderValue::from_static("same-origin"));
    if let http::header::Entry::Occupied(mut cookies) = headers.entry(SET_COOKIE) {
        for cookie in cookies.iter_mut() {
            // The `Domain` attribute is removed, since with it a cookie would reach other sandboxes'
            // previews.
            let is_domain = |part: &[u8]| {
                part.split(|byte| *byte == b'=')
                    .next()
                    .is_some_and(|name| name.trim_ascii().eq_ignore_ascii_case(b"domain"))
            };
            let parts = cookie
                .as_bytes()
                .split(|byte| *byte == b';')
                .enumerate()
                .filter(|(index, part)| *index == 0 || !is_domain(part));
            let kept = parts.map(|(_, part)| part).collect::<Vec<_>>().join(&b';');
            *cookie = HeaderValue::from_bytes(&kept).unwrap_or(HeaderValue::from_static(""));
        }
    }
    let location = headers.get(LOCATION).and_then(|location| location.to_str().ok()).unwrap_or_default();
    let path = ["localhost", "127.0.0.1"]
        .iter()
        .find_map(|host| location.strip_prefix(&format!("http://{host}:{port}")))
        .filter(|rest| rest.is_empty() || rest.starts_with(['/', '?', '#']));
    if let Some(Ok(location)) = path.map(|path| HeaderValue::try_from(format!("{public}{path}"))) {
        headers.insert(LOCATION, location);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirect_to_the_servers_own_origin_stays_in_the_preview() {
        let cases = [
            ("http://localhost:80", "https://p"),
            ("http://localhost:80?x", "https://p?x"),
            ("http://127.0.0.1:80/a", "https://p/a"),
            ("http://localhost:8080/", "http://localhost:8080/"),
            ("http://localhost:80@other/", "http://localhost:80@other/"),
        ];
        for (given, wanted) in cases {
            let mut headers = HeaderMap::from_iter([(LOCATION, HeaderValue::from_static(given))]);
            keep_to_origin(&mut headers, "https://p", 80);
            assert_eq!(headers[LOCATION], wanted);
        }
    }
}

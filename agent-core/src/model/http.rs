//! A model server's endpoint: the key, the limits on time and size, and retries. No dialect is known here.

use std::{error::Error as _, fmt, io, net::IpAddr, time::Duration};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use reqwest::{
    Client, ClientBuilder, Response, Url,
    header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue},
    redirect,
};
use serde_json::Value;
use sse_stream::{Sse, SseByteStream};

use super::{failure::Failure, retry};
use crate::{Context, Error, ErrorKind, Event, Result, Retry, error::Refusal};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Each token comes in some hundred bytes of framing, so this is a few times the longest real reply.
const REPLY_BYTES: usize = 64 << 20;
const ERROR_BYTES: usize = 64 << 10;
const MESSAGE_CHARS: usize = 1000;
/// Anything shorter is a placeholder for a server without keys, and blanking it would garble words.
const SHORTEST_SECRET: usize = 4;

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub(super) retries: Option<u32>,
    pub(super) attempt: Duration,
    pub(super) silence: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self { retries: None, attempt: Duration::from_hours(2), silence: Duration::from_secs(300) }
    }
}

pub(super) enum Credential {
    Bearer(String),
    ApiKey(String),
}

#[derive(Clone)]
pub(super) struct Endpoint {
    client: Client,
    url: Url,
    key: Option<String>,
    limits: Limits,
    /// The start of the names of the environment variables that an error should name.
    variables: &'static str,
}

/// Parses headers. Of several with one name, the last counts. Values are never shown, as they may be secrets.
pub(crate) fn header_map(headers: &[(String, String)]) -> Result<HeaderMap> {
    let mut map = HeaderMap::new();
    for (name, value) in headers {
        let (Ok(key), Ok(mut value)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) else {
            return Err(Error::config(format!(
                "the header {name:?} has characters that HTTP does not allow; remove them"
            )));
        };
        value.set_sensitive(true);
        map.insert(key, value);
    }
    Ok(map)
}

/// Sets up a client for `url`. The client follows no redirect, which could take a key to another server.
pub(crate) fn http_client(url: &Url) -> ClientBuilder {
    let mut client = Client::builder()
        .user_agent(concat!("berth/", env!("CARGO_PKG_VERSION")))
        .redirect(redirect::Policy::none())
        .connect_timeout(CONNECT_TIMEOUT);
    if url.scheme() == "http" {
        // Loading the system's certificates takes time, and fails in an image that has none.
        client = client.tls_certs_only([]);
    }
    if is_loopback(url) { client.no_proxy() } else { client }
}

impl Endpoint {
    pub(super) fn new(
        url: Url,
        credential: Option<Credential>,
        mut headers: Vec<(String, String)>,
        limits: Limits,
        variables: &'static str,
    ) -> Result<Self> {
        let (key, header) = match credential {
            Some(Credential::Bearer(key)) => {
                (Some(key.clone()), Some(("authorization".into(), format!("Bearer {key}"))))
            }
            Some(Credential::ApiKey(key)) => (Some(key.clone()), Some(("x-api-key".into(), key))),
            None => (None, None),
        };
        if key.as_ref().is_some_and(|key| !key.bytes().all(|byte| matches!(byte, b' '..=b'~'))) {
            return Err(Error::config(format!(
                "the API key holds characters that no key has; copy it into {variables}_API_KEY again"
            )));
        }
        headers
            .splice(0..0, header.into_iter().chain([(CONTENT_TYPE.to_string(), "application/json".into())]));
        let client = http_client(&url)
            .default_headers(header_map(&headers)?)
            .read_timeout(limits.silence)
            .timeout(limits.attempt);
        let client = client.build().map_err(|error| {
            Error::config(format!(
                "cannot set up HTTPS ({}); install the system's CA certificates",
                root_cause(error)
            ))
        })?;
        Ok(Self { client, url, key, limits, variables })
    }

    /// Posts `body` and gives the response to `read`, again from the start after each transient fault.
    pub(super) async fn post<T, F>(
        &self,
        body: Bytes,
        context: &Context,
        read: impl Fn(Body) -> F,
    ) -> Result<T, Failure>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let mut retries = 0;
        loop {
            let attempt = async { read(self.send(body.clone()).await?).await };
            let failure = match attempt.await {
                Ok(reply) => return Ok(reply),
                Err(failure) => failure,
            };
            let Some(delay) = retry::delay(&failure, retries, self.limits.retries) else {
                return Err(failure);
            };
            context.emit(Event::Retry(Retry::new(delay, self.describe(&failure))));
            tokio::time::sleep(delay).await;
            retries += 1;
        }
    }

    /// Asks the same server for some JSON, at a path that starts from the API's base. A refusal gives null, and a
    /// server that is down or busy gives `None`.
    pub(super) async fn look_up(&self, path: &str, body: Option<Value>, limit: Duration) -> Option<Value> {
        let mut url = self
            .url
            .join(if self.url.path().ends_with("/chat/completions") { "../" } else { "./" })
            .ok()?
            .join(path)
            .ok()?;
        url.set_query(self.url.query());
        let request = body
            .map_or_else(|| self.client.get(url.clone()), |body| self.client.post(url.clone()).json(&body));
        match request.timeout(limit).send().await {
            Ok(response) if response.status().is_success() => Some(
                serde_json::from_slice(&Body(response).whole().await.unwrap_or_default()).unwrap_or_default(),
            ),
            Ok(response) if matches!(response.status().as_u16(), 429 | 500 | 502..=504) => None,
            Err(error) if error.is_connect() => None,
            _ => Some(Value::Null),
        }
    }

    async fn send(&self, body: Bytes) -> Result<Body, Failure> {
        let response =
            self.client.post(self.url.clone()).body(body).send().await.map_err(transport_failure)?;
        let status = response.status();
        let headers = response.headers();
        if status.is_success() {
            return Ok(Body(response));
        }
        let retry_after = retry::requested_delay(headers);
        let should_retry = retry::should_retry(headers);
        let text = error_text(response).await;
        Err(Failure::of_status(status.as_u16(), &text, retry_after, should_retry))
    }

    pub(super) fn give_up(&self, failure: &Failure) -> Error {
        let variables = self.variables;
        let remedy = match (failure.kind, failure.remedy, failure.retry_after) {
            (ErrorKind::RateLimited | ErrorKind::ModelUnavailable, _, Some(wait)) if wait.as_secs() > 0 => {
                format!("; try again in {} s", wait.as_secs())
            }
            (_, Some(remedy), _) => format!("; {remedy}"),
            (ErrorKind::Unauthenticated, ..) => {
                format!("; set {variables}_API_KEY to a key that may use this model")
            }
            (ErrorKind::ModelUnavailable, ..) => {
                format!("; check that the server is running, and that {variables}_BASE_URL is right")
            }
            _ => String::new(),
        };
        let error = Error::new(failure.kind, self.describe(failure) + &remedy);
        match failure.is_refusal() {
            true if failure.is_about_policy() => error.refused(Refusal::OfContent),
            true => error.refused(Refusal::Unexplained),
            false => error,
        }
    }

    /// Describes a failure in one bounded line. Servers quote a wrong key, so the key is blanked, and this is
    /// done before the line is cut, which could split it.
    pub(super) fn describe(&self, failure: &Failure) -> String {
        let what = match self.key.as_deref().filter(|key| key.len() >= SHORTEST_SECRET) {
            Some(key) => failure.what.replace(key, "[API key]"),
            None => failure.what.clone(),
        };
        let what: String =
            what.chars().take(MESSAGE_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect();
        format!("the model server at {} {}", self.address(), what.trim_end_matches(['.', ' ']))
    }

    /// The URL without its password and query, where some gateways take a key.
    fn address(&self) -> String {
        self.url.origin().ascii_serialization() + self.url.path()
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Endpoint")
            .field("url", &self.address())
            .field("limits", &self.limits)
            .finish_non_exhaustive()
    }
}

/// The body of a successful response.
pub(super) struct Body(pub(super) Response);

impl Body {
    pub(super) fn checked(self) -> Result<Self, Failure> {
        if self.is("html") {
            return Err(
                Failure::unusable("sent a web page").remedy("check the base URL, which usually ends in /v1")
            );
        }
        Ok(self)
    }

    /// Whether the body is one JSON value. That happens if the server ignored `stream`, or put an error in a
    /// 200.
    pub(super) fn is_json(&self) -> bool {
        self.is("application/json")
    }

    fn is(&self, word: &str) -> bool {
        let content_type = self.0.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
        content_type.is_some_and(|value| value.to_ascii_lowercase().contains(word))
    }

    pub(super) async fn whole(mut self) -> Result<Vec<u8>, Failure> {
        let mut body = Vec::new();
        while let Some(chunk) = self.0.chunk().await.map_err(transport_failure)? {
            if body.len() + chunk.len() > REPLY_BYTES {
                return Err(too_large());
            }
            body.extend_from_slice(&chunk);
        }
        Ok(body)
    }

    pub(super) fn events(self) -> impl Stream<Item = Result<Sse, Failure>> + Send {
        let mut received = 0;
        let chunks = self.0.bytes_stream().map(move |chunk| {
            let chunk = chunk.map_err(|error| io::Error::other(transport_failure(error).what))?;
            received += chunk.len();
            if received > REPLY_BYTES { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(chunk) }
        });
        // Some servers leave out the blank line that ends their last event.
        let ending = stream::iter([io::Result::Ok(Bytes::from_static(b"\n\n"))]);
        SseByteStream::new(chunks.chain(ending)).map(|event| event.map_err(stream_failure))
    }
}

async fn error_text(mut response: Response) -> String {
    let mut body = Vec::new();
    while body.len() < ERROR_BYTES
        && let Ok(Some(chunk)) = response.chunk().await
    {
        body.extend_from_slice(&chunk);
    }
    body.truncate(ERROR_BYTES);
    String::from_utf8_lossy(&body).into_owned()
}

fn too_large() -> Failure {
    Failure::unusable(format!("sent a reply of more than {} MiB", REPLY_BYTES >> 20))
}

fn stream_failure(error: sse_stream::Error) -> Failure {
    let sse_stream::Error::Body(cause) = error else {
        return Failure::transient(format!("sent a broken event stream ({error})"));
    };
    match cause.downcast_ref::<io::Error>() {
        Some(cause) if cause.kind() == io::ErrorKind::FileTooLarge => too_large(),
        _ => Failure::transient(cause.to_string()),
    }
}

fn transport_failure(error: reqwest::Error) -> Failure {
    Failure::transient(if error.is_connect() {
        format!("cannot be reached ({})", root_cause(error))
    } else if error.is_timeout() {
        "timed out".to_owned()
    } else {
        format!("dropped the connection ({})", root_cause(error))
    })
}

fn root_cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    causes.last().map_or_else(|| error.to_string(), ToString::to_string)
}

/// A request to loopback must not use a proxy, which would send it to the proxy's own machine.
fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

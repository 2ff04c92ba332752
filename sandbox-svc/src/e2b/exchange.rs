//! One request whose caller is known: reading it within bounds, and the kinds of reply.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use berth_proto::{sandbox::E2B_USER, v1::SandboxRef};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt};
use http::{HeaderMap, HeaderValue, Response, StatusCode, Uri, header::CONTENT_TYPE, request::Parts};
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tower::BoxError;

use super::{Result, settings::Found};
use crate::{
    RequestBody,
    budget::{LimitReached, Meter, PEER_TIMEOUT, Pool, SMALL_BYTES, WORK_TIMEOUT},
    domain::{CallError, validate},
    service::{Call, Caller, Service},
};

pub(super) type Reply = Response<UnsyncBoxBody<Bytes, BoxError>>;

/// The largest request, other than one that carries code or input.
pub(super) const REQUEST_BYTES: usize = 2 << 20;
/// The largest request that carries code or input.
pub(super) const DATA_REQUEST_BYTES: usize = 6 << 20;
/// JSON can take this many times its length once it is parsed.
const PARSED_FACTOR: usize = 8;
/// A client has this long to send each next piece of a request.
const READ_TIMEOUT: Duration = Duration::from_mins(2);

pub(super) struct Exchange {
    pub(super) service: Arc<Service>,
    pub(super) caller: Caller,
    pub(super) peer: Option<SocketAddr>,
    pub(super) meter: Arc<Meter>,
    pub(super) head: Parts,
    /// The part of the path that the route has as `{id}`.
    pub(super) parameter: String,
    /// The sandbox that the request's token or signature is for. The control plane has none.
    pub(super) sandbox: Option<Found>,
}

pub(super) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok().map(str::trim).filter(|value| !value.is_empty())
}

pub(super) fn query(uri: &Uri, name: &str) -> Option<String> {
    let mut pairs = url::form_urlencoded::parse(uri.query()?.as_bytes());
    pairs.find(|(key, _)| key == name).map(|(_, value)| value.into())
}

impl Exchange {
    /// Begins one call to the service.
    pub(super) fn call(&self) -> Call {
        self.service.accept(self.caller.clone(), self.peer)
    }

    pub(super) fn reference(&self) -> Option<SandboxRef> {
        self.sandbox.as_ref().and_then(Found::reference)
    }

    pub(super) fn header(&self, name: &str) -> Option<&str> {
        header(&self.head.headers, name)
    }

    pub(super) fn query(&self, name: &str) -> Option<String> {
        query(&self.head.uri, name)
    }

    pub(super) fn number(&self, name: &str) -> Result<Option<u64>> {
        let parse = |text: String| {
            text.parse().map_err(|_| validate::invalid(format!("`{name}` must be a whole number")))
        };
        self.query(name).map(parse).transpose()
    }

    /// Returns the user that the request names. It is empty for the sandbox's own.
    pub(super) fn user(&self) -> String {
        let from_header = || {
            // A signature covers the user in the query, and no header.
            if self.query("signature").is_some() {
                return None;
            }
            let decoded =
                BASE64_STANDARD.decode(self.header("authorization")?.strip_prefix("Basic ")?).ok()?;
            Some(String::from_utf8_lossy(&decoded).split(':').next()?.to_owned())
        };
        self.query("username").or_else(from_header).filter(|user| user != E2B_USER).unwrap_or_default()
    }

    /// For E2B, a relative path starts at the home of the user that the request names.
    pub(super) fn path(&self, path: &str) -> String {
        let is_rooted = path.starts_with('/') || path == "~" || path.starts_with("~/");
        if is_rooted || self.user().is_empty() && !path.is_empty() {
            path.into()
        } else if self.user().is_empty() {
            ".".into()
        } else {
            format!("~/{path}")
        }
    }

    /// Takes the share of the budget for a request of this size, until the call ends.
    pub(super) async fn make_room(&self, bytes: usize) -> Result<()> {
        if bytes > SMALL_BYTES {
            let held = self.meter.hold(Pool::Messages, PARSED_FACTOR * bytes, SMALL_BYTES).await;
            held.map_err(LimitReached::into_rate_limited)?;
        }
        Ok(())
    }

    pub(super) async fn read(&self, mut body: RequestBody, most: usize) -> Result<Vec<u8>> {
        let announced = body.size_hint().exact().map(|bytes| usize::try_from(bytes).unwrap_or(usize::MAX));
        let check = |bytes| validate::size("the request", bytes, most, "put the data in a file");
        check(announced.unwrap_or(0))?;
        let mut content = Vec::new();
        while let Some(data) = next_piece(&mut body).await? {
            let was_small = content.len() <= SMALL_BYTES;
            check(content.len() + data.len())?;
            content.extend(data);
            if was_small && content.len() > SMALL_BYTES {
                self.make_room(announced.unwrap_or(most)).await?;
            }
            self.meter.renew(PEER_TIMEOUT);
        }
        self.meter.renew(WORK_TIMEOUT);
        Ok(content)
    }

    pub(super) async fn json<T: DeserializeOwned>(&self, body: RequestBody) -> Result<T> {
        parse(&self.read(body, REQUEST_BYTES).await?)
    }

    /// Makes a reply that may be large, and keeps its share of the budget until it has been sent.
    pub(super) async fn large_reply(&self, json: Vec<u8>) -> Result<Reply> {
        if json.len() > SMALL_BYTES {
            self.meter.hold_reply(json.len(), 0).await?;
        }
        Ok(reply_of(StatusCode::OK, "application/json", Bytes::from_owner(Metered(json, self.meter.clone()))))
    }

    /// Makes a reply that may be idle for long, and that is charged to the budget while it is backed up.
    pub(super) fn stream_reply(
        &self,
        kind: &'static str,
        pieces: impl Stream<Item = Result<Bytes>> + Send + 'static,
    ) -> Reply {
        self.meter.release();
        streamed(kind, self.meter.read_ahead(pieces.boxed(), Bytes::len))
    }
}

struct Metered(Vec<u8>, #[expect(dead_code, reason = "it is only held")] Arc<Meter>);

impl AsRef<[u8]> for Metered {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// Returns the next data of a request, or `None` at its end.
pub(super) async fn next_piece(body: &mut RequestBody) -> Result<Option<Bytes>> {
    let stalled = |_| validate::invalid("the request's body stopped arriving; send it again");
    let frame = tokio::time::timeout(READ_TIMEOUT, body.frame()).await.map_err(stalled)?;
    Ok(frame.transpose().map_err(cut_short)?.map(|frame| frame.into_data().unwrap_or_default()))
}

pub(super) fn cut_short(cause: hyper::Error) -> CallError {
    validate::invalid(format!("the request was cut short ({cause}); send it again"))
}

/// Parses a request. An empty one stands for one with no fields.
pub(super) fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    let json = if json.is_empty() { b"{}" } else { json };
    serde_json::from_slice(json).map_err(|cause| {
        validate::invalid(format!("the request is not the JSON that this route takes: {cause:.300}"))
    })
}

pub(super) fn reply_of(status: StatusCode, kind: &'static str, content: Bytes) -> Reply {
    let mut reply = Response::new(Full::new(content).map_err(|never| match never {}).boxed_unsync());
    *reply.status_mut() = status;
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    reply
}

pub(super) fn json_reply(status: StatusCode, json: &Value) -> Reply {
    reply_of(status, "application/json", json.to_string().into())
}

pub(super) fn ok(json: &Value) -> Result<Reply> {
    Ok(json_reply(StatusCode::OK, json))
}

pub(super) fn no_content() -> Result<Reply> {
    Ok(reply_of(StatusCode::NO_CONTENT, "application/json", Bytes::new()))
}

/// An error in `pieces` cuts the reply, so that it does not look whole.
pub(super) fn streamed(
    kind: &'static str,
    pieces: impl Stream<Item = Result<Bytes>> + Send + 'static,
) -> Reply {
    let frames = pieces.map_ok(Frame::data).map_err(BoxError::from);
    reply_of(StatusCode::OK, kind, Bytes::new()).map(|_| StreamBody::new(frames).boxed_unsync())
}

pub(super) fn rfc3339(time: Option<prost_types::Timestamp>) -> Option<String> {
    // A sandbox can give a file any time at all, and the SDKs take only years of four digits.
    const YEAR_10000: i64 = 253_402_300_800;
    time.filter(|time| (0..YEAR_10000).contains(&time.seconds)).map(|time| time.to_string())
}

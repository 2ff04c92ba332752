//! The streams of the Connect protocol, in its JSON form. A frame is a flag, a length of four bytes and a message.

use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use futures_util::{Stream, StreamExt, stream};
use http::StatusCode;
use http_body_util::BodyExt;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::{
    Result,
    errors::connect_error,
    exchange::{Exchange, REQUEST_BYTES, Reply, cut_short, next_piece, parse, reply_of},
    routes::unsupported,
};
use crate::{FOREVER, RequestBody, budget::SMALL_BYTES, domain::validate};

const CONTENT_TYPE: &str = "application/connect+json";
const HEADER_BYTES: usize = 5;
const LAST_FLAG: u8 = 2;
const KEEPALIVE_SECONDS: u64 = 50;

fn frame(flag: u8, message: &Value) -> Bytes {
    let json = message.to_string();
    [&[flag], &(json.len() as u32).to_be_bytes()[..], json.as_bytes()].concat().into()
}

fn last_frame(error: Option<Value>) -> Bytes {
    frame(LAST_FLAG, &error.map_or_else(|| json!({}), |error| json!({"error": error})))
}

/// Makes a stream that has no message.
pub(super) fn ended(error: Option<Value>) -> Reply {
    reply_of(StatusCode::OK, CONTENT_TYPE, last_frame(error))
}

/// Makes the reply to a stream of requests.
pub(super) fn single(message: &Value) -> Reply {
    reply_of(StatusCode::OK, CONTENT_TYPE, [frame(0, message), last_frame(None)].concat().into())
}

/// Returns the length of the message at the start of `buffer`, once its header is there.
fn announced(buffer: &[u8], most: usize) -> Result<Option<usize>> {
    let Some([flag, length @ ..]) = buffer.first_chunk::<HEADER_BYTES>() else { return Ok(None) };
    if *flag != 0 {
        return Err(validate::invalid("a frame is compressed or malformed; send plain JSON frames"));
    }
    let length = u32::from_be_bytes(*length) as usize;
    validate::size("a frame", length, most, "send less at a time")?;
    Ok(Some(length))
}

/// Takes the first message out of `buffer`, if all of it is there.
fn take_message(buffer: &mut BytesMut, most: usize) -> Result<Option<BytesMut>> {
    let length = announced(buffer, most)?.filter(|length| buffer.len() >= HEADER_BYTES + length);
    Ok(length.map(|length| {
        buffer.advance(HEADER_BYTES);
        buffer.split_to(length)
    }))
}

fn check_codec(exchange: &Exchange) -> Result<()> {
    match exchange.header("content-type") {
        Some(kind) if kind.contains("proto") => {
            Err(unsupported("Berth speaks Connect with JSON only; turn the binary format off"))
        }
        _ => Ok(()),
    }
}

/// Reads the one message of a request whose reply is a stream.
pub(super) async fn request<T: DeserializeOwned>(exchange: &Exchange, body: RequestBody) -> Result<T> {
    let mut requests = Requests::new(exchange, body, REQUEST_BYTES)?;
    let message = requests.next(exchange).await?.ok_or_else(incomplete)?;
    // The connection can be used again only if the request is read to its end.
    while let Some(rest) = next_piece(&mut requests.body).await? {
        if !rest.is_empty() {
            return Err(validate::invalid("this route takes one frame, and the request has more"));
        }
    }
    Ok(message)
}

fn incomplete() -> crate::domain::CallError {
    validate::invalid(
        "the request ends inside a frame; send a flag, a length of four bytes and that much JSON",
    )
}

/// The messages of a stream of requests.
pub(super) struct Requests {
    body: RequestBody,
    buffer: BytesMut,
    most: usize,
}

impl Requests {
    pub(super) fn new(exchange: &Exchange, body: RequestBody, most: usize) -> Result<Self> {
        check_codec(exchange).map(|()| Self { body, buffer: BytesMut::new(), most })
    }

    pub(super) async fn next<T: DeserializeOwned>(&mut self, exchange: &Exchange) -> Result<Option<T>> {
        exchange.meter.release();
        let mut has_room = false;
        loop {
            if let Some(message) = take_message(&mut self.buffer, self.most)? {
                return parse(&message).map(Some);
            }
            if let Some(length) =
                announced(&self.buffer, self.most)?.filter(|&length| length > SMALL_BYTES && !has_room)
            {
                exchange.make_room(length).await?;
                has_room = true;
            }
            exchange.meter.renew(crate::budget::PEER_TIMEOUT);
            match self.body.frame().await.transpose().map_err(cut_short)? {
                Some(frame) => self.buffer.extend_from_slice(&frame.into_data().unwrap_or_default()),
                None if self.buffer.is_empty() => return Ok(None),
                None => return Err(incomplete()),
            }
        }
    }
}

/// Returns the time that the client allows the call.
pub(super) fn time_allowed(exchange: &Exchange) -> Option<Duration> {
    let millis = exchange.header("connect-timeout-ms")?.parse().ok().filter(|&millis| millis > 0)?;
    Some(Duration::from_millis(millis).min(FOREVER))
}

pub(super) fn deadline_exceeded() -> Value {
    json!({"code": "deadline_exceeded", "message": "the call's timeout has passed"})
}

/// What a stream sends next. An error is its end, in Connect's form.
pub(super) type Item = std::result::Result<Value, Value>;

pub(super) fn item(message: Result<Value>) -> Item {
    message.map_err(|error| connect_error(&error))
}

/// Sends `messages`, with `keepalive` whenever they have been quiet, until they end or `time_allowed` has passed.
pub(super) fn reply(
    exchange: &Exchange,
    messages: impl Stream<Item = Item> + Send + 'static,
    keepalive: Value,
    time_allowed: Option<Duration>,
) -> Reply {
    let asked = exchange.header("keepalive-ping-interval").and_then(|seconds| seconds.parse().ok());
    let quiet = Duration::from_secs(asked.unwrap_or(KEEPALIVE_SECONDS).clamp(1, 3600));
    let deadline = Instant::now() + time_allowed.unwrap_or(FOREVER);
    let keepalive = frame(0, &keepalive);
    let frames = stream::unfold(Some(messages.boxed()), move |messages| {
        let keepalive = keepalive.clone();
        async move {
            let mut messages = messages?;
            let next = timeout_at(deadline.min(Instant::now() + quiet), messages.next()).await;
            Some(match next {
                _ if Instant::now() >= deadline => (last_frame(Some(deadline_exceeded())), None),
                Ok(Some(Ok(message))) => (frame(0, &message), Some(messages)),
                Ok(Some(Err(error))) => (last_frame(Some(error)), None),
                Ok(None) => (last_frame(None), None),
                Err(_) => (keepalive, Some(messages)),
            })
        }
    });
    exchange.stream_reply(CONTENT_TYPE, frames.map(Ok))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_frames_however_they_arrive() {
        let sample = [frame(0, &json!({"start": {"pid": 7}})), frame(0, &json!({"data": "漢"}))].concat();
        let read = |bytes: &[u8], step: usize| {
            let (mut buffer, mut messages) = (BytesMut::new(), Vec::new());
            for piece in bytes.chunks(step) {
                buffer.extend_from_slice(piece);
                while let Some(message) = take_message(&mut buffer, 64).ok()? {
                    messages.push(message);
                }
                assert!(buffer.len() < HEADER_BYTES + 64);
            }
            Some(messages)
        };
        assert_eq!(read(&sample, 1).unwrap()[1], r#"{"data":"漢"}"#.as_bytes());
        berth_fuzz::run(2000, |rng| {
            let bytes = rng.mutate(&sample, &["\0\0\0\0\0", "\x7f\x7f\x7f\x7f", "\x02"]);
            let whole = read(&bytes, bytes.len().max(1));
            assert_eq!(read(&bytes, 1 + rng.below(9)), whole);
            whole.is_some()
        });
    }
}

//! Reads a request's body. The first bytes show its size and its sandbox, and the rest is read only within
//! the call's shares of the memory budget.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use berth_proto::limits::KEY_BYTES;
use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody};
use prost::encoding::{WireType, decode_key, decode_varint};
use tonic::{Status, body::Body};

use super::Flow;
use crate::{
    budget::{
        Framing, LimitReached, Meter, PEER_TIMEOUT, PREFIX_BYTES, Pool, SMALL_BYTES, Share, WINDOW_BYTES,
        WORK_TIMEOUT,
    },
    domain::validate,
};

/// An upload's share covers messages of up to this size, which is what Berth's clients send.
pub(super) const USUAL_MESSAGE_BYTES: usize = 513 << 10;
/// How many of an upload's messages can be between its caller and the guest.
pub(super) const MESSAGES_UNDER_WAY: usize = 4;
/// A caller that takes longer than `PEER_TIMEOUT` to send this much has stalled.
const PROGRESS_BYTES: usize = 64 << 10;

type Pieces = BoxStream<'static, Result<Bytes, Status>>;

/// A request's body, of which only the start has been read.
pub(super) struct Incoming {
    start: Bytes,
    /// The unread part of the body. It is `None` if there is nothing more to read.
    rest: Option<Pieces>,
    flow: Flow,
    message_limit: usize,
}

impl Incoming {
    /// Reads a small request whole. Of any other it reads only enough to show its size and its key.
    pub(super) async fn peek(body: Body, flow: Flow, message_limit: usize) -> Result<Self, Status> {
        let mut pieces = body.into_data_stream().boxed();
        let mut start = BytesMut::new();
        let rest = loop {
            let Some(piece) = pieces.try_next().await? else { break None };
            start.extend_from_slice(&piece);
            let Some(length) = message_length(&start) else { continue };
            let arrived = start.len() - PREFIX_BYTES;
            if length > message_limit {
                break None;
            }
            if arrived > length && !flow.streams_in() {
                return Err(only_one_message());
            }
            let is_read_whole = length <= SMALL_BYTES && !flow.streams_in();
            if !is_read_whole && arrived >= length.min(2 * KEY_BYTES) {
                break Some(pieces);
            }
        };
        Ok(Self { start: start.freeze(), rest, flow, message_limit })
    }

    /// The announced length of the first message, or 0 if the service will refuse that message unread.
    pub(super) fn first_message_bytes(&self) -> usize {
        message_length(&self.start).filter(|&length| length <= self.message_limit).unwrap_or(0)
    }

    /// The most that the request can hold in memory while nothing reads it. A request that is not
    /// complete can fill its window, whatever length it has announced.
    pub(super) fn buffered_bytes(&self) -> usize {
        if self.rest.is_some() { self.start.len() + WINDOW_BYTES } else { 0 }
    }

    /// Returns the key of the sandbox that the request is for. The key is in the first bytes, because
    /// encoders write fields in order, and such a request begins with its `SandboxRef` or with a header
    /// that begins with one.
    pub(super) fn key(&self, method: &str) -> Option<String> {
        let depth = if self.flow == Flow::Upload { 3 } else { 2 };
        if matches!(method, "ImportSnapshot" | "ExportSnapshot") {
            return None;
        }
        let mut field = self.start.get(PREFIX_BYTES..)?;
        for _ in 0..depth {
            if decode_key(&mut field).ok()? != (1, WireType::LengthDelimited) {
                return None;
            }
            let length: usize = decode_varint(&mut field).ok()?.try_into().ok()?;
            // The end of a header may not have arrived yet.
            field = &field[..length.min(field.len())];
        }
        str::from_utf8(field).ok().filter(|key| key.len() <= KEY_BYTES).map(String::from)
    }

    pub(super) fn into_body(self, meter: &Arc<Meter>) -> Body {
        let left = PREFIX_BYTES + self.first_message_bytes();
        let Some(rest) = self.rest else { return Body::new(Full::new(self.start)) };
        let pieces = stream::iter([Ok(self.start)]).chain(rest).boxed();
        let pieces = if self.flow == Flow::Duplex {
            // A tunnel that lost data must break, and not look as if its caller had finished sending.
            let failing = meter.clone();
            meter.read_ahead(pieces, Bytes::len).inspect_err(move |_| failing.cut()).boxed()
        } else {
            let reader = Reader {
                pieces,
                meter: meter.clone(),
                left: (!self.flow.streams_in()).then_some(left),
                framing: Framing::default(),
                message_limit: self.message_limit,
                large_message: None,
                waited: Duration::ZERO,
                moved: 0,
            };
            stream::try_unfold(reader, Reader::next).boxed()
        };
        Body::new(StreamBody::new(pieces.map_ok(Frame::data)))
    }
}

/// Reads an upload or one large request, and tells the meter whether its caller keeps up.
struct Reader {
    pieces: Pieces,
    meter: Arc<Meter>,
    /// How many bytes may still come, if the call takes only one message.
    left: Option<usize>,
    framing: Framing,
    message_limit: usize,
    /// The share for an upload's latest message, if that is larger than usual.
    large_message: Option<Share>,
    /// How long the caller has taken over the `moved` bytes that came since it last made progress.
    waited: Duration,
    moved: usize,
}

impl Reader {
    async fn next(mut self) -> Result<Option<(Bytes, Self)>, Status> {
        self.renew(PEER_TIMEOUT.saturating_sub(self.waited));
        let began = Instant::now();
        let piece = self.pieces.try_next().await?;
        self.waited += began.elapsed();
        self.renew(WORK_TIMEOUT);
        let Some(piece) = piece else { return Ok(None) };
        self.moved += piece.len();
        if self.moved >= PROGRESS_BYTES {
            self.moved = 0;
            self.waited = Duration::ZERO;
        }

        if let Some(left) = &mut self.left {
            *left = left.checked_sub(piece.len()).ok_or_else(only_one_message)?;
        } else if let Some(length) = self.framing.feed(&piece) {
            // The old share is released first, so that two uploads cannot each wait for the other's share.
            self.large_message = None;
            if length > USUAL_MESSAGE_BYTES && length <= self.message_limit {
                let share = self.meter.take(Pool::Messages, MESSAGES_UNDER_WAY * length, 0).await;
                self.large_message = Some(share.map_err(LimitReached::into_unavailable)?);
                self.renew(WORK_TIMEOUT);
            }
        }
        Ok(Some((piece, self)))
    }

    fn renew(&self, time_limit: Duration) {
        self.meter.renew(time_limit);
        if let Some(share) = &self.large_message {
            share.renew(time_limit);
        }
    }
}

fn message_length(start: &[u8]) -> Option<usize> {
    Framing::default().feed(start.get(..PREFIX_BYTES)?)
}

fn only_one_message() -> Status {
    validate::invalid(
        "this method takes one message, and the call sent more; check the client's .proto files",
    )
    .into()
}

#[cfg(test)]
mod tests {
    use berth_proto::v1::{SandboxRef, UploadHeader, UploadRequest, WriteRequest, upload_request::Part};
    use prost::Message;

    use super::*;

    async fn peeked(method: &str, message: impl Message) -> Incoming {
        let length = u32::try_from(message.encoded_len()).unwrap();
        let body = [&[0][..], &length.to_be_bytes(), &message.encode_to_vec()].concat();
        let frames: Vec<_> =
            body.chunks(100).map(|piece| Ok::<_, Status>(Frame::data(Bytes::from(piece.to_vec())))).collect();
        let body = Body::new(StreamBody::new(stream::iter(frames)));
        Incoming::peek(body, Flow::of(method), 1 << 20).await.unwrap()
    }

    #[tokio::test]
    async fn the_size_and_the_key_are_known_before_the_content_is_read() {
        let sandbox = Some(SandboxRef { key: "k".repeat(KEY_BYTES), id: "i".repeat(32) });
        let content = vec![0; 900_000].into();
        let write = WriteRequest { sandbox: sandbox.clone(), content, ..Default::default() };
        let incoming = peeked("Write", write.clone()).await;
        assert_eq!(incoming.first_message_bytes(), write.encoded_len());
        assert_eq!(incoming.key("Write"), Some("k".repeat(KEY_BYTES)));
        assert!(incoming.start.len() < 1000);

        let header = UploadHeader { sandbox, path: "p".repeat(4000), ..Default::default() };
        let incoming = peeked("Upload", UploadRequest { part: Some(Part::Header(header)) }).await;
        assert_eq!(incoming.key("Upload"), Some("k".repeat(KEY_BYTES)));
    }
}

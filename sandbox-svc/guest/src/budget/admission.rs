//! Gives a call its share of memory before its request is decoded, and keeps that share taken until
//! the last byte of its reply has left.

use std::sync::Arc;

use berth_proto::limits::STREAM_WINDOW;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use tonic::{Status, body::Body};

use super::{Budget, MIB, Pool, Share};

/// gRPC puts a flag and a length of four bytes before each message.
const PREFIX_BYTES: usize = 5;
/// Requests up to this size are not counted, so an ordinary command never waits.
const SMALL_BYTES: usize = 16 << 10;
/// How much of a waiting request is read, to learn whether it is short.
const READ_AHEAD_BYTES: usize = 64 << 10;

/// How much memory a call is charged, and for how long.
enum Cost {
    /// The call is charged a fixed amount, which is the most that it holds at a time.
    Fixed(usize),
    /// The call is charged the size of its request until it has replied.
    Request,
    /// The call is charged the size of its request until that is decoded. After that, the table of
    /// processes counts the command's memory.
    Decoding,
}

impl Budget {
    /// `Attach` and the reply to `Run` take their shares themselves, since those depend on the process.
    fn cost_of(&self, method: &str) -> Option<(&Arc<Pool>, Cost)> {
        Some(match method {
            "Download" => (&self.transfers, Cost::Fixed(MIB)),
            "Upload" | "UploadTree" | "DownloadTree" => (&self.transfers, Cost::Fixed(2 * MIB)),
            "Pack" => (&self.snapshots, Cost::Fixed(2 * MIB)),
            "Read" | "ListProcesses" | "ListContexts" => (&self.calls, Cost::Fixed(MIB)),
            "Ls" | "Glob" | "Grep" => (&self.calls, Cost::Fixed(2 * MIB)),
            "Write" | "Edit" => (&self.calls, Cost::Request),
            "Run" | "Start" => (&self.calls, Cost::Decoding),
            "WriteStdin" => (&self.input, Cost::Request),
            _ => return None,
        })
    }

    /// Runs `call` on `request` within the budget. `call` may add a share to its response's extensions.
    pub(crate) async fn serve<F: Future<Output = http::Response<Body>>>(
        &self,
        request: http::Request<Incoming>,
        call: impl FnOnce(http::Request<Body>) -> F,
    ) -> http::Response<Body> {
        let (head, body) = request.into_parts();
        let method = head.uri.path().rsplit('/').next().unwrap_or_default();
        let (body, share) = match self.admit(method, body).await {
            Ok(admitted) => admitted,
            Err(refusal) => return refusal.into_http(),
        };
        let mut response = call(http::Request::from_parts(head, body)).await;
        match response.extensions_mut().remove::<Arc<Share>>().or(share) {
            Some(share) => response.map(|body| holding(share, body)),
            None => response,
        }
    }

    /// Returns the request's body again, and the share that must last until the reply has been sent.
    async fn admit(&self, method: &str, body: Incoming) -> Result<(Body, Option<Arc<Share>>), Status> {
        let Some((pool, cost)) = self.cost_of(method) else { return Ok((Body::new(body), None)) };
        let mut partial = PartialBody { read: Vec::new(), rest: body };
        let bytes = match cost {
            Cost::Fixed(bytes) => bytes,
            Cost::Request | Cost::Decoding => partial.message_length().await?,
        };
        if bytes <= SMALL_BYTES {
            return Ok((partial.into_body(None), None));
        }
        let share = tokio::select! {
            biased;
            share = pool.take(bytes) => Arc::new(share?),
            Err(refusal) = partial.count_while_waiting(&self.waiting) => return Err(refusal),
        };
        let lasting = (!matches!(cost, Cost::Decoding)).then(|| share.clone());
        Ok((partial.into_body(Some(share)), lasting))
    }
}

/// A request's body, of which the start has been read.
struct PartialBody {
    read: Vec<u8>,
    rest: Incoming,
}

impl PartialBody {
    /// Reads one frame, and returns false at the end of the body. It is cancel safe.
    async fn read_more(&mut self) -> Result<bool, Status> {
        let Some(frame) = self.rest.frame().await else { return Ok(false) };
        if let Ok(data) = frame.map_err(transport_error)?.into_data() {
            self.read.extend_from_slice(&data);
        }
        Ok(true)
    }

    async fn message_length(&mut self) -> Result<usize, Status> {
        while self.read.len() < PREFIX_BYTES && self.read_more().await? {}
        let length = self.read.get(1..).and_then(<[u8]>::first_chunk);
        Ok(length.map_or(0, |length| u32::from_be_bytes(*length) as usize))
    }

    /// Charges a waiting request for the data that goes on arriving. This returns only if there is no room
    /// for that data. It is cancel safe.
    async fn count_while_waiting(&mut self, waiting: &Arc<Pool>) -> Result<(), Status> {
        let mut share = waiting.try_take(self.read.len())?;
        while self.read.len() < READ_AHEAD_BYTES {
            let before = self.read.len();
            if !self.read_more().await? {
                return std::future::pending().await;
            }
            share.try_grow(self.read.len() - before)?;
        }
        // The rest stays in HTTP/2's buffer, which takes one window at most.
        share.try_grow(STREAM_WINDOW as usize)?;
        std::future::pending().await
    }

    fn into_body(self, share: Option<Arc<Share>>) -> Body {
        let rest = self.rest.into_data_stream().inspect(move |_| {
            share.as_ref().inspect(|share| share.note_progress());
        });
        let pieces = stream::iter([Ok(Bytes::from(self.read))]).chain(rest);
        Body::new(StreamBody::new(pieces.map(|piece| piece.map(Frame::data))))
    }
}

fn transport_error(cause: hyper::Error) -> Status {
    Status::from_error(cause.into())
}

/// HTTP/2 keeps data after the body has ended, so each piece of data holds the share as well.
fn holding(share: Arc<Share>, body: Body) -> Body {
    Body::new(body.map_frame(move |frame| {
        share.note_progress();
        frame.map_data(|data| Bytes::from_owner(Counted { data, _share: share.clone() }))
    }))
}

struct Counted {
    data: Bytes,
    _share: Arc<Share>,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

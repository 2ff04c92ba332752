//! A reply's body, which keeps the call's shares of the memory budget until its last byte has left the
//! service.
//!
//! HTTP/2 would buffer whatever it is handed, and the budget would not count that. So it gets one piece at
//! a time, and the next only when it has written that one.

use std::sync::Arc;

use berth_proto::limits::CHUNK_BYTES;
use bytes::Bytes;
use futures_util::{StreamExt, stream, stream::BoxStream};
use http::HeaderMap;
use http_body::Frame;
use http_body_util::{BodyStream, StreamBody};
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};
use tonic::{Status, body::Body};

use super::Flow;
use crate::budget::{Meter, PEER_TIMEOUT, SMALL_BYTES, WORK_TIMEOUT};

/// A message that holds one chunk fits in one piece.
const PIECE_BYTES: usize = CHUNK_BYTES + 1024;

pub(super) fn paced(body: Body, meter: Arc<Meter>, flow: Flow) -> Body {
    let frames = BodyStream::new(body);
    let frames = match flow {
        Flow::Watch | Flow::Duplex => {
            meter.read_ahead(frames, |frame| frame.data_ref().map_or(0, Bytes::len))
        }
        _ => frames.boxed(),
    };
    let unsent = TaskTracker::new();
    unsent.close();
    let reply = PacedReply { frames, meter, flow, rest: Bytes::new(), unsent, is_paced: flow.streams_out() };
    let frames = stream::unfold(reply, async |mut reply| {
        let frame = reply.next().await.transpose()?;
        Some((frame.or_else(trailers), reply))
    });
    Body::new(StreamBody::new(frames.fuse()))
}

struct PacedReply {
    frames: BoxStream<'static, Result<Frame<Bytes>, Status>>,
    meter: Arc<Meter>,
    flow: Flow,
    /// What is left of the latest frame.
    rest: Bytes,
    unsent: TaskTracker,
    /// Whether each piece waits for the one before. A small single reply is not paced, so that it leaves in
    /// one write with its trailers.
    is_paced: bool,
}

impl PacedReply {
    async fn next(&mut self) -> Result<Option<Frame<Bytes>>, Status> {
        if self.is_paced {
            self.unsent.wait().await;
            self.meter.renew(WORK_TIMEOUT);
        }
        if self.rest.is_empty() {
            let Some(frame) = self.frames.next().await.transpose()? else { return Ok(None) };
            let data = match frame.into_data() {
                Ok(data) => data,
                Err(trailers) => return Ok(Some(trailers)),
            };
            if !self.flow.streams_out() && data.len() > SMALL_BYTES {
                self.is_paced = true;
                // A guest's reply was given its share as it arrived.
                if !self.meter.holds_bytes() {
                    self.meter.hold_reply(data.len(), data.len()).await?;
                }
            }
            self.rest = data;
        }
        self.meter.renew(PEER_TIMEOUT);
        let data = self.rest.split_to(self.rest.len().min(PIECE_BYTES));
        let piece = Piece { data, _meter: self.meter.clone(), _unsent: self.unsent.token() };
        Ok(Some(Frame::data(Bytes::from_owner(piece))))
    }
}

/// One piece of a reply. HTTP/2 drops it once it has written the data, or has given up on the stream.
struct Piece {
    data: Bytes,
    _meter: Arc<Meter>,
    _unsent: TaskTrackerToken,
}

impl AsRef<[u8]> for Piece {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

/// Turns an error into trailers. An error from the body itself would reset the stream, and the caller would
/// not learn the reason.
fn trailers(status: Status) -> Result<Frame<Bytes>, Status> {
    let mut trailers = HeaderMap::new();
    status.add_header(&mut trailers)?;
    Ok(Frame::trailers(trailers))
}

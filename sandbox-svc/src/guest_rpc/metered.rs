//! Makes a guest's reply wait for its share of the budget as soon as its length is known.

use std::sync::Arc;

use futures_util::TryStreamExt;
use http_body_util::{BodyStream, StreamBody};
use tonic::body::Body;

use super::errors::to_status;
use crate::budget::{Framing, Meter, SMALL_BYTES, WINDOW_BYTES};

/// Charges a reply's body to `meter`. A reply of over `most` bytes takes no share, since it is refused
/// unread.
pub(super) fn charged(body: Body, meter: Arc<Meter>, most: usize) -> Body {
    let mut framing = Framing::default();
    let frames = BodyStream::new(body).and_then(move |frame| {
        let length = frame.data_ref().and_then(|data| framing.feed(data));
        let meter = meter.clone();
        async move {
            if let Some(length) = length.filter(|&length| length > SMALL_BYTES && length <= most) {
                meter.hold_reply(length, length.min(WINDOW_BYTES)).await.map_err(to_status)?;
            }
            Ok(frame)
        }
    });
    Body::new(StreamBody::new(frames))
}

//! Reads and discards what is left of a request's body when its handler has no use for it, as after a refusal.
//!
//! hyper otherwise closes an HTTP/1.1 connection without saying so. A client that is still sending then gets a reset
//! in the place of the reply, and one that has finished loses its next request.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use http::{Request, Version, header::EXPECT};
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;

/// A client that is still sending after this long has its connection closed.
const DRAIN_TIME: Duration = Duration::from_secs(10);

/// A request's body that is read to its end even if it is dropped.
pub struct DrainOnDrop<B: Body + Send + Unpin + 'static> {
    /// This is `None` once the body has ended.
    body: Option<B>,
    must_drain: bool,
}

/// Wraps the body of `request`.
pub fn drain_on_drop<B: Body + Send + Unpin>(request: Request<B>) -> Request<DrainOnDrop<B>> {
    // HTTP/2 can end one request alone, and a client that asks before it sends a body sends none after a refusal.
    let must_drain = request.version() == Version::HTTP_11 && !request.headers().contains_key(EXPECT);
    request.map(|body| DrainOnDrop { body: Some(body), must_drain })
}

impl<B: Body + Send + Unpin> Body for DrainOnDrop<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(body).poll_frame(context));
        if frame.is_none() {
            self.body = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(B::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or(SizeHint::with_exact(0), B::size_hint)
    }
}

impl<B: Body + Send + Unpin> Drop for DrainOnDrop<B> {
    fn drop(&mut self) {
        let Some(mut body) = self.body.take().filter(|body| self.must_drain && !body.is_end_stream()) else {
            return;
        };
        let drain = async move { while body.frame().await.is_some_and(|frame| frame.is_ok()) {} };
        tokio::spawn(tokio::time::timeout(DRAIN_TIME, drain));
    }
}

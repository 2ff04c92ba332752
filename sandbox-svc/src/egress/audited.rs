//! A connection that counts its bytes for the audit log, and fails once it is no longer allowed.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

use crate::audit::OpenRecord;

/// An audit record that ends, when it is dropped, with the bytes that went each way.
pub(crate) struct Traffic {
    pub(crate) record: OpenRecord,
    /// How many bytes the sandbox has sent.
    pub(crate) sent: u64,
    pub(crate) received: u64,
}

impl Traffic {
    pub(crate) fn new(record: OpenRecord) -> Self {
        Self { record, sent: 0, received: 0 }
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        self.record.end(format!("sent {} bytes, received {}", self.sent, self.received), false);
    }
}

pub(super) struct AuditedStream {
    pub(super) socket: TcpStream,
    pub(super) traffic: Traffic,
    /// Resolves when the policy stops allowing the destination, and is `None` from then on.
    pub(super) forbidden: Option<BoxFuture<'static, ()>>,
}

impl AuditedStream {
    fn check(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        self.forbidden.take_if(|forbidden| forbidden.poll_unpin(context).is_ready());
        if self.forbidden.is_some() { Ok(()) } else { Err(io::ErrorKind::ConnectionAborted.into()) }
    }
}

impl AsyncRead for AuditedStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.check(context)?;
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.socket).poll_read(context, buffer))?;
        self.traffic.received += (buffer.filled().len() - before) as u64;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for AuditedStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.check(context)?;
        let count = ready!(Pin::new(&mut self.socket).poll_write(context, data))?;
        self.traffic.sent += count as u64;
        Poll::Ready(Ok(count))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

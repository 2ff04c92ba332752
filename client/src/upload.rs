//! Sends a stream of data, and sends it again if the service asks the client to wait.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use berth_proto::limits::CHUNK_BYTES;
use bytes::{Bytes, BytesMut};
use futures_util::Stream;
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    sync::mpsc,
};
use tonic::{Response, Status};

use crate::{Error, ErrorKind, Result, connection::Connection, retry::Retry};

/// This much of an upload is kept so that it can be sent again. A refusal comes before the service reads
/// any data, so flow control keeps what was sent by then well below this.
const KEPT_BYTES: usize = 8 << 20;

/// The messages that go around an upload's data.
pub(crate) struct Envelope<M> {
    pub(crate) first: M,
    pub(crate) data: fn(Bytes) -> M,
    pub(crate) last: Option<M>,
}

impl<M: Clone> Envelope<M> {
    /// Streams `reader` through `call`, and waits out a rate limit.
    pub(crate) async fn send<T, F>(
        self,
        connection: &Connection,
        reader: impl AsyncRead + Unpin,
        call: impl Fn(Messages<M>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let mut source = Source { reader, kept: Vec::new(), read_bytes: 0, has_ended: false };
        let mut retry = Retry::default();
        loop {
            let (sender, receiver) = mpsc::channel(4);
            let reply = tokio::select! {
                biased;
                Err(error) = self.feed(&mut source, sender) => Err(error),
                reply = connection.once(call(Messages(receiver))) => reply,
            };
            match reply {
                Err(error) if error.kind() == ErrorKind::RateLimited && source.can_start_again() => {
                    retry.pause(connection, error).await?;
                }
                reply => return reply,
            }
        }
    }

    /// Sends the messages of one attempt. A send fails only when the call is over, and the call's own
    /// result then says why.
    async fn feed(&self, source: &mut Source<impl AsyncRead + Unpin>, sender: mpsc::Sender<M>) -> Result<()> {
        let _ = sender.send(self.first.clone()).await;
        for chunk in source.kept.clone() {
            let _ = sender.send((self.data)(chunk)).await;
        }
        while !sender.is_closed()
            && let Some(chunk) = source.read().await?
        {
            let _ = sender.send((self.data)(chunk)).await;
        }
        if let Some(last) = self.last.clone() {
            let _ = sender.send(last).await;
        }
        Ok(())
    }
}

/// A reader that remembers its start.
struct Source<R> {
    reader: R,
    kept: Vec<Bytes>,
    read_bytes: usize,
    has_ended: bool,
}

impl<R: AsyncRead + Unpin> Source<R> {
    fn can_start_again(&self) -> bool {
        self.read_bytes <= KEPT_BYTES
    }

    /// Reads the next chunk. It is cancel safe.
    async fn read(&mut self) -> Result<Option<Bytes>> {
        if self.has_ended {
            return Ok(None);
        }
        let mut chunk = BytesMut::with_capacity(CHUNK_BYTES);
        let count = self.reader.read_buf(&mut chunk).await.map_err(|error| {
            Error::new(ErrorKind::Source, format!("cannot read the data to upload: {error}"))
        })?;
        if count == 0 {
            self.has_ended = true;
            return Ok(None);
        }
        self.read_bytes = self.read_bytes.saturating_add(count);
        if self.can_start_again() {
            // It is a copy, since a short read would otherwise hold on to its whole buffer.
            self.kept.push(Bytes::copy_from_slice(&chunk));
        } else {
            self.kept.clear();
        }
        Ok(Some(chunk.freeze()))
    }
}

/// The request stream of one attempt.
pub(crate) struct Messages<M>(mpsc::Receiver<M>);

impl<M> Stream for Messages<M> {
    type Item = M;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<M>> {
        self.0.poll_recv(context)
    }
}

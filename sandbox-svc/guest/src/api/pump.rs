//! Joins a stream of chunks to blocking work on a thread of its own, with a little buffer between.

use std::{
    io::{self, BufWriter, Read, Write},
    sync::Arc,
};

use berth_proto::{error, limits::CHUNK_BYTES, v1::Reason};
use berth_system::accounts::Account;
use bytes::{Buf, Bytes};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::{Api, Replies};
use crate::user::run_on_new_thread;

/// Streams out what `work` writes. A failure before its first byte fails the call itself.
pub(super) async fn produce<T>(
    account: Arc<Account>,
    work: impl FnOnce(&mut dyn Write) -> Result<T, Status> + Send + 'static,
) -> Result<Replies<Bytes>, Status> {
    let (sender, receiver) = mpsc::channel(2);
    let done = run_on_new_thread(account, move || {
        let mut out = BufWriter::with_capacity(CHUNK_BYTES, ChunkWriter(sender));
        let done = work(&mut out)
            .and_then(|_| out.flush().map_err(|_| error(Reason::Unavailable, "the reader has gone")));
        // After a failure the buffer is discarded, so that a reader never gets an archive's end marker.
        drop(out.into_parts());
        done
    })?;
    let failure = stream::once(done).filter_map(|done| async { done.err().map(Err) });
    let mut chunks = ReceiverStream::new(receiver).map(Ok).chain(failure).boxed();
    let first = chunks.try_next().await?;
    Ok(stream::iter(first.map(Ok)).chain(chunks).boxed())
}

impl Api {
    /// Feeds `chunks` to `work`, each after `reserve` has found room for it on the disk.
    pub(super) async fn consume<T: Send + 'static, F: Future<Output = Result<(), Status>>>(
        &self,
        account: Arc<Account>,
        mut chunks: impl Stream<Item = Result<Bytes, Status>> + Unpin,
        reserve: impl Fn(usize) -> F,
        work: impl FnOnce(ChunkReader) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        let _active = self.disk.activity();
        let _writer = self.saver.as_ref().map(|saver| saver.writer());
        let (sender, receiver) = mpsc::channel(2);
        let done = run_on_new_thread(account, move || work(ChunkReader { receiver, chunk: Bytes::new() }))?;
        let feed = async move {
            while let Some(data) = chunks.try_next().await? {
                reserve(data.len()).await?;
                if sender.send(data).await.is_err() {
                    break;
                }
            }
            Ok(())
        };
        let ((), result) = tokio::try_join!(biased; feed, done)?;
        Ok(result)
    }
}

pub(super) struct ChunkReader {
    receiver: mpsc::Receiver<Bytes>,
    chunk: Bytes,
}

impl Read for ChunkReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() {
            let Some(chunk) = self.receiver.blocking_recv() else { return Ok(0) };
            self.chunk = chunk;
        }
        let length = buffer.len().min(self.chunk.len());
        self.chunk.copy_to_slice(&mut buffer[..length]);
        Ok(length)
    }
}

struct ChunkWriter(mpsc::Sender<Bytes>);

impl Write for ChunkWriter {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let data = &data[..data.len().min(CHUNK_BYTES)];
        self.0.blocking_send(Bytes::copy_from_slice(data)).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

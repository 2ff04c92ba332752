//! Joins a stream of chunks to blocking work on a thread of its own, with a little buffer between.

use std::{
    io::{self, Read, Write},
    sync::Arc,
};

use berth_files::tree::in_chunks;
use berth_proto::limits::CHUNK_BYTES;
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
    let send = move |data: &[u8]| sender.blocking_send(Bytes::copy_from_slice(data)).is_ok();
    let done = run_on_new_thread(account, move || in_chunks(CHUNK_BYTES, send, work).map(drop))?;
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
        // Chunks are written well after their room was reserved, so the last measurement may have missed any of them.
        self.disk.used(true).await;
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

//! The near end of a TCP connection that is carried as `Forward` messages.

use std::time::Duration;

use bytes::BytesMut;
use futures_util::{Stream, TryStreamExt};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    sync::mpsc,
};

use crate::v1::{ForwardRequest, ForwardResponse};

/// The size in which a tunnel's bytes are sent.
pub const PIECE_BYTES: usize = 64 << 10;
/// Once the local side has gone, how long the far side has to read what was sent to it.
pub const LINGER: Duration = Duration::from_mins(5);

/// Copies both ways until both are closed. Neither direction waits for the other.
pub async fn carry<E>(
    local: impl AsyncRead + AsyncWrite,
    requests: mpsc::Sender<ForwardRequest>,
    mut replies: impl Stream<Item = Result<ForwardResponse, E>> + Unpin,
) -> Result<(), E> {
    let (mut reader, mut writer) = tokio::io::split(local);
    let outward = async move {
        let mut piece = BytesMut::new();
        loop {
            piece.reserve(PIECE_BYTES);
            let Ok(1..) = (&mut reader).take(PIECE_BYTES as u64).read_buf(&mut piece).await else { break };
            let request = ForwardRequest { data: piece.split().freeze(), ..Default::default() };
            if requests.send(request).await.is_err() {
                break;
            }
        }
        drop(requests);
        std::future::pending().await
    };
    let inward = async {
        while let Some(ForwardResponse { data, end }) = replies.try_next().await? {
            if writer.write_all(&data).await.is_err() {
                // The local side has gone, but ending the call now would discard what the far side has not
                // read yet. So it gets time to finish, unless it sends a whole window more, which shows
                // that it is not reading.
                let mut room = crate::limits::STREAM_WINDOW as usize;
                let linger = async {
                    while let (Ok(Some(reply)), 1..) = (replies.try_next().await, room) {
                        room = room.saturating_sub(reply.data.len().max(1));
                    }
                };
                let _ = tokio::time::timeout(LINGER, linger).await;
                break;
            } else if end {
                let _ = writer.shutdown().await;
            }
        }
        Ok(())
    };
    tokio::select! {
        never = outward => never,
        ended = inward => ended,
    }
}

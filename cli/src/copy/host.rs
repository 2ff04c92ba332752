//! The local side of a copy. What comes out of a sandbox is not trusted.

use std::{
    io::{self, BufReader, BufWriter, Write},
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result};
use berth_files::{disk::Replacement, tree};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use tokio::{
    io::{AsyncReadExt, AsyncWrite, AsyncWriteExt},
    task::spawn_blocking,
};
use tokio_util::io::{ReaderStream, SyncIoBridge};

use super::Reader;

pub(super) const CHUNK_BYTES: usize = 256 << 10;

pub(super) fn pack(folder: PathBuf) -> impl Stream<Item = Result<Bytes>> {
    let (reader, writer) = tokio::io::duplex(2 * CHUNK_BYTES);
    let mut out = BufWriter::with_capacity(CHUNK_BYTES, SyncIoBridge::new(writer));
    let packing = spawn_blocking(move || {
        tree::pack(&path::absolute(folder)?, &mut out)?;
        anyhow::Ok(out.flush()?)
    });
    let outcome = stream::once(async { packing.await?.map(|()| Bytes::new()) });
    ReaderStream::with_capacity(reader, CHUNK_BYTES).map_err(Into::into).chain(outcome)
}

/// Unpacks a tar from a sandbox. No entry can reach outside `folder`.
pub(super) async fn unpack(folder: &Path, tar: Reader) -> Result<()> {
    let folder = path::absolute(folder)?;
    let tar = BufReader::with_capacity(CHUNK_BYTES, SyncIoBridge::new(tar));
    Ok(spawn_blocking(move || tree::unpack(tar, &folder)).await?.map(drop)?)
}

/// Writes `content` to a local file. The old file stays whole unless all of `content` arrives.
pub(crate) async fn write_file(path: &Path, mut content: Reader, mode: Option<u32>) -> Result<()> {
    if path.metadata().is_ok_and(|found| !found.is_file()) || path.starts_with("/dev/stdout") {
        let device = tokio::fs::File::options().append(true).open(path).await;
        return pour(content, device.with_context(|| format!("cannot write {}", path.display()))?).await;
    }
    let mut file = Replacement::begin(&path::absolute(path)?, mode.map(|mode| mode & 0o755))?;
    let mut chunk = Vec::with_capacity(CHUNK_BYTES);
    while content.read_buf(&mut chunk).await? > 0 {
        file.write(&chunk)?;
        chunk.clear();
    }
    Ok(file.commit().map(drop)?)
}

/// Copies all of `content` to `out`. A reader that closes its pipe early is no error.
pub(crate) async fn pour(content: Reader, mut out: impl AsyncWrite + Unpin) -> Result<()> {
    let written = async {
        tokio::io::copy_buf(&mut tokio::io::BufReader::with_capacity(CHUNK_BYTES, content), &mut out).await?;
        out.flush().await
    };
    match written.await {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

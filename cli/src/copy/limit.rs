//! Bounds what a sandbox can write to this machine. It can make a sparse file of any size, and a guest
//! that was taken over can send data without end.

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use futures_util::StreamExt;
use tokio_util::io::ReaderStream;

use super::{Place, Reader, host::CHUNK_BYTES, reader};

/// The default limit includes this much for the image's own files, which count against no limit of the
/// sandbox.
const EXTRA_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy)]
pub(super) struct Limit(Option<u64>);

impl Limit {
    pub(super) async fn between(source: &Place, destination: &Place, chosen: Option<u64>) -> Result<Self> {
        Ok(Self(match (source, destination, chosen) {
            (Place::Sandbox(..), _, Some(bytes)) => Some(bytes),
            (Place::Sandbox(sandbox, _), Place::Local(_), None) => {
                let limits = sandbox.info().await?.limits;
                // `/tmp` counts as memory, and a tar's headers can double the size of small files.
                let held = limits.disk_bytes.saturating_add(limits.memory_bytes);
                Some(held.saturating_mul(2).saturating_add(EXTRA_BYTES))
            }
            _ => None,
        }))
    }

    pub(super) fn check(self, size: u64) -> Result<()> {
        let max_bytes = self.0.unwrap_or(u64::MAX);
        ensure!(
            size <= max_bytes,
            "the copy is over its limit of {}; if it should be that large, use `berth cp --max-size`",
            ByteSize(max_bytes)
        );
        Ok(())
    }

    /// Wraps `content` so that reading it fails once it has passed the limit.
    pub(super) fn bound(self, content: Reader) -> Reader {
        if self.0.is_none() {
            return content;
        }
        let mut size = 0;
        reader(ReaderStream::with_capacity(content, CHUNK_BYTES).map(move |chunk| {
            let chunk = chunk?;
            size += chunk.len() as u64;
            self.check(size)?;
            Ok(chunk)
        }))
    }
}

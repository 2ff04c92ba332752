//! Cuts a stream into pieces at places that depend on its content, so that a change moves few of the cuts.

use bytes::Bytes;
use fastcdc::v2020::FastCDC;
use futures_util::{TryStreamExt, stream::BoxStream};
use sha2::{Digest, Sha256};

/// Changing these three would keep every later snapshot from sharing with earlier ones.
const SMALLEST_BYTES: usize = 128 << 10;
const USUAL_BYTES: usize = 512 << 10;
pub(super) const LARGEST_BYTES: usize = 2 << 20;
/// About how much is cut at a time.
pub(crate) const BATCH_BYTES: usize = 3 * LARGEST_BYTES;

pub(crate) struct Piece {
    /// The SHA-256 of `data`, in hexadecimal.
    pub(crate) hash: String,
    pub(crate) data: Bytes,
}

pub(crate) struct Splitter<'a, E> {
    /// This is `None` once the stream has ended.
    source: Option<BoxStream<'a, Result<Bytes, E>>>,
    uncut: Vec<u8>,
    hash: Sha256,
    /// How much has been read.
    pub(crate) size: u64,
}

impl<'a, E> Splitter<'a, E> {
    pub(crate) fn new(source: BoxStream<'a, Result<Bytes, E>>) -> Self {
        Self { source: Some(source), uncut: Vec::new(), hash: Sha256::new(), size: 0 }
    }

    /// Returns the next pieces, or `None` after the last.
    pub(crate) async fn next_batch(&mut self) -> Result<Option<Vec<Piece>>, E> {
        while let Some(source) = self.source.as_mut().filter(|_| self.uncut.len() < BATCH_BYTES) {
            match source.try_next().await? {
                Some(data) => {
                    self.size += data.len() as u64;
                    self.hash.update(&data);
                    self.uncut.extend_from_slice(&data);
                }
                None => self.source = None,
            }
        }
        let data = Bytes::from(std::mem::take(&mut self.uncut));
        // A cut is sure only if a whole piece of the largest size could follow it.
        let unsure_from = if self.source.is_some() { data.len() - LARGEST_BYTES } else { data.len() };
        let mut pieces = Vec::new();
        let mut end = 0;
        while end < unsure_from {
            let cut = FastCDC::new(&data[end..], SMALLEST_BYTES, USUAL_BYTES, LARGEST_BYTES).next();
            let piece = data.slice(end..cut.map_or(data.len(), |cut| end + cut.length));
            end += piece.len();
            pieces.push(Piece { hash: hex::encode(Sha256::digest(&piece)), data: piece });
            // A piece takes about a millisecond, and other calls must not wait for a whole batch.
            tokio::task::yield_now().await;
        }
        self.uncut = data[end..].to_vec();
        Ok(Some(pieces).filter(|pieces| !pieces.is_empty()))
    }

    /// The SHA-256 of all that has been read, in hexadecimal.
    pub(crate) fn sha256(&self) -> String {
        hex::encode(self.hash.clone().finalize())
    }
}

#[cfg(test)]
mod tests {
    use futures_util::{StreamExt, stream};

    use super::*;

    async fn hashes(data: &[u8], arrives_in: usize) -> Vec<String> {
        let source =
            stream::iter(data.chunks(arrives_in).map(|piece| Ok::<_, ()>(Bytes::copy_from_slice(piece))));
        let mut splitter = Splitter::new(source.boxed());
        let mut pieces = Vec::new();
        while let Some(batch) = splitter.next_batch().await.unwrap() {
            pieces.extend(batch);
        }
        assert!(pieces.iter().map(|piece| &piece.data[..]).collect::<Vec<_>>().concat() == data);
        pieces.into_iter().map(|piece| piece.hash).collect()
    }

    #[tokio::test]
    async fn the_cuts_follow_the_content_and_not_how_it_arrives() {
        let mut data: Vec<u8> =
            (0..500_000_u32).flat_map(|number| Sha256::digest(number.to_le_bytes())).collect();
        let before = hashes(&data, 4 << 20).await;
        assert_eq!(hashes(&data, 7777).await, before);
        data.splice(1000..1000, *b"a few more bytes");
        let after = hashes(&data, 1 << 18).await;
        assert!(before.len() > 15);
        assert_eq!(after.iter().filter(|hash| !before.contains(hash)).count(), 1);
        assert_eq!(hashes(b"", 1).await, [""; 0]);
    }
}

//! A stream stored as chunks, each of which is a compressed piece in a file of its own.
//!
//! A chunk's name is its piece's hash and a random ending. So a file has one writer, and a name that has been
//! deleted is never used again. Which chunks may be shared is up to the caller.

use std::{collections::HashMap, io};

use berth_proto::limits::CHUNK_BYTES;
use bytes::Bytes;
use futures_util::{
    StreamExt, TryStreamExt,
    future::join_all,
    stream::{self, BoxStream},
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio::task::spawn_blocking;

use super::{Piece, Splitter, Storage, damage, splitter::LARGEST_BYTES};

pub(crate) const FOLDER: &str = "chunks";
const HASH_DIGITS: usize = 64;
const READS_AT_ONCE: usize = 3;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Chunk {
    pub(crate) name: String,
    /// The size of its piece.
    pub(crate) bytes: u64,
    /// The size of its file.
    pub(crate) stored_bytes: u64,
}

impl Chunk {
    pub(crate) fn hash(&self) -> &str {
        &self.name[..HASH_DIGITS]
    }
}

pub(crate) fn path_of(name: &str) -> String {
    format!("{FOLDER}/{name}")
}

/// A chunk that could not be read.
pub(crate) struct Unreadable {
    pub(crate) name: String,
    pub(crate) cause: io::Error,
}

/// Makes a new chunk of each piece, and returns it with its file's content.
pub(crate) async fn compress(pieces: Vec<Piece>) -> io::Result<Vec<(Chunk, Bytes)>> {
    let compress = |Piece { hash, data }| {
        let content = zstd::bulk::compress(&data, 1)?;
        let name = format!("{hash}{:.12}", crate::new_id());
        Ok((Chunk { name, bytes: data.len() as u64, stored_bytes: content.len() as u64 }, content.into()))
    };
    spawn_blocking(move || pieces.into_iter().map(compress).collect()).await?
}

impl Storage {
    /// Writes the files side by side. Even after a failure, none is still being written when this returns.
    pub(crate) async fn put_chunks(&self, chunks: Vec<(Chunk, Bytes)>) -> io::Result<()> {
        let puts = chunks
            .into_iter()
            .map(|(chunk, content)| async move { self.put(&path_of(&chunk.name), content).await });
        join_all(puts).await.into_iter().collect()
    }

    /// Stores a whole stream, and returns its chunks in order and the room that the new ones take. `known` has the
    /// chunks to share by their hashes, and gets the new ones.
    pub(crate) async fn put_stream<E: From<io::Error>>(
        &self,
        splitter: &mut Splitter<'_, E>,
        known: &mut HashMap<String, Chunk>,
    ) -> Result<(Vec<Chunk>, u64), E> {
        let (mut chunks, mut added_bytes) = (Vec::new(), 0);
        while let Some(pieces) = splitter.next_batch().await? {
            let hashes: Vec<String> = pieces.iter().map(|piece| piece.hash.clone()).collect();
            let new = compress(unknown(pieces, known)).await?;
            let added: Vec<Chunk> = new.iter().map(|(chunk, _)| chunk.clone()).collect();
            self.put_chunks(new).await?;
            added_bytes += added.iter().map(|chunk| chunk.stored_bytes).sum::<u64>();
            known.extend(added.into_iter().map(|chunk| (chunk.hash().into(), chunk)));
            chunks.extend(hashes.iter().map(|hash| known[hash].clone()));
        }
        Ok((chunks, added_bytes))
    }

    /// Reads a chunk's file, and checks it. Returns the file's content and the piece.
    pub(crate) async fn get_chunk(&self, chunk: Chunk) -> Result<(Bytes, Bytes), Unreadable> {
        let name = chunk.name.clone();
        let path = path_of(&name);
        let read = async {
            let content = match self.get(&path).await {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                    return Err(io::Error::new(cause.kind(), format!("the file {path} is missing")));
                }
                content => content?,
            };
            let check = move || {
                let piece = zstd::bulk::decompress(&content, chunk.bytes as usize)
                    .map_err(|cause| damage(&path, cause))?;
                if hex::encode(Sha256::digest(&piece)) != chunk.hash() {
                    return Err(damage(&path, "its checksum is wrong"));
                }
                Ok((content.into(), piece.into()))
            };
            spawn_blocking(check).await?
        };
        read.await.map_err(|cause| Unreadable { name, cause })
    }

    /// Streams the pieces of `chunks` from `offset` on. Each is checked before any of it is handed out.
    pub(crate) fn read_chunks(
        &self,
        mut chunks: Vec<Chunk>,
        offset: u64,
    ) -> BoxStream<'static, Result<Bytes, Unreadable>> {
        let (mut passed, mut skip) = (0, offset);
        while let Some(chunk) = chunks.get(passed).filter(|chunk| chunk.bytes <= skip) {
            skip -= chunk.bytes;
            passed += 1;
        }
        chunks.drain(..passed);
        let storage = self.clone();
        let read = move |chunk| {
            let (storage, skip) = (storage.clone(), std::mem::take(&mut skip) as usize);
            async move { storage.get_chunk(chunk).await.map(|(_, piece)| piece.slice(skip.min(piece.len())..)) }
        };
        let pieces = stream::iter(chunks).map(read).buffered(READS_AT_ONCE);
        pieces.map_ok(|piece| stream::iter(in_messages(&piece)).map(Ok)).try_flatten().boxed()
    }

    /// Reads a list of chunks that [`Self::put_json`] wrote.
    pub(crate) async fn get_manifest(&self, name: &str) -> io::Result<Vec<Chunk>> {
        let chunks: Vec<Chunk> = self.get_json(name).await?;
        let is_sound = |chunk: &Chunk| {
            chunk.name.len() > HASH_DIGITS
                && chunk.name.bytes().all(|byte| byte.is_ascii_hexdigit())
                && chunk.bytes <= LARGEST_BYTES as u64
        };
        if chunks.iter().all(is_sound) {
            Ok(chunks)
        } else {
            Err(damage(name, "it lists something that is no chunk"))
        }
    }
}

/// Leaves one of each piece that is not in `known`.
pub(crate) fn unknown(mut pieces: Vec<Piece>, known: &HashMap<String, Chunk>) -> Vec<Piece> {
    pieces.retain(|piece| !known.contains_key(&piece.hash));
    pieces.sort_by(|a, b| a.hash.cmp(&b.hash));
    pieces.dedup_by(|a, b| a.hash == b.hash);
    pieces
}

/// Cuts data into parts that each fit in a message.
pub(crate) fn in_messages(data: &Bytes) -> Vec<Bytes> {
    data.chunks(CHUNK_BYTES).map(|part| data.slice_ref(part)).collect()
}

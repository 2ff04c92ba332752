//! Where snapshots and backups are kept: a folder, or a bucket of S3-compatible storage.

mod backend;
#[cfg(feature = "s3")]
mod bucket;
pub(crate) mod chunks;
mod folder;
mod splitter;

use std::{
    io::{self, Read},
    ops::Deref,
    path::PathBuf,
    sync::Arc,
};

use bytes::Bytes;
use futures_util::TryStreamExt;
use serde::{Serialize, de::DeserializeOwned};

pub(crate) use self::splitter::{BATCH_BYTES, Piece, Splitter};
use self::{backend::Backend, folder::Folder};
use crate::config::SnapshotLocation;

/// No list that Berth writes is larger than this, so a damaged one cannot use up the memory.
const LARGEST_LIST: u64 = 1 << 30;

/// Clones share their connections.
#[derive(Clone)]
pub(crate) struct Storage(Arc<dyn Backend>);

impl Deref for Storage {
    type Target = dyn Backend;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl Storage {
    /// The folder is made when the first file is written.
    pub(crate) fn folder(path: PathBuf) -> Self {
        Self(Arc::new(Folder(path)))
    }

    pub(crate) fn at(location: &SnapshotLocation) -> io::Result<Self> {
        match location {
            SnapshotLocation::Folder(path) => Ok(Self::folder(path.clone())),
            #[cfg(feature = "s3")]
            SnapshotLocation::Bucket { name, prefix } => {
                Ok(Self(Arc::new(bucket::Bucket::new(name, prefix)?)))
            }
            #[cfg(not(feature = "s3"))]
            SnapshotLocation::Bucket { .. } => Err(io::Error::other(crate::missing_feature("s3"))),
        }
    }

    /// Makes the folder if it is missing, and checks that it can be read.
    pub(crate) async fn prepare(&self) -> io::Result<()> {
        self.local_folder().into_iter().try_for_each(folder::make_folder)?;
        self.check().await
    }

    pub(crate) async fn get(&self, name: &str) -> io::Result<Vec<u8>> {
        let pieces: Vec<Bytes> = self.open(name).await?.try_collect().await?;
        Ok(pieces.concat())
    }

    /// Removes a file, and succeeds if there is none.
    pub(crate) async fn remove(&self, name: &str) -> io::Result<()> {
        match self.delete(name).await {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    /// Writes a value as compressed JSON with a checksum, and returns the file's size.
    pub(crate) async fn put_json(&self, name: &str, value: &impl Serialize) -> io::Result<u64> {
        let mut encoder = zstd::Encoder::new(Vec::new(), 1)?;
        encoder.include_checksum(true)?;
        serde_json::to_writer(io::BufWriter::new(&mut encoder), value)?;
        let content = encoder.finish()?;
        let size = content.len() as u64;
        self.put(name, content.into()).await.map(|()| size)
    }

    /// Reads what [`Self::put_json`] wrote. Damage is an error of the kind `InvalidData`.
    pub(crate) async fn get_json<T: DeserializeOwned>(&self, name: &str) -> io::Result<T> {
        let content = self.get(name).await?;
        let text = io::BufReader::new(zstd::Decoder::new(&content[..])?.take(LARGEST_LIST));
        serde_json::from_reader(text).map_err(|cause| damage(name, cause))
    }
}

pub(crate) fn damage(name: &str, cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the file {name} is cut short or changed: {cause}"))
}

/// Whether an error is about the file, and not about reaching it.
pub(crate) fn is_damage(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::InvalidData)
}

//! What a place for the files of snapshots must be able to do.

use std::{io, path::Path};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;

pub(super) type Content = BoxStream<'static, io::Result<Bytes>>;

#[async_trait]
pub(super) trait Backend: Send + Sync {
    /// Finds wrong credentials or a missing bucket before a user does.
    async fn check(&self) -> io::Result<()>;

    /// How much writing one file holds in memory.
    fn buffer_bytes(&self) -> usize;

    /// The folder, if the files are on a disk of this machine.
    fn local_folder(&self) -> Option<&Path> {
        None
    }

    async fn create(&self, name: &str) -> io::Result<Box<dyn Draft>>;

    /// The size of the whole file, and its bytes from `offset` on.
    async fn open(&self, name: &str, offset: u64) -> io::Result<(u64, Content)>;

    async fn remove(&self, name: &str) -> io::Result<()>;

    async fn names(&self) -> io::Result<Vec<String>>;
}

/// A file that is being written.
#[async_trait]
pub(super) trait Draft: Send {
    async fn write(&mut self, data: Bytes) -> io::Result<()>;

    /// Returns once the file would outlive a power loss.
    async fn finish(self: Box<Self>) -> io::Result<()>;
}

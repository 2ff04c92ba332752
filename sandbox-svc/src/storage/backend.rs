//! What a place for files must be able to do. A name has at most one slash, after the name of a subfolder.

use std::{io, path::Path};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;

pub(crate) type Content = BoxStream<'static, io::Result<Bytes>>;

#[async_trait]
pub(crate) trait Backend: Send + Sync {
    /// Finds wrong credentials or a missing bucket before a user does.
    async fn check(&self) -> io::Result<()>;

    /// The folder, if the files are on a disk of this machine.
    fn local_folder(&self) -> Option<&Path> {
        None
    }

    /// Writes a file, and returns once it would outlive a power loss. A crash can leave a part of it.
    async fn put(&self, name: &str, content: Bytes) -> io::Result<()>;

    async fn open(&self, name: &str) -> io::Result<Content>;

    async fn size(&self, name: &str) -> io::Result<u64>;

    async fn delete(&self, name: &str) -> io::Result<()>;

    /// Lists the files directly in a subfolder, or at the top for `""`, by their names there and with their sizes.
    async fn list(&self, subfolder: &str) -> io::Result<Vec<(String, u64)>>;
}

//! Snapshots in a folder.

use std::{
    io::{self, SeekFrom},
    path::{Path, PathBuf},
};

use async_trait::async_trait;
use berth_proto::limits::CHUNK_BYTES;
use bytes::Bytes;
use futures_util::StreamExt;
use tokio::{
    fs::File,
    io::{AsyncSeekExt, AsyncWriteExt},
};
use tokio_util::io::ReaderStream;

use super::backend::{Backend, Content, Draft};

pub(super) struct Folder(PathBuf);

impl Folder {
    pub(super) fn create(path: PathBuf) -> io::Result<Self> {
        std::fs::create_dir_all(&path)?;
        Ok(Self(path))
    }
}

#[async_trait]
impl Backend for Folder {
    async fn check(&self) -> io::Result<()> {
        tokio::fs::read_dir(&self.0).await.map(drop)
    }

    fn buffer_bytes(&self) -> usize {
        0
    }

    fn local_folder(&self) -> Option<&Path> {
        Some(&self.0)
    }

    async fn create(&self, name: &str) -> io::Result<Box<dyn Draft>> {
        let path = self.0.join(name);
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path).await?;
        Ok(Box::new(NewFile { file, folder: self.0.clone() }))
    }

    async fn open(&self, name: &str, offset: u64) -> io::Result<(u64, Content)> {
        let mut file = File::open(self.0.join(name)).await?;
        file.seek(SeekFrom::Start(offset)).await?;
        let size = file.metadata().await?.len();
        Ok((size, ReaderStream::with_capacity(file, CHUNK_BYTES).boxed()))
    }

    async fn remove(&self, name: &str) -> io::Result<()> {
        tokio::fs::remove_file(self.0.join(name)).await
    }

    async fn names(&self) -> io::Result<Vec<String>> {
        std::fs::read_dir(&self.0)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
    }
}

struct NewFile {
    file: File,
    folder: PathBuf,
}

#[async_trait]
impl Draft for NewFile {
    async fn write(&mut self, data: Bytes) -> io::Result<()> {
        self.file.write_all(&data).await
    }

    async fn finish(mut self: Box<Self>) -> io::Result<()> {
        self.file.flush().await?;
        self.file.sync_all().await?;
        // The file's name is durable only once its folder has been synced too.
        File::open(&self.folder).await?.sync_all().await
    }
}

//! Files in a folder.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use async_trait::async_trait;
use berth_proto::limits::CHUNK_BYTES;
use bytes::Bytes;
use futures_util::StreamExt;
use tokio::task::spawn_blocking;
use tokio_util::io::ReaderStream;

use super::backend::{Backend, Content};

pub(super) struct Folder(pub(super) PathBuf);

/// Makes a folder for its owner alone, unless it exists.
pub(super) fn make_folder(path: &Path) -> io::Result<()> {
    if !path.is_dir() {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        File::open(path.join(".."))?.sync_all()?;
    }
    Ok(())
}

#[async_trait]
impl Backend for Folder {
    async fn check(&self) -> io::Result<()> {
        tokio::fs::read_dir(&self.0).await.map(drop)
    }

    fn local_folder(&self) -> Option<&Path> {
        Some(&self.0)
    }

    async fn put(&self, name: &str, content: Bytes) -> io::Result<()> {
        let path = self.0.join(name);
        let write = move || {
            let folder = path.parent().unwrap_or(&path);
            make_folder(folder)?;
            let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&path)?;
            file.write_all(&content)?;
            file.sync_all()?;
            // The file's name is durable only once its folder has been synced too.
            File::open(folder)?.sync_all()
        };
        spawn_blocking(write).await?
    }

    async fn open(&self, name: &str) -> io::Result<Content> {
        let file = tokio::fs::File::open(self.0.join(name)).await?;
        Ok(ReaderStream::with_capacity(file, CHUNK_BYTES).boxed())
    }

    async fn size(&self, name: &str) -> io::Result<u64> {
        Ok(tokio::fs::metadata(self.0.join(name)).await?.len())
    }

    async fn delete(&self, name: &str) -> io::Result<()> {
        tokio::fs::remove_file(self.0.join(name)).await
    }

    async fn list(&self, subfolder: &str) -> io::Result<Vec<(String, u64)>> {
        let folder = self.0.join(subfolder);
        let list = move || {
            let mut files = Vec::new();
            if folder.try_exists()? {
                for entry in fs::read_dir(folder)? {
                    let entry = entry?;
                    // A file may have been deleted since the folder was read.
                    let size = entry.metadata().ok().filter(fs::Metadata::is_file).map(|file| file.len());
                    files.extend(size.map(|size| (entry.file_name().to_string_lossy().into(), size)));
                }
            }
            Ok(files)
        };
        spawn_blocking(list).await?
    }
}

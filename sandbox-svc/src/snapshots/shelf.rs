//! Where the files of snapshots are: a folder, or a bucket of S3-compatible storage.

use std::{
    fs,
    io::{self, SeekFrom},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use berth_proto::{error, limits::CHUNK_BYTES, v1::Reason};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use object_store::{
    ClientOptions, GetOptions, GetRange, ObjectStore, ObjectStoreExt, RetryConfig, aws::AmazonS3Builder,
    buffered::BufWriter, prefix::PrefixStore,
};
use tokio::io::{AsyncSeekExt, AsyncWriteExt};
use tokio_util::io::ReaderStream;
use tonic::Status;

use super::{DESCRIPTION, TAR};
use crate::{Error, config::Place};

/// S3 takes 10,000 parts, so this allows 156 GiB. One is filled while the one before is sent.
const PART_BYTES: usize = 16 << 20;
const BUCKET_PATIENCE: Duration = Duration::from_secs(60);
/// Holds the name of the instance whose snapshots these are.
const OWNER_FILE: &str = "instance";

pub(crate) enum Shelf {
    Folder(PathBuf),
    Bucket(Arc<dyn ObjectStore>),
}

/// A file being written. In a bucket nothing shows until it is finished.
pub(super) enum Draft {
    File(tokio::fs::File, PathBuf),
    Object(Option<Box<BufWriter>>),
}

impl Shelf {
    pub(crate) fn folder(path: PathBuf) -> Result<Self, Error> {
        fs::create_dir_all(&path).map_err(unwritable)?;
        Ok(Self::Folder(path))
    }

    /// A bucket's endpoint and credentials come from the `AWS_` variables.
    pub(crate) fn at(place: &Place) -> Result<Self, Error> {
        let (bucket, prefix) = match place {
            Place::Folder(path) => return Self::folder(path.clone()),
            Place::Bucket { name, prefix } => (name, prefix),
        };
        // A download lasts as long as its reader takes.
        let client = ClientOptions::new().with_timeout_disabled().with_read_timeout(BUCKET_PATIENCE);
        // Objects are deleted one at a time anyway, and not every store has `DeleteObjects`.
        let builder = AmazonS3Builder::new().with_client_options(client).with_disable_bulk_delete(true);
        let variables = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let settings = variables.filter(|(name, _)| name.starts_with("AWS_"));
        let builder =
            settings.fold(builder, |builder, (name, value)| match name.to_ascii_lowercase().parse() {
                Ok(key) => builder.with_config(key, value),
                Err(_) => builder,
            });
        let retry = RetryConfig { max_retries: 5, ..RetryConfig::default() };
        let store = builder
            .with_bucket_name(bucket)
            .with_retry(retry)
            .build()
            .map_err(|cause| unwritable(cause.into()))?;
        Ok(Self::Bucket(Arc::new(PrefixStore::new(store, prefix.as_str()))))
    }

    /// Finds wrong credentials or a missing bucket before a user does.
    pub(crate) async fn check(&self) -> Result<(), Status> {
        let Self::Bucket(bucket) = self else { return Ok(()) };
        bucket.list(None).try_next().await.map(drop).map_err(|cause| unwritable(cause.into()))
    }

    /// Fails if the snapshots here are another instance's. A service with a copy of that instance's
    /// database would delete them, and `berth recover` would adopt them.
    pub(crate) async fn claim(&self, instance: &str) -> Result<(), Error> {
        let owner = match self.read_small(OWNER_FILE).await {
            Ok(owner) => owner,
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Vec::new(),
            Err(cause) => return Err(unwritable(cause).into()),
        };
        if owner.is_empty() {
            // A full disk must not keep the service from starting, and the next start tries again.
            let _ = self.write_small(OWNER_FILE, instance.to_owned().into()).await;
        } else if owner != instance.as_bytes() {
            return Err(Error(format!(
                "the place that `snapshots` names belongs to the instance {:?}, and two instances would delete each \
                 other's snapshots; give this service a folder or prefix of its own, or, if that instance no longer \
                 uses this one, delete the file `{OWNER_FILE}` in it",
                String::from_utf8_lossy(&owner)
            )));
        }
        Ok(())
    }

    pub(super) async fn read_small(&self, name: &str) -> io::Result<Vec<u8>> {
        let (_, content) = self.open(name, 0).await?;
        let pieces: Vec<Bytes> = content.try_collect().await?;
        Ok(pieces.concat())
    }

    pub(super) async fn write_small(&self, name: &str, content: Bytes) -> io::Result<()> {
        let mut file = self.create(name).await?;
        file.write(content).await?;
        file.finish().await
    }

    /// How much writing one file holds in memory.
    pub(crate) fn buffer_bytes(&self) -> usize {
        if matches!(self, Self::Folder(_)) { 0 } else { 2 * PART_BYTES }
    }

    pub(super) async fn create(&self, name: &str) -> io::Result<Draft> {
        Ok(match self {
            Self::Folder(folder) => {
                let mut options = tokio::fs::File::options();
                let file = options
                    .write(true)
                    .create(true)
                    .truncate(true)
                    .mode(0o600)
                    .open(folder.join(name))
                    .await?;
                Draft::File(file, folder.clone())
            }
            Self::Bucket(bucket) => {
                let writer =
                    BufWriter::with_capacity(bucket.clone(), name.into(), PART_BYTES).with_max_concurrency(1);
                Draft::Object(Some(Box::new(writer)))
            }
        })
    }

    /// The size of the whole file, and its bytes from `offset`.
    pub(super) async fn open(
        &self,
        name: &str,
        offset: u64,
    ) -> io::Result<(u64, BoxStream<'static, io::Result<Bytes>>)> {
        match self {
            Self::Folder(folder) => {
                let mut file = tokio::fs::File::open(folder.join(name)).await?;
                file.seek(SeekFrom::Start(offset)).await?;
                Ok((file.metadata().await?.len(), ReaderStream::with_capacity(file, CHUNK_BYTES).boxed()))
            }
            Self::Bucket(bucket) => {
                let size = bucket.head(&name.into()).await?.size;
                if offset >= size {
                    return Ok((size, stream::empty().boxed()));
                }
                let options = GetOptions { range: Some(GetRange::Offset(offset)), ..Default::default() };
                let pieces =
                    bucket.get_opts(&name.into(), options).await?.into_stream().map_ok(|mut data| {
                        let next = move || {
                            (!data.is_empty()).then(|| Ok(data.split_to(data.len().min(CHUNK_BYTES))))
                        };
                        stream::iter(std::iter::from_fn(next))
                    });
                Ok((size, pieces.map_err(io::Error::from).try_flatten().boxed()))
            }
        }
    }

    /// It is no failure if there is none.
    pub(super) async fn remove(&self, name: &str) -> io::Result<()> {
        let removed = match self {
            Self::Folder(folder) => tokio::fs::remove_file(folder.join(name)).await,
            Self::Bucket(bucket) => bucket.delete(&name.into()).await.map_err(Into::into),
        };
        removed.or_else(|cause| if cause.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(cause) })
    }

    pub(super) async fn names(&self) -> io::Result<Vec<String>> {
        match self {
            Self::Folder(folder) => {
                fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
            }
            Self::Bucket(bucket) => {
                Ok(bucket.list(None).map_ok(|object| object.location.into()).try_collect().await?)
            }
        }
    }

    /// Copies both files of one snapshot, unless they are here. The description is written last.
    pub(crate) async fn copy_from(&self, source: &Self, id: &str) -> Result<(), Status> {
        if self.open(&format!("{id}.{DESCRIPTION}"), 0).await.is_ok_and(|(size, _)| size > 0) {
            return Ok(());
        }
        for name in [TAR, DESCRIPTION].map(|kind| format!("{id}.{kind}")) {
            let (_, mut content) = source.open(&name, 0).await.map_err(super::unreadable(id))?;
            let mut draft = self.create(&name).await.map_err(unwritable)?;
            while let Some(data) = content.try_next().await.map_err(super::unreadable(id))? {
                draft.write(data).await.map_err(unwritable)?;
            }
            draft.finish().await.map_err(unwritable)?;
        }
        Ok(())
    }
}

impl Draft {
    pub(super) async fn write(&mut self, data: Bytes) -> io::Result<()> {
        match self {
            Self::File(file, _) => file.write_all(&data).await,
            Self::Object(Some(writer)) => Ok(writer.put(data).await?),
            Self::Object(None) => Ok(()),
        }
    }

    /// Returns once it would outlive a power loss.
    pub(super) async fn finish(mut self) -> io::Result<()> {
        match &mut self {
            Self::File(file, folder) => {
                file.flush().await.and(file.sync_all().await)?;
                tokio::fs::File::open(folder).await?.sync_all().await
            }
            Self::Object(writer) => match writer.take() {
                Some(mut writer) => writer.shutdown().await,
                None => Ok(()),
            },
        }
    }
}

impl Drop for Draft {
    /// A bucket keeps the parts of an upload, and charges for them, until it is aborted.
    fn drop(&mut self) {
        if let Self::Object(writer) = self
            && let Some(mut writer) = writer.take()
        {
            tokio::spawn(async move { writer.abort().await });
        }
    }
}

pub(super) fn unwritable(cause: io::Error) -> Status {
    if crate::reserve::is_for_want_of_room(&cause) {
        return crate::reserve::full("the disk of the service's snapshots is full");
    }
    let remedy = "check the disk that holds them, or their bucket and the AWS_ variables";
    error(Reason::Internal, format!("cannot store snapshots ({cause}); {remedy}"))
}

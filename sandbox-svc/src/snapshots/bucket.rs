//! Snapshots in a bucket of S3-compatible storage.

use std::{io, sync::Arc, time::Duration};

use async_trait::async_trait;
use berth_proto::limits::CHUNK_BYTES;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::{
    ClientOptions, GetOptions, GetRange, ObjectStore, ObjectStoreExt, RetryConfig, aws::AmazonS3Builder,
    buffered::BufWriter, prefix::PrefixStore,
};
use tokio::io::AsyncWriteExt;

use super::backend::{Backend, Content, Draft};

/// S3 takes up to 10,000 parts, so parts of this size allow 156 GiB. One part is filled while the one
/// before it is sent.
const PART_BYTES: usize = 16 << 20;
const READ_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Bucket(Arc<dyn ObjectStore>);

impl Bucket {
    /// The endpoint and the credentials come from the `AWS_` variables.
    pub(super) fn new(name: &str, prefix: &str) -> io::Result<Self> {
        // A download lasts as long as its reader takes, so only each read has a time limit.
        let client = ClientOptions::new().with_timeout_disabled().with_read_timeout(READ_TIMEOUT);
        // Objects are deleted one at a time anyway, and not every store has `DeleteObjects`.
        let mut builder = AmazonS3Builder::new().with_client_options(client).with_disable_bulk_delete(true);
        for (variable, value) in std::env::vars_os() {
            let (Some(variable), Some(value)) = (variable.to_str(), value.to_str()) else { continue };
            if variable.starts_with("AWS_")
                && let Ok(key) = variable.to_ascii_lowercase().parse()
            {
                builder = builder.with_config(key, value);
            }
        }
        let retry = RetryConfig { max_retries: 5, ..RetryConfig::default() };
        let store = builder.with_bucket_name(name).with_retry(retry).build()?;
        Ok(Self(Arc::new(PrefixStore::new(store, prefix))))
    }
}

#[async_trait]
impl Backend for Bucket {
    async fn check(&self) -> io::Result<()> {
        self.0.list(None).try_next().await?;
        Ok(())
    }

    fn buffer_bytes(&self) -> usize {
        2 * PART_BYTES
    }

    async fn create(&self, name: &str) -> io::Result<Box<dyn Draft>> {
        let writer =
            BufWriter::with_capacity(self.0.clone(), name.into(), PART_BYTES).with_max_concurrency(1);
        Ok(Box::new(Upload(Some(writer))))
    }

    async fn open(&self, name: &str, offset: u64) -> io::Result<(u64, Content)> {
        let size = self.0.head(&name.into()).await?.size;
        if offset >= size {
            return Ok((size, stream::empty().boxed()));
        }
        let options = GetOptions { range: Some(GetRange::Offset(offset)), ..Default::default() };
        let pieces = self.0.get_opts(&name.into(), options).await?.into_stream().map_err(io::Error::from);
        let chunks = pieces.map_ok(|piece| stream::iter(split(&piece)).map(Ok)).try_flatten();
        Ok((size, chunks.boxed()))
    }

    async fn remove(&self, name: &str) -> io::Result<()> {
        Ok(self.0.delete(&name.into()).await?)
    }

    async fn names(&self) -> io::Result<Vec<String>> {
        Ok(self.0.list(None).map_ok(|object| object.location.into()).try_collect().await?)
    }
}

fn split(piece: &Bytes) -> Vec<Bytes> {
    piece.chunks(CHUNK_BYTES).map(|chunk| piece.slice_ref(chunk)).collect()
}

/// Nothing shows in the bucket until the upload is finished. The writer is `None` from then on.
struct Upload(Option<BufWriter>);

#[async_trait]
impl Draft for Upload {
    async fn write(&mut self, data: Bytes) -> io::Result<()> {
        let Some(writer) = &mut self.0 else { return Ok(()) };
        Ok(writer.put(data).await?)
    }

    async fn finish(mut self: Box<Self>) -> io::Result<()> {
        let Some(mut writer) = self.0.take() else { return Ok(()) };
        writer.shutdown().await
    }
}

impl Drop for Upload {
    /// A bucket keeps the parts of an upload, and charges for them, until the upload is aborted.
    fn drop(&mut self) {
        if let Some(mut writer) = self.0.take() {
            tokio::spawn(async move { writer.abort().await });
        }
    }
}

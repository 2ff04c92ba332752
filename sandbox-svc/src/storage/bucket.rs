//! Files in a bucket of S3-compatible storage.

use std::{io, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::{
    ClientOptions, ObjectStore, ObjectStoreExt, RetryConfig, aws::AmazonS3Builder, prefix::PrefixStore,
};

use super::{
    backend::{Backend, Content},
    chunks::in_messages,
};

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

    async fn put(&self, name: &str, content: Bytes) -> io::Result<()> {
        self.0.put(&name.into(), content.into()).await?;
        Ok(())
    }

    async fn open(&self, name: &str) -> io::Result<Content> {
        let pieces = self.0.get(&name.into()).await?.into_stream().map_err(io::Error::from);
        Ok(pieces.map_ok(|piece| stream::iter(in_messages(&piece)).map(Ok)).try_flatten().boxed())
    }

    async fn size(&self, name: &str) -> io::Result<u64> {
        Ok(self.0.head(&name.into()).await?.size)
    }

    async fn delete(&self, name: &str) -> io::Result<()> {
        Ok(self.0.delete(&name.into()).await?)
    }

    async fn list(&self, subfolder: &str) -> io::Result<Vec<(String, u64)>> {
        let objects = self.0.list_with_delimiter(Some(&subfolder.into())).await?.objects;
        Ok(objects
            .iter()
            .map(|object| (object.location.filename().unwrap_or_default().into(), object.size))
            .collect())
    }
}

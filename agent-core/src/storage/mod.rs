//! Where threads and the store are kept.

#[cfg(feature = "database")]
mod copy;
#[cfg(feature = "database")]
mod database;
#[cfg(feature = "database")]
mod index;
mod memory;
#[cfg(feature = "database")]
mod namespaces;
#[cfg(feature = "database")]
mod postgres;
#[cfg(feature = "database")]
mod queries;
#[cfg(feature = "database")]
mod reserve;
mod semantic;
#[cfg(feature = "database")]
pub(crate) mod session;
#[cfg(feature = "database")]
mod sqlite;
#[cfg(feature = "database")]
mod vectors;

use std::time::SystemTime;

use async_trait::async_trait;
use bytes::Bytes;

#[cfg(feature = "database")]
pub use self::database::Database;
#[cfg(feature = "database")]
pub(crate) use self::{
    database::{in_transaction, on_pool},
    index::IndexModel,
    queries::{GROW, micros, time},
};
pub use self::{
    memory::InMemory,
    semantic::{Embedder, SearchHit, SearchResults},
};
use crate::{Error, ErrorKind, Result};

/// Values that outlive a thread, by namespace and key. No namespace sees another's, even one that
/// it is the start of.
#[async_trait]
pub trait Store: Send + Sync {
    /// The value of a key.
    async fn get(&self, namespace: &[String], key: &str) -> Result<Option<Bytes>>;

    /// Makes or replaces a value.
    async fn put(&self, namespace: &[String], key: &str, value: Bytes) -> Result<()>;

    /// Replaces a value only if it still is `old`, and says whether it did.
    async fn swap(&self, namespace: &[String], key: &str, old: &[u8], new: Bytes) -> Result<bool>;

    /// Removes a value, if there is one.
    async fn remove(&self, namespace: &[String], key: &str) -> Result<()>;

    /// The keys that start with `prefix`, sorted by their bytes.
    async fn list(&self, namespace: &[String], prefix: &str) -> Result<Vec<StoreItem>>;

    /// The `limit` values whose text is closest in meaning to `query`. A store that leaves this out has all of
    /// the namespace embedded at each search. A [`Database`] keeps an index.
    async fn search(
        &self,
        namespace: &[String],
        query: &str,
        limit: usize,
        embedder: &dyn Embedder,
    ) -> Result<SearchResults> {
        semantic::search_without_index(self, namespace, query, limit, embedder).await
    }
}

/// A value in a list.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoreItem {
    /// Its key.
    pub key: String,
    /// Its length in bytes.
    pub size: u64,
    /// When it last changed, if that is known.
    pub modified: Option<SystemTime>,
}

impl StoreItem {
    /// An item with these fields.
    pub fn new(key: impl Into<String>, size: u64, modified: Option<SystemTime>) -> Self {
        Self { key: key.into(), size, modified }
    }
}

fn conflict(id: &str) -> Error {
    let message = format!("the thread {id:?} was changed or deleted by another run; open it again");
    Error::new(ErrorKind::Conflict, message)
}

//! Where threads and the store are kept.

#[cfg(feature = "database")]
mod copy;
#[cfg(feature = "database")]
mod database;
mod memory;
#[cfg(feature = "database")]
mod namespaces;
#[cfg(feature = "database")]
mod postgres;
#[cfg(feature = "database")]
mod queries;
#[cfg(feature = "database")]
mod reserve;
#[cfg(feature = "database")]
pub(crate) mod session;
#[cfg(feature = "database")]
mod sqlite;

use std::time::SystemTime;

use async_trait::async_trait;
use bytes::Bytes;

#[cfg(feature = "database")]
pub use self::database::Database;
pub use self::memory::InMemory;
#[cfg(feature = "database")]
pub(crate) use self::{
    database::{in_transaction, on_pool},
    queries::{GROW, micros, time},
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

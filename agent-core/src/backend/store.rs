//! The store backend.

use std::sync::Arc;

use super::{
    BackendError, BackendErrorKind, Bytes, Result,
    flat::{Flat, Table, flat_files},
};
use crate::{Context, Error, Store, StoreItem};

type Namespace = dyn Fn(&Context) -> Option<Vec<String>> + Send + Sync;

/// Files in a [`Store`], which every thread with the same namespace shares.
#[derive(Clone)]
pub struct StoreFiles {
    store: Arc<dyn Store>,
    namespace: Arc<Namespace>,
}

impl StoreFiles {
    /// `namespace` picks the files of a run, usually by the user in its context. If it finds none,
    /// the run fails: there is no shared namespace to fall back on. Give each route its own.
    pub fn new(
        store: impl Store + 'static,
        namespace: impl Fn(&Context) -> Option<Vec<String>> + Send + Sync + 'static,
    ) -> Self {
        Self { store: Arc::new(store), namespace: Arc::new(namespace) }
    }

    fn flat(&self, context: &Context) -> Result<Flat<Scoped<'_>>> {
        let missing =
            "this run has no namespace in the store; add the value that names its user to the context";
        let namespace = (self.namespace)(context)
            .ok_or_else(|| BackendError::new(BackendErrorKind::Unavailable, missing))?;
        Ok(Flat(Scoped(&*self.store, namespace)))
    }
}

flat_files!(StoreFiles);

struct Scoped<'a>(&'a dyn Store, Vec<String>);

impl Table for Scoped<'_> {
    async fn get(&self, path: &str) -> Result<Option<Bytes>> {
        self.0.get(&self.1, path).await.map_err(unavailable)
    }

    async fn put(&self, path: &str, content: Bytes) -> Result<()> {
        self.0.put(&self.1, path, content).await.map_err(unavailable)
    }

    async fn swap(&self, path: &str, old: &[u8], new: Bytes) -> Result<bool> {
        self.0.swap(&self.1, path, old, new).await.map_err(unavailable)
    }

    async fn remove(&self, path: &str) -> Result<()> {
        self.0.remove(&self.1, path).await.map_err(unavailable)
    }

    async fn list(&self, prefix: &str) -> Result<Vec<StoreItem>> {
        self.0.list(&self.1, prefix).await.map_err(unavailable)
    }
}

fn unavailable(error: Error) -> BackendError {
    BackendError::new(BackendErrorKind::Unavailable, error.to_string())
}

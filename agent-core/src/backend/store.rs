//! The store backend.

use std::sync::Arc;

use super::{BackendError, BackendErrorKind, Bytes, Result};
use crate::{
    Context, Embedder, Error, SearchResults, Store, StoreItem, User,
    run::backend::flat::{Flat, Table, flat_files},
};

/// What a file counts for besides its content, so that a limit on bytes also limits their number.
pub(crate) const FILE_BYTES: u64 = 4096;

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
    ///
    /// An [`AgentService`](crate::AgentService) erases a namespace of its own database with a user if
    /// it starts with that user's tenant and name, and with a tenant if it starts with that tenant.
    /// A tenant's name in a namespace is replaced by its id, so that no later tenant gets the files.
    pub fn new(
        store: impl Store + 'static,
        namespace: impl Fn(&Context) -> Option<Vec<String>> + Send + Sync + 'static,
    ) -> Self {
        Self { store: Arc::new(store), namespace: Arc::new(namespace) }
    }

    /// Searches the files of the run's namespace by meaning.
    pub(crate) async fn search(
        &self,
        query: &str,
        limit: usize,
        embedder: &dyn Embedder,
        context: &Context,
    ) -> crate::Result<SearchResults> {
        let namespace = self.flat(context)?.0.namespace;
        self.store.search(&namespace, query, limit, embedder).await
    }

    fn flat(&self, context: &Context) -> Result<Flat<Scoped<'_>>> {
        let missing =
            "this run has no namespace in the store; add the value that names its user to the context";
        let mut namespace = (self.namespace)(context)
            .ok_or_else(|| BackendError::new(BackendErrorKind::Unavailable, missing))?;
        if let Some(user) = context.get::<User>()
            && !namespace.contains(&user.tenant_id)
            && let Some(name) = namespace.iter_mut().find(|part| **part == user.tenant)
        {
            name.clone_from(&user.tenant_id);
        }
        let most_bytes = context.host().map(|host| host.bytes_per_store());
        Ok(Flat(Scoped { store: &*self.store, namespace, most_bytes }))
    }
}

flat_files!(StoreFiles);

struct Scoped<'a> {
    store: &'a dyn Store,
    namespace: Vec<String>,
    most_bytes: Option<u64>,
}

impl Scoped<'_> {
    /// A file may always shrink, so that a full namespace can be tidied.
    async fn check_room(&self, path: &str, content: &[u8]) -> Result<()> {
        let Some(most) = self.most_bytes else { return Ok(()) };
        let files = self.list("").await?;
        let bytes = content.len() as u64;
        let others: u64 =
            files.iter().filter(|file| file.key != path).map(|file| file.size + FILE_BYTES).sum();
        if others + bytes + FILE_BYTES <= most
            || files.iter().any(|file| file.key == path && file.size >= bytes)
        {
            return Ok(());
        }
        let message = format!(
            "this store would pass its limit of {most} bytes; delete some of its files, or have the operator raise \
             `bytes_per_store` in [serve.limits]"
        );
        Err(BackendError::new(BackendErrorKind::Other, message))
    }
}

impl Table for Scoped<'_> {
    async fn get(&self, path: &str) -> Result<Option<Bytes>> {
        self.store.get(&self.namespace, path).await.map_err(unavailable)
    }

    async fn put(&self, path: &str, content: Bytes) -> Result<()> {
        self.check_room(path, &content).await?;
        self.store.put(&self.namespace, path, content).await.map_err(unavailable)
    }

    async fn swap(&self, path: &str, old: &[u8], new: Bytes) -> Result<bool> {
        self.check_room(path, &new).await?;
        self.store.swap(&self.namespace, path, old, new).await.map_err(unavailable)
    }

    async fn remove(&self, path: &str) -> Result<()> {
        self.store.remove(&self.namespace, path).await.map_err(unavailable)
    }

    async fn list(&self, prefix: &str) -> Result<Vec<StoreItem>> {
        self.store.list(&self.namespace, prefix).await.map_err(unavailable)
    }
}

fn unavailable(error: Error) -> BackendError {
    BackendError::new(BackendErrorKind::Unavailable, error.to_string())
}

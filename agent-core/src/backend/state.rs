//! The state backend.

use super::{
    Bytes, FileTable, Result,
    flat::{Flat, Table, flat_files},
};
use crate::{Context, StoreItem, shared::Handle};

/// Files that live in the run's [`State`](crate::State) and are saved with it.
///
/// It holds nothing itself, so runs cannot share files through it. A relative path starts at `/`,
/// and a directory exists while there is a file below it.
#[derive(Clone, Copy, Debug, Default)]
pub struct StateFiles;

impl StateFiles {
    fn flat(&self, context: &Context) -> Result<Flat<Handle<FileTable>>> {
        Ok(Flat(context.scope.place.files.clone()))
    }
}

flat_files!(StateFiles);

impl Table for Handle<FileTable> {
    async fn get(&self, path: &str) -> Result<Option<Bytes>> {
        Ok(self.lock().0.get(path).cloned())
    }

    async fn put(&self, path: &str, content: Bytes) -> Result<()> {
        self.lock().write(path, content)
    }

    async fn swap(&self, path: &str, old: &[u8], new: Bytes) -> Result<bool> {
        Ok(self
            .lock()
            .0
            .get_mut(path)
            .filter(|content| **content == old)
            .map(|content| *content = new)
            .is_some())
    }

    async fn remove(&self, path: &str) -> Result<()> {
        self.lock().0.remove(path);
        Ok(())
    }

    async fn list(&self, prefix: &str) -> Result<Vec<StoreItem>> {
        Ok(self
            .lock()
            .below(prefix)
            .map(|(path, content)| StoreItem::new(path, content.len() as u64, None))
            .collect())
    }
}

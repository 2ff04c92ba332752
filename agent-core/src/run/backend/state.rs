//! The state backend.

use super::{
    Bytes, Result,
    flat::{Flat, Table, flat_files},
};
use crate::{Context, StoreItem, shared::Handle, state::FileTable};

/// Files that live in the run's [`State`](crate::State) and are saved with it.
///
/// It holds nothing itself, so runs cannot share files through it. A relative path starts at `/`,
/// and a directory exists while there is a file below it.
#[derive(Clone, Copy, Debug, Default)]
pub struct StateFiles;

impl StateFiles {
    fn flat<'a>(&self, context: &'a Context) -> Result<Flat<Mounted<'a>>> {
        Ok(Flat(Mounted { table: &context.scope.location.files, at: &context.mount }))
    }
}

flat_files!(StateFiles);

/// A state has one table, so a route's files are kept in it under their whole paths.
struct Mounted<'a> {
    table: &'a Handle<FileTable>,
    at: &'a str,
}

impl Mounted<'_> {
    fn key(&self, path: &str) -> String {
        format!("{}{path}", self.at)
    }
}

impl Table for Mounted<'_> {
    async fn get(&self, path: &str) -> Result<Option<Bytes>> {
        Ok(self.table.lock().0.get(&self.key(path)).cloned())
    }

    async fn put(&self, path: &str, content: Bytes) -> Result<()> {
        self.table.lock().write(&self.key(path), content)
    }

    async fn swap(&self, path: &str, old: &[u8], new: Bytes) -> Result<bool> {
        let mut table = self.table.lock();
        Ok(table
            .0
            .get_mut(&self.key(path))
            .filter(|content| **content == old)
            .map(|content| *content = new)
            .is_some())
    }

    async fn remove(&self, path: &str) -> Result<()> {
        self.table.lock().0.remove(&self.key(path));
        Ok(())
    }

    async fn list(&self, prefix: &str) -> Result<Vec<StoreItem>> {
        let item = |(key, content): (&String, &Bytes)| {
            StoreItem::new(&key[self.at.len()..], content.len() as u64, None)
        };
        Ok(self.table.lock().below(&self.key(prefix)).map(item).collect())
    }
}

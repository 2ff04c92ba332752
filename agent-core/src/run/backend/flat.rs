//! The file operations on a table of paths. A directory exists while there is a file below it.

use std::{collections::HashMap, io::ErrorKind as Io};

use berth_files::{Glob, Grep, Ignored, edit_bytes, read_bytes};

use super::{Bytes, Content, Edit, Entry, EntryKind, Found, Listing, Match, Result, Search};
use crate::{Context, StoreItem, error::BackendError, path};

/// Whole files by absolute path.
pub(crate) trait Table: Sync {
    async fn get(&self, path: &str) -> Result<Option<Bytes>>;
    async fn put(&self, path: &str, content: Bytes) -> Result<()>;
    async fn swap(&self, path: &str, old: &[u8], new: Bytes) -> Result<bool>;
    async fn remove(&self, path: &str) -> Result<()>;
    async fn list(&self, prefix: &str) -> Result<Vec<StoreItem>>;
}

pub(crate) struct Flat<T>(pub(crate) T);

impl<T: Table> Flat<T> {
    pub(crate) async fn ls(&self, path: &str) -> Result<Listing> {
        let (prefix, files) = self.tree(path).await?;
        let entry = |file: &StoreItem| match file.key[prefix..].find('/') {
            Some(end) => Entry::new(&file.key[..prefix + end], EntryKind::Directory, 0, 0o755, None),
            None => file_entry(file),
        };
        let mut entries: Vec<_> = files.iter().map(entry).collect();
        entries.dedup();
        entries.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(Listing::new(entries, false))
    }

    pub(crate) async fn download(&self, path: &str) -> Result<Bytes> {
        let path = path::absolute("/", path)?;
        match self.0.get(&path).await? {
            Some(content) => Ok(content),
            None if self.is_directory(&path).await? => Err(BackendError::io(Io::IsADirectory, &path)),
            None => Err(BackendError::io(Io::NotFound, &path)),
        }
    }

    pub(crate) async fn read(&self, path: &str, offset: u64, limit: u64) -> Result<Content> {
        Ok(read_bytes(path, &self.download(path).await?, offset, limit)?)
    }

    pub(crate) async fn write(&self, path: &str, content: Bytes) -> Result<()> {
        let resolved = path::absolute("/", path)?;
        if path.ends_with('/') || self.is_directory(&resolved).await? {
            return Err(BackendError::io(Io::IsADirectory, path));
        }
        for ancestor in path::ancestors(&resolved).collect::<Vec<_>>() {
            if self.0.get(ancestor).await?.is_some() {
                return Err(BackendError::io(Io::NotADirectory, path));
            }
        }
        self.0.put(&resolved, content).await
    }

    pub(crate) async fn edit(&self, path: &str, edit: &Edit) -> Result<u64> {
        let resolved = path::absolute("/", path)?;
        loop {
            let old = self.download(path).await?;
            let (new, count) = edit_bytes(path, &old, &edit.old, &edit.new, edit.replace_all)?;
            // Another thread of the same user may have changed it meanwhile.
            if self.0.swap(&resolved, &old, new.into()).await? {
                return Ok(count);
            }
        }
    }

    pub(crate) async fn delete(&self, path: &str) -> Result<()> {
        let path = path::absolute("/", path)?;
        if self.0.get(&path).await?.is_some() {
            return self.0.remove(&path).await;
        }
        for file in self.tree(&path).await?.1 {
            self.0.remove(&file.key).await?;
        }
        Ok(())
    }

    pub(crate) async fn glob(&self, pattern: &str, path: Option<&str>) -> Result<Found<Entry>> {
        let glob = Glob::new(pattern)?;
        let (prefix, files) = self.tree(path.unwrap_or("/")).await?;
        let mut found = Found::new(Vec::new(), None);
        for (file, is_ignored) in files.iter().zip(self.which_are_ignored(prefix, &files).await?) {
            if glob.matches(&file.key[prefix..]) {
                let mut entry = file_entry(file);
                entry.is_ignored = is_ignored;
                found.items.push(entry);
            }
        }
        Ok(found)
    }

    /// Says for each file whether its project ignores it. Each path is relative from `prefix` on.
    async fn which_are_ignored(&self, prefix: usize, files: &[StoreItem]) -> Result<Vec<bool>> {
        let mut rules = HashMap::new();
        for StoreItem { key, .. } in files.iter().filter(|file| file.key.ends_with("/.gitignore")) {
            rules.insert(&key[prefix..], self.0.get(key).await?.unwrap_or_default());
        }
        let mut ignored = Ignored::new(|path: &str| rules.get(path).map(|rules| rules.to_vec()));
        Ok(files.iter().map(|file| ignored.contains(&file.key[prefix..], false)).collect())
    }

    pub(crate) async fn grep(&self, search: &Search, context: &Context) -> Result<Found<Match>> {
        let mut grep = Grep::new(&search.pattern, search.glob.as_deref(), Some(search.max_count))?
            .one_per_file(search.one_per_file);
        let root = path::absolute("/", search.path.as_deref().unwrap_or("/"))?;
        if let Some(content) = self.0.get(&root).await? {
            grep.search(&root, path::name(&root), &content);
        } else {
            let (prefix, mut files) = self.tree(&root).await?;
            files.retain(|file| !context.hides(&file.key));
            let ignored = self.which_are_ignored(prefix, &files).await?;
            for wants_ignored in [false, true] {
                if wants_ignored {
                    grep.begin_ignored();
                }
                for index in
                    (0..files.len()).filter(|&index| ignored[index] == wants_ignored).collect::<Vec<_>>()
                {
                    let key = &files[index].key;
                    grep.search(key, &key[prefix..], &self.0.get(key).await?.unwrap_or_default());
                }
            }
        }
        Ok(grep.finish())
    }

    async fn is_directory(&self, path: &str) -> Result<bool> {
        Ok(path == "/" || !self.0.list(&format!("{path}/")).await?.is_empty())
    }

    /// Lists every file below a directory. It first returns the length of the directory's part of their
    /// paths.
    async fn tree(&self, path: &str) -> Result<(usize, Vec<StoreItem>)> {
        let path = path::absolute("/", path)?;
        let prefix = format!("{}/", path.trim_end_matches('/'));
        let files = self.0.list(&prefix).await?;
        if files.is_empty() && path != "/" {
            let kind = if self.0.get(&path).await?.is_some() { Io::NotADirectory } else { Io::NotFound };
            return Err(BackendError::io(kind, &path));
        }
        Ok((prefix.len(), files))
    }
}

fn file_entry(file: &StoreItem) -> Entry {
    Entry::new(&file.key, EntryKind::File, file.size, 0o644, file.modified)
}

/// Implements `Files` for a type with a method `flat(&self, &Context) -> Result<Flat<_>>`.
macro_rules! flat_files {
    ($backend:ty) => {
        const _: () = {
            use crate::{Context, run::backend::*};

            #[async_trait::async_trait]
            impl Files for $backend {
                async fn ls(&self, path: &str, context: &Context) -> Result<Listing> {
                    self.flat(context)?.ls(path).await
                }

                async fn read(
                    &self,
                    path: &str,
                    offset: u64,
                    limit: u64,
                    context: &Context,
                ) -> Result<Content> {
                    self.flat(context)?.read(path, offset, limit).await
                }

                async fn download(&self, path: &str, context: &Context) -> Result<Bytes> {
                    self.flat(context)?.download(path).await
                }

                async fn write(&self, path: &str, content: Bytes, context: &Context) -> Result<()> {
                    self.flat(context)?.write(path, content).await
                }

                async fn edit(&self, path: &str, edit: &Edit, context: &Context) -> Result<u64> {
                    self.flat(context)?.edit(path, edit).await
                }

                async fn delete(&self, path: &str, context: &Context) -> Result<()> {
                    self.flat(context)?.delete(path).await
                }

                async fn glob(
                    &self,
                    pattern: &str,
                    path: Option<&str>,
                    context: &Context,
                ) -> Result<Found<Entry>> {
                    self.flat(context)?.glob(pattern, path).await
                }

                async fn grep(&self, search: &Search, context: &Context) -> Result<Found<Match>> {
                    self.flat(context)?.grep(search, context).await
                }
            }
        };
    };
}
pub(crate) use flat_files;

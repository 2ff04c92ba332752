//! The files of one [`State`](crate::State), by absolute path. Directories are implied.

use std::{
    collections::BTreeMap,
    io,
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};

use super::{BackendError, BackendErrorKind, Bytes, Result};

const PATH_BYTES: usize = 4095;

type Map = BTreeMap<String, Bytes>;

/// The lock is only for the calls of one step, which reach the table through their context.
#[derive(Debug, Default)]
pub(crate) struct FileTable(Arc<Mutex<Map>>);

impl FileTable {
    /// A handle to the same files, where `clone` makes a copy.
    pub(crate) fn share(&self) -> Self {
        Self(self.0.clone())
    }

    pub(crate) fn paths(&self) -> Vec<String> {
        self.lock().keys().cloned().collect()
    }

    pub(crate) fn get(&self, path: &str) -> Option<Bytes> {
        self.read(path).ok()
    }

    pub(super) fn read(&self, path: &str) -> Result<Bytes> {
        file(&self.lock(), &resolve(path)?).cloned()
    }

    pub(crate) fn write(&self, path: &str, content: Bytes) -> Result<()> {
        let (resolved, mut map) = (resolve(path)?, self.lock());
        if path.ends_with('/') || is_directory(&map, &resolved) {
            return Err(failure(io::ErrorKind::IsADirectory, path));
        }
        if resolved.match_indices('/').any(|(end, _)| map.contains_key(&resolved[..end])) {
            return Err(failure(io::ErrorKind::NotADirectory, path));
        }
        map.insert(resolved, content);
        Ok(())
    }

    /// Replaces a file by what `change` makes of it, with no other change in between.
    pub(super) fn update<T>(
        &self,
        path: &str,
        change: impl FnOnce(&[u8]) -> Result<(Bytes, T)>,
    ) -> Result<T> {
        let (path, mut map) = (resolve(path)?, self.lock());
        let (content, output) = change(file(&map, &path)?)?;
        map.insert(path, content);
        Ok(output)
    }

    pub(super) fn delete(&self, path: &str) -> Result<()> {
        let (path, mut map) = (resolve(path)?, self.lock());
        if map.remove(&path).is_none() && !is_directory(&map, &path) {
            return Err(failure(io::ErrorKind::NotFound, &path));
        }
        let prefix = prefix(&path);
        map.retain(|path, _| !path.starts_with(&prefix));
        Ok(())
    }

    /// Every file below a directory, sorted by path.
    pub(super) fn tree(&self, path: &str) -> Result<Vec<TreeFile>> {
        let (path, map) = (resolve(path)?, self.lock());
        if !is_directory(&map, &path) {
            let kind =
                if map.contains_key(&path) { io::ErrorKind::NotADirectory } else { io::ErrorKind::NotFound };
            return Err(failure(kind, &path));
        }
        let prefix = prefix(&path);
        let describe = |(path, content): (&String, &Bytes)| TreeFile {
            path: path.clone(),
            root: prefix.len(),
            content: content.clone(),
        };
        Ok(below(&map, &prefix).map(describe).collect())
    }

    fn lock(&self) -> MutexGuard<'_, Map> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A file that was found below a directory.
pub(super) struct TreeFile {
    pub(super) path: String,
    /// The length of the directory's part of the path, with its last slash.
    root: usize,
    pub(super) content: Bytes,
}

impl TreeFile {
    pub(super) fn relative(&self) -> &str {
        &self.path[self.root..]
    }

    /// The subdirectory that it was found in, if it is not directly in the root.
    pub(super) fn subdirectory(&self) -> Option<&str> {
        self.relative().find('/').map(|end| &self.path[..self.root + end])
    }
}

/// The absolute form of a path. There are no links, so `..` can be resolved by the text alone.
pub(super) fn resolve(path: &str) -> Result<String> {
    if path.is_empty() || path.len() > PATH_BYTES || path.contains('\0') {
        let message = format!("a path must have 1 to {PATH_BYTES} bytes, and no NUL");
        return Err(BackendError::new(BackendErrorKind::Other, message));
    }
    let mut names = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." => drop(names.pop()),
            _ => names.push(name),
        }
    }
    Ok(format!("/{}", names.join("/")))
}

fn file<'a>(map: &'a Map, path: &str) -> Result<&'a Bytes> {
    let kind = || if is_directory(map, path) { io::ErrorKind::IsADirectory } else { io::ErrorKind::NotFound };
    map.get(path).ok_or_else(|| failure(kind(), path))
}

fn is_directory(map: &Map, path: &str) -> bool {
    path == "/" || below(map, &prefix(path)).next().is_some()
}

fn prefix(directory: &str) -> String {
    format!("{}/", directory.trim_end_matches('/'))
}

fn below<'a>(map: &'a Map, prefix: &'a str) -> impl Iterator<Item = (&'a String, &'a Bytes)> {
    map.range(prefix.to_owned()..).take_while(move |(path, _)| path.starts_with(prefix))
}

/// Worded as the same failure is on a disk.
fn failure(kind: io::ErrorKind, path: &str) -> BackendError {
    berth_files::Error::io(kind.into(), Path::new(path)).into()
}

impl Clone for FileTable {
    fn clone(&self) -> Self {
        Self(Arc::new(Mutex::new(self.lock().clone())))
    }
}

/// Text stays readable in a saved state.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Saved {
    Text(String),
    Base64(String),
}

impl Serialize for FileTable {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let saved = |content: &Bytes| match str::from_utf8(content) {
            Ok(text) => Saved::Text(text.into()),
            Err(_) => Saved::Base64(BASE64_STANDARD.encode(content)),
        };
        serializer.collect_map(self.lock().iter().map(|(path, content)| (path, saved(content))))
    }
}

impl<'de> Deserialize<'de> for FileTable {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        let table = Self::default();
        for (path, saved) in BTreeMap::<String, Saved>::deserialize(deserializer)? {
            let content = match saved {
                Saved::Text(text) => text.into(),
                Saved::Base64(text) => BASE64_STANDARD.decode(text).map_err(D::Error::custom)?.into(),
            };
            table.write(&path, content).map_err(D::Error::custom)?;
        }
        Ok(table)
    }
}

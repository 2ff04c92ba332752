//! The state backend.

use async_trait::async_trait;
use berth_files::{Glob, Grep, edit_bytes, read_bytes};

use super::{
    Bytes, Content, Edit, Entry, EntryKind, Files, Found, Listing, Match, Result, Search,
    file_table::{TreeFile, resolve},
};
use crate::Context;

/// Files that live in the run's [`State`](crate::State) and are saved with it.
///
/// It holds nothing itself, so runs cannot share files through it. A relative path starts at `/`,
/// and a directory exists while there is a file below it.
#[derive(Clone, Copy, Debug, Default)]
pub struct StateFiles;

#[async_trait]
impl Files for StateFiles {
    async fn ls(&self, path: &str, context: &Context) -> Result<Listing> {
        let entry = |file: &TreeFile| match file.subdirectory() {
            Some(directory) => Entry::new(directory, EntryKind::Directory, 0, 0o755, None),
            None => file_entry(file),
        };
        let mut entries: Vec<_> = context.files.tree(path)?.iter().map(entry).collect();
        entries.dedup();
        entries.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(Listing::new(entries, false))
    }

    async fn read(&self, path: &str, offset: u64, limit: u64, context: &Context) -> Result<Content> {
        Ok(read_bytes(path, &context.files.read(path)?, offset, limit)?)
    }

    async fn write(&self, path: &str, content: Bytes, context: &Context) -> Result<()> {
        context.files.write(path, content)
    }

    async fn edit(&self, path: &str, edit: &Edit, context: &Context) -> Result<u64> {
        context.files.update(path, |content| {
            let (edited, count) = edit_bytes(path, content, &edit.old, &edit.new, edit.replace_all)?;
            Ok((edited.into(), count))
        })
    }

    async fn delete(&self, path: &str, context: &Context) -> Result<()> {
        context.files.delete(path)
    }

    async fn glob(&self, pattern: &str, path: Option<&str>, context: &Context) -> Result<Found<Entry>> {
        let glob = Glob::new(pattern)?;
        let files = context.files.tree(path.unwrap_or("/"))?;
        Ok(Found::new(
            files.iter().filter(|file| glob.matches(file.relative())).map(file_entry).collect(),
            None,
        ))
    }

    async fn grep(&self, search: &Search, context: &Context) -> Result<Found<Match>> {
        let mut grep = Grep::new(&search.pattern, search.glob.as_deref(), Some(search.max_count))?;
        let root = resolve(search.path.as_deref().unwrap_or("/"))?;
        if let Some(content) = context.files.get(&root) {
            grep.search(&root, root.rsplit('/').next().unwrap_or_default(), &content);
        } else {
            for file in context.files.tree(&root)? {
                grep.search(&file.path, file.relative(), &file.content);
            }
        }
        Ok(grep.finish())
    }
}

fn file_entry(file: &TreeFile) -> Entry {
    Entry::new(&file.path, EntryKind::File, file.content.len() as u64, 0o644, None)
}

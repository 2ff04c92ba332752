//! The composite backend.

use std::sync::Arc;

use async_trait::async_trait;
use berth_files::Glob;

use super::{
    BackendError, BackendErrorKind, Bytes, Command, Content, Edit, Entry, EntryKind, Execution, Files, Found,
    Listing, Match, Result, Sandbox, Search,
};
use crate::{Context, Error, path};

/// Other backends at some paths, and a default one for the rest.
///
/// The longest prefix wins, on whole names. A route's backend sees its prefix as `/`. It is a
/// [`Sandbox`] only if its default is one:
///
/// ```compile_fail,E0277
/// # use agent_core::backend::*;
/// # fn example(builder: agent_core::AgentBuilder, sandbox: berth_client::Sandbox) {
/// builder.sandbox(Composite::new(StateFiles).route("/work", sandbox).unwrap());
/// # }
/// ```
#[derive(Clone)]
pub struct Composite<D> {
    default: D,
    /// The routes are sorted with the longest prefix first.
    routes: Vec<(String, Arc<dyn Files>)>,
}

/// A backend, where it is mounted, and a path in its terms.
struct Target<'a> {
    files: &'a dyn Files,
    prefix: &'a str,
    path: String,
}

impl Target<'_> {
    fn within(&self, context: &Context) -> Context {
        let mut context = context.clone();
        context.mount += self.prefix;
        context
    }

    fn show(&self, found: &mut String) {
        *found = path::join(self.prefix, found);
    }

    /// Errors name the path as the route's backend knows it.
    fn explain<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| BackendError {
            message: error.message.replacen("'/", &format!("'{}/", self.prefix), 1),
            ..error
        })
    }
}

impl<D: Files> Composite<D> {
    /// A composite with no routes yet.
    pub fn new(default: D) -> Self {
        Self { default, routes: Vec::new() }
    }

    /// Puts `files` at `prefix`, such as `/memories/`.
    pub fn route(mut self, prefix: &str, files: impl Files + 'static) -> crate::Result<Self> {
        let clean = path::absolute("/", prefix).ok().filter(|clean| prefix.starts_with('/') && clean != "/");
        let clean = clean.ok_or_else(|| {
            Error::config(format!("{prefix:?} cannot be a route; write it like /memories/"))
        })?;
        if self.routes.iter().any(|(taken, _)| *taken == clean) {
            return Err(Error::config(format!("two routes are at {clean}; remove one")));
        }
        self.routes.push((clean, Arc::new(files)));
        self.routes.sort_by_key(|(prefix, _)| std::cmp::Reverse(prefix.len()));
        Ok(self)
    }

    fn absolute(&self, path: &str) -> Result<String> {
        path::absolute(self.default.working_directory(), path)
    }

    fn target(&self, path: &str) -> Result<Target<'_>> {
        let absolute = self.absolute(path)?;
        let slash = if path.ends_with('/') { "/" } else { "" };
        let routed = self.routes.iter().find_map(|(prefix, files)| {
            let path = format!("/{}{slash}", path::inside(prefix, &absolute)?.trim_start_matches('/'));
            Some(Target { files: &**files, prefix, path })
        });
        Ok(routed.unwrap_or_else(|| Target { files: &self.default, prefix: "", path: path.into() }))
    }

    /// The routes strictly below a directory.
    fn mounts(&self, directory: &str) -> Vec<Target<'_>> {
        let below = self
            .routes
            .iter()
            .filter(|(prefix, _)| prefix != directory && path::inside(directory, prefix).is_some());
        below.map(|(prefix, files)| Target { files: &**files, prefix, path: "/".into() }).collect()
    }

    /// Adds what one backend found, except what a route hides. A directory that exists only as the
    /// way to a route is empty.
    fn gather<T>(
        &self,
        all: &mut Found<T>,
        (target, has_mounts): (&Target<'_>, bool),
        found: Result<Found<T>>,
        path_of: fn(&mut T) -> &mut String,
    ) -> Result<()> {
        let found = match target.explain(found) {
            Err(error) if has_mounts && error.kind == BackendErrorKind::NotFound => return Ok(()),
            found => found?,
        };
        all.truncation = all.truncation.max(found.truncation);
        all.further_binary_files = all.further_binary_files.saturating_add(found.further_binary_files);
        for mut path in found.binary_files {
            target.show(&mut path);
            all.binary_files.push(path);
        }
        for mut item in found.items {
            target.show(path_of(&mut item));
            if self.target(path_of(&mut item)).is_ok_and(|owner| owner.prefix == target.prefix) {
                all.items.push(item);
            }
        }
        Ok(())
    }
}

fn relative<'a>(root: &str, path: &'a str) -> &'a str {
    path::inside(root, path).unwrap_or(path).trim_start_matches('/')
}

#[async_trait]
impl<D: Files> Files for Composite<D> {
    fn working_directory(&self) -> &str {
        self.default.working_directory()
    }

    async fn real_path(&self, path: &str, context: &Context) -> Result<String> {
        let target = self.target(path)?;
        Ok(path::join(
            target.prefix,
            &target.explain(target.files.real_path(&target.path, &target.within(context)).await)?,
        ))
    }

    async fn ls(&self, path: &str, context: &Context) -> Result<Listing> {
        let target = self.target(path)?;
        let root = self.absolute(path)?;
        let mounts = self.mounts(&root);
        let mut all = Found::new(Vec::new(), None);
        for mount in &mounts {
            let name = relative(&root, mount.prefix).split('/').next().unwrap_or_default();
            all.items.push(Entry::new(path::join(&root, name), EntryKind::Directory, 0, 0o755, None));
        }
        let listing = target.files.ls(&target.path, &target.within(context)).await;
        let found = listing.map(|listing| {
            Found::new(listing.entries, listing.truncated.then_some(super::Truncation::Limit))
        });
        self.gather(&mut all, (&target, !mounts.is_empty()), found, |entry| &mut entry.path)?;
        all.items.sort_by(|a, b| a.path.cmp(&b.path));
        all.items.dedup_by(|a, b| a.path == b.path);
        Ok(Listing::new(all.items, all.truncation.is_some()))
    }

    async fn read(&self, path: &str, offset: u64, limit: u64, context: &Context) -> Result<Content> {
        let target = self.target(path)?;
        target.explain(target.files.read(&target.path, offset, limit, &target.within(context)).await)
    }

    async fn download(&self, path: &str, context: &Context) -> Result<Bytes> {
        let target = self.target(path)?;
        target.explain(target.files.download(&target.path, &target.within(context)).await)
    }

    async fn write(&self, path: &str, content: Bytes, context: &Context) -> Result<()> {
        let target = self.target(path)?;
        target.explain(target.files.write(&target.path, content, &target.within(context)).await)
    }

    async fn edit(&self, path: &str, edit: &Edit, context: &Context) -> Result<u64> {
        let target = self.target(path)?;
        target.explain(target.files.edit(&target.path, edit, &target.within(context)).await)
    }

    async fn delete(&self, path: &str, context: &Context) -> Result<()> {
        if let Some(mount) = self.mounts(&self.absolute(path)?).first() {
            let message = format!(
                "{path:?} holds {}, which is kept apart; delete what is inside each instead",
                mount.prefix
            );
            return Err(BackendError::new(BackendErrorKind::Other, message));
        }
        let target = self.target(path)?;
        target.explain(target.files.delete(&target.path, &target.within(context)).await)
    }

    async fn glob(&self, pattern: &str, path: Option<&str>, context: &Context) -> Result<Found<Entry>> {
        let target = self.target(path.unwrap_or("."))?;
        let root = self.absolute(path.unwrap_or("."))?;
        // With no path every route is searched, even one outside the working directory.
        let mounts = self.mounts(if path.is_some() { &root } else { "/" });
        let mut all = Found::new(Vec::new(), None);
        let found = target.files.glob(pattern, Some(&target.path), &target.within(context)).await;
        self.gather(&mut all, (&target, !mounts.is_empty()), found, |entry| &mut entry.path)?;
        let glob = Glob::new(pattern)?;
        for mount in mounts.iter().filter(|mount| mount.prefix != target.prefix) {
            // The pattern is about paths from the search's root, which the route's backend does not know.
            let mut found = mount.files.glob("{*,.*}", None, &mount.within(context)).await;
            if let Ok(found) = &mut found {
                found
                    .items
                    .retain(|entry| glob.matches(relative(&root, &path::join(mount.prefix, &entry.path))));
            }
            self.gather(&mut all, (mount, false), found, |entry| &mut entry.path)?;
        }
        all.items.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(all)
    }

    async fn grep(&self, search: &Search, context: &Context) -> Result<Found<Match>> {
        let path = search.path.as_deref();
        let target = self.target(path.unwrap_or("."))?;
        let root = self.absolute(path.unwrap_or("."))?;
        let mounts = self.mounts(if path.is_some() { &root } else { "/" });
        let mut all = Found::new(Vec::new(), None);
        let found = target
            .files
            .grep(&Search { path: Some(target.path.clone()), ..search.clone() }, &target.within(context))
            .await;
        self.gather(&mut all, (&target, !mounts.is_empty()), found, |line| &mut line.path)?;
        let filter = search.glob.as_deref().filter(|glob| !glob.is_empty()).map(Glob::new).transpose()?;
        let max_count = if filter.is_some() { u64::MAX } else { search.max_count };
        for mount in mounts.iter().filter(|mount| mount.prefix != target.prefix) {
            let mut found = mount
                .files
                .grep(&Search { max_count, path: None, glob: None, ..search.clone() }, &mount.within(context))
                .await;
            if let (Ok(found), Some(filter)) = (&mut found, &filter) {
                let is_wanted = |path: &str| filter.matches(relative(&root, &path::join(mount.prefix, path)));
                found.items.retain(|line| is_wanted(&line.path));
                found.binary_files.retain(|path| is_wanted(path));
            }
            self.gather(&mut all, (mount, false), found, |line| &mut line.path)?;
        }
        all.items.sort_by(|a, b| a.path.cmp(&b.path));
        search.cap(&mut all);
        Ok(all)
    }
}

#[async_trait]
impl<D: Sandbox> Sandbox for Composite<D> {
    fn outside_shell(&self) -> Vec<String> {
        self.routes.iter().map(|(prefix, _)| prefix.clone()).chain(self.default.outside_shell()).collect()
    }

    async fn execute(&self, command: &Command, context: &Context) -> Result<Execution> {
        self.default.execute(command, context).await
    }

    async fn run_python(&self, variables: &str, cell: &Command, context: &Context) -> Result<Execution> {
        self.default.run_python(variables, cell, context).await
    }

    async fn cancel(&self, id: &str, context: &Context) -> Result<Execution> {
        self.default.cancel(id, context).await
    }
}

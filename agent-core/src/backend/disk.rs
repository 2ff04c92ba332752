//! The filesystem backend.

use std::{
    collections::VecDeque,
    ffi::OsString,
    fs,
    io::{ErrorKind as Io, Read},
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use berth_files::disk::Access;

use super::{
    BackendError, BackendErrorKind, Bytes, Content, DOWNLOAD_BYTES, Edit, Entry, Files, Found, Listing,
    Match, Result, Search, too_large,
};
use crate::{Context, Error, path};

/// Linux follows this many links in one path.
const LINK_HOPS: usize = 40;

/// The files below one folder of this machine, which the model sees as `/`.
///
/// No path or link leads out of the folder, even if another program changes links meanwhile: a
/// path's links are resolved and checked first, and the operation itself then follows none.
#[derive(Clone, Debug)]
pub struct DiskFiles {
    root: Arc<Path>,
    /// No change may touch these paths.
    fixed: Vec<PathBuf>,
    /// No operation may reach or report these paths.
    hidden: Vec<PathBuf>,
}

impl DiskFiles {
    /// The files below `root`, which must be a folder.
    pub fn new(root: impl AsRef<Path>) -> crate::Result<Self> {
        let real = fs::canonicalize(&root).and_then(|real| fs::read_dir(&real).map(|_| real));
        let unusable = |cause| {
            Error::config(format!(
                "cannot use the folder {}: {cause}; check the path",
                root.as_ref().display()
            ))
        };
        Ok(Self { root: real.map_err(unusable)?.into(), fixed: Vec::new(), hidden: Vec::new() })
    }

    /// Refuses every change.
    #[must_use]
    pub fn read_only(self) -> Self {
        let root = self.root.clone();
        self.protect(root)
    }

    /// Refuses changes to one file or folder of this machine, such as the agent's own settings.
    #[must_use]
    pub fn protect(mut self, path: impl AsRef<Path>) -> Self {
        // If the path is a link, both the link and its target are protected.
        let path = std::path::absolute(&path).unwrap_or(path.as_ref().into());
        let itself = path
            .parent()
            .zip(path.file_name())
            .and_then(|(parent, name)| Some(fs::canonicalize(parent).ok()?.join(name)));
        self.fixed.extend(itself.into_iter().chain(fs::canonicalize(&path)));
        self
    }

    /// Like [`Self::protect`], and also keeps it from being read or listed, if it is in this folder.
    #[must_use]
    pub fn hide(mut self, path: impl AsRef<Path>) -> Self {
        let real = fs::canonicalize(&path).ok();
        self.hidden.extend(real.filter(|real| real.starts_with(&self.root)));
        self.protect(path)
    }

    /// Like [`Self::at`], for work that changes `path`, or the name `below` inside it.
    async fn change<T: Send + 'static>(
        &self,
        path: &str,
        below: Option<String>,
        context: &Context,
        work: impl FnOnce(Access<'_>, &Path) -> berth_files::Result<T> + Send + 'static,
    ) -> Result<T> {
        let fixed = self.fixed.clone();
        self.at(path, context, move |access, resolved| {
            let target = below.map_or(resolved.real.clone(), |name| resolved.real.join(name));
            if fixed.iter().any(|fixed| target.starts_with(fixed) || fixed.starts_with(&target)) {
                return Err(berth_files::Error::io(Io::ReadOnlyFilesystem.into(), &target));
            }
            work(access, &target)
        })
        .await
    }

    /// Does `work` on what `path` leads to, off the runtime's threads.
    async fn at<T: Send + 'static>(
        &self,
        path: &str,
        context: &Context,
        work: impl FnOnce(Access<'_>, &ResolvedPath) -> berth_files::Result<T> + Send + 'static,
    ) -> Result<T> {
        let root = self.root.clone();
        let shown = path::absolute("/", path)?;
        let context = context.clone();
        let hidden = self.hidden.clone();
        let blocking = tokio::task::spawn_blocking(move || {
            let resolved = ResolvedPath { real: follow(&root, &shown)?, shown };
            context.check_destination(&resolved.shown, &below_root(&root, &resolved.real))?;
            let is_hidden = |path: &Path| hidden.iter().any(|hidden| path.starts_with(hidden));
            if is_hidden(&resolved.real) {
                let message =
                    format!("{:?} is private to the agent's host; use another path", resolved.shown);
                return Err(BackendError::new(BackendErrorKind::Other, message));
            }
            let hides =
                |found: &Path| is_hidden(found) || context.hides(&resolved.name_of(&found.to_string_lossy()));
            work(Access::without_links(&hides), &resolved).map_err(|error| {
                // The model knows the path by another name, and has no business with this machine's.
                let root = format!("'{}", root.to_string_lossy().trim_end_matches('/'));
                let message = error.to_string().replacen(&root, "'", 1).replacen("''", "'/'", 1);
                BackendError { message, ..error.into() }
            })
        });
        blocking.await.map_err(|cause| BackendError::new(BackendErrorKind::Unavailable, cause.to_string()))?
    }
}

fn below_root(root: &Path, real: &Path) -> String {
    path::join("/", &real.strip_prefix(root).unwrap_or(real).to_string_lossy())
}

struct ResolvedPath {
    real: PathBuf,
    shown: String,
}

impl ResolvedPath {
    /// The model's name for a path at or below this one.
    fn name_of(&self, found: &str) -> String {
        path::join(&self.shown, path::inside(&self.real.to_string_lossy(), found).unwrap_or_default())
    }

    fn show(&self, found: &mut String) {
        *found = self.name_of(found);
    }
}

/// Follows every link, dangling ones too, and refuses an end outside the root.
fn follow(root: &Path, shown: &str) -> Result<PathBuf> {
    let names = |path: &Path| -> Vec<OsString> {
        let parts =
            path.components().filter(|part| matches!(part, Component::Normal(_) | Component::ParentDir));
        parts.map(|part| part.as_os_str().into()).collect()
    };
    let refuse = |why| {
        Err(BackendError::new(
            BackendErrorKind::Other,
            format!("{shown:?}: its links {why}; use another path"),
        ))
    };
    let mut real = root.to_owned();
    let mut ahead = VecDeque::from(names(Path::new(shown)));
    let mut hops = 0;
    while let Some(name) = ahead.pop_front() {
        if name == ".." {
            real.pop();
            continue;
        }
        real.push(name);
        let Ok(target) = fs::read_link(&real) else { continue };
        hops += 1;
        if hops > LINK_HOPS {
            return refuse("form a loop");
        }
        real.pop();
        if target.is_absolute() {
            real = "/".into();
        }
        for name in names(&target).into_iter().rev() {
            ahead.push_front(name);
        }
    }
    if real.starts_with(root) { Ok(real) } else { refuse("lead outside the root") }
}

#[async_trait]
impl Files for DiskFiles {
    async fn real_path(&self, path: &str, context: &Context) -> Result<String> {
        let real = self.at(path, context, |_, resolved| Ok(resolved.real.clone())).await?;
        Ok(below_root(&self.root, &real))
    }

    async fn ls(&self, path: &str, context: &Context) -> Result<Listing> {
        self.at(path, context, |access, resolved| {
            let mut listing = access.ls(&resolved.real)?;
            listing.entries.iter_mut().for_each(|entry| resolved.show(&mut entry.path));
            Ok(listing)
        })
        .await
    }

    async fn read(&self, path: &str, offset: u64, limit: u64, context: &Context) -> Result<Content> {
        self.at(path, context, move |access, resolved| access.read(&resolved.real, offset, limit)).await
    }

    async fn download(&self, path: &str, context: &Context) -> Result<Bytes> {
        let bytes = self.at(path, context, |access, resolved| {
            let mut bytes = Vec::new();
            let read = access.open(&resolved.real)?.0.take(DOWNLOAD_BYTES as u64 + 1).read_to_end(&mut bytes);
            read.map(|_| bytes).map_err(|error| berth_files::Error::io(error, &resolved.real))
        });
        let bytes = bytes.await?;
        if bytes.len() > DOWNLOAD_BYTES {
            return Err(too_large(path));
        }
        Ok(bytes.into())
    }

    async fn write(&self, path: &str, content: Bytes, context: &Context) -> Result<()> {
        if path.ends_with('/') {
            return Err(BackendError::io(Io::IsADirectory, path));
        }
        self.change(path, None, context, move |access, real| access.write(real, &content)).await
    }

    async fn edit(&self, path: &str, edit: &Edit, context: &Context) -> Result<u64> {
        let edit = edit.clone();
        self.change(path, None, context, move |access, real| {
            access.edit(real, &edit.old, &edit.new, edit.replace_all)
        })
        .await
    }

    async fn delete(&self, path: &str, context: &Context) -> Result<()> {
        // A link is removed itself, so only its directory is followed.
        let path = path::absolute("/", path)?;
        let name = path::name(&path).to_owned();
        if name.is_empty() {
            return Err(BackendError::new(
                BackendErrorKind::Other,
                "the root cannot be deleted; name something inside it",
            ));
        }
        self.change(&path[..path.len() - name.len()], Some(name), context, |access, real| access.delete(real))
            .await
    }

    async fn glob(&self, pattern: &str, path: Option<&str>, context: &Context) -> Result<Found<Entry>> {
        let pattern = pattern.to_owned();
        self.at(path.unwrap_or("/"), context, move |access, resolved| {
            let mut found = access.glob(&resolved.real, &pattern)?;
            found.items.iter_mut().for_each(|entry| resolved.show(&mut entry.path));
            Ok(found)
        })
        .await
    }

    async fn grep(&self, search: &Search, context: &Context) -> Result<Found<Match>> {
        let Search { pattern, path, glob, max_count, one_per_file } = search.clone();
        self.at(path.as_deref().unwrap_or("/"), context, move |access, resolved| {
            let grep = berth_files::Grep::new(&pattern, glob.as_deref(), Some(max_count))?;
            let mut found = access.run_grep(&resolved.real, grep.one_per_file(one_per_file))?;
            found.binary_files.iter_mut().for_each(|path| resolved.show(path));
            found.items.iter_mut().for_each(|line| resolved.show(&mut line.path));
            Ok(found)
        })
        .await
    }
}

//! Turns the path that a caller gives into an absolute one.

use std::fs;
use std::path::{Component, Path, PathBuf};

use rustix::io::Errno;

use crate::error::AtPath;
use crate::limits::PATH_BYTES;
use crate::{Error, ErrorKind, Result};

/// Makes `path` absolute, starting at `base` if it is relative, with no `.`, `..` or doubled slash.
///
/// `..` means what it does in `cat link/../file`: the parent of the link's target. That takes a
/// look at the disk, so call this with the same rights as the operation itself.
///
/// A final slash stays unless the path is a directory, so that `new/` never becomes a file.
pub fn resolve(base: &Path, path: &str) -> Result<PathBuf> {
    let invalid = |detail: &str| Err(Error::at(ErrorKind::InvalidPath, path, detail));
    let too_long = || invalid(&format!("the path is over {PATH_BYTES} bytes; use a shorter one"));
    if path.is_empty() {
        return invalid("the path is empty; name a file or directory");
    }
    if path.len() > PATH_BYTES {
        return too_long();
    }
    if path.contains('\0') {
        return invalid("a path cannot hold a NUL; remove it");
    }
    let mut resolved = PathBuf::from("/");
    for component in base.join(path).components() {
        match component {
            Component::Normal(name) => resolved.push(name),
            Component::ParentDir => resolved = physical_parent(resolved)?,
            Component::Prefix(_) | Component::RootDir | Component::CurDir => {}
        }
    }
    if (path.ends_with('/') || path.ends_with("/.")) && !resolved.is_dir() {
        resolved.push("");
    }
    if resolved.as_os_str().len() > PATH_BYTES {
        return too_long();
    }
    Ok(resolved)
}

fn physical_parent(mut directory: PathBuf) -> Result<PathBuf> {
    if !fs::metadata(&directory).at(&directory)?.is_dir() {
        return Err(Errno::NOTDIR).at(&directory);
    }
    if directory.is_symlink() {
        directory = fs::canonicalize(&directory).at(&directory)?;
    }
    directory.pop();
    Ok(directory)
}

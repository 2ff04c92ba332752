//! The changes that a sandbox has made to its image, as two parts of a snapshot.
//!
//! The part `root` has each entry that differs from the image's. For each directory among those, the part
//! `listings` has a member with the directory's path and the names in it, each followed by a NUL. Unpacking
//! deletes whatever else the directory has, so a deletion is saved without any list of the image's files.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cap_std::fs::Dir;
use rustix::fs::Stat;

use super::destination::Destination;

pub(super) const ROOT_PART: &str = "root";
pub(super) const LISTINGS_PART: &str = "listings";
/// The largest listing. It has room for a million names of the usual length.
pub(super) const LISTING_BYTES: u64 = 64 << 20;

/// A root file system.
#[derive(Debug, Clone, Copy)]
pub struct Root<'a> {
    /// Where it is.
    pub dir: &'a Path,
    /// The paths from there that are neither packed nor changed, such as those of other mounts.
    pub excluded: &'a [PathBuf],
}

/// Says which entries of a root file system differ from the image's. Paths are relative to the root.
#[derive(Clone, Copy)]
pub struct Changes<'a> {
    /// The file system.
    pub root: Root<'a>,
    /// Returns false if neither the entry nor anything below it can differ.
    pub may_differ: &'a dyn Fn(&Path) -> bool,
    /// Returns whether an entry that may differ does.
    pub differs: &'a dyn Fn(&Path, &Stat) -> bool,
}

impl Root<'_> {
    pub(super) fn excludes(&self, path: &Path) -> bool {
        self.excluded.iter().any(|excluded| path.starts_with(excluded))
    }

    /// Deletes the entry at `path` with all below it, unless that would reach an excluded path.
    pub(super) fn remove(&self, parent: &Dir, name: &OsStr, path: &Path) -> io::Result<()> {
        if self.excluded.iter().any(|excluded| excluded.starts_with(path)) {
            return Ok(());
        }
        if parent.symlink_metadata(name)?.is_dir() {
            remove_around_mounts(parent, name)
        } else {
            parent.remove_file(name)
        }
    }

    /// Deletes an entry that is a directory when the new one is not, or the other way round.
    pub(super) fn make_way(
        &self,
        destination: &Destination<'_>,
        path: &Path,
        for_directory: bool,
    ) -> io::Result<()> {
        let (parent, name) = destination.prepare(path)?;
        match parent.symlink_metadata(name) {
            Ok(old) if old.is_dir() != for_directory => self.remove(&parent, name, path),
            _ => Ok(()),
        }
    }

    /// Deletes the entries of a directory that its listing lacks.
    pub(super) fn apply_listing(
        &self,
        destination: &Destination<'_>,
        path: &Path,
        names: &[u8],
    ) -> io::Result<()> {
        if self.excludes(path) {
            return Ok(());
        }
        let listed: HashSet<&[u8]> = names.split(|&byte| byte == 0).collect();
        let directory = destination.open_directory(path)?;
        let mut unlisted = Vec::new();
        for entry in directory.entries()? {
            unlisted.extend(Some(entry?.file_name()).filter(|name| !listed.contains(name.as_bytes())));
        }
        unlisted.iter().try_for_each(|name| self.remove(&directory, name, &path.join(name)))
    }
}

/// Deletes a directory, but for any mount points in it. Kubernetes mounts a folder for each `VOLUME` of the image,
/// which a snapshot from Docker does not list.
fn remove_around_mounts(parent: &Dir, name: &OsStr) -> io::Result<()> {
    match parent.remove_dir_all(name) {
        Err(cause) if cause.kind() == io::ErrorKind::ResourceBusy => {}
        removed => return removed,
    }
    let directory = parent.open_dir(name)?;
    for entry in directory.entries()?.collect::<io::Result<Vec<_>>>()? {
        if entry.file_type()?.is_dir() {
            remove_around_mounts(&directory, &entry.file_name())?;
        } else {
            entry.remove_file()?;
        }
    }
    Ok(())
}

/// Returns the content of a directory's member in the part `listings`.
pub(super) fn listing(path: &Path, directory: std::fs::File) -> io::Result<Vec<u8>> {
    let mut content = [path.as_os_str().as_bytes(), b"\0"].concat();
    for entry in rustix::fs::Dir::new(directory)? {
        let entry = entry?;
        if !matches!(entry.file_name().to_bytes(), b"." | b"..") {
            content.extend_from_slice(entry.file_name().to_bytes_with_nul());
        }
        if content.len() as u64 > LISTING_BYTES {
            return Err(io::Error::other("it has too many entries to save; spread them over folders"));
        }
    }
    Ok(content)
}

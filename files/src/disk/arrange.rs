//! Making a directory, and moving a file, a link or a tree.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::{Path, PathBuf};

use super::staged::temporary_name;
use crate::error::AtPath;
use crate::{Error, ErrorKind, Result};

/// Makes a directory and its parents. Returns false if there was one already.
pub fn make_directory(path: &Path) -> Result<bool> {
    if path.is_dir() {
        return Ok(false);
    }
    match fs::create_dir_all(path) {
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {
            Err(io::Error::from(io::ErrorKind::NotADirectory)).at(path)
        }
        made => made.at(path).map(|()| true),
    }
}

/// Gives `from` the path `to`, in place of any file or empty directory there, and makes the parents of that.
///
/// Returns false, and moves nothing, if the two are on different mounts. [`move_by_copy`] can then do it.
pub fn rename(from: &Path, to: &Path) -> Result<bool> {
    let source = from.symlink_metadata().at(from)?;
    if source.is_dir() && to != from && to.starts_with(from) {
        return Err(Error::at(
            ErrorKind::InvalidPath,
            to,
            "a directory cannot be moved into itself; choose a path outside it",
        ));
    }
    to.parent().map(make_directory).transpose()?;
    match fs::rename(from, to) {
        Err(cause) if cause.kind() == io::ErrorKind::CrossesDevices => Ok(false),
        renamed => renamed.map(|()| true).map_err(|cause| explain(cause, to)),
    }
}

fn explain(cause: io::Error, to: &Path) -> Error {
    match cause.kind() {
        io::ErrorKind::DirectoryNotEmpty => {
            Error::at(ErrorKind::IsADirectory, to, "a directory that is not empty is there; delete it first")
        }
        _ => Error::io(cause, to),
    }
}

/// Returns the total length of the files at and below `path`, which is the room that a copy may take.
pub fn tree_bytes(path: &Path) -> Result<u64> {
    let mut total = 0u64;
    visit(path, &mut |_, entry| {
        total = total.saturating_add(entry.len());
        Ok(())
    })?;
    Ok(total)
}

/// Moves by making a copy beside `to`, giving it that name, and deleting `from`. Nothing is deleted unless the copy
/// is whole.
pub fn move_by_copy(from: &Path, to: &Path) -> Result<()> {
    // A source that could not be deleted is found out before the destination is replaced.
    let parent = from.parent().unwrap_or(from);
    rustix::fs::accessat(rustix::fs::CWD, parent, rustix::fs::Access::WRITE_OK, rustix::fs::AtFlags::EACCESS)
        .at(from)?;
    let draft = to.with_file_name(temporary_name());
    let placed =
        copy_tree(from, &draft).and_then(|()| fs::rename(&draft, to).map_err(|cause| explain(cause, to)));
    if placed.is_err() {
        let _ = super::delete(&draft);
    }
    placed.and_then(|()| super::delete(from))
}

fn copy_tree(from: &Path, to: &Path) -> Result<()> {
    let mut directories: Vec<(PathBuf, Metadata)> = Vec::new();
    visit(from, &mut |path, entry| {
        let below = path.strip_prefix(from).unwrap_or(path);
        let copy = if path == from { to.to_owned() } else { to.join(below) };
        if entry.is_dir() {
            fs::create_dir(&copy).at(path)?;
            directories.push((copy, entry.clone()));
            Ok(())
        } else if entry.is_symlink() {
            fs::read_link(path).and_then(|target| symlink(target, &copy)).at(path)
        } else {
            let (mut source, _) = super::open(path)?;
            let mut file = File::create_new(&copy).at(path)?;
            // The length is fixed first, so that a file which a command is writing cannot go on for ever.
            io::copy(&mut io::Read::take(&mut source, entry.len()), &mut file).at(path)?;
            copy_attributes(entry, &copy, &file).at(path)
        }
    })?;
    // A directory gets its mode last, since that may forbid writing in it.
    let finish = |(copy, entry): &(PathBuf, Metadata)| {
        File::open(copy).and_then(|opened| copy_attributes(entry, copy, &opened)).at(to)
    };
    directories.iter().rev().try_for_each(finish)
}

fn copy_attributes(source: &Metadata, path: &Path, copy: &File) -> io::Result<()> {
    // Only root can give a file away.
    let _ = lchown(path, Some(source.uid()), Some(source.gid()));
    copy.set_modified(source.modified()?)?;
    copy.set_permissions(source.permissions())
}

/// Calls `each` for `top` and everything below it, directories before their entries. It follows no link.
fn visit(top: &Path, each: &mut dyn FnMut(&Path, &Metadata) -> Result<()>) -> Result<()> {
    let mut pending = vec![top.to_owned()];
    while let Some(path) = pending.pop() {
        let entry = path.symlink_metadata().at(&path)?;
        each(&path, &entry)?;
        if entry.is_dir() {
            for child in fs::read_dir(&path).at(&path)? {
                pending.push(child.at(&path)?.path());
            }
        }
    }
    Ok(())
}

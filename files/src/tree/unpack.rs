//! From an untrusted tar to a directory.

use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cap_std::fs::Dir;
use rustix::fs::{AtFlags, Mode};
use tar::EntryType;

use super::Totals;
use super::destination::{Destination, modified_at};
use super::directories::Directories;
use super::reader::{Member, Reader};
use crate::Result;
use crate::disk::lock::NameLock;
use crate::disk::staged::{Staged, place};

/// Unpacks the tar in `input` over `dir`, which is made if need be. No member can reach outside it.
///
/// Each file is replaced whole or not at all; the members before a failure stay. Pipes and devices
/// are skipped. It returns at the tar's end marker, without waiting for `input` to end.
pub fn unpack(input: impl Read, dir: &Path) -> Result<Totals> {
    let mut unpacker = Unpacker {
        reader: Reader::new(input, dir),
        destination: Destination::create(dir)?,
        directories: Directories::default(),
        totals: Totals::default(),
    };
    let unpacked = unpacker.unpack_all();
    let finished = unpacker.directories.finish(&unpacker.destination, |_| true);
    unpacked.and(finished).map(|()| unpacker.totals)
}

struct Unpacker<'a, R> {
    reader: Reader<'a, R>,
    destination: Destination<'a>,
    directories: Directories,
    totals: Totals,
}

impl<R: Read> Unpacker<'_, R> {
    fn unpack_all(&mut self) -> Result<()> {
        while let Some(member) = self.reader.next()? {
            self.unpack_member(&member)?;
        }
        Ok(())
    }

    fn unpack_member(&mut self, member: &Member) -> Result<()> {
        let path = self.destination.relative_path(&member.name)?;
        let is_destination = path.as_os_str().is_empty();
        let refuse = |fault| Err(self.destination.refuse(OsStr::from_bytes(&member.name).as_ref(), fault));
        match member.kind {
            EntryType::Fifo | EntryType::Char | EntryType::Block => return Ok(()),
            // The destination's own mode is not the tar's to set.
            EntryType::Directory if is_destination => return Ok(()),
            _ if is_destination => return refuse("has no name"),
            EntryType::Regular | EntryType::Continuous => self.unpack_file(&path, member)?,
            EntryType::Directory => self.directories.begin(&self.destination, &path, member)?,
            EntryType::Symlink | EntryType::Link
                if member.link_target.is_empty() || member.link_target.contains(&0) =>
            {
                return refuse("is a link with no valid target");
            }
            EntryType::Symlink => {
                self.unpack_symlink(&path, member).map_err(|error| self.destination.failure(error, &path))?
            }
            EntryType::Link => {
                let original = self.destination.relative_path(&member.link_target)?;
                self.unpack_hard_link(&path, &original)
                    .map_err(|error| self.destination.failure(error, &path))?;
            }
            _ => return refuse("is of a kind that is not supported, such as a sparse file"),
        }
        self.totals.entries += 1;
        Ok(())
    }

    fn unpack_file(&mut self, path: &Path, member: &Member) -> Result<()> {
        let failed = |error| self.destination.failure(error, path);
        let (parent, name) = self.destination.prepare(path).map_err(failed)?;
        let staged = Staged::create(parent.as_fd()).map_err(failed)?;
        self.reader.content(member.size, |chunk| staged.file().write_all(chunk).map_err(failed))?;
        install(staged, &parent, name, member).map_err(failed)?;
        self.totals.bytes += member.size;
        Ok(())
    }

    /// The target may be anywhere. It is only stored, and no later member can pass through it.
    fn unpack_symlink(&self, path: &Path, member: &Member) -> io::Result<()> {
        let (parent, name) = self.destination.prepare(path)?;
        let _lock = NameLock::acquire(&parent, name)?;
        place(&parent, name, |name| rustix::fs::symlinkat(member.link_target.as_slice(), &parent, name))?;
        Ok(rustix::fs::utimensat(&parent, name, &modified_at(member.modified), AtFlags::SYMLINK_NOFOLLOW)?)
    }

    fn unpack_hard_link(&self, path: &Path, original: &Path) -> io::Result<()> {
        let (original_parent, original_name) = self.destination.locate(original)?;
        let (parent, name) = self.destination.prepare(path)?;
        let _lock = NameLock::acquire(&parent, name)?;
        Ok(place(&parent, name, |name| {
            rustix::fs::linkat(&original_parent, original_name, &parent, name, AtFlags::empty())
        })?)
    }
}

fn install(staged: Staged, parent: &Dir, name: &OsStr, member: &Member) -> io::Result<()> {
    rustix::fs::fchmod(staged.file(), Mode::from_raw_mode(member.mode))?;
    rustix::fs::futimens(staged.file(), &modified_at(member.modified))?;
    let _lock = NameLock::acquire(parent, name)?;
    staged.install(parent.as_fd(), name)
}

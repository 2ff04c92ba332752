//! Unpacks an untrusted tar into a directory.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use cap_std::fs::Dir;
use rustix::fs::{AtFlags, FileType, Mode};
use tar::EntryType;

use super::changes::{LISTING_BYTES, LISTINGS_PART, ROOT_PART, Root};
use super::destination::{Destination, modified_at};
use super::directories::Directories;
use super::reader::{Member, Reader};
use super::sparse::write_unless_zero;
use super::{Part, SNAPSHOT_PATH_BYTES, Totals};
use crate::disk::lock::NameLock;
use crate::disk::staged::{Staged, link_replacing};
use crate::limits::PATH_BYTES;
use crate::{Error, Result};

/// Unpacks the tar in `input` over `dir`, which is made if need be. No member can reach outside it.
///
/// Each file is replaced whole or not at all; the members before a failure stay. Pipes and devices
/// are skipped. It returns at the tar's end marker, without waiting for `input` to end.
pub fn unpack(input: impl Read, dir: &Path) -> Result<Totals> {
    unpack_parts(input, &[], &[Part { name: "", dir }], None, false)
}

/// Works like [`unpack`], for what [`super::pack_snapshot`] wrote, less the members named in `notes`.
/// Setuid and setgid are kept, blocks of zeros become holes, and paths may be longer than Linux names.
/// With a `root`, the snapshot's changes are made to that, and every entry gets its owner.
pub fn unpack_snapshot(
    input: impl Read,
    notes: &[&str],
    parts: &[Part<'_>],
    root: Option<Root<'_>>,
) -> Result<Totals> {
    unpack_parts(input, notes, parts, root, true)
}

fn unpack_parts(
    input: impl Read,
    notes: &[&str],
    parts: &[Part<'_>],
    root: Option<Root<'_>>,
    is_snapshot: bool,
) -> Result<Totals> {
    let longest_name = if is_snapshot { SNAPSHOT_PATH_BYTES } else { PATH_BYTES };
    let has_owners = root.is_some();
    let whole = parts.iter().map(|part| (*part, None));
    let parts: Vec<_> =
        whole.chain(root.map(|root| (Part { name: ROOT_PART, dir: root.dir }, Some(root)))).collect();
    let unpackers = parts.iter().map(|&(part, root)| {
        let destination = Destination::create(part.dir, longest_name)?;
        Ok(Unpacker {
            name: part.name,
            is_snapshot,
            has_owners,
            root,
            destination,
            directories: Directories::default(),
            totals: Totals::default(),
        })
    });
    let mut unpackers = unpackers.collect::<Result<Vec<_>>>()?;
    let Some((first, _)) = parts.first() else { return Ok(Totals::default()) };
    let mut outcome = distribute(Reader::new(input, first.dir), notes, &mut unpackers);
    let mut totals = Totals::default();
    for mut unpacker in unpackers {
        outcome = outcome.and(unpacker.directories.finish(&unpacker.destination));
        totals = Totals::new(
            totals.entries + unpacker.totals.entries,
            totals.bytes.saturating_add(unpacker.totals.bytes),
        );
    }
    outcome.map(|()| totals)
}

/// Gives each member to the unpacker of the part that it is in.
fn distribute(
    mut reader: Reader<'_, impl Read>,
    notes: &[&str],
    unpackers: &mut [Unpacker<'_>],
) -> Result<()> {
    while let Some(member) = reader.next()? {
        let path = unpackers[0].destination.relative_path(&member.name)?;
        if let Some(unpacker) = unpackers.iter_mut().find(|unpacker| path.starts_with(unpacker.name)) {
            unpacker.unpack_member(member, &mut reader)?;
        } else if let Some(last) = unpackers.last()
            && let Some(root) = last.root.filter(|_| path.starts_with(LISTINGS_PART))
        {
            last.unpack_listing(root, &member, &mut reader)?;
        } else if notes.iter().any(|note| path == Path::new(note)) || path.as_os_str().is_empty() {
            reader.content(&member, |_, _| Ok(()))?;
        } else {
            return Err(unpackers[0].outsider(&path));
        }
    }
    Ok(())
}

struct Unpacker<'a> {
    /// What its members' names start with.
    name: &'a str,
    is_snapshot: bool,
    has_owners: bool,
    /// This is set for the part that holds the changes to an image.
    root: Option<Root<'a>>,
    destination: Destination<'a>,
    directories: Directories,
    totals: Totals,
}

impl Unpacker<'_> {
    fn path_of(&self, name: &[u8]) -> Result<PathBuf> {
        let path = self.destination.relative_path(name)?;
        path.strip_prefix(self.name).map(Path::to_owned).map_err(|_| self.outsider(&path))
    }

    fn outsider(&self, path: &Path) -> Error {
        self.destination.refuse(path, "is outside the snapshot's folders, or links two of them")
    }

    fn unpack_listing(
        &self,
        root: Root<'_>,
        member: &Member,
        reader: &mut Reader<'_, impl Read>,
    ) -> Result<()> {
        if member.size > LISTING_BYTES {
            return Err(self.destination.refuse(LISTINGS_PART.as_ref(), "has a listing that is too long"));
        }
        let mut content = Vec::new();
        reader.content(member, |data, _| {
            content.extend_from_slice(data);
            Ok(())
        })?;
        // A tar that was packed again by hand also has a member for the part itself, which is empty.
        let Some(end) = memchr::memchr(0, &content) else { return Ok(()) };
        let path = self.destination.relative_path(&content[..end])?;
        let applied = root.apply_listing(&self.destination, &path, &content[end..]);
        applied.map_err(|error| self.destination.failure(error, &path))
    }

    fn unpack_member(&mut self, mut member: Member, reader: &mut Reader<'_, impl Read>) -> Result<()> {
        if !self.is_snapshot {
            member.mode &= 0o1777;
        }
        member.owner = member.owner.filter(|_| self.has_owners);
        let member = &member;
        let path = self.path_of(&member.name)?;
        let is_destination = path.as_os_str().is_empty();
        if let Some(root) = self.root.filter(|_| !is_destination) {
            if root.excludes(&path) {
                return reader.content(member, |_, _| Ok(()));
            }
            let cleared = root.make_way(&self.destination, &path, member.kind == EntryType::Directory);
            cleared.map_err(|error| self.destination.failure(error, &path))?;
        }
        let refuse = |fault| Err(self.destination.refuse(OsStr::from_bytes(&member.name).as_ref(), fault));
        match member.kind {
            EntryType::Fifo | EntryType::Char | EntryType::Block => return Ok(()),
            // The destination's own mode is not the tar's to set.
            EntryType::Directory if is_destination => return Ok(()),
            _ if is_destination => return refuse("has no name"),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                self.unpack_file(&path, member, reader)?
            }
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
                let original = self.path_of(&member.link_target)?;
                self.unpack_hard_link(&path, &original)
                    .map_err(|error| self.destination.failure(error, &path))?;
            }
            _ => return refuse("is of a kind that is not supported"),
        }
        self.totals.entries += 1;
        Ok(())
    }

    fn unpack_file(
        &mut self,
        path: &Path,
        member: &Member,
        reader: &mut Reader<'_, impl Read>,
    ) -> Result<()> {
        let failed = |error| self.destination.failure(error, path);
        let (parent, name) = self.destination.prepare(path).map_err(failed)?;
        let staged = Staged::create(parent.as_fd()).map_err(failed)?;
        let file = staged.file();
        reader.content(member, |data, offset| {
            // A snapshot of format 1 has zeros for holes, and must fit in the room that it took before.
            let written = if self.is_snapshot {
                write_unless_zero(file, data, offset)
            } else {
                file.write_all_at(data, offset)
            };
            written.map_err(failed)
        })?;
        // A file that ends in a hole is still too short at this point.
        if file.metadata().map_err(failed)?.len() < member.file_size {
            file.set_len(member.file_size).map_err(failed)?;
        }
        install(staged, &parent, name, member).map_err(failed)?;
        self.totals.bytes = self.totals.bytes.saturating_add(member.file_size);
        Ok(())
    }

    /// Makes a symbolic link. Its target may be anywhere, since no later member can pass through it.
    fn unpack_symlink(&self, path: &Path, member: &Member) -> io::Result<()> {
        let (parent, name) = self.destination.prepare(path)?;
        let _lock = NameLock::acquire(&parent, name)?;
        link_replacing(&parent, name, |name| {
            rustix::fs::symlinkat(member.link_target.as_slice(), &parent, name)
        })?;
        if let Some(owner) = member.owner {
            owner.give(&parent, name)?;
        }
        Ok(rustix::fs::utimensat(&parent, name, &modified_at(member.modified), AtFlags::SYMLINK_NOFOLLOW)?)
    }

    fn unpack_hard_link(&self, path: &Path, original: &Path) -> io::Result<()> {
        let (original_parent, original_name) = self.destination.locate(original)?;
        let (parent, name) = self.destination.prepare(path)?;
        let _lock = NameLock::acquire(&parent, name)?;
        let before = rustix::fs::statat(&original_parent, original_name, AtFlags::SYMLINK_NOFOLLOW)?;
        link_replacing(&parent, name, |name| {
            rustix::fs::linkat(&original_parent, original_name, &parent, name, AtFlags::empty())
        })?;

        // gVisor's overlay gives a file to whoever links it, which also clears its setuid bit.
        let after = rustix::fs::statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let has_changed =
            (after.st_uid, after.st_gid, after.st_mode) != (before.st_uid, before.st_gid, before.st_mode);
        if has_changed && FileType::from_raw_mode(before.st_mode).is_file() {
            let file = parent.open(name)?;
            std::os::unix::fs::fchown(&file, Some(before.st_uid), Some(before.st_gid))?;
            rustix::fs::fchmod(&file, Mode::from_raw_mode(before.st_mode))?;
        }
        Ok(())
    }
}

fn install(staged: Staged, parent: &Dir, name: &OsStr, member: &Member) -> io::Result<()> {
    if let Some(owner) = member.owner {
        owner.give_open(staged.file())?;
    }
    rustix::fs::fchmod(staged.file(), Mode::from_raw_mode(member.mode))?;
    rustix::fs::futimens(staged.file(), &modified_at(member.modified))?;
    let _lock = NameLock::acquire(parent, name)?;
    staged.install(parent.as_fd(), name)
}

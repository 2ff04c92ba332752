//! Packs a directory into a tar. Commands may change the directory meanwhile, and the tar can still be
//! unpacked.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{FileType, Stat};
use rustix::io::Errno;
use tar::{EntryType, Header};

use super::changes::{Changes, LISTINGS_PART, ROOT_PART, listing};
use super::links::HardLinks;
use super::sparse::{Extent, HOLE_BYTES, Holes, find_extents};
use super::taken::TakenNames;
use super::writer::{Writer, new_header, stored_bytes};
use super::{BUFFER_BYTES, Footprint, Part, SNAPSHOT_PATH_BYTES, Totals};
use crate::deadline::Deadline;
use crate::disk::walk::{Visit, Walk};
use crate::error::AtPath;
use crate::limits::MIB;
use crate::{EntryKind, Error, ErrorKind, Result};

/// A file is packed at most this many times if it keeps being truncated while it is read.
const ATTEMPTS: usize = 3;

/// Writes the contents of `dir` to `out` as a tar, in order of path.
///
/// Pipes, sockets and devices are left out. Anything unreadable is an error, after which the tar
/// has no end marker.
pub fn pack(dir: &Path, out: impl Write) -> Result<Totals> {
    let mut packer = Packer::new(dir, out);
    packer.add_contents(b"", None)?;
    packer.out.finish().map_err(cannot_send(dir))?;
    Ok(packer.totals)
}

/// What goes into a snapshot.
#[derive(Clone, Copy)]
pub struct Contents<'a> {
    /// The name and content of each of the small files that come first.
    pub notes: &'a [(&'a str, &'a str)],
    /// The directories that are packed whole.
    pub parts: &'a [Part<'a>],
    /// The changes to an image. With these, every member also has its owner.
    pub changes: Option<Changes<'a>>,
    /// The most memory that the names of files with several links may take.
    pub link_memory: u32,
    /// How the holes of sparse files are found.
    pub holes: Holes,
}

/// Works like [`pack`], for several directories, with hard links and holes kept.
pub fn pack_snapshot(contents: Contents<'_>, out: impl Write) -> Result<Footprint> {
    let Contents { notes, parts, changes, link_memory, holes } = contents;
    let mut packer = Packer::new(Path::new("/"), out);
    packer.has_owners = changes.is_some();
    for (name, content) in notes {
        packer.add_note(name, content.as_bytes())?;
    }
    let whole = parts.iter().map(|part| (*part, None));
    let root = changes.map(|changes| (Part { name: ROOT_PART, dir: changes.root.dir }, Some(changes)));
    // The root comes first, since a full disk's reserve is open only to the parts that are unpacked directly.
    for (part, changes) in root.into_iter().chain(whole) {
        packer.dir = part.dir;
        packer.snapshot =
            Some(Snapshot { links: HardLinks::default(), link_memory: link_memory as usize, holes });
        let prefix = format!("{}/", part.name);
        let stat = rustix::fs::stat(part.dir).at(part.dir)?;
        packer.add_header(EntryType::Directory, prefix.as_bytes(), b"", &stat)?;
        if changes.is_some() {
            packer.add_listing(Path::new(""), File::open(part.dir).at(part.dir)?)?;
        }
        packer.add_contents(prefix.as_bytes(), changes)?;
    }
    packer.out.finish().map_err(cannot_send(packer.dir))?;
    Ok(packer.footprint)
}

struct Packer<'a, W: Write> {
    dir: &'a Path,
    out: Writer<W>,
    buffer: Vec<u8>,
    /// This is set for a snapshot. Otherwise each name of a file is packed as a copy, and holes as zeros.
    snapshot: Option<Snapshot>,
    has_owners: bool,
    listings: u64,
    taken: TakenNames,
    totals: Totals,
    footprint: Footprint,
}

struct Snapshot {
    holes: Holes,
    links: HardLinks,
    link_memory: usize,
}

impl<'a, W: Write> Packer<'a, W> {
    fn new(dir: &'a Path, out: W) -> Self {
        Self {
            dir,
            out: Writer::new(out),
            buffer: vec![0; BUFFER_BYTES],
            snapshot: None,
            has_owners: false,
            listings: 0,
            taken: TakenNames::default(),
            totals: Totals::default(),
            footprint: Footprint::default(),
        }
    }

    fn add_note(&mut self, name: &str, content: &[u8]) -> Result<()> {
        let mut header = new_header(EntryType::Regular, content.len() as u64);
        header.set_mode(0o644);
        let begun = self.out.header(header, name.as_bytes(), b"");
        let written = begun.and_then(|()| self.out.content(content));
        written.and_then(|()| self.out.pad(content.len() as u64)).map_err(cannot_send(self.dir))
    }

    fn add_listing(&mut self, path: &Path, directory: File) -> Result<()> {
        let content = listing(path, directory).at(&self.dir.join(path))?;
        self.listings += 1;
        self.add_note(&format!("{LISTINGS_PART}/{}", self.listings), &content)
    }

    /// Packs what is below the directory, or with `changes` only what differs from the image.
    fn add_contents(&mut self, prefix: &[u8], changes: Option<Changes<'_>>) -> Result<()> {
        let wanted = |path: &[u8], kind| {
            let path = Path::new(OsStr::from_bytes(path));
            kind != EntryKind::Other
                && changes.is_none_or(|changes| !changes.root.excludes(path) && (changes.may_differ)(path))
        };
        let mut walk = Walk::new(self.dir, Deadline::NEVER, wanted)?;
        if self.snapshot.is_some() {
            walk.allow_long_paths();
        }
        while let Some(visit) = walk.next() {
            match visit {
                Ok(visit) => self.add(prefix, &visit, changes)?,
                Err(error) if Errno::from_io_error(&error).is_some_and(is_gone) => {}
                Err(error) => return Err(Error::io(error, &self.dir.join(walk.position()))),
            }
        }
        Ok(())
    }

    /// Packs what has the name now, which may not be what the walk saw there.
    fn add(&mut self, prefix: &[u8], visit: &Visit<'_>, changes: Option<Changes<'_>>) -> Result<()> {
        let path = self.dir.join(visit.relative_path);
        let name = &[prefix, visit.relative_path.as_os_str().as_bytes()].concat()[..];
        if name.len() > SNAPSHOT_PATH_BYTES {
            let detail = format!("the path is over {SNAPSHOT_PATH_BYTES} bytes; move it up, or delete it");
            return Err(Error::at(ErrorKind::InvalidPath, path, detail));
        }
        if self.taken.is_taken(name) {
            return Ok(());
        }
        let Some(stat) = unless_gone(visit.stat(), &path)? else { return Ok(()) };
        if changes.is_some_and(|changes| !(changes.differs)(visit.relative_path, &stat)) {
            return Ok(());
        }
        let earlier_name = self.snapshot.as_ref().and_then(|snapshot| snapshot.links.earlier_name(&stat));
        match (FileType::from_raw_mode(stat.st_mode), earlier_name) {
            (FileType::Directory, _) if visit.kind == EntryKind::Directory => {
                self.footprint.add(&stat);
                self.add_header(EntryType::Directory, &[name, b"/"].concat(), b"", &stat)?;
                if changes.is_some()
                    && let Some(directory) = unless_gone(visit.open(), &path)?
                    && directory.metadata().at(&path)?.is_dir()
                {
                    self.add_listing(visit.relative_path, directory)?;
                }
                Ok(())
            }
            (FileType::RegularFile | FileType::Symlink, Some(first)) => {
                self.taken.take(name);
                self.add_header(EntryType::Link, name, &first, &stat)
            }
            (FileType::RegularFile, None) => match unless_gone(visit.open(), &path)? {
                Some(file) => self.add_file(name, &file, &path),
                None => Ok(()),
            },
            (FileType::Symlink, None) => {
                let Some(target) = unless_gone(visit.link_target(), &path)? else { return Ok(()) };
                self.add_header(EntryType::Symlink, name, &target, &stat)?;
                self.footprint.add(&stat);
                self.note_packed(name, &stat)
            }
            // This includes a directory that is newer than the listing, like any other new entry.
            _ => Ok(()),
        }
    }

    /// A file that is cut while it is read has to be padded to the size in its header. It is then
    /// packed again, and the later member replaces the padded one.
    fn add_file(&mut self, name: &[u8], file: &File, path: &Path) -> Result<()> {
        let mut stat = rustix::fs::fstat(file).at(path)?;
        if FileType::from_raw_mode(stat.st_mode) != FileType::RegularFile {
            return Ok(());
        }
        let mut attempts = 1;
        while !self.add_version(name, file, &stat, path)? && attempts < ATTEMPTS {
            stat = rustix::fs::fstat(file).at(path)?;
            attempts += 1;
        }
        self.totals.entries += 1;
        self.totals.bytes += stat.st_size as u64;
        self.note_packed(name, &stat)
    }

    /// Returns whether the file still had all that `stat` promised.
    fn add_version(&mut self, name: &[u8], file: &File, stat: &Stat, path: &Path) -> Result<bool> {
        let size = stat.st_size as u64;
        let holes = self.snapshot.as_ref().map(|snapshot| snapshot.holes);
        let sparse = match holes {
            Some(holes) => find_extents(file, stat, holes, &mut self.buffer).at(path)?,
            None => None,
        };
        let begun = match &sparse {
            Some(extents) => {
                let header = self.header_for(EntryType::GNUSparse, stored_bytes(extents), stat);
                self.out.sparse_header(header, name, size, extents)
            }
            None => self.out.header(self.header_for(EntryType::Regular, size, stat), name, b""),
        };
        begun.map_err(cannot_send(self.dir))?;
        let whole = 0..size;
        let extents = sparse.as_deref().unwrap_or(std::slice::from_ref(&whole));
        let mut is_whole = true;
        for extent in extents {
            is_whole &= self.add_extent(file, extent, path)?;
        }
        self.out.pad(stored_bytes(extents)).map_err(cannot_send(self.dir))?;
        let mut on_disk = *stat;
        if holes == Some(Holes::Scan) {
            // A kernel that shows no holes counts blocks for them too.
            on_disk.st_blocks = (stored_bytes(extents).next_multiple_of(HOLE_BYTES) / 512) as _;
        }
        self.footprint.add(&on_disk);
        Ok(is_whole)
    }

    fn add_extent(&mut self, file: &File, extent: &Extent, path: &Path) -> Result<bool> {
        let mut is_whole = true;
        let mut offset = extent.start;
        while offset < extent.end {
            let chunk = &mut self.buffer[..(extent.end - offset).min(BUFFER_BYTES as u64) as usize];
            let mut length = if is_whole { file.read_at(chunk, offset).at(path)? } else { 0 };
            if length == 0 {
                is_whole = false;
                chunk.fill(0);
                length = chunk.len();
            }
            self.out.content(&chunk[..length]).map_err(cannot_send(self.dir))?;
            offset += length as u64;
        }
        Ok(is_whole)
    }

    fn add_header(&mut self, kind: EntryType, name: &[u8], target: &[u8], stat: &Stat) -> Result<()> {
        self.totals.entries += 1;
        self.out.header(self.header_for(kind, 0, stat), name, target).map_err(cannot_send(self.dir))
    }

    fn header_for(&self, kind: EntryType, size: u64, stat: &Stat) -> Header {
        let mut header = new_header(kind, size);
        header.set_mode(stat.st_mode & 0o7777);
        header.set_mtime(stat.st_mtime.max(0) as u64);
        if self.has_owners {
            header.set_uid(stat.st_uid.into());
            header.set_gid(stat.st_gid.into());
        }
        header
    }

    fn note_packed(&mut self, name: &[u8], stat: &Stat) -> Result<()> {
        self.taken.take(name);
        let Some(Snapshot { links, link_memory, .. }) = &mut self.snapshot else { return Ok(()) };
        links.remember(name, stat);
        if links.memory() > *link_memory {
            let detail = format!(
                "the names of its files with hard links take over {} MiB; delete some, or use a template with more `memory`",
                *link_memory / MIB
            );
            return Err(Error::at(ErrorKind::TooLarge, self.dir, detail));
        }
        Ok(())
    }
}

/// An entry that was deleted or replaced after it was seen is left out.
fn unless_gone<T>(result: Result<T, Errno>, path: &Path) -> Result<Option<T>> {
    match result {
        Err(errno) if is_gone(errno) => Ok(None),
        result => result.map(Some).at(path),
    }
}

/// Besides "not found", these say that a directory, a file or a link has become something else.
fn is_gone(errno: Errno) -> bool {
    matches!(errno, Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NXIO | Errno::INVAL)
}

fn cannot_send(dir: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::at(ErrorKind::Io, dir, format!("its tar could not be sent ({error}); try again"))
}

//! From a directory to a tar.
//!
//! `tar::Builder` does not fit: it writes the end marker when dropped, which would pass off a
//! failed pack as a whole one.

use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{FileType, Stat};
use rustix::io::Errno;
use tar::{EntryType, Header};

use super::links::HardLinks;
use super::{BLOCK_BYTES, BUFFER_BYTES, Part, Totals, padding};
use crate::deadline::Deadline;
use crate::disk::walk::{Visit, Walk};
use crate::error::AtPath;
use crate::{EntryKind, Error, ErrorKind, Result};

/// Writes the contents of `dir` to `out` as a tar, in order of path.
///
/// Pipes, sockets and devices are left out. Anything unreadable is an error, after which the tar
/// has no end marker.
pub fn pack(dir: &Path, out: impl Write) -> Result<Totals> {
    let mut packer = Packer::new(dir, out);
    packer.add_contents(b"")?;
    packer.finish()
}

/// Like [`pack`], for several directories, with hard links kept. The first member is a file of
/// the name and content in `marker`.
pub fn pack_snapshot(marker: (&str, &str), parts: &[Part<'_>], out: impl Write) -> Result<Totals> {
    let mut packer = Packer::new(Path::new("/"), out);
    let mut header = new_header(EntryType::Regular, marker.1.len() as u64);
    header.set_mode(0o644);
    packer.send_named(header, marker.0.as_bytes(), b"")?;
    packer.send_content(marker.1.as_bytes(), marker.1.len() as u64, packer.dir)?;
    for part in parts {
        let prefix = format!("{}/", part.name);
        (packer.dir, packer.links) = (part.dir, Some(HardLinks::default()));
        let stat = rustix::fs::stat(part.dir).at(part.dir)?;
        packer.send_header(EntryType::Directory, prefix.as_bytes(), b"", &stat)?;
        packer.add_contents(prefix.as_bytes())?;
    }
    packer.finish()
}

struct Packer<'a, W: Write> {
    dir: &'a Path,
    out: BufWriter<W>,
    buffer: Vec<u8>,
    /// Without this, each name of a file is packed as a copy.
    links: Option<HardLinks>,
    totals: Totals,
}

impl<'a, W: Write> Packer<'a, W> {
    fn new(dir: &'a Path, out: W) -> Self {
        let out = BufWriter::with_capacity(BUFFER_BYTES, out);
        Self { dir, out, buffer: vec![0; BUFFER_BYTES], links: None, totals: Totals::default() }
    }

    fn add_contents(&mut self, prefix: &[u8]) -> Result<()> {
        let mut walk = Walk::new(self.dir, Deadline::NEVER, |_, kind| kind != EntryKind::Other)?;
        while let Some(visit) = walk.next() {
            match visit {
                Ok(visit) => self.add(prefix, &visit)?,
                Err(error) => return Err(Error::io(error, &self.dir.join(walk.position()))),
            }
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Totals> {
        self.send(&[0; 2 * BLOCK_BYTES])?;
        self.out.flush().map_err(|error| cannot_send(self.dir, error))?;
        Ok(self.totals)
    }

    fn add(&mut self, prefix: &[u8], visit: &Visit<'_>) -> Result<()> {
        let path = self.dir.join(visit.relative_path);
        let name = &[prefix, visit.relative_path.as_os_str().as_bytes()].concat()[..];
        match visit.kind {
            EntryKind::File => {
                let Some(file) = unless_gone(visit.open(), &path)? else {
                    return Ok(());
                };
                let stat = rustix::fs::fstat(&file).at(&path)?;
                if let Some(first) = self.links.as_mut().and_then(|links| links.earlier_name(name, &stat)) {
                    self.send_header(EntryType::Link, name, &first, &stat)?;
                } else if FileType::from_raw_mode(stat.st_mode) == FileType::RegularFile {
                    self.send_header(EntryType::Regular, name, b"", &stat)?;
                    self.send_content(file, stat.st_size as u64, &path)?;
                }
            }
            EntryKind::Directory => {
                if let Some(stat) = unless_gone(visit.stat(), &path)? {
                    self.send_header(EntryType::Directory, &[name, b"/"].concat(), b"", &stat)?;
                }
            }
            EntryKind::Symlink => {
                if let Some(stat) = unless_gone(visit.stat(), &path)?
                    && let Some(target) = unless_gone(visit.link_target(), &path)?
                {
                    self.send_header(EntryType::Symlink, name, &target, &stat)?;
                }
            }
            EntryKind::Other => {}
        }
        Ok(())
    }

    fn send_header(&mut self, kind: EntryType, name: &[u8], target: &[u8], stat: &Stat) -> Result<()> {
        let mut header = new_header(kind, if kind.is_file() { stat.st_size as u64 } else { 0 });
        header.set_mode(stat.st_mode & 0o7777);
        header.set_mtime(stat.st_mtime.max(0) as u64);
        self.send_named(header, name, target)
    }

    fn send_named(&mut self, mut header: Header, name: &[u8], target: &[u8]) -> Result<()> {
        let fields = header.as_old_mut();
        self.fill_name(&mut fields.name, name, EntryType::GNULongName)?;
        self.fill_name(&mut fields.linkname, target, EntryType::GNULongLink)?;
        header.set_cksum();
        self.totals.entries += 1;
        self.send(header.as_bytes())
    }

    /// Puts `name` in a header's `field`, and sends all of it ahead in a `record` if it is too long.
    fn fill_name(&mut self, field: &mut [u8], name: &[u8], record: EntryType) -> Result<()> {
        let fitting = name.len().min(field.len());
        field[..fitting].copy_from_slice(&name[..fitting]);
        if fitting == name.len() {
            return Ok(());
        }
        const RECORD_NAME: &[u8] = b"././@LongLink";
        let size_with_nul = name.len() as u64 + 1;
        let mut header = new_header(record, size_with_nul);
        header.as_old_mut().name[..RECORD_NAME.len()].copy_from_slice(RECORD_NAME);
        header.set_cksum();
        self.send(header.as_bytes())?;
        self.send(name)?;
        self.send(&[0; BLOCK_BYTES][..1 + padding(size_with_nul)])
    }

    /// Sends exactly the `size` that the header promised, however the file changes meanwhile.
    fn send_content(&mut self, file: impl Read, size: u64, path: &Path) -> Result<()> {
        let mut content = file.chain(io::repeat(0));
        let mut left = size;
        while left > 0 {
            let chunk = &mut self.buffer[..left.min(BUFFER_BYTES as u64) as usize];
            content.read_exact(chunk).at(path)?;
            self.out.write_all(chunk).map_err(|error| cannot_send(self.dir, error))?;
            left -= chunk.len() as u64;
        }
        self.totals.bytes += size;
        self.send(&[0; BLOCK_BYTES][..padding(size)])
    }

    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.out.write_all(bytes).map_err(|error| cannot_send(self.dir, error))
    }
}

fn new_header(kind: EntryType, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(0);
    header.set_uid(0);
    header.set_gid(0);
    header
}

/// An entry that was deleted after the walk saw it is simply left out.
fn unless_gone<T>(result: Result<T, Errno>, path: &Path) -> Result<Option<T>> {
    match result {
        Err(Errno::NOENT) => Ok(None),
        result => result.map(Some).at(path),
    }
}

fn cannot_send(dir: &Path, error: io::Error) -> Error {
    Error::at(ErrorKind::Io, dir, format!("its tar could not be sent ({error}); try again"))
}

//! Reading the members of an untrusted tar.
//!
//! `tar::Archive` does not fit: it reads long names of any size into memory, and takes a stream
//! that stops between two members for a whole one.

use std::fmt::Display;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header, PaxExtensions};

use super::destination::Owner;
use super::sparse::{Extent, MAX_EXTENTS};
use super::writer::stored_bytes;
use super::{BLOCK_BYTES, BUFFER_BYTES, padding};
use crate::limits::TAR_RECORD_BYTES;
use crate::{Error, ErrorKind, Result};

/// A member's header, with the records before it applied.
pub(super) struct Member {
    pub(super) kind: EntryType,
    pub(super) name: Vec<u8>,
    pub(super) link_target: Vec<u8>,
    /// The length of its content in the tar.
    pub(super) size: u64,
    /// The length of its file, which is greater if that has holes.
    pub(super) file_size: u64,
    /// Where in the file the content goes, in order.
    pub(super) extents: Vec<Extent>,
    pub(super) mode: u32,
    /// In seconds since 1970.
    pub(super) modified: i64,
    /// The owner that it is to be given, if any.
    pub(super) owner: Option<Owner>,
}

/// What long-name and pax records say about the next member.
#[derive(Default)]
struct Overrides {
    name: Option<Vec<u8>>,
    link_target: Option<Vec<u8>>,
    size: Option<u64>,
    modified: Option<i64>,
}

pub(super) struct Reader<'a, R> {
    input: BufReader<R>,
    /// Where the tar is going, for messages.
    dir: &'a Path,
}

impl<'a, R: Read> Reader<'a, R> {
    pub(super) fn new(input: R, dir: &'a Path) -> Self {
        Self { input: BufReader::with_capacity(BUFFER_BYTES, input), dir }
    }

    /// Returns the next member, or `None` at the end marker. Its content must be read before the next call.
    pub(super) fn next(&mut self) -> Result<Option<Member>> {
        let mut overrides = Overrides::default();
        loop {
            let Some(header) = self.header()? else {
                return match self.header()? {
                    None => Ok(None),
                    Some(_) => Err(self.invalid("has an empty block among its members")),
                };
            };
            match header.entry_type() {
                EntryType::GNULongName => overrides.name = Some(self.long_name(&header)?),
                EntryType::GNULongLink => overrides.link_target = Some(self.long_name(&header)?),
                EntryType::XHeader => {
                    let records = self.record(&header)?;
                    self.apply_pax(&records, &mut overrides)?;
                }
                EntryType::XGlobalHeader => _ = self.record(&header)?,
                _ => {
                    let mut member = member(&header, overrides).map_err(|_| self.malformed())?;
                    if member.kind == EntryType::GNUSparse {
                        self.read_extents(&header, &mut member)?;
                    }
                    return Ok(Some(member));
                }
            }
        }
    }

    /// Gives `sink` each piece of the latest member's content, with its offset in the file.
    pub(super) fn content(
        &mut self,
        member: &Member,
        mut sink: impl FnMut(&[u8], u64) -> Result<()>,
    ) -> Result<()> {
        for extent in &member.extents {
            self.extent(extent, &mut sink)?;
        }
        self.fill(&mut [0; BLOCK_BYTES][..padding(member.size)])
    }

    fn extent(&mut self, extent: &Extent, mut sink: impl FnMut(&[u8], u64) -> Result<()>) -> Result<()> {
        let mut offset = extent.start;
        while offset < extent.end {
            let buffer = match self.input.fill_buf() {
                Ok([]) => return Err(self.cut_short()),
                Ok(buffer) => buffer,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(self.cannot_receive(error)),
            };
            let length = (extent.end - offset).min(buffer.len() as u64) as usize;
            sink(&buffer[..length], offset)?;
            self.input.consume(length);
            offset += length as u64;
        }
        Ok(())
    }

    /// Reads a sparse member's list of extents, which begins in its header and may go on after it.
    fn read_extents(&mut self, header: &Header, member: &mut Member) -> Result<()> {
        let fields = header.as_gnu().ok_or_else(|| self.bad_extents())?;
        member.file_size = fields.real_size().map_err(|_| self.bad_extents())?;
        member.extents.clear();
        add_extents(&fields.sparse, member).ok_or_else(|| self.bad_extents())?;
        let mut is_extended = fields.is_extended();
        while is_extended {
            let mut block = GnuExtSparseHeader::new();
            self.fill(block.as_mut_bytes())?;
            add_extents(block.sparse(), member).ok_or_else(|| self.bad_extents())?;
            is_extended = block.is_extended();
        }
        if stored_bytes(&member.extents) != member.size || i64::try_from(member.file_size).is_err() {
            return Err(self.bad_extents());
        }
        Ok(())
    }

    /// Reads the next header, and returns `None` for a block of zeros.
    fn header(&mut self) -> Result<Option<Header>> {
        let mut header = Header::new_old();
        self.fill(header.as_mut_bytes())?;
        if *header.as_bytes() == [0; BLOCK_BYTES] {
            return Ok(None);
        }
        let stated = header.cksum().map_err(|_| self.malformed())?;
        header.set_cksum();
        if header.cksum().ok() != Some(stated) {
            return Err(self.malformed());
        }
        Ok(Some(header))
    }

    fn record(&mut self, header: &Header) -> Result<Vec<u8>> {
        let size = header.entry_size().map_err(|_| self.malformed())?;
        if size > TAR_RECORD_BYTES {
            return Err(
                self.invalid(format!("has a long-name or pax record of over {TAR_RECORD_BYTES} bytes"))
            );
        }
        let mut record = vec![0; size as usize + padding(size)];
        self.fill(&mut record)?;
        record.truncate(size as usize);
        Ok(record)
    }

    fn long_name(&mut self, header: &Header) -> Result<Vec<u8>> {
        let mut name = self.record(header)?;
        name.truncate(memchr::memchr(0, &name).unwrap_or(name.len()));
        Ok(name)
    }

    fn apply_pax(&self, records: &[u8], overrides: &mut Overrides) -> Result<()> {
        for record in PaxExtensions::new(records) {
            let record = record.map_err(|_| self.malformed())?;
            let whole_part = || record.value().ok()?.split('.').next();
            match record.key_bytes() {
                b"path" => overrides.name = Some(record.value_bytes().to_vec()),
                b"linkpath" => overrides.link_target = Some(record.value_bytes().to_vec()),
                b"size" => {
                    let size = whole_part().and_then(|digits| digits.parse().ok());
                    overrides.size = Some(size.ok_or_else(|| self.malformed())?);
                }
                b"mtime" => overrides.modified = whole_part().and_then(|digits| digits.parse().ok()),
                key if key.starts_with(b"GNU.sparse.") => {
                    return Err(
                        self.invalid("has a sparse member in pax format, and only GNU's is supported")
                    );
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn fill(&mut self, buffer: &mut [u8]) -> Result<()> {
        self.input.read_exact(buffer).map_err(|error| self.cannot_receive(error))
    }

    fn cannot_receive(&self, error: io::Error) -> Error {
        if error.kind() == io::ErrorKind::UnexpectedEof {
            return self.cut_short();
        }
        Error::at(ErrorKind::Io, self.dir, format!("the tar could not be received ({error}); send it again"))
    }

    fn cut_short(&self) -> Error {
        self.invalid("stops before its end marker")
    }

    fn bad_extents(&self) -> Error {
        self.invalid(format!("has a sparse member that is malformed, or has over {MAX_EXTENTS} parts"))
    }

    fn malformed(&self) -> Error {
        self.invalid("has a malformed header")
    }

    fn invalid(&self, fault: impl Display) -> Error {
        let detail = format!("the tar {fault}; send a whole, plain, uncompressed tar");
        Error::at(ErrorKind::InvalidArchive, self.dir, detail)
    }
}

/// Gives `None` unless the extents are in order, inside the file, and not too many.
fn add_extents(fields: &[GnuSparseHeader], member: &mut Member) -> Option<()> {
    for field in fields.iter().filter(|field| !field.is_empty()) {
        let start = field.offset().ok()?;
        let end = start.checked_add(field.length().ok()?)?;
        let previous_end = member.extents.last().map_or(0, |previous| previous.end);
        if start < previous_end || end > member.file_size || member.extents.len() >= MAX_EXTENTS {
            return None;
        }
        member.extents.push(start..end);
    }
    Some(())
}

fn member(header: &Header, overrides: Overrides) -> io::Result<Member> {
    let size = overrides.size.map_or_else(|| header.entry_size(), Ok)?;
    Ok(Member {
        kind: header.entry_type(),
        name: overrides.name.unwrap_or_else(|| header.path_bytes().into_owned()),
        link_target: overrides
            .link_target
            .or_else(|| header.link_name_bytes().map(Into::into))
            .unwrap_or_default(),
        size,
        file_size: size,
        extents: std::iter::once(0..size).collect(),
        mode: header.mode()? & 0o7777,
        owner: header.uid().ok().zip(header.gid().ok()).and_then(|(uid, gid)| Owner::new(uid, gid)),
        // The cast restores a time before 1970, which GNU tar stores in two's complement.
        modified: overrides.modified.map_or_else(|| header.mtime().map(|time| time as i64), Ok)?,
    })
}

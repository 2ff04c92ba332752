//! Reading the members of an untrusted tar.
//!
//! `tar::Archive` does not fit: it reads long names of any size into memory, and takes a stream
//! that stops between two members for a whole one.

use std::fmt::Display;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use tar::{EntryType, Header, PaxExtensions};

use super::{BLOCK_BYTES, BUFFER_BYTES, padding};
use crate::limits::TAR_RECORD_BYTES;
use crate::{Error, ErrorKind, Result};

/// A member's header, with the records before it applied.
pub(super) struct Member {
    pub(super) kind: EntryType,
    pub(super) name: Vec<u8>,
    pub(super) link_target: Vec<u8>,
    pub(super) size: u64,
    pub(super) mode: u32,
    /// In seconds since 1970.
    pub(super) modified: i64,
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

    /// The next member, or `None` at the end marker. Its content must be read before the next call.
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
                    return member(&header, overrides).map(Some).map_err(|_| self.malformed());
                }
            }
        }
    }

    /// Gives `sink` the content of the latest member, which is `size` long.
    pub(super) fn content(&mut self, size: u64, mut sink: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut left = size;
        while left > 0 {
            let buffer = match self.input.fill_buf() {
                Ok([]) => return Err(self.cut_short()),
                Ok(buffer) => buffer,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(self.cannot_receive(error)),
            };
            let length = left.min(buffer.len() as u64) as usize;
            sink(&buffer[..length])?;
            self.input.consume(length);
            left -= length as u64;
        }
        self.fill(&mut [0; BLOCK_BYTES][..padding(size)])
    }

    /// `None` for a block of zeros.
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
                    return Err(self.invalid("has a sparse member, which is not supported"));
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

    fn malformed(&self) -> Error {
        self.invalid("has a malformed header")
    }

    fn invalid(&self, fault: impl Display) -> Error {
        let detail = format!("the tar {fault}; send a whole, plain, uncompressed tar");
        Error::at(ErrorKind::InvalidArchive, self.dir, detail)
    }
}

fn member(header: &Header, overrides: Overrides) -> io::Result<Member> {
    Ok(Member {
        kind: header.entry_type(),
        name: overrides.name.unwrap_or_else(|| header.path_bytes().into_owned()),
        link_target: overrides
            .link_target
            .or_else(|| header.link_name_bytes().map(Into::into))
            .unwrap_or_default(),
        size: overrides.size.map_or_else(|| header.entry_size(), Ok)?,
        mode: header.mode()? & 0o7777,
        // The cast restores a time before 1970, which GNU tar stores in two's complement.
        modified: overrides.modified.map_or_else(|| header.mtime().map(|time| time as i64), Ok)?,
    })
}

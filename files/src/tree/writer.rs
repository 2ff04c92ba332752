//! Writing the members of a GNU tar.
//!
//! `tar::Builder` does not fit: it writes the end marker when dropped, which would pass off a
//! failed pack as a whole one.

use std::io::{self, BufWriter, Write};

use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

use super::sparse::Extent;
use super::{BLOCK_BYTES, BUFFER_BYTES, padding};

pub(super) struct Writer<W: Write>(BufWriter<W>);

impl<W: Write> Writer<W> {
    pub(super) fn new(out: W) -> Self {
        Self(BufWriter::with_capacity(BUFFER_BYTES, out))
    }

    /// Begins a member. `target` is empty unless it is a link.
    pub(super) fn header(&mut self, mut header: Header, name: &[u8], target: &[u8]) -> io::Result<()> {
        let fields = header.as_old_mut();
        self.fill_name(&mut fields.name, name, EntryType::GNULongName)?;
        self.fill_name(&mut fields.linkname, target, EntryType::GNULongLink)?;
        header.set_cksum();
        self.0.write_all(header.as_bytes())
    }

    /// Begins a file of which only `extents` are stored, in the format of `tar --sparse`.
    pub(super) fn sparse_header(
        &mut self,
        mut header: Header,
        name: &[u8],
        size: u64,
        extents: &[Extent],
    ) -> io::Result<()> {
        // GNU tar takes the file's length from the last extent, which may be empty.
        let mut extents = extents.iter().cloned().chain(std::iter::once(size..size)).peekable();
        if let Some(fields) = header.as_gnu_mut() {
            fields.set_real_size(size);
            fill_extents(&mut fields.sparse, &mut extents);
            fields.set_is_extended(extents.peek().is_some());
        }
        self.header(header, name, b"")?;
        while extents.peek().is_some() {
            let mut block = GnuExtSparseHeader::new();
            fill_extents(block.sparse_mut(), &mut extents);
            block.set_is_extended(extents.peek().is_some());
            self.0.write_all(block.as_bytes())?;
        }
        Ok(())
    }

    pub(super) fn content(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all(bytes)
    }

    /// Ends a member whose content was `size` long.
    pub(super) fn pad(&mut self, size: u64) -> io::Result<()> {
        self.0.write_all(&[0; BLOCK_BYTES][..padding(size)])
    }

    pub(super) fn finish(&mut self) -> io::Result<()> {
        self.0.write_all(&[0; 2 * BLOCK_BYTES])?;
        self.0.flush()
    }

    /// Puts `name` in a header's `field`, and sends all of it ahead in a `record` if it is too long.
    fn fill_name(&mut self, field: &mut [u8], name: &[u8], record: EntryType) -> io::Result<()> {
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
        self.0.write_all(header.as_bytes())?;
        self.0.write_all(name)?;
        self.0.write_all(&[0; BLOCK_BYTES][..1 + padding(size_with_nul)])
    }
}

fn fill_extents(fields: &mut [GnuSparseHeader], extents: &mut impl Iterator<Item = Extent>) {
    for (field, extent) in fields.iter_mut().zip(extents) {
        field.set_offset(extent.start);
        field.set_length(extent.end - extent.start);
    }
}

pub(super) fn stored_bytes(extents: &[Extent]) -> u64 {
    extents.iter().map(|extent| extent.end - extent.start).sum()
}

pub(super) fn new_header(kind: EntryType, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(0);
    header.set_uid(0);
    header.set_gid(0);
    header
}

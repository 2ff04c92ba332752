//! Finds out how much of a file is on other blocks than the same parts of another file.

use std::{collections::VecDeque, fs::File, io, os::fd::AsRawFd};

const FS_IOC_FIEMAP: u32 = 0xC020_660B;
const FIEMAP_EXTENT_UNWRITTEN: u32 = 0x800;
const BATCH: usize = 256;

/// The kernel's `fiemap_extent`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Extent {
    logical: u64,
    physical: u64,
    length: u64,
    reserved_wide: [u64; 2],
    flags: u32,
    reserved: [u32; 3],
}

impl Extent {
    fn end(&self) -> u64 {
        self.logical + self.length
    }

    fn bytes_shared_with(&self, other: &Self) -> u64 {
        let shift = |extent: &Self| extent.physical.wrapping_sub(extent.logical);
        if shift(self) != shift(other) {
            return 0;
        }
        self.end().min(other.end()).saturating_sub(self.logical.max(other.logical))
    }
}

/// The kernel's `fiemap`.
#[repr(C)]
struct Request {
    start: u64,
    length: u64,
    flags: u32,
    found: u32,
    room: u32,
    reserved: u32,
    extents: [Extent; BATCH],
}

/// Reads a file's written extents in order, a batch at a time.
struct Extents<'a> {
    /// This is `None` once the last batch has been read.
    file: Option<&'a File>,
    position: u64,
    batch: VecDeque<Extent>,
}

impl<'a> Extents<'a> {
    fn of(file: Option<&'a File>) -> Self {
        Self { file, position: 0, batch: VecDeque::new() }
    }

    fn next(&mut self) -> io::Result<Option<Extent>> {
        while let Some(file) = self.file.filter(|_| self.batch.is_empty()) {
            let mut request = Request {
                start: self.position,
                length: u64::MAX,
                flags: 0,
                found: 0,
                room: BATCH as u32,
                reserved: 0,
                extents: [Extent::default(); BATCH],
            };
            // SAFETY: the request has room for as many extents as it says.
            if unsafe { libc::ioctl(file.as_raw_fd(), FS_IOC_FIEMAP as _, &raw mut request) } < 0 {
                return Err(io::Error::last_os_error());
            }
            let found = &request.extents[..request.found as usize];
            match found.last().filter(|_| found.len() == BATCH) {
                Some(last) => self.position = last.end(),
                None => self.file = None,
            }
            self.batch.extend(found.iter().filter(|extent| extent.flags & FIEMAP_EXTENT_UNWRITTEN == 0));
        }
        Ok(self.batch.pop_front())
    }
}

/// A clone has each shared block at the same offset as its original, so one pass over both files finds them all.
pub(super) fn unshared_bytes(file: &File, other: Option<&File>) -> io::Result<u64> {
    let (mut own, mut others) = (Extents::of(Some(file)), Extents::of(other));
    let mut next_other = others.next()?;
    let mut total = 0;
    while let Some(extent) = own.next()? {
        total += extent.length;
        while let Some(other) = next_other.filter(|other| other.logical < extent.end()) {
            total -= extent.bytes_shared_with(&other);
            if other.end() > extent.end() {
                break;
            }
            next_other = others.next()?;
        }
    }
    Ok(total)
}

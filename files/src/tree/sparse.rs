//! Files with holes: finding the parts that hold data, and writing them so that holes stay holes.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, Stat, seek};
use rustix::io::Errno;

/// The most parts that one file is stored in. Their list takes 4 MiB.
pub(super) const MAX_EXTENTS: usize = 1 << 18;
/// The block of common file systems, and so the smallest hole that saves room.
pub(super) const HOLE_BYTES: u64 = 4096;
const ZEROS: [u8; HOLE_BYTES as usize] = [0; HOLE_BYTES as usize];

/// A range of a file that holds data.
pub(super) type Extent = Range<u64>;

/// How the holes of sparse files are found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holes {
    /// The kernel says where they are.
    Ask,
    /// Files are read, and each block of zeros counts as a hole. This is for a kernel that shows no holes,
    /// such as gVisor.
    Scan,
}

/// Returns the file's extents in order, or `None` if it has no holes.
pub(super) fn find_extents(
    file: &File,
    stat: &Stat,
    holes: Holes,
    buffer: &mut [u8],
) -> io::Result<Option<Vec<Extent>>> {
    let size = stat.st_size as u64;
    let extents = match holes {
        Holes::Ask if (stat.st_blocks as u64) * 512 < size => {
            collect_extents(|offset| next_extent(file, offset, size))?
        }
        Holes::Scan if size >= 2 * HOLE_BYTES => {
            let mut scan = Scan { file, size, buffer, buffered: 0..0 };
            collect_extents(|offset| scan.next_block_with_data(offset))?
        }
        _ => return Ok(None),
    };
    let is_dense = extents.first().is_some_and(|first| *first == (0..size));
    Ok((!is_dense).then_some(extents))
}

/// Joins the extents that `next` finds, each at or after the offset that it is given.
fn collect_extents(mut next: impl FnMut(u64) -> io::Result<Option<Extent>>) -> io::Result<Vec<Extent>> {
    let mut extents: Vec<Extent> = Vec::new();
    let mut smallest_hole = 1;
    let mut offset = 0;
    while let Some(extent) = next(offset)? {
        offset = extent.end;
        match extents.last_mut() {
            Some(last) if extent.start - last.end < smallest_hole => last.end = extent.end,
            _ => extents.push(extent),
        }
        // Small holes are then stored as zeros, of which unpacking makes holes again.
        while extents.len() >= MAX_EXTENTS {
            smallest_hole = (smallest_hole * 2).max(2 * HOLE_BYTES);
            close_holes_under(smallest_hole, &mut extents);
        }
    }
    Ok(extents)
}

/// Finds a file's data by reading all of it.
struct Scan<'a> {
    file: &'a File,
    size: u64,
    buffer: &'a mut [u8],
    /// The part of the file that the buffer holds.
    buffered: Range<u64>,
}

impl Scan<'_> {
    fn next_block_with_data(&mut self, mut offset: u64) -> io::Result<Option<Extent>> {
        while offset < self.size {
            let end = (offset + HOLE_BYTES).min(self.size);
            if end > self.buffered.end {
                self.buffered = offset..offset + self.file.read_at(self.buffer, offset)? as u64;
            }
            let start = (offset - self.buffered.start) as usize;
            let length = (end - offset) as usize;
            // A block that could not be read whole counts as data, so that nothing is left out.
            if end > self.buffered.end || self.buffer[start..start + length] != ZEROS[..length] {
                return Ok(Some(offset..end));
            }
            offset = end;
        }
        Ok(None)
    }
}

fn next_extent(file: &File, offset: u64, size: u64) -> io::Result<Option<Extent>> {
    let found = seek(file, SeekFrom::Data(offset))
        .and_then(|start| seek(file, SeekFrom::Hole(start)).map(|end| start..end));
    let extent = match found {
        // No data is left, perhaps because the file has been cut meanwhile.
        Err(Errno::NXIO) => return Ok(None),
        // The file system does not say where its holes are.
        Err(Errno::INVAL | Errno::OPNOTSUPP) => offset..size,
        found => found?,
    };
    // Other readers of tars need extents that are whole blocks, except at the file's end.
    let start = (extent.start / HOLE_BYTES * HOLE_BYTES).max(offset);
    let end = extent.end.max(start + 1).next_multiple_of(HOLE_BYTES).min(size);
    Ok((start < end).then_some(start..end))
}

fn close_holes_under(bytes: u64, extents: &mut Vec<Extent>) {
    extents.dedup_by(|next, kept| {
        let is_near = next.start - kept.end < bytes;
        if is_near {
            kept.end = next.end;
        }
        is_near
    });
}

/// Writes `data` at `offset` of a new file, leaving out each block that holds only zeros.
pub(super) fn write_unless_zero(file: &File, data: &[u8], offset: u64) -> io::Result<()> {
    let mut unwritten = 0;
    let mut start = 0;
    while start < data.len() {
        let to_boundary = HOLE_BYTES - (offset + start as u64) % HOLE_BYTES;
        let end = data.len().min(start + to_boundary as usize);
        if data[start..end] == ZEROS[..end - start] {
            file.write_all_at(&data[unwritten..start], offset + unwritten as u64)?;
            unwritten = end;
        }
        start = end;
    }
    file.write_all_at(&data[unwritten..], offset + unwritten as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reading_a_file_finds_the_blocks_that_hold_data() {
        let file = tempfile::tempfile().unwrap();
        let size = (1 << 20) + 10;
        for offset in [4095, 4096, 300_000, size - 1] {
            file.write_all_at(b"x", offset).unwrap();
        }
        let mut scan = Scan { file: &file, size, buffer: &mut [0; 3 * 4096], buffered: 0..0 };
        let extents = collect_extents(|offset| scan.next_block_with_data(offset)).unwrap();
        assert_eq!(extents, [0..8192, 299_008..303_104, 1 << 20..size]);
    }

    #[test]
    fn closing_small_holes_keeps_all_data_and_the_large_holes() {
        let mut extents = vec![0..1, 2..3, 4..5, 100..101, 102..103];
        close_holes_under(2, &mut extents);
        assert_eq!(extents, [0..5, 100..103]);
    }
}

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
const HOLE_BYTES: u64 = 4096;

/// A range of a file that holds data.
pub(super) type Extent = Range<u64>;

/// Returns the file's extents in order, or `None` if it has no holes.
pub(super) fn find_extents(file: &File, stat: &Stat) -> io::Result<Option<Vec<Extent>>> {
    let size = stat.st_size as u64;
    if stat.st_blocks as u64 * 512 >= size {
        return Ok(None);
    }
    let mut extents: Vec<Extent> = Vec::new();
    let mut smallest_hole = 1;
    let mut offset = 0;
    while let Some(extent) = next_extent(file, offset, size)? {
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
    let is_dense = extents.first().is_some_and(|first| *first == (0..size));
    Ok((!is_dense).then_some(extents))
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
    const ZEROS: [u8; HOLE_BYTES as usize] = [0; HOLE_BYTES as usize];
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
    fn closing_small_holes_keeps_all_data_and_the_large_holes() {
        let mut extents = vec![0..1, 2..3, 4..5, 100..101, 102..103];
        close_holes_under(2, &mut extents);
        assert_eq!(extents, [0..5, 100..103]);
    }
}

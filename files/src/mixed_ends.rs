//! Replaces text that spans line ends of several kinds. A read shows them all as LF, so the caller cannot know which
//! is where. Excel writes such files: it puts CRLF between the rows of a CSV file, and LF inside a cell.

use std::ops::Range;

use memchr::memmem;

/// Returns the length of the line end that `text` starts with, or 0.
fn end_length(text: &[u8]) -> usize {
    match text {
        [b'\r', b'\n', ..] => 2,
        [b'\r' | b'\n', ..] => 1,
        _ => 0,
    }
}

/// Yields each line end as a whole, and every other byte by itself.
fn units(mut text: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || text.split_off(..end_length(text).max(1)))
}

pub(crate) fn with_lf(text: &[u8]) -> Vec<u8> {
    units(text).map(|unit| if end_length(unit) > 0 { b'\n' } else { unit[0] }).collect()
}

/// Finds `old`, whose lines end in LF, wherever `text` has it with any line ends.
pub(crate) fn find(text: &[u8], old: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let starts: Vec<_> = memmem::find_iter(&with_lf(text), old).collect();
    let mut rest = units(text).map(<[u8]>::len);
    let (mut units_passed, mut bytes_passed) = (0, 0);
    starts.into_iter().map(move |start| {
        let first = bytes_passed + rest.by_ref().take(start - units_passed).sum::<usize>();
        bytes_passed = first + rest.by_ref().take(old.len()).sum::<usize>();
        units_passed = start + old.len();
        first..bytes_passed
    })
}

/// Appends `new`, whose lines end in LF, with the line ends of the text that it replaces. The lines before the first
/// change keep their ends, and the others are matched up from the last.
pub(crate) fn append(replaced: &[u8], new: &[u8], out: &mut Vec<u8>) {
    let ends: Vec<_> = units(replaced).filter(|unit| end_length(unit) > 0).collect();
    let same = with_lf(replaced).into_iter().zip(new).take_while(|(old, new)| old == *new);
    let unchanged = same.filter(|(byte, _)| *byte == b'\n').count();
    let new_ends = memchr::memchr_iter(b'\n', new).count();
    for (number, line) in new.split(|byte| *byte == b'\n').enumerate() {
        out.extend_from_slice(line);
        if number < new_ends {
            let from_last = (ends.len() + number).saturating_sub(new_ends).max(unchanged);
            let end = ends.get(if number < unchanged { number } else { from_last }).or(ends.last());
            out.extend_from_slice(end.copied().unwrap_or(b"\n"));
        }
    }
}

//! The bounds on size and time. `docs/files.md` lists them; keep the two in step.

use std::time::Duration;

pub(crate) const KIB: usize = 1024;
pub(crate) const MIB: usize = 1024 * KIB;

/// This is Linux's `PATH_MAX`, less the NUL.
pub(crate) const PATH_BYTES: usize = 4095;
/// Linux follows this many symbolic links in one path.
pub(crate) const LINK_HOPS: usize = 40;

/// The largest page of text, and the largest binary file that is read whole.
pub(crate) const PAGE_BYTES: usize = 512_000;
/// This much of a file's start decides whether it is text.
pub(crate) const SNIFF_BYTES: usize = 8 * KIB;
/// Larger files are not read to their end only to count lines.
pub(crate) const COUNTED_FILE_BYTES: u64 = MIB as u64;
/// How far a line that was cut is followed, to learn whether another comes after it.
pub(crate) const CUT_LINE_LOOKAHEAD: usize = 64 * MIB;
pub(crate) const EDIT_BYTES: usize = 16 * MIB;

/// The most entries that one ls or glob returns.
pub(crate) const ENTRIES: usize = 10_000;
/// The total size of the items in one reply. It is well under gRPC's default limit of 4 MiB.
pub(crate) const REPLY_BYTES: usize = 2 * MIB;
/// What an item is charged besides its strings. It covers the numbers and their encoding.
pub(crate) const ITEM_OVERHEAD: usize = 64;

pub(crate) const PATTERN_BYTES: usize = 4 * KIB;
pub(crate) const BRACE_EXPANSIONS: usize = 1000;
pub(crate) const EXPANDED_PATTERN_BYTES: usize = 64 * KIB;
/// The most binary files that a search names.
pub(crate) const NAMED_BINARY_FILES: usize = 10;
/// The longest line that grep holds in memory.
pub(crate) const SEARCHED_LINE_BYTES: usize = 8 * MIB;
/// The most that a match shows of its line.
pub(crate) const MATCH_TEXT_BYTES: usize = 64 * KIB;

/// The largest GNU long name or block of pax records that is accepted.
pub(crate) const TAR_RECORD_BYTES: u64 = 64 * KIB as u64;

pub(crate) const READ_TIME: Duration = Duration::from_secs(5);
pub(crate) const LIST_TIME: Duration = Duration::from_secs(5);
pub(crate) const GREP_TIME: Duration = Duration::from_secs(10);
pub(crate) const DELETE_TIME: Duration = Duration::from_secs(60);

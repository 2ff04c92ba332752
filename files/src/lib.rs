//! What ls, read, write, edit, delete, glob and grep mean in Berth.
//!
//! The items at the top level work on bytes in memory. [`disk`] applies the same rules to real
//! files, and [`tree`] moves whole directories as tar. `docs/files.md` is the manual.
//!
//! Every call blocks and does all its work on the calling thread. Rights are tested only by
//! attempting the operation, so a caller can act as another user by switching that thread's
//! fsuid and fsgid.
//!
//! This crate is internal. Only the types that `agent_core::backend` re-exports are stable.

mod accents;
mod deadline;
pub mod disk;
mod edit;
mod encoding;
mod error;
mod glob;
mod grep;
mod ignored;
mod limits;
mod line_ends;
mod lines;
mod media;
mod read;
mod results;
mod rewrite;
mod text;
pub mod tree;

pub use edit::edit_bytes;
pub use encoding::text_of;
pub use error::{Error, ErrorKind, Result};
pub use glob::Glob;
pub use grep::Grep;
pub use ignored::Ignored;
pub use media::media_type;
pub use read::read_bytes;
pub use results::{Content, Entry, EntryKind, Found, Listing, Match, Page, Truncation};
pub use rewrite::{Rewritten, rewrite};
pub use text::decode_text;

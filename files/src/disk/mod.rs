//! The operations on real files, with the rights of the calling thread.
//!
//! Paths are absolute, as [`resolve`] makes them.

mod access;
mod arrange;
mod change;
pub(crate) mod children;
mod delete;
mod inspect;
mod list;
pub(crate) mod lock;
mod path;
mod search;
pub(crate) mod staged;
mod target;
pub(crate) mod walk;

pub use access::Access;
pub use arrange::{make_directory, move_by_copy, rename, tree_bytes};
pub use change::{Replacement, edit, write};
pub use delete::delete;
pub use inspect::{open, read, stat, stat_link};
pub use list::ls;
pub use path::resolve;
pub use search::{glob, grep, run_grep};
pub use staged::is_temporary_name;

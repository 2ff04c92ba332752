//! Where the built-in tools keep files and run commands.
//!
//! [`StateFiles`], [`StoreFiles`] and [`DiskFiles`] have files only. [`berth_client::Sandbox`] also
//! runs commands, and [`Composite`] joins backends by path. None runs a command on the host. Try
//! your own with [`conformance`].

mod cells;
mod composite;
mod conformance;
mod disk;
mod sandbox;
mod store;

pub(crate) use self::store::FILE_BYTES;
pub use self::{composite::Composite, conformance::conformance, disk::DiskFiles, store::StoreFiles};
use crate::run::backend::Result;
pub use crate::{
    error::{BackendError, BackendErrorKind},
    run::backend::{
        Bytes, Command, Content, Edit, End, Entry, EntryKind, Execution, Files, Found, Listing, Match, Page,
        Sandbox, Search, StateFiles, Truncation,
    },
};

/// A download is held in memory. This is enough for a large photograph or a scanned report.
const DOWNLOAD_BYTES: usize = 64 << 20;

fn too_large(path: &str) -> BackendError {
    BackendError::new(
        BackendErrorKind::Other,
        format!("{path:?} is over {} MiB; make it smaller", DOWNLOAD_BYTES >> 20),
    )
}

//! Describes files for the API.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use berth_files::{self as files, disk};
use berth_proto::v1::{Entry, EntryKind, LsResponse};
use berth_system::accounts::Accounts;
use prost::Message;

/// A listing stops before it would be larger than the service accepts.
const LISTING_BYTES: usize = 7 << 19;

pub(super) fn entry(entry: files::Entry) -> Entry {
    Entry {
        path: entry.path,
        kind: kind(entry.kind).into(),
        size_bytes: entry.size,
        mode: entry.mode,
        modified_at: entry.modified.map(Into::into),
        is_ignored: entry.is_ignored,
        ..Entry::default()
    }
}

fn kind(kind: files::EntryKind) -> EntryKind {
    match kind {
        files::EntryKind::File => EntryKind::File,
        files::EntryKind::Directory => EntryKind::Directory,
        files::EntryKind::Symlink => EntryKind::Symlink,
        _ => EntryKind::Other,
    }
}

pub(super) fn stat(path: &Path, follows_links: bool) -> files::Result<Entry> {
    let found = if follows_links { disk::stat(path) } else { disk::stat_link(path) }?;
    Ok(with_details(entry(found), &Accounts::read()))
}

pub(super) fn ls(path: &Path) -> files::Result<LsResponse> {
    let (listing, accounts) = (disk::ls(path)?, Accounts::read());
    let count = listing.entries.len();
    let mut bytes = 0;
    let fits = |entry: &Entry| {
        bytes += entry.encoded_len();
        bytes < LISTING_BYTES
    };
    let detailed = listing.entries.into_iter().map(|found| with_details(entry(found), &accounts));
    let entries: Vec<_> = detailed.take_while(fits).collect();
    Ok(LsResponse { truncated: listing.truncated || entries.len() < count, entries })
}

/// Adds the owner and, for a link, where it leads.
fn with_details(mut entry: Entry, accounts: &Accounts) -> Entry {
    let path = PathBuf::from(&entry.path);
    let is_link = entry.kind() == EntryKind::Symlink;
    if let Ok(found) = if is_link { path.symlink_metadata() } else { path.metadata() } {
        (entry.owner, entry.group) = accounts.names_of(found.uid(), found.gid());
    }
    if is_link {
        let text = |path: PathBuf| path.to_string_lossy().into_owned();
        entry.link_target = fs::read_link(&path).map(text).unwrap_or_default();
        entry.real_path = path.canonicalize().map(text).unwrap_or_default();
        entry.target_kind =
            disk::stat(&path).map_or(EntryKind::Unspecified, |target| kind(target.kind)).into();
    }
    entry
}

//! The record of whose sandbox this is, from which a lost database is rebuilt.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use berth_proto::{
    guest::Owner,
    sandbox::{DURABLE_FOLDERS, PRIVATE_FOLDER},
};
use prost::Message;
use rustix::{
    fs::{FallocateFlags, fallocate},
    io::Errno,
};

const BLOCK_BYTES: u64 = 4096;

/// The file's name carries the version of its format.
fn path() -> PathBuf {
    Path::new(PRIVATE_FOLDER).join("owner.v1")
}

pub(super) fn stored() -> io::Result<Option<Owner>> {
    match fs::read(path()) {
        // A power loss during a claim can leave an empty file. The service's database still knows the owner.
        Ok(stored) if !stored.is_empty() => Ok(Some(Owner::decode(stored.as_slice())?)),
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(cause),
        _ => Ok(None),
    }
}

/// Records `owner`, and returns whether the sandbox had no owner before.
pub(super) fn claim(owner: &Owner, sync_first: bool) -> io::Result<bool> {
    let Some(stored) = stored()? else { return store(owner, sync_first).map(|()| true) };
    if (&stored.tenant, &stored.key) != (&owner.tenant, &owner.key) {
        return Err(io::Error::other("its storage belongs to another key"));
    }
    if stored != *owner {
        // A full disk must not lock the user out, and the old record still names the owner.
        let _ = store(owner, true).or_else(|_| overwrite(owner));
    }
    Ok(false)
}

/// Replaces the record atomically. A first claim is usually not synced, since the new owner is waiting for it.
fn store(owner: &Owner, sync: bool) -> io::Result<()> {
    let draft = path().with_extension("new");
    fs::write(&draft, owner.encode_to_vec())?;
    if sync {
        File::open(&draft)?.sync_all()?;
    }
    fs::rename(draft, path())?;
    if sync { File::open(PRIVATE_FOLDER)?.sync_all() } else { Ok(()) }
}

/// Rewrites the record in place, which needs no new block as long as it fits in those that it has.
/// Without this, a user could fill the disk to keep a narrower list of hosts out of the record.
fn overwrite(owner: &Owner) -> io::Result<()> {
    let file = File::options().write(true).open(path())?;
    let bytes = owner.encode_to_vec();
    match fallocate(&file, FallocateFlags::KEEP_SIZE, 0, bytes.len() as u64) {
        // gVisor cannot reserve blocks so. The write is then made only if it needs none.
        Err(Errno::OPNOTSUPP)
            if bytes.len() as u64 <= file.metadata()?.len().next_multiple_of(BLOCK_BYTES) => {}
        reserved => reserved?,
    }
    file.write_all_at(&bytes, 0)?;
    file.set_len(bytes.len() as u64)?;
    file.sync_all()
}

pub(super) fn folders_are_empty() -> bool {
    DURABLE_FOLDERS
        .iter()
        .all(|(_, folder)| fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_none()))
}

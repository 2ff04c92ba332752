//! The record of whose sandbox this is, from which a lost database is rebuilt.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use berth_proto::{
    guest::Owner,
    sandbox::{DURABLE_FOLDERS, PRIVATE_FOLDER},
};
use prost::Message;

/// The name carries the format's version.
fn path() -> PathBuf {
    Path::new(PRIVATE_FOLDER).join("owner.v1")
}

pub(super) fn stored() -> io::Result<Option<Owner>> {
    match fs::read(path()) {
        // An empty file is what a power loss can leave of a claim; the store still knows the owner.
        Ok(stored) if !stored.is_empty() => Ok(Some(Owner::decode(stored.as_slice())?)),
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(cause),
        _ => Ok(None),
    }
}

/// Returns whether the sandbox had no owner before.
pub(super) fn claim(owner: &Owner) -> io::Result<bool> {
    let Some(stored) = stored()? else { return store(owner).map(|()| true) };
    if (&stored.tenant, &stored.key) != (&owner.tenant, &owner.key) {
        return Err(io::Error::other("its storage belongs to another key"));
    }
    if stored != *owner {
        // A full disk must not lock the user out, and the old record still names the owner.
        let _ = store(owner);
    }
    Ok(false)
}

fn store(owner: &Owner) -> io::Result<()> {
    let draft = path().with_extension("new");
    fs::write(&draft, owner.encode_to_vec())?;
    fs::rename(draft, path())
}

pub(super) fn folders_are_empty() -> bool {
    DURABLE_FOLDERS
        .iter()
        .all(|(_, folder)| fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_none()))
}

//! The place of a service's snapshots, and the names of their files there.

use std::io;

use berth_proto::v1::Reason;

use crate::{
    Config, DataDir, Error,
    domain::CallError,
    host::is_disk_full,
    storage::{Storage, chunks, is_damage},
    store::{Form, Store},
};

/// This file holds the name of the instance whose snapshots these are.
pub(crate) const OWNER_FILE: &str = "instance";

/// This empty file says that a restore has filled the data folder's own place, and no service has used it since.
pub(crate) const RESTORED_FILE: &str = "restored";

/// Opens the folder or the bucket that the config names, or else the data folder's own.
pub(crate) async fn open(config: &Config, data: &DataDir) -> Result<Storage, CallError> {
    let storage = match &config.snapshots {
        Some(location) => Storage::at(location).map_err(unwritable)?,
        None => Storage::folder(data.snapshots()),
    };
    storage.prepare().await.map_err(unwritable)?;
    Ok(storage)
}

/// Fails if the snapshots here are another instance's. A service with a copy of that instance's database would
/// delete them, and `berth recover` would adopt them.
pub(crate) async fn claim(storage: &Storage, instance: &str) -> Result<(), Error> {
    let owner = match storage.get(OWNER_FILE).await {
        Ok(owner) => owner,
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Vec::new(),
        Err(cause) => return Err(unwritable(cause).into()),
    };
    if owner.is_empty() {
        // A full disk must not keep the service from starting, and the next start tries again.
        let _ = storage.put(OWNER_FILE, instance.to_owned().into()).await;
    } else if owner != instance.as_bytes() {
        return Err(Error(format!(
            "the place that `snapshots` names belongs to the instance {:?}, and two instances would delete each \
             other's snapshots; give this service a folder or prefix of its own, or, if that instance no longer \
             uses this one, delete the file `{OWNER_FILE}` in it",
            String::from_utf8_lossy(&owner)
        )));
    }
    Ok(())
}

/// Moves what a restore has written to the place that the config names, which the restore did not know. It is safe to
/// repeat.
pub(crate) async fn take_restored(storage: &Storage, data: &DataDir, store: &Store) -> Result<(), CallError> {
    let restored = Storage::folder(data.snapshots());
    if restored.size(RESTORED_FILE).await.is_err() {
        return Ok(());
    }
    let is_same_place = storage.size(RESTORED_FILE).await.is_ok();
    if !is_same_place {
        let chunks = restored.list(chunks::FOLDER).await.map_err(unwritable)?;
        let others = restored.list("").await.map_err(unwritable)?.into_iter().map(|(name, _)| name);
        let names = chunks.into_iter().map(|(name, _)| chunks::path_of(&name)).chain(others);
        let names: Vec<_> = names.filter(|name| name != RESTORED_FILE).collect();
        tracing::info!("moving {} restored files to the place of the snapshots", names.len());
        for name in names {
            adopt_replaced_chunks(storage, &name, store).await?;
            let moving = async {
                storage.put(&name, restored.get(&name).await?.into()).await?;
                restored.remove(&name).await
            };
            moving.await.map_err(unwritable)?;
        }
    }
    restored.remove(RESTORED_FILE).await.map_err(unwritable)
}

/// A place that outlived the data folder has the same snapshots in other chunks. Once their lists are replaced,
/// nothing else would ever delete those, not even an erasure of their user.
async fn adopt_replaced_chunks(storage: &Storage, name: &str, store: &Store) -> Result<(), CallError> {
    let Some(id) = name.strip_suffix(&content_file("", Form::Chunks)) else { return Ok(()) };
    let chunks = match storage.get_manifest(name).await {
        Err(cause) if is_damage(&cause) => return Ok(()),
        chunks => chunks.map_err(unwritable)?,
    };
    if let Some((snapshot, _)) = store.snapshot(id).await? {
        store.add_chunks(&snapshot, &chunks).await?;
    }
    Ok(())
}

/// The name of the file that has a snapshot's content, or for chunks the list of them.
pub(super) fn content_file(id: &str, form: Form) -> String {
    match form {
        Form::Tar => format!("{id}.tar"),
        Form::Chunks => format!("{id}.chunks.v1.zst"),
        Form::Disk => format!("{id}.v1.ext4"),
    }
}

/// The name of a snapshot's description, which carries the version of its format.
pub(super) fn description_file(id: &str, form: Form) -> String {
    format!("{id}.v{}.json", if form == Form::Tar { 1 } else { 2 })
}

/// Returns the id of the snapshot that a file describes, if the file is a description.
pub(super) fn described_by(name: &str) -> Option<&str> {
    name.strip_suffix(".v1.json").or(name.strip_suffix(".v2.json"))
}

pub(crate) fn unwritable(cause: io::Error) -> CallError {
    if is_disk_full(&cause) {
        return CallError::data_folder_full("the disk of the service's snapshots is full");
    }
    let remedy = "check the disk that holds them, or their bucket and the AWS_ variables";
    CallError::new(Reason::Internal, format!("cannot store snapshots ({cause}); {remedy}"))
}

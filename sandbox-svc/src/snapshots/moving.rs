//! Brings snapshots into another place and another database, for a migration or the restore of a backup.

use std::{collections::HashMap, io};

use futures_util::{StreamExt, TryStreamExt};

use super::{
    Snapshots, description,
    place::{content_file, description_file, unwritable},
};
use crate::{
    domain::CallError,
    storage::{Splitter, Storage, chunks::Chunk, is_damage},
    store::{Form, Snapshot, Store},
};

/// Makes a snapshot of chunks that are in `storage` already.
pub(crate) async fn register(
    store: &Store,
    storage: &Storage,
    snapshot: Snapshot,
    manifest: &[Chunk],
) -> Result<(), CallError> {
    let snapshot = Snapshot { form: Form::Chunks, ..snapshot };
    storage.put_json(&content_file(&snapshot.id, Form::Chunks), &manifest).await.map_err(unwritable)?;
    let tenant_name = store.tenant_name(&snapshot.tenant).await?;
    description::write(storage, &snapshot, &tenant_name).await.map_err(unwritable)?;
    store.save_snapshot(&snapshot, true).await?;
    store.add_chunks(&snapshot, manifest).await?;
    Ok(store.charge_for_chunks(&snapshot.id).await?)
}

impl Snapshots {
    /// Stores every snapshot in `storage`, unless it is there, and records that in `store`. That must be a copy of
    /// this service's database.
    pub(crate) async fn copy_to(&self, store: &Store, storage: &Storage) -> Result<(), CallError> {
        store.forget_all_chunks().await?;
        let mut known: HashMap<String, HashMap<String, Chunk>> = HashMap::new();
        for mut snapshot in self.store.all_snapshots().await? {
            if snapshot.form == Form::Tar
                && storage.size(&description_file(&snapshot.id, Form::Tar)).await.is_ok()
            {
                continue;
            }
            let known = known.entry(snapshot.tenant.clone()).or_default();
            let copied = async {
                let described =
                    description::read(storage, &description_file(&snapshot.id, Form::Chunks)).await?;
                io::Result::Ok((
                    described.snapshot,
                    storage.get_manifest(&content_file(&snapshot.id, Form::Chunks)).await?,
                ))
            };
            let manifest = match copied.await {
                Ok((described, manifest)) => {
                    (snapshot.size, snapshot.sha256) = (described.size, described.sha256);
                    known.extend(manifest.iter().map(|chunk| (chunk.hash().into(), chunk.clone())));
                    manifest
                }
                Err(cause) if is_damage(&cause) => {
                    let tar = self
                        .read(&snapshot, 0)
                        .await?
                        .map_err(|error| io::Error::other(error.message().to_owned()));
                    let mut splitter = Splitter::new(tar.boxed());
                    let (manifest, _) = storage.put_stream(&mut splitter, known).await.map_err(unwritable)?;
                    (snapshot.size, snapshot.sha256) = (splitter.size, splitter.sha256());
                    manifest
                }
                Err(cause) => return Err(unwritable(cause)),
            };
            register(store, storage, snapshot, &manifest).await?;
        }
        Ok(())
    }
}

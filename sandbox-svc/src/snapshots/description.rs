//! The file beside each snapshot, from which its row is rebuilt when the database has been lost.

use std::{collections::HashSet, io, sync::Arc};

use berth_proto::v1::Recovered;
use serde::{Deserialize, Serialize};

use super::{
    Snapshots,
    place::{content_file, described_by, description_file, unwritable},
};
use crate::{
    access::Access,
    domain::CallError,
    storage::{Storage, chunks::Chunk, damage, is_damage},
    store::{Form, Snapshot},
};

#[derive(Serialize, Deserialize)]
pub(super) struct Description {
    #[serde(flatten)]
    pub(super) snapshot: Snapshot,
    /// The tenant's name. If it is missing, the name is the same as the tenant's id.
    tenant_name: Option<String>,
}

pub(super) async fn write(storage: &Storage, snapshot: &Snapshot, tenant_name: &str) -> io::Result<()> {
    let description = Description { snapshot: snapshot.clone(), tenant_name: Some(tenant_name.into()) };
    storage
        .put(&description_file(&snapshot.id, snapshot.form), serde_json::to_vec(&description)?.into())
        .await
}

pub(super) async fn read(storage: &Storage, name: &str) -> io::Result<Description> {
    let text = storage.get(name).await?;
    let mut description: Description = serde_json::from_slice(&text).map_err(|cause| damage(name, cause))?;
    let snapshot = &mut description.snapshot;
    snapshot.id = described_by(name).unwrap_or_default().into();
    if snapshot.form == Form::Tar {
        snapshot.stored_bytes = snapshot.size;
    }
    Ok(description)
}

/// Reads a description, and the list of chunks if its snapshot has one.
async fn read_with_chunks(storage: &Storage, name: &str) -> io::Result<(Description, Vec<Chunk>)> {
    let description = read(storage, name).await?;
    let chunks = match description.snapshot.form {
        Form::Chunks => storage.get_manifest(&content_file(&description.snapshot.id, Form::Chunks)).await?,
        Form::Tar | Form::Disk => Vec::new(),
    };
    Ok((description, chunks))
}

impl Snapshots {
    /// Lists the descriptions in `storage` whose snapshots have no row.
    async fn unknown_in(&self, storage: &Storage) -> Result<Vec<String>, CallError> {
        let files = storage.list("").await.map_err(unwritable)?;
        // A row is written before its files, so the rows are read last.
        let known: HashSet<String> = self.store.every_snapshot_id().await?.into_iter().collect();
        let names = files.into_iter().map(|(name, _)| name);
        Ok(names.filter(|name| described_by(name).is_some_and(|id| !known.contains(id))).collect())
    }

    /// Records which chunks the snapshots with no row use. A database that was brought back from an earlier time
    /// would otherwise have those collected before `berth recover` is run.
    pub(super) async fn protect_unknown(&self) -> Result<(), CallError> {
        let storage = self.storage()?;
        for name in self.unknown_in(storage).await? {
            match read_with_chunks(storage, &name).await {
                Ok((description, chunks)) => self.store.add_chunks(&description.snapshot, &chunks).await?,
                Err(cause) if is_damage(&cause) => {}
                Err(cause) => return Err(unwritable(cause)),
            }
        }
        Ok(())
    }

    /// Gives each described snapshot that has no row its row again.
    pub(crate) async fn recover(
        self: &Arc<Self>,
        access: &Access,
        dry_run: bool,
    ) -> Result<Vec<Recovered>, CallError> {
        let mut found = Vec::new();
        for storage in self.storage.clone().into_iter().chain(self.host_storage()) {
            for name in self.unknown_in(&storage).await? {
                let id = described_by(&name).unwrap_or_default();
                let Ok(_guard) = self.lock_snapshot(id).await else { continue };
                if self.store.snapshot(id).await?.is_some() {
                    continue;
                }
                let mut report = Recovered { snapshot_id: id.into(), ..Default::default() };
                match read_with_chunks(&storage, &name).await {
                    Err(_) if storage.size(&name).await.is_err_and(|cause| is_damage(&cause)) => continue,
                    Ok((description, chunks)) => {
                        report.key = description.snapshot.key.clone();
                        report.recovered_key = report.key.clone();
                        let Some(tenant) = self.adopt(description, &chunks, access, dry_run).await? else {
                            continue;
                        };
                        report.tenant = tenant;
                    }
                    Err(cause) => {
                        report.problem = format!("{name} cannot be read ({cause}); use a backup of it")
                    }
                }
                found.push(report);
            }
        }
        Ok(found)
    }

    /// Gives a snapshot its row again. Returns the name of its tenant, or `None` if its owner has been
    /// erased.
    async fn adopt(
        &self,
        description: Description,
        chunks: &[Chunk],
        access: &Access,
        dry_run: bool,
    ) -> Result<Option<String>, CallError> {
        let Description { mut snapshot, tenant_name } = description;
        let name = tenant_name.unwrap_or_else(|| snapshot.tenant.clone());
        let was_erased = self.store.is_erased(&snapshot.owner(), snapshot.created_at).await?;
        if dry_run {
            return Ok((!was_erased).then_some(name));
        }
        self.store.add_chunks(&snapshot, chunks).await?;
        if !was_erased {
            let tenant = access.recover_tenant(&snapshot.tenant, &name, snapshot.created_at).await?;
            snapshot.tenant = tenant.id.clone();
            if self.store.save_snapshot(&snapshot, true).await? {
                if snapshot.form == Form::Chunks {
                    self.store.charge_for_chunks(&snapshot.id).await?;
                }
                return Ok(Some(tenant.name.clone()));
            }
        }
        self.store.save_snapshot(&snapshot, false).await?;
        self.remove_if_unready(&snapshot.id).await?;
        Ok(None)
    }
}

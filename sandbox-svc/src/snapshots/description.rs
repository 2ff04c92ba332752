//! The file beside each snapshot, from which its row is rebuilt when the database has been lost.

use std::{io, sync::Arc};

use berth_proto::v1::Recovered;
use serde::{Deserialize, Serialize};
use tonic::Status;

use super::{DESCRIPTION, Snapshots, shelf::unwritable};
use crate::{access::Access, store::Snapshot};

#[derive(Serialize, Deserialize)]
struct Description {
    #[serde(flatten)]
    snapshot: Snapshot,
    /// Missing where the name is the id.
    tenant_name: Option<String>,
}

impl Snapshots {
    pub(super) async fn describe(&self, snapshot: &Snapshot, tenant_name: &str) -> Result<(), Status> {
        let description = Description { snapshot: snapshot.clone(), tenant_name: Some(tenant_name.into()) };
        let name = format!("{}.{DESCRIPTION}", snapshot.id);
        let text = serde_json::json!(description).to_string();
        self.shelf()?.write_small(&name, text.into()).await.map_err(unwritable)
    }

    /// Gives each described file that has no row its row again.
    pub(crate) async fn recover(
        self: &Arc<Self>,
        access: &Access,
        dry_run: bool,
    ) -> Result<Vec<Recovered>, Status> {
        let mut found = Vec::new();
        let Some(shelf) = &self.shelf else { return Ok(found) };
        for name in shelf.names().await.map_err(unwritable)? {
            let Some((id, DESCRIPTION)) = name.split_once('.') else { continue };
            let Ok(_hold) = self.hold(id).await else { continue };
            if self.store.snapshot(id).await?.is_some() {
                continue;
            }
            let mut report = Recovered { snapshot_id: id.into(), ..Default::default() };
            let described = async {
                let text = shelf.read_small(&name).await?;
                io::Result::Ok(serde_json::from_slice::<Description>(&text)?)
            };
            match described.await {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => continue,
                Ok(mut description) => {
                    description.snapshot.id = id.into();
                    report.key = description.snapshot.key.clone();
                    report.recovered_key = report.key.clone();
                    let Some(tenant) = self.adopt(description, access, dry_run).await? else { continue };
                    report.tenant = tenant;
                }
                Err(cause) => {
                    report.problem =
                        format!("{name} cannot be read ({cause}); import the tar beside it by hand")
                }
            }
            found.push(report);
        }
        Ok(found)
    }

    /// Returns the name of its tenant, or `None` if its owner has been erased.
    async fn adopt(
        &self,
        description: Description,
        access: &Access,
        dry_run: bool,
    ) -> Result<Option<String>, Status> {
        let Description { mut snapshot, tenant_name } = description;
        let name = tenant_name.unwrap_or_else(|| snapshot.tenant.clone());
        let was_erased = self.store.is_erased(&snapshot.owner(), snapshot.created_at).await?;
        if dry_run {
            return Ok((!was_erased).then_some(name));
        }
        if !was_erased {
            let tenant = access.recover_tenant(&snapshot.tenant, &name, snapshot.created_at).await?;
            snapshot.tenant = tenant.id.clone();
            if self.store.save_snapshot(&snapshot, true).await? {
                return Ok(Some(tenant.name.clone()));
            }
        }
        self.store.save_snapshot(&snapshot, false).await?;
        self.remove_if_unready(&snapshot.id).await.map(|()| None)
    }
}

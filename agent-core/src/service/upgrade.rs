//! Giving what an earlier format stored under a tenant's name to the tenant that had that name.
//!
//! A tenant that the sandbox service had at its own upgrade has its name as its id, and needs nothing.
//! One that was made between the two services' upgrades has another id.

use berth_client::{Erasure, Tenant};
use tracing::info;

use super::{Core, ServiceResult};

impl Core {
    /// Nothing else may use the tables of threads or the store until this has succeeded once.
    pub(super) async fn move_names_to_ids(&self, is_admin: bool) -> ServiceResult<()> {
        if self.table.tenant_names().await?.is_empty() {
            return Ok(());
        }
        let _guard = self.lock_named("[\"upgrade\"]").await?;
        let tenants = if is_admin {
            self.sandboxes.tenants().await?
        } else {
            vec![self.sandboxes.usage().await?.tenant]
        };
        for (name, upgraded_at) in self.table.tenant_names().await? {
            let present = tenants.iter().find(|tenant| tenant.name == name);
            // Only an admin's token shows that no tenant has the name.
            if present.is_none() && !is_admin {
                continue;
            }
            let owner = present.filter(|tenant| tenant.id != name && tenant.created_at <= upgraded_at);
            // If an earlier tenant of that name was erased, the data is its data and goes with it.
            if let Some(tenant) = owner
                && !self.erasures_of(&name, 0).await?.iter().any(Erasure::is_whole_tenant)
            {
                self.move_data(tenant).await?;
            }
            self.table.forget_tenant_name(&name).await?;
        }
        Ok(())
    }

    async fn move_data(&self, Tenant { id, name, .. }: &Tenant) -> ServiceResult<()> {
        info!(tenant = name, "moving its threads and memory from its name to its id, {id}");
        loop {
            let threads = self.table.some_threads(name, None).await?;
            if threads.is_empty() {
                return Ok(self.store.rename_namespaces(name, id).await?);
            }
            for thread in threads {
                let Some(mut record) = self.table.record(&thread).await? else { continue };
                record.tenant.clone_from(id);
                record.tenant_name = Some(name.clone());
                self.table.save(&record, &[], &[]).await?;
            }
        }
    }
}

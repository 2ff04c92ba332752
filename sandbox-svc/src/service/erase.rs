//! Erasure of a user or a tenant. The store first marks all their data for removal in one transaction, and
//! this module then removes the sandboxes and the snapshots.

use berth_proto::v1::Reason;

use super::Service;
use crate::{
    access::DEFAULT_TENANT,
    domain::{CallError, Owner},
    replicas::{ACCESS_LOCK, Message},
    store::Erased,
};

impl Service {
    pub(super) async fn erase_owner(&self, owner: &Owner, request_id: &str) -> Result<(), CallError> {
        let store = &self.store;
        // The audit log is flushed first, so that no record with the user's text reaches the database after
        // the erasure.
        self.audit.flush_all().await?;
        let mark_in_store = async { Ok(store.erase_user(owner, request_id).await?) };
        self.erase(&owner.tenant, Some(&owner.key), mark_in_store).await?;
        store.blank_user_history(owner).await?;
        self.drop_old_pages().await
    }

    pub(super) async fn erase_tenant(&self, name: &str, force: bool) -> Result<(), CallError> {
        let store = &self.store;
        let tenant = self.access.tenant_named(name)?;
        if tenant.id == DEFAULT_TENANT {
            return Err(CallError::new(
                Reason::InvalidArgument,
                "the default tenant holds the admin's token, and cannot be removed",
            ));
        }
        let mark_in_store = async {
            store.erase_tenant(&tenant.id, force).await?.ok_or_else(|| {
                let message = format!(
                    "tenant {name:?} still has sandboxes; remove them first, with BERTH_TENANT={name}, or use --force"
                );
                CallError::new(Reason::TenantNotEmpty, message)
            })
        };
        self.erase(&tenant.id, None, mark_in_store).await?;
        store.blank_removed_history().await?;
        self.drop_old_pages().await
    }

    /// Drops the database's old pages, which may still hold erased data. Emptying SQLite's log frees the
    /// blocks that were reserved for it, so they are reserved again at once. Otherwise, on a full disk,
    /// another program could take them, and no later commit could be made.
    async fn drop_old_pages(&self) -> Result<(), CallError> {
        self.store.drop_old_pages().await?;
        if let Some(reserve) = &self.reserve {
            reserve.fill();
        }
        Ok(())
    }

    async fn erase(
        &self,
        tenant: &str,
        key: Option<&str>,
        mark_in_store: impl Future<Output = Result<Erased, CallError>>,
    ) -> Result<(), CallError> {
        let replicas = &self.replicas;
        let access_lock = replicas.lock(ACCESS_LOCK).await?;
        let change = async {
            let erased = mark_in_store.await?;
            self.note_erasure(tenant, key).await?;
            Ok::<_, CallError>(erased)
        };
        let message = Message::Erased { tenant: tenant.into(), key: key.map(Into::into) };
        let Erased { keys, snapshots } = replicas.publish(message, change).await?;
        drop(access_lock);

        let owners = keys.into_iter().map(|key| Owner { tenant: tenant.into(), key });
        let (destroyed, deleted) = tokio::join!(
            self.sandboxes.finish_destroying(owners.collect()),
            self.snapshots.remove_condemned(snapshots)
        );
        destroyed?;
        deleted?;
        self.audit.flush_all().await
    }

    /// Brings this replica's memory up to date with an erasure in the store.
    pub(super) async fn note_erasure(&self, tenant: &str, key: Option<&str>) -> Result<(), CallError> {
        let sandboxes = &self.sandboxes;
        self.access.reload_tenant(tenant).await?;
        if key.is_some() {
            self.access.reload_tokens(tenant, key).await?;
        } else if self.access.tenant(tenant).is_ok() {
            // The tenant still exists, so its removal was refused.
            return Ok(());
        }
        self.egress.secrets.reload_erased(tenant, key).await?;
        let owners = sandboxes
            .owners_with_driver(|owner| owner.tenant == tenant && key.is_none_or(|key| key == owner.key));
        for owner in owners {
            sandboxes.note_change(&owner).await?;
        }
        Ok(())
    }
}

//! Erasing a user or a tenant. The store condemns their data in one step, and this removes it.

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
        // So that no record with the user's text is still on its way.
        self.audit.flush_all().await?;
        let condemn = async { Ok(store.erase_user(owner, request_id).await?) };
        self.erase(&owner.tenant, Some(&owner.key), condemn).await?;
        store.blank_user_history(owner).await?;
        self.drop_old_pages().await
    }

    pub(super) async fn erase_tenant(&self, name: &str, force: bool) -> Result<(), CallError> {
        let (store, tenant) = (&self.store, self.access.tenant_named(name)?);
        if tenant.id == DEFAULT_TENANT {
            return Err(CallError::new(
                Reason::InvalidArgument,
                "the default tenant holds the admin's token, and cannot be removed",
            ));
        }
        let condemn = async {
            store.erase_tenant(&tenant.id, force).await?.ok_or_else(|| {
                let message = format!(
                    "tenant {name:?} still has sandboxes; remove them first, with BERTH_TENANT={name}, or use --force"
                );
                CallError::new(Reason::TenantNotEmpty, message)
            })
        };
        self.erase(&tenant.id, None, condemn).await?;
        store.blank_removed_history().await?;
        self.drop_old_pages().await
    }

    /// Emptying SQLite's log frees the blocks that were reserved for it. They are taken again at once,
    /// or on a full disk another program would get them and no later commit could be made.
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
        condemn: impl Future<Output = Result<Erased, CallError>>,
    ) -> Result<(), CallError> {
        let replicas = &self.replicas;
        let turn = replicas.lock(ACCESS_LOCK).await?;
        let change = async {
            let erased = condemn.await?;
            self.note_erasure(tenant, key).await.map(|()| erased)
        };
        let message = Message::Erased { tenant: tenant.into(), key: key.map(Into::into) };
        let Erased { keys, snapshots } = replicas.publish(message, change).await?;
        drop(turn);

        let owners = keys.into_iter().map(|key| Owner { tenant: tenant.into(), key });
        let (destroyed, deleted) = tokio::join!(
            self.sandboxes.finish_destroying(owners.collect()),
            self.snapshots.remove_condemned(snapshots)
        );
        destroyed.and(deleted)?;
        self.audit.flush_all().await
    }

    /// Brings this replica's memory up to date with an erasure in the store.
    pub(super) async fn note_erasure(&self, tenant: &str, key: Option<&str>) -> Result<(), CallError> {
        let sandboxes = &self.sandboxes;
        self.access.reload_tenant(tenant).await?;
        if key.is_some() {
            self.access.reload_tokens(tenant, key).await?;
        } else if self.access.tenant(tenant).is_ok() {
            // The removal was refused.
            return Ok(());
        }
        self.egress.secrets.reload_erased(tenant, key).await?;
        for owner in
            sandboxes.driven(|owner| owner.tenant == tenant && key.is_none_or(|key| key == owner.key))
        {
            sandboxes.note_change(&owner).await?;
        }
        Ok(())
    }
}

//! Erasing a user or a tenant. The store condemns their data in one step, and this removes it.

use berth_proto::{error, v1::Reason};
use tonic::Status;

use crate::{
    access::DEFAULT_TENANT,
    api::Api,
    replicas::{CHANGE_TURN, Message},
    store::{Erased, Owner},
};

impl Api {
    pub(crate) async fn erase_owner(&self, owner: &Owner, request_id: &str) -> Result<(), Status> {
        let store = &self.sandboxes.store;
        // So that no record with the user's text is still on its way.
        self.audit.flush_all().await?;
        let condemn = async { Ok(store.erase_user(owner, request_id).await?) };
        self.erase(&owner.tenant, Some(&owner.key), condemn).await?;
        store.blank_user_history(owner).await?;
        self.drop_old_pages().await
    }

    pub(crate) async fn erase_tenant(&self, name: &str, force: bool) -> Result<(), Status> {
        let (store, tenant) = (&self.sandboxes.store, self.sandboxes.access.tenant_named(name)?);
        if tenant.id == DEFAULT_TENANT {
            return Err(error(
                Reason::InvalidArgument,
                "the default tenant holds the admin's token, and cannot be removed",
            ));
        }
        let condemn = async {
            store.erase_tenant(&tenant.id, force).await?.ok_or_else(|| {
                let message = format!(
                    "tenant {name:?} still has sandboxes; remove them first, with BERTH_TENANT={name}, or use --force"
                );
                error(Reason::TenantNotEmpty, message)
            })
        };
        self.erase(&tenant.id, None, condemn).await?;
        store.blank_removed_history().await?;
        self.drop_old_pages().await
    }

    /// Emptying SQLite's log frees the blocks that were reserved for it. They are taken again at once,
    /// or on a full disk another program would get them and no later commit could be made.
    async fn drop_old_pages(&self) -> Result<(), Status> {
        self.sandboxes.store.drop_old_pages().await?;
        if let Some(reserve) = &self.reserve {
            reserve.fill();
        }
        Ok(())
    }

    async fn erase(
        &self,
        tenant: &str,
        key: Option<&str>,
        condemn: impl Future<Output = Result<Erased, Status>>,
    ) -> Result<(), Status> {
        let replicas = &self.sandboxes.replicas;
        let turn = replicas.turn(CHANGE_TURN).await?;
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
    pub(crate) async fn note_erasure(&self, tenant: &str, key: Option<&str>) -> Result<(), Status> {
        let sandboxes = &self.sandboxes;
        sandboxes.access.reload_tenant(tenant).await?;
        if key.is_some() {
            sandboxes.access.reload_tokens(tenant, key).await?;
        } else if sandboxes.access.tenant(tenant).is_ok() {
            // The removal was refused.
            return Ok(());
        }
        sandboxes.network.secrets.reload_erased(tenant, key).await?;
        for owner in
            sandboxes.driven(|owner| owner.tenant == tenant && key.is_none_or(|key| key == owner.key))
        {
            sandboxes.note_change(&owner).await?;
        }
        Ok(())
    }
}

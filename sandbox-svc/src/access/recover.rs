//! Finds the tenant for a workspace or a snapshot that the database does not know.

use std::{sync::Arc, time::SystemTime};

use berth_proto::v1::Reason;

use super::{Access, Tenant};
use crate::{
    domain::{CallError, Name},
    replicas::{ACCESS_LOCK, Message},
    store::StoredTenant,
};

impl Access {
    /// Returns the tenant that is to have what the tenant with this id and name made at `made_at`.
    ///
    /// The tenant comes back with its id, since that is how the agent service knows its threads. If
    /// the name has been given out since, then that was meant to make the same tenant again. An older
    /// holder of the name is another customer, known from a backup, and gets nothing.
    pub(crate) async fn recover_tenant(
        &self,
        id: &str,
        name: &str,
        made_at: SystemTime,
    ) -> Result<Arc<Tenant>, CallError> {
        let _turn = self.replicas.lock(ACCESS_LOCK).await?;
        let is_id = |text: &str| Name::try_from(text.strip_prefix('_').unwrap_or(text).to_owned());
        is_id(id)
            .and(Name::try_from(name.to_owned()))
            .map_err(|mistake| CallError::new(Reason::InvalidArgument, mistake))?;
        let (holder, successor) = (self.tenant_named(name).ok(), self.successor(id, name, made_at));
        if self.store.tenant(id).await?.is_none() {
            if let Some(successor) = &successor
                && self.change_id(&successor.id, id).await?
            {
                return self.tenant(id);
            }
            let name = match holder {
                Some(_) => format!("{name:.44}.recovered-{:.8}", id.trim_start_matches('_')),
                None => name.into(),
            };
            self.save(StoredTenant::new(id.into(), name)).await?;
        }
        successor.map_or_else(|| self.tenant(id), Ok)
    }

    /// The tenant that was made under this name after the database had lost the one with this id.
    pub(crate) fn successor(&self, id: &str, name: &str, made_at: SystemTime) -> Option<Arc<Tenant>> {
        self.tenant_named(name).ok().filter(|holder| holder.id != id && holder.created_at > made_at)
    }

    /// False if the tenant has made use of its present id.
    async fn change_id(&self, from: &str, to: &str) -> Result<bool, CallError> {
        let change = async {
            let is_changed = self.store.change_tenant_id(from, to).await?;
            self.reload_tenant(to).await?;
            self.reload_tenant(from).await?;
            Ok(is_changed)
        };
        let change = self.replicas.publish(Message::Tenant { id: to.into() }, change);
        self.replicas.publish(Message::Tenant { id: from.into() }, change).await
    }
}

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
    /// Returns the tenant that should own something which the tenant with this id and name made at
    /// `made_at`.
    ///
    /// The tenant comes back with its id, since that is how the agent service knows its threads. A tenant
    /// that was given the name after `made_at` is taken for the same customer, made again. A tenant that
    /// had the name before then is another customer, known from a backup, and gets nothing.
    pub(crate) async fn recover_tenant(
        &self,
        id: &str,
        name: &str,
        made_at: SystemTime,
    ) -> Result<Arc<Tenant>, CallError> {
        let _lock = self.replicas.lock(ACCESS_LOCK).await?;
        let invalid = |mistake: String| CallError::new(Reason::InvalidArgument, mistake);
        let bare_id = id.strip_prefix('_').unwrap_or(id);
        Name::try_from(bare_id.to_owned()).map_err(invalid)?;
        Name::try_from(name.to_owned()).map_err(invalid)?;
        let namesake = self.tenant_named(name).ok();
        let successor = self.successor(id, name, made_at);
        if self.store.tenant(id).await?.is_none() {
            if let Some(successor) = &successor
                && self.change_id(&successor.id, id).await?
            {
                return self.tenant(id);
            }
            let name = match namesake {
                Some(_) => format!("{name:.44}.recovered-{:.8}", id.trim_start_matches('_')),
                None => name.into(),
            };
            self.save(StoredTenant::new(id.into(), name)).await?;
        }
        successor.map_or_else(|| self.tenant(id), Ok)
    }

    /// The tenant that was made under this name after the database had lost the one with this id.
    pub(crate) fn successor(&self, id: &str, name: &str, made_at: SystemTime) -> Option<Arc<Tenant>> {
        self.tenant_named(name).ok().filter(|tenant| tenant.id != id && tenant.created_at > made_at)
    }

    /// Gives a tenant another id. Returns false, and changes nothing, if it has used its present one.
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

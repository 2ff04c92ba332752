//! Tenants and tokens. All are held in memory, so a call, good or bad, costs no query.

mod grant;
mod tenant;

use std::{
    collections::{BTreeMap, HashMap},
    ops::Bound,
    sync::{Arc, Mutex},
    time::SystemTime,
};

use berth_proto::{
    error,
    v1::{Reason, Role},
};
use sha2::{Digest, Sha256};
use tonic::Status;

pub(crate) use self::{
    grant::Grant,
    tenant::{CommandPermit, QuotaChange, Tenant},
};
use crate::{
    config::{Name, Quota},
    lock,
    store::{Store, StoredTenant, Token},
};

pub(crate) const DEFAULT_TENANT: &str = "default";
/// The id of the token in the data folder.
const INITIAL_TOKEN: &str = "initial";

pub(crate) struct Access {
    store: Store,
    defaults: Quota,
    known: Mutex<Known>,
    /// Held across a change to the store and to `known`, which callers must not cancel.
    changing: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Known {
    tenants: BTreeMap<String, Arc<Tenant>>,
    by_id: BTreeMap<String, Arc<Grant>>,
    by_hash: HashMap<Vec<u8>, Arc<Grant>>,
}

impl Known {
    fn add(&mut self, token: Token) {
        self.remove(&token.id);
        let grant = Arc::new(Grant::new(token.clone()));
        self.by_id.insert(token.id, grant.clone());
        self.by_hash.insert(token.hash, grant);
    }

    fn remove(&mut self, id: &str) {
        if let Some(grant) = self.by_id.remove(id) {
            self.by_hash.remove(&grant.token().hash);
            grant.end_at(SystemTime::now(), true);
        }
    }
}

/// A secret has 244 random bits, so a fast hash is enough.
pub(crate) fn hash(secret: &str) -> Vec<u8> {
    Sha256::digest(secret).to_vec()
}

impl Access {
    /// `initial` becomes the admin's token, in place of whatever the data folder held before.
    pub(crate) async fn load(store: Store, defaults: Quota, initial: &str) -> Result<Self, Status> {
        let mut known = Known::default();
        for stored in store.tenants().await? {
            known.tenants.insert(stored.name.clone(), Arc::new(Tenant::new(stored, &defaults)));
        }
        store.tokens().await?.into_iter().for_each(|token| known.add(token));
        let access = Self { store, defaults, known: Mutex::new(known), changing: Default::default() };
        if access.grant(initial).is_none() {
            let token = Token {
                id: INITIAL_TOKEN.into(),
                hash: hash(initial),
                tenant: DEFAULT_TENANT.into(),
                role: Role::Admin,
                key: String::new(),
                template: String::new(),
                name: "the data folder's".into(),
                created_at: SystemTime::now(),
                created_by: String::new(),
                expires_at: None,
                revoked: false,
            };
            access.add_token(token).await?;
        }
        Ok(access)
    }

    /// Whether or not it has ended.
    pub(crate) fn grant(&self, secret: &str) -> Option<Arc<Grant>> {
        let hash = hash(secret);
        lock(&self.known).by_hash.get(&hash).cloned()
    }

    pub(crate) fn grant_by_id(&self, id: &str) -> Option<Arc<Grant>> {
        lock(&self.known).by_id.get(id).cloned()
    }

    pub(crate) fn tokens(&self, after: &str, count: u32, wanted: impl Fn(&Token) -> bool) -> Vec<Token> {
        let known = lock(&self.known);
        let following = known.by_id.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        let following = following.map(|(_, grant)| grant.token()).filter(|token| wanted(token));
        following.take(count as usize).map(|token| token.clone()).collect()
    }

    /// Makes its tenant if need be.
    pub(crate) async fn add_token(&self, token: Token) -> Result<(), Status> {
        let _turn = self.changing.lock().await;
        self.find_or_make(&token.tenant).await?;
        self.store.save_token(&token).await?;
        lock(&self.known).add(token);
        Ok(())
    }

    pub(crate) async fn end_token(
        &self,
        grant: &Grant,
        at: SystemTime,
        revoked: bool,
    ) -> Result<Token, Status> {
        let _turn = self.changing.lock().await;
        // First in memory, so that a failing disk cannot keep a leaked token alive.
        grant.end_at(at, revoked);
        let token = grant.token().clone();
        if self.grant_by_id(&token.id).is_some() {
            self.store.save_token(&token).await?;
        }
        Ok(token)
    }

    /// The data folder's token is remembered for good, or a restart would accept it again.
    pub(crate) async fn forget_tokens(&self, ended_before: SystemTime) -> Result<(), Status> {
        let _turn = self.changing.lock().await;
        for id in self.store.forget_tokens(ended_before, INITIAL_TOKEN).await? {
            lock(&self.known).remove(&id);
        }
        Ok(())
    }

    pub(crate) fn tenant(&self, name: &str) -> Result<Arc<Tenant>, Status> {
        lock(&self.known).tenants.get(name).cloned().ok_or_else(|| {
            error(
                Reason::TenantNotFound,
                format!("there is no tenant {name:?}; `berth tenant ls` lists them"),
            )
        })
    }

    pub(crate) fn tenants(&self, after: &str, count: u32) -> Vec<Arc<Tenant>> {
        let known = lock(&self.known);
        let following = known.tenants.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        following.take(count as usize).map(|(_, tenant)| tenant.clone()).collect()
    }

    /// Makes the tenant if need be.
    pub(crate) async fn change_quota(&self, name: &str, change: QuotaChange) -> Result<Arc<Tenant>, Status> {
        let _turn = self.changing.lock().await;
        let tenant = self.find_or_make(name).await?;
        let stored = change.applied_to(tenant.stored());
        self.store.save_tenant(&stored).await?;
        tenant.replace(stored, &self.defaults);
        Ok(tenant)
    }

    pub(crate) async fn remove_tenant(&self, name: &str) -> Result<(), Status> {
        let _turn = self.changing.lock().await;
        self.tenant(name)?;
        if name == DEFAULT_TENANT {
            return Err(error(
                Reason::InvalidArgument,
                "the default tenant holds the admin's token, and cannot be removed",
            ));
        }
        if !self.store.remove_tenant(name).await? {
            let message = format!(
                "tenant {name:?} still has sandboxes or snapshots; remove them first, with BERTH_TENANT={name}"
            );
            return Err(error(Reason::TenantNotEmpty, message));
        }
        let tokens = self.tokens("", u32::MAX, |token| token.tenant == name);
        let mut known = lock(&self.known);
        known.tenants.remove(name);
        tokens.iter().for_each(|token| known.remove(&token.id));
        Ok(())
    }

    async fn find_or_make(&self, name: &str) -> Result<Arc<Tenant>, Status> {
        if let Ok(tenant) = self.tenant(name) {
            return Ok(tenant);
        }
        Name::try_from(name.to_owned()).map_err(|mistake| error(Reason::InvalidArgument, mistake))?;
        let stored =
            StoredTenant { name: name.into(), quota: BTreeMap::new(), created_at: SystemTime::now() };
        self.store.save_tenant(&stored).await?;
        let tenant = Arc::new(Tenant::new(stored, &self.defaults));
        lock(&self.known).tenants.insert(name.into(), tenant.clone());
        Ok(tenant)
    }
}

//! Tenants and tokens. All are held in memory, so a call, good or bad, costs no query.

mod grant;
mod tenant;

use std::{
    collections::{BTreeMap, HashMap},
    ops::Bound,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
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
    replicas::{Message, Replicas},
    store::{Store, StoredTenant, Token, stored_now},
};

pub(crate) const DEFAULT_TENANT: &str = "default";
/// Held across a change to the store and to every replica's memory, which callers must not cancel.
const TURN: &str = "access";
/// The id of the token in the data folder.
const INITIAL_TOKEN: &str = "initial";
/// In seconds, for a rate of almost nothing.
const LONGEST_STEP: f64 = 1e9;

pub(crate) struct Access {
    store: Store,
    defaults: Quota,
    known: Mutex<Known>,
    replicas: Arc<Replicas>,
    starts_at_once: usize,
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
    pub(crate) async fn load(
        store: Store,
        replicas: Arc<Replicas>,
        defaults: Quota,
        starts_at_once: usize,
    ) -> Result<Self, Status> {
        let access = Self { store, defaults, known: Mutex::default(), replicas, starts_at_once };
        access.store.tenants(None).await?.into_iter().for_each(|stored| drop(access.remember(stored)));
        access.store.tokens().await?.into_iter().for_each(|token| lock(&access.known).add(token));
        Ok(access)
    }

    /// The token becomes the admin's, in place of whatever the data folder held before.
    pub(crate) async fn accept_initial(&self, initial: &str) -> Result<(), Status> {
        if self.grant(initial).is_none() {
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
            self.add_token(token).await?;
        }
        Ok(())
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
        let _turn = self.replicas.turn(TURN).await?;
        self.find_or_make(&token.tenant).await?;
        self.store.save_token(&token).await?;
        let id = token.id.clone();
        lock(&self.known).add(token);
        self.replicas.tell(Message::Token { id }).await
    }

    /// Another replica has changed it.
    pub(crate) async fn reload_token(&self, id: &str) -> Result<(), Status> {
        match (self.store.token(id).await?, self.grant_by_id(id)) {
            (None, _) => lock(&self.known).remove(id),
            (Some(token), Some(grant)) if grant.token().hash == token.hash => {
                token.expires_at.inspect(|&at| grant.end_at(at, token.revoked));
            }
            (Some(token), _) => lock(&self.known).add(token),
        }
        Ok(())
    }

    /// Likewise. False if it has been removed.
    pub(crate) async fn reload_tenant(&self, name: &str) -> Result<bool, Status> {
        let stored = self.store.tenants(Some(name)).await?.pop();
        Ok(stored.map(|stored| self.remember(stored)).ok_or_else(|| self.forget(name)).is_ok())
    }

    pub(crate) async fn end_token(
        &self,
        grant: &Grant,
        at: SystemTime,
        revoked: bool,
    ) -> Result<Token, Status> {
        let _turn = self.replicas.turn(TURN).await?;
        // First in memory, so that a failing disk cannot keep a leaked token alive.
        grant.end_at(at, revoked);
        let token = grant.token().clone();
        if self.grant_by_id(&token.id).is_some() {
            self.store.save_token(&token).await?;
            self.replicas.tell(Message::Token { id: token.id.clone() }).await?;
        }
        Ok(token)
    }

    /// The data folder's token is remembered for good, or a restart would accept it again.
    pub(crate) async fn forget_tokens(&self, ended_before: SystemTime) -> Result<(), Status> {
        let _turn = self.replicas.turn(TURN).await?;
        for id in self.store.forget_tokens(ended_before, INITIAL_TOKEN).await? {
            lock(&self.known).remove(&id);
            self.replicas.tell(Message::Token { id }).await?;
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

    /// The tenant that a call acts in: the token's own, unless an admin names another.
    pub(crate) fn acting_tenant(
        &self,
        grant: &Grant,
        name: Option<&str>,
        id: Option<&str>,
    ) -> Result<Arc<Tenant>, Status> {
        let (role, own) = (grant.token().role, grant.token().tenant.clone());
        match id.or(name) {
            Some(other) if other != own && role != Role::Admin => Err(error(
                Reason::Forbidden,
                "only an admin's token may act in another tenant; unset BERTH_TENANT",
            )),
            named => self.tenant(named.unwrap_or(&own)),
        }
    }

    pub(crate) fn tenants(&self, after: &str, count: u32) -> Vec<Arc<Tenant>> {
        let known = lock(&self.known);
        let following = known.tenants.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        following.take(count as usize).map(|(_, tenant)| tenant.clone()).collect()
    }

    /// Makes the tenant if need be.
    pub(crate) async fn change_quota(&self, name: &str, change: QuotaChange) -> Result<Arc<Tenant>, Status> {
        let _turn = self.replicas.turn(TURN).await?;
        self.save(change.applied_to(self.find_or_make(name).await?.stored())).await
    }

    pub(crate) async fn ensure_tenant(&self, name: &str) -> Result<(), Status> {
        let _turn = self.replicas.turn(TURN).await?;
        self.find_or_make(name).await.map(drop)
    }

    pub(crate) async fn remove_tenant(&self, name: &str) -> Result<(), Status> {
        let _turn = self.replicas.turn(TURN).await?;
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
        self.forget(name);
        self.replicas.tell(Message::Tenant { name: name.into() }).await
    }

    fn forget(&self, name: &str) {
        let tokens = self.tokens("", u32::MAX, |token| token.tenant == name);
        let mut known = lock(&self.known);
        known.tenants.remove(name);
        tokens.iter().for_each(|token| known.remove(&token.id));
    }

    async fn find_or_make(&self, name: &str) -> Result<Arc<Tenant>, Status> {
        if let Ok(tenant) = self.tenant(name) {
            return Ok(tenant);
        }
        Name::try_from(name.to_owned()).map_err(|mistake| error(Reason::InvalidArgument, mistake))?;
        self.save(StoredTenant { name: name.into(), quota: BTreeMap::new(), created_at: stored_now() }).await
    }

    async fn save(&self, stored: StoredTenant) -> Result<Arc<Tenant>, Status> {
        self.store.save_tenant(&stored).await?;
        let tenant = self.remember(stored);
        self.replicas.tell(Message::Tenant { name: tenant.name.clone() }).await?;
        Ok(tenant)
    }

    fn remember(&self, stored: StoredTenant) -> Arc<Tenant> {
        let mut known = lock(&self.known);
        let new = || Arc::new(Tenant::new(stored.clone(), &self.defaults, self.starts_at_once));
        let tenant = known.tenants.entry(stored.name.clone()).or_insert_with(new);
        tenant.replace(stored, &self.defaults);
        tenant.clone()
    }

    /// Counts a call against the tenant's rate. This replica's own count comes first, so that a flood
    /// does not reach the database.
    pub(crate) async fn admit_call(&self, tenant: &Tenant) -> Result<(), Status> {
        tenant.admit_call()?;
        let Some(rate) = tenant.quota().requests_per_second.filter(|_| self.replicas.has_others()) else {
            return Ok(());
        };
        let step = Duration::from_secs_f64(rate.recip().min(LONGEST_STEP));
        if self.store.pace(&tenant.name, step, step.mul_f64(rate.max(1.0))).await? {
            Ok(())
        } else {
            Err(tenant.too_fast(rate, step))
        }
    }
}

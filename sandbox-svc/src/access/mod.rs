//! Tenants and tokens. All of them are held in memory, so authenticating a call costs no query, whether
//! its token is valid or not.

mod grant;
mod recover;
mod tenant;
mod token_quota;

use std::{
    collections::{BTreeMap, HashMap},
    ops::Bound,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use berth_proto::v1::{Reason, Role};
use sha2::{Digest, Sha256};

pub(crate) use self::{
    grant::Grant,
    tenant::{CommandPermit, QuotaChange, Tenant},
};
use crate::{
    config::Quota,
    domain::{CallError, Name},
    lock, new_id,
    replicas::{ACCESS_LOCK, Message, Replicas},
    store::{Store, StoredTenant, Token},
};

pub(crate) const DEFAULT_TENANT: &str = "default";
/// The id of the token in the data folder.
pub(crate) const INITIAL_TOKEN: &str = "initial";
/// The cap, in seconds, on the interval between calls. Without it, a rate near zero would overflow.
const LONGEST_CALL_INTERVAL: f64 = 1e9;

pub(crate) struct Access {
    store: Store,
    defaults: Quota,
    cache: Mutex<Cache>,
    replicas: Arc<Replicas>,
    starts_at_once: usize,
}

/// This replica's copy of the stored tenants and tokens.
#[derive(Default)]
struct Cache {
    /// The tenants that exist, by id.
    tenants: HashMap<String, Arc<Tenant>>,
    /// The same tenants, by name.
    by_name: BTreeMap<String, Arc<Tenant>>,
    /// The names of the removed tenants, by id.
    removed: HashMap<String, String>,
    /// The tokens, by id.
    by_id: BTreeMap<String, Arc<Grant>>,
    /// The same tokens, by the hash of their secret.
    by_hash: HashMap<Vec<u8>, Arc<Grant>>,
}

impl Cache {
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
    ) -> Result<Self, CallError> {
        let access = Self { store, defaults, cache: Mutex::default(), replicas, starts_at_once };
        for stored in access.store.tenants().await? {
            access.remember(stored);
        }
        for token in access.store.tokens().await? {
            lock(&access.cache).add(token);
        }
        Ok(access)
    }

    /// Makes `initial`, the token in the data folder, an admin's token. It replaces any earlier one from
    /// there.
    pub(crate) async fn accept_initial(&self, initial: &str) -> Result<(), CallError> {
        if self.grant(initial).is_none() {
            self.ensure_tenant(DEFAULT_TENANT).await?;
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

    /// Finds the token with this secret, even if it has expired or been revoked.
    pub(crate) fn grant(&self, secret: &str) -> Option<Arc<Grant>> {
        let hash = hash(secret);
        lock(&self.cache).by_hash.get(&hash).cloned()
    }

    /// Fails, with the reason, if the token has expired or been revoked, or its tenant has been removed.
    pub(crate) fn check(&self, grant: &Grant) -> Result<(), CallError> {
        grant.check().map_err(|error| {
            let id = grant.token().tenant.clone();
            match lock(&self.cache).removed.get(&id) {
                Some(name) => CallError::tenant_removed(
                    &id,
                    format!("tenant {name:?} has been removed, with its tokens; ask for a new token, and set BERTH_TOKEN to it"),
                ),
                None => error,
            }
        })
    }

    pub(crate) fn grant_by_id(&self, id: &str) -> Option<Arc<Grant>> {
        lock(&self.cache).by_id.get(id).cloned()
    }

    pub(crate) fn tokens(&self, after: &str, count: u32, wanted: impl Fn(&Token) -> bool) -> Vec<Token> {
        let cache = lock(&self.cache);
        let following = cache.by_id.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        let following = following.map(|(_, grant)| grant.token());
        let following = following.filter(|token| cache.tenants.contains_key(&token.tenant) && wanted(token));
        following.take(count as usize).map(|token| token.clone()).collect()
    }

    pub(crate) async fn add_token(&self, token: Token) -> Result<(), CallError> {
        let _lock = self.replicas.lock(ACCESS_LOCK).await?;
        self.tenant(&token.tenant)?;
        self.make_room_for(&token).await?;
        let message = Message::Token { id: token.id.clone() };
        let add = async {
            self.store.save_token(&token).await?;
            lock(&self.cache).add(token.clone());
            Ok(())
        };
        self.replicas.publish(message, add).await
    }

    /// Reads a token from the store again, after another replica has changed it.
    pub(crate) async fn reload_token(&self, id: &str) -> Result<(), CallError> {
        match (self.store.token(id).await?, self.grant_by_id(id)) {
            (None, _) => lock(&self.cache).remove(id),
            (Some(token), Some(grant)) if grant.is_for(&token) => {
                if let Some(at) = token.expires_at {
                    grant.end_at(at, token.revoked);
                }
            }
            (Some(token), _) => lock(&self.cache).add(token),
        }
        Ok(())
    }

    /// Reads a tenant from the store again, after another replica has changed it.
    pub(crate) async fn reload_tenant(&self, id: &str) -> Result<(), CallError> {
        let Some(stored) = self.store.tenant(id).await? else { return Ok(()) };
        let is_removed = stored.removed;
        self.remember(stored);
        if is_removed { self.reload_tokens(id, None).await } else { Ok(()) }
    }

    /// Reads the tokens of one key from the store again, or with no key those of the whole tenant.
    pub(crate) async fn reload_tokens(&self, tenant: &str, key: Option<&str>) -> Result<(), CallError> {
        let is_selected = |token: &Token| token.tenant == tenant && key.is_none_or(|key| key == token.key);
        let grants: Vec<_> =
            lock(&self.cache).by_id.values().filter(|grant| is_selected(&grant.token())).cloned().collect();
        for grant in grants {
            let id = grant.token().id.clone();
            self.reload_token(&id).await?;
        }
        Ok(())
    }

    pub(crate) async fn end_token(
        &self,
        grant: &Grant,
        at: SystemTime,
        revoked: bool,
    ) -> Result<Token, CallError> {
        let _lock = self.replicas.lock(ACCESS_LOCK).await?;
        // The token ends in memory first, so that a failing disk cannot keep a leaked token alive.
        grant.end_at(at, revoked);
        let token = grant.token().clone();
        if self.grant_by_id(&token.id).is_some() {
            let save = async { Ok(self.store.save_token(&token).await?) };
            self.replicas.publish(Message::Token { id: token.id.clone() }, save).await?;
        }
        Ok(token)
    }

    /// Deletes the tokens that ended before the given time. The data folder's token is never deleted, or
    /// a restart would accept it again.
    pub(crate) async fn forget_tokens(&self, ended_before: SystemTime) -> Result<(), CallError> {
        let _lock = self.replicas.lock(ACCESS_LOCK).await?;
        for id in self.store.forget_tokens(ended_before, INITIAL_TOKEN).await? {
            lock(&self.cache).remove(&id);
            self.replicas.tell(Message::Token { id }).await?;
        }
        Ok(())
    }

    pub(crate) fn tenant(&self, id: &str) -> Result<Arc<Tenant>, CallError> {
        let found = lock(&self.cache).tenants.get(id).cloned();
        found.ok_or_else(|| no_tenant(&self.name_of(id)))
    }

    pub(crate) fn tenant_named(&self, name: &str) -> Result<Arc<Tenant>, CallError> {
        lock(&self.cache).by_name.get(name).cloned().ok_or_else(|| no_tenant(name))
    }

    /// The name of the tenant with this id, even if it has been removed. An unknown id is returned as it
    /// is.
    pub(crate) fn name_of(&self, id: &str) -> String {
        let cache = lock(&self.cache);
        let name = cache.tenants.get(id).map(|tenant| &tenant.name).or(cache.removed.get(id));
        name.map_or(id, String::as_str).into()
    }

    /// The tenant that a call acts in: the token's own, unless an admin names another.
    pub(crate) fn acting_tenant(
        &self,
        grant: &Grant,
        name: Option<&str>,
        id: Option<&str>,
    ) -> Result<Arc<Tenant>, CallError> {
        let (role, own_id) = {
            let token = grant.token();
            (token.role, token.tenant.clone())
        };
        let own = self.tenant(&own_id)?;
        let other = match (id, name) {
            (Some(id), _) if id != own.id => self.tenant(id),
            (None, Some(name)) if name != own.name => self.tenant_named(name),
            _ => return Ok(own),
        };
        if role != Role::Admin {
            return Err(CallError::new(
                Reason::Forbidden,
                "only an admin's token may act in another tenant; unset BERTH_TENANT",
            ));
        }
        other
    }

    /// Lists up to `count` tenants whose names follow `after`, in the order of their names.
    pub(crate) fn tenants(&self, after: &str, count: u32) -> Vec<Arc<Tenant>> {
        let cache = lock(&self.cache);
        let following = cache.by_name.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        following.take(count as usize).map(|(_, tenant)| tenant.clone()).collect()
    }

    /// Changes a tenant's quota, and first makes the tenant if it does not exist.
    pub(crate) async fn change_quota(
        &self,
        name: &str,
        change: QuotaChange,
    ) -> Result<Arc<Tenant>, CallError> {
        let _lock = self.replicas.lock(ACCESS_LOCK).await?;
        let tenant = self.find_or_make(name).await?;
        self.save(change.applied_to(tenant.list_storage())).await
    }

    pub(crate) async fn ensure_tenant(&self, name: &str) -> Result<Arc<Tenant>, CallError> {
        let _lock = self.replicas.lock(ACCESS_LOCK).await?;
        self.find_or_make(name).await
    }

    async fn find_or_make(&self, name: &str) -> Result<Arc<Tenant>, CallError> {
        if let Ok(tenant) = self.tenant_named(name) {
            return Ok(tenant);
        }
        Name::try_from(name.to_owned())
            .map_err(|mistake| CallError::new(Reason::InvalidArgument, mistake))?;
        // Some tenants have their name as their id. No name starts with an underscore, so a new id never
        // collides with one of those.
        let id = if name == DEFAULT_TENANT { name.into() } else { format!("_{}", new_id()) };
        self.save(StoredTenant::new(id, name.into())).await
    }

    async fn save(&self, stored: StoredTenant) -> Result<Arc<Tenant>, CallError> {
        let id = stored.id.clone();
        let save = async {
            self.store.save_tenant(&stored).await?;
            self.remember(stored.clone());
            Ok(())
        };
        self.replicas.publish(Message::Tenant { id: id.clone() }, save).await?;
        self.tenant(&id)
    }

    fn remember(&self, stored: StoredTenant) {
        let mut cache = lock(&self.cache);
        if stored.removed {
            cache.tenants.remove(&stored.id);
            if cache.by_name.get(&stored.name).is_some_and(|tenant| tenant.id == stored.id) {
                cache.by_name.remove(&stored.name);
            }
            cache.removed.insert(stored.id, stored.name);
            return;
        }
        let new = || Arc::new(Tenant::new(stored.clone(), &self.defaults, self.starts_at_once));
        let tenant = cache.tenants.entry(stored.id.clone()).or_insert_with(new).clone();
        tenant.replace(stored, &self.defaults);
        cache.by_name.insert(tenant.name.clone(), tenant);
    }

    /// Counts a call against the tenant's rate. This replica's own count comes first, so that a flood
    /// does not reach the database.
    pub(crate) async fn admit_call(&self, tenant: &Tenant) -> Result<(), CallError> {
        tenant.admit_call()?;
        let Some(rate) = tenant.quota().requests_per_second.filter(|_| self.replicas.has_others()) else {
            return Ok(());
        };
        let interval = Duration::from_secs_f64(rate.recip().min(LONGEST_CALL_INTERVAL));
        let burst = interval.mul_f64(rate.max(1.0));
        if self.store.pace(&tenant.id, interval, burst).await? {
            Ok(())
        } else {
            Err(tenant.too_fast(rate, interval))
        }
    }
}

fn no_tenant(name: &str) -> CallError {
    CallError::new(
        Reason::TenantNotFound,
        format!("there is no tenant {name:?}; `berth tenant ls` lists them"),
    )
}

//! Tenants and tokens. All are held in memory, so a call, good or bad, costs no query.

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
    /// By id.
    tenants: HashMap<String, Arc<Tenant>>,
    by_name: BTreeMap<String, Arc<Tenant>>,
    /// The names of the removed tenants, by id.
    removed: HashMap<String, String>,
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
    ) -> Result<Self, CallError> {
        let access = Self { store, defaults, known: Mutex::default(), replicas, starts_at_once };
        access.store.tenants().await?.into_iter().for_each(|stored| access.remember(stored));
        access.store.tokens().await?.into_iter().for_each(|token| lock(&access.known).add(token));
        Ok(access)
    }

    /// The token becomes the admin's, in place of whatever the data folder held before.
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

    /// Whether or not it has ended.
    pub(crate) fn grant(&self, secret: &str) -> Option<Arc<Grant>> {
        let hash = hash(secret);
        lock(&self.known).by_hash.get(&hash).cloned()
    }

    /// Says so if the token has ended, and why.
    pub(crate) fn check(&self, grant: &Grant) -> Result<(), CallError> {
        grant.check().map_err(|refusal| {
            let id = grant.token().tenant.clone();
            match lock(&self.known).removed.get(&id) {
                Some(name) => CallError::tenant_removed(
                    &id,
                    format!("tenant {name:?} has been removed, with its tokens; ask for a new token"),
                ),
                None => refusal,
            }
        })
    }

    pub(crate) fn grant_by_id(&self, id: &str) -> Option<Arc<Grant>> {
        lock(&self.known).by_id.get(id).cloned()
    }

    pub(crate) fn tokens(&self, after: &str, count: u32, wanted: impl Fn(&Token) -> bool) -> Vec<Token> {
        let known = lock(&self.known);
        let following = known.by_id.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        let following = following.map(|(_, grant)| grant.token());
        let following = following.filter(|token| known.tenants.contains_key(&token.tenant) && wanted(token));
        following.take(count as usize).map(|token| token.clone()).collect()
    }

    pub(crate) async fn add_token(&self, token: Token) -> Result<(), CallError> {
        let _turn = self.replicas.lock(ACCESS_LOCK).await?;
        self.tenant(&token.tenant)?;
        self.make_room_for(&token).await?;
        let message = Message::Token { id: token.id.clone() };
        let add = async {
            self.store.save_token(&token).await?;
            lock(&self.known).add(token.clone());
            Ok(())
        };
        self.replicas.publish(message, add).await
    }

    /// Another replica has changed it.
    pub(crate) async fn reload_token(&self, id: &str) -> Result<(), CallError> {
        match (self.store.token(id).await?, self.grant_by_id(id)) {
            (None, _) => lock(&self.known).remove(id),
            (Some(token), Some(grant)) if grant.is_for(&token) => {
                token.expires_at.inspect(|&at| grant.end_at(at, token.revoked));
            }
            (Some(token), _) => lock(&self.known).add(token),
        }
        Ok(())
    }

    /// Likewise.
    pub(crate) async fn reload_tenant(&self, id: &str) -> Result<(), CallError> {
        let Some(stored) = self.store.tenant(id).await? else { return Ok(()) };
        let is_removed = stored.removed;
        self.remember(stored);
        if is_removed { self.reload_tokens(id, None).await } else { Ok(()) }
    }

    /// Those of one key, or of the whole tenant.
    pub(crate) async fn reload_tokens(&self, tenant: &str, key: Option<&str>) -> Result<(), CallError> {
        let is_meant = |token: &Token| token.tenant == tenant && key.is_none_or(|key| key == token.key);
        let grants: Vec<_> =
            lock(&self.known).by_id.values().filter(|grant| is_meant(&grant.token())).cloned().collect();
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
        let _turn = self.replicas.lock(ACCESS_LOCK).await?;
        // First in memory, so that a failing disk cannot keep a leaked token alive.
        grant.end_at(at, revoked);
        let token = grant.token().clone();
        if self.grant_by_id(&token.id).is_some() {
            let save = async { Ok(self.store.save_token(&token).await?) };
            self.replicas.publish(Message::Token { id: token.id.clone() }, save).await?;
        }
        Ok(token)
    }

    /// The data folder's token is remembered for good, or a restart would accept it again.
    pub(crate) async fn forget_tokens(&self, ended_before: SystemTime) -> Result<(), CallError> {
        let _turn = self.replicas.lock(ACCESS_LOCK).await?;
        for id in self.store.forget_tokens(ended_before, INITIAL_TOKEN).await? {
            lock(&self.known).remove(&id);
            self.replicas.tell(Message::Token { id }).await?;
        }
        Ok(())
    }

    pub(crate) fn tenant(&self, id: &str) -> Result<Arc<Tenant>, CallError> {
        let found = lock(&self.known).tenants.get(id).cloned();
        found.ok_or_else(|| no_tenant(&self.name_of(id)))
    }

    pub(crate) fn tenant_named(&self, name: &str) -> Result<Arc<Tenant>, CallError> {
        lock(&self.known).by_name.get(name).cloned().ok_or_else(|| no_tenant(name))
    }

    /// It also knows the names of removed tenants.
    pub(crate) fn name_of(&self, id: &str) -> String {
        let known = lock(&self.known);
        let name = known.tenants.get(id).map(|tenant| &tenant.name).or(known.removed.get(id));
        name.map_or(id, String::as_str).into()
    }

    /// The tenant that a call acts in: the token's own, unless an admin names another.
    pub(crate) fn acting_tenant(
        &self,
        grant: &Grant,
        name: Option<&str>,
        id: Option<&str>,
    ) -> Result<Arc<Tenant>, CallError> {
        let (role, own) = {
            let token = grant.token();
            (token.role, token.tenant.clone())
        };
        let own = self.tenant(&own)?;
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

    /// In the order of their names.
    pub(crate) fn tenants(&self, after: &str, count: u32) -> Vec<Arc<Tenant>> {
        let known = lock(&self.known);
        let following = known.by_name.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        following.take(count as usize).map(|(_, tenant)| tenant.clone()).collect()
    }

    /// Makes the tenant if need be.
    pub(crate) async fn change_quota(
        &self,
        name: &str,
        change: QuotaChange,
    ) -> Result<Arc<Tenant>, CallError> {
        let _turn = self.replicas.lock(ACCESS_LOCK).await?;
        self.save(change.applied_to(self.find_or_make(name).await?.stored())).await
    }

    pub(crate) async fn ensure_tenant(&self, name: &str) -> Result<Arc<Tenant>, CallError> {
        let _turn = self.replicas.lock(ACCESS_LOCK).await?;
        self.find_or_make(name).await
    }

    async fn find_or_make(&self, name: &str) -> Result<Arc<Tenant>, CallError> {
        if let Ok(tenant) = self.tenant_named(name) {
            return Ok(tenant);
        }
        Name::try_from(name.to_owned())
            .map_err(|mistake| CallError::new(Reason::InvalidArgument, mistake))?;
        // Older tenants have their names as ids, and no name starts with an underscore.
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
        let mut known = lock(&self.known);
        if stored.removed {
            known.tenants.remove(&stored.id);
            if known.by_name.get(&stored.name).is_some_and(|holder| holder.id == stored.id) {
                known.by_name.remove(&stored.name);
            }
            known.removed.insert(stored.id, stored.name);
            return;
        }
        let new = || Arc::new(Tenant::new(stored.clone(), &self.defaults, self.starts_at_once));
        let tenant = known.tenants.entry(stored.id.clone()).or_insert_with(new).clone();
        tenant.replace(stored, &self.defaults);
        known.by_name.insert(tenant.name.clone(), tenant);
    }

    /// Counts a call against the tenant's rate. This replica's own count comes first, so that a flood
    /// does not reach the database.
    pub(crate) async fn admit_call(&self, tenant: &Tenant) -> Result<(), CallError> {
        tenant.admit_call()?;
        let Some(rate) = tenant.quota().requests_per_second.filter(|_| self.replicas.has_others()) else {
            return Ok(());
        };
        let step = Duration::from_secs_f64(rate.recip().min(LONGEST_STEP));
        if self.store.pace(&tenant.id, step, step.mul_f64(rate.max(1.0))).await? {
            Ok(())
        } else {
            Err(tenant.too_fast(rate, step))
        }
    }
}

fn no_tenant(name: &str) -> CallError {
    CallError::new(
        Reason::TenantNotFound,
        format!("there is no tenant {name:?}; `berth tenant ls` lists them"),
    )
}

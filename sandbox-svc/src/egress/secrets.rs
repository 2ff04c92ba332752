//! The secrets of every tenant. They are held in memory, so a request costs no query.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use berth_proto::v1::{self, Reason};
use http::HeaderName;

use crate::{
    domain::{CallError, Destination, Owner},
    identity::Keys,
    lock,
    replicas::{ACCESS_LOCK, Message, Replicas},
    store::{Store, StoredSecret, stored_now},
};

/// How many secrets there may be for the whole tenant, and for each key.
const MOST_SECRETS: usize = 64;
/// How many secrets a tenant and all its keys may have together.
const MOST_IN_ALL: usize = 20_000;
const NAME_BYTES: usize = 128;
/// A shorter value would be redacted in replies wherever it occurs by chance.
const VALUE_BYTES: std::ops::RangeInclusive<usize> = 8..=8192;
/// These headers frame or route a request, so no secret may go into them.
const NOT_FOR_SECRETS: [&str; 6] =
    ["host", "content-length", "transfer-encoding", "connection", "upgrade", "accept-encoding"];

pub(crate) struct Secret {
    stored: StoredSecret,
    /// The decrypted secret, or `None` if it was sealed with other keys.
    pub(super) unsealed: Option<Unsealed>,
}

pub(super) struct Unsealed {
    pub(super) destination: Destination,
    pub(super) header: HeaderName,
    pub(super) value: String,
}

impl Secret {
    fn new(stored: StoredSecret, keys: &Keys) -> Self {
        let unsealed = || {
            let destination = Destination::parse(&stored.host, 443)?;
            let header = stored.header.parse().ok()?;
            let value = keys.open(&stored.sealed, &binding(&stored))?;
            Some(Unsealed { destination, header, value })
        };
        Self { unsealed: unsealed(), stored }
    }

    pub(super) fn name(&self) -> &str {
        &self.stored.name
    }

    /// The text that a sandbox sees in place of the value. It ends in a fixed word, so that no
    /// placeholder is the start of another.
    pub(super) fn placeholder(&self) -> String {
        format!("berth-secret-{}-placeholder", self.stored.name)
    }

    pub(crate) fn position(&self) -> String {
        format!("{} {}", self.stored.name, self.stored.key)
    }

    pub(crate) fn describe(&self) -> v1::Secret {
        let StoredSecret { name, key, host, header, updated_at, .. } = self.stored.clone();
        let problem = "it was sealed with other keys; restore the service's keys.json, or set it again";
        let problem = if self.unsealed.is_none() { problem.into() } else { String::new() };
        v1::Secret {
            name,
            key,
            host,
            header,
            placeholder: self.placeholder(),
            updated_at: Some(updated_at.into()),
            problem,
        }
    }
}

/// The fields that a sealed value is tied to. Whoever can write to the database must not be able to point
/// a secret at another host.
fn binding(secret: &StoredSecret) -> String {
    serde_json::json!([secret.tenant, secret.name, secret.key, secret.host, secret.header]).to_string()
}

/// One tenant's secrets, by key and then by name.
type TenantSecrets = HashMap<String, BTreeMap<String, Arc<Secret>>>;

pub(crate) struct Secrets {
    store: Store,
    keys: Arc<Keys>,
    by_tenant: Mutex<HashMap<String, TenantSecrets>>,
    /// This rises with each change, so that a guest's variables are known to be stale.
    generation: AtomicU64,
    replicas: Arc<Replicas>,
}

impl Secrets {
    pub(super) async fn load(
        store: Store,
        replicas: Arc<Replicas>,
        keys: Arc<Keys>,
    ) -> Result<Self, CallError> {
        let all_stored = store.secrets().await?;
        let secrets =
            Self { store, keys, by_tenant: Mutex::default(), generation: AtomicU64::new(0), replicas };
        let mut unusable = 0;
        for stored in all_stored {
            let secret = secrets.remember(stored);
            if secret.unsealed.is_none() {
                unusable += 1;
            }
        }
        if unusable > 0 {
            tracing::warn!(
                "{unusable} secrets were sealed with other keys; restore keys.json, or set them again"
            );
        }
        Ok(secrets)
    }

    fn remember(&self, stored: StoredSecret) -> Arc<Secret> {
        let secret = Arc::new(Secret::new(stored, &self.keys));
        let StoredSecret { tenant, key, name, .. } = secret.stored.clone();
        lock(&self.by_tenant).entry(tenant).or_default().entry(key).or_default().insert(name, secret.clone());
        self.generation.fetch_add(1, Ordering::Release);
        secret
    }

    pub(crate) fn generation(&self) -> u64 {
        self.generation.load(Ordering::Acquire)
    }

    /// The secrets of one sandbox: its tenant's and its key's. If two have the same name, the key's wins.
    pub(super) fn of(&self, owner: &Owner) -> Vec<Arc<Secret>> {
        let all = lock(&self.by_tenant);
        let scopes = ["", &owner.key].into_iter().filter_map(|key| all.get(&owner.tenant)?.get(key));
        scopes.flatten().collect::<BTreeMap<_, _>>().into_values().cloned().collect()
    }

    /// The values that the audit log must mask in this owner's commands.
    pub(crate) fn values(&self, owner: &Owner) -> Vec<String> {
        self.of(owner).iter().filter_map(|secret| Some(secret.unsealed.as_ref()?.value.clone())).collect()
    }

    pub(super) fn bound_to(&self, destination: &Destination, owner: &Owner) -> Vec<Arc<Secret>> {
        let mut secrets = self.of(owner);
        secrets.retain(|secret| {
            secret.unsealed.as_ref().is_some_and(|unsealed| unsealed.destination == *destination)
        });
        secrets
    }

    pub(crate) fn list(&self, tenant: &str, after: &str, count: u32) -> Vec<Arc<Secret>> {
        let secrets: Vec<_> = lock(&self.by_tenant)
            .get(tenant)
            .into_iter()
            .flat_map(HashMap::values)
            .flat_map(BTreeMap::values)
            .cloned()
            .collect();
        let ordered: BTreeMap<_, _> = secrets
            .into_iter()
            .map(|secret| (secret.position(), secret))
            .filter(|(position, _)| **position > *after)
            .collect();
        ordered.into_values().take(count as usize).collect()
    }

    pub(crate) async fn set(
        &self,
        tenant: &str,
        secret: v1::Secret,
        value: &str,
    ) -> Result<Arc<Secret>, CallError> {
        let mut stored = checked(tenant, secret, value)
            .map_err(|mistake| CallError::new(Reason::InvalidArgument, mistake))?;
        stored.sealed = self
            .keys
            .seal(value, &binding(&stored))
            .ok_or_else(|| CallError::new(Reason::Internal, "cannot seal the secret"))?;
        let _lock = self.replicas.lock(ACCESS_LOCK).await?;
        let is_full = |all: &TenantSecrets| {
            let own = all.get(&stored.key);
            if own.is_some_and(|own| own.contains_key(&stored.name)) {
                return false;
            }
            let own_count = own.map_or(0, BTreeMap::len);
            own_count >= MOST_SECRETS || all.values().map(BTreeMap::len).sum::<usize>() >= MOST_IN_ALL
        };
        if lock(&self.by_tenant).get(tenant).is_some_and(is_full) {
            return Err(CallError::new(
                Reason::TooLarge,
                format!(
                    "a tenant, and each key, has at most {MOST_SECRETS} secrets, and {MOST_IN_ALL} together; remove some"
                ),
            ));
        }
        let message = changed(tenant, &stored.name, &stored.key);
        let save = async {
            self.store.save_secret(&stored).await?;
            Ok(self.remember(stored.clone()))
        };
        self.replicas.publish(message, save).await
    }

    pub(crate) async fn remove(&self, tenant: &str, name: &str, key: &str) -> Result<bool, CallError> {
        let _lock = self.replicas.lock(ACCESS_LOCK).await?;
        // The secret is removed from memory first, so that a failing disk cannot keep a leaked secret in
        // use.
        self.forget(tenant, name, key);
        // No such secret was ever stored, and the name may be too long for a message.
        if name.len() > NAME_BYTES {
            return Ok(false);
        }
        let remove = async { Ok(self.store.remove_secret(tenant, name, key).await?) };
        self.replicas.publish(changed(tenant, name, key), remove).await
    }

    /// Reads a secret from the store again, after another replica has changed it.
    pub(crate) async fn reload(&self, tenant: &str, name: &str, key: &str) -> Result<(), CallError> {
        match self.store.secret(tenant, name, key).await? {
            Some(stored) => drop(self.remember(stored)),
            None => self.forget(tenant, name, key),
        }
        Ok(())
    }

    fn forget(&self, tenant: &str, name: &str, key: &str) {
        if let Some(all) = lock(&self.by_tenant).get_mut(tenant) {
            if let Some(own) = all.get_mut(key) {
                own.remove(name);
            }
            all.retain(|_, own| !own.is_empty());
        }
        self.generation.fetch_add(1, Ordering::Release);
    }

    /// Drops the secrets that the store has erased: one key's, or with no key the whole tenant's.
    pub(crate) async fn reload_erased(&self, tenant: &str, key: Option<&str>) -> Result<(), CallError> {
        for secret in self.list(tenant, "", u32::MAX) {
            match key {
                Some(key) if key == secret.stored.key => self.reload(tenant, secret.name(), key).await?,
                Some(_) => {}
                None => self.forget(tenant, secret.name(), &secret.stored.key),
            }
        }
        Ok(())
    }
}

fn changed(tenant: &str, name: &str, key: &str) -> Message {
    Message::Secret { tenant: tenant.into(), name: name.into(), key: key.into() }
}

/// Validates a new secret. No error quotes a field, because the value may have been put in the wrong one.
fn checked(tenant: &str, secret: v1::Secret, value: &str) -> Result<StoredSecret, String> {
    let v1::Secret { name, key, host, header, .. } = secret;
    let is_variable = name.starts_with(|c: char| !c.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if !is_variable || name.len() > NAME_BYTES {
        return Err(format!(
            "the secret's name must be a variable's, such as API_KEY: up to {NAME_BYTES} letters, digits and `_`"
        ));
    }
    let host = Destination::parse(host.trim(), 443)
        .ok_or("the secret's host must be HOST or HOST:PORT, with no scheme, path or wildcard")?;
    let header = if header.is_empty() {
        Some(http::header::AUTHORIZATION)
    } else {
        header.trim().parse::<HeaderName>().ok()
    };
    let header = header
        .filter(|header| !NOT_FOR_SECRETS.contains(&header.as_str()))
        .ok_or("the secret's header must be one such as Authorization or X-Api-Key")?;
    if !VALUE_BYTES.contains(&value.len())
        || !value.bytes().all(|byte| matches!(byte, b' '..=b'~'))
        || value.trim() != value
    {
        let least = VALUE_BYTES.start();
        let most = VALUE_BYTES.end();
        return Err(format!(
            "the secret's value must be {least} to {most} printable ASCII characters, with no space or line end around it"
        ));
    }
    Ok(StoredSecret {
        tenant: tenant.into(),
        name,
        key,
        host: host.to_string(),
        header: header.to_string(),
        sealed: Vec::new(),
        updated_at: stored_now(),
    })
}

//! All traffic of sandboxes, which have no network interface but loopback.
//!
//! ```text
//! command ──▶ guest ══════════════ link ══▶ proxy ──▶ gateway (policy, audit) ──▶ dial ──▶ host
//! server  ◀── guest ◀══════════════ link ═══ Forward, or a preview URL
//! ```

mod audited;
mod dial;
mod gateway;
mod inject;
mod policy;
mod proxy;
pub(crate) mod relay;
mod secrets;
mod splice;

use std::{collections::BTreeMap, sync::Arc};

use berth_proto::sandbox::PROXY_PORT;

pub(crate) use self::{audited::Traffic, gateway::EgressHandle, policy::Policy};
use self::{dial::Dialler, secrets::Secrets};
use crate::{
    Error,
    audit::Audit,
    budget::Budget,
    config::EgressConfig,
    domain::{Owner, Rule},
    identity::Keys,
    replicas::Replicas,
    store::Store,
};

pub(crate) struct Egress {
    pub(crate) secrets: Secrets,
    dialler: Dialler,
    pub(crate) keys: Arc<Keys>,
    audit: Arc<Audit>,
    budget: Arc<Budget>,
}

impl Egress {
    pub(crate) async fn new(
        config: &EgressConfig,
        keys: Keys,
        store: Store,
        replicas: Arc<Replicas>,
        audit: Arc<Audit>,
        budget: Arc<Budget>,
    ) -> Result<Arc<Self>, Error> {
        let keys = Arc::new(keys);
        Ok(Arc::new(Self {
            secrets: Secrets::load(store, replicas, keys.clone()).await?,
            dialler: Dialler::new(config)?,
            keys,
            audit,
            budget,
        }))
    }

    /// The variables that make a sandbox's tools use the proxy, and the further CAs that they are to trust.
    pub(crate) fn sandbox_environment(
        &self,
        owner: &Owner,
        allow: &[Rule],
    ) -> (BTreeMap<String, String>, String) {
        // Where the host's loopback is allowed, only the proxy can tell it from the sandbox's own.
        let no_proxy = if allow.iter().any(Rule::names_loopback) { "" } else { "localhost,127.0.0.1,::1" };
        let proxy = format!("http://127.0.0.1:{PROXY_PORT}");
        let mut env = BTreeMap::from([("NODE_USE_ENV_PROXY".to_owned(), "1".to_owned())]);
        for (name, value) in [("http_proxy", &*proxy), ("https_proxy", &proxy), ("no_proxy", no_proxy)] {
            env.extend([name.into(), name.to_uppercase()].map(|name| (name, value.into())));
        }
        let secrets = self.secrets.of(owner);
        env.extend(secrets.iter().map(|secret| (secret.name().into(), secret.placeholder())));
        // The proxy's CA is trusted even before there is a secret, because a process that is running when
        // the first one is set must trust it too.
        let trusted = format!("{}{}", self.keys.ca_pem, self.dialler.extra_ca_pem);
        (env, if allow.is_empty() { String::new() } else { trusted })
    }
}

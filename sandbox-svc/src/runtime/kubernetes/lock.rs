//! A lock is a Lease that names its holder. It is never renewed.

use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    Api,
    api::{DeleteParams, PostParams},
};
use serde_json::json;

use super::{
    KubernetesRuntime,
    cluster::{unless_exists, unless_missing},
    pod,
};
use crate::runtime::{INSTANCE_LABEL, Result};

impl KubernetesRuntime {
    fn leases(&self) -> Api<Lease> {
        Api::namespaced(self.cluster.pods.clone().into_client(), &self.settings.namespace)
    }

    pub(super) async fn read_lock(&self, name: &str) -> Result<Option<String>> {
        let found = self.cluster.call("read a lease", self.leases().get_opt(name)).await?;
        Ok(found.map(|lease| lease.spec.and_then(|spec| spec.holder_identity).unwrap_or_default()))
    }

    pub(super) async fn create_lock(&self, name: &str, holder: &str) -> Result<String> {
        let lease = pod::typed(json!({
            "metadata": {"name": name, "labels": {INSTANCE_LABEL: self.instance}},
            "spec": {"holderIdentity": holder},
        }))?;
        // This loops because another service may make or remove the lease between the two calls.
        loop {
            if let Some(holder) = self.read_lock(name).await? {
                return Ok(holder);
            }
            let leases = self.leases();
            let options = PostParams::default();
            let created =
                self.cluster.call("make a lease", unless_exists(leases.create(&options, &lease))).await?;
            if created.is_some() {
                return Ok(holder.into());
            }
        }
    }

    pub(super) async fn delete_lock(&self, name: &str) -> Result<()> {
        let leases = self.leases();
        let options = DeleteParams::default();
        self.cluster.call("delete a lease", unless_missing(leases.delete(name, &options))).await.map(drop)
    }
}

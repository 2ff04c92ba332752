//! Some clusters accept a NetworkPolicy and ignore it, so two pods of Berth's own try it out.

use std::time::{Duration, Instant};

use serde_json::json;
use tokio::io::AsyncReadExt;

use super::{
    KubernetesRuntime,
    inside::{BLOCKED, LISTEN_FOR, REACHED},
    pod::CONTAINER,
    standing::Phase,
};
use crate::{
    Finding, Verdict,
    config::Template,
    new_id,
    runtime::{INSTANCE_LABEL, Result, RuntimeError},
};

const PREFIX: &str = "berth-probe-";
/// Some network plugins take a moment to apply a policy to a new pod.
const SETTLING_TIME: Duration = Duration::from_secs(5);

impl KubernetesRuntime {
    /// The pods are placed as `template`'s are.
    pub(super) async fn test_network_policy(&self, template: &Template) -> Finding {
        if self.settings.allow_open_network {
            let text = "`allow_open_network` is set, so nothing checks that sandboxes are kept from the cluster's network";
            return Finding::new(Verdict::Warning, text);
        }
        let names = [(); 2].map(|()| format!("{PREFIX}{:.12}", new_id()));
        let reached = self.reaches(&names[0], &names[1], template).await;
        for name in &names {
            let _ = self.delete_pod(name, 0).await;
        }
        let namespace = &self.settings.namespace;
        match reached {
            Ok(false) => Finding::new(
                Verdict::Fine,
                "one test pod could not reach another, so the NetworkPolicy is enforced",
            ),
            Ok(true) => Finding::new(
                Verdict::Broken,
                format!(
                    "one test pod reached another in {namespace}, so sandboxes would have the cluster's network; apply the deny-all NetworkPolicy of Berth's manifests, on a network plugin that enforces it, or accept the risk with `kubernetes.allow_open_network = true`"
                ),
            ),
            Err(cause) => Finding::new(
                Verdict::Broken,
                format!("cannot test the NetworkPolicy in {namespace}: {cause}"),
            ),
        }
    }

    async fn reaches(&self, caller: &str, listener: &str, template: &Template) -> Result<bool> {
        let start = |name| {
            let mut container =
                self.container(CONTAINER, &self.guest_image, &["berth", "in-pod", "listen"], false);
            container["resources"] = json!({"requests": {"cpu": "10m", "memory": "32Mi"}, "limits": {"cpu": "1", "memory": "128Mi"}});
            container["terminationMessagePath"] = json!(null);
            let mut spec = self.spec(container, template);
            spec["activeDeadlineSeconds"] = LISTEN_FOR.as_secs().into();
            self.launch(
                json!({"metadata": {"name": name, "labels": {INSTANCE_LABEL: self.instance}}, "spec": spec}),
            )
        };
        let (calling, listening) = tokio::join!(start(caller), start(listener));
        let (address, began) = (calling.and(listening)?.address, Instant::now());
        // Otherwise a listener that is not up would pass for one that is protected.
        while !self.try_from_pod(listener, &address).await? {
            if began.elapsed() > SETTLING_TIME * 4 {
                return Err(RuntimeError::Refused("the test pod does not reach its own address".into()));
            }
        }
        let began = Instant::now();
        while self.try_from_pod(caller, &address).await? {
            if began.elapsed() > SETTLING_TIME {
                return Ok(true);
            }
            tokio::time::sleep(SETTLING_TIME / 5).await;
        }
        Ok(false)
    }

    async fn try_from_pod(&self, pod: &str, address: &str) -> Result<bool> {
        let (stream, mut said) =
            (self.cluster.exec(pod, &["berth", "in-pod", "reach", address]).await?, String::new());
        let _ = tokio::time::timeout(SETTLING_TIME * 6, stream.take(256).read_to_string(&mut said)).await;
        match said.trim() {
            REACHED => Ok(true),
            BLOCKED => Ok(false),
            said => Err(RuntimeError::Refused(format!(
                "the test pod said {said:?}; `guest_image` must hold this Berth"
            ))),
        }
    }

    /// Those that a replica left when it was killed.
    pub(super) async fn remove_ended_probes(&self) {
        for (name, phase) in self.pods.all().unwrap_or_default() {
            if name.starts_with(PREFIX) && phase == Phase::Ended {
                let _ = self.delete_pod(&name, 0).await;
            }
        }
    }
}

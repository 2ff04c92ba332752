//! Some clusters accept a NetworkPolicy and ignore it, so two pods of Berth's own try it out.

use std::{
    net::{SocketAddr, TcpListener},
    time::{Duration, Instant},
};

use berth_proto::sandbox::PROXY_PORT;
use serde_json::json;
use tokio::io::AsyncReadExt;

use super::{
    KubernetesRuntime,
    inside::{BLOCKED, LISTEN_FOR, REACHED},
    pod::CONTAINER,
    pod_state::Phase,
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

enum Reach {
    Nothing,
    AtFirst,
    Always(&'static str),
}

/// Listens on the service's own pod, if that is told its address. Nothing needs to accept, since the
/// kernel completes connections.
fn own_listener() -> Result<Option<TcpListener>> {
    let listener = std::env::var("BERTH_POD_IP").ok().map(|address| TcpListener::bind((address.as_str(), 0)));
    listener
        .transpose()
        .map_err(|cause| RuntimeError::Refused(format!("cannot listen at BERTH_POD_IP: {cause}")))
}

impl KubernetesRuntime {
    /// Tests whether a pod can reach another pod or this service. The pods are placed as `template`'s
    /// are. An error means that the test could not run.
    pub(super) async fn test_network_policy(&self, template: &Template) -> Result<Finding> {
        let names = [(); 2].map(|()| format!("{PREFIX}{:.12}", new_id()));
        let reached = self.reaches(&names[0], &names[1], template).await;
        for name in &names {
            let _ = self.delete_pod(name, 0).await;
        }
        let namespace = &self.settings.namespace;
        Ok(match reached? {
            Reach::Nothing => {
                Finding::new(Verdict::Fine, "a test pod reached nothing, so the NetworkPolicy is enforced")
            }
            Reach::AtFirst => Finding::new(
                Verdict::Warning,
                "the NetworkPolicy is enforced, but a new pod had the network for a moment; keep sandboxes `warm`, or use the network plugin's strict mode",
            ),
            Reach::Always(what) => Finding::new(
                Verdict::Broken,
                format!(
                    "a test pod in {namespace} reached {what}, so sandboxes would have the cluster's network; apply the deny-all NetworkPolicy of Berth's manifests, on a network plugin that enforces it, or accept the risk with `kubernetes.allow_open_network = true`"
                ),
            ),
        })
    }

    async fn reaches(&self, caller: &str, listener: &str, template: &Template) -> Result<Reach> {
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
        let address = calling
            .and(listening)?
            .address
            .parse()
            .map_err(|_| RuntimeError::Refused("the test pod has no address".into()))?;
        let address = SocketAddr::new(address, PROXY_PORT);
        let began = Instant::now();
        // The listener must first reach itself, or one that is not up would pass for one that is
        // protected.
        while !self.try_from_pod(listener, address).await? {
            if began.elapsed() > SETTLING_TIME * 4 {
                return Err(RuntimeError::Refused("the test pod does not reach its own address".into()));
            }
        }
        // A policy that only keeps others out would stop the first of these, and not the second.
        let own = own_listener()?;
        let targets = [
            ("another", Some(address)),
            ("this service", own.as_ref().and_then(|own| own.local_addr().ok())),
        ];
        let began = Instant::now();
        let mut reach = Reach::Nothing;
        for (what, address) in targets {
            let Some(address) = address else { continue };
            while self.try_from_pod(caller, address).await? {
                if began.elapsed() > SETTLING_TIME {
                    return Ok(Reach::Always(what));
                }
                reach = Reach::AtFirst;
                tokio::time::sleep(SETTLING_TIME / 5).await;
            }
        }
        Ok(reach)
    }

    async fn try_from_pod(&self, pod: &str, address: SocketAddr) -> Result<bool> {
        let address = &address.to_string();
        let stream = self.cluster.exec(pod, &["berth", "in-pod", "reach", address]).await?;
        let mut output = String::new();
        let _ = tokio::time::timeout(SETTLING_TIME * 6, stream.take(256).read_to_string(&mut output)).await;
        match output.trim() {
            REACHED => Ok(true),
            BLOCKED => Ok(false),
            output => Err(RuntimeError::Refused(format!(
                "the test pod said {output:?}; `guest_image` must hold this Berth"
            ))),
        }
    }

    /// Removes the test pods that a replica left when it was killed.
    pub(super) async fn remove_ended_probes(&self) {
        for (name, phase) in self.pods.all().unwrap_or_default() {
            if name.starts_with(PREFIX) && phase == Phase::Ended {
                let _ = self.delete_pod(&name, 0).await;
            }
        }
    }
}

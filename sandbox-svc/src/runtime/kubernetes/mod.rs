//! Sandboxes as pods, each with its durable folders on one persistent volume claim.

mod cluster;
pub(crate) mod inside;
mod isolation;
mod lock;
mod pod;
mod pod_state;
mod retry;
mod watch;

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use berth_proto::{
    sandbox::GUEST_PROGRAM,
    v1::{DiskLimit, Isolation, ProcessLimit},
};
use kube::api::{DeleteParams, ListParams, LogParams, PostParams};
use tokio::time::timeout;

use self::{
    cluster::{Cluster, unless_exists, unless_missing},
    pod_state::{Phase, PodState},
    watch::Pods,
};
use super::{GuestState, INSTANCE_LABEL, Inventory, Result, Runtime, RuntimeError, Stream, UNIT_LABEL};
use crate::{
    Finding, Verdict,
    config::{DiskPolicy, Kubernetes, SharedMount, Template, Volume},
    domain::KeptImage,
};

/// The cluster does the work, so this bounds only the calls to it.
const STARTS_AT_ONCE: usize = 64;
const STOP_SECONDS: u32 = 5;
const STOP_TIMEOUT: Duration = Duration::from_secs(60);
const PAGE: u32 = 500;

pub(crate) struct KubernetesRuntime {
    cluster: Cluster,
    pods: Arc<Pods>,
    instance: String,
    settings: Kubernetes,
    guest_image: String,
    policy: DiskPolicy,
    /// Dropping this ends the watch on the pods.
    _watching: tokio_util::sync::DropGuard,
}

impl KubernetesRuntime {
    pub(crate) async fn connect(instance: &str, settings: &Kubernetes, policy: DiskPolicy) -> Result<Self> {
        let guest_image = settings.guest_image.clone().ok_or_else(|| {
            RuntimeError::Refused("pods need an image to take the guest from; set `kubernetes.guest_image` to the service's own".into())
        })?;
        let cluster = Cluster::connect(&settings.namespace).await?;
        let (pods, _watching) = Pods::watch(&cluster, &format!("{INSTANCE_LABEL}={instance}")).await?;
        Ok(Self {
            cluster,
            pods,
            instance: instance.into(),
            settings: settings.clone(),
            guest_image,
            policy,
            _watching,
        })
    }

    /// The watch may lag behind what another replica has done, so this asks the API server.
    async fn look_up(&self, name: &str) -> Result<Option<PodState>> {
        let found = self.cluster.call("read a pod", self.cluster.pods.get_opt(name)).await?;
        Ok(found.as_ref().map(PodState::of))
    }

    /// Makes the pod, and waits until its containers run.
    async fn launch(&self, pod: serde_json::Value) -> Result<PodState> {
        let pod = pod::typed(pod)?;
        let began = Instant::now();
        let made = self.cluster.create_pod(&pod).await?;
        let name = made.metadata.name.clone().unwrap_or_default();
        let made = PodState::of(&made);
        let mut last = made.clone();
        let settled = self.pods.until(&name, |seen| {
            let seen = seen.filter(|seen| seen.uid == made.uid)?;
            last = seen.clone();
            (!matches!(seen.phase, Phase::Starting | Phase::Unscheduled)).then_some(())
        });
        let _ = timeout(self.settings.start_timeout, settled).await;
        let why = &last.why;
        let waited = began.elapsed().as_secs();
        Err(match last.phase {
            Phase::Running => return Ok(last),
            Phase::NoImage => RuntimeError::ImageNotFound(format!(
                "the cluster cannot pull an image ({why}); check its name, push it to a registry that the nodes reach, or set `kubernetes.image_pull_secrets`"
            )),
            Phase::Unscheduled => RuntimeError::Full(format!(
                "no node took the sandbox's pod in {waited} s ({why}); add nodes or volumes, or change the template's `kubernetes` settings"
            )),
            Phase::Starting => RuntimeError::Refused(format!(
                "the sandbox's pod did not start in {waited} s ({}); mend that, or raise `kubernetes.start_timeout`",
                self.cluster.last_warning(&made.uid).await.unwrap_or_else(|| why.clone()),
            )),
            Phase::Ended | Phase::Terminating | Phase::Gone => {
                RuntimeError::Refused(format!("the sandbox's pod did not start: {why}"))
            }
        })
    }

    async fn delete_pod(&self, name: &str, grace: u32) -> Result<Option<PodState>> {
        let options = DeleteParams::default().grace_period(grace);
        let deleted = self
            .cluster
            .call("delete a pod", unless_missing(self.cluster.pods.delete(name, &options)))
            .await?;
        Ok(deleted.and_then(|deleted| deleted.left()).as_ref().map(PodState::of))
    }
}

#[async_trait]
impl Runtime for KubernetesRuntime {
    fn findings(&self) -> Vec<Finding> {
        let found = format!(
            "Kubernetes {} answers, and sandboxes go into {}",
            self.cluster.version, self.settings.namespace
        );
        let mut findings = vec![Finding::new(Verdict::Fine, found)];
        if self.policy == DiskPolicy::Hard {
            let text =
                "on Kubernetes Berth cannot tell whether a volume keeps to its size; remove `disk_limit`";
            findings.push(Finding::new(Verdict::Broken, text));
        }
        if self.settings.allow_open_network {
            let text = "`allow_open_network` is set, so nothing checks that sandboxes are kept from the cluster's network";
            findings.push(Finding::new(Verdict::Warning, text));
        }
        findings
    }

    async fn test_isolation(&self, template: &Template) -> Result<Option<Finding>> {
        if self.settings.allow_open_network {
            Ok(None)
        } else {
            self.test_network_policy(template).await.map(Some)
        }
    }

    fn location(&self) -> String {
        format!("namespace {}", self.settings.namespace)
    }

    fn starts_at_once(&self) -> usize {
        STARTS_AT_ONCE
    }

    fn can_pause(&self) -> bool {
        false
    }

    /// This does not check the image, because only a node can tell whether it can have one.
    async fn check(&self, template: &Template) -> Result<String> {
        for SharedMount { name, volume, .. } in &template.volumes {
            let namespace = &self.settings.namespace;
            let fault = match volume {
                Volume::Path(_) => "is a folder of Docker's host".into(),
                Volume::Claim(claim) => {
                    match self.cluster.call("read a volume claim", self.cluster.claims.get_opt(claim)).await?
                    {
                        Some(_) => continue,
                        None => format!("is missing: there is no claim {claim:?}"),
                    }
                }
            };
            return Err(RuntimeError::Refused(format!(
                "the volume {name:?} {fault}; set `volumes.{name}.claim` to a persistent volume claim in {namespace}"
            )));
        }
        Ok(template.image.clone())
    }

    async fn keep_image(&self, unit: &str, asked: &KeptImage) -> Result<KeptImage> {
        match self.pods.get(&pod::name(unit)).map(|pod| pod.image_id).filter(|id| !id.is_empty()) {
            Some(id) => Ok(asked.identified(id.clone(), Some(id))),
            None => Err(RuntimeError::Refused("the sandbox's pod ended as it started; try again".into())),
        }
    }

    fn isolation(&self, template: &Template) -> Isolation {
        pod::isolation(template)
    }

    fn disk_limit(&self, _: &Template) -> DiskLimit {
        DiskLimit::Watched
    }

    fn process_limit(&self) -> ProcessLimit {
        ProcessLimit::Node
    }

    async fn start(&self, unit: &str, template: &Template) -> Result<DiskLimit> {
        self.stop(unit).await?;
        let claim = pod::typed(self.describe_claim(unit, template))?;
        let options = PostParams::default();
        self.cluster
            .call("make a volume claim", unless_exists(self.cluster.claims.create(&options, &claim)))
            .await?;
        self.launch(self.describe_pod(unit, template)).await.map(|_| DiskLimit::Watched)
    }

    async fn resume(&self, unit: &str, template: &Template) -> Result<DiskLimit> {
        self.stop(unit).await?;
        self.check_storage(unit).await?;
        self.check(template).await?;
        match self.launch(self.describe_pod(unit, template)).await {
            Ok(_) => Ok(DiskLimit::Watched),
            // The claim may have gone while the pod waited for it.
            Err(cause) => self.check_storage(unit).await.and(Err(cause)),
        }
    }

    async fn check_storage(&self, unit: &str) -> Result<()> {
        let name = pod::name(unit);
        let claim = self.cluster.call("read a volume claim", self.cluster.claims.get_opt(&name)).await?;
        match claim.filter(|claim| claim.metadata.deletion_timestamp.is_none()) {
            None => Err(RuntimeError::Lost(format!("its volume claim {name} has been deleted"))),
            Some(claim)
                if claim.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Lost") =>
            {
                Err(RuntimeError::Lost(format!("the volume of its claim {name} has been deleted")))
            }
            Some(_) => Ok(()),
        }
    }

    async fn revive(&self, unit: &str, fallback: &Template) -> Result<()> {
        self.start(unit, fallback).await.map(drop)
    }

    async fn guest_state(&self, unit: &str) -> Result<GuestState> {
        let name = pod::name(unit);
        let runs = |state: Option<PodState>| state.is_some_and(|state| state.phase == Phase::Running);
        let is_running = runs(self.pods.get(&name))
            || runs(self.look_up(&name).await.map_err(|cause| RuntimeError::Unavailable(cause.to_string()))?);
        Ok(if is_running { GuestState::Running } else { GuestState::Stopped })
    }

    async fn connect(&self, unit: &str) -> Result<Box<dyn Stream>> {
        let name = pod::name(unit);
        self.cluster.exec(&name, &[GUEST_PROGRAM, "link"]).await.map_err(|cause| match self.pods.get(&name) {
            Some(pod) if pod.phase == Phase::Running => RuntimeError::Unavailable(format!(
                "{cause}. The pod is on node {}; if that is down, the sandbox moves once Kubernetes has given the node up",
                pod.node
            )),
            _ => cause,
        })
    }

    async fn recent_log(&self, unit: &str) -> String {
        let options = LogParams { tail_lines: Some(3), limit_bytes: Some(4096), ..Default::default() };
        let log = self.cluster.call("read a log", self.cluster.pods.logs(&pod::name(unit), &options)).await;
        log.unwrap_or_default().trim().into()
    }

    async fn exit_cause(&self, unit: &str) -> String {
        let name = pod::name(unit);
        let known = self.look_up(&name).await.ok().flatten().or_else(|| self.pods.get(&name));
        known
            .filter(|known| known.phase != Phase::Running)
            .map_or(pod_state::DELETED.into(), |known| known.why)
    }

    async fn set_paused(&self, _: &str, paused: bool) -> Result<()> {
        // A record that says "paused" can come from Docker, by a migration.
        if paused { Err(RuntimeError::Refused("Kubernetes cannot pause a pod".into())) } else { Ok(()) }
    }

    /// Waits until the pod has gone, so that two guests never share a volume.
    async fn stop(&self, unit: &str) -> Result<()> {
        let name = pod::name(unit);
        let Some(terminating) = self.delete_pod(&name, STOP_SECONDS).await? else { return Ok(()) };
        let gone = self.pods.until(&name, |seen| {
            seen.filter(|seen| seen.uid == terminating.uid && seen.phase == Phase::Gone).map(drop)
        });
        if timeout(STOP_TIMEOUT, gone).await.is_ok() || self.look_up(&name).await?.is_none() {
            return Ok(());
        }
        Err(RuntimeError::Unavailable(format!(
            "the pod {name} does not end on node {}; if that node is down, delete it from the cluster, or taint it as out of service",
            terminating.node,
        )))
    }

    /// Kubernetes removes the claim once the pod has gone.
    async fn destroy(&self, unit: &str) -> Result<()> {
        let name = pod::name(unit);
        let options = DeleteParams::default();
        self.delete_pod(&name, 1).await?;
        self.cluster
            .call("delete a volume claim", unless_missing(self.cluster.claims.delete(&name, &options)))
            .await
            .map(drop)
    }

    async fn survey(&self) -> Result<HashMap<String, GuestState>> {
        let unit = |(name, phase): (String, Phase)| {
            let state = if phase == Phase::Running { GuestState::Running } else { GuestState::Stopped };
            Some((pod::unit_of(&name)?.to_owned(), state))
        };
        Ok(self.pods.all()?.into_iter().filter_map(unit).collect())
    }

    /// This asks the API server and not a watch. What is missing here may be destroyed, so the list must
    /// not be out of date.
    async fn list_storage(&self) -> Result<Inventory> {
        let mut stored = Inventory::default();
        let mut options = ListParams::default().labels(UNIT_LABEL).limit(PAGE);
        loop {
            let page =
                self.cluster.call("list volume claims", self.cluster.claims.list_metadata(&options)).await?;
            for claim in page.items.into_iter().filter(|claim| claim.metadata.deletion_timestamp.is_none()) {
                stored.note(&self.instance, |name| claim.metadata.labels.as_ref()?.get(name));
            }
            options.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if options.continue_token.is_none() {
                return Ok(stored);
            }
        }
    }

    async fn tidy(&self, _: bool) {
        self.remove_ended_probes().await;
    }

    async fn lock_holder(&self, name: &str) -> Result<Option<String>> {
        self.read_lock(name).await
    }

    async fn make_lock(&self, name: &str, holder: &str) -> Result<String> {
        self.create_lock(name, holder).await
    }

    async fn remove_lock(&self, name: &str) -> Result<()> {
        self.delete_lock(name).await
    }
}

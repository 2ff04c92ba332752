//! Sandboxes as containers of Docker or Podman, with their durable folders on volumes.

mod capture;
mod container;
mod direct;
mod disk;
mod endpoint;
mod engine;
mod growth;
mod guest;
mod host;
mod host_disk;
mod image_files;
mod images;
mod launch;
mod lock;
mod loop_device;
mod mounts;
mod oci_runtime;
mod old_disks;
mod oom;
mod pack;
mod podman;
mod pool;
mod pull;
mod relay;
mod root;
mod shared;
mod sharing;
mod storage;
mod survey;
mod system_files;
mod watchdog;

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Instant,
};

use async_trait::async_trait;
use berth_proto::v1::{DiskLimit, Isolation, ProcessLimit};
use bollard::{
    models::ContainerInspectResponse,
    query_parameters::{LogsOptions, StopContainerOptions},
};
use futures_util::StreamExt;

use self::{
    disk::HardDisks, engine::Engine, launch::Launch, oom::OomWatch, pull::Pulls, system_files::Delivered,
};
use super::{
    GuestState, ImageNeeds, Inventory, OUT_OF_MEMORY, PullProgress, Result, Runtime, RuntimeError,
    SharedDisks, Stream,
};
use crate::{
    Config, Finding, Verdict,
    config::{DiskPolicy, Template},
    domain::KeptImage,
    replicas::{NamedLock, Replicas},
};

/// How long the guest has to stop before the engine kills it. It needs about a second at worst.
const STOP_SECONDS: i32 = 5;

pub(crate) struct DockerRuntime {
    engine: Engine,
    instance: String,
    /// If this is set, nothing may outlive the link: the container removes itself, and its volumes go
    /// with it.
    throwaway: bool,
    policy: DiskPolicy,
    /// The means to enforce hard disk limits, or a text that says what this service lacks for them.
    hard_disks: Result<HardDisks, String>,
    /// Provides the locks on shared volumes. A runtime that only examines the engine has none.
    replicas: Option<Arc<Replicas>>,
    /// Whether the engine lists gVisor, or a template asks for it.
    may_have_gvisor: AtomicBool,
    /// This is started with the first link to a sandbox under gVisor.
    oom_watch: OnceLock<OomWatch>,
    delivered: Mutex<Delivered>,
    pulls: Pulls,
    /// This is read-locked while a container is made whose root is an unpacked image.
    image_files: Arc<tokio::sync::RwLock<()>>,
    /// This is write-locked while an image is removed, so that none goes just after it has been found.
    image_removal: tokio::sync::RwLock<()>,
    /// When each image, by its id, was last asked for.
    image_uses: Arc<Mutex<HashMap<String, Instant>>>,
}

impl DockerRuntime {
    pub(crate) async fn connect(
        config: &Config,
        instance: &str,
        throwaway: bool,
        replicas: Option<Arc<Replicas>>,
    ) -> Result<Self> {
        let engine = Engine::connect().await?;
        let asks_for_gvisor = |template| engine.host.isolation(template) == Isolation::Gvisor;
        Ok(Self {
            instance: instance.into(),
            throwaway,
            policy: config.disk_limit,
            hard_disks: HardDisks::find(&engine.host, config.disks.as_deref(), instance),
            replicas,
            may_have_gvisor: (engine.host.has_gvisor() || config.templates.values().any(asks_for_gvisor))
                .into(),
            delivered: Mutex::default(),
            pulls: Pulls::default(),
            image_files: Arc::default(),
            image_removal: Default::default(),
            image_uses: Arc::default(),
            oom_watch: OnceLock::new(),
            engine,
        })
    }

    /// Takes one of the locks that all replicas share.
    async fn lock(&self, name: &str) -> Result<Option<NamedLock>> {
        let Some(replicas) = &self.replicas else { return Ok(None) };
        replicas.lock(name).await.map(Some).map_err(|error| RuntimeError::Unavailable(error.message().into()))
    }

    /// The folder of the engine's volumes, if that is on this machine.
    fn volumes_folder(&self) -> Option<PathBuf> {
        let info = &self.engine.host.info;
        let is_local = info.name.as_deref() == rustix::system::uname().nodename().to_str().ok();
        let root = Path::new(info.docker_root_dir.as_deref()?);
        (is_local && root.exists()).then(|| root.join("volumes"))
    }

    async fn inspect(&self, unit: &str) -> Result<Option<ContainerInspectResponse>> {
        self.engine.container(&container::name(unit)).await
    }

    async fn is_under_gvisor(&self, unit: &str) -> Result<bool> {
        let found = self.engine.unless_unresponsive(self.inspect(unit)).await?;
        Ok(found.as_ref().is_some_and(container::is_under_gvisor))
    }

    /// Neither Podman nor gVisor can signal a paused container.
    async fn thaw_for_signal(&self, unit: &str) {
        if self.engine.host.is_podman || self.may_have_gvisor.load(Ordering::Relaxed) {
            // This fails if the container is not paused.
            let _ = self.engine.api.unpause_container(&container::name(unit)).await;
        }
    }
}

#[async_trait]
impl Runtime for DockerRuntime {
    fn findings(&self) -> Vec<Finding> {
        let mut findings = self.engine.findings();
        findings.push(match (self.policy, &self.hard_disks) {
            (DiskPolicy::Watched, _) => {
                Finding::new(Verdict::Fine, "disk limits are watched, as the config says")
            }
            (_, Ok(disks)) if disks.pool.could_share_blocks() => Finding::new(
                Verdict::Fine,
                "disk limits are hard: each sandbox has its own file system, and its copies share its blocks",
            ),
            (_, Ok(_)) => Finding::new(
                Verdict::Warning,
                "disk limits are hard, but forks and snapshots copy every file; for quick ones, use a kernel with XFS",
            ),
            (DiskPolicy::Auto, Err(lack)) => Finding::new(
                Verdict::Warning,
                format!(
                    "disk limits are watched, so a command can pass one for a moment; for hard ones, {lack}"
                ),
            ),
            (DiskPolicy::Hard, Err(lack)) => Finding::new(
                Verdict::Broken,
                format!("the config asks for hard disk limits; for those, {lack}"),
            ),
        });
        findings
    }

    fn host_memory(&self) -> Option<u64> {
        self.engine.host.info.mem_total?.try_into().ok()
    }

    fn storage_folder(&self) -> Option<PathBuf> {
        match &self.hard_disks {
            Ok(disks) if self.policy != DiskPolicy::Watched => Some(disks.pool.path.clone()),
            _ => self.volumes_folder(),
        }
    }

    fn shared_disks(&self) -> Option<&dyn SharedDisks> {
        (self.hard_disks.is_ok() && !self.throwaway).then_some(self)
    }

    fn location(&self) -> String {
        let host = &self.engine.host;
        // Podman makes up a new id each time that it is asked.
        let name = if host.is_podman { &host.info.name } else { &host.info.id };
        format!("engine {}", name.as_deref().unwrap_or_default())
    }

    fn starts_at_once(&self) -> usize {
        (std::thread::available_parallelism().map_or(1, usize::from) * 2).clamp(4, 16)
    }

    fn can_pause(&self) -> bool {
        true
    }

    fn process_limit(&self) -> ProcessLimit {
        ProcessLimit::Own
    }

    async fn check(&self, template: &Template) -> Result<String> {
        self.engine.host.check_cpus(template.cpus)?;
        self.engine.host.check_runtime(template)?;
        self.check_volumes(template)?;
        Ok(self.engine.unless_unresponsive(self.find_image(template)).await?.id)
    }

    async fn pull(&self, image: &KeptImage) -> Result<PullProgress> {
        self.engine.unless_unresponsive(self.pull_if_missing(image)).await
    }

    async fn keep_image(&self, unit: &str, asked: &KeptImage) -> Result<KeptImage> {
        self.engine.unless_unresponsive(self.tag_image_of(unit, asked)).await
    }

    async fn tidy_images(&self, needs: &ImageNeeds) -> Result<()> {
        self.engine.unless_unresponsive(self.remove_unused_images(needs)).await
    }

    fn isolation(&self, template: &Template) -> Isolation {
        self.engine.host.isolation(template)
    }

    fn host_kernel(&self) -> Option<&str> {
        self.engine.host.info.kernel_version.as_deref()
    }

    fn disk_limit(&self, template: &Template) -> DiskLimit {
        let hard =
            self.hard_disks.is_ok() && self.policy != DiskPolicy::Watched && !self.keeps_root_in_vm(template);
        if hard { DiskLimit::Hard } else { DiskLimit::Watched }
    }

    async fn start(&self, unit: &str, template: &Template) -> Result<DiskLimit> {
        self.engine.unless_unresponsive(self.launch(unit, template, Launch::New)).await
    }

    async fn resume(&self, unit: &str, template: &Template) -> Result<DiskLimit> {
        match self.engine.unless_unresponsive(self.launch(unit, template, Launch::Resume)).await {
            Err(RuntimeError::Refused(cause)) => {
                self.check_storage(unit).await?;
                self.check_disk(unit).await?;
                Err(RuntimeError::Refused(cause))
            }
            started => started,
        }
    }

    async fn check_storage(&self, unit: &str) -> Result<()> {
        self.engine.unless_unresponsive(self.find_storage(unit)).await
    }

    async fn revive(&self, unit: &str, fallback: &Template) -> Result<()> {
        self.engine.unless_unresponsive(self.launch(unit, fallback, Launch::Revive)).await.map(drop)
    }

    async fn guest_state(&self, unit: &str) -> Result<GuestState> {
        // Whatever keeps the engine from answering is no fault of the sandbox.
        let found = self
            .engine
            .unless_unresponsive(self.inspect(unit))
            .await
            .map_err(|cause| RuntimeError::Unavailable(cause.to_string()))?;
        Ok(found.as_ref().map_or(GuestState::Stopped, state_of_container))
    }

    async fn connect(&self, unit: &str) -> Result<Box<dyn Stream>> {
        let is_gvisor = self.may_have_gvisor.load(Ordering::Relaxed) && self.is_under_gvisor(unit).await?;
        if is_gvisor {
            self.oom_watch.get_or_init(|| OomWatch::start(self.engine.api.clone(), &self.instance));
        }
        self.thaw_abandoned_disks().await;
        // An operator who puts a proxy in front of the engine means the links to pass through it. gVisor
        // keeps a sandbox's sockets from the host.
        if self.engine.is_local()
            && !is_gvisor
            && let Some(stream) = self.connect_directly(unit).await
        {
            return Ok(Box::new(stream));
        }
        self.engine.unless_unresponsive(relay::open(&self.engine, &container::name(unit))).await
    }

    async fn recent_log(&self, unit: &str) -> String {
        let options = LogsOptions { stderr: true, tail: "3".into(), ..Default::default() };
        let lines = self.engine.api.logs(&container::name(unit), Some(options)).take(3);
        let text = lines.filter_map(|line| async { Some(line.ok()?.to_string()) }).collect::<String>();
        self.engine.unless_unresponsive(async { Ok(text.await) }).await.unwrap_or_default().trim().to_owned()
    }

    async fn exit_cause(&self, unit: &str) -> String {
        if self.oom_watch.get().is_some_and(|watch| watch.has_ended(unit)) {
            return OUT_OF_MEMORY.into();
        }
        let Ok(found) = self.engine.unless_unresponsive(self.inspect(unit)).await else {
            return String::new();
        };
        let is_gvisor = found.as_ref().is_some_and(container::is_under_gvisor);
        match found.and_then(|found| found.state).map(|state| (state.oom_killed, state.exit_code)) {
            // Under other runtimes the flag is also set when only a command was killed.
            Some((Some(true), _)) if is_gvisor => OUT_OF_MEMORY.into(),
            Some((_, Some(code))) => format!("its container ended with exit code {code}"),
            _ => "its container was removed".into(),
        }
    }

    async fn set_paused(&self, unit: &str, paused: bool) -> Result<()> {
        let name = container::name(unit);
        let api = &self.engine.api;
        let change = async {
            let changed =
                if paused { api.pause_container(&name).await } else { api.unpause_container(&name).await };
            changed.map_err(self.engine.failed("pause or resume the container"))
        };
        let wanted = if paused { GuestState::Paused } else { GuestState::Running };
        match self.engine.unless_unresponsive(change).await {
            Err(RuntimeError::Refused(_)) if self.guest_state(unit).await? == wanted => Ok(()),
            changed => changed,
        }
    }

    async fn stop(&self, unit: &str) -> Result<()> {
        let options = StopContainerOptions { t: Some(STOP_SECONDS), signal: None };
        let stop = async {
            self.thaw_abandoned_disks().await;
            self.thaw_for_signal(unit).await;
            self.release_root(unit).await;
            let stopped = self.engine.api.stop_container(&container::name(unit), Some(options)).await;
            engine::found(stopped).map(drop).map_err(self.engine.failed("stop the container"))
        };
        self.engine.unless_unresponsive(stop).await
    }

    async fn destroy(&self, unit: &str) -> Result<()> {
        self.oom_watch.get().inspect(|watch| watch.forget(unit));
        let destroy = async {
            self.thaw_abandoned_disks().await;
            self.thaw_for_signal(unit).await;
            self.engine.remove_container(&container::name(unit)).await?;
            self.release_root(unit).await;
            self.remove_storage(unit).await
        };
        self.engine.unless_unresponsive(destroy).await
    }

    async fn survey(&self) -> Result<HashMap<String, GuestState>> {
        self.thaw_abandoned_disks().await;
        self.engine.unless_unresponsive(self.survey_containers()).await
    }

    async fn list_storage(&self) -> Result<Inventory> {
        let mut stored = self.engine.unless_unresponsive(self.survey_volumes()).await?;
        stored.units.extend(self.units_in_pool().await?);
        Ok(stored)
    }

    async fn tidy(&self, all: bool) {
        if !self.throwaway {
            let _ = self.engine.unless_unresponsive(self.remove_unused_guests(all)).await;
        }
        if all && !self.throwaway {
            let _ = self.engine.unless_unresponsive(self.remove_image_files(|_| true)).await;
            let _ = self.on_disks("remove the pool", |disks| disks.pool.remove_if_empty()).await;
        } else if !self.throwaway {
            let _ = self.engine.unless_unresponsive(self.move_old_disks()).await;
        }
    }

    async fn lock_holder(&self, name: &str) -> Result<Option<String>> {
        self.engine.unless_unresponsive(self.read_lock(name)).await
    }

    async fn make_lock(&self, name: &str, holder: &str) -> Result<String> {
        self.engine.unless_unresponsive(self.create_lock(name, holder)).await
    }

    async fn remove_lock(&self, name: &str) -> Result<()> {
        self.engine.unless_unresponsive(self.engine.remove_volume(name)).await
    }
}

fn state_of_container(container: &ContainerInspectResponse) -> GuestState {
    match container.state.as_ref().map(|state| (state.running, state.paused)) {
        Some((_, Some(true))) => GuestState::Paused,
        Some((Some(true), _)) => GuestState::Running,
        _ => GuestState::Stopped,
    }
}

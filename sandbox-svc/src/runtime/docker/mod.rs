//! Sandboxes as containers of Docker or Podman, with their durable folders on volumes.

mod container;
mod direct;
mod disk;
mod endpoint;
mod engine;
mod guest;
mod host;
mod lock;
mod loop_device;
mod oci_runtime;
mod oom;
mod podman;
mod relay;
mod storage;
mod survey;

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
};

use async_trait::async_trait;
use berth_proto::v1::{DiskLimit, Isolation, ProcessLimit};
use bollard::{
    models::ContainerInspectResponse,
    query_parameters::{LogsOptions, StopContainerOptions},
};
use futures_util::StreamExt;
use tracing::info;

use self::{
    disk::HardDisks,
    engine::{Engine, Image},
    oom::OomWatch,
};
use super::{GuestState, Inventory, OUT_OF_MEMORY, Result, Runtime, RuntimeError, Stream};
use crate::{
    Config, Finding, Verdict,
    config::{DiskPolicy, Template},
    replicas::Replicas,
};

/// How long the guest has to stop before the engine kills it. It needs about a second at worst.
const STOP_SECONDS: i32 = 5;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Launch {
    New,
    /// The unit's storage must be there, and its container is replaced if that is out of date.
    Resume,
    /// The unit's template is not known, so as little as possible is changed.
    Revive,
}

pub(crate) struct DockerRuntime {
    engine: Engine,
    instance: String,
    /// If this is set, nothing may outlive the link: the container removes itself, and its volumes go
    /// with it.
    throwaway: bool,
    policy: DiskPolicy,
    /// The means to enforce hard disk limits, or a text that says what this service lacks for them.
    hard_disks: Result<HardDisks, String>,
    /// Provides the lock on the guest's volume. A runtime that only examines the engine has none.
    replicas: Option<Arc<Replicas>>,
    /// Whether the engine lists gVisor, or a template asks for it.
    may_have_gvisor: bool,
    /// This is started with the first link to a sandbox under gVisor.
    oom_watch: OnceLock<OomWatch>,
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
            hard_disks: HardDisks::find(&engine.host),
            replicas,
            may_have_gvisor: engine.host.has_gvisor() || config.templates.values().any(asks_for_gvisor),
            oom_watch: OnceLock::new(),
            engine,
        })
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
        if self.engine.host.is_podman || self.may_have_gvisor {
            // This fails if the container is not paused.
            let _ = self.engine.api.unpause_container(&container::name(unit)).await;
        }
    }

    /// A container whose image has been untagged goes on with the one that it has.
    async fn image_for(
        &self,
        template: &Template,
        existing: Option<&ContainerInspectResponse>,
    ) -> Result<Image> {
        let found = self.engine.image(&template.image).await;
        let existing_image = existing.and_then(|existing| existing.image.as_ref());
        match (found, existing_image) {
            (Err(RuntimeError::ImageNotFound(_)), Some(old)) => self.engine.image(old).await,
            (found, _) => found,
        }
    }

    /// Starts the unit's container. The durable files are in the storage, so the container can be
    /// replaced.
    async fn launch(&self, unit: &str, template: &Template, kind: Launch) -> Result<DiskLimit> {
        let name = container::name(unit);
        self.engine.host.check_runtime(template)?;
        self.oom_watch.get().inspect(|watch| watch.forget(unit));
        let existing = self.inspect(unit).await?;
        if existing.as_ref().is_some_and(|existing| state_of_container(existing) != GuestState::Stopped) {
            self.stop(unit).await?;
        }
        let image = self.image_for(template, existing.as_ref()).await?;
        // This value holds the loop device until the engine has mounted it.
        let storage = self.prepare_storage(unit, template, kind).await?;
        let mut wanted = self.describe(unit, template, &image, &storage);
        if kind != Launch::New {
            storage::label_substitutes(&mut wanted);
        }
        if !self.throwaway {
            self.deliver_guest(&image.id).await?;
        }
        let can_reuse = existing
            .as_ref()
            .is_some_and(|existing| kind == Launch::Revive || container::is_current(existing, &wanted));
        if !can_reuse {
            if existing.is_some() {
                info!(unit, "replacing an outdated container");
                self.engine.remove_container(&name).await?;
            }
            self.remove_image_volumes(unit).await?;
            self.engine.create_container(&name, wanted).await?;
        }
        if self.throwaway {
            self.copy_guest_into(&name, container::THROWAWAY_FOLDER).await?;
        } else if kind == Launch::Resume {
            // The storage is checked again, because until a container held the volumes they could still
            // be removed.
            self.find_storage(unit).await?;
        }
        self.engine
            .api
            .start_container(&name, None)
            .await
            .map_err(self.engine.failed("start the container"))?;
        Ok(storage.limit(template))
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
            (_, Ok(_)) => {
                Finding::new(Verdict::Fine, "disk limits are hard: each sandbox has its own file system")
            }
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

    fn storage_folder(&self) -> Option<std::path::PathBuf> {
        let info = &self.engine.host.info;
        let is_local = info.name.as_deref() == rustix::system::uname().nodename().to_str().ok();
        let root = std::path::Path::new(info.docker_root_dir.as_deref()?);
        (is_local && root.exists()).then(|| root.join("volumes"))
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
        Ok(self.engine.unless_unresponsive(self.engine.image(&template.image)).await?.id)
    }

    fn isolation(&self, template: &Template) -> Isolation {
        self.engine.host.isolation(template)
    }

    fn host_kernel(&self) -> Option<&str> {
        self.engine.host.info.kernel_version.as_deref()
    }

    fn disk_limit(&self, template: &Template) -> DiskLimit {
        let hard = self.hard_disks.is_ok() && self.policy != DiskPolicy::Watched && !template.root;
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
        let is_gvisor = self.may_have_gvisor && self.is_under_gvisor(unit).await?;
        if is_gvisor {
            self.oom_watch.get_or_init(|| OomWatch::start(self.engine.api.clone(), &self.instance));
        }
        // An operator who puts a proxy in front of the engine means the links to pass through it. gVisor
        // keeps a sandbox's sockets from the host.
        if self.engine.is_local()
            && !is_gvisor
            && let Some(stream) = direct::open(&self.private_folders(unit)).await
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
            self.thaw_for_signal(unit).await;
            let stopped = self.engine.api.stop_container(&container::name(unit), Some(options)).await;
            engine::found(stopped).map(drop).map_err(self.engine.failed("stop the container"))
        };
        self.engine.unless_unresponsive(stop).await
    }

    async fn destroy(&self, unit: &str) -> Result<()> {
        self.oom_watch.get().inspect(|watch| watch.forget(unit));
        let destroy = async {
            self.thaw_for_signal(unit).await;
            self.engine.remove_container(&container::name(unit)).await?;
            self.remove_storage(unit).await
        };
        self.engine.unless_unresponsive(destroy).await
    }

    async fn survey(&self) -> Result<HashMap<String, GuestState>> {
        self.engine.unless_unresponsive(self.survey_containers()).await
    }

    async fn list_storage(&self) -> Result<Inventory> {
        self.engine.unless_unresponsive(self.survey_volumes()).await
    }

    async fn tidy(&self, all: bool) {
        if !self.throwaway {
            let _ = self.engine.unless_unresponsive(self.remove_unused_guests(all)).await;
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

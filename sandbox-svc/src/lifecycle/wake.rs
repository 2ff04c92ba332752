//! The ways in which a driver gets a sandbox to `Running`: by making a new unit, by claiming one from the
//! warm pool, by starting a stopped one and by resuming a paused one.

use std::{
    sync::atomic::Ordering,
    time::{Duration, Instant},
};

use berth_proto::{
    guest::{self, HelloRequest},
    v1::{Cause, DiskLimit, Reason},
};
use futures_util::future::OptionFuture;
use tracing::warn;

use super::{
    Lease, Purpose, SandboxSpec, Sandboxes,
    driver::{Driver, raced},
    images::{check_snapshot_image, choose},
    metadata::RecoveryMetadata,
    pool::WarmSandbox,
    spec::expiry,
};
use crate::clock;
use crate::{
    config::Template,
    domain::{CallError, Details, Record, Rule, State, Transition, Wake, short_image_name, validate},
    egress::{EgressHandle, Policy},
    link::{HELLO_TIMEOUT, Link},
    new_id,
    runtime::{GuestState, OUT_OF_MEMORY},
    snapshots::Files,
};

/// The runtime takes a moment to learn that a container has died, and until then links to it fail.
const LINK_ATTEMPTS: u32 = 4;
const LINK_PAUSE: Duration = Duration::from_millis(150);

/// A guest has changed its root well within this time.
const LINK_RETRY_WAIT: Duration = Duration::from_millis(500);

impl Sandboxes {
    /// Builds the hello that tells a guest its owner, its environment and its recovery metadata.
    pub(super) fn hello(&self, record: &Record) -> HelloRequest {
        let template = self.template_or_default(record);
        let (mut env, certificates) = self.egress.sandbox_environment(&record.owner, &template.allow);
        let loopback = template.allow.iter().flat_map(Rule::loopback_ranges).collect();
        env.extend(template.env.clone());
        env.extend(record.details.env.clone());
        let key = record.details.claimed_key.as_ref().unwrap_or(&record.owner.key).clone();
        let tenant = record.details.claimed_tenant.as_ref().unwrap_or(&record.owner.tenant).clone();
        let details = RecoveryMetadata::of(record, self.access.name_of(&record.owner.tenant));
        let template = record.details.template.clone();
        let owner = Some(guest::Owner { tenant, key, template, details });
        HelloRequest {
            owner,
            env,
            certificates,
            loopback,
            host_disk: self.host_disk_for_guest(),
            ran_out_of_memory: record.details.stop_detail == OUT_OF_MEMORY,
        }
    }

    pub(super) fn policy(&self, record: &Record) -> Policy {
        Policy {
            template: self.template_or_default(record).allow.clone(),
            narrowed: record.details.allow.clone(),
        }
    }

    /// Gives a running guest the variables of secrets that have changed since it was last told.
    pub(crate) async fn sync_secrets(&self, lease: &Lease) {
        let generation = self.egress.secrets.generation();
        let told = lease.link().secrets_generation();
        // If the hello fails, the link is cut, and the next link begins with a hello of its own.
        if told.load(Ordering::Relaxed) != generation
            && lease.link().hello(self.hello(lease.record())).await.is_ok()
        {
            told.store(generation, Ordering::Relaxed);
        }
    }

    pub(super) async fn open_link(&self, unit: &str, hello: HelloRequest) -> Result<Link, CallError> {
        let open = async || Link::open(self.runtime.connect(unit).await?, hello.clone()).await;
        let began = Instant::now();
        let mut opened = open().await;
        // Under gVisor, a relay is lost if it starts while the guest changes to the root on the sandbox's disk.
        if opened.as_ref().is_err_and(|error| error.reason() == Reason::SandboxFailed)
            && began.elapsed() < HELLO_TIMEOUT
            && matches!(self.runtime.guest_state(unit).await, Ok(GuestState::Running))
        {
            tokio::time::sleep(LINK_RETRY_WAIT).await;
            opened = open().await;
        }
        let error = match opened {
            Ok(link) => return Ok(link),
            Err(error) => error,
        };
        match self.runtime.recent_log(unit).await {
            log if log.is_empty() => Err(error),
            log => Err(CallError::new(Reason::SandboxFailed, format!("the sandbox did not start: {log}"))),
        }
    }
}

impl Driver {
    pub(super) async fn create(&mut self, mut spec: SandboxSpec) -> Result<(), CallError> {
        let sandboxes = self.sandboxes.clone();
        let began = Instant::now();
        let offered = sandboxes.template(&spec.template)?;
        let mut details = Details::default();
        // A fork takes its original's limits, which were checked when the original was made.
        if spec.fork_id.is_some() {
            self.narrow_fork(&mut details, spec.allow).await?;
        } else {
            offered
                .check_lowering(spec.limits)
                .map_err(|mistake| CallError::new(Reason::InvalidArgument, mistake))?;
            self.narrow_new(&mut details, spec.allow, spec.may_widen, &offered.allow).await?;
            details.made_by_key = !spec.may_widen;
        }
        let expires_at = expiry(spec.lifetime, &offered)?;
        let files = OptionFuture::from(spec.files.take()).await.transpose()?;
        let image = match (files.as_ref().and_then(|files| files.image.as_ref()), &spec.image) {
            (Some(saved), Some(asked)) if saved.name != short_image_name(asked) => {
                let message = format!(
                    "the snapshot holds changes to the image {:?}, not {asked:?}; leave the image out",
                    saved.name
                );
                return Err(CallError::new(Reason::TemplateMismatch, message));
            }
            (Some(saved), _) => {
                check_snapshot_image(&spec.template, &offered, saved).map(|()| Some(saved.clone()))?
            }
            (None, Some(asked)) => choose(&spec.template, &offered, asked)?,
            (None, None) => None,
        };
        // Warm sandboxes have the template's own image, limits and user, so none suits a sandbox with others.
        let lowered = offered.lowered(spec.limits);
        let is_usual = image.is_none() && lowered.limits() == offered.limits() && !spec.e2b_user;
        let template = lowered.on_image(image).with_e2b_user(spec.e2b_user);
        let wants_warm = is_usual && sandboxes.is_quicker_warm(files.as_ref(), &template);
        let warm = if wants_warm { sandboxes.pool.take(&spec.template, &offered) } else { None };
        if warm.is_none() {
            sandboxes.fetch_image(&template).await?;
            sandboxes.runtime.check(&template).await?;
        }
        let id = warm.as_ref().map_or_else(new_id, |warm| warm.unit.clone());
        let is_ready = warm.is_some() && files.is_none();
        let record = Record {
            unit: id.clone(),
            id,
            version: 0,
            owner: self.owner.clone(),
            // A claim from the pool is stored as `Running` at once, so that it costs only one write.
            state: if is_ready { State::Running } else { State::Creating },
            cause: Cause::Requested,
            awake: true,
            labels: spec.labels,
            details: Details {
                template: spec.template,
                image: warm.as_ref().map_or(&template.kept, |warm| &warm.kept).clone(),
                workdir: warm.as_ref().map(|warm| workdir_of(&warm.link)).unwrap_or_default(),
                env: spec.env,
                e2b_user: spec.e2b_user,
                lowered: spec.limits,
                limits: template.limits(),
                hard_disk: sandboxes.runtime.disk_limit(&template) == DiskLimit::Hard,
                // A warm sandbox has been checked for this, and any other is checked when it starts.
                isolation: warm.as_ref().map_or(0, |_| sandboxes.runtime.isolation(&template).into()),
                abandon_after: spec.abandon_after,
                created_at: Some(clock::now()),
                expires_at,
                starts: is_ready.into(),
                request_id: spec.fork_id.unwrap_or_default(),
                maybe_unclaimed: is_ready,
                ..details
            },
        };
        let name = record.details.template.clone();
        let record = match self.admit(record).await {
            Ok(record) => record,
            Err(refusal) => {
                sandboxes.put_back(&name, warm, &refusal).await;
                return Err(refusal);
            }
        };
        let mut from = if warm.is_some() { "pool" } else { "new" };
        match warm.map(|warm| warm.link) {
            Some(link) if is_ready => {
                // If a step fails, waking finds out why, and repairs the sandbox as it does any whose guest has died.
                if link.hello(sandboxes.hello(&record)).await.is_err() {
                    from = "new";
                } else if let Ok(egress) = self.get_ready(&record, &link).await {
                    self.publish(record, link, egress);
                }
            }
            link => self.bring_up(&template, link, files).await?,
        }
        sandboxes.metrics.start(from, began.elapsed());
        Ok(())
    }

    /// Gets the sandbox running from any settled state, and leases it.
    pub(super) async fn wake(&mut self, purpose: Purpose) -> Result<Lease, CallError> {
        let record = self.current()?;
        let began = Instant::now();
        let wake = if purpose == Purpose::Copy { Wake::ForCopy } else { Wake::ForUse };
        if purpose == Purpose::Work {
            self.slot.note_work();
        }
        if record.is_awake_only_for_copy() && purpose == Purpose::Work {
            let record = self.apply(Transition::Use).await?;
            self.slot.update(record.clone(), self.sandboxes.policy(&record));
        } else if record.state == State::Paused {
            let record = self.apply(Transition::Resume(wake)).await?;
            // If this fails, `relink` finds out why.
            let thawed = self.sandboxes.runtime.set_paused(&record.unit, false).await;
            if let Some(link) = self.paused_link.take().filter(|link| thawed.is_ok() && link.is_open()) {
                self.publish(record, link, None);
                self.sandboxes.metrics.start("paused", began.elapsed());
            }
        }
        if let Some(id) = record.details.files_from_backup.clone() {
            let files = self.sandboxes.files_from_backup(id).await?;
            self.replace_unit(None, Cause::Restored, Some(files), record.details.request_id).await?;
        }
        if self.current()?.state == State::Stopped || !self.relink().await? {
            let record = self.current()?;
            let template = self.sandboxes.template_of(&record)?;
            // The runtime and the storage are checked first, so that nothing is evicted for a start that
            // cannot succeed.
            self.sandboxes.runtime.guest_state(&record.unit).await?;
            self.check_storage().await?;
            let starting = self.next(Transition::Start { limits: template.limits(), wake })?;
            let warm = match wake {
                Wake::ForUse => self.sandboxes.warm_up_with_disk(&record, &template).await,
                Wake::ForCopy => None,
            };
            let started = match warm {
                Some(warm) => self.start_in(warm, starting, &template).await,
                None => {
                    self.admit(starting).await?;
                    self.bring_up(&template, None, None).await
                }
            };
            if let Err(failure) = started {
                return Err(self.note_if_lost(failure).await);
            }
            self.sandboxes.metrics.start("stopped", began.elapsed());
        }
        self.slot.lease(purpose, |_| true).ok_or_else(raced)
    }

    /// Gives a `Running` sandbox a link if it has none. Returns false if the sandbox is stopped instead.
    pub(super) async fn relink(&mut self) -> Result<bool, CallError> {
        let record = self.current()?;
        let mut failure = None;
        if let Some(link) = self.slot.link().filter(Link::is_open) {
            if self.is_keeper() && !self.slot.has_egress() {
                self.publish(record, link, None);
            }
            return Ok(true);
        }
        if self.stop_if_less_isolated(&record).await? {
            return Ok(false);
        }
        for attempt in 1..=LINK_ATTEMPTS {
            let began = Instant::now();
            let guest_state = self.sandboxes.runtime.guest_state(&record.unit).await?;
            if guest_state == GuestState::Stopped {
                self.died().await?;
                return Ok(false);
            }
            let opened = async {
                if guest_state == GuestState::Paused {
                    self.sandboxes.runtime.set_paused(&record.unit, false).await?;
                }
                let link = self.sandboxes.open_link(&record.unit, self.sandboxes.hello(&record)).await?;
                // A service may have died between its claim of a warm sandbox and this step.
                let egress =
                    if record.details.maybe_unclaimed { self.get_ready(&record, &link).await? } else { None };
                Ok((link, egress))
            };
            match opened.await {
                Ok((link, egress)) => {
                    self.publish(record, link, egress);
                    return Ok(true);
                }
                Err(error) => failure = Some(error),
            }
            if began.elapsed() > Duration::from_secs(10) {
                break;
            }
            tokio::time::sleep(LINK_PAUSE * attempt).await;
        }
        // A guest that runs is never restarted for a failed link: that would kill its commands.
        Err(failure.unwrap_or_else(raced))
    }

    /// Takes the sandbox from `Creating` or `Starting` to `Running`. If that fails, the attempt is undone.
    async fn bring_up(
        &mut self,
        template: &Template,
        warm: Option<Link>,
        files: Option<Files>,
    ) -> Result<(), CallError> {
        let mut record = self.current()?;
        let started = async {
            let link = match record.state {
                State::Starting => self.resume_unit(&mut record, template).await?,
                _ => self.start_with_files(&mut record, template, warm, files).await?,
            };
            self.run_on(record.after(Transition::Started, clock::now())?, link).await
        };
        let result = started.await;
        self.undo_if_failed(result).await
    }

    /// Starts a stopped sandbox in a warm unit that has a copy of its disk. The one unit takes the other's place in
    /// one write to the store.
    async fn start_in(
        &mut self,
        warm: WarmSandbox,
        starting: Record,
        template: &Template,
    ) -> Result<(), CallError> {
        let old_unit = starting.unit.clone();
        let started = async {
            let mut record = self.admit(starting).await?;
            record.unit.clone_from(&warm.unit);
            record.details.hard_disk = true;
            self.claim_again(&mut record, &warm.link, template).await?;
            self.run_on(record.after(Transition::Started, clock::now())?, warm.link).await
        };
        let result = started.await;
        let sandboxes = self.sandboxes.clone();
        if result.is_ok() {
            self.sandboxes.tasks.spawn_uncancelled(async move { sandboxes.discard(&old_unit).await });
        } else {
            sandboxes.discard(&warm.unit).await;
        }
        self.undo_if_failed(result).await
    }

    async fn undo_if_failed(&mut self, started: Result<(), CallError>) -> Result<(), CallError> {
        if let Err(error) = &started {
            warn!("did not start: {}", error.message());
            // If undoing fails too, the state stays unfinished and is retried on a timer.
            let _ = self.settled().await;
        }
        started
    }

    /// Stores the record of a sandbox whose new guest runs, and lets calls reach that guest.
    pub(super) async fn run_on(&mut self, mut record: Record, link: Link) -> Result<(), CallError> {
        record.details.workdir = workdir_of(&link);
        let egress = self.get_ready(&record, &link).await?;
        let record = self.save(record).await?;
        self.publish(record, link, egress);
        Ok(())
    }

    /// Has a new guest bring back its changes to the image and run the start command, if it has either. That
    /// command may need the network, so this returns the egress handle that it has opened for it.
    async fn get_ready(&self, record: &Record, link: &Link) -> Result<Option<EgressHandle>, CallError> {
        let start_command = self.sandboxes.template_or_default(record).start.clone();
        if start_command.is_empty() && record.details.image.is_none() {
            return Ok(None);
        }
        let egress = self.open_egress(record, link);
        link.begin(start_command).await?;
        Ok(Some(egress))
    }

    fn open_egress(&self, record: &Record, link: &Link) -> EgressHandle {
        let policy = self.sandboxes.policy(record);
        let connections = self.sandboxes.template_or_default(record).connections;
        EgressHandle::open(self.sandboxes.egress.clone(), record, link.clone(), policy, connections)
    }

    /// Puts the link in the slot for calls to use. The keeper also holds the sandbox's egress handle, and opens
    /// one if it is given none.
    fn publish(&mut self, record: Record, link: Link, egress: Option<EgressHandle>) {
        if !record.is_awake_only_for_copy() {
            self.clocks.linked();
        }
        self.linked_unit.clone_from(&record.unit);
        let egress =
            self.sandboxes.keeps(&record).then(|| egress.unwrap_or_else(|| self.open_egress(&record, &link)));
        self.is_visiting = egress.is_none();
        self.slot.publish(record, link, egress);
    }
}

/// A guest is not trusted, so a folder that is no proper path counts as none.
fn workdir_of(link: &Link) -> String {
    let workdir = &link.greeting().workdir;
    if workdir.starts_with('/') && validate::folder(workdir).is_ok() {
        workdir.clone()
    } else {
        String::new()
    }
}

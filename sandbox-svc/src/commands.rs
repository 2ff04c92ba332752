//! Tracks the running commands, for the tenant's quota and for the audit log.
//!
//! The guest owns a command, which can outlive the call that started it. If no call sees the command end,
//! the service *follows* it: a task waits for its end, across cut links and restarts of the service.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use berth_proto::v1::{End, EndKind, Process, Reason};
use sha2::{Digest, Sha256};
use tokio::time::sleep;

use crate::{
    access::{Access, CommandPermit, Tenant},
    audit::{self, Audit, OpenRecord},
    domain::{CallError, Label, Owner},
    lifecycle::{Sandboxes, Target},
    lock,
    metrics::Metrics,
    replicas::{Message, Replicas},
    store::AuditEntry,
    tasks::Tasks,
};

/// How long a refused command waits before its second try. A client can hear of one command's end, and send
/// the next, a moment before the service hears of it.
const QUOTA_GRACE: Duration = Duration::from_millis(50);
const FOLLOW_PAUSE: Duration = Duration::from_millis(500);

/// What identifies a command: the sandbox's id, the process's id and the command's text. Retries share all
/// three.
type CommandIdentity = (String, String, String);

/// The parts of the service that counting and recording commands needs.
pub(crate) struct Dependencies {
    pub(crate) audit: Arc<Audit>,
    pub(crate) access: Arc<Access>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) tasks: Tasks,
}

pub(crate) struct Commands {
    sandboxes: Arc<Sandboxes>,
    audit: Arc<Audit>,
    access: Arc<Access>,
    replicas: Arc<Replicas>,
    metrics: Arc<Metrics>,
    tasks: Tasks,
    /// The limit for a tenant that has no quota of commands.
    default_limit: u64,
    tracked: Mutex<HashMap<CommandIdentity, Weak<TrackedCommand>>>,
}

/// A command that is counted and has an open audit record. When the last request or follower drops it, the
/// record is ended and the quota's permit is returned.
struct TrackedCommand {
    commands: Arc<Commands>,
    identity: CommandIdentity,
    target: Target,
    progress: Mutex<Progress>,
    _permit: Option<CommandPermit>,
}

struct Progress {
    record: OpenRecord,
    outcome: Option<Outcome>,
    followed: bool,
    /// Whether some request under this audit record may have started the command, and did not merely repeat
    /// it.
    maybe_started: bool,
}

enum Outcome {
    Ended(End),
    Refused(String),
}

/// One request's hold on a command. If it is dropped before [`Self::settle`], the command's fate is
/// unknown, so the service follows the command.
pub(crate) struct CommandGuard(Option<Arc<TrackedCommand>>);

impl Commands {
    pub(crate) fn new(sandboxes: Arc<Sandboxes>, parts: Dependencies, default_limit: u64) -> Arc<Self> {
        let Dependencies { audit, access, replicas, metrics, tasks } = parts;
        Arc::new(Self {
            sandboxes,
            audit,
            access,
            replicas,
            metrics,
            tasks,
            default_limit,
            tracked: Mutex::default(),
        })
    }

    /// Follows the commands that a replica left running when it went.
    pub(crate) fn inherit(self: &Arc<Self>, running: Vec<OpenRecord>) {
        for record in running {
            let tenant = self.access.tenant(&record.entry.tenant);
            let permit = tenant.ok().map(|tenant| tenant.readmit_command());
            let command = self.track(record, permit);
            lock(&self.tracked).insert(command.identity.clone(), Arc::downgrade(&command));
            // Dropping a guard that has not been settled starts the follower.
            drop(CommandGuard(Some(command)));
        }
    }

    /// How many of the tenant's commands run through other replicas, and whether `command` is one.
    pub(crate) async fn elsewhere(
        &self,
        tenant: &Tenant,
        command: Option<&CommandIdentity>,
    ) -> Result<(u64, bool), CallError> {
        let question =
            Message::Commands { tenant: tenant.id.clone(), digest: command.map(digest).unwrap_or_default() };
        let reports: Vec<(u64, bool)> = self.replicas.ask(question).await?;
        let count: u64 = reports.iter().map(|&(count, _)| count).sum();
        let has_command = reports.iter().any(|&(_, has_command)| has_command);
        Ok((count, has_command))
    }

    /// Answers another replica's [`Self::elsewhere`]. `wanted` is the digest of the command that it asks
    /// about.
    pub(crate) fn report(&self, tenant: &str, wanted: &str) -> (u64, bool) {
        let count = self.access.tenant(tenant).map_or(0, |tenant| tenant.commands());
        let is_wanted =
            |command: &CommandIdentity| wanted.starts_with(&command.0) && digest(command) == wanted;
        (count, lock(&self.tracked).keys().any(is_wanted))
    }

    pub(crate) fn count(&self) -> usize {
        lock(&self.tracked).len()
    }

    /// Counts a command toward the tenant's quota, and begins its audit record. A retry joins the first
    /// request.
    pub(crate) async fn admit(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        entry: &AuditEntry,
    ) -> Result<CommandGuard, CallError> {
        match self.try_admit(tenant, entry).await {
            Err(_) => sleep(QUOTA_GRACE).await,
            admitted => return admitted,
        }
        self.try_admit(tenant, entry).await
    }

    /// Admits a command whose id the guest knows already. The request only attaches to it, so the quota has
    /// nothing to refuse.
    pub(crate) fn readmit(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        entry: &AuditEntry,
    ) -> Result<CommandGuard, CallError> {
        let record = self.audit.begin(entry.clone())?;
        Ok(CommandGuard(Some(self.track(record, Some(tenant.readmit_command())))))
    }

    async fn try_admit(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        entry: &AuditEntry,
    ) -> Result<CommandGuard, CallError> {
        let replicas = &self.replicas;
        let identity = identity(entry);
        // The lock is held until the command is counted, so that two replicas cannot both take the last
        // permit.
        let mut _quota_lock = None;
        let (elsewhere, is_retry) = if replicas.has_others() && tenant.quota().commands.is_some() {
            _quota_lock = Some(replicas.lock(&format!("commands {}", tenant.id)).await?);
            self.elsewhere(tenant, Some(&identity)).await?
        } else {
            (0, false)
        };
        let mut all = lock(&self.tracked);
        if let Some(first) = all.get(&identity).and_then(Weak::upgrade) {
            return Ok(CommandGuard(Some(first)));
        }
        let permit = if is_retry { None } else { Some(tenant.admit_command(elsewhere, self.default_limit)?) };
        let record = self.audit.begin(entry.clone())?;
        let command = self.track(record, permit);
        all.insert(command.identity.clone(), Arc::downgrade(&command));
        Ok(CommandGuard(Some(command)))
    }

    fn track(self: &Arc<Self>, record: OpenRecord, _permit: Option<CommandPermit>) -> Arc<TrackedCommand> {
        let entry = &record.entry;
        let owner = Owner { tenant: entry.tenant.clone(), key: entry.key.clone() };
        let identity = identity(entry);
        let target = Target { owner, id: Some(entry.sandbox.clone()) };
        let progress = Mutex::new(Progress { record, outcome: None, followed: false, maybe_started: false });
        Arc::new(TrackedCommand { commands: self.clone(), identity, target, progress, _permit })
    }
}

fn identity(entry: &AuditEntry) -> CommandIdentity {
    (entry.sandbox.clone(), entry.id.clone(), entry.detail.clone())
}

/// Identifies a command to other replicas by a hash, since its text may be too long for a message.
fn digest(command: &CommandIdentity) -> String {
    format!("{} {}", command.0, hex::encode(Sha256::digest(format!("{command:?}"))))
}

impl CommandGuard {
    /// Takes the guest's answer: the process, and whether it was started before this request came.
    pub(crate) fn settle(mut self, answer: Result<(Option<&Process>, bool), &CallError>) {
        let Some(command) = self.0.take() else { return };
        let mut progress = lock(&command.progress);
        match answer {
            Ok((process, repeated)) => {
                progress.maybe_started |= !repeated;
                match process.and_then(|process| process.end.clone()) {
                    Some(end) => progress.outcome = Some(Outcome::Ended(end)),
                    None => command.follow(&mut progress),
                }
            }
            Err(error) if !error.may_have_run() => {
                progress.outcome.get_or_insert(Outcome::Refused(audit::failure(error)));
            }
            Err(_) => {
                progress.maybe_started = true;
                command.follow(&mut progress);
            }
        }
    }
}

impl Drop for CommandGuard {
    fn drop(&mut self) {
        if let Some(command) = &self.0 {
            let mut progress = lock(&command.progress);
            progress.maybe_started = true;
            command.follow(&mut progress);
        }
    }
}

impl TrackedCommand {
    /// Starts a task that waits for the command's end, unless one is waiting already.
    fn follow(self: &Arc<Self>, progress: &mut Progress) {
        if std::mem::replace(&mut progress.followed, true) {
            return;
        }
        let command = self.clone();
        self.commands.tasks.spawn(async move {
            let outcome = command.await_outcome().await;
            let mut progress = lock(&command.progress);
            progress.followed = false;
            if !matches!(progress.outcome, Some(Outcome::Ended(_))) {
                progress.outcome = Some(outcome);
            }
        });
    }

    async fn await_outcome(&self) -> Outcome {
        let lost = || Outcome::Ended(End { kind: EndKind::Lost.into(), ..End::default() });
        let mut missed = false;
        loop {
            let ended = match self.commands.sandboxes.follow(&self.target).await {
                Ok(Some(lease)) => lease.link().await_end(self.identity.1.clone()).await,
                Ok(None) => return lost(),
                Err(error) => Err(error),
            };
            match ended.map_err(|error| (error.reason(), error)) {
                Ok(process) => return Outcome::Ended(process.end.unwrap_or_default()),
                Err((Reason::SandboxNotFound, _)) => return lost(),
                // The request itself may still be on its way to the guest.
                Err((Reason::ProcessNotFound, _)) if !missed => missed = true,
                Err((Reason::ProcessNotFound, _)) => {
                    return Outcome::Refused("failed: never started".into());
                }
                Err((Reason::Unsupported | Reason::InvalidArgument, error)) => {
                    return Outcome::Refused(audit::failure(&error));
                }
                // A busy guest or a full disk refuses the question, which says nothing of the command.
                Err(_) => {}
            }
            sleep(FOLLOW_PAUSE).await;
        }
    }
}

impl Drop for TrackedCommand {
    fn drop(&mut self) {
        let mut all = lock(&self.commands.tracked);
        // A new request for the same command may have replaced this entry already.
        if all.get(&self.identity).is_some_and(|command| command.strong_count() == 0) {
            all.remove(&self.identity);
        }
        drop(all);
        let mut progress = lock(&self.progress);
        match progress.outcome.take() {
            Some(Outcome::Ended(_)) if !progress.maybe_started => progress.record.end("repeat".into(), false),
            Some(Outcome::Ended(end)) => {
                let kind = end.kind().label();
                let number =
                    end.exit_code.or(end.signal).map(|number| format!(" {number}")).unwrap_or_default();
                progress.record.end(format!("{kind}{number}"), true);
                self.commands.metrics.command(kind);
            }
            Some(Outcome::Refused(text)) if !progress.followed => progress.record.end(text, false),
            // The service is shutting down. The record stays open, and the next service follows the
            // command.
            _ => {}
        }
    }
}

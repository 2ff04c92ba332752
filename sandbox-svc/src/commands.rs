//! The commands that are running, as far as the quota and the audit log care. The guest owns them,
//! so one whose end no call sees is followed from here, across cut links and restarts.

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
    audit::{self, Audit, Pending},
    domain::{CallError, Label, Owner},
    lifecycle::{Sandboxes, Target},
    lock,
    metrics::Metrics,
    replicas::{Message, Replicas},
    store::AuditEntry,
    tasks::Tasks,
};

/// A client can hear of one command's end a moment before the service does.
const QUOTA_GRACE: Duration = Duration::from_millis(50);
const FOLLOW_PAUSE: Duration = Duration::from_millis(500);

/// The sandbox's id, the process's id and the command's text. Retries share all three.
type Identity = (String, String, String);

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
    open: Mutex<HashMap<Identity, Weak<Open>>>,
}

/// Its record is ended, and its permit returned, when the last request for it lets go.
struct Open {
    commands: Arc<Commands>,
    identity: Identity,
    target: Target,
    state: Mutex<State>,
    _permit: Option<CommandPermit>,
}

struct State {
    record: Pending,
    verdict: Option<Verdict>,
    followed: bool,
    /// Some request under this record may have started it.
    maybe_started: bool,
}

enum Verdict {
    Ended(End),
    Refused(String),
}

/// One request's part in a command. Dropped unsettled, it has the command followed.
pub(crate) struct Ticket(Option<Arc<Open>>);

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
            open: Mutex::default(),
        })
    }

    /// Follows those that a replica left running.
    pub(crate) fn inherit(self: &Arc<Self>, running: Vec<Pending>) {
        for record in running {
            let tenant = self.access.tenant(&record.entry.tenant);
            let open = self.open_with(record, tenant.ok().map(|tenant| tenant.readmit_command()));
            lock(&self.open).insert(open.identity.clone(), Arc::downgrade(&open));
            drop(Ticket(Some(open)));
        }
    }

    /// How many of the tenant's commands run through other replicas, and whether `command` is one.
    pub(crate) async fn elsewhere(
        &self,
        tenant: &Tenant,
        command: Option<&Identity>,
    ) -> Result<(u64, bool), CallError> {
        let question =
            Message::Commands { tenant: tenant.id.clone(), digest: command.map(digest).unwrap_or_default() };
        let reports: Vec<(u64, bool)> = self.replicas.ask(question).await?;
        Ok((reports.iter().map(|report| report.0).sum(), reports.iter().any(|report| report.1)))
    }

    /// This replica's part of [`Self::elsewhere`].
    pub(crate) fn report(&self, tenant: &str, wanted: &str) -> (u64, bool) {
        let count = self.access.tenant(tenant).map_or(0, |tenant| tenant.commands());
        let is_wanted = |command: &Identity| wanted.starts_with(&command.0) && digest(command) == wanted;
        (count, lock(&self.open).keys().any(is_wanted))
    }

    pub(crate) fn count(&self) -> usize {
        lock(&self.open).len()
    }

    pub(crate) async fn admit(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        entry: &AuditEntry,
    ) -> Result<Ticket, CallError> {
        match self.try_admit(tenant, entry).await {
            Err(_) => sleep(QUOTA_GRACE).await,
            admitted => return admitted,
        }
        self.try_admit(tenant, entry).await
    }

    /// For an id that the guest knows. Its request only attaches, so the quota has nothing to refuse.
    pub(crate) fn readmit(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        entry: &AuditEntry,
    ) -> Result<Ticket, CallError> {
        let record = self.audit.begin(entry.clone())?;
        Ok(Ticket(Some(self.open_with(record, Some(tenant.readmit_command())))))
    }

    async fn try_admit(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        entry: &AuditEntry,
    ) -> Result<Ticket, CallError> {
        let (replicas, identity) = (&self.replicas, identity(entry));
        let (mut _turn, (mut elsewhere, mut is_retry)) = (None, (0, false));
        if replicas.has_others() && tenant.quota().commands.is_some() {
            _turn = Some(replicas.lock(&format!("commands {}", tenant.id)).await?);
            (elsewhere, is_retry) = self.elsewhere(tenant, Some(&identity)).await?;
        }
        let mut all = lock(&self.open);
        if let Some(first) = all.get(&identity).and_then(Weak::upgrade) {
            return Ok(Ticket(Some(first)));
        }
        let permit = (!is_retry).then(|| tenant.admit_command(elsewhere, self.default_limit)).transpose()?;
        let open = self.open_with(self.audit.begin(entry.clone())?, permit);
        all.insert(open.identity.clone(), Arc::downgrade(&open));
        Ok(Ticket(Some(open)))
    }

    fn open_with(self: &Arc<Self>, record: Pending, _permit: Option<CommandPermit>) -> Arc<Open> {
        let entry = &record.entry;
        let owner = Owner { tenant: entry.tenant.clone(), key: entry.key.clone() };
        let (identity, target) = (identity(entry), Target { owner, id: Some(entry.sandbox.clone()) });
        let state = Mutex::new(State { record, verdict: None, followed: false, maybe_started: false });
        Arc::new(Open { commands: self.clone(), identity, target, state, _permit })
    }
}

fn identity(entry: &AuditEntry) -> Identity {
    (entry.sandbox.clone(), entry.id.clone(), entry.detail.clone())
}

/// A command's text may be too long for a message.
fn digest(command: &Identity) -> String {
    format!("{} {:x}", command.0, Sha256::digest(format!("{command:?}")))
}

impl Ticket {
    /// Takes the guest's answer: the process, and whether it was started before this request came.
    pub(crate) fn settle(mut self, answer: Result<(Option<&Process>, bool), &CallError>) {
        let Some(open) = self.0.take() else { return };
        let mut state = lock(&open.state);
        match answer {
            Ok((process, repeated)) => {
                state.maybe_started |= !repeated;
                match process.and_then(|process| process.end.clone()) {
                    Some(end) => state.verdict = Some(Verdict::Ended(end)),
                    None => open.follow(&mut state),
                }
            }
            Err(error) if !error.may_have_run() => {
                _ = state.verdict.get_or_insert(Verdict::Refused(audit::failure(error)))
            }
            Err(_) => {
                state.maybe_started = true;
                open.follow(&mut state);
            }
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some(open) = &self.0 {
            let mut state = lock(&open.state);
            state.maybe_started = true;
            open.follow(&mut state);
        }
    }
}

impl Open {
    fn follow(self: &Arc<Self>, state: &mut State) {
        if std::mem::replace(&mut state.followed, true) {
            return;
        }
        let open = self.clone();
        self.commands.tasks.spawn(async move {
            let verdict = open.await_verdict().await;
            let mut state = lock(&open.state);
            state.followed = false;
            if !matches!(state.verdict, Some(Verdict::Ended(_))) {
                state.verdict = Some(verdict);
            }
        });
    }

    async fn await_verdict(&self) -> Verdict {
        let lost = || Verdict::Ended(End { kind: EndKind::Lost.into(), ..End::default() });
        let mut missed = false;
        loop {
            let ended = match self.commands.sandboxes.follow(&self.target).await {
                Ok(Some(lease)) => lease.link().await_end(self.identity.1.clone()).await,
                Ok(None) => return lost(),
                Err(error) => Err(error),
            };
            match ended.map_err(|error| (error.reason(), error)) {
                Ok(process) => return Verdict::Ended(process.end.unwrap_or_default()),
                Err((Reason::SandboxNotFound, _)) => return lost(),
                // The request itself may still be on its way to the guest.
                Err((Reason::ProcessNotFound, _)) if !missed => missed = true,
                Err((Reason::ProcessNotFound, _)) => {
                    return Verdict::Refused("failed: never started".into());
                }
                Err((Reason::Unsupported | Reason::InvalidArgument, error)) => {
                    return Verdict::Refused(audit::failure(&error));
                }
                // A busy guest or a full disk refuses the question, which says nothing of the command.
                Err(_) => {}
            }
            sleep(FOLLOW_PAUSE).await;
        }
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        let mut all = lock(&self.commands.open);
        // A new request for the same command may have taken the place already.
        if all.get(&self.identity).is_some_and(|open| open.strong_count() == 0) {
            all.remove(&self.identity);
        }
        drop(all);
        let mut state = lock(&self.state);
        match state.verdict.take() {
            Some(Verdict::Ended(_)) if !state.maybe_started => state.record.end("repeat".into(), false),
            Some(Verdict::Ended(end)) => {
                let kind = end.kind().label();
                let number =
                    end.exit_code.or(end.signal).map(|number| format!(" {number}")).unwrap_or_default();
                state.record.end(format!("{kind}{number}"), true);
                self.commands.metrics.command(kind);
            }
            Some(Verdict::Refused(outcome)) if !state.followed => state.record.end(outcome, false),
            // The service is ending, and the next one follows it.
            _ => {}
        }
    }
}

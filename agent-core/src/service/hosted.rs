//! An agent that the service offers, and the sandbox that a thread gives it.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use berth_client::{Acquire, ErrorKind, Sandbox};
use berth_proto::v1::Reason;

use super::{Caller, Core, Record, ServiceError, ServiceResult, locks::not_found, points::BRANCH_PREFIX};
use crate::{Agent, AgentBuilder, Result, run::guards::Guards};

const USUAL_SNAPSHOTS: usize = 10;

/// An agent as an [`AgentService`](crate::AgentService) offers it. Its tools and backends find
/// the [`User`](crate::User) in each run's context.
#[derive(Clone)]
#[must_use]
pub struct HostedAgent {
    make: Arc<dyn Fn(Option<Sandbox>) -> Result<Agent> + Send + Sync>,
    guards: OnceLock<Arc<Guards>>,
    pub(super) has_sandbox: bool,
    pub(super) template: Option<String>,
    /// `None` leaves it to what a snapshot costs.
    pub(super) snapshots: Option<usize>,
}

impl HostedAgent {
    /// `builder`, with each user's sandbox as its backend.
    pub fn new(builder: AgentBuilder) -> Self {
        Self::with(move |sandbox| sandbox.into_iter().fold(builder.clone(), AgentBuilder::sandbox).build())
    }

    /// An agent with another backend, such as the sandbox with routes. `make` is called for each run of the
    /// agent or of its tasks, to remove a deleted thread's offloaded text, and once at the start with no
    /// sandbox. That last agent's [`Pii`](crate::Pii) middleware cleans requests as they arrive.
    pub fn with(make: impl Fn(Option<Sandbox>) -> Result<Agent> + Send + Sync + 'static) -> Self {
        Self {
            make: Arc::new(make),
            guards: OnceLock::new(),
            has_sandbox: true,
            template: None,
            snapshots: None,
        }
    }

    /// Gives it no sandbox, and so no `execute`.
    pub fn without_sandbox(self) -> Self {
        Self { has_sandbox: false, ..self }
    }

    /// The template for users' sandboxes. A key's token must be for the same one.
    pub fn template(self, name: impl Into<String>) -> Self {
        Self { template: Some(name.into()), ..self }
    }

    /// Saves the workspace before each prompt, and keeps this many snapshots for each thread. By default it keeps
    /// ten where snapshots share blocks with their sandbox, and takes none elsewhere.
    pub fn snapshots(self, count: usize) -> Self {
        Self { snapshots: Some(count), ..self }
    }

    pub(super) fn snapshots_to_keep(&self) -> usize {
        self.snapshots.unwrap_or(USUAL_SNAPSHOTS)
    }

    pub(super) async fn takes_snapshots_of(&self, sandbox: &Sandbox) -> berth_client::Result<bool> {
        match self.snapshots {
            Some(count) => Ok(count > 0),
            None => Ok(sandbox.info().await?.shares_blocks),
        }
    }

    pub(super) fn build(&self, sandbox: Option<Sandbox>) -> Result<Agent> {
        (self.make)(sandbox)
    }

    /// The guards of the agent as it is made with no sandbox, for requests that start no run yet.
    pub(super) fn guards(&self) -> Result<Arc<Guards>> {
        if let Some(guards) = self.guards.get() {
            return Ok(guards.clone());
        }
        let agent = self.build(None)?;
        Ok(self.guards.get_or_init(|| agent.0.guards.clone()).clone())
    }
}

impl fmt::Debug for HostedAgent {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("HostedAgent").field("has_sandbox", &self.has_sandbox).finish_non_exhaustive()
    }
}

impl Core {
    pub(super) fn hosted(&self, name: &str) -> ServiceResult<&HostedAgent> {
        self.agents.get(name).ok_or_else(|| {
            let known = self.agents.keys().cloned().collect::<Vec<_>>().join(", ");
            ServiceError::new(
                Reason::InvalidArgument,
                format!("there is no agent {name:?}; choose from: {known}"),
            )
        })
    }

    /// The names of the agents that the caller may choose.
    pub(super) fn agents_for(&self, caller: &Caller) -> Vec<String> {
        let is_users_own = !caller.is_application() && caller.token_id.is_some();
        let allowed = self.user_agents.as_ref().filter(|_| is_users_own);
        self.agents
            .keys()
            .filter(|name| allowed.is_none_or(|allowed| allowed.contains(name)))
            .cloned()
            .collect()
    }

    pub(super) fn check_choice(&self, caller: &Caller, name: &str) -> ServiceResult<()> {
        let names = self.agents_for(caller);
        if names.iter().any(|allowed| allowed == name) {
            return Ok(());
        }
        let names = names.join(", ");
        Err(if self.agents.contains_key(name) {
            let message = format!("a user's token may not choose the agent {name:?}; choose from: {names}");
            ServiceError::new(Reason::Forbidden, message)
        } else {
            ServiceError::invalid(format!("there is no agent {name:?}; choose from: {names}"))
        })
    }

    /// Gives a new thread its agent, and with that its sandbox.
    pub(super) fn choose_agent(&self, caller: &Caller, record: &mut Record, name: &str) -> ServiceResult<()> {
        let name = if name.is_empty() { "default" } else { name };
        self.check_choice(caller, name)?;
        let hosted = self.hosted(name)?;
        if hosted.has_sandbox
            && let Some(needed) = &hosted.template
            && let Some(allowed) = &caller.template
            && needed != allowed
        {
            let message = format!("the agent needs the template {needed:?}; make a token with that template");
            return Err(ServiceError::new(Reason::Forbidden, message));
        }
        // A branch's sandbox is deleted with its last thread, as that of a thread's own user must be.
        let key =
            if record.has_own_user { format!("{BRANCH_PREFIX}{}", record.id) } else { record.user.clone() };
        record.agent = name.into();
        record.sandbox_key = hosted.has_sandbox.then_some(key);
        record.template.clone_from(&hosted.template);
        record.token_template = record.token_template.take().or(caller.template.clone());
        Ok(())
    }

    /// The thread's sandbox, which is made if there is none, but never for a user who has been erased.
    pub(super) async fn sandbox(self: &Arc<Self>, record: &Record) -> ServiceResult<Option<Sandbox>> {
        let Some(key) = record.sandbox_key.clone() else { return Ok(None) };
        let after = self.erased_up_to(&record.tenant).await?;
        let core = self.clone();
        let record = record.clone();
        // An erasure stops the run, and must not stop it between making a sandbox and the second check.
        self.detached(async move {
            if !core.is_erased(&record, after).await? {
                let sandbox = core.acquire(&record, &key).await?;
                if !core.is_erased(&record, after).await? {
                    return Ok(Some(sandbox));
                }
                sandbox.destroy().await?;
            }
            Err(not_found())
        })
        .await
    }

    async fn is_erased(&self, record: &Record, after: u64) -> ServiceResult<bool> {
        Ok(self.erasures_of(&record.tenant, after).await?.iter().any(|erasure| erasure.covers(&record.user)))
    }

    async fn acquire(&self, record: &Record, key: &str) -> berth_client::Result<Sandbox> {
        let template = record.template.as_ref().or(record.token_template.as_ref());
        let client = self.sandboxes_of(record)?;
        match client.acquire(Acquire::new(key).template(template.cloned().unwrap_or_default())).await {
            // A token's template binds only the making of a sandbox.
            Err(error) if error.kind() == ErrorKind::TemplateMismatch && record.template.is_none() => {
                client.get(key).await
            }
            acquired => acquired,
        }
    }
}

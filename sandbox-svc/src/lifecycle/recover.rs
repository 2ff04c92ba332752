//! Units that the store does not know. One is deleted only if its guest says that it was never
//! claimed and holds no file; the rest wait until an admin has them given back to their owners.

use std::{collections::BTreeSet, sync::Arc, time::SystemTime};

use berth_proto::{
    error,
    guest::{self, HelloRequest, HelloResponse},
    limits::KEY_BYTES,
    v1::{Cause, Reason, RecoverResponse, Recovered},
};
use futures_util::{StreamExt, stream};
use tonic::Status;
use tracing::info;

use super::{Sandboxes, driver::Request, keepsake::Keepsake};
use crate::{
    api::check,
    config::{MIN_DISK, Template},
    new_id,
    runtime::Condition,
    store::{Details, Owner, Record, Saved, State},
};

/// The turn for looking at such units.
pub(super) const UNKNOWN: &str = "unknown units";

impl Sandboxes {
    /// For an unknown unit whose guest runs, outside every quota.
    pub(super) async fn quieten(&self, unit: &str) -> Result<(), Status> {
        if self.question(unit).await.is_ok_and(|answer| answer.pristine) {
            info!(unit, "removing an orphan that never had an owner");
            self.runtime.destroy(unit).await?;
        }
        Ok(())
    }

    pub(crate) async fn recover(self: &Arc<Self>, dry_run: bool) -> Result<RecoverResponse, Status> {
        let (_turn, mut unknown) = (self.replicas.turn(UNKNOWN).await?, self.unknown.lock().await);
        let stored = self.runtime.stored().await?;
        let holders = self.store.holders().await?;
        *unknown = stored.units.into_iter().filter(|unit| !holders.contains_key(unit)).collect();
        let answers = stream::iter(unknown.clone())
            .map(|unit: String| async move { (self.question(&unit).await, unit) });
        let mut answers: Vec<_> = answers.buffered(self.runtime.starts_at_once()).collect().await;
        // Of two that claim one key, the newer gets it.
        answers.sort_by_cached_key(|(answer, _)| {
            std::cmp::Reverse(
                answer.as_ref().ok().and_then(|answer| Keepsake::read(answer.owner.as_ref()?).created_at),
            )
        });
        let mut found = Vec::new();
        for (answer, unit) in answers {
            let mut report = Recovered { unit: unit.clone(), ..Default::default() };
            if let Ok(answer) = &answer
                && (answer.pristine || self.was_erased(answer).await?)
            {
                if !dry_run {
                    self.runtime.destroy(&unit).await?;
                    unknown.remove(&unit);
                }
                continue;
            }
            let adopted = match answer {
                Ok(HelloResponse { owner: Some(owner), .. }) => {
                    report.key = owner.key.clone();
                    self.adopt(&unit, &owner, &mut report.tenant, dry_run).await
                }
                Ok(_) => Err(error(
                    Reason::SandboxFailed,
                    "it has files but names no owner; look into its volumes by hand",
                )),
                Err(status) => Err(status),
            };
            match adopted {
                Ok(key) => {
                    report.recovered_key = key;
                    unknown.retain(|other| dry_run || *other != unit);
                }
                Err(status) => report.problem = status.message().into(),
            }
            found.push(report);
        }
        self.metrics.unknown_workspaces.set(unknown.len() as i64);
        let other_instances: BTreeSet<String> = stored.foreign_units.into_values().collect();
        Ok(RecoverResponse { found, other_instances: other_instances.into_iter().collect() })
    }

    /// Its owner may have been erased while the database did not know of it.
    async fn was_erased(&self, answer: &HelloResponse) -> Result<bool, Status> {
        let Some(claim) = &answer.owner else { return Ok(false) };
        let Keepsake { tenant_name, created_at, .. } = Keepsake::read(claim);
        let made_at = created_at.unwrap_or(SystemTime::UNIX_EPOCH);
        let successor =
            self.access.successor(&claim.tenant, tenant_name.as_ref().unwrap_or(&claim.tenant), made_at);
        for tenant in [claim.tenant.clone()].into_iter().chain(successor.map(|tenant| tenant.id.clone())) {
            if self.store.is_erased(&Owner { tenant, key: claim.key.clone() }, made_at).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Asks the unit's guest whose it is, and leaves it stopped.
    pub(super) async fn question(&self, unit: &str) -> Result<HelloResponse, Status> {
        self.confirm_instance().await?;
        let asked = async {
            let _turn = self.queue.turn(None).await;
            match self.runtime.condition(unit).await? {
                Condition::Running => {}
                Condition::Paused => self.runtime.set_paused(unit, false).await?,
                Condition::Stopped => self.runtime.revive(unit, &self.any_template().await?).await?,
            }
            Ok::<_, Status>(self.open_link(unit, HelloRequest::default()).await?.greeting().clone())
        };
        let answer = asked.await;
        self.runtime.stop(unit).await?;
        answer
    }

    /// The guest runs in any image. The least disk limit makes sure that no disk is grown.
    async fn any_template(&self) -> Result<Template, Status> {
        let mut failure = error(Reason::TemplateNotFound, "the config has no template");
        for template in self.config.templates.values() {
            match self.runtime.check(template).await {
                Ok(_) => return Ok(Template { disk: MIN_DISK, root: false, ..template.clone() }),
                Err(cause) => failure = cause.into(),
            }
        }
        Err(failure)
    }

    /// Returns the key that it has now, and sets the name of its tenant. No quota applies, since the
    /// files exist either way.
    async fn adopt(
        self: &Arc<Self>,
        unit: &str,
        claim: &guest::Owner,
        reported_tenant: &mut String,
        dry_run: bool,
    ) -> Result<String, Status> {
        let Keepsake {
            mut id,
            tenant_name,
            labels,
            env,
            allow,
            narrowed_by_key,
            granted,
            lowered,
            created_at,
        } = Keepsake::read(claim);
        let (name, made_at) = (
            tenant_name.unwrap_or_else(|| claim.tenant.clone()),
            created_at.unwrap_or(SystemTime::UNIX_EPOCH),
        );
        reported_tenant.clone_from(&name);
        check::key(&claim.key).and(check::labels(&labels)).and(check::env(&env))?;
        let tenant = if dry_run {
            self.access.successor(&claim.tenant, &name, made_at)
        } else {
            Some(self.access.recover_tenant(&claim.tenant, &name, made_at).await?)
        };
        let mut owner = Owner { tenant: claim.tenant.clone(), key: claim.key.clone() };
        if let Some(tenant) = tenant {
            (owner.tenant, *reported_tenant) = (tenant.id.clone(), tenant.name.clone());
        }
        if self.store.find(&owner).await?.is_some() {
            let suffix = format!(".recovered-{unit:.8}");
            owner.key =
                format!("{}{suffix}", &claim.key[..claim.key.floor_char_boundary(KEY_BYTES - suffix.len())]);
            id.clear();
        }
        if dry_run {
            return Ok(owner.key);
        }
        let template = self.template(&claim.template).cloned().unwrap_or_default().lowered(lowered);
        let record = Record {
            id: if id.len() == unit.len() { id } else { new_id() },
            version: 0,
            unit: unit.into(),
            owner: owner.clone(),
            state: State::Stopped,
            cause: Cause::Recovered,
            awake: false,
            labels,
            details: Details {
                template: claim.template.clone(),
                env,
                allow,
                narrowed_by_key,
                granted,
                lowered,
                limits: template.limits(),
                created_at,
                idle_since: Some(SystemTime::now()),
                claimed_key: Some(claim.key.clone()).filter(|key| *key != owner.key),
                claimed_tenant: Some(claim.tenant.clone()).filter(|tenant| *tenant != owner.tenant),
                ..Details::default()
            },
        };
        let Saved::Done(_) = self.store.save(None, &record, None).await? else {
            return Err(error(
                Reason::Unavailable,
                "its key or id was taken meanwhile; run `berth recover` again",
            ));
        };
        self.ask(&owner, Request::Check).await.map(|()| owner.key)
    }
}
